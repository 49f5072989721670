//! A layer whose output pixel `i` reads input pixel `i`. It needs no indirection buffer.

use fewmul_macros::simd;

use super::Task;
use crate::{
    epilogue::Sink,
    gemm::{
        Fp32, Lookahead, MAX_MR,
        strided::{Sweep, sweep_blocks},
        with_block_size,
    },
    isa::Simd,
};

/// Computes and stores one panel's channels of the task's pixels.
///
/// # Safety
/// The layer must be pointwise, and the head must have that panel.
#[simd]
pub(super) unsafe fn multiply<S: Simd>(simd: S, task: &Task, panel: usize) {
    // SAFETY: the head has this panel.
    let (columns, stride) = (&unsafe { task.columns(simd, panel) }, task.layer.input.stride);
    let (pixels, slices, width) = (&task.pixels, &task.phase.slices, columns.width);
    // A short last block would wait on latency, so they are all about as high.
    let blocks = pixels.len().div_ceil(MAX_MR);
    let (least, longer) = (pixels.len() / blocks, pixels.len() % blocks);
    for (i, run) in slices.iter().map(|runs| runs[0]).enumerate() {
        let weights = columns.weights.wrapping_add(run.weight_row * width);
        let left = weights.wrapping_add(run.depth * width)..columns.end;
        let mut sweep = Sweep {
            output: &task.sink,
            channels: &columns.channels,
            bias: columns.bias,
            pixel: pixels.start,
            input: task.input.at(pixels.start * stride + columns.input_channel + run.start),
            stride,
            // Only rows without gaps can be fetched as one run. With one or two blocks, all that
            // lies so far ahead is past the task's inputs.
            ahead: if stride == run.depth && blocks > 2 { 2 * MAX_MR * stride } else { 0 },
            weights,
            depth: run.depth,
            lookahead: Lookahead::new(left, run.depth, width, blocks),
            partial: task.scratch.at(task.layer.plan.partial_at),
            is_first: i == 0,
            is_last: i + 1 == slices.len(),
        };
        for (rows, count) in [(least + 1, longer), (least, blocks - longer)] {
            if count > 0 {
                // SAFETY: the blocks add up to the task's pixels, and `DirectKernel::new` has asserted the sizes.
                unsafe {
                    with_block_size!(
                        S,
                        rows,
                        width / S::LANES,
                        sweep_blocks[Fp32, Sink](simd, &mut sweep, count)
                    )
                };
            }
        }
    }
    // SAFETY: this task has just stored these pixels and channels.
    unsafe {
        task.sink.activate_stored(simd, pixels.start, 1, pixels.len(), columns.channels.clone())
    };
}
