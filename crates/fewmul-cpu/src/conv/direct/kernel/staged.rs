//! A direct layer whose rows are staged: a task copies its pixels' windows into its scratch memory first.
//!
//! On the way they go through a prologue, are balanced for the [paired GEMM](crate::gemm::paired), or both.

use std::{array, ops::Range, slice};

use fewmul_compiler::view::View;
use fewmul_macros::simd;

use super::{Branch, Columns, DirectPlan, MAX_KC, Task, Windows, pointwise};
use crate::{
    conv::{Config, Unpacked, UnpackedWeights},
    epilogue::OutputWriter,
    gemm::{
        Fp32, IndirectBlock, Lookahead, MAX_MR, Run, block_of, indirect_block,
        paired::{BalancedRows, PAIRED_MR, PairedPanels, PairedSweep, balance_rows, multiply_rows},
        with_block_size,
    },
    isa::{LINE, Simd, with_simd},
    ops::{BoundRowAffine, RowAffine, transform_rows},
    runtime::{Address, Frame, Kernel, NhwcView, ScratchParts, assert_flat},
};

/// A staged layer, apart from its operands.
pub struct StagedPlan(DirectPlan, Staging);

struct Staging {
    paired: Option<PairedPanels>,
    /// The floats from one copied row to the next.
    stride: usize,
    /// The most rows of a task, in whole blocks.
    capacity: usize,
    /// What follows the direct kernel's scratch memory: the copied rows, and for the paired GEMM the parts of
    /// [`Workspace`].
    scratch: ScratchParts<6>,
}

impl StagedPlan {
    /// The layer has one group and is not transposed. Unless it `is_paired`, it is pointwise.
    pub fn new(&Config { geometry, panels, split, .. }: &Config, is_paired: bool) -> Self {
        assert!(
            geometry.groups == 1 && !geometry.transposed && (is_paired || geometry.is_pointwise())
        );
        let k = geometry.taps() * geometry.channels;
        let paired = is_paired.then(|| PairedPanels::new(panels, k));
        let rows = split.most_rows(geometry.output_pixels()).next_multiple_of(PAIRED_MR);
        let (stride, widest) = (k.next_multiple_of(LINE), panels.widest());
        let floats = match paired {
            Some(PairedPanels { slices, .. }) => {
                let [balanced, terms] = BalancedRows::sizes(slices, rows);
                [PAIRED_MR * stride, 1, balanced, terms, rows * widest, k * widest]
            }
            None => [rows * stride, 0, 0, 0, 0, 0],
        };
        let scratch = ScratchParts::new(floats.map(|count| count * size_of::<f32>()));
        Self(
            DirectPlan::new(geometry, widest, split, false),
            Staging { paired, stride, capacity: rows, scratch },
        )
    }

    /// The scratch memory that each worker needs.
    pub fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes + self.1.scratch.bytes()
    }
}

/// A [`StagedPlan`] with its operands.
pub struct StagedKernel {
    windows: Windows,
    staging: Staging,
    prologue: Option<RowAffine>,
    branch: Branch,
    /// For the outliers of the paired GEMM.
    unpacked: Option<Unpacked>,
}

impl StagedKernel {
    /// Only a pointwise layer can have a prologue.
    pub fn new(
        StagedPlan(direct, staging): StagedPlan,
        (input, prologue): (NhwcView, Option<RowAffine>),
        branch: Branch,
        unpacked: Option<Unpacked>,
    ) -> Self {
        let (g, panels) = (&direct.geometry, branch.panels);
        assert!(panels.widest() <= direct.widest && panels.filters == g.filters);
        match staging.paired {
            Some(layout) => {
                assert_eq!(layout.panels, panels);
                assert_flat(&branch.weights, layout.lists()[2]);
                unpacked.as_ref().expect("outliers need the weights").assert_size(g);
            }
            None => assert_flat(&branch.weights, panels.padded() * g.channels),
        }
        assert!(prologue.as_ref().map_or(staging.paired.is_some(), |_| direct.is_pointwise));
        prologue.iter().for_each(|own| own.assert_size(g.input_pixels(), g.channels));
        branch.epilogue.assert_size(g.output_pixels(), g.output_pixels(), g.filters);
        Self { windows: Windows::new(direct, input), staging, prologue, branch, unpacked }
    }
}

/// A task's inputs.
struct Source<'a> {
    task: &'a Task<'a>,
    prologue: Option<&'a BoundRowAffine>,
    /// The floats from one copied row to the next.
    stride: usize,
}

