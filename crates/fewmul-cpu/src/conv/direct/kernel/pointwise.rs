//! A layer whose output pixel `i` reads input pixel `i`. It needs no indirection buffer.

use fewmul_macros::simd;

use super::Task;
use crate::{
    epilogue::OutputWriter,
    gemm::{Fp32, Lookahead, MAX_MR, Sweep, block_heights, sweep_blocks, with_block_size},
    isa::Simd,
};

/// Computes and stores one panel's channels of the task's pixels, whose inputs lie a `stride` apart.
///
/// # Safety
/// The layer must be pointwise, the branch must have that panel, and there must be `inputs` for each pixel.
#[simd]
pub(super) unsafe fn gemm<S: Simd>(
    simd: S,
    task: &Task,
    panel: usize,
    (inputs, stride): (*const f32, usize),
) {
    // SAFETY: the branch has this panel.
    let columns = &unsafe { task.columns(simd, panel) };
    let (pixels, slices, width) = (&task.pixels, &task.phase.slices, columns.width);
    let nr = width / S::LANES;
    let (blocks, heights) = (pixels.len().div_ceil(MAX_MR), block_heights(pixels.len()));
    for (i, run) in slices.iter().map(|runs| runs[0]).enumerate() {
        let weights = columns.weights.wrapping_add(run.weight_row * width);
        let left = weights.wrapping_add(run.kc * width)..columns.end;
        let mut sweep = Sweep {
            output: &task.writer,
            channels: &columns.channels,
            bias: columns.bias,
            pixel: pixels.start,
            input: inputs.wrapping_add(columns.input_channel + run.start),
            stride,
            // Only rows without gaps can be fetched as one run. With one or two blocks, all that
            // lies so far ahead is past the task's inputs.
            ahead: if stride == run.kc && blocks > 2 { 2 * MAX_MR * stride } else { 0 },
            weights,
            kc: run.kc,
            lookahead: Lookahead::new(left, run.kc, width, blocks),
            partial: task.scratch.at(task.layer.plan.at.partial),
            is_first: i == 0,
            is_last: i + 1 == slices.len(),
        };
        for (mr, count) in heights {
            if count > 0 {
                // SAFETY: the blocks add up to the task's pixels, whose sizes `DirectKernel::new` asserts.
                unsafe {
                    with_block_size!(S, mr, nr, sweep_blocks[Fp32, OutputWriter](simd, &mut sweep, count))
                };
            }
        }
    }
    // SAFETY: this task has just stored these pixels and channels.
    unsafe {
        task.writer.activate_stored(simd, pixels.start, 1, pixels.len(), columns.channels.clone())
    };
}
