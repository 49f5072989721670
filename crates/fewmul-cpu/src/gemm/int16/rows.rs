//! Quantises rows of inputs, into a worker's scratch memory.

use std::{mem::MaybeUninit, ops::RangeInclusive};

use fewmul_macros::simd;

use super::{INPUT_NORM, SCALE_SHIFT};
use crate::{
    gemm::{Lane, Run},
    isa::{Floats, LINE, Mask, Simd, Vector},
};

/// The most rows of one call.
pub const MOST_ROWS: usize = 64;

/// Squares may underflow, and a block loses less than this of its energy so. With it added, no norm is too low.
const LOST_ENERGY: f32 = 1e-35;

/// The norms of a row that hide [`LOST_ENERGY`], and whose squares have not overflowed.
const SOUND_NORMS: RangeInclusive<f32> = 1e-13..=f32::MAX;

/// Whether a row with this sum of its blocks' norms has been quantised faithfully. If not, it is too small or too
/// large for fp32 to hold its squares, or is not finite. It may also be all zeros, which are exact.
#[inline(always)]
pub fn is_in_range(norms: f32) -> bool {
    SOUND_NORMS.contains(&norms)
}

/// One block of some rows, and where it goes.
pub struct Quantization<'a> {
    pub block: &'a [Run],
    /// The factor for each input, counted from its tap's first.
    pub balance: *const f32,
    /// The first row's scale. Its numbers follow.
    pub target: *mut Lane,
    /// The lanes from one row to the next.
    pub stride: usize,
    /// It has a number for each row, to which the block's norm is added.
    pub norms: &'a mut [f32],
}

/// Quantises a block of each row. `source(row, tap)` is that tap's first input. Rows are written in order, and
/// each may spill into the vector after it.
///
/// # Safety
/// There must be at most [`MOST_ROWS`]. The sources and the balance must be readable for the block's runs, and the
/// target writable for the rows and a vector after each.
#[simd]
#[inline(never)]
pub unsafe fn quantize_rows<S: Simd>(
    simd: S,
    job: Quantization,
    source: impl Fn(usize, usize) -> *const f32,
) {
    let Quantization { block, balance, target, stride, norms } = job;
    let (mut factors, mut scales) = ([0f32; MOST_ROWS], [0f32; MOST_ROWS]);
    let rows = norms.len();
    // SAFETY: each run is readable in the sources and the balance. The arrays have whole vectors for the rows,
    // and each row of the target has its scale, its numbers and a vector more.
    unsafe {
        // All the scales come first, since each is the end of a long chain of instructions.
        for first in (0..rows).step_by(S::LANES) {
            let mut energies = MaybeUninit::<[Vector<S>; LINE]>::uninit();
            let energies = energies.as_mut_ptr().cast::<Vector<S>>();
            for i in 0..S::LANES {
                let mut sums = [simd.splat(0.0); 2];
                for run in if first + i < rows { block } else { &[] } {
                    for_pairs(
                        simd,
                        (source(first + i, run.tap), balance),
                        run,
                        #[inline(always)]
                        |_, [a, b]| sums = [a.mul_add(a, sums[0]), b.mul_add(b, sums[1])],
                    );
                }
                energies.add(i).write(sums[0] + sums[1]);
            }
            let (energy, zero) = (sum_each::<S>(energies), simd.splat(0.0));
            let bound = (energy + LOST_ENERGY).sqrt();
            let norm = energy.simd_eq(0.0).select(zero, bound);
            simd.store(factors.as_mut_ptr().add(first), simd.splat(INPUT_NORM) / bound);
            simd.store(scales.as_mut_ptr().add(first), norm * (1.0 / (INPUT_NORM * SCALE_SHIFT)));
            let totals = norms.as_mut_ptr().add(first);
            simd.store_up_to(totals, rows - first, simd.load_up_to(totals, rows - first) + norm);
        }
        for row in 0..rows {
            let (start, factor) = (target.add(row * stride), simd.splat(factors[row]));
            start.cast::<f32>().write(scales[row]);
            let mut to = start.add(1).cast::<i16>();
            for run in block {
                for_pairs(
                    simd,
                    (source(row, run.tap), balance),
                    run,
                    #[inline(always)]
                    |at, [a, b]| {
                        let numbers = simd.narrow16(simd.round(a * factor), simd.round(b * factor));
                        simd.store_ints(to.add(at), numbers);
                    },
                );
                to = to.add(run.kc);
            }
        }
    }
}

/// Calls `visit` on each two vectors of a run's balanced inputs, with their place in the run. The last are filled
/// up with zeros.
///
/// # Safety
/// The inputs and the balance must be readable for the run.
#[inline(always)]
unsafe fn for_pairs<S: Simd>(
    simd: S,
    (inputs, balance): (*const f32, *const f32),
    &Run { start, kc, .. }: &Run,
    mut visit: impl FnMut(usize, [Vector<S>; 2]),
) {
    // SAFETY: no load reaches past the run.
    unsafe {
        let (inputs, balance, mut at) = (inputs.add(start), balance.add(start), 0);
        macro_rules! balanced {
            ($at:expr, $count:expr) => {
                simd.load_up_to(inputs.add($at), $count) * simd.load_up_to(balance.add($at), $count)
            };
        }
        while at + 2 * S::LANES <= kc {
            visit(at, [balanced!(at, S::LANES), balanced!(at + S::LANES, S::LANES)]);
            at = simd.opaque_index(at + 2 * S::LANES);
        }
        if at + S::LANES < kc {
            visit(at, [balanced!(at, S::LANES), balanced!(at + S::LANES, kc - at - S::LANES)]);
        } else if at < kc {
            visit(at, [balanced!(at, kc - at), simd.splat(0.0)]);
        }
    }
}

/// A vector whose lane `i` is the sum of the lanes of vector `i`.
///
/// # Safety
/// There must be `S::LANES` vectors, which it overwrites.
#[inline(always)]
unsafe fn sum_each<S: Simd>(vectors: *mut Vector<S>) -> Vector<S> {
    // SAFETY: every index is below `S::LANES`.
    unsafe {
        for round in 1..=S::LANES.ilog2() {
            let half = S::LANES >> round;
            for i in 0..half {
                let (low, high) = (*vectors.add(i)).interleave(*vectors.add(i + half));
                *vectors.add(i) = low + high;
            }
        }
        *vectors
    }
}
