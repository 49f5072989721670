//! Two words go through a carry-save adder, and only its carries are counted. The adder's first two steps
//! take in the xor, so that is five instructions where counting each word takes six.
//!
//! Before Ice Lake there is no instruction that counts, and AVX2's method is used.

use std::arch::x86_64::*;

use super::{BitSimd, PANEL, Products, WORD};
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

    unsafe fn spread_rows(self, products: &Products, to: *mut u32) {
        // SAFETY: the caller's promise.
        unsafe { self.avx2().spread_rows(products, to) }
    }

    unsafe fn multiply(self, products: &Products) {
        if !has_popcount() {
            // SAFETY: the caller's promise, and the operands are spread as AVX2 needs them.
            return unsafe { self.avx2().multiply(products) };
        }
        for strand in 0..products.strands {
            // SAFETY: the caller's promise, the token, and the test above.
            unsafe {
                let done = blocks::<4>(products, strand, 0);
                blocks::<1>(products, strand, done);
            }
        }
    }
}

/// Does as many blocks of `R` rows as there are from `first` on, and returns the row after them.
///
/// # Safety
/// As for [`BitSimd::multiply`], and there must be that strand.
#[target_feature(enable = "avx512f,avx512vpopcntdq")]
unsafe fn blocks<const R: usize>(products: &Products, strand: usize, mut first: usize) -> usize {
    let p = *products;
    while first + R <= p.count {
        let (mut ones, mut twos) =
            ([[_mm512_setzero_si512(); 2]; R], [[_mm512_setzero_si512(); 2]; R]);
        // SAFETY: the caller's promise.
        unsafe {
            let (rows, weights) =
                (p.rows.add(first * p.row_stride), p.weights.add(strand * p.strand_stride));
            for word in (0..p.words / 2).map(|pair| 2 * pair) {
                let w = weights.add(word * WORD).cast::<[[__m512i; 2]; 2]>().read_unaligned();
                for row in 0..R {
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
            for row in 0..R {
                for v in 0..2 {
                    let count = _mm512_add_epi32(
                        _mm512_add_epi32(twos[row][v], twos[row][v]),
                        _mm512_popcnt_epi32(ones[row][v]),
                    );
                    let sum = _mm512_fmadd_ps(
                        _mm512_cvtepi32_ps(count),
                        _mm512_set1_ps(-2.0),
                        _mm512_set1_ps(p.depth),
                    );
                    _mm512_storeu_ps(
                        p.sums.add((first + row) * PANEL + strand * WORD + v * 16),
                        sum,
                    );
                }
            }
        }
        first += R;
    }
    first
}
