//! What is special to each of the ISAs that come from `fearless_simd`.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::float32x4_t;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use fearless_simd::Fallback;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use fearless_simd::SimdInto;

use super::{Floats, Mask, Simd, Vector};

impl Simd for Fallback {
    const NAME: &str = "portable";
    const MAX_NR: usize = 2;

    // This ISA's `max` and `min` drop a NaN.
    #[inline(always)]
    fn clamp(self, x: Vector<Self>, low: Vector<Self>, high: Vector<Self>) -> Vector<Self> {
        let x = x.simd_lt(low).select(low, x);
        x.simd_gt(high).select(high, x)
    }

    #[inline(always)]
    fn at_least(self, x: Vector<Self>, low: Vector<Self>) -> Vector<Self> {
        x.simd_lt(low).select(low, x)
    }

    #[inline(always)]
    fn maximum(self, a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
        (a.simd_gt(b) | a.is_nan()).select(a, b)
    }
}

#[cfg(target_arch = "aarch64")]
impl Simd for fearless_simd::Neon {
    const NAME: &str = "neon";
    const MAX_NR: usize = 4;

    #[inline(always)]
    fn fence(self, vector: Vector<Self>) -> Vector<Self> {
        fence!(vector.into(), float32x4_t, vreg, "neon", "/* {:v} */").simd_into(self)
    }
}

#[cfg(target_arch = "x86_64")]
impl Simd for fearless_simd::Avx2 {
    const NAME: &str = "avx2";
    const MAX_NR: usize = 2;

    #[inline(always)]
    fn fence(self, vector: Vector<Self>) -> Vector<Self> {
        fence!(vector.into(), __m256, ymm_reg, "avx", "/* {} */").simd_into(self)
    }

    #[inline(always)]
    unsafe fn load_partial(self, from: *const f32, count: usize) -> Vector<Self> {
        // SAFETY: the ISA value proves AVX2, and masked lanes are not read.
        unsafe { _mm256_maskload_ps(from, first_lanes(self, count)) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize, vector: Vector<Self>) {
        // AMD's cores take some forty steps for a masked store.
        // SAFETY: the ISA value proves AVX2, and the pieces add up to `count` floats.
        unsafe {
            let whole: __m256 = vector.into();
            let mut rest = _mm256_castps256_ps128(whole);
            if count & 4 != 0 {
                _mm_storeu_ps(to, rest);
                rest = _mm256_extractf128_ps::<1>(whole);
            }
            if count & 2 != 0 {
                to.add(count & 4).cast::<f64>().write_unaligned(_mm_cvtsd_f64(_mm_castps_pd(rest)));
                rest = _mm_movehl_ps(rest, rest);
            }
            if count & 1 != 0 {
                _mm_store_ss(to.add(count - 1), rest);
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn first_lanes(_: fearless_simd::Avx2, count: usize) -> __m256i {
    // SAFETY: the ISA value proves AVX2.
    unsafe {
        let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
        _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), lanes)
    }
}
