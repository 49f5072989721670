//! Fused Winograd convolution at any dilation, for the filters that a [`Tile`](super::Tile) describes.
//!
//! Tiles go through in groups: transform the inputs, then for each panel of filters multiply at every
//! point and transform back. Scratch memory depends on the group's size and not on the feature map's.
//!
//! The [`guard`] finds the outputs that a value outside their own window would spoil, and [`recompute`]
//! computes those directly.

#![allow(unsafe_code)]

mod guard;
mod input_transform;
mod int16;
mod output_transform;
mod plan;
mod recompute;
mod window;

use std::ops::Range;

use fewmul_compiler::view::View;

pub use self::plan::WinogradPlan;
use self::{
    guard::Guard,
    plan::{AHEAD, Flags, Matrices, Origin, Workspace},
};
use crate::{
    conv::{Unpacked, UnpackedWeights},
    epilogue::{OutputStage, OutputWriter},
    gemm::{Fp32, Lookahead, Panel, ScratchBlock, row_blocks, scratch_block, with_block_size},
    isa::{Simd, with_simd},
    runtime::{Address, Frame, Kernel, NhwcView, assert_flat},
};

/// A [`WinogradPlan`] with its operands.
pub struct WinogradKernel {
    plan: WinogradPlan,
    guard: Guard,
    input: NhwcView,
    /// In fp32, `[group][panel][point][subfilter][channel][filter]`, which is the order that they are read in.
    /// The guard's gains end them.
    weights: View,
    unpacked: Unpacked,
    epilogue: OutputStage,
    zeros: Vec<f32>,
}

impl WinogradKernel {
    pub fn new(
        plan: WinogradPlan,
        input: NhwcView,
        weights: View,
        unpacked: Unpacked,
        epilogue: OutputStage,
    ) -> Self {
        let g = &plan.geometry;
        let pooled = g.batch * (g.axes[1].windows / 2) * (g.axes[2].windows / 2);
        let stored = if plan.pools { pooled } else { g.output_pixels() };
        input.assert_size(g.input_pixels(), g.groups * g.channels);
        epilogue.assert_size(g.output_pixels(), stored, g.groups * g.filters);
        assert!(!plan.pools || epilogue.costly_activation().is_none());
        assert_eq!(plan.panels.filters, g.filters);
        assert_flat(&weights, plan.gains_at() + g.groups * g.channels);
        unpacked.assert_size(g);
        let (guard, zeros) = (Guard::new(&plan), vec![0.0; g.groups * g.channels]);
        Self { guard, zeros, plan, input, weights, unpacked, epilogue }
    }
}

/// A [`WinogradKernel`] with the addresses of one run.
struct Job<'a> {
    layer: &'a WinogradKernel,
    input: Address,
    weights: Address,
    unpacked: UnpackedWeights<'a>,
    writer: OutputWriter,
}

impl Kernel for WinogradKernel {
    fn views(&self) -> Vec<&View> {
        let own = [&self.input.view, &self.weights].into_iter().chain(self.unpacked.views());
        own.chain(self.epilogue.views()).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.plan.scratch_bytes()
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        self.epilogue.in_place()
    }

    fn run(&self, frame: &Frame) {
        let (plan, isa, split) = (&self.plan, frame.isa, self.plan.split);
        let (input, weights) = (frame.read(&self.input.view), frame.read(&self.weights));
        let (unpacked, writer) = (self.unpacked.bind(frame), self.epilogue.bind(frame));
        let (job, starts) = (&Job { layer: self, input, weights, unpacked, writer }, plan.starts());
        let panels = plan.geometry.groups * plan.panels.count;
        split.run(frame, self, panels, |group, panel, scratch, is_loaded| {
            let tiles = split.group(plan.tiles(), group);
            let workspace = &plan.workspace(scratch, starts);
            // SAFETY: the worker's memory holds a group, and tasks differ in tiles or in channels.
            with_simd!(isa, simd => unsafe {
                if !is_loaded {
                    job.load(simd, tiles.clone(), workspace);
                }
                job.apply_panel(simd, tiles, panel, workspace);
            });
        });
    }
}

