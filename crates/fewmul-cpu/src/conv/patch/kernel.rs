//! Copies a patch, and slides rows of taps along it. A patch is `[plane][row][column]` of vectors.

#![allow(unsafe_code)]

use std::ops::Range;

use fewmul_compiler::view::View;
use fewmul_macros::simd;

use super::plan::{Lanes, PatchPlan, RUN, reach};
use crate::{
    epilogue::{OutputStage, OutputWriter},
    isa::{Floats, Simd, Vector, prefetch, with_simd},
    runtime::{Address, Frame, Kernel, NhwcView, assert_flat},
};

/// A [`PatchPlan`] with its operands.
pub struct PatchKernel {
    plan: PatchPlan,
    skips_padding: bool,
    input: NhwcView,
    weights: View,
    output: OutputStage,
}

impl PatchKernel {
    pub fn new(
        plan: PatchPlan,
        skips_padding: bool,
        input: NhwcView,
        weights: View,
        output: OutputStage,
    ) -> Self {
        let g = &plan.geometry;
        input.assert_size(g.input_pixels(), g.groups * g.channels);
        output.assert_size(g.output_pixels(), g.output_pixels(), g.groups * g.filters);
        assert_flat(
            &weights,
            plan.blocks * plan.block_vectors * plan.width * g.channels * g.taps(),
        );
        Self { plan, skips_padding, input, weights, output }
    }
}

impl Kernel for PatchKernel {
    fn views(&self) -> Vec<&View> {
        self.output.views().chain([&self.input.view, &self.weights]).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.plan.scratch_bytes()
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        self.output.in_place()
    }

    fn run(&self, frame: &Frame) {
        let (plan, isa, scratch) = (&self.plan, frame.isa, frame.scratch(self));
        assert_eq!(plan.width, isa.registers().lanes);
        let (input, weights, writer) =
            (frame.read(&self.input.view), frame.read(&self.weights), self.output.bind(frame));
        frame.team.run(plan.tasks(), |index, worker| {
            let ((image, [rows, columns]), block) =
                (plan.tile(index / plan.blocks), index % plan.blocks);
            let task = &Task {
                layer: self,
                input,
                weights,
                writer,
                patch: scratch.of(worker),
                image,
                rows,
                columns,
                block,
            };
            // SAFETY: `new` has asserted the sizes, and tasks differ in their pixels or their channels.
            with_simd!(isa, simd => unsafe { compute(simd, task) });
        });
    }
}

/// One block of channels on one tile.
struct Task<'a> {
    layer: &'a PatchKernel,
    input: Address,
    weights: Address,
    writer: OutputWriter,
    /// The worker's scratch memory.
    patch: Address,
    image: usize,
    /// The tile's outputs.
    rows: Range<usize>,
    columns: Range<usize>,
    block: usize,
}

impl Task<'_> {
    /// The block's channels in the output.
    fn filters(&self) -> Range<usize> {
        let PatchPlan { geometry, block_filters, .. } = &self.layer.plan;
        self.block * block_filters
            ..((self.block + 1) * block_filters).min(geometry.groups * geometry.filters)
    }
}

/// # Safety
/// The task must be one of its layer's, and run on the worker whose memory it has.
unsafe fn compute<S: Simd>(simd: S, task: &Task) {
    let (lanes, across) = (task.layer.plan.lanes, task.layer.plan.geometry.axes[2]);
    let stage = match lanes {
        Lanes::Groups(1) | Lanes::Filters => stage::<S, 1>,
        Lanes::Groups(2) => stage::<S, 2>,
        Lanes::Groups(4) if const { S::LANES > 4 } => stage::<S, 4>,
        Lanes::Groups(8) if const { S::LANES > 8 } => stage::<S, 8>,
        Lanes::Groups(size) => unreachable!("a vector holds no groups of {size}"),
    };
    macro_rules! for_window {
        ($(($kernel:literal, $stride:literal)),*) => {
            match (across.kernel, across.stride, lanes) {
                $(($kernel, $stride, Lanes::Filters) => slide::<S, $kernel, $stride, true>,
                ($kernel, $stride, _) => slide::<S, $kernel, $stride, false>,)*
                _ => unreachable!("there is no kernel for {across:?}"),
            }
        };
    }
    let slide = for_window!((3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2));
    // SAFETY: the constants of both are the layer's, and the first fills the patch that the second reads.
    unsafe {
        stage(simd, task);
        slide(simd, task);
    }
}

