//! Direct convolution of a picture: a map with a few channels, read in whatever layout it has.
//!
//! A task copies the patch that it needs into planes with their padding. Neighbouring outputs then
//! read inputs at fixed distances from one address, so a block can have as many pixels as there are
//! registers for, and no edge needs care.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use fewmul_ir::ops::Axis;

use super::{
    Address, Frame, Kernel,
    epilogue::{Epilogue, Sink},
    multiply::{Panel, Panels},
    share,
    simd::Isa,
};
use crate::{buffer::LINE, geometry::Geometry, level::with_simd, view::View};

/// The rows and the columns of outputs in a task, at most.
const PATCH: [usize; 2] = [4, 256];
/// The most pixels in a block. The last block of a row reads, and drops, that many past its end.
const MOST_PIXELS: usize = 16;

pub struct Planar {
    geometry: Geometry,
    panels: Panels,
    input: View,
    /// `[panel][tap][channel][filter]`.
    weights: View,
    epilogue: Epilogue,
    /// Where each row of a panel finds its input in the planes.
    offsets: Vec<usize>,
}

impl Planar {
    pub fn suits(geometry: &Geometry) -> bool {
        let [deep, down, across] = geometry.axes;
        let is_compact = |axis: Axis| axis.dilation == 1 && axis.kernel <= 11 && axis.stride <= 2;
        !geometry.transposed
            && (geometry.groups, deep) == (1, Axis::UNIT)
            && geometry.channels <= 4
            && is_compact(down)
            && is_compact(across)
            && across.kernel > 1
            && across.windows >= MOST_PIXELS
    }

    /// The rows of one plane, and the floats in each.
    fn plane(geometry: &Geometry) -> [usize; 2] {
        let [_, down, across] = geometry.axes;
        let columns = (across.windows.min(PATCH[1]) + MOST_PIXELS) * across.stride + across.kernel;
        [(PATCH[0] - 1) * down.stride + down.kernel, columns.next_multiple_of(LINE)]
    }

    pub fn scratch_for(geometry: &Geometry) -> usize {
        geometry.channels * Self::plane(geometry).iter().product::<usize>()
    }

    fn patches(geometry: &Geometry) -> [usize; 2] {
        [0, 1].map(|i| geometry.axes[i + 1].windows.div_ceil(PATCH[i]))
    }

    pub fn tasks(geometry: &Geometry) -> usize {
        geometry.batch * Self::patches(geometry).iter().product::<usize>()
    }

    /// `input` is `[N, C, H, W]`.
    pub fn new(
        geometry: Geometry,
        panels: Panels,
        input: View,
        weights: View,
        epilogue: Epilogue,
    ) -> Self {
        let Geometry { batch, channels, filters, axes: [_, down, across], .. } = geometry;
        assert!(Self::suits(&geometry) && panels.filters == filters);
        assert_eq!(input.shape, [batch, channels, down.size, across.size]);
        assert_eq!(weights.shape, [panels.padded() * geometry.taps() * channels]);
        epilogue.assert_size(geometry.output_pixels(), geometry.output_pixels(), filters);
        let [height, width] = Self::plane(&geometry);
        let offset = |at: &[usize]| (at[2] * height + at[0]) * width + at[1];
        let offsets =
            fewmul_ir::index::map_indices(&[down.kernel, across.kernel, channels], offset);
        Self { geometry, panels, input, weights, epilogue, offsets }
    }

    /// Copies the inputs of a patch of outputs, with zeros for the padding.
    ///
    /// # Safety
    /// `input` must be the input's address, and `planes` must be [`Self::scratch_for`] long.
    unsafe fn stage(&self, input: Address, patch: &Patch, planes: Address) {
        let ([_, down, across], strides) = (self.geometry.axes, &self.input.strides);
        let [height, width] = Self::plane(&self.geometry);
        let (top, left) =
            (down.position(patch.rows.start, 0), across.position(patch.columns.start, 0));
        let within = |x: isize| x.clamp(0, width as isize) as usize;
        let inside = within(-left)..within(across.size as isize - left);
        for channel in 0..self.geometry.channels {
            for row in 0..(patch.rows.len() - 1) * down.stride + down.kernel {
                let (y, to) = (top + row as isize, planes.at((channel * height + row) * width));
                let copied =
                    if (0..down.size as isize).contains(&y) { inside.clone() } else { 0..0 };
                let position =
                    [patch.image as isize, channel as isize, y, left + copied.start as isize];
                let from = input.at_signed(
                    position
                        .iter()
                        .zip(strides)
                        .map(|(at, stride)| at.wrapping_mul(*stride))
                        .fold(0, isize::wrapping_add),
                );
                // SAFETY: the caller's promise, and only inputs that are inside are read.
                unsafe {
                    to.write_bytes(0, copied.start);
                    match strides[3] {
                        1 => to.add(copied.start).copy_from_nonoverlapping(from, copied.len()),
                        stride => copied
                            .clone()
                            .zip(0..)
                            .for_each(|(at, i)| *to.add(at) = *from.offset(i * stride)),
                    }
                    to.add(copied.end).write_bytes(0, width - copied.end);
                }
            }
        }
    }
}

