//! The micro-kernel: the loop over K for one block of accumulators, which stay in registers.

use std::ops::Range;

use crate::isa::{LINE, LINE_BYTES, Simd, prefetch};

/// The most rows of a block.
pub const MAX_MR: usize = 6;

/// A number format, as the instructions that multiply in it.
///
/// An input, a weight and a sum each fill one 32-bit lane. So a lane of a narrow format holds several
/// neighbours along K, and K counts lanes.
pub trait MicroKernel: 'static {
    type Input: Copy;
    type Weight: Copy;
    type Sum: Copy;
    /// A vector of inputs or of weights.
    type Operand<S: Simd>: Copy;
    /// A vector of sums.
    type Accumulator<S: Simd>: Copy;

    /// Whether its arithmetic leaves time to prefetch every line of a narrow panel.
    const HAS_SPARE_LOADS: bool = false;

    fn zero<S: Simd>(simd: S) -> Self::Accumulator<S>;

    fn broadcast<S: Simd>(simd: S, input: Self::Input) -> Self::Operand<S>;

    /// # Safety
    /// `from` must be readable for `S::LANES` weights.
    unsafe fn load_weights<S: Simd>(simd: S, from: *const Self::Weight) -> Self::Operand<S>;

    /// # Safety
    /// The machine must have the instructions that the format needs beyond its ISA's.
    unsafe fn multiply_add<S: Simd>(
        simd: S,
        inputs: Self::Operand<S>,
        weights: Self::Operand<S>,
        accumulator: Self::Accumulator<S>,
    ) -> Self::Accumulator<S>;

    /// [`Self::multiply_add`] for each accumulator of a row.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    unsafe fn multiply_add_row<S: Simd, const NR: usize>(
        simd: S,
        inputs: Self::Operand<S>,
        weights: &[Self::Operand<S>; NR],
        row: &mut [Self::Accumulator<S>; NR],
    ) {
        for (sum, &weights) in row.iter_mut().zip(weights) {
            // SAFETY: the machine has the format's instructions.
            *sum = unsafe { Self::multiply_add(simd, inputs, weights, *sum) };
        }
    }

    fn add<S: Simd>(
        simd: S,
        a: Self::Accumulator<S>,
        b: Self::Accumulator<S>,
    ) -> Self::Accumulator<S>;

    /// # Safety
    /// `from` must be readable for `S::LANES` sums.
    unsafe fn load<S: Simd>(simd: S, from: *const Self::Sum) -> Self::Accumulator<S>;

    /// # Safety
    /// `to` must be writable for `S::LANES` sums.
    unsafe fn store<S: Simd>(simd: S, to: *mut Self::Sum, accumulator: Self::Accumulator<S>);
}

/// The accumulators of one block.
pub type Accumulators<M, S, const MR: usize, const NR: usize> =
    [[<M as MicroKernel>::Accumulator<S>; NR]; MR];

/// The epilogue that takes a micro-kernel's finished accumulators. Row `i` of a block is `pixel(i)`.
pub trait BlockOutput<M: MicroKernel>: Copy {
    /// Asks for the cache lines that storing a block from `channel` on will touch.
    fn prefetch<S: Simd, const MR: usize, const NR: usize>(
        &self,
        pixel: impl Fn(usize) -> usize,
        channel: usize,
    );

    /// # Safety
    /// The output must have those pixels and `channels`, and no other task may touch them. Only the last
    /// of the `NR` vectors may be partial.
    unsafe fn store<S: Simd, const MR: usize, const NR: usize>(
        &self,
        simd: S,
        accumulators: &mut Accumulators<M, S, MR, NR>,
        pixel: impl Fn(usize) -> usize,
        channels: &Range<usize>,
    );

    /// Whether stored values still need [`Self::second_pass`].
    fn has_second_pass(&self) -> bool;

    /// Applies what is too costly for registers to values that have just been stored.
    ///
    /// # Safety
    /// The calling task must have stored those pixels and channels.
    unsafe fn second_pass<S: Simd>(&self, simd: S, pixels: Range<usize>, channels: Range<usize>);
}

/// Cuts `rows` evenly into blocks of at most [`MAX_MR`]: a short last block would wait on latency.
#[inline(always)]
pub fn row_blocks(rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let blocks = rows.div_ceil(MAX_MR);
    let (least, longer) = (rows / blocks.max(1), rows % blocks.max(1));
    let start = move |block: usize| block * least + block.min(longer);
    (0..blocks).map(move |block| start(block)..start(block + 1))
}

