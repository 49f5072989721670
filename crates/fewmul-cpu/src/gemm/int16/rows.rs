//! Quantises rows of inputs, into a worker's scratch memory.

use std::{mem::MaybeUninit, ops::RangeInclusive};

use fewmul_macros::simd;

use super::{Block, INPUT_NORM, SCALE_SHIFT};
use crate::{
    gemm::{Lane, Run},
    isa::{Floats, Mask, Simd, Vector, prefetch},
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

/// The rows that go through a loop together. They share its overhead, and the loads of the balance.
const TOGETHER: usize = 4;

/// One block of some rows, and where it goes.
pub struct Quantization<'a> {
    pub block: &'a Block,
    /// The factor for each input, counted from its tap's first.
    pub balance: *const f32,
    /// The first row's pairs, and the lanes from one row's to the next.
    pub pairs: (*mut Lane, usize),
    /// The same for the scales.
    pub scales: (*mut f32, usize),
    /// It has a number for each row, to which the block's norm is added.
    pub norms: &'a mut [f32],
}

/// Quantises a block of each row. `source(row, tap)` is that tap's first input.
///
/// # Safety
/// `norms` must have 1 to [`MOST_ROWS`] rows. The sources and the balance must be readable for the block's runs. Each row
/// must have room for its scale, and for the block's `row_lanes`.
#[simd]
#[inline(never)]
pub unsafe fn quantize_rows<S: Simd>(
    simd: S,
    job: Quantization,
    source: impl Fn(usize, usize) -> *const f32,
) {
    let Quantization { block, balance, pairs, scales, norms } = job;
    let (rows, zero) = (norms.len(), simd.splat(0.0));
    let mut space = MaybeUninit::<([Vector<S>; MOST_ROWS], [[f32; MOST_ROWS]; 2])>::uninit();
    // SAFETY: each run is readable in the sources and the balance, and each row has room. The arrays in `space` have
    // whole vectors for the rows, and each loop fills what the next one reads.
    unsafe {
        let energies = (&raw mut (*space.as_mut_ptr()).0).cast::<Vector<S>>();
        let factors = (&raw mut (*space.as_mut_ptr()).1).cast::<f32>();
        let own_scales = factors.add(MOST_ROWS);
        for first in (0..rows).step_by(TOGETHER) {
            // Past the last row, that one is done again.
            let own: [usize; TOGETHER] = std::array::from_fn(|i| (first + i).min(rows - 1));
            let mut sums = [[zero; 2]; TOGETHER];
            for run in &block.runs {
                for_pairs(
                    simd,
                    (own.map(|row| source(row, run.tap)), balance),
                    run,
                    #[inline(always)]
                    |i, _, [a, b]| sums[i] = [a.mul_add(a, sums[i][0]), b.mul_add(b, sums[i][1])],
                );
            }
            for (i, [a, b]) in sums.into_iter().enumerate() {
                energies.add(first + i).write(a + b);
            }
        }
        for row in rows.next_multiple_of(TOGETHER)..rows.next_multiple_of(S::LANES) {
            energies.add(row).write(zero);
        }

        // The scales have a loop of their own, since each is the end of a long chain of instructions.
        for first in (0..rows).step_by(S::LANES) {
            let energy = sum_each::<S>(energies.add(first));
            let bound = (energy + LOST_ENERGY).sqrt();
            let norm = energy.simd_eq(0.0).select(zero, bound);
            simd.store(factors.add(first), simd.splat(INPUT_NORM) / bound);
            simd.store(own_scales.add(first), norm * (1.0 / (INPUT_NORM * SCALE_SHIFT)));
            let totals = norms.as_mut_ptr().add(first);
            simd.store_up_to(totals, rows - first, simd.load_up_to(totals, rows - first) + norm);
        }

        for first in (0..rows).step_by(TOGETHER) {
            let own: [usize; TOGETHER] = std::array::from_fn(|i| (first + i).min(rows - 1));
            let (mut targets, mut factor) = ([pairs.0.cast::<i16>(); TOGETHER], [zero; TOGETHER]);
            for (i, row) in own.into_iter().enumerate() {
                scales.0.add(row * scales.1).write(*own_scales.add(row));
                (targets[i], factor[i]) =
                    (pairs.0.add(row * pairs.1).cast(), simd.splat(*factors.add(row)));
            }
            // In order, since a run's last vector may reach into the next one's place.
            for run in &block.runs {
                for_pairs(
                    simd,
                    (own.map(|row| source(row, run.tap)), balance),
                    run,
                    #[inline(always)]
                    |i, at, [a, b]| {
                        let (a, b) = (simd.round(a * factor[i]), simd.round(b * factor[i]));
                        // A large group's rows have left the core's cache, and the next one is written next.
                        prefetch(targets[i].wrapping_add(at + 2 * block.row_lanes));
                        simd.store_ints(targets[i].add(at), simd.narrow16(a, b));
                    },
                );
                targets = targets.map(|target| target.wrapping_add(run.kc));
            }
        }
    }
}

/// Calls `visit(row, at, vectors)` on each two vectors of a run's balanced inputs, with their place in the run. The
/// last are filled up with zeros.
///
/// # Safety
/// The rows and the balance must be readable for the run.
#[inline(always)]
unsafe fn for_pairs<S: Simd>(
    simd: S,
    (rows, balance): ([*const f32; TOGETHER], *const f32),
    &Run { start, kc, .. }: &Run,
    mut visit: impl FnMut(usize, usize, [Vector<S>; 2]),
) {
    let (rows, balance) = (rows.map(|row| row.wrapping_add(start)), balance.wrapping_add(start));
    let mut at = 0;
    macro_rules! visit_rows {
        (|$from:ident| $load:expr) => {{
            // SAFETY: the caller of this macro loads only what is left of the run.
            let [a, b] = unsafe {
                let $from = balance.add(at);
                $load
            };
            for (i, row) in rows.into_iter().enumerate() {
                // SAFETY: as for the balance.
                let [x, y] = unsafe {
                    let $from = row.add(at);
                    $load
                };
                visit(i, at, [x * a, y * b]);
            }
        }};
    }
    while at + 2 * S::LANES <= kc {
        visit_rows!(|from| [simd.load(from), simd.load(from.add(S::LANES))]);
        at = simd.opaque_index(at + 2 * S::LANES);
    }
    if at + S::LANES < kc {
        visit_rows!(|from| [
            simd.load(from),
            simd.load_partial(from.add(S::LANES), kc - at - S::LANES)
        ]);
    } else if at < kc {
        visit_rows!(|from| [simd.load_up_to(from, kc - at), simd.splat(0.0)]);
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