/// The outputs of one task.
struct Patch {
    image: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Kernel for Planar {
    fn views(&self) -> Vec<&View> {
        [&self.input, &self.weights].into_iter().chain(self.epilogue.views()).collect()
    }

    fn scratch(&self) -> usize {
        Self::scratch_for(&self.geometry)
    }

    fn run(&self, frame: &Frame) {
        let (input, weights) = (frame.read(&self.input), frame.read(&self.weights));
        let (sink, scratch, level) = (self.epilogue.bind(frame), frame.scratch(self), frame.level);
        let ([_, down, across], [tall, wide]) = (self.geometry.axes, Self::patches(&self.geometry));
        frame.team.run(Self::tasks(&self.geometry), |index, worker| {
            let patch = Patch {
                image: index / wide / tall,
                rows: share(down.windows, tall, index / wide % tall),
                columns: share(across.windows, wide, index % wide),
            };
            let planes = scratch.of(worker);
            // SAFETY: the planes are this worker's, and the patch's outputs are this task's.
            unsafe {
                self.stage(input, &patch, planes);
                for panel in (0..self.panels.count).map(|panel| self.panels.get(panel)) {
                    let job = Job { layer: self, patch: &patch, planes, panel, weights, sink };
                    with_simd!(level, simd => match across.stride {
                        1 => with_width::<_, 1>(simd, &job),
                        _ => with_width::<_, 2>(simd, &job),
                    });
                }
            }
        });
    }
}

/// One panel of one patch.
struct Job<'a> {
    layer: &'a Planar,
    patch: &'a Patch,
    planes: Address,
    panel: Panel,
    weights: Address,
    sink: Sink,
}

/// Picks the block that fills the registers, of which there are eight for each vector of a panel.
///
/// # Safety
/// As for [`multiply`].
unsafe fn with_width<S: Isa, const STRIDE: usize>(simd: S, job: &Job) {
    // SAFETY: the caller's promise.
    unsafe {
        match job.panel.width / S::LANES {
            1 if const { S::PANEL_VECTORS == 4 } => {
                multiply::<S, MOST_PIXELS, 1, STRIDE>(simd, job)
            }
            2 if const { S::PANEL_VECTORS == 4 } => multiply::<S, 14, 2, STRIDE>(simd, job),
            3 if const { S::PANEL_VECTORS == 4 } => multiply::<S, 8, 3, STRIDE>(simd, job),
            4 if const { S::PANEL_VECTORS == 4 } => multiply::<S, 6, 4, STRIDE>(simd, job),
            1 if const { S::PANEL_VECTORS == 2 } => multiply::<S, 12, 1, STRIDE>(simd, job),
            2 if const { S::PANEL_VECTORS == 2 } => multiply::<S, 6, 2, STRIDE>(simd, job),
            _ => unreachable!("the panels were cut for another level"),
        }
    }
}

/// # Safety
/// The patch must be staged, the panel `V` vectors wide, and `STRIDE` the layer's along a row.
#[simd]
#[inline(never)]
unsafe fn multiply<S: Isa, const R: usize, const V: usize, const STRIDE: usize>(
    simd: S,
    job: &Job,
) {
    let (&Job { layer, patch, sink, panel, .. }, offsets) = (job, &job.layer.offsets[..]);
    let [_, down, across] = layer.geometry.axes;
    let row_step = down.stride * Planar::plane(&layer.geometry)[1];
    let (weights, channels) =
        (job.weights.at(panel.start * offsets.len()), panel.start..panel.start + panel.filters);
    for (row, y) in patch.rows.clone().enumerate() {
        let first = (patch.image * down.windows + y) * across.windows + patch.columns.start;
        // SAFETY: the caller's promise, and the sizes that `Planar::new` has asserted.
        unsafe {
            for x in (0..patch.columns.len()).step_by(R) {
                sink.prefetch_block::<S, R, V>(|i| first + x + i, channels.start);
                let mut vectors = [simd.splat(0.0); V];
                for (v, bias) in vectors.iter_mut().enumerate() {
                    *bias = sink.bias(
                        simd,
                        channels.start + v * S::LANES,
                        panel.filters - v * S::LANES,
                    );
                }
                let (mut sums, origin) = ([vectors; R], job.planes.at(row * row_step + x * STRIDE));
                for (k, &offset) in offsets.iter().enumerate() {
                    for (v, weight) in vectors.iter_mut().enumerate() {
                        *weight = simd.load(weights.add((k * V + v) * S::LANES));
                    }
                    let inputs = simd.settle_address(origin.add(offset));
                    for (i, sums) in sums.iter_mut().enumerate() {
                        let input = simd.splat(*inputs.add(i * STRIDE));
                        for (sum, &weight) in sums.iter_mut().zip(&vectors) {
                            *sum = simd.settle(input.mul_add(weight, *sum));
                        }
                    }
                }
                sink.emit_block(
                    simd,
                    &mut sums,
                    patch.columns.len() - x,
                    |i| first + x + i,
                    &channels,
                );
            }
            sink.activate_stored(simd, first, 1, patch.columns.len(), channels.clone());
        }
    }
}
