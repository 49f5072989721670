//! Finds the columns of a patch whose transform would spoil an output. [`fewmul_winograd::guard`] has the
//! reasons. A tile here is one column of outputs, so the vectors run along the rows.

use fewmul_macros::simd;
use fewmul_winograd::guard::{SOUND_ENERGIES, least_share};

use super::Job;
use crate::{
    conv::winograd::{MOST_POINTS, Tile},
    isa::{Floats, Mask, Simd},
};

/// The rows of scratch memory that the guard takes, each as long as a plane's.
pub(super) const ROWS: usize = MOST_POINTS + 1;
/// The most rows of inputs that a tile reads, for any filter that the stem kernel takes.
const MOST_HEIGHT: usize = 2 * MOST_POINTS;

/// Returns `None` if every column is sound. Otherwise it gives a float for each column of the planes,
/// which is 0 if the tile whose windows start there is.
///
/// # Safety
/// The patch must be staged in `job.planes`, which has the plan's scratch memory.
#[simd]
#[inline(never)]
pub unsafe fn spoiled_columns<S: Simd>(simd: S, job: &Job, tile: &Tile) -> Option<*const f32> {
    let plan = &job.layer.plan;
    let ([height, width], [_, down, across]) = (plan.plane, plan.geometry.axes);
    let (outputs, zero, one) = (job.patch.rows.len(), simd.splat(0.0), simd.splat(1.0));
    // The flags, the tile's energy in each column, and then that of each row of windows.
    let row = |index: usize| job.planes.at(plan.guard_at() + index * width);
    let last = (job.patch.columns.len() - 1) * across.stride;

    let gains = job.weights.at(job.layer.weights.shape[0] - plan.geometry.channels);
    let mut energies = [zero; MOST_HEIGHT];
    // SAFETY: the planes and the guard's rows are `width` long. That is whole vectors, and leaves room
    // for a vector after the last window. The weights end with a gain for each channel.
    unsafe {
        for x in (0..last + across.kernel).step_by(S::LANES) {
            let mut total = zero;
            for (y, energy) in energies[..height].iter_mut().enumerate() {
                *energy = zero;
                for channel in 0..plan.geometry.channels {
                    let value = simd.load(job.planes.at((channel * height + y) * width + x));
                    *energy = (value * *gains.add(channel)).mul_add(value, *energy);
                }
                total += *energy;
            }
            simd.store(row(1).add(x), total);
            for output in 0..outputs {
                let mut window = zero;
                for &energy in &energies[output * down.stride..][..down.kernel] {
                    window += energy;
                }
                simd.store(row(2 + output).add(x), window);
            }
        }

        let share = least_share(down.kernel, height, tile.expected_error(plan.geometry.channels));
        let mut is_spoiled = false;
        for x in (0..=last).step_by(S::LANES) {
            let (mut total, mut spoiled) = (zero, zero);
            for index in 0..=outputs {
                let mut energy = zero;
                for tap in 0..across.kernel {
                    energy += simd.load(row(1 + index).add(x + tap));
                }
                if index == 0 {
                    total = energy;
                } else {
                    spoiled = energy.simd_ge(total * share).select(spoiled, one);
                }
            }
            spoiled = total.simd_ge(*SOUND_ENERGIES.start()).select(spoiled, one);
            spoiled = total.simd_le(*SOUND_ENERGIES.end()).select(spoiled, one);
            simd.store(row(0).add(x), spoiled);
            // Lanes past the last window have read what an earlier task left.
            let lanes = (last + 1 - x).min(S::LANES);
            is_spoiled |= spoiled.simd_gt(zero).to_bitmask() & ((1 << lanes) - 1) != 0;
        }
        is_spoiled.then_some(row(0).cast_const())
    }
}
