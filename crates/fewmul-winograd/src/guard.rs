//! Which outputs of a tile Winograd's algorithm gets right.
//!
//! Every output is a sum over the whole tile, in which the inputs outside its own window cancel. They
//! cancel only up to rounding, and not at all if they are not finite. So a kernel measures the energy,
//! which is the sum of squares, of each tile and of each window in it, and computes directly the outputs
//! whose window is too quiet for its tile. A sum of squares takes one multiply-add for each input, and
//! unlike a maximum it passes NaN on. Each channel's squares count by its [gain](into_gains), or one channel
//! in larger units, with weights to match, would hide what happens in the others.

use std::ops::RangeInclusive;

/// The energies that can be trusted in fp32. Below them squares underflow. Above them, the transforms
/// and products could overflow with weights of up to [`LARGEST_WEIGHT`] where a direct sum would not.
pub const SOUND_ENERGIES: RangeInclusive<f32> = 1e-30..=1e30;

/// The largest magnitude of a weight that a Winograd kernel takes.
pub const LARGEST_WEIGHT: f32 = 1e12;

/// A layer's largest weight has to reach this, unless all are zero, or their transform could underflow.
pub const LEAST_WEIGHT: f32 = 1e-19;

/// The error that an output may have, relative to a typical output of its own window.
const OWN_ERROR: f64 = 1e-3;

/// How much worse than the expected error an output's can be. With all of a tile's energy in its worst
/// pixel, the worst output of F(6×6, 3×3) has 8.5 times the mean deviation, and the rest is for the tail.
const WORST_CASE: f64 = 40.0;

/// The share of a tile's energy that a window needs for its output to be kept.
///
/// The tile reads `pixels`, a window has `taps` of them, and `error` is the layer's
/// [`expected_error`](crate::expected_error).
pub fn least_share(taps: usize, pixels: usize, error: f64) -> f32 {
    // Feature maps of trained networks stay within the lower bound. The upper one limits how far an output's
    // sign can be in doubt, however accurate the tile.
    let contrast = (OWN_ERROR / (WORST_CASE * error)).powi(2).clamp(10.0, 1024.0);
    (taps as f64 / pixels as f64 / contrast) as f32
}

/// Turns the sum of the squared weights on each channel of a group into the factor for its energy.
pub fn into_gains(sums: &mut [f32]) {
    // No gain is zero, so a value that is not finite is still noticed.
    const LEAST_GAIN: f32 = 1e-30;
    let largest = sums.iter().copied().fold(0.0, f32::max);
    for sum in sums {
        *sum = if largest > 0.0 { (*sum / largest).max(LEAST_GAIN) } else { 1.0 };
    }
}
