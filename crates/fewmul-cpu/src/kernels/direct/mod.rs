//! Direct convolution as an indirect matrix product. It also serves transposed layers, and through
//! [`pointwise`] 1×1 and dense ones.
//!
//! A task takes a group of output pixels and writes down, for each tap, where each pixel's input
//! lies. Padding points at a row of zeros. It then passes panels of weights over that table. Sibling
//! layers, which differ only in their filters, share the table and the cached inputs.

mod phase;
mod pointwise;
mod tables;

use std::ops::Range;

use fewmul_ir::ops::Axis;
use fewmul_macros::simd;

use self::phase::{Phase, Run};
use super::{
    Address, Frame, Kernel,
    epilogue::{Epilogue, Sink},
    multiply::{Lookahead, Panel, Panels, ROWS, accumulate, row_blocks, with_block_size},
    simd::Isa,
    tasks::{HEADER, Split},
};
use crate::{
    buffer::LINE,
    geometry::{Geometry, merges_taps},
    level::with_simd,
    view::{Pixels, View, assert_flat},
};

/// The most layers that run as one.
pub const MOST_HEADS: usize = 4;

/// One tap's input for each row of a block.
type TapRows = [*const f32; ROWS];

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
    /// Where things start in a worker's scratch memory. The bias comes first.
    partial_at: usize,
    pixels_at: usize,
    table_at: usize,
    patches_at: usize,
    scratch: usize,
}

impl DirectPlan {
    /// Skipping the taps that lie in the padding is right only if all weights are finite.
    pub fn new(mut geometry: Geometry, widest: usize, split: Split, skips_padding: bool) -> Self {
        assert!(!(skips_padding && merges_taps(&geometry)));
        let is_pointwise = geometry.is_pointwise();
        if is_pointwise {
            let pixels = geometry.output_pixels();
            geometry.axes =
                [Axis::UNIT, Axis::UNIT, Axis { size: pixels, windows: pixels, ..Axis::UNIT }];
            geometry.batch = 1;
        }
        let phases = Phase::all(&geometry, skips_padding);
        let most = |size: fn(&Phase) -> usize| phases.iter().map(size).max().unwrap_or(0);
        let rows = split.most_rows(most(|phase| phase.pixels));
        let words =
            |count: usize| (count * size_of::<usize>() / size_of::<f32>()).next_multiple_of(LINE);
        let partial_at = widest.next_multiple_of(LINE);
        let partial_rows = if most(|phase| phase.slices.len()) > 1 { rows } else { 0 };
        let pixels_at = partial_at + partial_rows * partial_at;
        let table_at = pixels_at + words(rows);
        let patches_at = table_at + words(rows * most(|phase| phase.taps.len()));
        let patches =
            if merges_taps(&geometry) { rows * geometry.taps() * geometry.channels } else { 0 };
        let scratch = HEADER + patches_at + patches;
        Self {
            geometry,
            widest,
            split,
            skips_padding,
            is_pointwise,
            phases,
            partial_at,
            pixels_at,
            table_at,
            patches_at,
            scratch,
        }
    }

    /// The floats that each worker needs.
    pub fn scratch(&self) -> usize {
        self.scratch
    }
}

/// What one of several sibling layers has of its own.
pub struct Head {
    pub panels: Panels,
    /// `[group][panel][tap][channel][filter]`.
    pub weights: View,
    pub epilogue: Epilogue,
}

/// A [`DirectPlan`] with its operands.
pub struct Direct {
    plan: DirectPlan,
    input: Pixels,
    heads: Vec<Head>,
    zeros: Vec<f32>,
}

impl Direct {
    pub fn new(plan: DirectPlan, input: Pixels, heads: Vec<Head>) -> Self {
        let g = &plan.geometry;
        input.assert_size(g.input_pixels(), g.groups * g.channels);
        for Head { panels, weights, epilogue } in &heads {
            epilogue.assert_size(g.output_pixels(), g.output_pixels(), g.groups * panels.filters);
            assert_flat(weights, g.groups * panels.padded() * g.taps() * g.channels);
            assert!(panels.widest() <= plan.widest);
        }
        assert!(heads.len() <= MOST_HEADS && (!merges_taps(g) || input.stride == g.channels));
        let zeros =
            vec![0.0; g.channels * if merges_taps(g) { g.axes[2].kernel } else { g.groups }];
        Self { plan, input, heads, zeros }
    }
}

