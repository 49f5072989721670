//! Max pooling on bits, which is an or. With windows of one tap it pads, or flips channels.

use fewmul_compiler::{geometry::Geometry, lowering::Bits, view::View};

use super::{assert_bits, read_planes, word_of, write_planes};
use crate::{
    gemm::xnor::WORD,
    runtime::{Address, Frame, Kernel, share},
};

/// The words that make a task worth handing to another thread.
const TASK_WORDS: usize = 4 << 10;

/// Slides a window over each plane of bits.
pub struct BitPool {
    geometry: Geometry,
    input: Bits,
    result: Bits,
    /// For each word of a pixel: what a window that holds nothing gives, and the channels to negate.
    words: Vec<[u32; 2]>,
    /// For each window of a row, its first column that is no padding, and how many there are.
    columns: Vec<[usize; 2]>,
}

impl BitPool {
    /// A window that lies wholly in the padding gives +1 if `pads_high`, and −1 otherwise.
    pub fn new(
        geometry: Geometry,
        input: Bits,
        result: Bits,
        pads_high: bool,
        is_flipped: impl Fn(usize) -> bool,
    ) -> Self {
        let channels = input.channels();
        assert_bits(&input, geometry.input_pixels(), channels);
        assert_bits(&result, geometry.output_pixels(), channels);
        assert_eq!(input.planes.len(), result.planes.len());
        let word = |first| {
            [word_of(first, channels, |_| pads_high), word_of(first, channels, &is_flipped)]
        };
        let across = geometry.axes[2];
        let columns = (0..across.windows).map(|x| {
            let first = across.taps_inside(x).next().map_or(0, |(_, column)| column);
            [first, across.taps_inside(x).count()]
        });
        let words = (0..channels).step_by(WORD).map(word).collect();
        Self { geometry, input, result, words, columns: columns.collect() }
    }

    /// Negates the flipped channels of whole pixels.
    fn negate(&self, positive: &mut [u32], mut not_negative: Option<&mut [u32]>) {
        let words = self.words.iter().cycle();
        for (i, (own, &[_, flips])) in positive.iter_mut().zip(words).enumerate() {
            // A zero stays as it is.
            let flips = flips & !not_negative.as_ref().map_or(0, |other| *own ^ other[i]);
            *own ^= flips;
            if let Some(other) = &mut not_negative {
                other[i] ^= flips;
            }
        }
    }

    /// Pools a row of one plane. `merged` has room for a row of the input.
    ///
    /// # Safety
    /// `input` must be a plane of the kernel's.
    unsafe fn pool_row(&self, input: Address<u32>, row: usize, merged: &mut [u32], to: &mut [u32]) {
        let ([deep, down, across], words) = (self.geometry.axes, self.words.len());
        let (plane, mut is_empty) = (row / down.windows, true);
        // The rows of the window first, as whole rows.
        merged.fill(0);
        for (_, z) in deep.taps_inside(plane % deep.windows) {
            for (_, y) in down.taps_inside(row % down.windows) {
                let first = ((plane / deep.windows * deep.size + z) * down.size + y) * merged.len();
                // SAFETY: this row lies inside the plane `input`, which nothing writes meanwhile.
                let source = unsafe { std::slice::from_raw_parts(input.at(first), merged.len()) };
                merged.iter_mut().zip(source).for_each(|(merged, word)| *merged |= word);
                is_empty = false;
            }
        }
        for (pixel, &[first, count]) in to.chunks_exact_mut(words).zip(&self.columns) {
            for (word, (result, &[fill, _])) in pixel.iter_mut().zip(&self.words).enumerate() {
                let taps =
                    (0..count).map(|tap| merged[(first + tap * across.dilation) * words + word]);
                let is_outside = is_empty || count == 0;
                *result = if is_outside { fill } else { taps.fold(0, |all, word| all | word) };
            }
        }
    }
}

impl Kernel for BitPool {
    fn views(&self) -> Vec<&View> {
        self.input.planes.iter().chain(&self.result.planes).collect()
    }

    fn run(&self, frame: &Frame) {
        let (input, result) = (read_planes(frame, &self.input), write_planes(frame, &self.result));
        let across = self.geometry.axes[2];
        let rows = self.geometry.output_pixels() / across.windows;
        let tasks = (self.input.pixels() * self.words.len()).div_ceil(TASK_WORDS).min(rows);
        frame.team.run(tasks, |index, _| {
            let (own, planes) = (share(rows, tasks, index), self.input.planes.len());
            let [from, to] = [across.size, across.windows].map(|pixels| pixels * self.words.len());
            let mut merged = vec![0; from];
            let mut results = [0, 1].map(|plane| {
                // SAFETY: `new` has asserted the sizes, and these rows of each plane are this task's.
                (plane < planes).then(|| unsafe {
                    std::slice::from_raw_parts_mut(result[plane].at(own.start * to), own.len() * to)
                })
            });
            for (input, result) in input.into_iter().zip(results.iter_mut().flatten()) {
                for (row, result) in own.clone().zip(result.chunks_exact_mut(to)) {
                    // SAFETY: `input` is a plane of `self.input`, whose size `new` has asserted.
                    unsafe { self.pool_row(input, row, &mut merged, result) };
                }
            }
            if let [Some(first), second] = results
                && self.words.iter().any(|&[_, flips]| flips != 0)
            {
                self.negate(first, second);
            }
        });
    }
}
