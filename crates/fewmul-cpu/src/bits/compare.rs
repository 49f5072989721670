//! Turns floats into bits.

use std::{array::from_fn, ops::Range};

use fewmul_compiler::lowering::Bits;
use fewmul_ir::ops::ThresholdBounds;
use fewmul_macros::simd;

use super::{Planes, assert_bits, word_of};
use crate::gemm::xnor::{BitSimd, WORD};

/// A threshold, laid out for vectors. A bit says whether a value reaches its bound, or the opposite.
/// A bound may be subnormal, so the kernel must run with gradual underflow.
#[derive(Clone, Debug)]
pub struct Comparisons {
    /// Each channel's bound, as `[plane][word]`. NaN fills up the last word.
    bounds: Vec<Vec<[f32; WORD]>>,
    /// A bit for each channel whose comparison is negated.
    flips: Vec<u32>,
    channels: usize,
}

impl Comparisons {
    /// There is a second plane if `may_be_zero` and some channel can give a zero.
    pub fn new(all_bounds: &[ThresholdBounds], may_be_zero: bool) -> Self {
        let (channels, firsts) = (all_bounds.len(), (0..all_bounds.len()).step_by(WORD));
        let bounds = |plane: usize| {
            let bound = |bounds: &ThresholdBounds| {
                if bounds.is_flipped == (plane == 0) { bounds.low } else { bounds.high }
            };
            let word = |first| from_fn(|i| all_bounds.get(first + i).map_or(f32::NAN, bound));
            firsts.clone().map(word).collect()
        };
        let planes = 1 + usize::from(may_be_zero && all_bounds.iter().any(|own| own.has_zero()));
        let flips = firsts
            .clone()
            .map(|first| word_of(first, channels, |c| all_bounds[c].is_flipped))
            .collect();
        Self { bounds: (0..planes).map(bounds).collect(), flips, channels }
    }

    pub fn planes(&self) -> usize {
        self.bounds.len()
    }

    /// Kernels call this, so that a mistake in lowering cannot send them out of bounds.
    pub fn assert_size(&self, result: &Bits, pixels: usize, channels: usize) {
        assert_bits(result, pixels, channels);
        assert_eq!((self.channels, self.planes()), (channels, result.planes.len()));
    }
}

/// Some channels of some pixels, as floats.
pub struct Rows {
    /// The first channel of the first pixel.
    pub start: *mut f32,
    pub stride: usize,
    pub pixels: Range<usize>,
    /// The first is a multiple of [`WORD`].
    pub channels: Range<usize>,
}

/// Stores the bits of `rows` in `planes`.
///
/// # Safety
/// The rows must be readable, and their words in `planes` must be the caller's to write.
#[simd]
#[inline(never)]
pub unsafe fn compare<S: BitSimd>(simd: S, comparisons: &Comparisons, rows: &Rows, planes: Planes) {
    let (words, &Rows { start, stride, .. }) = (comparisons.flips.len(), rows);
    for (bounds, plane) in comparisons.bounds.iter().zip(planes) {
        for first in rows.channels.clone().step_by(WORD) {
            let (bounds, flips) = (bounds[first / WORD], comparisons.flips[first / WORD]);
            let to = plane.at(rows.pixels.start * words + first / WORD);
            let from = |row: usize| start.wrapping_add(row * stride + first - rows.channels.start);
            // SAFETY: `rows` has these channels of each pixel, and their words in the plane are this task's.
            unsafe {
                match rows.channels.end - first {
                    WORD.. => {
                        for row in 0..rows.pixels.len() {
                            to.add(row * words)
                                .write(simd.at_least_word(from(row), &bounds) ^ flips);
                        }
                    }
                    count => {
                        let mut values = [0.0; WORD];
                        for row in 0..rows.pixels.len() {
                            let vectors = (0..WORD / S::LANES).map(|vector| vector * S::LANES);
                            for at in vectors.filter(|&at| at < count) {
                                let vector = simd.load_up_to(from(row).add(at), count - at);
                                simd.store(values.as_mut_ptr().add(at), vector);
                            }
                            to.add(row * words)
                                .write(simd.at_least_word(values.as_ptr(), &bounds) ^ flips);
                        }
                    }
                }
            }
        }
    }
}
