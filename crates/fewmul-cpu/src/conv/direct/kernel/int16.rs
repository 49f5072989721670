//! A direct layer in 16-bit fixed point.
//!
//! A task quantises its pixels' windows as it gathers them through the indirection buffer, and keeps those rows for
//! as long as its panels belong to the same group of channels. If a row is out of the format's range, the task
//! multiplies in fp32, on weights that it packs for the occasion.

use std::{ops::Range, slice, sync::Arc};

use fewmul_compiler::{geometry::Geometry, view::View};
use fewmul_macros::simd;

use super::{Branch, Columns, DirectPlan, Phase, Task, Windows, merges_taps, multiply_slice};
use crate::{
    conv::{Config, Unpacked, UnpackedWeights},
    gemm::{
        Lane, Lookahead, MAX_MR, Panels, Run,
        int16::{
            Balance, Block, Destination, Int16Gemm, Int16Panels, MAX_BLOCK, MOST_ROWS,
            Quantization, is_in_range, quantize_rows,
        },
        row_blocks,
    },
    isa::{IntegerIsa, Registers, Simd, with_simd},
    runtime::{Address, Frame, Kernel, NhwcView, ScratchParts, assert_flat},
};

/// The rows that are quantised together are read twice, so they have to stay in the first-level cache.
const CACHED_PAIRS: usize = 2 << 10;

/// The layout of a layer's weights: the blocks of each phase in turn.
pub fn layout(geometry: &Geometry, registers: Registers, balance: Balance) -> Int16Panels {
    let phases = Phase::all(geometry, false, MAX_BLOCK);
    let repeats = if merges_taps(geometry) { geometry.axes[2].kernel } else { 1 };
    let slices = phases.into_iter().flat_map(|phase| phase.slices);
    let blocks = slices.map(|runs| Block::new(runs, registers)).collect();
    Int16Panels {
        panels: Panels::new(geometry.filters, registers),
        matrices: 1,
        blocks,
        repeats,
        balance,
    }
}

/// What a worker's rows hold.
#[derive(Clone, Copy)]
struct Loaded {
    /// The group of channels.
    group: usize,
    is_in_range: bool,
}

/// One phase's part of the layout.
struct PhaseBlocks {
    blocks: Range<usize>,
    /// Where the first starts in a filter.
    first_lane: usize,
}

/// What a direct layer's plan has besides in 16 bits.
struct Blocking {
    layout: Arc<Int16Panels>,
    phases: Vec<PhaseBlocks>,
    filter_lanes: usize,
    /// Where the balance starts in the packed weights.
    panels_end: usize,
    /// What follows the fp32 kernel's scratch memory: a [`Loaded`], a block of a panel in floats, and the rows.
    scratch: ScratchParts<3>,
}

/// A direct layer in 16 bits, apart from its operands.
pub struct Int16Plan(DirectPlan, Blocking);

impl Int16Plan {
    pub fn new(
        &Config { geometry, panels, split, .. }: &Config,
        layout: &Arc<Int16Panels>,
    ) -> Self {
        let direct = DirectPlan::in_slices(geometry, panels.widest(), split, false, MAX_BLOCK);
        let slices = direct.phases.iter().flat_map(|phase| &phase.slices);
        assert!(
            layout.panels == panels && slices.eq(layout.blocks.iter().map(|block| &block.runs))
        );
        let (mut phases, mut first, mut filter_lanes, mut row_lanes) = (Vec::new(), 0, 0, 0);
        for Phase { slices, pixels, .. } in &direct.phases {
            let (blocks, rows) = (first..first + slices.len(), split.most_rows(*pixels));
            let own = &layout.blocks[blocks.clone()];
            row_lanes = row_lanes.max(own.iter().map(|block| block.matrix_lanes(rows)).sum());
            first = blocks.end;
            phases.push(PhaseBlocks { blocks, first_lane: filter_lanes });
            filter_lanes += own.iter().map(Block::filter_lanes).sum::<usize>();
        }
        let scratch = ScratchParts::new([
            size_of::<Loaded>(),
            MAX_BLOCK * panels.widest() * size_of::<f32>(),
            row_lanes * size_of::<Lane>(),
        ]);
        let panels_end = layout.panels_end(geometry.groups);
        Self(
            direct,
            Blocking { layout: Arc::clone(layout), phases, filter_lanes, panels_end, scratch },
        )
    }

