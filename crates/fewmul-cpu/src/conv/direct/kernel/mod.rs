//! Indirect convolution. It also serves transposed layers, and through
//! [`pointwise`] 1×1 and dense ones.
//!
//! A task takes a group of output pixels and writes down, for each tap, where each pixel's input
//! lies. Padding points at a row of zeros. It then passes panels of weights over that indirection
//! buffer. Horizontally fused layers, which differ only in their filters, share it and the cached inputs.

#![allow(unsafe_code)]

mod indirection;
pub mod int16;
mod phase;
mod pointwise;
pub mod staged;

use std::ops::Range;

use fewmul_compiler::{geometry::Geometry, view::View};
use fewmul_ir::ops::Axis;
use fewmul_macros::simd;

use self::phase::Phase;
use crate::{
    epilogue::{OutputStage, OutputWriter},
    gemm::{
        Fp32, IndirectBlock, Lookahead, MAX_MR, Panel, Panels, Run, Split, indirect_block,
        row_blocks, with_block_size,
    },
    isa::{LINE, Simd, with_simd},
    runtime::{Address, Frame, Kernel, NhwcView, TAG_BYTES, assert_flat},
};

/// The most layers that run as one.
pub const MOST_BRANCHES: usize = 4;

/// The most rows of a panel that pass over a group at a time, so that they stay in its cache.
const MAX_KC: usize = 512;

/// Whether a row of taps is read as one run of memory. With few channels, a run for each tap
/// would be too short to pay for its pointers. The input's pixels must then have no gaps.
pub fn merges_taps(geometry: &Geometry) -> bool {
    let Axis { kernel, dilation, .. } = geometry.axes[2];
    let has_few_channels = geometry.groups == 1 && geometry.channels < 16;
    !geometry.transposed && has_few_channels && kernel > 1 && dilation == 1
}

/// A direct layer, apart from its operands.
#[derive(Clone, Debug)]
pub struct DirectPlan {
    geometry: Geometry,
    /// The floats in a row of the widest panel.
    widest: usize,
    split: Split,
    skips_padding: bool,
    is_pointwise: bool,
    phases: Vec<Phase>,
    at: ScratchLayout,
    /// The scratch memory that each worker needs.
    pub scratch_bytes: usize,
}

/// Where things start in a worker's scratch memory, in floats. The bias comes first.
#[derive(Clone, Debug)]
struct ScratchLayout {
    partial: usize,
    pixels: usize,
    indirection: usize,
    patches: usize,
    /// It is a whole number of cache lines.
    end: usize,
}

impl DirectPlan {
    /// Skipping the taps that lie in the padding is right only if all weights are finite.
    pub fn new(geometry: Geometry, widest: usize, split: Split, skips_padding: bool) -> Self {
        Self::in_slices(geometry, widest, split, skips_padding, MAX_KC)
    }

    fn in_slices(
        mut geometry: Geometry,
        widest: usize,
        split: Split,
        skips_padding: bool,
        max_kc: usize,
    ) -> Self {
        assert!(!(skips_padding && merges_taps(&geometry)));
        let is_pointwise = geometry.is_pointwise();
        if is_pointwise {
            let pixels = geometry.output_pixels();
            geometry.axes =
                [Axis::UNIT, Axis::UNIT, Axis { size: pixels, windows: pixels, ..Axis::UNIT }];
            geometry.batch = 1;
        }
        let phases = Phase::all(&geometry, skips_padding, max_kc);
        let most = |size: fn(&Phase) -> usize| phases.iter().map(size).max().unwrap_or(0);
        let rows = split.most_rows(most(|phase| phase.pixels));
        let words =
            |count: usize| (count * size_of::<usize>() / size_of::<f32>()).next_multiple_of(LINE);
        let partial = widest.next_multiple_of(LINE);
        let partial_rows = if most(|phase| phase.slices.len()) > 1 { rows } else { 0 };
        let pixels = partial + partial_rows * partial;
        let indirection = pixels + words(rows);
        let patches = indirection + words(rows * most(|phase| phase.taps.len()));
        let patch = if merges_taps(&geometry) { geometry.taps() * geometry.channels } else { 0 };
        let end = (patches + rows * patch).next_multiple_of(LINE);
        let scratch_bytes = TAG_BYTES + end * size_of::<f32>();
        let at = ScratchLayout { partial, pixels, indirection, patches, end };
        Self { geometry, widest, split, skips_padding, is_pointwise, phases, at, scratch_bytes }
    }

