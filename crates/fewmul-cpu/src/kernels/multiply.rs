//! The inner product that direct, dense and Winograd layers share.
//!
//! Lanes run along the output channels. Up to six rows of inputs are broadcast from wherever they
//! lie, so activations are never packed. Weights are packed once, into panels a few vectors wide.

use std::ops::Range;

use super::{
    share,
    simd::{Floats, Isa, Vector, prefetch},
};
use crate::{buffer::LINE, level::Registers};

/// The most rows of one call.
pub const ROWS: usize = 6;

/// How a layer's filters are cut into panels of nearly equal width.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Panels {
    pub filters: usize,
    pub count: usize,
    lanes: usize,
}

/// One of [`Panels`].
#[derive(Clone, Copy, Debug)]
pub struct Panel {
    /// Its first filter.
    pub start: usize,
    /// The floats in a packed row: whole vectors, with zeros after the last filter.
    pub width: usize,
    pub filters: usize,
}

impl Panels {
    pub fn new(filters: usize, Registers { lanes, panel_vectors }: Registers) -> Self {
        Self { filters, lanes, count: filters.div_ceil(lanes * panel_vectors) }
    }

    /// The width of all the panels together.
    pub fn padded(&self) -> usize {
        self.filters.next_multiple_of(self.lanes)
    }

    /// The width of the widest panel.
    pub fn widest(&self) -> usize {
        self.filters.div_ceil(self.lanes).div_ceil(self.count) * self.lanes
    }

    #[inline]
    pub fn get(&self, index: usize) -> Panel {
        let vectors = share(self.filters.div_ceil(self.lanes), self.count, index);
        let (start, width) = (vectors.start * self.lanes, vectors.len() * self.lanes);
        Panel { start, width, filters: width.min(self.filters - start) }
    }
}

/// Cuts `rows` evenly into blocks of at most [`ROWS`]: a short last block would wait on latency.
#[inline(always)]
pub fn row_blocks(rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let blocks = rows.div_ceil(ROWS);
    let (least, longer) = (rows / blocks.max(1), rows % blocks.max(1));
    let start = move |block: usize| block * least + block.min(longer);
    (0..blocks).map(move |block| start(block)..start(block + 1))
}

/// `R` rows that lie `stride` floats apart, for [`accumulate`].
///
/// If the compiler can see how they are spaced, it works each address out again in every round.
#[inline(always)]
pub fn spaced_rows<S: Isa, const R: usize>(
    simd: S,
    first: *const f32,
    stride: usize,
) -> [*const f32; R] {
    std::array::from_fn(|row| simd.settle_address(first.wrapping_add(row * stride)))
}

/// The steps along the inner dimension that share one round of prefetches.
const UNROLL: usize = 4;

/// Fetches the next weights, at an even pace, while the current ones are used for several row blocks.
/// At batch 1 they come from main memory, and would otherwise stall the first block.
#[derive(Clone, Copy)]
pub struct Lookahead {
    weights: *const f32,
    /// Bytes for each round of prefetches.
    step: usize,
}

impl Lookahead {
    /// Fetches from the start of `left`, the rest of the layer's weights, while `blocks` go through
    /// `depth` rows of `width`. Near their end it starts earlier, since there may be no page after them.
    #[inline(always)]
    pub fn new(left: Range<*const f32>, depth: usize, width: usize, blocks: usize) -> Self {
        let round = UNROLL * width * size_of::<f32>();
        let step = if left.is_empty() { 0 } else { round.div_ceil(blocks) };
        let span = depth / UNROLL * blocks * step + round;
        Self { weights: left.start.min(left.end.wrapping_byte_sub(span)), step }
    }
}

