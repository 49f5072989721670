//! The GEMM on bits for AVX2, which has no population count instruction. Instead, a nibble from each of two
//! rows selects a table, and a byte shuffle looks up the nibbles of 32 filters in that.
//!
//! Nibbles `x` and `w` differ in `2 * half - odd(x) + odd(w)` bits, where `half` is at most 2. So an entry
//! has room for both rows' halves, and seven entries can be added before they are taken apart. The odd
//! nibbles are counted once for each row and each filter.

use std::arch::x86_64::*;

use fearless_simd::Avx2;

use super::{BitGemm, BitSimd, PANEL, WORD};

/// Four bits hold the halves of this many nibbles.
const IN_NIBBLE: usize = 7;
const IN_BYTE: usize = 18 * IN_NIBBLE;
const IN_SHORT: usize = 256 * IN_BYTE;

#[repr(align(64))]
struct Tables([u8; 4096]);

/// `[second row][first row][filter]`.
static HALVES: Tables = {
    const fn half(x: usize, w: usize) -> u32 {
        ((x ^ w).count_ones() + x.count_ones() % 2 - w.count_ones() % 2) / 2
    }
    let (mut tables, mut at) = ([0; 4096], 0);
    while at < 4096 {
        tables[at] = (half(at / 16 % 16, at % 16) | half(at / 256, at % 16) << 4) as u8;
        at += 1;
    }
    Tables(tables)
};

impl BitSimd for Avx2 {
    fn spread(self) -> usize {
        2
    }

    unsafe fn spread_rows(self, operands: &BitGemm, to: *mut u32) {
        // SAFETY: `to` has room for twice the rows, each row has 16 spare words, and `self` proves AVX2.
        unsafe { spread_rows(operands, to) }
    }

    unsafe fn gemm(self, operands: &BitGemm) {
        // SAFETY: the pointers have the sizes in `operands`, the rows are spread, and `self` proves AVX2.
        unsafe {
            match operands.subpanels {
                1 => pairs::<1>(operands),
                _ => pairs::<2>(operands),
            }
        }
    }

    #[inline(always)]
    unsafe fn at_least_word(self, values: *const f32, bounds: &[f32; WORD]) -> u32 {
        // SAFETY: `values` is readable for 32 floats, and the ISA value proves AVX2.
        unsafe {
            let mut passed = [_mm256_setzero_si256(); 4];
            for (i, passed) in passed.iter_mut().enumerate() {
                let (x, bound) =
                    (_mm256_loadu_ps(values.add(8 * i)), _mm256_loadu_ps(&bounds[8 * i]));
                *passed = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_GE_OQ>(x, bound));
            }
            let [a, b, c, d] = passed;
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            _mm256_movemask_epi8(_mm256_permutevar8x32_epi32(bytes, order)) as u32
        }
    }
}

/// Gives each pair of rows the room of four: first twice each row's odd nibbles, as floats, and after a
/// vector the offset of each nibble's table, in 16 bits. A last single row is paired with itself.
///
/// # Safety
/// As for [`BitSimd::spread_rows`].
#[target_feature(enable = "avx2")]
unsafe fn spread_rows(p: &BitGemm, to: *mut u32) {
    let (zero, mask) = (_mm256_setzero_si256(), _mm256_set1_epi8(15));
    let is_odd =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0));
    for first in (0..p.count).step_by(2) {
        let (rows, mut odd) = ([first, (first + 1).min(p.count - 1)], zero);
        // SAFETY: a row's stride covers its last whole vector, and `to` has four rows for each pair.
        unsafe {
            let to = to.add(2 * first * p.row_stride);
            for word in (0..p.words.div_ceil(4)).map(|vector| 4 * vector) {
                // Each half of the vector has a row.
                let high = p.rows.add(rows[1] * p.row_stride + word);
                let low = p.rows.add(rows[0] * p.row_stride + word);
                let mut x = _mm256_loadu2_m128i(high.cast(), low.cast());
                if p.words - word < 4 {
                    x = _mm256_unpacklo_epi64(x, zero);
                }
                let (low, high) =
                    (_mm256_and_si256(x, mask), _mm256_and_si256(_mm256_srli_epi16::<4>(x), mask));
                let odd_low = _mm256_shuffle_epi8(is_odd, low);
                let own = _mm256_add_epi8(odd_low, _mm256_shuffle_epi8(is_odd, high));
                odd = _mm256_add_epi64(odd, _mm256_sad_epu8(own, zero));
                // Now each half has two words of both rows.
                let x = _mm256_permute4x64_epi64::<0b11_01_10_00>(x);
                let both = _mm256_unpacklo_epi8(x, _mm256_srli_si256::<8>(x));
                let weights = _mm256_set1_epi16(0x1001);
                let low = _mm256_maddubs_epi16(_mm256_and_si256(both, mask), weights);
                let high = _mm256_maddubs_epi16(_mm256_andnot_si256(mask, both), weights);
                // Of each two words, the low nibbles come first.
                let (low, to) =
                    (_mm256_slli_epi16::<4>(low), to.add(8 + 4 * word).cast::<__m128i>());
                _mm256_storeu2_m128i(to.add(2), to, low);
                _mm256_storeu2_m128i(to.add(3), to.add(1), high);
            }
            let odd: [i64; 4] = std::mem::transmute(odd);
            to.cast::<[f32; 2]>()
                .write([2 * (odd[0] + odd[1]), 2 * (odd[2] + odd[3])].map(|odd| odd as f32));
        }
    }
}