    /// The scratch memory that each worker needs.
    pub fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes + self.1.scratch.bytes()
    }
}

/// An [`Int16Plan`] with its operands.
pub struct Int16Kernel {
    isa: IntegerIsa,
    windows: Windows,
    blocking: Blocking,
    branch: Branch,
    unpacked: Unpacked,
}

impl Int16Kernel {
    pub fn new(
        isa: IntegerIsa,
        Int16Plan(direct, blocking): Int16Plan,
        input: NhwcView,
        branch: Branch,
        unpacked: Unpacked,
    ) -> Self {
        let g = &direct.geometry;
        assert_eq!(blocking.layout.panels, branch.panels);
        assert_flat(&branch.weights, blocking.layout.lanes(g.filter_shape()));
        branch.epilogue.assert_size(g.output_pixels(), g.output_pixels(), g.groups * g.filters);
        unpacked.assert_size(g);
        Self { isa, windows: Windows::new(direct, input), blocking, branch, unpacked }
    }
}

impl Kernel for Int16Kernel {
    fn views(&self) -> Vec<&View> {
        let own = [&self.windows.input.view, &self.branch.weights].into_iter();
        own.chain(self.unpacked.views()).chain(self.branch.epilogue.views()).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.windows.plan.scratch_bytes + self.blocking.scratch.bytes()
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        self.branch.epilogue.in_place()
    }

    fn run(&self, frame: &Frame) {
        let (layer @ Windows { plan, .. }, panels) = (&self.windows, self.branch.panels);
        let (input, weights) = (frame.read(&layer.input.view), frame.read(&self.branch.weights));
        let (writer, unpacked) = (self.branch.epilogue.bind(frame), self.unpacked.bind(frame));
        let (Geometry { groups, channels, .. }, isa) = (plan.geometry, frame.isa);
        let Blocking { layout, phases, filter_lanes: panel_rows, panels_end, scratch: parts } =
            &self.blocking;
        let balance = Address(weights.at(*panels_end));
        let task = |(number, pixels): (usize, _),
                    panel: usize,
                    scratch: Address,
                    is_loaded: bool| {
            let (phase, own, panel_rows) = (&plan.phases[number], &phases[number], *panel_rows);
            let task =
                &Task { layer, phase, pixels, input, panels, weights, panel_rows, writer, scratch };
            let [loaded, floats, rows] = parts.at(Address(scratch.at(plan.at.end)).cast());
            let (loaded, group) = (loaded.cast::<Loaded>(), panel / panels.count);
            let rows = Rows { blocks: &layout.blocks[own.blocks.clone()], start: rows.cast() };
            // SAFETY: the layer has this panel, and the scratch memory is this worker's. If it has these pixels,
            // an earlier task has written `loaded`.
            with_simd!(isa, simd => unsafe {
                if !is_loaded {
                    task.locate_rows();
                }
                if !is_loaded || (*loaded).group != group {
                    let balance = balance.at(group * layout.repeats * channels);
                    let is_in_range = rows.quantize(simd, task, group * channels, balance);
                    if !is_in_range && plan.is_pointwise {
                        task.fill_indirection();
                    }
                    loaded.write(Loaded { group, is_in_range });
                }
                match (*loaded).is_in_range {
                    true => gemm(simd, self.isa, task, panel, own.first_lane, rows),
                    false => gemm_in_floats(simd, task, panel, &unpacked, floats.cast()),
                }
            });
        };
        plan.for_tasks(frame, self, groups * panels.count, task);
    }
}

impl Task<'_> {
    /// Fills the indirection buffer, of which a pointwise layer needs only the output pixels.
    fn locate_rows(&self) {
        if !self.layer.plan.is_pointwise {
            return self.fill_indirection();
        }
        for (row, pixel) in self.pixels.clone().enumerate() {
            // SAFETY: the plan has room for any group's output pixels, in this worker's own memory.
            unsafe { self.output_pixels().add(row).write(pixel) };
        }
    }
}

/// A task's quantised rows: a matrix for each block, one after another.
#[derive(Clone, Copy)]
struct Rows<'a> {
    blocks: &'a [Block],
    start: *mut Lane,
}

