//! The paired GEMM's main loop on AVX2, for whole blocks.
//!
//! It needs all sixteen registers, and five instructions in each cycle. The compiler's own order of them runs a
//! tenth slower on Zen 3, and it sometimes spills a sum.

use std::arch::{asm, x86_64::__m256};

use super::PAIRED_MR;
use crate::gemm::Lookahead;

/// The products of element `$k` of the quad at `\q`, for rows whose first sums are `$first` and second `$second`.
macro_rules! plain {
    ($k:literal) => {
        concat!(
            "vmovups ymm8, [{weights} + (\\q * 4 + ",
            $k,
            ") * 64]\n",
            "vmovups ymm9, [{weights} + (\\q * 4 + ",
            $k,
            ") * 64 + 32]\n",
            plain!($k, 0, ymm0, ymm1),
            plain!($k, 1, ymm2, ymm3),
            plain!($k, 2, ymm4, ymm5),
            plain!($k, 3, ymm6, ymm7),
        )
    };
    ($k:literal, $row:literal, $first:ident, $second:ident) => {
        concat!(
            "vbroadcastss ymm10, dword ptr [{inputs} + ",
            $row,
            " * 64 + (\\q * 4 + ",
            $k,
            ") * 4]\n",
            "vfmadd231ps ",
            stringify!($first),
            ", ymm8, ymm10\n",
            "vfmadd231ps ",
            stringify!($second),
            ", ymm9, ymm10\n",
        )
    };
}

/// One row's pair of the quad at `\q`. The pair's weights are in `ymm8` to `ymm11`.
macro_rules! pair {
    ($row:literal, $first:ident, $second:ident) => {
        concat!(
            "vbroadcastss ymm12, dword ptr [{inputs} + ",
            $row,
            " * 64 + \\q * 16]\n",
            "vbroadcastss ymm13, dword ptr [{inputs} + ",
            $row,
            " * 64 + \\q * 16 + 4]\n",
            "vaddps ymm14, ymm10, ymm12\n",
            "vaddps ymm15, ymm8, ymm13\n",
            "vfmadd231ps ",
            stringify!($first),
            ", ymm15, ymm14\n",
            "vaddps ymm14, ymm11, ymm12\n",
            "vaddps ymm15, ymm9, ymm13\n",
            "vfmadd231ps ",
            stringify!($second),
            ", ymm15, ymm14\n",
        )
    };
}

/// Adds so many `lines` of a block of balanced rows, times a panel of two vectors, to `sums`.
///
/// # Safety
/// The machine must have AVX2 and FMA. `lines` must be at least 1, and `inputs` and `weights` readable for that many.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub unsafe fn accumulate_lines(
    sums: &mut [[__m256; 2]; PAIRED_MR],
    inputs: *const f32,
    weights: *const f32,
    lines: usize,
    lookahead: &mut Lookahead,
) {
    let [[s0, s1], [s2, s3], [s4, s5], [s6, s7]] = sums;
    // SAFETY: it reads so many lines of the inputs and the weights, writes no memory, and lists its registers.
    unsafe {
        asm!(
            ".p2align 5",
            "2:",
            "prefetcht1 [{ahead}]",
            "prefetcht1 [{ahead} + {step} * 2]",
            ".irp q, 0, 1, 2, 3",
            "vmovups ymm8, [{weights} + \\q * 256]",
            "vmovups ymm9, [{weights} + \\q * 256 + 32]",
            "vmovups ymm10, [{weights} + \\q * 256 + 64]",
            "vmovups ymm11, [{weights} + \\q * 256 + 96]",
            pair!(0, ymm0, ymm1),
            pair!(1, ymm2, ymm3),
            pair!(2, ymm4, ymm5),
            pair!(3, ymm6, ymm7),
            plain!(2),
            plain!(3),
            ".endr",
            "lea {ahead}, [{ahead} + {step} * 4]",
            "add {inputs}, 256",
            "add {weights}, 1024",
            "dec {lines}",
            "jnz 2b",
            inputs = inout(reg) inputs => _,
            weights = inout(reg) weights => _,
            lines = inout(reg) lines => _,
            ahead = inout(reg) lookahead.weights,
            step = in(reg) lookahead.step,
            inout("ymm0") *s0, inout("ymm1") *s1, inout("ymm2") *s2, inout("ymm3") *s3,
            inout("ymm4") *s4, inout("ymm5") *s5, inout("ymm6") *s6, inout("ymm7") *s7,
            out("ymm8") _, out("ymm9") _, out("ymm10") _, out("ymm11") _,
            out("ymm12") _, out("ymm13") _, out("ymm14") _, out("ymm15") _,
            options(nostack, readonly),
        );
    }
}
