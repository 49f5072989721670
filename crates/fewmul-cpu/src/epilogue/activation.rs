//! Activations on values that are in cache.

use std::f32::consts::{FRAC_2_PI, FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use fewmul_ir::ops::Activation;
use fewmul_macros::simd;

use super::{
    elementary::{LARGEST_ANGLE, log, sine},
    exponential::{exp, exp_minus_one, exponentials, normal_tail, one_plus_exp2, polynomial},
};
use crate::isa::{Floats, Mask, Simd, Vector};

/// The vectors that go through a common activation together.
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
    // One vector at a time, for the rarer activations, whose code would otherwise be large.
    macro_rules! each {
        (|$x:ident| $result:expr) => {
            for start in (0..runs.count).map(|run| run * runs.stride) {
                for at in (0..runs.length).step_by(S::LANES) {
                    // SAFETY: the rest of this run is readable through `from`.
                    let $x = unsafe { simd.load_up_to(from.add(start + at), runs.length - at) };
                    let result = $result;
                    // SAFETY: the rest of this run is writable through `to`.
                    unsafe { simd.store_up_to(to.add(start + at), runs.length - at, result) };
                }
            }
        };
    }
    // `$result` of each input `$x`, and of the `$y` that `$function` makes of its `$argument`.
    macro_rules! together {
        (|$x:ident| $argument:expr => $function:expr => |$y:ident| $result:expr) => {{
            // SAFETY: both pointers are valid for the runs.
            unsafe {
                map_runs(simd, from, to, runs, #[inline(always)] |inputs| {
                    let mut values = inputs;
                    for (value, $x) in values.iter_mut().zip(inputs) {
                        *value = $argument;
                    }
                    values = $function(simd, values);
                    for (value, $x) in values.iter_mut().zip(inputs) {
                        let ($y, _) = (*value, $x);
                        *value = $result;
                    }
                    values
                })
            }
        }};
        (|$x:ident| $result:expr) => {
            together!(|$x| $result => unchanged => |y| y)
        };
    }
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    match activation {
        Activation::Clamp { low, high } => {
            each!(|x| simd.clamp(x, simd.splat(low), simd.splat(high)))
        }
        Activation::LeakyRelu(slope) => together!(|x| x.simd_lt(0.0).select(x * slope, x)),
        Activation::Elu { alpha, gain, width } => {
            each!(|x| x.simd_lt(0.0).select(exp_minus_one(simd, x / width) * alpha, x) * gain)
        }
        Activation::HardSigmoid { alpha, beta } => {
            each!(|x| simd.clamp(x.mul_add(alpha, beta), zero, one))
        }
        Activation::HardSwish => together!(|x| hard_swish(simd, x)),
        Activation::Sigmoid => together!(|x| x * -LOG2_E => one_plus_exp2 => |d| one / d),
        Activation::Swish(steepness) => {
            together!(|x| x * (-steepness * LOG2_E) => one_plus_exp2 => |d| x / d)
        }
        Activation::GeluTanh => {
            let slope = -2.0 * FRAC_2_PI.sqrt() * LOG2_E;
            together!(|x| (x * x).mul_add(0.044715 * slope, slope) * x => one_plus_exp2 => |d| x / d)
        }
        Activation::Gelu => {
            together!(|x| x => normal_tail => |tail| x * x.simd_lt(0.0).select(tail, one - tail))
        }
        Activation::Erf => each!(|x| {
            // Near zero, one minus the complement would cancel.
            let series = [-1.0 / 1320.0, 1.0 / 216.0, -1.0 / 42.0, 0.1, -1.0 / 3.0, 1.0];
            let near = polynomial(simd, [x * x], series)[0] * x * FRAC_2_SQRT_PI;
            let far = normal_tail(simd, [x * SQRT_2])[0].mul_add(-2.0, 1.0);
            x.abs().simd_lt(0.5).select(near, far.copysign(x))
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
        Activation::Exp => together!(|x| x => exact_exp => |e| e),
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
            let starts = (0..runs.count).map(|run| run * runs.stride);
            for at in starts.flat_map(|start| start..start + runs.length) {
                // SAFETY: `at` lies in one of the runs, for which both pointers are valid.
                unsafe { *to.add(at) = activation.apply((*from.add(at)).into()) as f32 };
            }
        }
    }
}

