//! Balances the rows of the paired GEMM, and finds the outliers.

use std::{ops::RangeInclusive, slice};

use fewmul_macros::simd;

use super::{BalancedRows, PAIRED_MR, QUAD, offset_of, root_and_reciprocal};
use crate::isa::{Floats, LINE, Mask, Simd};

/// The mean squares for which no square that matters underflows, and no result overflows.
const IN_RANGE: RangeInclusive<f32> = 1e-24..=1e24;
/// The least part of a row's squares that has to lie in the channels which every filter reads.
const LEAST_READ: f32 = 1.0 / 1024.0;

/// The most that may lie in one channel.
const MOST_IN_ONE: f32 = 1.0 - 1.0 / 1024.0;

/// Stores the balanced form of `sources` as the block of `target` from row `first` on.
///
/// # Safety
/// Each source must have K floats, and `target` room for that block. The two lists must be those of the layer's
/// [`PairedPanels`](super::PairedPanels).
#[simd]
pub unsafe fn balance_rows<S: Simd>(
    simd: S,
    sources: [*const f32; PAIRED_MR],
    [gains, are_read]: [*const f32; 2],
    target: &BalancedRows,
    first: usize,
) {
    let (slices, zero) = (target.slices, simd.splat(0.0));
    let (k, whole) = (slices.k, slices.k / S::LANES * S::LANES);
    // Evaluates the body for each vector of a part of K, with the whole ones in a loop of their own.
    macro_rules! vectors {
        ($part:expr, |$at:ident, $lanes:ident| $body:block) => {
            for $at in ($part.start..$part.end.min(whole)).step_by(S::LANES) {
                let $lanes = S::LANES;
                $body
            }
            if $part.end > whole {
                let ($at, $lanes) = (whole, k % S::LANES);
                $body
            }
        };
    }
    // SAFETY: sources are read up to K. The lists and the target have whole vectors.
    unsafe {
        let [mut all, mut read, mut loudest] = [[zero; PAIRED_MR]; 3];
        vectors!(0..k, |at, lanes| {
            let (gain, is_read) = (simd.load(gains.add(at)), simd.load(are_read.add(at)));
            for row in 0..PAIRED_MR {
                let x = simd.load_up_to(sources[row].add(at), lanes) * gain;
                let square = x * x;
                (all[row], read[row]) = (all[row] + square, square.mul_add(is_read, read[row]));
                loudest[row] = loudest[row].max(square);
            }
        });

        let mut factors = [zero; PAIRED_MR];
        for row in 0..PAIRED_MR {
            let (all, read) = (all[row].reduce_sum(), read[row].reduce_sum());
            let mean = all * (1.0 / k as f32);
            let is_spread =
                read >= all * LEAST_READ && !loudest[row].simd_gt(all * MOST_IN_ONE).any_true();
            let [scale, factor] = if IN_RANGE.contains(&mean) && is_spread {
                root_and_reciprocal(mean)
            } else if is_zero(slice::from_raw_parts(sources[row], k)) {
                // The scale 0 gives exactly the bias.
                [0.0; 2]
            } else {
                [f32::NAN, 0.0]
            };
            target.terms_of(first + row).write(scale);
            factors[row] = simd.splat(factor);
        }

        let starts_pair = simd.each_lane(|i| (i % QUAD) as f32).simd_eq(0.0);
        for index in 0..slices.count {
            let (part, block, mut pairs) =
                (slices.get(index), target.at(index, first), [zero; PAIRED_MR]);
            vectors!(part, |at, lanes| {
                let (gain, to) = (simd.load(gains.add(at)), block.add(offset_of(at - part.start)));
                for row in 0..PAIRED_MR {
                    let x = simd.load_up_to(sources[row].add(at), lanes) * gain * factors[row];
                    pairs[row] = x.mul_add(simd.shuffle(x, |i| i | 1), pairs[row]);
                    simd.store(to.add(row * LINE), x);
                }
            });
            for (row, pairs) in pairs.into_iter().enumerate() {
                target
                    .terms_of(first + row)
                    .add(1 + index)
                    .write(-starts_pair.select(pairs, zero).reduce_sum());
            }
        }
    }
}

/// It compares bits, since this thread may take subnormal numbers for zero.
#[inline(never)]
fn is_zero(row: &[f32]) -> bool {
    row.iter().fold(0, |bits, x| bits | x.abs().to_bits()) == 0
}
