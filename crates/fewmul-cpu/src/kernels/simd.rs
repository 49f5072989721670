//! What the kernels need beyond `fearless_simd`: register counts, partial vectors and prefetching.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use fearless_simd::{Fallback, prelude::*};

/// A level's widest vector of floats.
pub type Vector<S> = <S as Simd>::f32s;

/// A vector level, as the kernels see it.
pub trait Isa: Simd {
    const NAME: &str;
    const LANES: usize = <Vector<Self>>::LEN;
    /// Six rows of this many sums, one row of weights and one input fill the register file.
    const PANEL_VECTORS: usize;

    #[inline(always)]
    fn splat(self, value: f32) -> Vector<Self> {
        <Vector<Self>>::splat(self, value)
    }

    /// # Safety
    /// `from` must be readable for `LANES` floats.
    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Vector<Self> {
        const { assert!(size_of::<Vector<Self>>() == Self::LANES * size_of::<f32>()) };
        // SAFETY: the caller's promise. A vector is its floats and a token without a size, which we
        // hold. Going through a slice would leave a test for null in the inner loops.
        unsafe { from.cast::<Vector<Self>>().read_unaligned() }
    }

    /// # Safety
    /// `to` must be writable for `LANES` floats.
    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: Vector<Self>) {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(vector.as_slice().as_ptr(), Self::LANES) };
    }

    /// Loads `count` floats, and zeros after them.
    ///
    /// # Safety
    /// `from` must be readable for `count` floats, which is less than `LANES`.
    #[inline(always)]
    unsafe fn load_partial(self, from: *const f32, count: usize) -> Vector<Self> {
        // SAFETY: the caller's promise.
        <Vector<Self>>::from_fn(self, |i| if i < count { unsafe { *from.add(i) } } else { 0.0 })
    }

    /// # Safety
    /// `to` must be writable for `count` floats, which is less than `LANES`.
    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize, vector: Vector<Self>) {
        for i in (0..Self::LANES).filter(|&i| i < count) {
            // SAFETY: the caller's promise.
            unsafe { to.add(i).write(vector[i]) };
        }
    }

    /// Loads a whole vector, or what is left if `available` is less.
    ///
    /// # Safety
    /// `from` must be readable for that many floats.
    #[inline(always)]
    unsafe fn load_up_to(self, from: *const f32, available: usize) -> Vector<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            if available >= Self::LANES {
                self.load(from)
            } else {
                self.load_partial(from, available)
            }
        }
    }

    /// Stores a whole vector, or what fits if `available` is less.
    ///
    /// # Safety
    /// `to` must be writable for that many floats.
    #[inline(always)]
    unsafe fn store_up_to(self, to: *mut f32, available: usize, vector: Vector<Self>) {
        // SAFETY: the caller's promise.
        unsafe {
            if available >= Self::LANES {
                self.store(to, vector)
            } else {
                self.store_partial(to, available, vector)
            }
        }
    }

    /// Emits no instruction, but makes the compiler finish `vector` before it starts any later load.
    ///
    /// Left alone, LLVM may hoist all the loads of a kernel that fills the register file, and then
    /// spill its sums. That halves the speed, and comes and goes with the build's settings.
    #[inline(always)]
    fn settle(self, vector: Vector<Self>) -> Vector<Self> {
        vector
    }

    /// Emits no instruction, but keeps an address in one register. Intel's cores take an extra step
    /// for a multiplication whose operand's address is the sum of two.
    #[inline(always)]
    fn settle_address(self, address: *const f32) -> *const f32 {
        #[cfg(target_arch = "x86_64")]
        let address = address.map_addr(|mut raw| {
            // SAFETY: the assembly is only a comment.
            unsafe { std::arch::asm!("/* {} */", inout(reg) raw, options(pure, nomem, nostack, preserves_flags)) };
            raw
        });
        address
    }

    /// `x` times 2 to the power `n`, a whole number of at most 250 either way.
    #[inline(always)]
    fn scale(self, x: Vector<Self>, n: Vector<Self>) -> Vector<Self> {
        // In two factors, since the power may not be a normal number itself.
        let n = n.to_int::<Self::i32s>();
        let (first, second) = (((n >> 1) + 127) << 23, (n - (n >> 1) + 127) << 23);
        x * first.bitcast::<Vector<Self>>() * second.bitcast::<Vector<Self>>()
    }

    /// Limits `x` to bounds that are not NaN. A NaN stays one.
    ///
    /// On x86 `max` and `min` then return their second operand, and on Arm the NaN.
    #[inline(always)]
    fn clamp(self, x: Vector<Self>, low: Vector<Self>, high: Vector<Self>) -> Vector<Self> {
        high.min(low.max(x))
    }

    /// [`Self::clamp`] without an upper bound.
    #[inline(always)]
    fn at_least(self, x: Vector<Self>, low: Vector<Self>) -> Vector<Self> {
        low.max(x)
    }

    /// The larger of two values, or NaN if either is. It relies on the same behaviour.
    #[inline(always)]
    fn maximum(self, a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
        a.is_nan().select(a, a.max(b))
    }
}

