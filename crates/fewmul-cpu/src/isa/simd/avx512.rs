//! AVX-512 as every processor with it has had it since Skylake.
//!
//! `fearless_simd` has an ISA for it too, but that needs Ice Lake's instructions. None of those helps
//! with floats, and AVX2 on the older servers loses to engines that use the whole width.

use std::{
    arch::x86_64::*,
    ops::{Add, AddAssign, Div, Mul, Neg, Sub},
};

use fearless_simd::Avx2;

use super::{BaseIsa, Floats, Mask, Operand, Simd};

/// Proves that the machine has AVX-512 F, BW, DQ and VL, and all that [`Avx2`] does.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(Avx2);

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        let is_there = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        fearless_simd::Level::new().as_avx2().filter(|_| is_there).map(Self)
    }

    pub(crate) fn avx2(self) -> Avx2 {
        self.0
    }
}

/// Sixteen floats. Only an [`Avx512`] or another of these can make one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Sixteen(pub(super) __m512);

#[derive(Clone, Copy)]
pub struct Mask16(__mmask16);

/// Runs intrinsics that touch no memory, in a function that has an ISA value or a vector.
macro_rules! proven {
    ($intrinsics:expr) => {
        // SAFETY: the ISA value or the vector proves the features.
        unsafe { $intrinsics }
    };
}

impl BaseIsa for Avx512 {
    type Vector = Sixteen;

    enter_with! { Copy,
        #[inline]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        // The `Avx2` within proves these, which shorten the scalar code around the vectors.
        #[target_feature(enable = "bmi1,bmi2,cmpxchg16b,lzcnt,movbe,popcnt,xsave")]
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Sixteen {
        Sixteen(proven!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn each_lane(self, mut value: impl FnMut(usize) -> f32) -> Sixteen {
        let mut lanes = [0.0; Self::LANES];
        for (i, lane) in lanes.iter_mut().enumerate() {
            *lane = value(i);
        }
        // SAFETY: the array is a vector long.
        unsafe { self.load(lanes.as_ptr()) }
    }

    #[inline(always)]
    fn scale(self, x: Sixteen, n: Sixteen) -> Sixteen {
        Sixteen(proven!(_mm512_scalef_ps(x.0, n.0)))
    }

    #[inline(always)]
    fn power_of_two(self, rounded: Sixteen) -> Sixteen {
        Sixteen(proven!(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(
            rounded.0
        )))))
    }
}

impl Simd for Avx512 {
    const NAME: &str = "avx512";
    const MAX_NR: usize = 4;

    #[inline(always)]
    fn fence(self, vector: Sixteen) -> Sixteen {
        Sixteen(fence!(vector.0, __m512, zmm_reg, "avx512f", "/* {} */"))
    }

    #[inline(always)]
    unsafe fn load_partial(self, from: *const f32, count: usize) -> Sixteen {
        // SAFETY: the ISA value proves AVX-512, and masked lanes are not read.
        Sixteen(unsafe { _mm512_maskz_loadu_ps((1 << count) - 1, from) })
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize, vector: Sixteen) {
        // SAFETY: the ISA value proves AVX-512, and masked lanes are not written.
        unsafe { _mm512_mask_storeu_ps(to, (1 << count) - 1, vector.0) };
    }
}

macro_rules! operators {
    ($($trait:ident, $name:ident, $intrinsic:ident;)*) => {$(
        impl<T: Operand<Self>> $trait<T> for Sixteen {
            type Output = Self;

            #[inline(always)]
            fn $name(self, other: T) -> Self {
                let other = other.like(self);
                Self(proven!($intrinsic(self.0, other.0)))
            }
        }
    )*};
}

operators! {
    Add, add, _mm512_add_ps;
    Sub, sub, _mm512_sub_ps;
    Mul, mul, _mm512_mul_ps;
    Div, div, _mm512_div_ps;
}

impl AddAssign for Sixteen {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Neg for Sixteen {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self(proven!(_mm512_xor_ps(self.filled(-0.0).0, self.0)))
    }
}

macro_rules! methods {
    ($($name:ident($($other:ident)?) = $intrinsic:expr;)*) => {$(
        #[inline(always)]
        fn $name(self $(, $other: Self)?) -> Self {
            Self(proven!($intrinsic(self.0 $(, $other.0)?)))
        }
    )*};
}

macro_rules! comparisons {
    ($($name:ident = $predicate:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, other: impl Operand<Self>) -> Mask16 {
            let other = other.like(self);
            Mask16(proven!(_mm512_cmp_ps_mask::<$predicate>(self.0, other.0)))
        }
    )*};
}

