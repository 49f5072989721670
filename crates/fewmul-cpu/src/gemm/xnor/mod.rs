//! The GEMM on bits: rows of signs times one or two subpanels, which have 32 filters each. The method depends
//! on the ISA.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;

use crate::{
    Isa,
    isa::{Floats, Mask, Simd, with_simd},
};

/// The signs in a word.
pub const WORD: usize = u32::BITS as usize;

/// The filters of one call.
pub const PANEL: usize = 2 * WORD;

/// The operands of one call.
#[derive(Clone, Copy)]
pub struct BitGemm {
    pub rows: *const u32,
    /// The words from one row to the next. Like `words`, it is counted before the rows are spread.
    pub row_stride: usize,
    pub count: usize,
    /// The length of a row, which is even.
    pub words: usize,
    pub weights: *const u32,
    pub subpanel_stride: usize,
    /// How many subpanels there are: one or two.
    pub subpanels: usize,
    /// How many of a row's bits are signs.
    pub k: f32,
    /// `[row][PANEL]`, with room for an even number of rows.
    pub sums: *mut f32,
}

/// An ISA, as the bit kernels see it.
pub trait BitSimd: Simd {
    /// With 2, rows and weights take twice the room, and each subpanel ends with a float for each filter.
    fn spread(self) -> usize {
        1
    }

    /// The lanes of the vectors that count bits.
    fn counting_lanes(self) -> usize {
        Self::LANES
    }

    /// Brings the rows into the form that [`Self::gemm`] reads, if [`Self::spread`] is 2.
    ///
    /// # Safety
    /// A row's stride must be at least 16 words more than its length. `to` must have room for twice the
    /// rows, made up to an even number.
    unsafe fn spread_rows(self, _products: &BitGemm, _to: *mut u32) {}

    /// # Safety
    /// Each pointer in `operands` must be valid for the sizes and the strides that go with it.
    unsafe fn gemm(self, operands: &BitGemm);

    /// A bit for each value that reaches its bound.
    ///
    /// # Safety
    /// `values` must be readable for a word's worth of floats.
    #[inline(always)]
    unsafe fn at_least_word(self, values: *const f32, bounds: &[f32; WORD]) -> u32 {
        let mut word = 0;
        for at in (0..WORD / Self::LANES).map(|vector| vector * Self::LANES) {
            // SAFETY: `values` and `bounds` each have a word's worth of floats.
            let (x, bound) =
                unsafe { (self.load(values.add(at)), self.load(bounds.as_ptr().add(at))) };
            word |= x.simd_ge(bound).to_bitmask() << at;
        }
        word
    }
}

/// [`BitSimd::spread`] for an ISA.
pub fn spread(isa: Isa) -> usize {
    with_simd!(isa, simd => simd.spread())
}

/// [`BitSimd::counting_lanes`] for an ISA.
pub fn counting_lanes(isa: Isa) -> usize {
    with_simd!(isa, simd => simd.counting_lanes())
}

/// Stores a subpanel's `[word][filter]`: as they are, or spread if there is room.
pub fn store_weights(words: &[[u32; WORD]], to: &mut [u32]) {
    #[cfg(target_arch = "x86_64")]
    if to.len() > words.len() * WORD {
        return avx2::spread_weights(words, to);
    }
    to.copy_from_slice(words.as_flattened());
}

impl BitSimd for fearless_simd::Fallback {
    unsafe fn gemm(self, p: &BitGemm) {
        let of_row = |row| (0..p.subpanels).map(move |subpanel| (row, subpanel));
        for (row, subpanel) in (0..p.count).flat_map(of_row) {
            let mut counts = [0; WORD];
            // SAFETY: the row is below `count`, and the weights and the sums have this subpanel.
            unsafe {
                for word in 0..p.words {
                    let x = *p.rows.add(row * p.row_stride + word);
                    let weights = p.weights.add(subpanel * p.subpanel_stride + word * WORD);
                    let pairs = counts.iter_mut().zip(&*weights.cast::<[u32; WORD]>());
                    pairs.for_each(|(count, w)| *count += (x ^ w).count_ones());
                }
                let to = p.sums.add(row * PANEL + subpanel * WORD).cast::<[f32; WORD]>();
                to.write(counts.map(|count| p.k - 2.0 * count as f32));
            }
        }
    }
}
