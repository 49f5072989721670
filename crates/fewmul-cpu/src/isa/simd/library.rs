//! Gives the ISAs and vectors of `fearless_simd` our traits. Its own are sealed, so that our AVX-512
//! could not have them.

use fearless_simd::{
    Select, Simd, SimdBase, SimdFloat, SimdMask, f32x4, f32x8, mask32x4, mask32x8,
};

use super::{BaseIsa, Floats, Mask, Operand};

macro_rules! forward {
    ($trait:ident: $($name:ident($($other:ident)?) -> $result:ty),*) => {$(
        #[inline(always)]
        fn $name(self $(, $other: Self)?) -> $result {
            $trait::$name(self $(, $other)?)
        }
    )*};
    (comparisons: $($name:ident),*) => {$(
        #[inline(always)]
        fn $name(self, other: impl Operand<Self>) -> Self::Mask {
            SimdBase::$name(self, other.like(self))
        }
    )*};
}

macro_rules! vectors {
    ($($vector:ident, $mask:ident;)*) => {$(
        impl<S: Simd> Floats for $vector<S> {
            const LEN: usize = <Self as SimdBase<S>>::LEN;
            type Mask = $mask<S>;

            #[inline(always)]
            fn filled(self, value: f32) -> Self {
                SimdBase::splat(self.simd, value)
            }

            #[inline(always)]
            fn as_slice(&self) -> &[f32] {
                SimdBase::as_slice(self)
            }

            #[inline(always)]
            fn as_mut_slice(&mut self) -> &mut [f32] {
                SimdBase::as_mut_slice(self)
            }

            #[inline(always)]
            fn mul_add(self, factor: impl Operand<Self>, addend: impl Operand<Self>) -> Self {
                SimdFloat::mul_add(self, factor.like(self), addend.like(self))
            }

            forward!(SimdBase: max(other) -> Self, min(other) -> Self, abs() -> Self);
            forward!(SimdBase: interleave(other) -> (Self, Self), reduce_sum() -> f32, reduce_max() -> f32);
            forward!(SimdFloat: copysign(sign) -> Self, sqrt() -> Self, is_nan() -> Self::Mask);
            forward!(SimdFloat: floor() -> Self, ceil() -> Self, round_ties_even() -> Self);
            forward!(comparisons: simd_eq, simd_lt, simd_le, simd_gt, simd_ge);
        }

        impl<S: Simd> Mask<$vector<S>> for $mask<S> {
            #[inline(always)]
            fn select(self, chosen: $vector<S>, otherwise: $vector<S>) -> $vector<S> {
                Select::select(self, chosen, otherwise)
            }

            #[inline(always)]
            fn to_bitmask(self) -> u32 {
                SimdMask::to_bitmask(self) as u32
            }

            forward!(SimdMask: any_true() -> bool);
        }
    )*};
}

vectors! {
    f32x4, mask32x4;
    f32x8, mask32x8;
}

impl<S: Simd<f32s: Floats>> BaseIsa for S {
    type Vector = S::f32s;

    // The library's attribute knows the target features of each of its ISAs.
    enter_with!(Simd, #[fearless_simd_macros::simd] #[inline(always)]);

    #[inline(always)]
    fn splat(self, value: f32) -> S::f32s {
        SimdBase::splat(self, value)
    }

    #[inline(always)]
    fn each_lane(self, value: impl FnMut(usize) -> f32) -> S::f32s {
        SimdBase::from_fn(self, value)
    }

    #[inline(always)]
    fn scale(self, x: S::f32s, n: S::f32s) -> S::f32s {
        use fearless_simd::prelude::*;

        // In two factors, since the power may not be a normal number itself.
        let n = n.to_int::<S::i32s>();
        let (first, second) = (((n >> 1) + 127) << 23, (n - (n >> 1) + 127) << 23);
        x * first.bitcast::<S::f32s>() * second.bitcast::<S::f32s>()
    }

    #[inline(always)]
    fn power_of_two(self, rounded: S::f32s) -> S::f32s {
        use fearless_simd::prelude::*;

        (rounded.bitcast::<S::u32s>() << 23).bitcast()
    }
}
