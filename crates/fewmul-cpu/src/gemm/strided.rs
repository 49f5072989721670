//! Blocks whose rows lie at a stride: pixels of a 1×1 or dense layer, or Winograd's transformed tiles.

use std::ops::Range;

use fewmul_macros::simd;

use super::micro_kernel::{BlockOutput, Lookahead, MicroKernel, accumulate, spaced_rows};
use crate::isa::Simd;

/// Passes one slice of K of one panel over consecutive pixels. It moves on as blocks are done.
///
/// With few channels the work around the micro-kernel is what counts, so one call does many blocks.
pub struct Sweep<'a, M: MicroKernel, O> {
    pub output: &'a O,
    /// The panel's channels in the output.
    pub channels: &'a Range<usize>,
    /// What the accumulators start from, in whole vectors.
    pub bias: *const M::Sum,
    pub pixel: usize,
    /// That pixel's inputs.
    pub input: *const M::Input,
    pub stride: usize,
    /// How far ahead the inputs are fetched.
    pub ahead: usize,
    pub weights: *const M::Weight,
    /// The length of the slice of K.
    pub kc: usize,
    pub lookahead: Lookahead,
    /// The sums of the earlier slices.
    pub partial: *mut M::Sum,
    pub is_first: bool,
    pub is_last: bool,
}

/// Computes the next `count` blocks of a sweep.
///
/// # Safety
/// The input and the output must have that many blocks of `MR` pixels left, which are this task's. The
/// panel must be `NR` vectors wide. Unless this is the only slice, `partial` must have room for the blocks.
#[simd]
#[inline(never)]
pub unsafe fn sweep_blocks<
    M: MicroKernel,
    O: BlockOutput<M>,
    S: Simd,
    const MR: usize,
    const NR: usize,
>(
    simd: S,
    sweep: &mut Sweep<M, O>,
    count: usize,
) {
    let Sweep { output, channels, bias, stride, weights, kc, mut lookahead, .. } = *sweep;
    for _ in 0..count {
        let Sweep { pixel, input, partial, .. } = *sweep;
        // SAFETY: this is one of the `count` blocks that the input, the output and `partial` have. The
        // bias and each row of the panel are `NR` vectors.
        unsafe {
            let mut accumulators = [[M::zero(simd); NR]; MR];
            if sweep.is_first {
                for v in 0..NR {
                    let bias = M::load(simd, bias.add(v * S::LANES));
                    accumulators.iter_mut().for_each(
                        #[inline(always)]
                        |row| row[v] = bias,
                    );
                }
            }
            if sweep.is_last {
                output.prefetch::<S, MR, NR>(|row| pixel + row, channels.start);
            }
            let (rows, next) =
                (spaced_rows(simd, input, stride), Some(input.wrapping_add(sweep.ahead)));
            let tile = &mut accumulators;
            accumulate::<M, S, MR, NR>(simd, tile, rows, weights, kc, &mut lookahead, next);
            // Adding slices together, rather than running on, keeps the rounding error down.
            if !sweep.is_first {
                for (i, sum) in accumulators.as_flattened_mut().iter_mut().enumerate() {
                    *sum = M::add(simd, *sum, M::load(simd, partial.add(i * S::LANES)));
                }
            }
            if sweep.is_last {
                output.store(simd, &mut accumulators, |row| pixel + row, channels);
            } else {
                for (i, &sum) in accumulators.as_flattened().iter().enumerate() {
                    M::store(simd, partial.add(i * S::LANES), sum);
                }
            }
        }
        (sweep.pixel, sweep.input) = (pixel + MR, input.wrapping_add(MR * stride));
        sweep.partial = partial.wrapping_add(MR * NR * S::LANES);
    }
    sweep.lookahead = lookahead;
}

/// A block that has no epilogue, and whose sums go to scratch memory.
pub struct ScratchBlock<M: MicroKernel> {
    pub inputs: *const M::Input,
    /// The rows that are fetched meanwhile.
    pub next_inputs: *const M::Input,
    pub input_stride: usize,
    pub weights: *const M::Weight,
    pub kc: usize,
    pub sums: *mut M::Sum,
    pub sum_stride: usize,
    pub lookahead: Lookahead,
}

/// # Safety
/// The inputs must have `MR` rows of `kc`, the panel `kc` rows of `NR` vectors, and the sums
/// room for `MR` such rows.
#[simd]
#[inline(never)]
pub unsafe fn scratch_block<M: MicroKernel, S: Simd, const MR: usize, const NR: usize>(
    simd: S,
    block: &mut ScratchBlock<M>,
) {
    let ScratchBlock { weights, kc, mut lookahead, next_inputs, .. } = *block;
    let rows = spaced_rows(simd, block.inputs, block.input_stride);
    let mut accumulators = [[M::zero(simd); NR]; MR];
    let (tile, next) = (&mut accumulators, Some(next_inputs));
    // SAFETY: the rows and the panel are readable for `kc`.
    unsafe { accumulate::<M, S, MR, NR>(simd, tile, rows, weights, kc, &mut lookahead, next) };
    block.lookahead = lookahead;
    let (sums, stride) = (block.sums, block.sum_stride);
    for (row, accumulators) in accumulators.iter().enumerate() {
        for (v, &sum) in accumulators.iter().enumerate() {
            // SAFETY: the sums have `MR` rows of `NR` vectors.
            unsafe { M::store(simd, sums.add(row * stride + v * S::LANES), sum) };
        }
    }
}