    /// As [`Split::run`], but a task gets a phase's number and some of its pixels.
    fn for_tasks(
        &self,
        frame: &Frame,
        kernel: &impl Kernel,
        panels: usize,
        task: impl Fn((usize, Range<usize>), usize, Address, bool) + Sync,
    ) {
        let Self { split, phases, .. } = self;
        // The phases of a group read the same inputs, so they run one after another.
        let all_phases = Split { groups: split.groups * phases.len(), ..*split };
        all_phases.run(frame, kernel, panels, |group, panel, scratch, is_loaded| {
            let phase = group % phases.len();
            let pixels = split.group(phases[phase].pixels, group / phases.len());
            if !pixels.is_empty() {
                task((phase, pixels), panel, scratch, is_loaded);
            }
        });
    }
}

/// A [`DirectPlan`] with its input, which is all that an indirection buffer depends on.
struct Windows {
    plan: DirectPlan,
    input: NhwcView,
    /// What the padding points at.
    zeros: Vec<f32>,
}

impl Windows {
    fn new(plan: DirectPlan, input: NhwcView) -> Self {
        let g = &plan.geometry;
        input.assert_size(g.input_pixels(), g.groups * g.channels);
        assert!(!merges_taps(g) || input.stride == g.channels);
        let zeros =
            vec![0.0; g.channels * if merges_taps(g) { g.axes[2].kernel } else { g.groups }];
        Self { plan, input, zeros }
    }
}

/// What a layer has of its own. A kernel has one branch, or one for each horizontally fused layer.
pub struct Branch {
    pub panels: Panels,
    /// In fp32, `[group][panel][tap][channel][filter]`.
    pub weights: View,
    pub epilogue: OutputStage,
}

/// A [`DirectPlan`] with its operands.
pub struct DirectKernel {
    windows: Windows,
    branches: Vec<Branch>,
}

impl DirectKernel {
    pub fn new(plan: DirectPlan, input: NhwcView, branches: Vec<Branch>) -> Self {
        let g = &plan.geometry;
        for Branch { panels, weights, epilogue } in &branches {
            epilogue.assert_size(g.output_pixels(), g.output_pixels(), g.groups * panels.filters);
            assert_flat(weights, g.groups * panels.padded() * g.taps() * g.channels);
            assert!(panels.widest() <= plan.widest);
        }
        assert!(branches.len() <= MOST_BRANCHES);
        Self { windows: Windows::new(plan, input), branches }
    }
}

impl Kernel for DirectKernel {
    fn views(&self) -> Vec<&View> {
        let own = self
            .branches
            .iter()
            .flat_map(|branch| branch.epilogue.views().chain([&branch.weights]));
        own.chain([&self.windows.input.view]).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.windows.plan.scratch_bytes
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        self.branches[0].epilogue.in_place()
    }

    fn run(&self, frame: &Frame) {
        let (layer, plan @ DirectPlan { geometry, .. }) = (&self.windows, &self.windows.plan);
        let (input, isa) = (frame.read(&layer.input.view), frame.isa);
        let (mut bound, mut panels) = ([None; MOST_BRANCHES], 0);
        for (slot, branch) in bound.iter_mut().zip(&self.branches) {
            *slot = Some((
                panels,
                branch.panels,
                frame.read(&branch.weights),
                branch.epilogue.bind(frame),
            ));
            panels += geometry.groups * branch.panels.count;
        }
        let panel_rows = geometry.taps() * geometry.channels;
        plan.for_tasks(frame, self, panels, |(phase, pixels), panel, scratch, is_loaded| {
            let branch = bound.iter().flatten().rfind(|branch| branch.0 <= panel);
            let &(first, panels, weights, writer) = branch.expect("the first head starts at 0");
            let phase = &plan.phases[phase];
            let task =
                Task { layer, phase, pixels, input, panels, weights, panel_rows, writer, scratch };
            let panel = panel - first;
            if plan.is_pointwise {
                let rows = (input.at(task.pixels.start * layer.input.stride).cast_const(), layer.input.stride);
                // SAFETY: the panel is this branch's, and the input has the task's pixels.
                return with_simd!(isa, simd => unsafe { pointwise::gemm(simd, &task, panel, rows) });
            }
            if !is_loaded {
                task.fill_indirection();
            }
            // SAFETY: the panel is this branch's, and the worker has the group's indirection buffer.
            with_simd!(isa, simd => unsafe { gemm(simd, &task, panel) });
        });
    }
}

