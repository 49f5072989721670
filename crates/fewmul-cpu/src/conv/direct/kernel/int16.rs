//! A direct layer in 16-bit fixed point.
//!
//! A task quantises its pixels' windows as it gathers them through the indirection buffer, and keeps those rows for
//! as long as its panels belong to the same group of channels. If a row is out of the format's range, the task
//! multiplies in fp32, on weights that it packs for the occasion.

use std::{slice, sync::Arc};

use fewmul_compiler::{geometry::Geometry, view::View};
use fewmul_macros::simd;

use super::{Branch, Columns, DirectPlan, Phase, Task, Windows, merges_taps, multiply_slice};
use crate::{
    conv::{Config, Unpacked, winograd::UnpackedWeights},
    gemm::{
        Lane, Lookahead, MAX_MR, Panels, Run,
        int16::{
            Destination, Int16Panels, Int16Sweep, MAX_BLOCK, MOST_ROWS, Quantization, block_lanes,
            is_in_range, matrix_lanes, quantize_rows,
        },
        row_blocks,
    },
    isa::{IntegerIsa, Simd, with_simd},
    runtime::{Address, Frame, Kernel, NhwcView, ScratchParts, assert_flat},
};

/// The rows that are quantised together are read twice, so they have to stay in the first-level cache.
const CACHED_INPUTS: usize = 4 << 10;

/// The layout of a layer's weights: the blocks of each phase in turn.
pub fn layout(geometry: &Geometry, panels: Panels) -> Int16Panels {
    let phases = Phase::all(geometry, false, MAX_BLOCK);
    let repeats = if merges_taps(geometry) { geometry.axes[2].kernel } else { 1 };
    let blocks = phases.into_iter().flat_map(|phase| phase.slices).collect();
    Int16Panels { panels, matrices: 1, blocks, repeats }
}

/// What a worker's rows hold.
#[derive(Clone, Copy)]
struct Loaded {
    /// The group of channels.
    group: usize,
    is_in_range: bool,
}

/// A direct layer in 16 bits, apart from its operands.
pub struct Int16Plan {
    direct: DirectPlan,
    /// What follows the fp32 kernel's scratch memory: a [`Loaded`], a block of a panel in floats, and the rows.
    scratch: ScratchParts<3>,
}

impl Int16Plan {
    pub fn new(&Config { geometry, panels, split, .. }: &Config) -> Self {
        let direct = DirectPlan::in_slices(geometry, panels.widest(), split, false, MAX_BLOCK);
        let lanes = |phase: &Phase| {
            let rows = split.most_rows(phase.pixels);
            phase.slices.iter().map(|block| matrix_lanes(block, rows)).sum::<usize>()
        };
        let scratch = ScratchParts::new([
            size_of::<Loaded>(),
            MAX_BLOCK * panels.widest() * size_of::<f32>(),
            direct.phases.iter().map(lanes).max().unwrap_or(0) * size_of::<Lane>(),
        ]);
        Self { direct, scratch }
    }

    /// The scratch memory that each worker needs.
    pub fn scratch_bytes(&self) -> usize {
        self.direct.scratch_bytes + self.scratch.bytes()
    }
}

/// An [`Int16Plan`] with its operands.
pub struct Int16Kernel {
    isa: IntegerIsa,
    windows: Windows,
    scratch: ScratchParts<3>,
    branch: Branch,
    unpacked: Unpacked,
    layout: Arc<Int16Panels>,
    /// Where each phase's blocks start in a filter's lanes, and where the last ends.
    phase_starts: Vec<usize>,
}

impl Int16Kernel {
    pub fn new(
        (isa, layout): (IntegerIsa, Arc<Int16Panels>),
        Int16Plan { direct, scratch }: Int16Plan,
        input: NhwcView,
        branch: Branch,
        unpacked: Unpacked,
    ) -> Self {
        let g = &direct.geometry;
        assert!(direct.phases.iter().flat_map(|phase| &phase.slices).eq(&layout.blocks));
        assert!(layout.panels == branch.panels && branch.panels.widest() <= direct.widest);
        assert_flat(&branch.weights, layout.lanes(g.filter_shape()));
        branch.epilogue.assert_size(g.output_pixels(), g.output_pixels(), g.groups * g.filters);
        unpacked.assert_size(g);
        let mut phase_starts = vec![0];
        for Phase { slices, .. } in &direct.phases {
            let lanes: usize = slices.iter().map(|block| block_lanes(block)).sum();
            phase_starts.push(phase_starts[phase_starts.len() - 1] + lanes);
        }
        let windows = Windows::new(direct, input);
        Self { isa, windows, scratch, branch, unpacked, layout, phase_starts }
    }
}

