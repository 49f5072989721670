//! Activations on values that are in cache.

use std::{
    f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, LOG2_E},
    ops::Range,
};

use fewmul_ir::ops::Activation;
use fewmul_macros::simd;

use super::elementary::{LARGEST_ANGLE, log, sine};
use crate::isa::{Floats, Mask, Simd, Vector};

/// The vectors that go through an exponential together.
const TOGETHER: usize = 4;

/// Runs of floats that are evenly spaced, and do not overlap.
#[derive(Clone, Copy)]
pub struct Runs {
    pub count: usize,
    pub length: usize,
    pub stride: usize,
}

impl Runs {
    pub fn one(length: usize) -> Self {
        Self { count: 1, length, stride: length }
    }
}

/// Applies `activation` to each of `values`.
#[inline(always)]
pub fn activate_slice<S: Simd>(simd: S, activation: Activation, values: &mut [f32]) {
    let start = values.as_mut_ptr();
    // SAFETY: the one run is the slice.
    unsafe { activate(simd, activation, start, start, Runs::one(values.len())) }
}

/// Applies `activation` to `runs` from `from` on, and stores them in the same pattern.
///
/// # Safety
/// Both pointers must be valid for those floats. They may be equal.
#[simd]
#[inline(never)]
pub unsafe fn activate<S: Simd>(
    simd: S,
    activation: Activation,
    from: *const f32,
    to: *mut f32,
    runs: Runs,
) {
    let is_contiguous = runs.stride == runs.length || runs.count == 1;
    let runs = if is_contiguous { Runs::one(runs.count * runs.length) } else { runs };
    let spans = (0..runs.count).map(|run| run * runs.stride..run * runs.stride + runs.length);
    macro_rules! each {
        (|$x:ident| $result:expr) => {
            for Range { start: mut at, end } in spans {
                while at < end {
                    // SAFETY: `at..end` lies in one of the runs, for which `from` is readable.
                    let $x = unsafe { simd.load_up_to(from.add(at), end - at) };
                    let result = $result;
                    // SAFETY: `at..end` lies in one of the runs, for which `to` is writable.
                    unsafe { simd.store_up_to(to.add(at), end - at, result) };
                    at += S::LANES;
                }
            }
        };
    }
    // An exponential is one long chain of instructions, so several vectors go through it in step.
    macro_rules! with_exp {
        (|$x:ident| $argument:expr, |$e:ident| $result:expr) => {{
            let (mut at, mut end, total) = (0, runs.length, runs.count * runs.stride);
            while at < total {
                let (mut places, mut inputs) = ([(0, 0); TOGETHER], [simd.splat(0.0); TOGETHER]);
                let mut arguments = inputs;
                for i in 0..TOGETHER {
                    if at < total {
                        places[i] = (at, end - at);
                        // SAFETY: `at..end` lies in one of the runs, for which `from` is readable.
                        inputs[i] = unsafe { simd.load_up_to(from.add(at), end - at) };
                        at += S::LANES;
                        if at >= end {
                            (at, end) = (end - runs.length + runs.stride, end + runs.stride);
                        }
                    }
                }
                for (argument, $x) in arguments.iter_mut().zip(inputs) {
                    *argument = $argument;
                }
                let [mut results, _] = exponentials(simd, arguments);
                for (result, $x) in results.iter_mut().zip(inputs) {
                    let ($e, _) = (*result, $x);
                    *result = $result;
                }
                for ((at, available), result) in places.into_iter().zip(results) {
                    if available > 0 {
                        // SAFETY: this is a place that was just read, and `to` has the same runs.
                        unsafe { simd.store_up_to(to.add(at), available, result) };
                    }
                }
            }
        }};
    }
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    match activation {
        Activation::Clamp { low, high } => {
            each!(|x| simd.clamp(x, simd.splat(low), simd.splat(high)))
        }
        Activation::LeakyRelu(slope) => each!(|x| x.simd_lt(0.0).select(x * slope, x)),
        Activation::Elu { alpha, gain, width } => {
            each!(|x| x.simd_lt(0.0).select(exp_minus_one(simd, x / width) * alpha, x) * gain)
        }
        Activation::HardSigmoid { alpha, beta } => {
            each!(|x| simd.clamp(x.mul_add(alpha, beta), zero, one))
        }
        Activation::HardSwish => each!(|x| x * simd.clamp((x + 3.0) * (1.0 / 6.0), zero, one)),
        Activation::Sigmoid => with_exp!(|x| -x, |e| one / (e + 1.0)),
        Activation::Swish(steepness) => with_exp!(|x| x * -steepness, |e| x / (e + 1.0)),
        Activation::GeluTanh => {
            with_exp!(|x| (x * x).mul_add(0.044715, 1.0) * x * (-2.0 * FRAC_2_PI.sqrt()), |e| x
                / (e + 1.0))
        }
        Activation::Gelu => with_exp!(|x| x * x * -0.5, |e| {
            let tail = scaled_erfc(simd, x.abs() * FRAC_1_SQRT_2) * (e * 0.5);
            x * x.simd_lt(0.0).select(tail, one - tail)
        }),
        Activation::Erf => each!(|x| {
            // Near zero, one minus the complement would cancel.
            let series = [-1.0 / 1320.0, 1.0 / 216.0, -1.0 / 42.0, 0.1, -1.0 / 3.0, 1.0];
            let near = polynomial(simd, x * x, series) * x * FRAC_2_SQRT_PI;
            let is_near = x.abs().simd_lt(0.5);
            is_near.select(near, (one - scaled_erfc(simd, x.abs()) * exp(simd, -x * x)).copysign(x))
        }),
        Activation::Tanh => each!(|x| {
            let grown = exp_minus_one(simd, simd.clamp(x.abs() * 2.0, zero, simd.splat(20.0)));
            (grown / (grown + 2.0)).copysign(x)
        }),
        // tanh(ln(1 + e)) is a ratio of polynomials in e.
        Activation::Mish => each!(|x| {
            let e = exp(simd, simd.clamp(x, simd.splat(f32::NEG_INFINITY), simd.splat(20.0)));
            x * (e * (e + 2.0) / e.mul_add(e + 2.0, 2.0))
        }),
        Activation::Exp => with_exp!(|x| x, |e| e),
        Activation::Log => each!(|x| lanewise::<S>(x, log)),
        Activation::Sin | Activation::Cos => {
            let shift = if activation == Activation::Cos { 0.5 } else { 0.0 };
            each!(|x| match x.abs().simd_gt(LARGEST_ANGLE).any_true() {
                true => lanewise::<S>(x, |x| activation.apply(x.into()) as f32),
                false => lanewise::<S>(x, |x| sine(x, shift)),
            })
        }
        Activation::Square => each!(|x| x * x),
        Activation::Sqrt => each!(|x| x.sqrt()),
        Activation::Reciprocal => each!(|x| one / x),
        Activation::Sign => {
            each!(|x| x.simd_gt(0.0).select(one, x.simd_lt(0.0).select(-one, x * zero)))
        }
        Activation::Abs => each!(|x| x.abs()),
        Activation::Neg => each!(|x| -x),
        Activation::Floor => each!(|x| x.floor()),
        Activation::Ceil => each!(|x| x.ceil()),
        Activation::Round => each!(|x| x.round_ties_even()),
        // The rest are rare on large tensors.
        _ => {
            for at in spans.flatten() {
                // SAFETY: `at` lies in one of the runs, for which both pointers are valid.
                unsafe { *to.add(at) = activation.apply((*from.add(at)).into()) as f32 };
            }
        }
    }
}