#[inline(always)]
pub fn hard_swish<S: Simd>(simd: S, x: Vector<S>) -> Vector<S> {
    x * simd.clamp((x + 3.0) * (1.0 / 6.0), simd.splat(0.0), simd.splat(1.0))
}

#[inline(always)]
fn lanewise<S: Simd>(mut x: Vector<S>, function: impl Fn(f32) -> f32) -> Vector<S> {
    for lane in x.as_mut_slice() {
        *lane = function(*lane);
    }
    x
}

#[inline(always)]
fn unchanged<S: Simd>(_: S, x: [Vector<S>; TOGETHER]) -> [Vector<S>; TOGETHER] {
    x
}

#[inline(always)]
fn exact_exp<S: Simd>(simd: S, x: [Vector<S>; TOGETHER]) -> [Vector<S>; TOGETHER] {
    exponentials(simd, x)[0]
}

/// Takes `runs` through `function`, a few vectors at a time. Those are neighbours in a run while it has enough,
/// and then lie at the same place in neighbouring runs. What is left over is gathered.
///
/// # Safety
/// As for [`activate`].
#[inline(always)]
unsafe fn map_runs<S: Simd>(
    simd: S,
    from: *const f32,
    to: *mut f32,
    Runs { count, length, stride }: Runs,
    function: impl Fn([Vector<S>; TOGETHER]) -> [Vector<S>; TOGETHER],
) {
    let (zero, lot) = (simd.splat(0.0), TOGETHER * S::LANES);
    let (along, whole, down) =
        (length - length % lot, length - length % S::LANES, count - count % TOGETHER);
    // Each is a number of lines and the distance between them, and then a line's start, its lots, the distance between
    // those, and that between a lot's vectors.
    let patterns = [
        (count, stride, 0, along / lot, lot, S::LANES),
        (down / TOGETHER, TOGETHER * stride, along, (whole - along) / S::LANES, S::LANES, stride),
    ];
    for (lines, distance, start, lots, advance, step) in
        patterns.into_iter().filter(|own| own.3 > 0)
    {
        for line in 0..lines {
            let mut first = start + line * distance;
            for _ in 0..lots {
                let mut values = [zero; TOGETHER];
                for (i, value) in values.iter_mut().enumerate() {
                    // SAFETY: that is a whole vector of one of the runs, for which `from` is readable.
                    *value = unsafe { simd.load(from.add(first + i * step)) };
                }
                for (i, value) in function(values).into_iter().enumerate() {
                    // SAFETY: that is a whole vector of one of the runs, for which `to` is writable.
                    unsafe { simd.store(to.add(first + i * step), value) };
                }
                first = simd.opaque_index(first + advance);
            }
        }
    }

    let rest_of = |run: usize| if run < down { whole } else { along };
    let mut run = if whole == length { down } else { 0 };
    let mut at = rest_of(run);
    while run < count && along < length {
        let (mut places, mut values, mut filled) = ([(0, 0); TOGETHER], [zero; TOGETHER], 0);
        while filled < TOGETHER && run < count {
            places[filled] = (run * stride + at, length - at);
            // SAFETY: the rest of this run is readable through `from`.
            values[filled] = unsafe { simd.load_up_to(from.add(run * stride + at), length - at) };
            (filled, at) = (filled + 1, at + S::LANES);
            if at >= length {
                (run, at) = (run + 1, rest_of(run + 1));
            }
        }
        for (&(place, left), &value) in places[..filled].iter().zip(&function(values)) {
            // SAFETY: this is a place that was just read, and `to` has the same runs.
            unsafe { simd.store_up_to(to.add(place), left, value) };
        }
    }
}
