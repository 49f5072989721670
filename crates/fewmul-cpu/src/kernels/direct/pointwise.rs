//! A layer whose output pixel `i` reads input pixel `i`. It needs no tables, and with few channels
//! the work around the products is what counts, so one call does many blocks.

use fewmul_macros::simd;

use super::{Columns, Task};
use crate::kernels::{
    epilogue::Sink,
    multiply::{Lookahead, ROWS, accumulate, spaced_rows, with_block_size},
    simd::Isa,
};

/// Passes one slice of one panel over a task's pixels. It moves on as blocks are done.
struct Sweep<'a> {
    columns: &'a Columns,
    sink: &'a Sink,
    pixel: usize,
    input: *const f32,
    stride: usize,
    /// How far ahead the inputs are fetched.
    ahead: usize,
    weights: *const f32,
    depth: usize,
    lookahead: Lookahead,
    /// The sums of the slices so far.
    partial: *mut f32,
    is_first: bool,
    is_last: bool,
}

/// Computes and stores one panel's channels of the task's pixels.
///
/// # Safety
/// The layer must be pointwise, and the head must have that panel.
#[simd]
pub(super) unsafe fn multiply<S: Isa>(simd: S, task: &Task, panel: usize) {
    // SAFETY: the caller's promise.
    let (columns, stride) = (&unsafe { task.columns(simd, panel) }, task.layer.input.stride);
    let (pixels, slices, width) = (&task.pixels, &task.phase.slices, columns.width);
    // A short last block would wait on latency, so they are all about as high.
    let blocks = pixels.len().div_ceil(ROWS);
    let (least, longer) = (pixels.len() / blocks, pixels.len() % blocks);
    for (i, run) in slices.iter().map(|runs| runs[0]).enumerate() {
        let weights = columns.weights.wrapping_add(run.weight_row * width);
        let left = weights.wrapping_add(run.depth * width)..columns.end;
        let mut sweep = Sweep {
            columns,
            sink: &task.sink,
            pixel: pixels.start,
            input: task.input.at(pixels.start * stride + columns.input_channel + run.start),
            stride,
            // Only rows without gaps can be fetched as one run. With one or two blocks, all that
            // lies so far ahead is past the task's inputs.
            ahead: if stride == run.depth && blocks > 2 { 2 * ROWS * stride } else { 0 },
            weights,
            depth: run.depth,
            lookahead: Lookahead::new(left, run.depth, width, blocks),
            partial: task.scratch.at(task.layer.plan.partial_at),
            is_first: i == 0,
            is_last: i + 1 == slices.len(),
        };
        for (rows, count) in [(least + 1, longer), (least, blocks - longer)] {
            if count > 0 {
                // SAFETY: the blocks add up to the task's pixels, and `Direct::new` has asserted the sizes.
                unsafe {
                    with_block_size!(
                        S,
                        rows,
                        width / S::LANES,
                        multiply_blocks(simd, &mut sweep, count)
                    )
                };
            }
        }
    }
    // SAFETY: as above.
    unsafe {
        task.sink.activate_stored(simd, pixels.start, 1, pixels.len(), columns.channels.clone())
    };
}

/// # Safety
/// The sweep must have `count` blocks of `R` pixels left, and its panel must be `V` vectors wide.
#[simd]
#[inline(never)]
unsafe fn multiply_blocks<S: Isa, const R: usize, const V: usize>(
    simd: S,
    sweep: &mut Sweep,
    count: usize,
) {
    let (sink, Columns { channels, bias, .. }) = (sweep.sink, sweep.columns);
    let Sweep { stride, weights, depth, mut lookahead, .. } = *sweep;
    for _ in 0..count {
        let Sweep { pixel, input, partial, .. } = *sweep;
        // SAFETY: the caller's promise. The plan has room for partial sums if there are several slices.
        unsafe {
            let mut sums = [[simd.splat(0.0); V]; R];
            if sweep.is_first {
                for v in 0..V {
                    let bias = simd.load(bias.add(v * S::LANES));
                    sums.iter_mut().for_each(
                        #[inline(always)]
                        |row| row[v] = bias,
                    );
                }
            }
            if sweep.is_last {
                sink.prefetch_block::<S, R, V>(|row| pixel + row, channels.start);
            }
            let rows = spaced_rows(simd, input, stride);
            let next_rows = input.wrapping_add(sweep.ahead);
            accumulate(simd, &mut sums, rows, weights, depth, &mut lookahead, Some(next_rows));
            // Adding slices together, rather than running on, keeps the rounding error down.
            if !sweep.is_first {
                for (i, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                    *sum += simd.load(partial.add(i * S::LANES));
                }
            }
            if sweep.is_last {
                sink.emit_block(simd, &mut sums, R, |row| pixel + row, channels);
            } else {
                for (i, &sum) in sums.as_flattened().iter().enumerate() {
                    simd.store(partial.add(i * S::LANES), sum);
                }
            }
        }
        (sweep.pixel, sweep.input) = (pixel + R, input.wrapping_add(R * stride));
        sweep.partial = partial.wrapping_add(R * V * S::LANES);
    }
    sweep.lookahead = lookahead;
}
