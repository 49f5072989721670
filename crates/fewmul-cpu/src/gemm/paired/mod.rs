//! The GEMM with Winograd's inner product of 1968, for processors whose adders have ports of their own.
//!
//! ```text
//! a0*b0 + a1*b1 = (a0 + b1) * (a1 + b0) - a0*a1 - b0*b1
//! ```
//!
//! The last two terms are summed once for a row and once for a filter, so a pair of products costs one
//! multiply-add and two additions. Of each [`QUAD`] along K the first two are paired, which keeps both kinds of
//! port busy: three multiply-adds do the work of four.
//!
//! An input is added to a weight, so they must be of one size or the smaller loses its digits. Powers of two
//! see to that, and round nothing. Each channel's *gain* moves from its weights to its inputs, and then each
//! filter and each row is scaled to a root mean square near 1. The error is then relative to the row's and the
//! filter's norms, and no longer to the products themselves. Three kinds of row are *outliers*, which the caller
//! multiplies directly:
//!
//! - Those that are not finite, or whose squares leave fp32's range.
//! - Those that have nearly all their size in channels that some filter leaves out, since that filter's result
//!   would be lost among them.
//! - Those that have nearly all of it in one channel. A one-hot row picks out weights, and should give them exactly.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod rows;
mod sweep;
mod weights;

use std::ops::Range;

pub use self::{
    rows::balance_rows,
    sweep::{PairedSweep, multiply_rows},
    weights::PairedPanels,
};
use crate::isa::LINE;

/// The steps along K that have one pair.
pub const QUAD: usize = 4;
/// The rows of a block. Their accumulators leave registers for a pair's weights, inputs and sums.
pub const PAIRED_MR: usize = 4;
/// The relative L2 error of a layer, whatever its K: each slice is corrected on its own.
pub const PAIRED_ERROR: f64 = 2e-6;

/// The floats in a slice of a panel, which stays in the first-level cache while the rows pass.
const SLICE_FLOATS: usize = 6 << 10;

/// How K is cut into slices, each of which starts on a cache line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slices {
    pub k: usize,
    pub count: usize,
    length: usize,
}

impl Slices {
    pub fn new(k: usize, widest_panel: usize) -> Self {
        let length = k.div_ceil(k.div_ceil(SLICE_FLOATS / widest_panel)).next_multiple_of(LINE);
        Self { k, count: k.div_ceil(length), length }
    }

    /// The last one has zeros up to a whole quad.
    #[inline(always)]
    fn get(&self, index: usize) -> Range<usize> {
        index * self.length..((index + 1) * self.length).min(self.k.next_multiple_of(QUAD))
    }
}

/// Balanced rows, in the order that the micro-kernel reads them: `[slice][block][cache line of K][row]`.
///
/// That is one stream, which the hardware prefetches, and one pointer. The micro-kernel has no slots to spare
/// for more of either.
#[derive(Clone, Copy)]
pub struct BalancedRows {
    pub slices: Slices,
    /// The rows that it has room for, in whole blocks.
    pub capacity: usize,
    pub start: *mut f32,
    /// For each row: its scale, or NaN for an outlier, and then what its sums start from in each slice.
    pub terms: *mut f32,
}

impl BalancedRows {
    /// The floats of the rows, and of their terms.
    pub fn sizes(slices: Slices, capacity: usize) -> [usize; 2] {
        [capacity * slices.k.next_multiple_of(LINE), capacity * (1 + slices.count)]
    }

    /// Where a row's first line of a slice lies.
    #[inline(always)]
    fn at(&self, slice: usize, row: usize) -> *mut f32 {
        let (part, slot) = (self.slices.get(slice), row % PAIRED_MR);
        let block = (row - slot) * part.len().next_multiple_of(LINE);
        self.start.wrapping_add(part.start * self.capacity + block + slot * LINE)
    }

    #[inline(always)]
    fn terms_of(&self, row: usize) -> *mut f32 {
        self.terms.wrapping_add(row * (1 + self.slices.count))
    }

    /// # Safety
    /// That row must have been balanced.
    #[inline(always)]
    pub unsafe fn is_outlier(&self, row: usize) -> bool {
        // SAFETY: balancing has written the row's scale.
        unsafe { (*self.terms_of(row)).is_nan() }
    }
}

/// How far element `k` of a slice lies from the first of its row.
#[inline(always)]
const fn offset_of(k: usize) -> usize {
    k / LINE * PAIRED_MR * LINE + k % LINE
}

/// The largest power of two that is no more than `x`, which is positive and normal.
#[inline(always)]
fn power_below(x: f32) -> f32 {
    f32::from_bits(x.to_bits() & f32::INFINITY.to_bits())
}

/// The power of two that is nearest to the root of `square`, which is positive and normal, and its reciprocal.
#[inline(always)]
fn root_and_reciprocal(square: f32) -> [f32; 2] {
    let exponent = ((square.to_bits() >> 23) as i32 - 126) >> 1;
    [exponent, -exponent].map(|own| f32::from_bits(((own + 127) as u32) << 23))
}