/// Which of the [`row_blocks`] of `rows` has `row`, and its place there.
#[inline(always)]
pub fn block_of(rows: usize, row: usize) -> (usize, usize) {
    let [(tall, count), (short, _)] = block_heights(rows);
    match row.checked_sub(tall * count) {
        None => (row / tall, row % tall),
        Some(rest) => (count + rest / short, rest % short),
    }
}

/// The blocks of [`row_blocks`] as two heights, each with its count, which may be 0. `rows` must not be.
#[inline(always)]
pub fn block_heights(rows: usize) -> [(usize, usize); 2] {
    let blocks = rows.div_ceil(MAX_MR);
    let (least, longer) = (rows / blocks, rows % blocks);
    [(least + 1, longer), (least, blocks - longer)]
}

/// `MR` rows that lie `stride` elements apart, for [`accumulate`].
///
/// If the compiler can see how they are spaced, it works each address out again in every round.
#[inline(always)]
pub fn spaced_rows<T, S: Simd, const MR: usize>(
    simd: S,
    first: *const T,
    stride: usize,
) -> [*const T; MR] {
    std::array::from_fn(|row| simd.opaque_address(first.wrapping_add(row * stride)))
}

/// The steps along K that share one round of prefetches.
const UNROLL: usize = 4;

/// The cache lines that are prefetched in a round that uses so many lanes of weights. Half of them keep up if there
/// are at least two blocks of rows. With one, the hardware has to.
const fn prefetched_lines<M: MicroKernel>(lanes: usize) -> usize {
    if M::HAS_SPARE_LOADS && lanes <= UNROLL * LINE {
        lanes.div_ceil(LINE)
    } else {
        lanes.div_ceil(2 * LINE)
    }
}

/// Fetches the next weights, at an even pace, while the current ones are used for several row blocks.
/// At batch 1 they come from main memory, and would otherwise stall the first block.
#[derive(Clone, Copy)]
pub struct Lookahead {
    pub(super) weights: *const u8,
    /// Bytes for each round of prefetches.
    pub(super) step: usize,
}

impl Lookahead {
    /// Fetches from the start of `left`, the rest of the layer's weights, while `blocks` go through
    /// `kc` rows of `width`. Near their end it starts earlier, since there may be no page after them.
    #[inline(always)]
    pub fn new<T>(left: Range<*const T>, kc: usize, width: usize, blocks: usize) -> Self {
        let round = UNROLL * width * size_of::<T>();
        let step = if left.is_empty() { 0 } else { round.div_ceil(blocks) };
        let span = kc / UNROLL * blocks * step + round;
        Self { weights: left.start.min(left.end.wrapping_byte_sub(span)).cast(), step }
    }

    /// A whole round of prefetches, of so many cache lines.
    #[inline(always)]
    pub fn fetch(&mut self, lines: usize) {
        (0..lines).for_each(|line| prefetch(self.weights.wrapping_add(line * LINE_BYTES)));
        self.weights = self.weights.wrapping_byte_add(self.step);
    }
}

/// Adds the product of `MR` rows and a panel of `NR` vectors, both `kc` long, to `accumulators`.
///
/// If the next block's rows are contiguous, `next_rows` has them fetched meanwhile.
///
/// # Safety
/// Each row must be readable for `kc` inputs, and `weights` for `kc * NR` vectors.
#[inline(always)]
pub unsafe fn accumulate<M: MicroKernel, S: Simd, const MR: usize, const NR: usize>(
    simd: S,
    accumulators: &mut Accumulators<M, S, MR, NR>,
    mut rows: [*const M::Input; MR],
    mut weights: *const M::Weight,
    kc: usize,
    lookahead: &mut Lookahead,
    mut next_rows: Option<*const M::Input>,
) {
    let mut k = 0;
    for _ in 0..kc / UNROLL {
        // Written out, since the compiler does not always see that unrolling makes these constants.
        macro_rules! steps {
            ($($i:literal)*) => {$(
                let lines = const { prefetched_lines::<M>(UNROLL * NR * S::LANES) };
                for line in lines * $i / UNROLL..lines * ($i + 1) / UNROLL {
                    prefetch(lookahead.weights.wrapping_add(line * LINE_BYTES));
                }
                if let Some(next_rows) = next_rows.filter(|_| $i % 2 == 0) {
                    prefetch(next_rows.wrapping_add($i * MR));
                }
                // SAFETY: `k + $i` is less than `kc`, for which the rows and the weights are readable.
                unsafe { step::<M, S, MR, NR>(simd, accumulators, rows, k + $i, weights.add($i * NR * S::LANES)) };
            )*};
        }
        steps!(0 1 2 3);
        lookahead.weights = lookahead.weights.wrapping_byte_add(lookahead.step);
        weights = weights.wrapping_add(UNROLL * NR * S::LANES);
        next_rows = next_rows.map(|next| next.wrapping_add(UNROLL * MR));
        // One index for all the rows saves five additions. But an input that is used only once is
        // loaded by its multiplication, and then the index would cost more.
        if NR == 1 {
            for row in &mut rows {
                *row = simd.opaque_address(row.wrapping_add(UNROLL));
            }
        } else {
            k = simd.opaque_index(k + UNROLL);
        }
    }
    for i in 0..kc % UNROLL {
        // SAFETY: these are the last steps below `kc`, for which the rows and the weights are readable.
        unsafe {
            step::<M, S, MR, NR>(simd, accumulators, rows, k + i, weights.add(i * NR * S::LANES))
        };
    }
}