impl Rows<'_> {
    /// Quantises the task's windows, for the group that starts at `channel`. Gives whether all are in range.
    ///
    /// # Safety
    /// The task's rows must be [located](Task::locate_rows), `balance` must be that group's, and the matrices must
    /// have room.
    unsafe fn quantize<S: Simd>(
        self,
        simd: S,
        task: &Task,
        channel: usize,
        balance: *const f32,
    ) -> bool {
        let (all, stride) = (task.pixels.len(), task.layer.input.stride);
        let together =
            (CACHED_PAIRS / self.blocks[0].pairs.max(1)).next_power_of_two().min(MOST_ROWS);
        // Each row's entry in the indirection buffer, for its first tap.
        let mut entries = row_blocks(all).enumerate().flat_map(|(number, rows)| {
            let first = task.indirection(number).cast::<*const f32>().cast_const();
            (0..rows.len()).map(move |slot| first.wrapping_add(slot))
        });
        (0..all).step_by(together).all(|first| {
            let rows = first..all.min(first + together);
            // SAFETY: each source is a pixel or the row of zeros, which have every group's channels. The indirection
            // buffer has every tap of these rows.
            unsafe {
                if task.layer.plan.is_pointwise {
                    let start =
                        task.input.at((task.pixels.start + first) * stride + channel).cast_const();
                    return self.quantize_some(simd, (rows, all), balance, |row, _| {
                        start.add(row * stride)
                    });
                }
                let mut own = [std::ptr::null(); MOST_ROWS];
                own[..rows.len()]
                    .iter_mut()
                    .zip(&mut entries)
                    .for_each(|(own, entry)| *own = entry);
                let source = |row: usize, tap: usize| (*own[row].add(tap * MAX_MR)).add(channel);
                self.quantize_some(simd, (rows, all), balance, source)
            }
        })
    }

    /// [`Self::quantize`] for some `rows` of `all`. `source(row, tap)` counts from the first of them.
    ///
    /// # Safety
    /// As for [`quantize_rows`], with every block.
    unsafe fn quantize_some<S: Simd>(
        self,
        simd: S,
        (rows, all): (Range<usize>, usize),
        balance: *const f32,
        source: impl Fn(usize, usize) -> *const f32 + Copy,
    ) -> bool {
        let (norms, mut matrix) = (&mut [0.0; MOST_ROWS][..rows.len()], self.start);
        for block in self.blocks {
            let pairs = (matrix.wrapping_add(block.row_at(rows.start, all)), block.row_lanes);
            let scales = (matrix.wrapping_add(rows.start).cast(), 1);
            // SAFETY: the sources and the balance have the block's runs, and its matrix has these rows.
            unsafe {
                quantize_rows(simd, Quantization { block, balance, pairs, scales, norms }, source)
            };
            matrix = matrix.wrapping_add(block.matrix_lanes(all));
        }
        let is_zero = |row: usize| {
            self.blocks.iter().flat_map(|block| &block.runs).all(|run| {
                // SAFETY: the source has this run, and no task writes the input.
                let inputs =
                    unsafe { slice::from_raw_parts(source(row, run.tap).add(run.start), run.kc) };
                // As bits, since this thread may take subnormal numbers for zero.
                inputs.iter().fold(0, |bits, x| bits | x.abs().to_bits()) == 0
            })
        };
        // Without an early end, the usual case is vectorised.
        norms.iter().fold(true, |all, &norms| all & is_in_range(norms))
            || norms.iter().enumerate().all(|(row, &norms)| is_in_range(norms) || is_zero(row))
    }
}

/// Computes and stores one panel's channels of the task's pixels. The phase's blocks start at `first_lane`.
///
/// # Safety
/// The layer must have that panel, and the rows must be the task's for the panel's group.
#[simd]
unsafe fn gemm<S: Simd>(
    simd: S,
    isa: IntegerIsa,
    task: &Task,
    panel: usize,
    first_lane: usize,
    Rows { blocks, start }: Rows,
) {
    // SAFETY: the layer has this panel.
    let Columns { weights, end, width, channels, bias, .. } = &unsafe { task.columns(simd, panel) };
    let (rows, width, pixels) = (task.pixels.len(), *width, task.output_pixels());
    let gemm = Int16Gemm {
        blocks,
        inputs: (start, rows),
        weights: weights.wrapping_add(first_lane * width).cast()..end.cast(),
        width,
        addend: (*bias, 0),
        partial: (task.scratch.at(task.layer.plan.at.partial), width),
        destination: Destination::Output { writer: &task.writer, pixels, channels },
    };
    // SAFETY: the rows are the task's, and the plan has partial sums for them if there are several blocks.
    unsafe { gemm.run(simd, isa, rows) };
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