impl Job<'_> {
    /// Transforms the inputs of `tiles`, and has the guard check them.
    ///
    /// # Safety
    /// `workspace` must be this worker's, and `tiles` one of the plan's groups.
    unsafe fn load<S: Simd>(&self, simd: S, tiles: Range<usize>, workspace: &Workspace) {
        let plan = &self.layer.plan;
        if !self.unpacked.is_declined {
            // SAFETY: the workspace has a row for each tile of a group.
            return unsafe { input_transform::transform_inputs(simd, self, tiles, workspace) };
        }
        for (row, tile) in tiles.enumerate() {
            let direct = plan.outputs_inside(plan.origin(tile));
            for group in 0..workspace.groups {
                // SAFETY: the workspace has flags for each row and group.
                unsafe { *workspace.flags(row, group) = Flags { direct, ..Flags::default() } };
            }
        }
    }

    /// Computes and stores one panel's channels of `tiles`.
    ///
    /// # Safety
    /// `workspace` must be this worker's, with `tiles` loaded, and the layer must have that panel.
    unsafe fn apply_panel<S: Simd>(
        &self,
        simd: S,
        tiles: Range<usize>,
        panel: usize,
        workspace: &Workspace,
    ) {
        let plan = &self.layer.plan;
        let (group, panel) =
            (panel / plan.panels.count, plan.panels.get(panel % plan.panels.count));
        let first = group * plan.geometry.filters + panel.start;
        // SAFETY: loading has left the inputs and flags for each row. Every output then has either its
        // products or its recomputed sum before the output transform.
        unsafe {
            let recomputed = |row: usize| (*workspace.flags(row, group)).recomputed();
            let mut idle_blocks = 0;
            if (0..tiles.len()).any(|row| recomputed(row) != 0) {
                recompute::recompute(simd, self, tiles.clone(), (group, panel), workspace);
                let is_all_recomputed =
                    |row| recomputed(row) == plan.outputs_inside(plan.origin(tiles.start + row));
                for (mut rows, bit) in row_blocks(tiles.len()).zip(0..u64::BITS) {
                    idle_blocks |= u64::from(rows.all(is_all_recomputed)) << bit;
                }
            }
            match &plan.int16 {
                Some(int16) => {
                    self.gemm_in_int16(simd, int16, tiles.len(), (group, panel), workspace)
                }
                None => self.gemm(simd, tiles.len(), idle_blocks, (group, panel), workspace),
            }
            let channels = (group, first..first + panel.filters);
            output_transform::transform_outputs(simd, self, tiles, channels, workspace);
        }
    }

    /// Multiplies the first `tiles` rows of the transformed inputs by one panel, at every point.
    /// `idle_blocks` has a bit for each of the first blocks of rows, which is set if none needs its products.
    ///
    /// # Safety
    /// `workspace` must be this worker's and hold those rows, and the layer must have that panel.
    unsafe fn gemm<S: Simd>(
        &self,
        simd: S,
        tiles: usize,
        idle_blocks: u64,
        (group, Panel { start, width, .. }): (usize, Panel),
        workspace: &Workspace,
    ) {
        let (plan, k) = (&self.layer.plan, self.layer.plan.k());
        let (inputs, products) = (workspace.inputs.skip(0, group * k), workspace.products);
        let (blocks, nr) = (row_blocks(tiles), width / S::LANES);
        let filter_at = |filter: usize| self.weights.at(filter * plan.points() * k).cast_const();
        let mut weights = filter_at(group * plan.panels.padded() + start);
        let end = filter_at(plan.geometry.groups * plan.panels.padded());
        for point in 0..plan.points() {
            let next_weights = weights.wrapping_add(width * k);
            let mut block = ScratchBlock {
                inputs: inputs.at(0, 0),
                next_inputs: inputs.at(0, 0),
                input_stride: inputs.row_stride,
                weights,
                kc: k,
                sums: products.at(0, 0),
                sum_stride: products.row_stride,
                lookahead: Lookahead::new(next_weights..end, k, width, blocks.len()),
            };
            for (number, rows) in blocks.clone().enumerate() {
                if idle_blocks.unbounded_shr(number as u32) & 1 == 1 {
                    continue;
                }
                block.next_inputs = match rows.end < tiles {
                    true => inputs.at(point, rows.end),
                    false if point + 1 < plan.points() => inputs.at(point + 1, 0),
                    false => inputs.at(0, 0),
                };
                (block.inputs, block.sums) =
                    (inputs.at(point, rows.start), products.at(point, rows.start));
                // SAFETY: the workspace has these rows at each point, and `WinogradKernel::new` has asserted
                // the size of the weights.
                unsafe {
                    with_block_size!(S, rows.len(), nr, scratch_block[Fp32](simd, &mut block))
                };
            }
            weights = next_weights;
        }
    }
}