impl Kernel for Direct {
    fn views(&self) -> Vec<&View> {
        let own = self.heads.iter().flat_map(|head| head.epilogue.views().chain([&head.weights]));
        own.chain([&self.input.view]).collect()
    }

    fn scratch(&self) -> usize {
        self.plan.scratch
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        self.heads[0].epilogue.in_place()
    }

    fn run(&self, frame: &Frame) {
        let DirectPlan { geometry, split, phases, .. } = &self.plan;
        let (input, level) = (frame.read(&self.input.view), frame.level);
        let (mut bound, mut panels) = ([None; MOST_HEADS], 0);
        for (slot, head) in bound.iter_mut().zip(&self.heads) {
            *slot =
                Some((panels, head.panels, frame.read(&head.weights), head.epilogue.bind(frame)));
            panels += geometry.groups * head.panels.count;
        }
        // The phases of a group read the same inputs, so they run one after another.
        let all_phases = Split { groups: split.groups * phases.len(), ..*split };

        all_phases.run(frame, self, panels, |group, panel, scratch, is_loaded| {
            let phase = &phases[group % phases.len()];
            let pixels = split.group(phase.pixels, group / phases.len());
            if pixels.is_empty() {
                return;
            }
            let head = bound.iter().flatten().rfind(|head| head.0 <= panel);
            let &(first, panels, weights, sink) = head.expect("the first head starts at 0");
            let task = Task { layer: self, phase, pixels, input, panels, weights, sink, scratch };
            let panel = panel - first;
            if self.plan.is_pointwise {
                // SAFETY: the panel is this head's.
                return with_simd!(level, simd => unsafe { pointwise::multiply(simd, &task, panel) });
            }
            if !is_loaded {
                task.write_tables();
            }
            // SAFETY: the panel is this head's, and the worker has the group's tables.
            with_simd!(level, simd => unsafe { multiply(simd, &task, panel) });
        });
    }
}

/// One group of one phase. Its addresses are the layer's, and its scratch memory is the worker's own.
struct Task<'a> {
    layer: &'a Direct,
    phase: &'a Phase,
    pixels: Range<usize>,
    input: Address,
    panels: Panels,
    weights: Address,
    sink: Sink,
    scratch: Address,
}

/// A few rows times one slice of one panel.
struct Block<'a> {
    table: *const TapRows,
    runs: &'a [Run],
    /// A run is left out if every row points here.
    skipped: Option<*const f32>,
    /// The group's first channel in the input.
    input_channel: usize,
    /// The panel's first row.
    weights: *const f32,
    lookahead: Lookahead,
    /// What the sums are added to, and its stride: the bias, or the sums of earlier slices.
    addend: (*const f32, usize),
    /// Where the sums go, unless this is the last slice.
    partial: Option<*mut f32>,
    output_pixels: *const usize,
    /// The panel's channels in the output.
    channels: Range<usize>,
    sink: &'a Sink,
}

/// One panel of one group.
struct Columns {
    /// Its first row of weights.
    weights: *const f32,
    /// Where the head's last panel ends.
    end: *const f32,
    width: usize,
    /// The group's first channel in the input.
    input_channel: usize,
    /// Its channels in the output.
    channels: Range<usize>,
    /// In whole vectors.
    bias: *const f32,
}

