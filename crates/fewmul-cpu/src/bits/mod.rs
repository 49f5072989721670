//! Tensors of signs: their layout, and the kernels that make, pool and unpack them.
//!
//! Each plane of a [`Bits`] is `[pixel][word]`, with the first channel in the lowest bit, and clear bits
//! after the last.

#![allow(unsafe_code)]

mod compare;
mod convert;
mod pool;

use fewmul_compiler::{lowering::Bits, view::View};
use fewmul_ir::index;

pub use self::{
    compare::{Comparisons, Rows, compare},
    convert::{PackBits, UnpackBits},
    pool::BitPool,
};
use crate::{
    gemm::xnor::WORD,
    runtime::{Address, Frame, assert_flat},
};

/// The addresses of a tensor's two planes, which are the same if it has only one.
pub type Planes = [Address<u32>; 2];

/// How many words hold the channels of one pixel.
pub fn pixel_words(bits: &Bits) -> usize {
    bits.channels().div_ceil(WORD)
}

/// Kernels call this, so that a mistake in lowering cannot send them out of bounds.
pub fn assert_bits(bits: &Bits, pixels: usize, channels: usize) {
    assert_eq!((bits.pixels(), bits.channels()), (pixels, channels));
    assert!((1..=2).contains(&bits.planes.len()));
    bits.planes.iter().for_each(|plane| assert_flat(plane, pixels * pixel_words(bits)));
}

/// What `find` gives for the first plane and for the last.
fn both_planes<T>(bits: &Bits, find: impl Fn(&View) -> T) -> [T; 2] {
    [0, bits.planes.len() - 1].map(|plane| find(&bits.planes[plane]))
}

/// The addresses of an operand's planes.
pub fn read_planes(frame: &Frame, bits: &Bits) -> Planes {
    both_planes(bits, |plane| frame.read(plane))
}

/// The addresses of a result's planes.
pub fn write_planes(frame: &Frame, bits: &Bits) -> Planes {
    both_planes(bits, |plane| frame.write(plane))
}

/// Copies out the values that a kernel has written, in their logical order.
pub fn fetch_bits(frame: &Frame, bits: &Bits) -> Vec<f32> {
    let planes = both_planes(bits, |plane| frame.fetch::<u32>(plane));
    let sizes = index::around(&bits.shape, 1..2);
    index::map_indices(&sizes, |at| {
        let word = (at[0] * sizes[2] + at[2]) * pixel_words(bits) + at[1] / WORD;
        sign_at(planes.each_ref().map(|plane| plane[word]), at[1] % WORD) * bits.magnitude
    })
}

/// The value that `bit` of a word of each plane stands for: −1, 0 or +1.
#[inline(always)]
fn sign_at([positive, not_negative]: [u32; 2], bit: usize) -> f32 {
    (((positive >> bit & 1) + (not_negative >> bit & 1)) as i32 - 1) as f32
}

/// A word with a bit set for each channel from `first` on that passes `test`.
pub fn word_of(first: usize, channels: usize, test: impl Fn(usize) -> bool) -> u32 {
    (first..channels.min(first + WORD))
        .fold(0, |word, channel| word | u32::from(test(channel)) << (channel - first))
}