impl Kernel for Int16Kernel {
    fn views(&self) -> Vec<&View> {
        let own = [&self.windows.input.view, &self.branch.weights].into_iter();
        own.chain(self.unpacked.views()).chain(self.branch.epilogue.views()).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.windows.plan.scratch_bytes + self.scratch.bytes()
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        self.branch.epilogue.in_place()
    }

    fn run(&self, frame: &Frame) {
        let (layer @ Windows { plan, .. }, panels) = (&self.windows, self.branch.panels);
        let (input, weights) = (frame.read(&layer.input.view), frame.read(&self.branch.weights));
        let (writer, unpacked) = (self.branch.epilogue.bind(frame), self.unpacked.bind(frame));
        let (groups, isa) = (plan.geometry.groups, frame.isa);
        let panel_rows = self.phase_starts[plan.phases.len()];
        plan.for_tasks(frame, self, groups * panels.count, |(number, pixels), panel, scratch, is_loaded| {
            let phase = &plan.phases[number];
            let task = Task { layer, phase, pixels, input, panels, weights, panel_rows, writer, scratch };
            let [loaded, floats, rows] = self.scratch.at(Address(scratch.at(plan.at.end)).cast());
            let (loaded, rows, group) = (loaded.cast::<Loaded>(), rows.cast(), panel / panels.count);
            if !is_loaded {
                task.fill_indirection();
            }
            // SAFETY: the layer has this panel, and the scratch memory is this worker's. `loaded` has been written
            // since the indirection buffer was filled.
            with_simd!(isa, simd => unsafe {
                if !is_loaded || (*loaded).group != group {
                    let each = self.layout.repeats * plan.geometry.channels;
                    let balance = weights.at(groups * panels.padded() * panel_rows + group * each);
                    *loaded = Loaded { group, is_in_range: quantize(simd, &task, group, balance, rows) };
                }
                match (*loaded).is_in_range {
                    true => gemm(simd, self.isa, &task, panel, self.phase_starts[number], rows),
                    false => gemm_in_floats(simd, &task, panel, &unpacked, floats.cast()),
                }
            });
        });
    }
}

/// Quantises one group's channels of the task's windows, as `[block][row][lane]`. Gives whether all are in range.
///
/// # Safety
/// The scratch memory must hold the task's indirection buffer, `balance` must be that group's, and `target` must
/// have room.
unsafe fn quantize<S: Simd>(
    simd: S,
    task: &Task,
    group: usize,
    balance: *const f32,
    target: *mut Lane,
) -> bool {
    let (blocks, all_rows) = (&task.phase.slices, task.pixels.len());
    let channel = group * task.layer.plan.geometry.channels;
    let together =
        (CACHED_INPUTS / (2 * block_lanes(&blocks[0]))).next_power_of_two().min(MOST_ROWS);
    // Each row's entry for its first tap.
    let mut entries = row_blocks(all_rows).enumerate().flat_map(|(number, rows)| {
        let first = task.indirection(number).cast::<*const f32>().cast_const();
        (0..rows.len()).map(move |slot| first.wrapping_add(slot))
    });
    let mut own = [std::ptr::null(); MOST_ROWS];
    for first in (0..all_rows).step_by(together) {
        let count = together.min(all_rows - first);
        own[..count].iter_mut().zip(&mut entries).for_each(|(own, entry)| *own = entry);
        // SAFETY: the indirection buffer has every tap of these rows, and each leads to every group's channels.
        let source = |row: usize, tap: usize| unsafe { (*own[row].add(tap * MAX_MR)).add(channel) };
        let (norms, mut matrix) = (&mut [0.0; MOST_ROWS][..count], target);
        for block in blocks {
            let stride = block_lanes(block);
            let target = matrix.wrapping_add(first * stride);
            // SAFETY: the sources and the balance have the block's runs, and its matrix has these rows.
            unsafe {
                quantize_rows(simd, Quantization { block, balance, target, stride, norms }, source)
            };
            matrix = matrix.wrapping_add(matrix_lanes(block, all_rows));
        }
        let is_zero = |row: usize| {
            blocks.iter().flatten().all(|run| {
                // SAFETY: the source has this run, and no task writes the input.
                let inputs =
                    unsafe { slice::from_raw_parts(source(row, run.tap).add(run.start), run.kc) };
                // As bits, since this thread may take subnormal numbers for zero.
                inputs.iter().fold(0, |bits, x| bits | x.abs().to_bits()) == 0
            })
        };
        if !norms.iter().enumerate().all(|(row, &norms)| is_in_range(norms) || is_zero(row)) {
            return false;
        }
    }
    true
}

