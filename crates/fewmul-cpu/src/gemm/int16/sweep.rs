//! Multiplies quantised rows by a panel, a block of K at a time, and scales the sums back to floats.

use std::ops::Range;

use fewmul_macros::simd;

use super::Block;
use crate::{
    epilogue::OutputWriter,
    gemm::{
        IntegerKernel, Lane, Lookahead, MAX_MR, MAX_PANEL_WIDTH, Pairs, block_heights,
        micro_kernel::accumulate, with_block_size,
    },
    isa::{Floats, IntegerIsa, Simd},
};

/// A row of zeros that is as wide as any panel, for the first block of a sum that has no bias.
pub const NO_ADDEND: (*const f32, usize) = ([0f32; MAX_PANEL_WIDTH].as_slice().as_ptr(), 0);

/// The lanes from the weights in use to those that are prefetched. A short block would be over before the next
/// had come from main memory.
const LEAST_LOOKAHEAD: usize = 4 << 10;

/// Where a sweep's sums go.
#[derive(Clone, Copy)]
pub enum Destination<'a> {
    /// Rows in scratch memory, at this stride.
    Scratch(*mut f32, usize),
    /// Through the epilogue, as these `channels`. `pixels` has an entry for each row.
    Output { writer: &'a OutputWriter, pixels: *const usize, channels: &'a Range<usize> },
}

/// The product of some rows and one panel.
pub struct Int16Gemm<'a> {
    pub blocks: &'a [Block],
    /// A matrix for each block, one after another, and the rows that each has room for.
    pub inputs: (*const Lane, usize),
    /// The panel's first block, and where the layer's packed weights end.
    pub weights: Range<*const Lane>,
    /// The filters in a row of the panel, in whole vectors.
    pub width: usize,
    /// What the sums start from, and its stride.
    pub addend: (*const f32, usize),
    /// Where the sums lie between two blocks, and their stride.
    pub partial: (*mut f32, usize),
    pub destination: Destination<'a>,
}

impl Int16Gemm<'_> {
    /// Gives where the weights go on after these blocks.
    ///
    /// # Safety
    /// `simd` must be `isa`'s. The inputs, the addend and the destination must have so many `rows`, and so must the
    /// partial sums if there are several blocks. What is written must be this task's, and all but the inputs must be
    /// as wide as the panel.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(self, simd: S, isa: IntegerIsa, rows: usize) -> *const Lane {
        const { assert!(S::MAX_NR * S::LANES <= MAX_PANEL_WIDTH) };
        let Self { blocks, inputs: (mut matrix, room), width, mut addend, partial, .. } = self;
        let Range { start: mut weights, end } = self.weights;
        for (i, block) in blocks.iter().enumerate() {
            let is_last = i + 1 == blocks.len();
            let destination =
                if is_last { self.destination } else { Destination::Scratch(partial.0, partial.1) };
            let (scales, inputs) = (matrix.cast(), matrix.wrapping_add(block.row_at(0, room)));
            let sweep = Sweep { block, scales, inputs, weights, width, end, addend, destination };
            // SAFETY: this is one of the blocks, and the partial sums are used only if there are several.
            unsafe { sweep.run(simd, isa, rows) };
            addend = (partial.0, partial.1);
            matrix = matrix.wrapping_add(block.matrix_lanes(room));
            weights = weights.wrapping_add(block.filter_lanes() * width);
        }
        weights
    }
}

/// Passes one block of one panel over the rows.
struct Sweep<'a> {
    block: &'a Block,
    /// Each row's scale.
    scales: *const f32,
    /// The first row's pairs.
    inputs: *const Lane,
    /// The panel's block: a row of scales, and then the rows of pairs.
    weights: *const Lane,
    /// The filters in a row of the panel, in whole vectors.
    width: usize,
    /// Where the layer's packed weights end.
    end: *const Lane,
    /// What the sums are added to, and its stride: the bias, or the sums of earlier blocks.
    addend: (*const f32, usize),
    destination: Destination<'a>,
}