/// Stores `[nibble][filter]`, and then as floats twice each filter's odd nibbles, negated.
///
/// Filters are eight apart within four bytes, so that widening needs no shuffle.
pub fn spread_weights(words: &[[u32; WORD]], to: &mut [u32]) {
    let (nibbles, starts) = to.split_at_mut(2 * words.len() * WORD);
    let mut odd = [0; WORD];
    for (words, to) in words.as_chunks::<2>().0.iter().zip(nibbles.chunks_mut(4 * WORD)) {
        for (step, to) in to.chunks_mut(WORD / 4).enumerate() {
            let (word, shift) = (&words[step / 4 % 2], step % 4 * 8 + step / 8 * 4);
            for (i, to) in to.iter_mut().enumerate() {
                *to = (0..4).map(|byte| (word[8 * byte + i] >> shift & 15) << (8 * byte)).sum();
            }
        }
    }
    for words in words {
        for (odd, folded) in odd.iter_mut().zip(words.map(|word| word ^ word >> 2)) {
            *odd += ((folded ^ folded >> 1) & 0x1111_1111).count_ones();
        }
    }
    starts.copy_from_slice(&odd.map(|odd| (-2.0 * odd as f32).to_bits()));
}

/// # Safety
/// As for [`BitSimd::gemm`], with `NR` subpanels.
#[target_feature(enable = "avx2,fma")]
unsafe fn pairs<const NR: usize>(p: &BitGemm) {
    let mut first = 0;
    while first < p.count {
        // SAFETY: that many pairs are left, and the sums have room for an even number of rows.
        first += unsafe {
            match (p.count - first).div_ceil(2) {
                1 => block::<1, NR>(p, first),
                2 | 4 => block::<2, NR>(p, first),
                _ => block::<3, NR>(p, first),
            }
        };
    }
}

