//! What the kernels know of an ISA.

/// Passes a `$raw` vector through a register of class `$class`, for [`Simd::fence`].
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! fence {
    ($vector:expr, $raw:ty, $class:ident, $feature:literal, $operand:literal) => {{
        #[inline]
        #[target_feature(enable = $feature)]
        fn fence(mut raw: $raw) -> $raw {
            // SAFETY: the assembly is only a comment.
            unsafe { std::arch::asm!($operand, inout($class) raw, options(nostack, preserves_flags)) };
            raw
        }
        let raw = $vector;
        // SAFETY: the vector proves the feature.
        unsafe { fence(raw) }
    }};
}

/// Implements [`BaseIsa::enter`] for a type that is `$bound`. The attributes enable its target features.
macro_rules! enter_with {
    ($bound:ident, $(#[$($attribute:tt)*])*) => {
        #[inline(always)]
        #[allow(clippy::too_many_arguments, unused_unsafe)]
        fn enter<A, B, C, D, E, F, R>(
            self, a: A, b: B, c: C, d: D, e: E, f: F, body: impl FnOnce(A, B, C, D, E, F) -> R,
        ) -> R {
            $(#[$($attribute)*])*
            fn enter<T: $bound, A, B, C, D, E, F, R>(
                _simd: T, a: A, b: B, c: C, d: D, e: E, f: F, body: impl FnOnce(A, B, C, D, E, F) -> R,
            ) -> R {
                body(a, b, c, d, e, f)
            }
            // SAFETY: `self` proves that the machine has the features that the attributes enable.
            unsafe { enter(self, a, b, c, d, e, f, body) }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod avx512;
mod floats;
mod integers;
mod library;
mod targets;

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
pub use floats::{Floats, Mask, Operand};
pub use integers::{ByteTable, Integers, Ints};

/// An ISA's widest vector of floats.
pub type Vector<S> = <S as BaseIsa>::Vector;

/// Adding this rounds a small number to a whole one, and leaves that in the lowest bits as a biased exponent.
pub const ROUNDER: f32 = (3 << 22) as f32 + 127.0;

/// An ISA value: it has no size, and proves that the machine has an ISA's instructions.
pub trait BaseIsa: Copy {
    type Vector: Floats;

    /// Calls `body` from a function that is compiled for the ISA. Kernels get here through
    /// [`fewmul_macros::simd`], and all that they call on vectors must be inlined into them.
    #[allow(clippy::too_many_arguments)]
    fn enter<A, B, C, D, E, F, R>(
        self,
        a: A,
        b: B,
        c: C,
        d: D,
        e: E,
        f: F,
        body: impl FnOnce(A, B, C, D, E, F) -> R,
    ) -> R;

    fn splat(self, value: f32) -> Self::Vector;

    fn each_lane(self, value: impl FnMut(usize) -> f32) -> Self::Vector;

    /// `x` times 2 to the power `n`, a whole number of at most 250 either way.
    fn scale(self, x: Self::Vector, n: Self::Vector) -> Self::Vector;

    /// 2 to the power `n`, from the sum of `n` and [`ROUNDER`]. An `n` of -127 gives 0, and 128 infinity.
    fn power_of_two(self, rounded: Self::Vector) -> Self::Vector;
}

/// An ISA, as the kernels see it.
pub trait Simd: Integers {
    const NAME: &str;
    const LANES: usize = <Vector<Self>>::LEN;
    /// Six rows of this many accumulators, one row of weights and one input fill the register file.
    const MAX_NR: usize;

    /// # Safety
    /// `from` must be readable for `LANES` floats.
    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Vector<Self> {
        const { assert!(size_of::<Vector<Self>>() == Self::LANES * size_of::<f32>()) };
        // SAFETY: `from` is readable for a vector. A vector is only its floats, and `self` proves the ISA.
        // Going through a slice would leave a test for null in the inner loops.
        unsafe { from.cast::<Vector<Self>>().read_unaligned() }
    }

    /// # Safety
    /// `to` must be writable for `LANES` floats.
    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: Vector<Self>) {
        // SAFETY: `to` is writable for a vector, and cannot overlap the local `vector`.
        unsafe { to.copy_from_nonoverlapping(vector.as_slice().as_ptr(), Self::LANES) };
    }

    /// Loads `count` floats, and zeros after them.
    ///
    /// # Safety
    /// `from` must be readable for `count` floats, which is less than `LANES`.
    #[inline(always)]
    unsafe fn load_partial(self, from: *const f32, count: usize) -> Vector<Self> {
        // SAFETY: `i` is below `count`, for which `from` is readable.
        self.each_lane(|i| if i < count { unsafe { *from.add(i) } } else { 0.0 })
    }

    /// # Safety
    /// `to` must be writable for `count` floats, which is less than `LANES`.
    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize, vector: Vector<Self>) {
        for i in (0..Self::LANES).filter(|&i| i < count) {
            // SAFETY: `i` is below `count`, for which `to` is writable.
            unsafe { to.add(i).write(vector.as_slice()[i]) };
        }
    }

    /// Loads a whole vector, or what is left if `available` is less.
    ///
    /// # Safety
    /// `from` must be readable for that many floats.
    #[inline(always)]
    unsafe fn load_up_to(self, from: *const f32, available: usize) -> Vector<Self> {
        // SAFETY: neither branch reads more than `available` floats.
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
        // SAFETY: neither branch writes more than `available` floats.
        unsafe {
            if available >= Self::LANES {
                self.store(to, vector)
            } else {
                self.store_partial(to, available, vector)
            }
        }
    }

    /// Lane `i` of the result is lane `source(i)` of `vector`. Constant indices make it one shuffle.
    #[inline(always)]
    fn shuffle(self, vector: Vector<Self>, source: impl Fn(usize) -> usize) -> Vector<Self> {
        let mut result = vector;
        for i in 0..Self::LANES {
            result.as_mut_slice()[i] = vector.as_slice()[source(i)];
        }
        result
    }

    /// Emits no instruction, but makes the compiler finish `vector` before it starts any later load.
    ///
    /// Left alone, LLVM may hoist all the loads of a kernel that fills the register file, and then
    /// spill its accumulators. That halves the speed, and comes and goes with the build's settings.
    #[inline(always)]
    fn fence(self, vector: Vector<Self>) -> Vector<Self> {
        vector
    }

    /// Emits no instruction, but keeps an address in one register. Intel's cores take an extra step
    /// for a multiplication whose operand's address is the sum of two.
    #[inline(always)]
    fn opaque_address<T>(self, address: *const T) -> *const T {
        address.map_addr(|raw| self.opaque_index(raw))
    }

    /// Emits no instruction, but hides from the compiler how `index` came about, so that a loop counts
    /// as it is written.
    #[inline(always)]
    fn opaque_index(self, index: usize) -> usize {
        #[cfg(target_arch = "x86_64")]
        let mut index = index;
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the assembly is only a comment.
        unsafe {
            std::arch::asm!("/* {} */", inout(reg) index, options(pure, nomem, nostack, preserves_flags));
        }
        index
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

    /// The larger of two values, or NaN if either is. It relies on `max` as [`Self::clamp`] does.
    #[inline(always)]
    fn maximum(self, a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
        a.is_nan().select(a, a.max(b))
    }
}

/// Asks for a cache line that is needed soon. Any address is safe, but one without a page is slow:
/// the processor walks the page tables again each time.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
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

/// As [`prefetch`], for a line that is about to be written. A plain prefetch would leave another core's copy in place,
/// and the store would then wait for that core to give it up.
#[inline(always)]
pub fn prefetch_for_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults. The x86-64 processors that lack this one take it for a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pstl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