/// Adds the products of element `k` of each row with one row of a panel.
///
/// # Safety
/// Each row must be readable at `k`, and `weights` for `NR` vectors. The machine must have the format's
/// instructions.
#[inline(always)]
pub unsafe fn step<M: MicroKernel, S: Simd, const MR: usize, const NR: usize>(
    simd: S,
    accumulators: &mut Accumulators<M, S, MR, NR>,
    rows: [*const M::Input; MR],
    k: usize,
    weights: *const M::Weight,
) {
    // SAFETY: `weights` is readable for `NR` vectors, and each row at `k`.
    unsafe {
        let mut panel_row = [M::load_weights(simd, weights); NR];
        for (v, vector) in panel_row.iter_mut().enumerate().skip(1) {
            *vector = M::load_weights(simd, weights.add(v * S::LANES));
        }
        for row in 0..MR {
            let input = M::broadcast(simd, *rows[row].add(k));
            M::multiply_add_row(simd, input, &panel_row, &mut accumulators[row]);
        }
    }
}

/// Calls `$kernel::<$($T,)* $S, MR, NR>$arguments` for an MR and an NR that are known only at run time.
macro_rules! with_block_size {
    ($S:ident, $mr:expr, $nr:expr, $kernel:ident $types:tt $arguments:tt) => {
        match $nr {
            1 => with_block_size!(@rows $S, $mr, 1, $kernel $types $arguments),
            2 => with_block_size!(@rows $S, $mr, 2, $kernel $types $arguments),
            3 if const { $S::MAX_NR >= 3 } => with_block_size!(@rows $S, $mr, 3, $kernel $types $arguments),
            4 if const { $S::MAX_NR >= 4 } => with_block_size!(@rows $S, $mr, 4, $kernel $types $arguments),
            _ => unreachable!("the panels were cut for another ISA"),
        }
    };
    (@rows $S:ident, $mr:expr, $nr:literal, $kernel:ident [$($T:ty),*] $arguments:tt) => {
        match $mr {
            6 => $kernel::<$($T,)* $S, 6, $nr> $arguments,
            5 => $kernel::<$($T,)* $S, 5, $nr> $arguments,
            4 => $kernel::<$($T,)* $S, 4, $nr> $arguments,
            3 => $kernel::<$($T,)* $S, 3, $nr> $arguments,
            2 => $kernel::<$($T,)* $S, 2, $nr> $arguments,
            1 => $kernel::<$($T,)* $S, 1, $nr> $arguments,
            _ => unreachable!("a block has one to six rows"),
        }
    };
}
pub(crate) use with_block_size;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lookahead_stops_at_the_end_of_the_weights() {
        for (kc, width, blocks) in [(4, 4, 1), (16, 16, 50), (63, 48, 7), (256, 64, 18)] {
            let weights = vec![0.0f32; 3 * kc * width];
            for done in 1..=3 {
                let left = weights[done * kc * width..].as_ptr_range();
                let Lookahead { weights: first, step } =
                    Lookahead::new(left.clone(), kc, width, blocks);
                let first = first.cast::<f32>();
                let last_round = first.wrapping_byte_add(step * (kc / UNROLL * blocks - 1));
                assert!(last_round.wrapping_add(UNROLL * width) <= left.end);
                assert!(first >= weights.as_ptr());
                assert!(done > 1 || first == left.start, "far from the end, nothing moves");
            }
        }
    }
}
