//! Depthwise convolution and pooling: a window slides over each channel alone.
//!
//! Lanes run along the channels. Each output pixel has a list of the taps that are inside the feature map.
//! Away from the left and right edges the list is the same for a whole row, and several pixels go
//! through it together. The common windows have a faster kernel, in [`rows`].

#![allow(unsafe_code)]

mod rows;

use std::{ops::Range, slice};

use fewmul_compiler::{geometry::Geometry, view::View};
use fewmul_ir::ops::Axis;
use fewmul_macros::simd;

use crate::{
    epilogue::{OutputStage, OutputWriter},
    isa::{Floats, Simd, with_simd},
    runtime::{Address, Frame, Kernel, NhwcView, TASK_ELEMENTS, assert_flat, share},
};

/// The pixels that share one load of the weights.
const TOGETHER: usize = 4;

/// How the taps of a window become one output.
#[derive(Clone, Debug)]
pub enum Combine {
    /// A weighted sum. The weights are `[tap][channel]`.
    Filter(View),
    Max,
    Sum,
    Mean {
        count_padding: bool,
    },
}

const FILTER: u8 = 0;
const MAX: u8 = 1;
const MEAN: u8 = 2;

/// Offsets into the image and into the weights, in floats.
#[derive(Clone, Copy)]
struct Tap {
    input: usize,
    weight: usize,
}

/// Applies a [`Combine`] to every window.
pub struct WindowKernel {
    geometry: Geometry,
    input: NhwcView,
    combine: Combine,
    output: OutputStage,
    /// Empty unless the row kernel runs.
    spans: Vec<rows::Span>,
}

impl WindowKernel {
    /// `geometry` has a group for each channel.
    pub fn new(geometry: Geometry, input: NhwcView, combine: Combine, output: OutputStage) -> Self {
        assert!(!geometry.transposed);
        input.assert_size(geometry.input_pixels(), geometry.groups);
        output.assert_size(geometry.output_pixels(), geometry.output_pixels(), geometry.groups);
        if let Combine::Filter(weights) = &combine {
            assert_flat(weights, geometry.taps() * geometry.groups);
        }
        let by_rows = matches!(combine, Combine::Filter(_) | Combine::Max)
            && Self::has_row_kernel(&geometry, matches!(combine, Combine::Filter(_)));
        let spans = if by_rows { rows::spans(geometry.axes[2]) } else { Vec::new() };
        Self { geometry, input, combine, output, spans }
    }

    /// The bytes that each worker needs for a pixel's list of taps.
    pub fn scratch_for(geometry: &Geometry) -> usize {
        let inside: usize = geometry.axes.iter().map(|axis| axis.kernel.min(axis.size)).product();
        inside * size_of::<Tap>()
    }

    /// The tasks that a layer is cut into.
    pub fn tasks(geometry: &Geometry, threads: usize) -> usize {
        let pixels = geometry.output_pixels();
        let work = (pixels * geometry.groups).saturating_mul(geometry.taps()) / 4;
        let most = if threads == 1 { 1 } else { 16 * threads };
        // A long task would keep an interrupt waiting.
        work.div_ceil(TASK_ELEMENTS).min(most.max(work >> 22)).clamp(1, pixels)
    }

    /// Whether the kernel that reads each input of a row only once applies.
    pub fn has_row_kernel(geometry: &Geometry, is_filter: bool) -> bool {
        let Axis { kernel, stride, dilation, .. } = geometry.axes[2];
        geometry.axes[0] == Axis::UNIT
            && (kernel == 3 || is_filter && matches!(kernel, 5 | 7))
            && matches!((stride, dilation), (1, _) | (2, 1))
    }

    fn weights(&self) -> Option<&View> {
        if let Combine::Filter(weights) = &self.combine { Some(weights) } else { None }
    }
}

impl Kernel for WindowKernel {
    fn views(&self) -> Vec<&View> {
        self.output.views().chain([&self.input.view]).chain(self.weights()).collect()
    }

    fn scratch_bytes(&self) -> usize {
        Self::scratch_for(&self.geometry)
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        self.output.in_place()
    }

    fn run(&self, frame: &Frame) {
        let (input, writer) = (frame.read(&self.input.view), self.output.bind(frame));
        let weights = self.weights().map_or(input, |weights| frame.read(weights));
        let (scratch, isa) = (frame.scratch(self), frame.isa);
        let (pixels, tasks) =
            (self.geometry.output_pixels(), Self::tasks(&self.geometry, frame.threads));
        let by_rows = !self.spans.is_empty();
        frame.team.run(tasks, |index, worker| {
            let job = Job { layer: self, input, weights, writer, taps: scratch.of(worker) };
            let pixels = share(pixels, tasks, index);
            // SAFETY: each mode goes to its kernel, and tasks differ in their pixels.
            with_simd!(isa, simd => unsafe {
                match self.combine {
                    Combine::Filter(_) if by_rows => rows::filter(simd, &job, tasks, index),
                    Combine::Max if by_rows => rows::maximum(simd, &job, tasks, index),
                    Combine::Filter(_) => slide::<_, FILTER>(simd, &job, pixels),
                    Combine::Max => slide::<_, MAX>(simd, &job, pixels),
                    Combine::Sum | Combine::Mean { .. } => slide::<_, MEAN>(simd, &job, pixels),
                }
            });
        });
    }
}

/// A [`WindowKernel`] with the addresses of one run.
struct Job<'a> {
    layer: &'a WindowKernel,
    input: Address,
    weights: Address,
    writer: OutputWriter,
    /// The worker's scratch memory.
    taps: Address,
}

