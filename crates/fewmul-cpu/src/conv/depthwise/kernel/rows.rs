//! Windows that are 3, 5 or 7 wide. A run of neighbouring outputs stays in registers, and each input
//! is loaded once for all the windows that cover it.

use fewmul_ir::ops::Axis;
use fewmul_macros::simd;
use fewmul_winograd::Tiling;

use super::{FILTER, Job, MAX};
use crate::{
    epilogue::OutputWriter,
    isa::{Floats, Mask, Simd},
    runtime::share,
};

/// The outputs of a run. With seven weights and an input, they fill sixteen registers.
const RUN: usize = 8;

/// A mode besides [`MAX`], which here assumes that there is no NaN.
const MAX_WITH_NAN: u8 = u8::MAX;

/// Does part `index` of `parts` of a depthwise convolution.
///
/// # Safety
/// The layer must be of that kind and have spans, and the part must exist and be this task's.
pub(super) unsafe fn filter<S: Simd>(simd: S, job: &Job, parts: usize, index: usize) {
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
    // SAFETY: the kernel's constants are the layer's, and the part exists and is this task's.
    unsafe { kernel(simd, job, parts, index) };
}

/// Does part `index` of `parts` of a max pooling.
///
/// # Safety
/// As for [`filter`].
pub(super) unsafe fn maximum<S: Simd>(simd: S, job: &Job, parts: usize, index: usize) {
    let across = job.layer.geometry.axes[2];
    let kernel = match (across.kernel, across.stride) {
        (3, 1) => runs::<S, MAX, 3, 1>,
        (3, 2) => runs::<S, MAX, 3, 2>,
        _ => unreachable!("there is no row kernel for {across:?}"),
    };
    // SAFETY: the kernel's constants are the layer's, and the part exists and is this task's.
    unsafe { kernel(simd, job, parts, index) };
}

/// Up to [`RUN`] outputs of any row, a dilation apart.
#[derive(Clone, Copy)]
pub(super) struct Span {
    first: usize,
    count: usize,
    /// A bit for each column of inputs that is inside and needed.
    columns: u32,
}

/// Cuts a row evenly.
pub(super) fn spans(across: Axis) -> Vec<Span> {
    let longest = across.windows.div_ceil(across.dilation);
    let tiling = Tiling {
        outputs: across.windows,
        dilation: across.dilation,
        tile: longest.div_ceil(longest.div_ceil(RUN)),
    };
    let span = |first: usize| {
        let count = (across.windows - first).div_ceil(across.dilation).min(tiling.tile);
        let together = Axis { kernel: (count - 1) * across.stride + across.kernel, ..across };
        let columns = together.taps_within(first, 0..across.size as isize);
        Span { first, count, columns: (1 << columns.end) - (1 << columns.start) }
    };
    (0..tiling.count()).map(|number| span(tiling.origin(number))).collect()
}

/// A [`Span`] in one row.
struct Run {
    /// The first input of the first kernel row that is inside. It may lie in the padding.
    input: *const f32,
    /// The floats from one kernel row's inputs to the next's, and from one column to the next.
    steps: [usize; 2],
    /// The weights of that kernel row, and the floats from one tap's to the next's.
    weights: (*const f32, usize),
    /// The kernel rows that are inside the feature map.
    rows: usize,
    span: Span,
    /// The first output, and the distance to the next.
    pixels: (usize, usize),
}

/// # Safety
/// As for [`filter`], and the constants must be the layer's.
#[simd]
#[inline(never)]
unsafe fn runs<S: Simd, const MODE: u8, const K: usize, const STRIDE: usize>(
    simd: S,
    job: &Job,
    parts: usize,
    index: usize,
) {
    let (geometry, stride, writer) = (&job.layer.geometry, job.layer.input.stride, job.writer);
    let ([_, down, across], channels, spans) =
        (geometry.axes, geometry.groups, &job.layer.spans[..]);
    let in_row = spans.len();
    let own = share(geometry.batch * down.windows * in_row, parts, index);
    let whole = channels / S::LANES * S::LANES;
    let paired = if takes_pairs::<S, MODE, K>() { whole - whole % (2 * S::LANES) } else { 0 };
    for row in own.start / in_row..own.end.div_ceil(in_row) {
        let (image, y) = (row / down.windows, row % down.windows);
        let rows = down.taps_within(y, 0..down.size as isize);
        let top = ((image * down.size) as isize + down.position(y, rows.start))
            .wrapping_mul(across.size as isize);
        for &span in
            &spans[own.start.saturating_sub(row * in_row)..in_row.min(own.end - row * in_row)]
        {
            let run = Run {
                input: job.input.at_signed(
                    top.wrapping_add(across.position(span.first, 0)).wrapping_mul(stride as isize),
                ),
                steps: [down.dilation * across.size * stride, across.dilation * stride],
                weights: (job.weights.at(rows.start * K * channels), channels),
                rows: rows.len(),
                span,
                pixels: (row * across.windows + span.first, across.dilation),
            };
            // SAFETY: the run lists only inputs and outputs that exist, and is this task's alone.
            unsafe {
                if const { takes_pairs::<S, MODE, K>() } {
                    for channel in (0..paired).step_by(2 * S::LANES) {
                        vectors::<S, MODE, K, STRIDE, 2>(simd, &writer, &run, channel, S::LANES);
                    }
                }
                for channel in (paired..whole).step_by(S::LANES) {
                    vectors::<S, MODE, K, STRIDE, 1>(simd, &writer, &run, channel, S::LANES);
                }
                if whole < channels {
                    vectors::<S, MODE, K, STRIDE, 1>(
                        simd,
                        &writer,
                        &run,
                        whole,
                        channels % S::LANES,
                    );
                }
                writer.activate_stored(simd, run.pixels.0, run.pixels.1, span.count, 0..channels);
            }
        }
    }
}

