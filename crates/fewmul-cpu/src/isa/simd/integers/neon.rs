//! Integers on NEON. The dot product is assembly, so that it can stand in kernels that are compiled without it.

use std::arch::{aarch64::*, asm};

use fearless_simd::{Neon, SimdInto};

use super::{ByteTable, Integers};
use crate::isa::simd::Vector;

/// Applies an intrinsic on narrower lanes to vectors that are held as 32-bit ones.
macro_rules! on_lanes {
    (u8: $operation:ident($($vector:expr),*)) => {
        vreinterpretq_s32_u8($operation($(vreinterpretq_u8_s32($vector)),*))
    };
    (i16: $operation:ident($($vector:expr),*)) => {
        vreinterpretq_s32_s16($operation($(vreinterpretq_s16_s32($vector)),*))
    };
}

impl Integers for Neon {
    type Ints = int32x4_t;

    const HAS_SIGNED_QUADS: bool = true;

    intrinsics! {
        fn splat32(value: i32) -> int32x4_t = vdupq_n_s32(value);
        fn or(a: int32x4_t, b: int32x4_t) -> int32x4_t = vorrq_s32(a, b);
        fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t = veorq_s32(a, b);
        fn max_u8(a: int32x4_t, b: int32x4_t) -> int32x4_t = on_lanes!(u8: vmaxq_u8(a, b));
        fn min_u8(a: int32x4_t, b: int32x4_t) -> int32x4_t = on_lanes!(u8: vminq_u8(a, b));
        fn add16(a: int32x4_t, b: int32x4_t) -> int32x4_t = on_lanes!(i16: vaddq_s16(a, b));
        fn sub16(a: int32x4_t, b: int32x4_t) -> int32x4_t = on_lanes!(i16: vsubq_s16(a, b));
        fn mul16(a: int32x4_t, b: int32x4_t) -> int32x4_t = on_lanes!(i16: vmulq_s16(a, b));
        fn add32(a: int32x4_t, b: int32x4_t) -> int32x4_t = vaddq_s32(a, b);
        fn sub32(a: int32x4_t, b: int32x4_t) -> int32x4_t = vsubq_s32(a, b);
        fn mul32(a: int32x4_t, b: int32x4_t) -> int32x4_t = vmulq_s32(a, b);
        fn shift_left32(a: int32x4_t, bits: i32) -> int32x4_t = vshlq_s32(a, vdupq_n_s32(bits));
        fn shift_right32(a: int32x4_t, bits: i32) -> int32x4_t = vshlq_s32(a, vdupq_n_s32(-bits));
        fn round(a: Vector<Self>) -> int32x4_t = vcvtnq_s32_f32(a.into());
        fn narrow16(a: int32x4_t, b: int32x4_t) -> int32x4_t = vreinterpretq_s32_s16(vqmovn_high_s32(vqmovn_s32(a), b));
        // The first numbers of the four pairs go into the low half, and the second ones into the high half.
        fn arrange_pairs(pairs: int32x4_t) -> int32x4_t =
            vreinterpretq_s32_s16(vcombine_s16(vmovn_s32(pairs), vshrn_n_s32::<16>(pairs)));
    }

    #[inline(always)]
    fn to_floats(self, a: int32x4_t) -> Vector<Self> {
        // SAFETY: the ISA value proves NEON.
        unsafe { vcvtq_f32_s32(a) }.simd_into(self)
    }

    #[inline(always)]
    fn fused_mul_add(self, a: Vector<Self>, b: Vector<Self>, c: Vector<Self>) -> Vector<Self> {
        // SAFETY: the ISA value proves NEON.
        unsafe { vfmaq_f32(c.into(), a.into(), b.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn narrow(self, [a, b, c, d]: [int32x4_t; 4], zero_point: int32x4_t) -> int32x4_t {
        // SAFETY: the ISA value proves NEON.
        unsafe {
            let zero_point = vreinterpretq_s16_s32(zero_point);
            let first = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(a), b), zero_point);
            let second = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(c), d), zero_point);
            vreinterpretq_s32_u8(vqmovun_high_s16(vqmovun_s16(first), second))
        }
    }

    #[inline(always)]
    fn look_up(self, table: &ByteTable, bytes: int32x4_t) -> int32x4_t {
        // SAFETY: the ISA value proves NEON, and each run of 64 lies within the table.
        unsafe {
            let (mut index, mut result) = (vreinterpretq_u8_s32(bytes), vdupq_n_u8(0));
            // An index beyond a run leaves the result as it is.
            for run in table.values.chunks_exact(64) {
                result = vqtbx4q_u8(result, vld1q_u8_x4(run.as_ptr()), index);
                index = vsubq_u8(index, vdupq_n_u8(64));
            }
            vreinterpretq_s32_u8(result)
        }
    }

    #[inline(always)]
    fn dot_pairs(self, sums: int32x4_t, x: int32x4_t, w: int32x4_t) -> int32x4_t {
        // SAFETY: the ISA value proves NEON.
        let sums = unsafe {
            let (x, w) = (vreinterpretq_s16_s32(x), vreinterpretq_s16_s32(w));
            vmlal_high_s16(vmlal_s16(sums, vget_low_s16(x), vget_low_s16(w)), x, w)
        };
        fence!(sums, int32x4_t, vreg, "neon", "/* {:v} */")
    }

    #[inline(always)]
    unsafe fn dot_quads(self, mut sums: int32x4_t, x: int32x4_t, w: int32x4_t) -> int32x4_t {
        // SAFETY: the machine has the dot product, which touches only these registers.
        unsafe {
            asm!(
                ".arch_extension dotprod",
                "sdot {:v}.4s, {:v}.16b, {:v}.16b",
                inout(vreg) sums, in(vreg) x, in(vreg) w,
                options(nostack, preserves_flags),
            );
        }
        sums
    }

    #[inline(always)]
    unsafe fn load_u8_as_16(self, from: *const u8) -> int32x4_t {
        // SAFETY: the ISA value proves NEON, and `from` is readable for 8 bytes.
        unsafe { vreinterpretq_s32_u16(vmovl_u8(vld1_u8(from))) }
    }

    #[inline(always)]
    unsafe fn load_i8_as_16(self, from: *const u8) -> int32x4_t {
        // SAFETY: the ISA value proves NEON, and `from` is readable for 8 bytes.
        unsafe { vreinterpretq_s32_s16(vmovl_s8(vld1_s8(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_u8_as_32(self, from: *const u8) -> int32x4_t {
        // SAFETY: the ISA value proves NEON, and `from` is readable for 4 bytes.
        unsafe {
            let bytes = vreinterpret_u8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned()));
            vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))))
        }
    }
}