#[inline(always)]
fn lanewise<S: Simd>(mut x: Vector<S>, function: impl Fn(f32) -> f32) -> Vector<S> {
    for lane in x.as_mut_slice() {
        *lane = function(*lane);
    }
    x
}

/// Evaluates a polynomial by Horner's rule. The highest power's coefficient comes first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: Vector<S>, coefficients: [f32; N]) -> Vector<S> {
    let mut sum = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// `e^x`, to a few units in the last place.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: Vector<S>) -> Vector<S> {
    exponentials(simd, [x])[0][0]
}

#[inline(always)]
fn exp_minus_one<S: Simd>(simd: S, x: Vector<S>) -> Vector<S> {
    exponentials(simd, [x])[1][0]
}

/// `e^x` and `e^x - 1`, each to a few units in the last place.
#[inline(always)]
fn exponentials<S: Simd, const N: usize>(simd: S, x: [Vector<S>; N]) -> [[Vector<S>; N]; 2] {
    // ln 2 in two parts. The first has few bits, so its product with `n` is exact.
    const LN2_HIGH: f32 = 355.0 / 512.0;
    const LN2_LOW: f32 = (std::f64::consts::LN_2 - LN2_HIGH as f64) as f32;
    let (mut n, mut r, mut growth, mut power) = (x, x, x, x);
    macro_rules! all {
        ($i:ident => $($statement:expr;)*) => {$(for $i in 0..N { $statement; })*};
    }
    all! { i =>
        // Beyond these the result is zero or infinite.
        r[i] = simd.clamp(x[i], simd.splat(-104.0), simd.splat(89.0));
        n[i] = (r[i] * LOG2_E).round_ties_even();
        r[i] = n[i].mul_add(-LN2_HIGH, r[i]);
        r[i] = n[i].mul_add(-LN2_LOW, r[i]);
        growth[i] = r[i].mul_add(1.0 / 5040.0, 1.0 / 720.0);
    }
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0] {
        all! { i => growth[i] = growth[i].mul_add(r[i], coefficient); }
    }
    all! { i =>
        power[i] = simd.scale(growth[i].mul_add(r[i], 1.0), n[i]);
        growth[i] = n[i].simd_eq(0.0).select(growth[i] * r[i], power[i] - 1.0);
    }
    [power, growth]
}

/// `e^(x²)` times `1 - erf(x)`, for `x` that is not negative. The latter is within 2e-7: this is
/// formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn scaled_erfc<S: Simd>(simd: S, x: Vector<S>) -> Vector<S> {
    let t = simd.splat(1.0) / x.mul_add(0.327_591_1, 1.0);
    polynomial(simd, t, [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6]) * t
}