/// A worker's memory for the paired GEMM.
struct Workspace {
    /// Room for one block of copied rows.
    copies: *mut f32,
    has_outliers: *mut bool,
    balanced: BalancedRows,
    /// The sums of earlier slices.
    partial: *mut f32,
    /// A panel as the model has it, for the outliers.
    raw: *mut f32,
}

impl Kernel for StagedKernel {
    fn views(&self) -> Vec<&View> {
        let own = [&self.windows.input.view, &self.branch.weights].into_iter();
        let own = own.chain(self.prologue.iter().flat_map(RowAffine::views));
        own.chain(self.unpacked.iter().flat_map(Unpacked::views))
            .chain(self.branch.epilogue.views())
            .collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.windows.plan.scratch_bytes + self.staging.scratch.bytes()
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        self.branch.epilogue.in_place()
    }

    fn run(&self, frame: &Frame) {
        let (layer @ Windows { plan, .. }, panels) = (&self.windows, self.branch.panels);
        let (input, weights) = (frame.read(&layer.input.view), frame.read(&self.branch.weights));
        let (writer, isa, channels) =
            (self.branch.epilogue.bind(frame), frame.isa, plan.geometry.channels);
        let prologue = self.prologue.as_ref().map(|own| own.bind(frame, channels));
        let unpacked = self.unpacked.as_ref().map(|own| own.bind(frame));
        let Staging { ref paired, stride, capacity, scratch: parts } = self.staging;
        let (phase, panel_rows) =
            (&plan.phases[0], paired.map_or(channels, |own| own.panel_rows()));
        plan.for_tasks(frame, self, panels.count, |(_, pixels), panel, scratch, is_loaded| {
            let task = &Task { layer, phase, pixels, input, panels, weights, panel_rows, writer, scratch };
            let source = &Source { task, prologue: prologue.as_ref(), stride };
            let [copies, flag, start, terms, partial, raw] =
                parts.at(Address(scratch.at(plan.at.end)).cast()).map(<*mut u8>::cast::<f32>);
            // SAFETY: the layer has this panel, and the scratch memory is this worker's. If it has these pixels,
            // an earlier task has staged them.
            with_simd!(isa, simd => unsafe {
                let Some((layout, unpacked)) = paired.as_ref().zip(unpacked.as_ref()) else {
                    for (first, rows) in source.blocks().filter(|_| !is_loaded) {
                        source.rows(simd, rows, copies.add(first * stride));
                    }
                    return pointwise::gemm(simd, task, panel, (copies, stride));
                };
                let balanced = BalancedRows { slices: layout.slices, capacity, start, terms };
                let workspace = &Workspace { copies, has_outliers: flag.cast(), balanced, partial, raw };
                if !is_loaded {
                    balance(simd, source, layout, workspace);
                }
                gemm(simd, source, workspace, unpacked, panel);
            });
        });
    }
}

impl Source<'_> {
    /// The task's rows in blocks, each with its first. A short last one repeats a row.
    fn blocks(&self) -> impl Iterator<Item = (usize, [usize; PAIRED_MR])> + use<> {
        let count = self.task.pixels.len();
        let block = move |first: usize| (first, array::from_fn(|i| (first + i).min(count - 1)));
        (0..count).step_by(PAIRED_MR).map(block)
    }

    /// Where these rows of the GEMM lie: in the input if they can, and otherwise in `copies`.
    ///
    /// # Safety
    /// The task must have the rows, and `copies` room for them. Unless the layer is pointwise, the indirection buffer
    /// must be filled.
    #[inline(always)]
    unsafe fn rows<S: Simd>(
        &self,
        simd: S,
        rows: [usize; PAIRED_MR],
        copies: *mut f32,
    ) -> [*const f32; PAIRED_MR] {
        let (task, targets) = (self.task, array::from_fn(|i| copies.wrapping_add(i * self.stride)));
        if task.layer.plan.is_pointwise {
            let pixels = rows.map(|row| task.pixels.start + row);
            let inputs =
                pixels.map(|pixel| task.input.at(pixel * task.layer.input.stride).cast_const());
            let Some(prologue) = self.prologue else { return inputs };
            // SAFETY: the input and the prologue have these pixels.
            unsafe { transform_rows(simd, prologue, pixels, inputs, targets) };
        } else {
            for (target, row) in targets.into_iter().zip(rows) {
                let (block, slot) = block_of(task.pixels.len(), row);
                for run in task.phase.slices.iter().flatten() {
                    // SAFETY: the indirection buffer leads to whole runs, which make up a row together.
                    unsafe {
                        let source = (*task.indirection(block).add(run.tap))[slot].add(run.start);
                        target.add(run.weight_row).copy_from_nonoverlapping(source, run.kc);
                    }
                }
            }
        }
        targets.map(<*mut f32>::cast_const)
    }
}