/// Adds the product of `R` rows and a panel of `V` vectors, both `depth` long, to `sums`.
///
/// If the next block's rows are contiguous, `next_rows` has them fetched meanwhile.
///
/// # Safety
/// Each row must be readable for `depth` floats, and `weights` for `depth * V` vectors.
#[inline(always)]
pub unsafe fn accumulate<S: Isa, const R: usize, const V: usize>(
    simd: S,
    sums: &mut [[Vector<S>; V]; R],
    mut rows: [*const f32; R],
    mut weights: *const f32,
    depth: usize,
    lookahead: &mut Lookahead,
    mut next_rows: Option<*const f32>,
) {
    let mut k = 0;
    for _ in 0..depth / UNROLL {
        // Written out, since the compiler does not always see that unrolling makes these constants.
        macro_rules! steps {
            ($($i:literal)*) => {$(
                // This keeps up if there are at least two blocks. With one, the hardware does.
                let lines = const { (UNROLL * V * S::LANES).div_ceil(2 * LINE) };
                for line in lines * $i / UNROLL..lines * ($i + 1) / UNROLL {
                    prefetch(lookahead.weights.wrapping_add(line * LINE));
                }
                if let Some(next_rows) = next_rows.filter(|_| $i % 2 == 0) {
                    prefetch(next_rows.wrapping_add($i * R));
                }
                // SAFETY: the caller's promise.
                unsafe { step(simd, sums, rows, k + $i, weights.add($i * V * S::LANES)) };
            )*};
        }
        steps!(0 1 2 3);
        lookahead.weights = lookahead.weights.wrapping_byte_add(lookahead.step);
        weights = weights.wrapping_add(UNROLL * V * S::LANES);
        next_rows = next_rows.map(|next| next.wrapping_add(UNROLL * R));
        // One index for all the rows saves five additions. But an input that is used only once is
        // loaded by its multiplication, and then the index would cost more.
        if V == 1 {
            for row in &mut rows {
                *row = simd.settle_address(row.wrapping_add(UNROLL));
            }
        } else {
            k = simd.settle_index(k + UNROLL);
        }
    }
    for i in 0..depth % UNROLL {
        // SAFETY: the caller's promise.
        unsafe { step(simd, sums, rows, k + i, weights.add(i * V * S::LANES)) };
    }
}

/// Adds the products of element `k` of each row with one row of a panel.
///
/// # Safety
/// Each row must be readable at `k`, and `weights` for `V` vectors.
#[inline(always)]
pub unsafe fn step<S: Isa, const R: usize, const V: usize>(
    simd: S,
    sums: &mut [[Vector<S>; V]; R],
    rows: [*const f32; R],
    k: usize,
    weights: *const f32,
) {
    let mut panel_row = [simd.splat(0.0); V];
    for (v, vector) in panel_row.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *vector = unsafe { simd.load(weights.add(v * S::LANES)) };
    }
    for row in 0..R {
        // SAFETY: the caller's promise.
        let x = simd.splat(unsafe { *rows[row].add(k) });
        for (sum, &weight) in sums[row].iter_mut().zip(&panel_row) {
            *sum = simd.settle(x.mul_add(weight, *sum));
        }
    }
}

/// Calls `$kernel::<$S, R, V>$arguments` for a number of rows and of vectors known only at run time.
macro_rules! with_block_size {
    ($S:ident, $rows:expr, $vectors:expr, $kernel:ident $arguments:tt) => {
        match $vectors {
            1 => with_block_size!(@rows $S, $rows, 1, $kernel $arguments),
            2 => with_block_size!(@rows $S, $rows, 2, $kernel $arguments),
            3 if const { $S::PANEL_VECTORS >= 3 } => with_block_size!(@rows $S, $rows, 3, $kernel $arguments),
            4 if const { $S::PANEL_VECTORS >= 4 } => with_block_size!(@rows $S, $rows, 4, $kernel $arguments),
            _ => unreachable!("the panels were cut for another level"),
        }
    };
    (@rows $S:ident, $rows:expr, $v:literal, $kernel:ident $arguments:tt) => {
        match $rows {
            6 => $kernel::<$S, 6, $v> $arguments,
            5 => $kernel::<$S, 5, $v> $arguments,
            4 => $kernel::<$S, 4, $v> $arguments,
            3 => $kernel::<$S, 3, $v> $arguments,
            2 => $kernel::<$S, 2, $v> $arguments,
            1 => $kernel::<$S, 1, $v> $arguments,
            _ => unreachable!("a block has one to six rows"),
        }
    };
}
pub(super) use with_block_size;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lookahead_stops_at_the_end_of_the_weights() {
        for (depth, width, blocks) in [(4, 4, 1), (16, 16, 50), (63, 48, 7), (256, 64, 18)] {
            let weights = vec![0.0f32; 3 * depth * width];
            for done in 1..=3 {
                let left = weights[done * depth * width..].as_ptr_range();
                let Lookahead { weights: first, step } =
                    Lookahead::new(left.clone(), depth, width, blocks);
                let last_round = first.wrapping_byte_add(step * (depth / UNROLL * blocks - 1));
                assert!(last_round.wrapping_add(UNROLL * width) <= left.end);
                assert!(first >= weights.as_ptr());
                assert!(done > 1 || first == left.start, "far from the end, nothing moves");
            }
        }
    }
}
