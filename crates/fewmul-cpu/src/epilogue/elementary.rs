//! The logarithm and the sine of one fp32 number, to a few units in the last place. They have no
//! branches and no calls, so the compiler vectorises a loop over them.

use std::f64::consts::{FRAC_1_PI, LN_2, PI};

#[inline(always)]
pub fn log(x: f32) -> f32 {
    const LN2_HIGH: f32 = 355.0 / 512.0;
    const LN2_LOW: f32 = (LN_2 - LN2_HIGH as f64) as f32;
    // A subnormal number has no exponent to read until it is scaled.
    let (normal, shift) = if x < f32::MIN_POSITIVE { (x * 8_388_608.0, 23) } else { (x, 0) };
    // The mantissa is taken to lie between the roots of 1/2 and of 2, where the series is short.
    let bits = normal.to_bits() as i32;
    let exponent = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let mantissa = f32::from_bits(bits.wrapping_sub(exponent << 23) as u32);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let square = ratio * ratio;
    let tail =
        square * (2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0 + square * (2.0 / 9.0))));
    let octaves = (exponent - shift) as f32;
    let finite = octaves * LN2_HIGH + (2.0 * ratio + (ratio * tail + octaves * LN2_LOW));
    let special = if x == 0.0 { f32::NEG_INFINITY } else { f32::NAN };
    let positive = if x == f32::INFINITY { x } else { finite };
    if x > 0.0 { positive } else { special }
}

/// Up to this, [`sine`] finds the remainder of an angle well enough even near a zero.
pub const LARGEST_ANGLE: f32 = 1_048_576.0;

/// `sin(x + π * shift)`, for a shift of 0 or 1/2.
#[inline(always)]
pub fn sine(x: f32, shift: f64) -> f32 {
    /// Adding this rounds a small number to a whole one, which it leaves in the low bits.
    const COARSE: f64 = 6_755_399_441_055_744.0;
    /// π in two parts, of which the first is short enough that its multiples are exact.
    const PI_HIGH: f64 = f64::from_bits(PI.to_bits() >> 22 << 22);
    const PI_LOW: f64 = (PI - PI_HIGH) + 1.224_646_799_147_353_2e-16;
    let rounded = f64::from(x) * FRAC_1_PI + shift + COARSE;
    let half_turns = rounded - COARSE - shift;
    let angle = (f64::from(x) - half_turns * PI_HIGH - half_turns * PI_LOW) as f32;
    let (square, mut series) = (angle * angle, 1.0);
    for factors in [12.0 * 13.0, 10.0 * 11.0, 8.0 * 9.0, 6.0 * 7.0, 4.0 * 5.0, 2.0 * 3.0] {
        series = 1.0 - series * (square * (1.0 / factors));
    }
    // Each half turn changes the sign.
    f32::from_bits((angle * series).to_bits() ^ (rounded.to_bits() as u32) << 31)
}
