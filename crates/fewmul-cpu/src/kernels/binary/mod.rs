//! Kernels on tensors of signs, after BTC-BNN.
//!
//! A dot product of `n` signs is `n` minus twice the bits that differ. A zero is the mean of +1 and −1,
//! so a tensor that may hold one has two planes, and a window that does is computed once on each.

mod compare;
mod convert;
mod count;
mod finish;
mod gather;
mod layer;
mod pool;
mod weights;

use fewmul_ir::{Tensor, index};

pub use self::{
    compare::{Comparisons, Rows, compare},
    convert::{PackBits, UnpackBits},
    count::{counting_lanes, spread},
    finish::{Finish, Stage},
    layer::{BitLayer, BitPlan},
    pool::BitPool,
    weights::{PackSigns, packed_size},
};
use super::{Address, Frame};
use crate::view::{View, assert_flat};

/// The channels in a word.
pub const WORD: usize = 32;

/// A tensor of signs. Its words are held in buffers of floats, and are only ever moved as such.
#[derive(Clone, Debug)]
pub struct Bits {
    /// Whether each value is positive and, if zeros may occur, whether it is not negative. Both are
    /// `[pixel][word]`, with the first channel in the lowest bit, and clear bits after the last.
    pub planes: Vec<View>,
    /// `[N, C, ...]`. The tensor may have another shape with the same elements in the same order.
    pub shape: Vec<usize>,
    pub magnitude: f32,
}

impl Bits {
    pub fn channels(&self) -> usize {
        self.shape[1]
    }

    /// Those of one pixel.
    pub fn words(&self) -> usize {
        self.channels().div_ceil(WORD)
    }

    pub fn pixels(&self) -> usize {
        self.shape.iter().product::<usize>() / self.channels()
    }

    /// Kernels call this, so that a mistake in lowering cannot send them out of bounds.
    fn assert_size(&self, pixels: usize, channels: usize) {
        assert_eq!((self.pixels(), self.channels()), (pixels, channels));
        assert!((1..=2).contains(&self.planes.len()));
        self.planes.iter().for_each(|plane| assert_flat(plane, pixels * self.words()));
    }

    /// The addresses of both planes, which are the same if there is only one.
    pub(super) fn bind(&self, address: impl Fn(&View) -> Address) -> [Address; 2] {
        [0, self.planes.len() - 1].map(|plane| address(&self.planes[plane]))
    }

    /// Copies out the values that a kernel has written, as a tensor of `shape`.
    pub fn fetch(&self, frame: &Frame, shape: &[usize]) -> Tensor {
        let planes = [0, self.planes.len() - 1].map(|plane| frame.fetch(&self.planes[plane]));
        let planes =
            planes.each_ref().map(|plane| plane.values::<f32>().expect("views hold floats"));
        let sizes = index::around(&self.shape, 1..2);
        let values = index::map_indices(&sizes, |at| {
            let word = (at[0] * sizes[2] + at[2]) * self.words() + at[1] / WORD;
            level(planes.map(|plane| plane[word].to_bits()), at[1] % WORD) * self.magnitude
        });
        Tensor::new(shape, values).expect("the shapes have the same elements")
    }
}

/// −1, 0 or +1.
#[inline(always)]
fn level([positive, not_negative]: [u32; 2], bit: usize) -> f32 {
    (((positive >> bit & 1) + (not_negative >> bit & 1)) as i32 - 1) as f32
}

/// A word with a bit set for each channel from `first` on that passes `test`.
fn word_of(first: usize, channels: usize, test: impl Fn(usize) -> bool) -> u32 {
    (first..channels.min(first + WORD))
        .fold(0, |word, channel| word | u32::from(test(channel)) << (channel - first))
}
