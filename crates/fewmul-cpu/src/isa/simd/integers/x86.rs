//! Integers on AVX2 and AVX-512.
//!
//! VNNI's instructions are assembly, so that they can stand in kernels that are compiled for the ISA without
//! it. Neither `vpmaddubsw` nor `vpdpbusds` is used, since they saturate.

use std::arch::{asm, x86_64::*};

use fearless_simd::{Avx2, SimdInto};

use super::{ByteTable, Integers};
use crate::isa::simd::{Avx512, Vector, avx512::Sixteen};

/// Runs instructions that add dot products to `$sums`, perhaps by way of a spare register. As assembly they
/// keep the sums in one register, and keep the compiler from moving loads across them, as
/// [`Simd::fence`](crate::isa::Simd::fence) does. Either would spill a micro-kernel's accumulators.
macro_rules! accumulate {
    ($text:literal, $feature:literal, $raw:ty, $class:ident, $sums:expr, $x:expr, $w:expr $(, $spare:ident)?) => {{
        #[inline]
        #[target_feature(enable = $feature)]
        unsafe fn accumulate(mut sums: $raw, x: $raw, w: $raw) -> $raw {
            $(let $spare: $raw;)?
            // SAFETY: the machine has the instructions, which touch only these registers.
            unsafe {
                asm!($text, inout($class) sums, in($class) x, in($class) w, $(out($class) $spare,)? options(nostack, preserves_flags))
            };
            sums
        }
        // SAFETY: the ISA value proves the feature, and the method's caller vouches for any extension.
        unsafe { accumulate($sums, $x, $w) }
    }};
}

/// A shuffle looks up 16 bytes, and gives 0 for a negative index. So the XOR of a half's differences, under
/// indices that fall by 16 each time, ends with the run that holds the byte. Gives both halves' results.
macro_rules! look_up_halves {
    ($simd:ident, $table:ident, $low_bits:expr, $broadcast:ident, $shuffle:ident, $subtract:ident) => {{
        let (mut halves, mut index) = ([$simd.splat32(0); 2], $low_bits);
        for run in 0..8 {
            for (half, result) in halves.iter_mut().enumerate() {
                let differences =
                    _mm_loadu_si128($table.differences[128 * half + 16 * run..].as_ptr().cast());
                *result = $simd.xor(*result, $shuffle($broadcast(differences), index));
            }
            index = $subtract(index, $simd.splat8(16));
        }
        halves
    }};
}

impl Integers for Avx2 {
    type Ints = __m256i;

    const HAS_FUSED_PAIRS: bool = true;

