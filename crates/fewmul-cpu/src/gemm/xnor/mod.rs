//! Dot products of rows of signs with a strand or two of filters. The method depends on the ISA.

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
pub struct Products {
    pub rows: *const u32,
    /// Before the rows are spread, as is `words`.
    pub row_stride: usize,
    pub count: usize,
    /// The length of a row, which is even.
    pub words: usize,
    pub weights: *const u32,
    pub strand_stride: usize,
    /// One or two.
    pub strands: usize,
    /// How many of a row's bits are signs.
    pub depth: f32,
    /// `[row][PANEL]`, with room for an even number of rows.
    pub sums: *mut f32,
}

/// An ISA, as the bit kernels see it.
pub trait BitSimd: Simd {
    /// With 2, rows and weights take twice the room, and each strand ends with a float for each filter.
    fn spread(self) -> usize {
        1
    }

    /// The lanes of the vectors that count bits.
    fn counting_lanes(self) -> usize {
        Self::LANES
    }

    /// Brings the rows into the form that [`Self::multiply`] reads, if [`Self::spread`] is 2.
    ///
    /// # Safety
    /// A row's stride must be at least 16 words more than its length. `to` must have room for twice the
    /// rows, made up to an even number.
    unsafe fn spread_rows(self, _products: &Products, _to: *mut u32) {}

    /// # Safety
    /// The operands must be as `products` describes them.
    unsafe fn multiply(self, products: &Products);

    /// A bit for each value that reaches its bound.
    ///
    /// # Safety
    /// `values` must be readable for a word's worth of floats.
    #[inline(always)]
    unsafe fn at_least_word(self, values: *const f32, bounds: &[f32; WORD]) -> u32 {
        let mut word = 0;
        for at in (0..WORD / Self::LANES).map(|vector| vector * Self::LANES) {
            // SAFETY: the caller's promise.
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

/// Stores a strand's `[word][filter]`: as they are, or spread if there is room.
pub fn store_weights(words: &[[u32; WORD]], to: &mut [u32]) {
    #[cfg(target_arch = "x86_64")]
    if to.len() > words.len() * WORD {
        return avx2::spread_weights(words, to);
    }
    to.copy_from_slice(words.as_flattened());
}

impl BitSimd for fearless_simd::Fallback {
    unsafe fn multiply(self, p: &Products) {
        for (row, strand) in
            (0..p.count).flat_map(|row| (0..p.strands).map(move |strand| (row, strand)))
        {
            let mut counts = [0; WORD];
            // SAFETY: the caller's promise.
            unsafe {
                for word in 0..p.words {
                    let x = *p.rows.add(row * p.row_stride + word);
                    let weights = &*p
                        .weights
                        .add(strand * p.strand_stride + word * WORD)
                        .cast::<[u32; WORD]>();
                    counts
                        .iter_mut()
                        .zip(weights)
                        .for_each(|(count, w)| *count += (x ^ w).count_ones());
                }
                p.sums
                    .add(row * PANEL + strand * WORD)
                    .cast::<[f32; WORD]>()
                    .write(counts.map(|count| p.depth - 2.0 * count as f32));
            }
        }
    }
}
