//! Activations on values that are in cache.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use fewmul_ir::ops::Activation;

use super::simd::{Isa, Vector};

/// Applies `activation` to `count` floats.
///
/// # Safety
/// Both pointers must be valid for `count` floats. They may be equal.
#[simd]
#[inline(never)]
pub unsafe fn activate<S: Isa>(
    simd: S,
    activation: Activation,
    from: *const f32,
    to: *mut f32,
    count: usize,
) {
    macro_rules! each {
        (|$x:ident| $result:expr) => {
            for at in (0..count).step_by(S::LANES) {
                // SAFETY: the caller's promise.
                let $x = unsafe { simd.load_up_to(from.add(at), count - at) };
                let result = $result;
                // SAFETY: the caller's promise.
                unsafe { simd.store_up_to(to.add(at), count - at, result) };
            }
        };
    }
    match activation {
        Activation::Clamp { low, high } => {
            each!(|x| simd.clamp(x, simd.splat(low), simd.splat(high)))
        }
        Activation::LeakyRelu(slope) => each!(|x| x.simd_lt(0.0).select(x * slope, x)),
        Activation::Sigmoid => each!(|x| simd.splat(1.0) / (exp(simd, -x) + 1.0)),
    }
}

/// `e^x` to about two units in the last place, saturating near the ends of fp32's range.
#[inline(always)]
fn exp<S: Isa>(simd: S, x: Vector<S>) -> Vector<S> {
    // ln 2 in two parts. The first has few bits, so its product with `n` is exact.
    const LN2_HIGH: f32 = 355.0 / 512.0;
    const LN2_LOW: f32 = (std::f64::consts::LN_2 - LN2_HIGH as f64) as f32;
    let x = simd.clamp(x, simd.splat(-87.0), simd.splat(88.0));
    let n = (x * std::f32::consts::LOG2_E).round_ties_even();
    let r = n.mul_add(-LN2_LOW, n.mul_add(-LN2_HIGH, x));
    let mut series = simd.splat(1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0f32] {
        series = series.mul_add(r, 1.0 / factorial);
    }
    let power_of_two = (n.to_int::<S::i32s>() + 127) << 23;
    series * power_of_two.bitcast::<Vector<S>>()
}