/// One group of one phase. Its addresses are the layer's, and its scratch memory is the worker's own.
struct Task<'a> {
    layer: &'a Windows,
    phase: &'a Phase,
    pixels: Range<usize>,
    input: Address,
    panels: Panels,
    weights: Address,
    /// The rows of each panel of the weights.
    panel_rows: usize,
    writer: OutputWriter,
    scratch: Address,
}

/// One panel of one group.
struct Columns {
    /// Its first row of weights.
    weights: *const f32,
    /// Where the branch's last panel ends.
    end: *const f32,
    width: usize,
    /// The group's first channel in the input.
    input_channel: usize,
    /// Its channels in the output.
    channels: Range<usize>,
    /// The bias of those channels, in whole vectors.
    bias: *const f32,
}

impl Task<'_> {
    /// # Safety
    /// The branch must have that panel.
    #[inline(always)]
    unsafe fn columns<S: Simd>(&self, simd: S, panel: usize) -> Columns {
        let (geometry, panels) = (&self.layer.plan.geometry, self.panels);
        let group = panel / panels.count;
        let Panel { start, width, filters } = panels.get(panel % panels.count);
        let (channel, bias) = (group * panels.filters + start, self.scratch.at(0));
        for at in (0..filters).step_by(S::LANES) {
            // SAFETY: these channels exist, and the plan has room for a panel's bias.
            unsafe { simd.store(bias.add(at), self.writer.bias(simd, channel + at, filters - at)) };
        }
        let rows = self.panel_rows;
        Columns {
            weights: self.weights.at((group * panels.padded() + start) * rows),
            end: self.weights.at(geometry.groups * panels.padded() * rows),
            width,
            input_channel: group * geometry.channels,
            channels: channel..channel + filters,
            bias,
        }
    }
}

/// Computes and stores one panel's channels of the task's pixels.
///
/// # Safety
/// The branch must have that panel, and the scratch memory must hold the task's indirection buffer.
#[simd]
unsafe fn gemm<S: Simd>(simd: S, task: &Task, panel: usize) {
    // SAFETY: the branch has this panel.
    let columns @ Columns { weights, end, width, .. } = &unsafe { task.columns(simd, panel) };
    let (slices, blocks) = (&task.phase.slices, task.pixels.len().div_ceil(MAX_MR));
    for (i, runs) in slices.iter().enumerate() {
        let next_row = slices.get(i + 1).map_or(task.panel_rows, |next| next[0].weight_row);
        let left = weights.wrapping_add(next_row * width)..*end;
        let lookahead = Lookahead::new(left, runs.iter().map(|run| run.kc).sum(), *width, blocks);
        // SAFETY: the runs are the phase's own, and so lie within the panel.
        unsafe { multiply_slice(simd, task, columns, (i, runs), lookahead) };
    }
}

/// Adds the products of slice `i` to the task's sums, and stores them after the last slice.
///
/// # Safety
/// The scratch memory must hold the task's indirection buffer. The `runs` must have that slice's inputs, and rows
/// that the weights of `columns` have.
#[inline(always)]
unsafe fn multiply_slice<S: Simd>(
    simd: S,
    task: &Task,
    columns: &Columns,
    (i, runs): (usize, &[Run]),
    lookahead: Lookahead,
) {
    let DirectPlan { at, skips_padding, .. } = &task.layer.plan;
    let Columns { weights, width, input_channel, bias, .. } = *columns;
    let mut block = IndirectBlock {
        taps: task.indirection(0),
        runs,
        skipped: skips_padding.then_some(task.layer.zeros.as_ptr()),
        input_channel,
        weights,
        lookahead,
        addend: (bias, 0),
        partial: None,
        pixels: task.output_pixels(),
        channels: columns.channels.clone(),
        output: &task.writer,
    };
    for (number, rows) in row_blocks(task.pixels.len()).enumerate() {
        let partial = task.scratch.at(at.partial + rows.start * width);
        block.addend = if i == 0 { (bias, 0) } else { (partial.cast_const(), width) };
        block.partial = (i + 1 < task.phase.slices.len()).then_some(partial);
        block.taps = task.indirection(number);
        block.pixels = task.output_pixels().wrapping_add(rows.start);
        // SAFETY: `fill_indirection` has filled in these rows, with pointers to whole runs.
        unsafe {
            with_block_size!(S, rows.len(), width / S::LANES, indirect_block[Fp32, OutputWriter](simd, &mut block));
        }
    }
}
