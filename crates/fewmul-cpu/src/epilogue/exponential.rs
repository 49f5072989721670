//! Exponentials of vectors, and the functions that are built on them.
//!
//! Each is one long chain of instructions, so they take several vectors through it in step.

use std::f32::consts::LOG2_E;

use crate::isa::{Floats, Mask, ROUNDER, Simd, Vector};

/// Evaluates each statement for every index below `N`, before the next statement.
macro_rules! in_step {
    ($i:ident => $($statement:expr;)*) => {$(for $i in 0..N { $statement; })*};
}

/// Evaluates a polynomial by Horner's rule. The highest power's coefficient comes first.
#[inline(always)]
pub fn polynomial<S: Simd, const N: usize, const TERMS: usize>(
    simd: S,
    x: [Vector<S>; N],
    coefficients: [f32; TERMS],
) -> [Vector<S>; N] {
    let mut sums = [simd.splat(coefficients[0]); N];
    for &coefficient in &coefficients[1..] {
        in_step! { i => sums[i] = simd.fence(sums[i].mul_add(x[i], coefficient)); }
    }
    sums
}

/// `e^x`, to a few units in the last place.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: Vector<S>) -> Vector<S> {
    exponentials(simd, [x])[0][0]
}

#[inline(always)]
pub fn exp_minus_one<S: Simd>(simd: S, x: Vector<S>) -> Vector<S> {
    exponentials(simd, [x])[1][0]
}

/// `e^x` and `e^x - 1`, each to a few units in the last place, subnormal results included.
#[inline(always)]
pub fn exponentials<S: Simd, const N: usize>(simd: S, x: [Vector<S>; N]) -> [[Vector<S>; N]; 2] {
    // ln 2 in two parts. The first has few bits, so its product with `n` is exact.
    const LN2_HIGH: f32 = 355.0 / 512.0;
    const LN2_LOW: f32 = (std::f64::consts::LN_2 - LN2_HIGH as f64) as f32;
    const SERIES: [f32; 7] =
        [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0];
    let (mut n, mut r, mut power) = (x, x, x);
    in_step! { i =>
        // Beyond these the result is zero or infinite.
        r[i] = simd.clamp(x[i], simd.splat(-104.0), simd.splat(89.0));
        n[i] = (r[i] * LOG2_E).round_ties_even();
        r[i] = n[i].mul_add(-LN2_HIGH, r[i]);
        r[i] = n[i].mul_add(-LN2_LOW, r[i]);
    }
    let mut growth = polynomial(simd, r, SERIES);
    in_step! { i =>
        power[i] = simd.scale(growth[i].mul_add(r[i], 1.0), n[i]);
        growth[i] = n[i].simd_eq(0.0).select(growth[i] * r[i], power[i] - 1.0);
    }
    [power, growth]
}

/// `2^t + addend`, for `t` from -127 to 128 or NaN, with the power within 2e-7. Those ends give 0 and infinity.
///
/// It takes half of the instructions of [`exponentials`], because it has no subnormal results.
#[inline(always)]
fn exp2_plus<S: Simd, const N: usize>(simd: S, t: [Vector<S>; N], addend: f32) -> [Vector<S>; N] {
    /// A minimax fit of the relative error from -1/2 to 1/2.
    #[expect(clippy::approx_constant, reason = "the fit moves its slope away from ln 2")]
    const FIT: [f32; 6] =
        [0.001_326_473_9, 0.009_671_517, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0];
    let (mut rounded, mut fraction) = (t, t);
    in_step! { i =>
        rounded[i] = t[i] + ROUNDER;
        fraction[i] = t[i] - (rounded[i] - ROUNDER);
    }
    let mut powers = polynomial(simd, fraction, FIT);
    in_step! { i => powers[i] = powers[i].mul_add(simd.power_of_two(rounded[i]), addend); }
    powers
}

/// `2^t` for `t` that is not positive. What would be subnormal is 0.
#[inline(always)]
pub fn decay<S: Simd, const N: usize>(simd: S, mut t: [Vector<S>; N]) -> [Vector<S>; N] {
    in_step! { i => t[i] = simd.at_least(t[i], simd.splat(-127.0)); }
    exp2_plus(simd, t, 0.0)
}

/// `1 + 2^t`: the divisor of a sigmoid.
#[inline(always)]
pub fn one_plus_exp2<S: Simd, const N: usize>(simd: S, mut t: [Vector<S>; N]) -> [Vector<S>; N] {
    // Below -30 the power is lost in the sum, and it stays a normal number.
    in_step! { i => t[i] = simd.clamp(t[i], simd.splat(-30.0), simd.splat(128.0)); }
    exp2_plus(simd, t, 1.0)
}

/// The normal distribution's tail beyond `|x|`, within 1e-7, and within 1e-5 of itself up to 3.
#[inline(always)]
pub fn normal_tail<S: Simd, const N: usize>(simd: S, mut x: [Vector<S>; N]) -> [Vector<S>; N] {
    /// A minimax fit of the tail's base-2 logarithm up to 6.5, weighted by the tail to the power 3/4. It goes on
    /// falling after that.
    const FIT: [f32; 9] = [
        -1.890_49e-6,
        2.855_959_4e-5,
        -1.376_268_3e-4,
        -2.459_425_6e-4,
        0.007_192_9,
        -0.052_575_137,
        -0.459_186_35,
        -1.151_107_2,
        -1.0,
    ];
    in_step! { i => x[i] = x[i].abs(); }
    decay(simd, polynomial(simd, x, FIT))
}
