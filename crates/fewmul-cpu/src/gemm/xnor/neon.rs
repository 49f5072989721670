//! The GEMM on bits for NEON. Bits are counted in bytes, which are widened only when they are nearly full.

use std::arch::aarch64::*;

use super::{BitGemm, BitSimd, PANEL, WORD};

/// A byte holds the counts of this many words.
const MOST_SUMMED: usize = 31;
/// The vectors that hold one word of each filter of a subpanel.
const VECTORS: usize = WORD / 4;

impl BitSimd for fearless_simd::Neon {
    unsafe fn gemm(self, operands: &BitGemm) {
        for subpanel in 0..operands.subpanels {
            // SAFETY: the operands have this subpanel, and the ISA value proves the feature.
            unsafe { blocks::<1>(operands, subpanel, blocks::<2>(operands, subpanel, 0)) };
        }
    }
}

/// Does as many blocks of `MR` rows as there are from `first` on, and returns the row after them.
///
/// # Safety
/// As for [`BitSimd::gemm`], and there must be that subpanel.
#[target_feature(enable = "neon")]
unsafe fn blocks<const MR: usize>(operands: &BitGemm, subpanel: usize, mut first: usize) -> usize {
    let p = *operands;
    while first + MR <= p.count {
        for start in (0..p.words).step_by(MOST_SUMMED) {
            let mut counts = [[vdupq_n_u8(0); VECTORS]; MR];
            // SAFETY: these `MR` rows are below `count`, and the weights and the sums have this subpanel.
            unsafe {
                for word in start..p.words.min(start + MOST_SUMMED) {
                    let weights = p.weights.add(subpanel * p.subpanel_stride + word * WORD);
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
                    let to = p
                        .sums
                        .add((first + i / VECTORS) * PANEL + subpanel * WORD + i % VECTORS * 4);
                    let before = if start == 0 { vdupq_n_f32(p.k) } else { vld1q_f32(to) };
                    let count = vcvtq_f32_u32(vpaddlq_u16(vpaddlq_u8(count)));
                    vst1q_f32(to, vfmaq_n_f32(before, count, -2.0));
                }
            }
        }
        first += MR;
    }
    first
}