/// Fills the workspace with the task's rows.
///
/// # Safety
/// The workspace must be this worker's, and the layout the layer's.
unsafe fn balance<S: Simd>(simd: S, source: &Source, layout: &PairedPanels, workspace: &Workspace) {
    let (task, balanced) = (source.task, &workspace.balanced);
    if !task.layer.plan.is_pointwise {
        task.fill_indirection();
    }
    let [gains, are_read, _] = layout.lists().map(|at| task.weights.at(at).cast_const());
    // SAFETY: the workspace has room for the task's rows in whole blocks.
    unsafe {
        for (first, rows) in source.blocks() {
            balance_rows(
                simd,
                source.rows(simd, rows, workspace.copies),
                [gains, are_read],
                balanced,
                first,
            );
        }
        workspace.has_outliers.write((0..task.pixels.len()).any(|row| balanced.is_outlier(row)));
    }
}

/// Computes and stores one panel's channels of the task's pixels, by the paired GEMM.
///
/// # Safety
/// The layer must have that panel, and the workspace must hold the task's balanced rows.
#[simd]
unsafe fn gemm<S: Simd>(
    simd: S,
    source: &Source,
    workspace: &Workspace,
    unpacked: &UnpackedWeights,
    panel: usize,
) {
    let (task, inputs) = (source.task, &workspace.balanced);
    // SAFETY: the layer has this panel.
    let columns = &unsafe { task.columns(simd, panel) };
    let (first_pixel, count) = (task.pixels.start, task.pixels.len());
    let sweep = |rows: Range<usize>| PairedSweep {
        output: &task.writer,
        channels: &columns.channels,
        bias: columns.bias,
        weights: columns.weights..columns.end,
        width: columns.width,
        inputs,
        rows,
        first_pixel,
        partial: workspace.partial,
    };
    // SAFETY: the workspace has these rows, and their pixels are this task's.
    unsafe {
        let mut outliers = Vec::new();
        if *workspace.has_outliers {
            outliers.extend((0..count).filter(|&row| inputs.is_outlier(row)));
            let all = 0..inputs.slices.k;
            unpacked.pack_rows(simd, 0, task.panels.get(panel), all, Address(workspace.raw));
            for rows in outliers.chunks(PAIRED_MR) {
                multiply_outliers(simd, source, workspace, columns, rows);
            }
        }
        let mut start = 0;
        for end in outliers.into_iter().chain([count]) {
            if start < end {
                multiply_rows(simd, &sweep(start..end));
                task.writer.activate_stored(
                    simd,
                    first_pixel + start,
                    1,
                    end - start,
                    columns.channels.clone(),
                );
            }
            start = end + 1;
        }
    }
}

/// Computes and stores a panel's channels of a block of the task's rows directly.
///
/// # Safety
/// As for [`gemm`], and the workspace must hold that panel's raw weights. The rows must be in order.
#[simd]
#[inline(never)]
unsafe fn multiply_outliers<S: Simd>(
    simd: S,
    source: &Source,
    workspace: &Workspace,
    columns: &Columns,
    rows: &[usize],
) {
    let (task, k, width) = (source.task, workspace.balanced.slices.k, columns.width);
    let padded: [_; PAIRED_MR] = array::from_fn(|i| rows[i.min(rows.len() - 1)]);
    // SAFETY: the task has these rows, and the workspace room for a block.
    let inputs = unsafe { source.rows(simd, padded, workspace.copies) };
    let taps: [_; MAX_MR] = array::from_fn(|i| inputs[i % PAIRED_MR]);
    let (pixels, weights) = (padded.map(|row| task.pixels.start + row), workspace.raw.cast_const());
    for start in (0..k).step_by(MAX_KC) {
        let run = Run { tap: 0, start, weight_row: start, kc: MAX_KC.min(k - start) };
        let mut block = IndirectBlock {
            taps: &taps,
            runs: slice::from_ref(&run),
            skipped: None,
            input_channel: 0,
            weights,
            lookahead: Lookahead::new(weights..weights, run.kc, width, 1),
            addend: if start == 0 { (columns.bias, 0) } else { (workspace.partial, width) },
            partial: (start + run.kc < k).then_some(workspace.partial),
            pixels: pixels.as_ptr(),
            channels: columns.channels.clone(),
            output: &task.writer,
        };
        // SAFETY: each row and the weights have the run, and the pixels are this task's.
        unsafe {
            with_block_size!(S, rows.len(), width / S::LANES, indirect_block[Fp32, OutputWriter](simd, &mut block));
        }
    }
}
