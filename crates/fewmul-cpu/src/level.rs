//! Which vector instructions the kernels use.

use fearless_simd::Fallback;

use crate::kernels::simd::Isa;

/// A vector level. A value exists only on a machine that has its instructions.
#[derive(Clone, Copy, Debug)]
pub enum Level {
    /// AVX-512, as in Skylake servers, Zen 4 and later.
    #[cfg(target_arch = "x86_64")]
    Avx512(crate::kernels::simd::Avx512),
    /// AVX2 with FMA.
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    /// Arm's Advanced SIMD.
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
    /// Plain arithmetic, which the Rust compiler vectorises as it can.
    Portable(Fallback),
}

/// Evaluates `$body` with `$simd` bound to the level's token.
macro_rules! with_simd {
    ($level:expr, $simd:ident => $body:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            $crate::Level::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Level::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Level::Neon($simd) => $body,
            $crate::Level::Portable($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

/// What planning needs to know about a level.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    /// The floats in a vector.
    pub lanes: usize,
    /// The most vectors in a row of the multiply kernel.
    pub panel_vectors: usize,
}

impl Level {
    /// The levels that this machine can run, the fastest first.
    pub fn available() -> Vec<Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            crate::kernels::simd::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::new().as_avx2().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            fearless_simd::Level::new().as_neon().map(Self::Neon),
            Some(Self::portable()),
        ];
        levels.into_iter().flatten().collect()
    }

    /// The level that every machine runs.
    pub(crate) fn portable() -> Self {
        Self::Portable(Fallback::new())
    }

    /// The name that users see and give.
    pub fn name(self) -> &'static str {
        fn name<S: Isa>(_: S) -> &'static str {
            S::NAME
        }
        with_simd!(self, simd => name(simd))
    }

    pub(crate) fn registers(self) -> Registers {
        fn registers<S: Isa>(_: S) -> Registers {
            Registers { lanes: S::LANES, panel_vectors: S::PANEL_VECTORS }
        }
        with_simd!(self, simd => registers(simd))
    }
}
