//! The GEMM on bits for AVX-512. Two words go through a carry-save adder, and only its carries are counted.
//! The adder's first two steps take in the xor, so that is five instructions where counting each word takes
//! six.
//!
//! Before Ice Lake there is no instruction that counts, and AVX2's method is used.

use std::arch::x86_64::*;

use super::{BitGemm, BitSimd, PANEL, WORD};
use crate::isa::{Avx512, Simd};

const XOR3: i32 = 0x96;
/// The carry, from the sum's lowest bit before, between and after two additions: it has fallen once.
const CARRY: i32 = 0x74;

fn has_popcount() -> bool {
    is_x86_feature_detected!("avx512vpopcntdq")
}

impl BitSimd for Avx512 {
    fn spread(self) -> usize {
        if has_popcount() { 1 } else { self.avx2().spread() }
    }

    fn counting_lanes(self) -> usize {
        if has_popcount() { Self::LANES } else { self.avx2().counting_lanes() }
    }

    unsafe fn spread_rows(self, operands: &BitGemm, to: *mut u32) {
        // SAFETY: `to` has room for twice the rows, and each row has 16 spare words.
        unsafe { self.avx2().spread_rows(operands, to) }
    }

    unsafe fn gemm(self, operands: &BitGemm) {
        if !has_popcount() {
            // SAFETY: the pointers have the sizes in `operands`, and are spread as AVX2 needs them.
            return unsafe { self.avx2().gemm(operands) };
        }
        for subpanel in 0..operands.subpanels {
            // SAFETY: the operands have this subpanel, `self` proves AVX-512, and `has_popcount` the rest.
            unsafe {
                let done = blocks::<4>(operands, subpanel, 0);
                blocks::<1>(operands, subpanel, done);
            }
        }
    }
}

/// Does as many blocks of `MR` rows as there are from `first` on, and returns the row after them.
///
/// # Safety
/// As for [`BitSimd::gemm`], and there must be that subpanel.
#[target_feature(enable = "avx512f,avx512vpopcntdq")]
unsafe fn blocks<const MR: usize>(operands: &BitGemm, subpanel: usize, mut first: usize) -> usize {
    let p = *operands;
    while first + MR <= p.count {
        let (mut ones, mut twos) =
            ([[_mm512_setzero_si512(); 2]; MR], [[_mm512_setzero_si512(); 2]; MR]);
        // SAFETY: these `MR` rows are below `count`, and the weights and the sums have this subpanel.
        unsafe {
            let (rows, weights) =
                (p.rows.add(first * p.row_stride), p.weights.add(subpanel * p.subpanel_stride));
            for word in (0..p.words / 2).map(|pair| 2 * pair) {
                let w = weights.add(word * WORD).cast::<[[__m512i; 2]; 2]>().read_unaligned();
                for row in 0..MR {
                    let x = rows.add(row * p.row_stride + word);
                    let x = [_mm512_set1_epi32(*x as i32), _mm512_set1_epi32(*x.add(1) as i32)];
                    for v in 0..2 {
                        let between =
                            _mm512_ternarylogic_epi32::<XOR3>(x[0], w[0][v], ones[row][v]);
                        let after = _mm512_ternarylogic_epi32::<XOR3>(x[1], w[1][v], between);
                        let carry =
                            _mm512_ternarylogic_epi32::<CARRY>(ones[row][v], between, after);
                        twos[row][v] = _mm512_add_epi32(twos[row][v], _mm512_popcnt_epi32(carry));
                        ones[row][v] = after;
                    }
                }
            }
            for row in 0..MR {
                for v in 0..2 {
                    let doubled = _mm512_add_epi32(twos[row][v], twos[row][v]);
                    let count = _mm512_add_epi32(doubled, _mm512_popcnt_epi32(ones[row][v]));
                    let (count, factor) = (_mm512_cvtepi32_ps(count), _mm512_set1_ps(-2.0));
                    let sum = _mm512_fmadd_ps(count, factor, _mm512_set1_ps(p.k));
                    let to = p.sums.add((first + row) * PANEL + subpanel * WORD + v * 16);
                    _mm512_storeu_ps(to, sum);
                }
            }
        }
        first += MR;
    }
    first
}