impl Sweep<'_> {
    /// # Safety
    /// As for [`Int16Gemm::run`].
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S, isa: IntegerIsa, rows: usize) {
        let (blocks, nr) = (rows.div_ceil(MAX_MR), self.width / S::LANES);
        let next =
            self.weights.wrapping_add(LEAST_LOOKAHEAD.max(self.block.filter_lanes() * self.width));
        let ahead =
            &mut Lookahead::new(next.min(self.end)..self.end, self.block.pairs, self.width, blocks);
        let mut first = 0;
        for (mr, count) in block_heights(rows) {
            let rows = first..first + mr * count;
            first = rows.end;
            // SAFETY: the ISA proves any dot products, and the blocks add up to the rows.
            unsafe {
                match isa.has_dot_products() {
                    _ if rows.is_empty() => {}
                    true if const { S::HAS_FUSED_PAIRS } => {
                        with_block_size!(S, mr, nr, sweep[Pairs<true>](simd, self, rows, ahead))
                    }
                    _ => with_block_size!(S, mr, nr, sweep[Pairs<false>](simd, self, rows, ahead)),
                }
            }
        }
    }
}

/// # Safety
/// As for [`Int16Gemm::run`]. `rows` must be whole blocks of `MR`, and the panel `NR` vectors wide.
#[simd]
#[inline(never)]
unsafe fn sweep<M: IntegerKernel<S>, S: Simd, const MR: usize, const NR: usize>(
    simd: S,
    job: &Sweep,
    rows: Range<usize>,
    ahead: &mut Lookahead,
) {
    let (mut lookahead, mut first) = (*ahead, rows.start);
    let Block { pairs, row_lanes, .. } = *job.block;
    let mut next = job.inputs.wrapping_add(first * row_lanes);
    while first < rows.end {
        let (weights, scales) = (job.weights, job.scales.wrapping_add(first));
        // SAFETY: these `MR` rows exist in the inputs, the addend and the destination, and the panel has a row of
        // `NR` vectors for each of the block's pairs and for its scales.
        unsafe {
            if let Destination::Output { writer, pixels, channels } = job.destination {
                writer.prefetch_block::<S, MR, NR>(|row| *pixels.add(first + row), channels.start);
            }
            let mut inputs = [next; MR];
            for row in &mut inputs {
                (*row, next) = (next, simd.opaque_address(next.wrapping_add(row_lanes)));
            }
            // Zeros have a scale of 0. A large dilation puts many of them in the padding.
            let kc = if (0..MR).all(|row| (*scales.add(row)).to_bits() == 0) { 0 } else { pairs };
            let (mut products, panel) = ([[M::zero(simd); NR]; MR], weights.add(NR * S::LANES));
            let (tile, ahead) = (&mut products, &mut lookahead);
            accumulate::<M, S, MR, NR>(simd, tile, inputs, panel, kc, ahead, Some(next));

            let ((mut addend, stride), mut sums) = (job.addend, [[simd.splat(0.0); NR]; MR]);
            addend = addend.add(first * stride);
            for row in 0..MR {
                let input_scale = simd.splat(*scales.add(row));
                for v in 0..NR {
                    let weight_scales = simd.load(weights.add(v * S::LANES).cast());
                    let earlier = simd.load(addend.add(v * S::LANES));
                    let sum = simd.to_floats(products[row][v]) * input_scale;
                    sums[row][v] = simd.fence(sum.mul_add(weight_scales, earlier));
                }
                addend = simd.opaque_address(addend.wrapping_add(stride));
            }
            match job.destination {
                Destination::Output { writer, pixels, channels } => {
                    writer.emit_block(simd, &mut sums, MR, |row| *pixels.add(first + row), channels)
                }
                Destination::Scratch(to, stride) => {
                    let mut to = to.add(first * stride);
                    for sums in &sums {
                        for (v, &sum) in sums.iter().enumerate() {
                            simd.store(to.add(v * S::LANES), sum);
                        }
                        to = simd.opaque_address(to.wrapping_add(stride)).cast_mut();
                    }
                }
            }
        }
        first += MR;
    }
    *ahead = lookahead;
}