/// Fills the task's patch. Each vector of the input becomes `SPREAD` planes.
///
/// # Safety
/// As for [`compute`], and `SPREAD` must be the size of the groups that share a vector, or else 1.
#[simd]
#[inline(never)]
unsafe fn stage<S: Simd, const SPREAD: usize>(simd: S, task: &Task) {
    let (PatchPlan { geometry, lanes, patch: [height, width], .. }, zero) =
        (&task.layer.plan, simd.splat(0.0));
    let ([_, down, across], stride) = (geometry.axes, task.layer.input.stride);
    let channels = match lanes {
        Lanes::Groups(_) => task.filters(),
        Lanes::Filters => task.block * geometry.channels..(task.block + 1) * geometry.channels,
    };
    let (top, left) = (down.position(task.rows.start, 0), across.position(task.columns.start, 0));
    let column_of = |x: isize| (x - left).clamp(0, *width as isize) as usize;
    let (plane, inside) =
        (height * width * S::LANES, column_of(0)..column_of(across.size as isize));
    for row in 0..reach(&down, task.rows.len()) {
        let y = top + row as isize;
        let is_inside = (0..down.size as isize).contains(&y);
        if !is_inside && task.layer.skips_padding {
            continue;
        }
        let inside = if is_inside { inside.clone() } else { 0..0 };
        let pixel = ((task.image * down.size) as isize + y)
            .wrapping_mul(across.size as isize)
            .wrapping_add(left);
        for (vector, channel) in channels.clone().step_by(S::LANES).enumerate() {
            let from =
                task.input.at_signed(pixel.wrapping_mul(stride as isize)).wrapping_add(channel);
            let to = task.patch.at(vector * SPREAD * plane + row * width * S::LANES);
            let place =
                |column: usize, member: usize| to.wrapping_add(member * plane + column * S::LANES);
            // SAFETY: the input has the columns that are inside, and the patch has each of its planes' rows.
            unsafe {
                macro_rules! copy {
                    ($lanes:expr) => {
                        for column in inside.clone() {
                            let from = from.wrapping_add(column * stride);
                            let x = simd.load_up_to(from, $lanes);
                            // The next block's.
                            prefetch(from.wrapping_add(channels.len()));
                            copy!(x, column, 0 1 2 3 4 5 6 7);
                        }
                    };
                    ($x:ident, $column:ident, $($member:literal)*) => {$(
                        if $member < SPREAD {
                            simd.store(place($column, $member), simd.shuffle($x, |i| (i - i % SPREAD + $member) % S::LANES));
                        }
                    )*};
                }
                if channels.end - channel >= S::LANES {
                    copy!(S::LANES);
                } else {
                    copy!(channels.end - channel);
                }
                for column in (0..inside.start).chain(inside.end..*width) {
                    for member in 0..SPREAD {
                        // The fence keeps these few stores from becoming a call of memset.
                        simd.store(place(column, member), simd.fence(zero));
                    }
                }
            }
        }
    }
}

