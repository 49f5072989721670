//! Finds the outputs of a tile that Winograd's algorithm would get wrong. [`fewmul_winograd::guard`] has
//! the reasons.
//!
//! The input transform has summed the tile's energy on the way. Nearly always, a few pixels then show
//! that no window is too quiet, because every window holds one of them. Only if they do not is each
//! window measured.

use fewmul_compiler::geometry::Geometry;
use fewmul_ir::ops::Axis;
use fewmul_macros::simd;
use fewmul_winograd::guard::{SOUND_ENERGIES, least_share};

use super::{Flags, Job, Origin, WinogradPlan, window::tap_offset};
use crate::{
    conv::winograd::MOST_POINTS,
    isa::{Floats, Mask, Simd},
};

/// Gives a tile of tiny inputs, as a vanishing gradient has, an energy that can be trusted. Those that are
/// too small even then are summed directly, since their transformed products could underflow.
const MAGNIFICATION: f32 = (1u64 << 30) as f32;

/// How much larger an output's error may be in 16 bits than in fp32. It keeps the guard about as strict as it is
/// there, since a stricter one would have ordinary feature maps summed directly. At the very worst, an output is
/// then a fifth of a typical output of its own window off.
const INT16_ALLOWANCE: f64 = 200.0;

/// What the guard needs to know of a layer.
#[derive(Clone, Debug)]
pub(super) struct Guard {
    /// The inputs that a tile reads, down and across.
    extents: [usize; 2],
    /// The neighbouring outputs whose windows share an input, down and across.
    overlaps: [usize; 2],
    /// See [`least_share`].
    least_share: f32,
}

impl Guard {
    pub fn new(WinogradPlan { geometry, tile, int16, .. }: &WinogradPlan) -> Self {
        let [deep, down, across] = tile.sides.map(|side| side.extent());
        let error = match int16 {
            Some(own) => own.error / INT16_ALLOWANCE,
            None => tile.expected_error(geometry.channels),
        };
        Self {
            extents: [down, across],
            overlaps: [1, 2].map(|i| geometry.axes[i].kernel.div_ceil(geometry.axes[i].stride)),
            least_share: least_share(geometry.taps(), deep * down * across, error),
        }
    }
}

impl WinogradPlan {
    /// The rows and the columns of a tile that lie inside the output.
    #[inline(always)]
    pub(super) fn counts(&self, y: usize, x: usize) -> [usize; 2] {
        let [down, across] = self.tilings;
        [(down, y), (across, x)].map(|(t, at)| (t.outputs - at).div_ceil(t.dilation).min(t.tile))
    }

    /// A bit for each output of the tile at `origin` that lies inside the output.
    pub(super) fn outputs_inside(&self, origin: Origin) -> u64 {
        let [rows, columns] = self.counts(origin.y, origin.x);
        (0..rows).fold(0, |bits, row| bits | ((1 << columns) - 1) << (row * self.tilings[1].tile))
    }
}

/// Writes the [`Flags`] of each group of one tile.
///
/// # Safety
/// `energies` must hold the tile's energy in each channel, and `flags` must have room for every group.
#[simd]
#[inline(never)]
pub(super) unsafe fn check_tile<S: Simd>(
    simd: S,
    job: &Job,
    origin: Origin,
    energies: *const f32,
    flags: *mut Flags,
) {
    let plan = &job.layer.plan;
    let (Geometry { groups, channels, axes: [deep, down, across], .. }, guard) =
        (&plan.geometry, &job.layer.guard);
    let [rows, columns] = plan.counts(origin.y, origin.x);
    for group in 0..*groups {
        let first = group * channels;
        let gains = job.weights.at(plan.gains_at() + first).cast_const();
        // SAFETY: `energies`, the gains and every pixel have the group's channels, and `flags` its place.
        unsafe {
            let total = fold(simd, [energies.add(first), gains], *channels, |x, gain, sum| {
                x.mul_add(gain, sum)
            });
            let total = total.reduce_sum();
            let mut is_sound = SOUND_ENERGIES.contains(&total);
            for i in shared_inputs(down, rows, guard.overlaps[0]) {
                for j in shared_inputs(across, columns, guard.overlaps[1]) {
                    let Some(pixel) = job.pixel(origin, [deep.kernel / 2, i, j]) else {
                        is_sound = false;
                        continue;
                    };
                    let energy =
                        fold(simd, [pixel.add(first), gains], *channels, |x, gain, sum| {
                            (x * gain).mul_add(x, sum)
                        });
                    is_sound &= energy.reduce_sum() >= total * guard.least_share;
                }
            }
            let scale = if total < *SOUND_ENERGIES.start() { MAGNIFICATION } else { 1.0 };
            flags.add(group).write(match is_sound {
                true => Flags::default(),
                false => measure_windows(simd, job, origin, first, scale),
            });
        }
    }
}

/// Inputs of a tile on one axis, such that the window of each of its `outputs` holds one.
#[inline(always)]
fn shared_inputs(axis: &Axis, outputs: usize, overlap: usize) -> impl Iterator<Item = usize> {
    // The middle of what the first and the last window of a run share is least likely to be padding.
    std::iter::successors(Some(0), move |first| Some(first + overlap))
        .take_while(move |&first| first < outputs)
        .map(move |first| {
            let last = outputs.min(first + overlap) - 1;
            ((first + last) * axis.stride + axis.kernel - 1) / 2
        })
}

