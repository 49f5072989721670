//! Windows that are 3, 5 or 7 wide. A run of neighbouring outputs stays in registers, and each input
//! is loaded once for all the windows that cover it.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use fewmul_winograd::Tiling;

use super::{FILTER, Job, MAX};
use crate::kernels::{share, simd::Isa};

/// The outputs of a run. With seven weights and an input, they fill sixteen registers.
const RUN: usize = 8;

/// Does part `index` of `parts` of a depthwise convolution.
pub(super) fn filter<S: Isa>(simd: S, job: &Job, parts: usize, index: usize) {
    let across = job.layer.geometry.axes[2];
    let kernel = match (across.kernel, across.stride) {
        (3, 1) => runs::<S, FILTER, 3, 1>,
        (3, 2) => runs::<S, FILTER, 3, 2>,
        (5, 1) => runs::<S, FILTER, 5, 1>,
        (5, 2) => runs::<S, FILTER, 5, 2>,
        (7, 1) => runs::<S, FILTER, 7, 1>,
        (7, 2) => runs::<S, FILTER, 7, 2>,
        _ => unreachable!("there is no row kernel for {across:?}"),
    };
    kernel(simd, job, parts, index);
}

/// The same for max pooling.
pub(super) fn maximum<S: Isa>(simd: S, job: &Job, parts: usize, index: usize) {
    let across = job.layer.geometry.axes[2];
    let kernel = match (across.kernel, across.stride) {
        (3, 1) => runs::<S, MAX, 3, 1>,
        (3, 2) => runs::<S, MAX, 3, 2>,
        _ => unreachable!("there is no row kernel for {across:?}"),
    };
    kernel(simd, job, parts, index);
}

/// Up to [`RUN`] outputs of one row, a dilation apart.
struct Run {
    /// The first input of the first kernel row that is inside. It may lie in the padding.
    input: *const f32,
    /// The floats from one kernel row's inputs to the next's, and from one column to the next.
    steps: [usize; 2],
    /// The kernel rows that are inside the map.
    rows: Range<usize>,
    /// A bit for each column of inputs that is inside and needed.
    columns: u32,
    pixel: usize,
    count: usize,
}

#[simd]
#[inline(never)]
fn runs<S: Isa, const MODE: u8, const K: usize, const STRIDE: usize>(
    simd: S,
    job: &Job,
    parts: usize,
    index: usize,
) {
    let (geometry, stride) = (&job.layer.geometry, job.layer.input.stride);
    let ([_, down, across], channels) = (geometry.axes, geometry.groups);
    let longest = across.windows.div_ceil(across.dilation);
    let tiling = Tiling {
        outputs: across.windows,
        dilation: across.dilation,
        tile: longest.div_ceil(longest.div_ceil(RUN)),
    };
    let in_row = tiling.count();
    let own = share(geometry.batch * down.windows * in_row, parts, index);
    let whole = channels / S::LANES * S::LANES;
    for row in own.start / in_row..own.end.div_ceil(in_row) {
        let (image, y) = (row / down.windows, row % down.windows);
        let rows = down.taps_within(y, 0..down.size as isize);
        let top = ((image * down.size) as isize + down.position(y, rows.start))
            .wrapping_mul(across.size as isize);
        for number in own.start.saturating_sub(row * in_row)..in_row.min(own.end - row * in_row) {
            let x = tiling.origin(number);
            let count = (across.windows - x).div_ceil(across.dilation).min(tiling.tile);
            let needed = fewmul_ir::ops::Axis { kernel: (count - 1) * STRIDE + K, ..across };
            let columns = needed.taps_within(x, 0..across.size as isize);
            let run = Run {
                input: job.input.at_signed(
                    top.wrapping_add(across.position(x, 0)).wrapping_mul(stride as isize),
                ),
                steps: [down.dilation * across.size * stride, across.dilation * stride],
                rows: rows.clone(),
                columns: (1 << columns.end) - (1 << columns.start),
                pixel: row * across.windows + x,
                count,
            };
            // SAFETY: the run lists only inputs and outputs that exist, and is this task's alone.
            unsafe {
                for channel in (0..whole).step_by(S::LANES) {
                    vector::<S, MODE, K, STRIDE>(simd, job, &run, channel, S::LANES);
                }
                if whole < channels {
                    vector::<S, MODE, K, STRIDE>(simd, job, &run, whole, channels - whole);
                }
                job.sink.activate_stored(simd, run.pixel, across.dilation, count, 0..channels);
            }
        }
    }
}

/// # Safety
/// The run, and `lanes` channels from `channel`, must lie within the layer.
#[inline(always)]
unsafe fn vector<S: Isa, const MODE: u8, const K: usize, const STRIDE: usize>(
    simd: S,
    job: &Job,
    run: &Run,
    channel: usize,
    lanes: usize,
) {
    let (sink, geometry) = (&job.sink, &job.layer.geometry);
    // SAFETY: the caller's promise.
    unsafe {
        let start = if MODE == MAX {
            simd.splat(f32::NEG_INFINITY)
        } else {
            sink.bias(simd, channel, lanes)
        };
        let mut totals = [start; RUN];
        let mut first = run.input.wrapping_add(channel);
        for row in run.rows.clone() {
            let mut weights = [start; K];
            for (k, weight) in weights.iter_mut().enumerate().filter(|_| MODE == FILTER) {
                *weight = simd
                    .load_up_to(job.weights.at((row * K + k) * geometry.groups + channel), lanes);
            }
            let mut input = first;
            // Written out, since every index has to be a constant for the totals to stay in registers.
            macro_rules! columns {
                ($($column:literal)*) => {$(
                    if $column < (RUN - 1) * STRIDE + K && run.columns & 1 << $column != 0 {
                        let x = simd.load_up_to(input, lanes);
                        for (p, total) in totals.iter_mut().enumerate() {
                            if let Some(&weight) = weights.get(usize::wrapping_sub($column, p * STRIDE)) {
                                *total = if MODE == MAX { simd.maximum(x, *total) } else { x.mul_add(weight, *total) };
                            }
                        }
                    }
                    input = input.wrapping_add(run.steps[1]);
                )*};
            }
            columns!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20);
            let _ = input;
            first = first.wrapping_add(run.steps[0]);
        }
        for (p, total) in totals.into_iter().enumerate() {
            if p < run.count {
                sink.emit(simd, total, run.pixel + p * geometry.axes[2].dilation, channel, lanes);
            }
        }
    }
}