/// Computes and stores the task's outputs.
///
/// # Safety
/// As for [`compute`]. The constants must be the layer's, and the patch must be filled.
#[simd]
#[inline(never)]
unsafe fn slide<S: Simd, const K: usize, const STRIDE: usize, const BROADCASTS: bool>(
    simd: S,
    task: &Task,
) {
    let PatchPlan { geometry, block_vectors, run, patch: [height, width], .. } = task.layer.plan;
    let ([_, down, across], channels, writer) = (geometry.axes, geometry.channels, task.writer);
    let (filters, row_floats) = (task.filters(), width * S::LANES);
    let (plane, filter_floats) = (height * row_floats, down.kernel * K * S::LANES);
    for y in task.rows.clone() {
        let taps = if task.layer.skips_padding {
            down.taps_within(y, 0..down.size as isize)
        } else {
            0..down.kernel
        };
        let top = task.patch.at(((y - task.rows.start) * down.stride + taps.start) * row_floats);
        let first_pixel = (task.image * down.windows + y) * across.windows;
        for (vector, filter) in filters.clone().step_by(S::LANES).enumerate() {
            let own = filter..filters.end.min(filter + S::LANES);
            let weights =
                task.weights.at((task.block * block_vectors + vector) * channels * filter_floats
                    + taps.start * K * S::LANES);
            let top = top.wrapping_add(if BROADCASTS { 0 } else { vector * channels * plane });
            // SAFETY: the patch has these rows for whole runs, and the weights these taps. Only the outputs that
            // the tile has are stored.
            unsafe {
                let bias = writer.bias(simd, filter, own.len());
                for x in task.columns.clone().step_by(run) {
                    let (mut sums, left) = (
                        [[simd.splat(0.0)]; RUN],
                        top.wrapping_add((x - task.columns.start) * STRIDE * S::LANES),
                    );
                    for channel in 0..channels {
                        let offset = if BROADCASTS {
                            channel / S::LANES * plane + channel % S::LANES
                        } else {
                            channel * plane
                        };
                        let (mut inputs, mut weights) = (
                            left.wrapping_add(offset),
                            weights.wrapping_add(channel * filter_floats),
                        );
                        for _ in taps.clone() {
                            add_row::<S, K, STRIDE, BROADCASTS>(simd, &mut sums, inputs, weights);
                            (inputs, weights) = (
                                simd.opaque_address(inputs.wrapping_add(row_floats)).cast_mut(),
                                weights.add(K * S::LANES),
                            );
                        }
                    }
                    // A bias that came first would round each of the products of a quiet window.
                    for [sum] in &mut sums {
                        *sum += bias;
                    }
                    let (count, writer) =
                        (run.min(task.columns.end - x), writer.shifted(first_pixel + x, filter));
                    writer.emit_block(simd, &mut sums, count, |column| column, &(0..own.len()));
                }
            }
        }
    }
    let together = if task.columns.len() == across.windows { task.rows.len() } else { 1 };
    for y in task.rows.clone().step_by(together) {
        let pixel = (task.image * down.windows + y) * across.windows + task.columns.start;
        // SAFETY: this task has just stored these pixels and channels.
        unsafe {
            writer.activate_stored(simd, pixel, 1, together * task.columns.len(), filters.clone())
        };
    }
}

/// Adds one row of taps on one channel to a run.
///
/// # Safety
/// `inputs` must have a vector for each column that the run reaches, or with `BROADCASTS` a float at those places.
/// `weights` must have `K` vectors.
#[inline(always)]
unsafe fn add_row<S: Simd, const K: usize, const STRIDE: usize, const BROADCASTS: bool>(
    simd: S,
    sums: &mut [[Vector<S>; 1]; RUN],
    inputs: *const f32,
    weights: *const f32,
) {
    // SAFETY: only those columns and weights are read.
    unsafe {
        let mut taps = [simd.splat(0.0); K];
        for (i, tap) in taps.iter_mut().enumerate() {
            *tap = simd.load(weights.add(i * S::LANES));
        }
        // Written out, since every index has to be a constant for the sums to stay in registers.
        macro_rules! columns {
            ($($column:literal)*) => {$(
                if $column < (RUN - 1) * STRIDE + K {
                    let from = inputs.add($column * S::LANES);
                    let x = if BROADCASTS { simd.splat(*from) } else { simd.load(from) };
                    for (output, [sum]) in sums.iter_mut().enumerate() {
                        if let Some(&tap) = taps.get(usize::wrapping_sub($column, output * STRIDE)) {
                            *sum = simd.fence(x.mul_add(tap, *sum));
                        }
                    }
                }
            )*};
        }
        columns!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20);
    }
}