/// Defines [`Isa::settle`] for vectors of type `$raw`, which live in registers of class `$class`.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! settle_in {
    ($class:ident, $raw:ty, $feature:literal, $operand:literal) => {
        #[inline(always)]
        fn settle(self, vector: Vector<Self>) -> Vector<Self> {
            #[inline]
            #[target_feature(enable = $feature)]
            fn settle(mut raw: $raw) -> $raw {
                // SAFETY: the assembly is only a comment.
                unsafe { std::arch::asm!($operand, inout($class) raw, options(nostack, preserves_flags)) };
                raw
            }
            // SAFETY: the token proves the feature.
            unsafe { settle(vector.into()) }.simd_into(self)
        }
    };
}

impl Isa for Fallback {
    const NAME: &str = "portable";
    const PANEL_VECTORS: usize = 2;

    // This level's `max` and `min` drop a NaN.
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
impl Isa for fearless_simd::Neon {
    const NAME: &str = "neon";
    const PANEL_VECTORS: usize = 4;

    settle_in!(vreg, std::arch::aarch64::float32x4_t, "neon", "/* {:v} */");
}

#[cfg(target_arch = "x86_64")]
impl Isa for fearless_simd::Avx2 {
    const NAME: &str = "avx2";
    const PANEL_VECTORS: usize = 2;

    settle_in!(ymm_reg, __m256, "avx", "/* {} */");

    #[inline(always)]
    unsafe fn load_partial(self, from: *const f32, count: usize) -> Vector<Self> {
        // SAFETY: the token proves AVX2, and masked lanes are not read.
        unsafe { _mm256_maskload_ps(from, first_lanes(self, count)) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize, vector: Vector<Self>) {
        // SAFETY: the token proves AVX2, and masked lanes are not written.
        unsafe { _mm256_maskstore_ps(to, first_lanes(self, count), vector.into()) };
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn first_lanes(_: fearless_simd::Avx2, count: usize) -> __m256i {
    // SAFETY: the token proves AVX2.
    unsafe {
        let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
        _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), lanes)
    }
}

#[cfg(target_arch = "x86_64")]
impl Isa for fearless_simd::Avx512 {
    const NAME: &str = "avx512";
    const PANEL_VECTORS: usize = 4;

    settle_in!(zmm_reg, __m512, "avx512f", "/* {} */");

    #[inline(always)]
    fn scale(self, x: Vector<Self>, n: Vector<Self>) -> Vector<Self> {
        // SAFETY: the token proves AVX-512.
        unsafe { _mm512_scalef_ps(x.into(), n.into()) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn load_partial(self, from: *const f32, count: usize) -> Vector<Self> {
        // SAFETY: the token proves AVX-512, and masked lanes are not read.
        unsafe { _mm512_maskz_loadu_ps((1 << count) - 1, from) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize, vector: Vector<Self>) {
        // SAFETY: the token proves AVX-512, and masked lanes are not written.
        unsafe { _mm512_mask_storeu_ps(to, (1 << count) - 1, vector.into()) };
    }
}

/// Asks for a cache line that is needed soon. Any address is harmless.
#[inline(always)]
pub fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
