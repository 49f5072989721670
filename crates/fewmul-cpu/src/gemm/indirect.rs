//! Blocks whose rows are found through an indirection buffer, which has a pointer for each row and tap.

use std::ops::Range;

use fewmul_macros::simd;

use super::micro_kernel::{BlockOutput, Lookahead, MAX_MR, MicroKernel, accumulate};
use crate::isa::Simd;

/// One tap's input for each row of a block.
pub type TapRows<T> = [*const T; MAX_MR];

/// A stretch of K that is contiguous in both the input and the weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    /// Its tap's place in the indirection buffer.
    pub tap: usize,
    /// Its first input, counted from the tap's.
    pub start: usize,
    /// Its first row in a panel.
    pub weight_row: usize,
    pub kc: usize,
}

/// A few rows times one slice of K of one panel.
pub struct IndirectBlock<'a, M: MicroKernel, O> {
    /// The indirection buffer: one entry for each tap.
    pub taps: *const TapRows<M::Input>,
    pub runs: &'a [Run],
    /// A run is left out if every row points here.
    pub skipped: Option<*const M::Input>,
    /// The group's first channel in the input.
    pub input_channel: usize,
    /// The panel's first row.
    pub weights: *const M::Weight,
    pub lookahead: Lookahead,
    /// What the accumulators are added to, and its stride: the bias, or the sums of earlier slices.
    pub addend: (*const M::Sum, usize),
    /// Where the sums go, unless this is the last slice.
    pub partial: Option<*mut M::Sum>,
    /// Each row's pixel in the output.
    pub pixels: *const usize,
    /// The panel's channels in the output.
    pub channels: Range<usize>,
    pub output: &'a O,
}

/// # Safety
/// `taps` and `pixels` must be filled in for `MR` rows, with pointers to whole runs and with pixels that
/// are this task's. The panel, the addend and `partial` must be `NR` vectors wide.
#[simd]
#[inline(never)]
pub unsafe fn indirect_block<
    M: MicroKernel,
    O: BlockOutput<M>,
    S: Simd,
    const MR: usize,
    const NR: usize,
>(
    simd: S,
    block: &mut IndirectBlock<M, O>,
) {
    let (output, channels) = (*block.output, block.channels.clone());

    // SAFETY: each run lies within what its tap's `MR` pointers lead to and within the panel. The addend
    // and `partial` have `MR` rows of `NR` vectors, and no other task stores these pixels' channels.
    unsafe {
        let pixels = block.pixels.cast::<[usize; MR]>();
        if block.partial.is_none() {
            output.prefetch::<S, MR, NR>(|row| (*pixels)[row], channels.start);
        }
        let mut accumulators = [[M::zero(simd); NR]; MR];
        let mut lookahead = block.lookahead;
        for run in block.runs {
            let mut rows = block.taps.add(run.tap).cast::<[*const M::Input; MR]>().read();
            if block.skipped.is_some_and(|zeros| rows == [zeros; MR]) {
                continue;
            }
            rows.iter_mut().for_each(|row| *row = row.add(block.input_channel + run.start));
            let weights = block.weights.add(run.weight_row * NR * S::LANES);
            let tile = &mut accumulators;
            accumulate::<M, S, MR, NR>(simd, tile, rows, weights, run.kc, &mut lookahead, None);
        }
        block.lookahead = lookahead;

        // Adding slices together, rather than running on, also keeps the rounding error down.
        let (addend, stride) = block.addend;
        for (row, accumulators) in accumulators.iter_mut().enumerate() {
            for (v, sum) in accumulators.iter_mut().enumerate() {
                *sum = M::add(simd, *sum, M::load(simd, addend.add(row * stride + v * S::LANES)));
            }
        }
        if let Some(partial) = block.partial {
            for (i, &sum) in accumulators.as_flattened().iter().enumerate() {
                M::store(simd, partial.add(i * S::LANES), sum);
            }
            return;
        }
        output.store(simd, &mut accumulators, |row| (*pixels)[row], &channels);
        if output.has_second_pass() {
            // The pixels of a transposed layer's phase are not neighbours.
            let together = if (*pixels)[MR - 1] - (*pixels)[0] == MR - 1 { MR } else { 1 };
            for &pixel in (*pixels).iter().step_by(together) {
                output.second_pass(simd, pixel..pixel + together, channels.clone());
            }
        }
    }
}