/// The flags of the group that starts at `channel`, from its inputs times `scale`.
///
/// # Safety
/// The input must have a whole group from that channel on.
#[simd]
#[inline(never)]
unsafe fn measure_windows<S: Simd>(
    simd: S,
    job: &Job,
    origin: Origin,
    channel: usize,
    scale: f32,
) -> Flags {
    let plan = &job.layer.plan;
    let (Geometry { channels, axes: [deep, down, across], .. }, guard) =
        (&plan.geometry, &job.layer.guard);
    let [rows, columns] = plan.counts(origin.y, origin.x);
    // In 32 bits, the tests of all a row's windows fit one vector.
    let starts: [u32; MOST_POINTS] = std::array::from_fn(|x| (x * across.stride) as u32);
    // The tile's inputs that are not padding, as the taps of a filter that is as large as the tile.
    let within = |axis: &Axis, output: usize, kernel: usize| {
        Axis { kernel, ..*axis }.taps_within(output, 0..axis.size as isize)
    };
    let inside = [
        within(deep, origin.z, deep.kernel),
        within(down, origin.y, guard.extents[0]),
        within(across, origin.x, guard.extents[1]),
    ];

    let (corner, steps) = (job.corner(origin).wrapping_add(channel), job.tap_steps());
    let gains = job.weights.at(plan.gains_at() + channel).cast_const();
    let (mut total, mut windows) = (0.0, [[0f32; MOST_POINTS]; MOST_POINTS]);
    for k in inside[0].clone() {
        for i in inside[1].clone() {
            let (mut row, mut row_total) = ([0f32; MOST_POINTS], 0.0);
            for j in inside[2].clone() {
                let pixel = corner.wrapping_add(tap_offset(steps, [k, i, j]));
                // SAFETY: the pixel is inside the input, and it and the gains have the group's channels.
                let energy = unsafe { pixel_energy(simd, [pixel, gains], *channels, scale) };
                row_total += energy;
                for (sum, start) in row.iter_mut().zip(starts) {
                    let is_held = (j as u32).wrapping_sub(start) < across.kernel as u32;
                    *sum += if is_held { energy } else { 0.0 };
                }
            }
            total += row_total;
            for y in (0..rows).filter(|&y| i.wrapping_sub(y * down.stride) < down.kernel) {
                windows[y].iter_mut().zip(row).for_each(|(sum, part)| *sum += part);
            }
        }
    }

    let (mut flags, zero) = (Flags::default(), simd.splat(0.0));
    // No comparison with NaN holds, so then no window is loud enough.
    let least = if SOUND_ENERGIES.contains(&total) { total * guard.least_share } else { f32::NAN };
    for (y, windows) in windows[..rows].iter().enumerate() {
        for x in (0..columns).step_by(S::LANES) {
            // SAFETY: a row has `MOST_POINTS` floats.
            let window = unsafe { simd.load_up_to(windows[x..].as_ptr(), MOST_POINTS - x) };
            let place = |lanes: u32| {
                (u64::from(lanes) << x & ((1 << columns) - 1)) << (y * plan.tilings[1].tile)
            };
            let (zeros, nans) = (window.simd_eq(zero).to_bitmask(), window.is_nan().to_bitmask());
            let wanted = (1 << S::LANES) - 1;
            flags.zero |= place(zeros);
            flags.nan |= place(nans);
            flags.direct |= place(!(zeros | nans | window.simd_ge(least).to_bitmask()) & wanted);
        }
    }
    flags
}

/// The energy of `count` floats times `scale`, given with their gains. Although squares underflow, it is
/// zero only if they all are.
///
/// # Safety
/// Both pointers must be readable for `count` floats.
#[inline(always)]
unsafe fn pixel_energy<S: Simd>(simd: S, from: [*const f32; 2], count: usize, scale: f32) -> f32 {
    // SAFETY: both are readable for `count` floats.
    let (energy, magnitude) = unsafe {
        let energy =
            fold(simd, from, count, |x, gain, sum| (x * scale * gain).mul_add(x * scale, sum));
        (energy, fold(simd, from, count, |x, _, sum| sum + x.abs()))
    };
    (energy + magnitude.min(simd.splat(f32::MIN_POSITIVE))).reduce_sum()
}

/// Folds `count` floats into the lanes of a vector with `add(value, gain, sum)`.
///
/// # Safety
/// `values` and `gains` must be readable for `count` floats.
#[inline(always)]
unsafe fn fold<S: Simd>(
    simd: S,
    [values, gains]: [*const f32; 2],
    count: usize,
    add: impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector,
) -> S::Vector {
    let (mut sum, mut at) = (simd.splat(0.0), 0);
    // SAFETY: no load reaches past `count`.
    unsafe {
        while at + S::LANES <= count {
            sum = add(simd.load(values.add(at)), simd.load(gains.add(at)), sum);
            at += S::LANES;
        }
        if at < count {
            let left = count - at;
            let x = simd.load_partial(values.add(at), left);
            sum = add(x, simd.load_partial(gains.add(at), left), sum);
        }
    }
    sum
}