/// Computes and stores one panel's channels of the task's pixels. The phase's blocks start at `first_lane`.
///
/// # Safety
/// The layer must have that panel, and `inputs` must be the task's rows for the panel's group.
#[simd]
unsafe fn gemm<S: Simd>(
    simd: S,
    isa: IntegerIsa,
    task: &Task,
    panel: usize,
    first_lane: usize,
    mut inputs: *const Lane,
) {
    // SAFETY: the layer has this panel.
    let Columns { weights, end, width, channels, bias, .. } = &unsafe { task.columns(simd, panel) };
    let (blocks, rows, width) = (&task.phase.slices, task.pixels.len(), *width);
    let (partial, pixels) = (task.scratch.at(task.layer.plan.at.partial), task.output_pixels());
    let mut weights = weights.wrapping_add(first_lane * width).cast::<Lane>();
    for (i, block) in blocks.iter().enumerate() {
        let addend = if i == 0 { (*bias, 0) } else { (partial.cast_const(), width) };
        let destination = match i + 1 < blocks.len() {
            true => Destination::Scratch(partial, width),
            false => Destination::Output { writer: &task.writer, pixels, channels },
        };
        let lanes = block_lanes(block);
        let sweep =
            Int16Sweep { inputs, weights, lanes, width, end: end.cast(), addend, destination };
        // SAFETY: the rows are the task's, and the plan has partial sums for them if there are several blocks.
        unsafe { sweep.run(simd, isa, rows) };
        inputs = inputs.wrapping_add(matrix_lanes(block, rows));
        weights = weights.wrapping_add(lanes * width);
    }
    if task.writer.has_costly_activation() {
        // SAFETY: the indirection buffer has a pixel for each row, which this task has just stored.
        unsafe {
            for run in slice::from_raw_parts(pixels, rows).chunk_by(|a, b| a + 1 == *b) {
                task.writer.activate_stored(simd, run[0], 1, run.len(), channels.clone());
            }
        }
    }
}

/// As [`gemm`], in fp32.
///
/// # Safety
/// The layer must have that panel, the scratch memory must hold the task's indirection buffer, and `packed` must
/// have room for a block of the panel.
#[simd]
#[inline(never)]
unsafe fn gemm_in_floats<S: Simd>(
    simd: S,
    task: &Task,
    panel: usize,
    unpacked: &UnpackedWeights,
    packed: *mut f32,
) {
    // SAFETY: the layer has this panel.
    let columns = Columns { weights: packed, ..unsafe { task.columns(simd, panel) } };
    let (group, panel) = (panel / task.panels.count, task.panels.get(panel % task.panels.count));
    let mut runs = Vec::new();
    for (i, block) in task.phase.slices.iter().enumerate() {
        let mut kc = 0;
        runs.clear();
        for run in block {
            let (rows, to) =
                (run.weight_row..run.weight_row + run.kc, packed.wrapping_add(kc * panel.width));
            // SAFETY: the weights have these rows, and a block's runs fit `packed` together.
            unsafe { unpacked.pack_rows(simd, group, panel, rows, Address(to)) };
            runs.push(Run { weight_row: kc, ..*run });
            kc += run.kc;
        }
        let lookahead = Lookahead::new(columns.weights..columns.weights, kc, panel.width, 1);
        // SAFETY: the runs are the slice's, and their weights have just been packed.
        unsafe { multiply_slice(simd, task, &columns, (i, &runs), lookahead) };
    }
}