    intrinsics! {
        fn splat32(value: i32) -> __m256i = _mm256_set1_epi32(value);
        fn or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        fn xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        fn max_u8(a: __m256i, b: __m256i) -> __m256i = _mm256_max_epu8(a, b);
        fn min_u8(a: __m256i, b: __m256i) -> __m256i = _mm256_min_epu8(a, b);
        fn add16(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi16(a, b);
        fn sub16(a: __m256i, b: __m256i) -> __m256i = _mm256_sub_epi16(a, b);
        fn mul16(a: __m256i, b: __m256i) -> __m256i = _mm256_mullo_epi16(a, b);
        fn add32(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn sub32(a: __m256i, b: __m256i) -> __m256i = _mm256_sub_epi32(a, b);
        fn mul32(a: __m256i, b: __m256i) -> __m256i = _mm256_mullo_epi32(a, b);
        fn shift_left32(a: __m256i, bits: i32) -> __m256i = _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits));
        fn shift_right32(a: __m256i, bits: i32) -> __m256i = _mm256_sra_epi32(a, _mm_cvtsi32_si128(bits));
        fn round(a: Vector<Self>) -> __m256i = _mm256_cvtps_epi32(a.into());
        // Packing works within each 128 bits.
        fn narrow16(a: __m256i, b: __m256i) -> __m256i = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(a, b));
    }

    #[inline(always)]
    fn to_floats(self, a: __m256i) -> Vector<Self> {
        // SAFETY: the ISA value proves AVX2.
        unsafe { _mm256_cvtepi32_ps(a) }.simd_into(self)
    }

    #[inline(always)]
    fn fused_mul_add(self, a: Vector<Self>, b: Vector<Self>, c: Vector<Self>) -> Vector<Self> {
        // SAFETY: the ISA value proves FMA.
        unsafe { _mm256_fmadd_ps(a.into(), b.into(), c.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn narrow(self, [a, b, c, d]: [__m256i; 4], zero_point: __m256i) -> __m256i {
        // SAFETY: the ISA value proves AVX2.
        unsafe {
            let first = _mm256_adds_epi16(_mm256_packs_epi32(a, b), zero_point);
            let second = _mm256_adds_epi16(_mm256_packs_epi32(c, d), zero_point);
            // Packing works within each 128 bits.
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            _mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second), order)
        }
    }

    #[inline(always)]
    fn look_up(self, table: &ByteTable, bytes: __m256i) -> __m256i {
        // SAFETY: the ISA value proves AVX2, and each run of 16 lies within the table.
        unsafe {
            let low_bits = _mm256_and_si256(bytes, self.splat8(127));
            let [low, high] = look_up_halves!(
                self,
                table,
                low_bits,
                _mm256_broadcastsi128_si256,
                _mm256_shuffle_epi8,
                _mm256_sub_epi8
            );
            _mm256_blendv_epi8(low, high, bytes)
        }
    }

    #[inline(always)]
    fn dot_pairs(self, sums: __m256i, x: __m256i, w: __m256i) -> __m256i {
        accumulate!(
            "vpmaddwd {3}, {1}, {2}\n vpaddd {0}, {0}, {3}",
            "avx",
            __m256i,
            ymm_reg,
            sums,
            x,
            w,
            _products
        )
    }

    /// Zen 3 is 6% faster with both multiplications ahead of both additions.
    #[inline(always)]
    fn dot_pairs_twice(self, sums: [__m256i; 2], x: __m256i, w: [__m256i; 2]) -> [__m256i; 2] {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn accumulate(
            [mut a, mut b]: [__m256i; 2],
            x: __m256i,
            [v, w]: [__m256i; 2],
        ) -> [__m256i; 2] {
            // SAFETY: the instructions are AVX2's, and touch only these registers.
            unsafe {
                asm!(
                    "vpmaddwd {spare}, {x}, {v}",
                    "vpmaddwd {x}, {x}, {w}",
                    "vpaddd {a}, {a}, {spare}",
                    "vpaddd {b}, {b}, {x}",
                    a = inout(ymm_reg) a, b = inout(ymm_reg) b, x = inout(ymm_reg) x => _,
                    v = in(ymm_reg) v, w = in(ymm_reg) w, spare = out(ymm_reg) _,
                    options(nostack, preserves_flags),
                );
            }
            [a, b]
        }
        // SAFETY: the ISA value proves AVX2.
        unsafe { accumulate(sums, x, w) }
    }

    #[inline(always)]
    unsafe fn dot_pairs_fused(self, sums: __m256i, x: __m256i, w: __m256i) -> __m256i {
        accumulate!("{{vex}} vpdpwssd {}, {}, {}", "avx", __m256i, ymm_reg, sums, x, w)
    }

    #[inline(always)]
    unsafe fn dot_quads(self, sums: __m256i, x: __m256i, w: __m256i) -> __m256i {
        accumulate!("{{vex}} vpdpbusd {}, {}, {}", "avx", __m256i, ymm_reg, sums, x, w)
    }

    #[inline(always)]
    unsafe fn load_u8_as_16(self, from: *const u8) -> __m256i {
        // SAFETY: the ISA value proves AVX2, and `from` is readable for 16 bytes.
        unsafe { _mm256_cvtepu8_epi16(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_i8_as_16(self, from: *const u8) -> __m256i {
        // SAFETY: the ISA value proves AVX2, and `from` is readable for 16 bytes.
        unsafe { _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_u8_as_32(self, from: *const u8) -> __m256i {
        // SAFETY: the ISA value proves AVX2, and `from` is readable for 8 bytes.
        unsafe { _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())) }
    }
}

impl Integers for Avx512 {
    type Ints = __m512i;

    const HAS_FUSED_PAIRS: bool = true;

    intrinsics! {
        fn splat32(value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn max_u8(a: __m512i, b: __m512i) -> __m512i = _mm512_max_epu8(a, b);
        fn min_u8(a: __m512i, b: __m512i) -> __m512i = _mm512_min_epu8(a, b);
        fn add16(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi16(a, b);
        fn sub16(a: __m512i, b: __m512i) -> __m512i = _mm512_sub_epi16(a, b);
        fn mul16(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi16(a, b);
        fn add32(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn sub32(a: __m512i, b: __m512i) -> __m512i = _mm512_sub_epi32(a, b);
        fn mul32(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi32(a, b);
        fn shift_left32(a: __m512i, bits: i32) -> __m512i = _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits));
        fn shift_right32(a: __m512i, bits: i32) -> __m512i = _mm512_sra_epi32(a, _mm_cvtsi32_si128(bits));
        fn to_floats(a: __m512i) -> Sixteen = Sixteen(_mm512_cvtepi32_ps(a));
        fn round(a: Sixteen) -> __m512i = _mm512_cvtps_epi32(a.0);
        // Packing works within each 128 bits.
        fn narrow16(a: __m512i, b: __m512i) -> __m512i =
            _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), _mm512_packs_epi32(a, b));
        fn fused_mul_add(a: Sixteen, b: Sixteen, c: Sixteen) -> Sixteen = Sixteen(_mm512_fmadd_ps(a.0, b.0, c.0));
    }

    #[inline(always)]
    fn narrow(self, [a, b, c, d]: [__m512i; 4], zero_point: __m512i) -> __m512i {
        // SAFETY: the ISA value proves AVX-512 F and BW.
        unsafe {
            let first = _mm512_adds_epi16(_mm512_packs_epi32(a, b), zero_point);
            let second = _mm512_adds_epi16(_mm512_packs_epi32(c, d), zero_point);
            // Packing works within each 128 bits.
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            _mm512_permutexvar_epi32(order, _mm512_packus_epi16(first, second))
        }
    }

    #[inline(always)]
    fn look_up(self, table: &ByteTable, bytes: __m512i) -> __m512i {
        // SAFETY: the ISA value proves AVX-512 F and BW, and each run of 16 lies within the table.
        unsafe {
            let low_bits = _mm512_and_si512(bytes, self.splat8(127));
            let [low, high] = look_up_halves!(
                self,
                table,
                low_bits,
                _mm512_broadcast_i32x4,
                _mm512_shuffle_epi8,
                _mm512_sub_epi8
            );
            _mm512_mask_blend_epi8(_mm512_movepi8_mask(bytes), low, high)
        }
    }

    #[inline(always)]
    fn dot_pairs(self, sums: __m512i, x: __m512i, w: __m512i) -> __m512i {
        accumulate!(
            "vpmaddwd {3}, {1}, {2}\n vpaddd {0}, {0}, {3}",
            "avx512f",
            __m512i,
            zmm_reg,
            sums,
            x,
            w,
            _products
        )
    }

    #[inline(always)]
    unsafe fn dot_pairs_fused(self, sums: __m512i, x: __m512i, w: __m512i) -> __m512i {
        accumulate!("vpdpwssd {}, {}, {}", "avx512f", __m512i, zmm_reg, sums, x, w)
    }

    #[inline(always)]
    unsafe fn dot_quads(self, sums: __m512i, x: __m512i, w: __m512i) -> __m512i {
        accumulate!("vpdpbusd {}, {}, {}", "avx512f", __m512i, zmm_reg, sums, x, w)
    }

    #[inline(always)]
    unsafe fn load_u8_as_16(self, from: *const u8) -> __m512i {
        // SAFETY: the ISA value proves AVX-512 BW, and `from` is readable for 32 bytes.
        unsafe { _mm512_cvtepu8_epi16(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_i8_as_16(self, from: *const u8) -> __m512i {
        // SAFETY: the ISA value proves AVX-512 BW, and `from` is readable for 32 bytes.
        unsafe { _mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_u8_as_32(self, from: *const u8) -> __m512i {
        // SAFETY: the ISA value proves AVX-512 F, and `from` is readable for 16 bytes.
        unsafe { _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())) }
    }
}