/// Whether two vectors of channels go together, to share a run's tests and addresses. That takes
/// 32 registers, and a wider window has enough products without it.
const fn takes_pairs<S: Simd, const MODE: u8, const K: usize>() -> bool {
    S::MAX_NR == 4 && MODE == FILTER && K == 3
}

/// # Safety
/// The run, and `NR` vectors of `lanes` channels from `channel`, must lie within the layer. Only a
/// single vector may be partial.
#[inline(always)]
unsafe fn vectors<S: Simd, const MODE: u8, const K: usize, const STRIDE: usize, const NR: usize>(
    simd: S,
    writer: &OutputWriter,
    run: &Run,
    channel: usize,
    lanes: usize,
) {
    // SAFETY: only columns and rows inside the input are read, and the run's outputs are this task's.
    unsafe {
        let mut start = [simd.splat(f32::NEG_INFINITY); NR];
        for (v, bias) in start.iter_mut().enumerate().filter(|_| MODE == FILTER) {
            *bias = writer.bias(simd, channel + v * S::LANES, lanes);
        }
        let mut accumulators = [start; RUN];
        // A maximum that keeps NaN takes three instructions. Sums of the inputs tell whether it is needed.
        let mut probes = [simd.splat(0.0); 4];
        let mut next_weight = run.weights.0.wrapping_add(channel);
        let mut first = run.input.wrapping_add(channel);
        for _ in 0..run.rows {
            let mut weights = [start; K];
            for tap in weights.iter_mut().filter(|_| MODE == FILTER) {
                for (v, weight) in tap.iter_mut().enumerate() {
                    *weight = simd.load_up_to(next_weight.add(v * S::LANES), lanes);
                }
                next_weight = next_weight.wrapping_add(run.weights.1);
            }
            let mut input = first;
            // Written out, since every index has to be a constant for the accumulators to stay in registers.
            macro_rules! columns {
                ($($column:literal)*) => {$(
                    if $column < (RUN - 1) * STRIDE + K && run.span.columns & 1 << $column != 0 {
                        for v in 0..NR {
                            let x = simd.load_up_to(input.add(v * S::LANES), lanes);
                            if MODE == MAX {
                                probes[$column % 4] += x;
                            }
                            for (p, total) in accumulators.iter_mut().enumerate() {
                                if let Some(tap) = weights.get(usize::wrapping_sub($column, p * STRIDE)) {
                                    total[v] = match MODE { FILTER => x.mul_add(tap[v], total[v]), MAX => x.max(total[v]), _ => simd.maximum(x, total[v]) };
                                }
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
        if MODE == MAX && (probes[0] + probes[1] + (probes[2] + probes[3])).is_nan().any_true() {
            return maximum_with_nan::<S, STRIDE>(simd, writer, run, channel, lanes);
        }
        let pixel = |p| run.pixels.0 + p * run.pixels.1;
        writer.emit_block(
            simd,
            &mut accumulators,
            run.span.count,
            pixel,
            &(channel..channel + NR * lanes),
        );
    }
}

/// # Safety
/// As for [`vectors`].
#[simd]
#[inline(never)]
unsafe fn maximum_with_nan<S: Simd, const STRIDE: usize>(
    simd: S,
    writer: &OutputWriter,
    run: &Run,
    channel: usize,
    lanes: usize,
) {
    // SAFETY: the run and the `lanes` channels from `channel` lie within the layer.
    unsafe { vectors::<S, MAX_WITH_NAN, 3, STRIDE, 1>(simd, writer, run, channel, lanes) }
}
