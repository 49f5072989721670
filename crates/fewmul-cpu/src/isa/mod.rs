//! The instruction sets (ISAs) that kernels are compiled for, and their detection at run time.

#![allow(unsafe_code)]

mod dot_products;
mod simd;

use fearless_simd::Fallback;

pub use self::dot_products::IntegerIsa;
#[cfg(target_arch = "x86_64")]
pub use self::simd::Avx512;
pub use self::simd::{
    BaseIsa, ByteTable, Floats, Ints, Mask, ROUNDER, Simd, Vector, prefetch, prefetch_for_write,
};

/// The bytes of a cache line, which is also the widest vector.
pub const LINE_BYTES: usize = 64;
/// The 32-bit lanes in a cache line.
pub const LINE: usize = LINE_BYTES / 4;

/// An ISA. A value exists only on a machine that has its instructions.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    /// AVX-512, as in Skylake servers, Zen 4 and later.
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    /// AVX2 with FMA.
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    /// Arm's Advanced SIMD.
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
    /// Plain arithmetic, which the Rust compiler vectorises as it can.
    Portable(Fallback),
}

/// Evaluates `$body` with `$simd` bound to the ISA's [`Simd`] value.
macro_rules! with_simd {
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon($simd) => $body,
            $crate::Isa::Portable($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

/// What planning needs to know about an ISA.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    /// The floats in a vector.
    pub lanes: usize,
    /// The most vectors in a row of the GEMM's micro-kernel.
    pub max_nr: usize,
}

impl Isa {
    /// The ISAs that this machine can run, the fastest first.
    pub fn available() -> Vec<Self> {
        let all = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::new().as_avx2().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            fearless_simd::Level::new().as_neon().map(Self::Neon),
            Some(Self::portable()),
        ];
        all.into_iter().flatten().collect()
    }

    /// The ISA that every machine runs.
    pub(crate) fn portable() -> Self {
        Self::Portable(Fallback::new())
    }

    /// The name that users see and give.
    pub fn name(self) -> &'static str {
        fn name<S: Simd>(_: S) -> &'static str {
            S::NAME
        }
        with_simd!(self, simd => name(simd))
    }

    pub(crate) fn registers(self) -> Registers {
        fn registers<S: Simd>(_: S) -> Registers {
            Registers { lanes: S::LANES, max_nr: S::MAX_NR }
        }
        with_simd!(self, simd => registers(simd))
    }
}
