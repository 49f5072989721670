//! Bits are counted in bytes, which are widened only when they are nearly full.

use std::arch::aarch64::*;

use super::{BitSimd, PANEL, Products, WORD};

/// A byte holds the counts of this many words.
const MOST_SUMMED: usize = 31;
/// Those of a strand.
const VECTORS: usize = WORD / 4;

impl BitSimd for fearless_simd::Neon {
    unsafe fn multiply(self, products: &Products) {
        for strand in 0..products.strands {
            // SAFETY: the caller's promise, and the token proves the feature.
            unsafe { blocks::<1>(products, strand, blocks::<2>(products, strand, 0)) };
        }
    }
}

/// Does as many blocks of `R` rows as there are from `first` on, and returns the row after them.
///
/// # Safety
/// As for [`BitSimd::multiply`], and there must be that strand.
#[target_feature(enable = "neon")]
unsafe fn blocks<const R: usize>(products: &Products, strand: usize, mut first: usize) -> usize {
    let p = *products;
    while first + R <= p.count {
        for start in (0..p.words).step_by(MOST_SUMMED) {
            let mut counts = [[vdupq_n_u8(0); VECTORS]; R];
            // SAFETY: the caller's promise.
            unsafe {
                for word in start..p.words.min(start + MOST_SUMMED) {
                    let weights = p.weights.add(strand * p.strand_stride + word * WORD);
                    for (row, counts) in counts.iter_mut().enumerate() {
                        let x = vld1q_dup_u32(p.rows.add((first + row) * p.row_stride + word));
                        for (v, count) in counts.iter_mut().enumerate() {
                            let differing =
                                vreinterpretq_u8_u32(veorq_u32(x, vld1q_u32(weights.add(4 * v))));
                            *count = vaddq_u8(*count, vcntq_u8(differing));
                        }
                    }
                }
                for (i, &count) in counts.as_flattened().iter().enumerate() {
                    let to =
                        p.sums.add((first + i / VECTORS) * PANEL + strand * WORD + i % VECTORS * 4);
                    let before = if start == 0 { vdupq_n_f32(p.depth) } else { vld1q_f32(to) };
                    vst1q_f32(
                        to,
                        vfmaq_n_f32(before, vcvtq_f32_u32(vpaddlq_u16(vpaddlq_u8(count))), -2.0),
                    );
                }
            }
        }
        first += R;
    }
    first
}