impl Job<'_> {
    /// Lists the taps of one output pixel, in place of the previous list. For a mean, also gives the
    /// factor that the sum needs.
    fn list_taps(&self, pixel: usize) -> (usize, f32) {
        let Geometry { axes, groups: channels, .. } = self.layer.geometry;
        let [deep, down, across] = axes;
        let (row, x) = (pixel / across.windows, pixel % across.windows);
        let (plane, y) = (row / down.windows, row % down.windows);
        let (image, z) = (plane / deep.windows, plane % deep.windows);
        let (rows, columns, mut count) = (down.taps_inside(y), across.taps_inside(x), 0);
        for (i, z) in deep.taps_inside(z) {
            for (j, y) in rows.clone() {
                for (k, x) in columns.clone() {
                    let input = ((image * deep.size + z) * down.size + y) * across.size + x;
                    let weight = (i * down.kernel + j) * across.kernel + k;
                    let tap =
                        Tap { input: input * self.layer.input.stride, weight: weight * channels };
                    // SAFETY: the scratch memory has room for every tap that can be inside.
                    unsafe { self.taps.at(0).cast::<Tap>().add(count).write(tap) };
                    count += 1;
                }
            }
        }
        let divisor = match self.layer.combine {
            Combine::Mean { count_padding: true } => {
                axes.iter().zip([z, y, x]).map(|(axis, at)| axis.counted_taps(at, true)).product()
            }
            Combine::Sum => 1,
            _ => count,
        };
        (count, 1.0 / divisor as f32)
    }
}

/// # Safety
/// `MODE` must be the layer's, and `pixels` this task's outputs.
#[simd]
unsafe fn slide<S: Simd, const MODE: u8>(simd: S, job: &Job, pixels: Range<usize>) {
    let across = job.layer.geometry.axes[2];
    let step = across.stride * job.layer.input.stride;
    // The windows that have no tap past the right edge.
    let room =
        (across.size + across.pads[0] as usize + across.stride).saturating_sub(across.span());
    let interior_end = (room / across.stride).min(across.windows);
    let mut pixel = pixels.start;
    while pixel < pixels.end {
        let x = pixel % across.windows;
        let alike =
            if across.position(x, 0) >= 0 && x < interior_end { interior_end - x } else { 1 };
        let (first, end) = (pixel, pixels.end.min(pixel + alike));
        let (count, factor) = job.list_taps(pixel);
        // SAFETY: the list was just written, and its taps stay inside the row up to `end`.
        unsafe {
            let taps = slice::from_raw_parts(job.taps.at(0).cast::<Tap>(), count);
            while pixel < end {
                let input = job.input.at((pixel - first) * step);
                if pixel + TOGETHER <= end {
                    windows::<S, MODE, TOGETHER>(simd, job, taps, input, step, factor, pixel);
                    pixel += TOGETHER;
                } else {
                    windows::<S, MODE, 1>(simd, job, taps, input, step, factor, pixel);
                    pixel += 1;
                }
            }
        }
    }
}

/// Computes `P` neighbouring output pixels, whose inputs are `step` apart.
///
/// # Safety
/// As for [`slide`], and the taps of all `P` windows must be inside the feature map.
#[inline(always)]
unsafe fn windows<S: Simd, const MODE: u8, const P: usize>(
    simd: S,
    job: &Job,
    taps: &[Tap],
    input: *const f32,
    step: usize,
    factor: f32,
    pixel: usize,
) {
    let (writer, weights, channels) = (job.writer, job.weights, job.layer.geometry.groups);
    macro_rules! vector {
        ($channel:expr, $count:expr) => {{
            let start = if MODE == MAX {
                simd.splat(f32::NEG_INFINITY)
            } else {
                writer.bias(simd, $channel, $count)
            };
            let mut accumulators = [start; P];
            let mut earlier = [simd.splat(0.0); P];
            for (i, tap) in taps.iter().enumerate() {
                // A second level of sums keeps a large window's rounding error small.
                if MODE == MEAN && i % 256 == 255 {
                    for (earlier, total) in earlier.iter_mut().zip(&mut accumulators) {
                        (*earlier, *total) = (*earlier + *total, simd.splat(0.0));
                    }
                }
                let weight = if MODE == FILTER {
                    simd.load_up_to(weights.at(tap.weight + $channel), $count)
                } else {
                    start
                };
                for (p, total) in accumulators.iter_mut().enumerate() {
                    let x = simd.load_up_to(input.add(tap.input + p * step + $channel), $count);
                    *total = match MODE {
                        FILTER => x.mul_add(weight, *total),
                        MAX => simd.maximum(x, *total),
                        _ => x + *total,
                    };
                }
            }
            for (p, total) in accumulators.into_iter().enumerate() {
                let total = if MODE == MEAN { (total + earlier[p]) * factor } else { total };
                writer.emit(simd, total, pixel + p, $channel, $count);
            }
        }};
    }
    let whole = channels / S::LANES * S::LANES;
    // SAFETY: the taps of all `P` windows are inside the input, and the pixels are this task's.
    // `WindowKernel::new` has asserted the sizes.
    unsafe {
        for channel in (0..whole).step_by(S::LANES) {
            vector!(channel, S::LANES);
        }
        if whole < channels {
            vector!(whole, channels - whole);
        }
        writer.activate_stored(simd, pixel, 1, P, 0..channels);
    }
}