impl Task<'_> {
    /// # Safety
    /// The head must have that panel.
    #[inline(always)]
    unsafe fn columns<S: Isa>(&self, simd: S, panel: usize) -> Columns {
        let (geometry, panels) = (&self.layer.plan.geometry, self.panels);
        let group = panel / panels.count;
        let Panel { start, width, filters } = panels.get(panel % panels.count);
        let (channel, bias) = (group * panels.filters + start, self.scratch.at(0));
        for at in (0..filters).step_by(S::LANES) {
            // SAFETY: these channels exist, and the plan has room for a panel's bias.
            unsafe { simd.store(bias.add(at), self.sink.bias(simd, channel + at, filters - at)) };
        }
        let rows = geometry.taps() * geometry.channels;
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
/// The head must have that panel, and the scratch memory must hold the task's tables.
#[simd]
unsafe fn multiply<S: Isa>(simd: S, task: &Task, panel: usize) {
    let DirectPlan { geometry, partial_at, skips_padding, .. } = &task.layer.plan;
    // SAFETY: the caller's promise.
    let Columns { weights, end, width, input_channel, channels, bias } =
        unsafe { task.columns(simd, panel) };
    let panel_rows = geometry.taps() * geometry.channels;
    let (slices, blocks) = (&task.phase.slices, row_blocks(task.pixels.len()));
    for (i, runs) in slices.iter().enumerate() {
        let next_row = slices.get(i + 1).map_or(panel_rows, |next| next[0].weight_row);
        let left = weights.wrapping_add(next_row * width)..end;
        let depth = runs.iter().map(|run| run.depth).sum();
        let mut block = Block {
            table: task.table(0),
            runs,
            skipped: skips_padding.then_some(task.layer.zeros.as_ptr()),
            input_channel,
            weights,
            lookahead: Lookahead::new(left, depth, width, blocks.len()),
            addend: (bias, 0),
            partial: None,
            output_pixels: task.output_pixels(),
            channels: channels.clone(),
            sink: &task.sink,
        };
        for (number, rows) in blocks.clone().enumerate() {
            let partial = task.scratch.at(partial_at + rows.start * width);
            block.addend = if i == 0 { (bias, 0) } else { (partial.cast_const(), width) };
            block.partial = (i + 1 < slices.len()).then_some(partial);
            block.table = task.table(number);
            block.output_pixels = task.output_pixels().wrapping_add(rows.start);
            // SAFETY: `write_tables` has filled in these rows, with pointers to whole runs.
            unsafe {
                with_block_size!(S, rows.len(), width / S::LANES, multiply_block(simd, &mut block));
            }
        }
    }
}

/// # Safety
/// The block's tables must be filled in for `R` rows, and its panel must be `V` vectors wide.
#[simd]
#[inline(never)]
unsafe fn multiply_block<S: Isa, const R: usize, const V: usize>(simd: S, block: &mut Block) {
    let (sink, channels) = (*block.sink, block.channels.clone());

    // SAFETY: the caller's promise, and the sizes that `Direct::new` has asserted.
    unsafe {
        let pixels = block.output_pixels.cast::<[usize; R]>();
        if block.partial.is_none() {
            sink.prefetch_block::<S, R, V>(|row| (*pixels)[row], channels.start);
        }
        let mut sums = [[simd.splat(0.0); V]; R];
        let mut lookahead = block.lookahead;
        for run in block.runs {
            let mut rows = block.table.add(run.tap).cast::<[*const f32; R]>().read();
            if block.skipped.is_some_and(|zeros| rows == [zeros; R]) {
                continue;
            }
            rows.iter_mut().for_each(|row| *row = row.add(block.input_channel + run.start));
            let weights = block.weights.add(run.weight_row * V * S::LANES);
            accumulate(simd, &mut sums, rows, weights, run.depth, &mut lookahead, None);
        }
        block.lookahead = lookahead;

        // Adding slices together, rather than running on, also keeps the rounding error down.
        let (addend, stride) = block.addend;
        for (row, sums) in sums.iter_mut().enumerate() {
            for (v, sum) in sums.iter_mut().enumerate() {
                *sum += simd.load(addend.add(row * stride + v * S::LANES));
            }
        }
        if let Some(partial) = block.partial {
            for (i, &sum) in sums.as_flattened().iter().enumerate() {
                simd.store(partial.add(i * S::LANES), sum);
            }
            return;
        }
        sink.emit_block(simd, &mut sums, R, |row| (*pixels)[row], &channels);
        if sink.has_costly_activation() {
            // The pixels of a transposed layer's phase are not neighbours.
            let together = if (*pixels)[R - 1] - (*pixels)[0] == R - 1 { R } else { 1 };
            for &pixel in (*pixels).iter().step_by(together) {
                sink.activate_stored(simd, pixel, 1, together, channels.clone());
            }
        }
    }
}