/// Does `P` pairs of rows from `first` on, and returns the number of rows.
///
/// # Safety
/// As for [`pairs`], and there must be that many pairs.
#[target_feature(enable = "avx2,fma")]
#[inline(never)]
unsafe fn block<const P: usize, const NR: usize>(operands: &BitGemm, first: usize) -> usize {
    let (p, zero) = (*operands, _mm256_setzero_si256());
    let nibbles = 8 * p.words;
    let pairs: [*const u32; P] =
        std::array::from_fn(|pair| p.rows.wrapping_add(2 * (first + 2 * pair) * p.row_stride));
    let subpanels: [*const __m256i; NR] =
        std::array::from_fn(|v| p.weights.wrapping_add(v * p.subpanel_stride).cast());
    // Adds one nibble's entries to `sums`, or starts them.
    macro_rules! look_up {
        ($sums:ident, $nibble:expr, $is_first:expr) => {
            let mut w = [zero; NR];
            for v in 0..NR {
                w[v] = subpanels[v].add($nibble).read_unaligned();
            }
            for pair in 0..P {
                let offset = *pairs[pair].add(8).cast::<u16>().add($nibble);
                let table = HALVES.0.as_ptr().add(offset.into());
                let table = _mm256_broadcastsi128_si256(_mm_load_si128(table.cast()));
                for v in 0..NR {
                    let entries = _mm256_shuffle_epi8(table, w[v]);
                    let sum =
                        if $is_first { entries } else { _mm256_add_epi8($sums[pair][v], entries) };
                    $sums[pair][v] = fence(sum);
                }
            }
        };
    }
    // SAFETY: the spread rows, the weights and the sums have `P` pairs and `NR` subpanels, and an offset is at
    // most 4080.
    unsafe {
        let mut at = 0;
        while at < nibbles {
            let (mut shorts, is_first, end) =
                ([[[zero; 4]; NR]; P], at == 0, nibbles.min(at + IN_SHORT));
            while at < end {
                // The sums of the entries, and of them shifted by a nibble. Both wrap around.
                let (mut bytes, end) = ([[[zero; 2]; NR]; P], end.min(at + IN_BYTE));
                // They stay in memory, or they would push the busier sums out of the registers.
                let bytes = std::hint::black_box(&mut bytes);
                while at < end {
                    let mut sums = [[zero; NR]; P];
                    if at + IN_NIBBLE <= end {
                        macro_rules! steps {
                            ($($i:literal)*) => {$(look_up!(sums, at + $i, $i == 0);)*};
                        }
                        steps!(0 1 2 3 4 5 6);
                        at += IN_NIBBLE;
                    } else {
                        while at < end {
                            look_up!(sums, at, false);
                            at += 1;
                        }
                    }
                    for (bytes, &sum) in
                        bytes.as_flattened_mut().iter_mut().zip(sums.as_flattened())
                    {
                        bytes[0] = _mm256_add_epi8(bytes[0], sum);
                        bytes[1] = _mm256_add_epi8(bytes[1], _mm256_srli_epi16::<4>(sum));
                    }
                }
                for (shorts, &bytes) in
                    shorts.as_flattened_mut().iter_mut().zip(bytes.as_flattened())
                {
                    for (short, own) in shorts.iter_mut().zip(take_apart(bytes)) {
                        *short = _mm256_add_epi16(*short, own);
                    }
                }
            }
            for (pair, v, side) in (0..P * NR * 2).map(|i| (i / (2 * NR), i / 2 % NR, i % 2)) {
                let to = p.sums.add((first + 2 * pair + side) * PANEL + v * WORD);
                let (before, own) = match is_first {
                    true => (
                        subpanels[v].add(nibbles).cast::<f32>(),
                        p.k + *pairs[pair].cast::<f32>().add(side),
                    ),
                    false => (to.cast_const(), 0.0),
                };
                let ([even, odd], mask) =
                    ([shorts[pair][v][side], shorts[pair][v][2 + side]], _mm256_set1_epi32(0xffff));
                let quarters = [
                    _mm256_and_si256(even, mask),
                    _mm256_and_si256(odd, mask),
                    _mm256_srli_epi32::<16>(even),
                    _mm256_srli_epi32::<16>(odd),
                ];
                for (i, halves) in quarters.into_iter().enumerate() {
                    let before =
                        _mm256_add_ps(_mm256_loadu_ps(before.add(8 * i)), _mm256_set1_ps(own));
                    let (halves, factor) = (_mm256_cvtepi32_ps(halves), _mm256_set1_ps(-4.0));
                    _mm256_storeu_ps(to.add(8 * i), _mm256_fmadd_ps(halves, factor, before));
                }
            }
        }
    }
    2 * P
}

/// The sums of each of the four nibbles of 16 bits. The top one is alone in its byte of `shifted`, and
/// each of the others shares a byte with the one above it.
#[inline]
#[target_feature(enable = "avx2")]
fn take_apart([plain, shifted]: [__m256i; 2]) -> [__m256i; 4] {
    let without = |shared, above| {
        let rest = _mm256_sub_epi16(shared, _mm256_slli_epi16::<4>(above));
        _mm256_and_si256(rest, _mm256_set1_epi16(255))
    };
    let fourth = _mm256_srli_epi16::<8>(shifted);
    let third = without(_mm256_srli_epi16::<8>(plain), fourth);
    let second = without(shifted, third);
    [without(plain, second), second, third, fourth]
}

/// As [`Simd::fence`](crate::isa::Simd::fence).
#[inline]
#[target_feature(enable = "avx2")]
fn fence(mut vector: __m256i) -> __m256i {
    // SAFETY: the assembly is only a comment.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) vector, options(nostack, preserves_flags))
    };
    vector
}