impl Floats for Sixteen {
    const LEN: usize = 16;
    type Mask = Mask16;

    methods! {
        max(other) = _mm512_max_ps;
        min(other) = _mm512_min_ps;
        abs() = _mm512_abs_ps;
        sqrt() = _mm512_sqrt_ps;
        floor() = _mm512_roundscale_ps::<_MM_FROUND_FLOOR>;
        ceil() = _mm512_roundscale_ps::<_MM_FROUND_CEIL>;
        round_ties_even() = _mm512_roundscale_ps::<_MM_FROUND_NINT>;
    }

    comparisons! {
        simd_eq = _CMP_EQ_OQ;
        simd_lt = _CMP_LT_OQ;
        simd_le = _CMP_LE_OQ;
        simd_gt = _CMP_GT_OQ;
        simd_ge = _CMP_GE_OQ;
    }

    #[inline(always)]
    fn is_nan(self) -> Mask16 {
        Mask16(proven!(_mm512_cmpunord_ps_mask(self.0, self.0)))
    }

    #[inline(always)]
    fn filled(self, value: f32) -> Self {
        Self(proven!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn as_slice(&self) -> &[f32] {
        // SAFETY: the vector is that many floats.
        unsafe { std::slice::from_raw_parts((&raw const self.0).cast(), Self::LEN) }
    }

    #[inline(always)]
    fn as_mut_slice(&mut self) -> &mut [f32] {
        // SAFETY: the vector is that many floats, and may hold any.
        unsafe { std::slice::from_raw_parts_mut((&raw mut self.0).cast(), Self::LEN) }
    }

    #[inline(always)]
    fn mul_add(self, factor: impl Operand<Self>, addend: impl Operand<Self>) -> Self {
        let (factor, addend) = (factor.like(self), addend.like(self));
        Self(proven!(_mm512_fmadd_ps(self.0, factor.0, addend.0)))
    }

    #[inline(always)]
    fn copysign(self, sign: Self) -> Self {
        Self(proven!(_mm512_or_ps(self.abs().0, _mm512_and_ps(sign.0, self.filled(-0.0).0))))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> (Self, Self) {
        proven!({
            // The other vector's lanes count from 16.
            let first = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let second = _mm512_add_epi32(first, _mm512_set1_epi32(8));
            let low = Self(_mm512_permutex2var_ps(self.0, first, other.0));
            (low, Self(_mm512_permutex2var_ps(self.0, second, other.0)))
        })
    }

    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        proven!(_mm512_reduce_add_ps(self.0))
    }

    #[inline(always)]
    fn reduce_max(self) -> f32 {
        proven!(_mm512_reduce_max_ps(self.0))
    }
}

impl Mask<Sixteen> for Mask16 {
    #[inline(always)]
    fn select(self, chosen: Sixteen, otherwise: Sixteen) -> Sixteen {
        Sixteen(proven!(_mm512_mask_blend_ps(self.0, otherwise.0, chosen.0)))
    }

    #[inline(always)]
    fn any_true(self) -> bool {
        self.0 != 0
    }

    #[inline(always)]
    fn to_bitmask(self) -> u32 {
        self.0.into()
    }
}
