//! Direct convolution as an indirect matrix product. It also serves 1×1, transposed and dense layers.
//!
//! A task takes a chunk of output pixels and writes down, for each tap, where each pixel's input
//! lies. Padding points at a row of zeros. It then passes panels of weights over that table.

mod phase;

use std::ops::Range;

use fearless_simd_macros::simd;
use fewmul_ir::ops::Axis;

use self::phase::{Phase, Run};
use super::{
    Address, Frame, Kernel, Scratch,
    epilogue::{Epilogue, Sink},
    multiply::{Lookahead, Panel, Panels, ROWS, accumulate, row_blocks, with_block_size},
    share,
    simd::Isa,
};
use crate::{
    buffer::LINE,
    geometry::Geometry,
    level::with_simd,
    view::{Pixels, View},
};

/// How a direct layer is cut into tasks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DirectSchedule {
    /// The parts that each phase's pixels are cut into.
    pub chunks: usize,
    /// Whether a task takes one panel rather than all. Threads then share out the weights.
    pub split_panels: bool,
    /// The most rows of a panel that pass over a chunk at a time.
    pub slice_depth: usize,
}

/// One tap's input for each row of a block.
type TapRows = [*const f32; ROWS];

/// A direct layer, apart from its operands.
#[derive(Clone, Debug)]
pub struct DirectPlan {
    geometry: Geometry,
    panels: Panels,
    schedule: DirectSchedule,
    phases: Vec<Phase>,
    /// Where the tables start in a worker's scratch memory, after the partial sums.
    pixels_at: usize,
    table_at: usize,
    patches_at: usize,
    scratch: Scratch,
}

impl DirectPlan {
    pub fn new(mut geometry: Geometry, panels: Panels, schedule: DirectSchedule) -> Self {
        if geometry.is_pointwise() {
            let pixels = geometry.output_pixels();
            geometry.axes =
                [Axis::UNIT, Axis::UNIT, Axis { size: pixels, windows: pixels, ..Axis::UNIT }];
            geometry.batch = 1;
        }
        let phases = Phase::all(&geometry, schedule.slice_depth);
        let most = |size: fn(&Phase) -> usize| phases.iter().map(size).max().unwrap_or(0);
        let rows = most(|phase| phase.pixels).div_ceil(schedule.chunks).next_multiple_of(ROWS);
        let words =
            |count: usize| (count * size_of::<usize>() / size_of::<f32>()).next_multiple_of(LINE);
        let pixels_at =
            if most(|phase| phase.slices.len()) > 1 { rows * panels.widest() } else { 0 };
        let table_at = pixels_at + words(rows);
        let patches_at = table_at + words(rows * most(|phase| phase.taps.len()));
        let patches =
            if geometry.merges_taps() { rows * geometry.taps() * geometry.channels } else { 0 };
        let scratch = Scratch { private: patches_at + patches, shared: 0 };
        Self { geometry, panels, schedule, phases, pixels_at, table_at, patches_at, scratch }
    }

    pub fn scratch(&self) -> Scratch {
        self.scratch
    }
}

pub struct Direct {
    plan: DirectPlan,
    input: Pixels,
    /// `[group][panel][tap][channel][filter]`.
    weights: View,
    epilogue: Epilogue,
    zeros: Vec<f32>,
}

impl Direct {
    pub fn new(plan: DirectPlan, input: Pixels, weights: View, epilogue: Epilogue) -> Self {
        let g = &plan.geometry;
        input.assert_size(g.input_pixels(), g.groups * g.channels);
        epilogue.assert_size(g.output_pixels(), g.output_pixels(), g.groups * g.filters);
        assert_eq!(plan.panels.filters, g.filters);
        assert_eq!(weights.shape, [g.groups * plan.panels.padded() * g.taps() * g.channels]);
        assert!(!g.merges_taps() || input.stride == g.channels);
        let zeros =
            vec![0.0; g.channels * if g.merges_taps() { g.axes[2].kernel } else { g.groups }];
        Self { plan, input, weights, epilogue, zeros }
    }
}

impl Kernel for Direct {
    fn views(&self) -> Vec<&View> {
        [&self.input.view, &self.weights].into_iter().chain(self.epilogue.views()).collect()
    }

    fn scratch(&self) -> Scratch {
        self.plan.scratch
    }

    fn run(&self, frame: &Frame) {
        let DirectPlan { geometry, panels, schedule, phases, .. } = &self.plan;
        let (input, weights) = (frame.read(&self.input.view), frame.read(&self.weights));
        let (sink, scratch, level) = (self.epilogue.bind(frame), frame.scratch(self), frame.level);
        let all_panels = geometry.groups * panels.count;
        let parts = if schedule.split_panels { all_panels } else { 1 };
        // The phases of a chunk read the same inputs, so they run one after another.
        frame.team.run(parts * schedule.chunks * phases.len(), |index, worker| {
            let (phase, index) = (&phases[index % phases.len()], index / phases.len());
            // Whole blocks go to each chunk, so that only the last has short ones.
            let blocks =
                share(phase.pixels.div_ceil(ROWS), schedule.chunks, index % schedule.chunks);
            let pixels = blocks.start * ROWS..phase.pixels.min(blocks.end * ROWS);
            if pixels.is_empty() {
                return;
            }
            let scratch = scratch.private(worker);
            let task = Task { layer: self, phase, pixels, input, weights, sink, scratch };
            task.write_tables();
            let panels = share(all_panels, parts, index / schedule.chunks);
            with_simd!(level, simd => multiply(simd, &task, panels));
        });
    }
}

/// One chunk of one phase.
struct Task<'a> {
    layer: &'a Direct,
    phase: &'a Phase,
    pixels: Range<usize>,
    input: Address,
    weights: Address,
    sink: Sink,
    scratch: Address,
}

impl Task<'_> {
    /// For each row, its pixel in the output.
    fn output_pixels(&self) -> *mut usize {
        self.scratch.at(self.layer.plan.pixels_at).cast()
    }

    /// For each block of rows, one entry for each tap.
    fn table(&self, block: usize) -> *mut TapRows {
        self.scratch
            .at(self.layer.plan.table_at)
            .cast::<TapRows>()
            .wrapping_add(block * self.phase.taps.len())
    }

    fn write_tables(&self) {
        let Self { layer, phase, .. } = self;
        let geometry = &layer.plan.geometry;
        let (input_sizes, output_sizes) = (geometry.input_sizes(), geometry.output_sizes());
        let stride = layer.input.stride as isize;
        let mut patches = self.scratch.at(layer.plan.patches_at);

        let (mut image, mut at) = (self.pixels.start, [0; 3]);
        for (i, walk) in at.iter_mut().zip(&phase.walks).rev() {
            (*i, image) = (image % walk.count, image / walk.count);
        }
        for (block, rows) in row_blocks(self.pixels.len()).enumerate() {
            for (slot, row) in rows.enumerate() {
                let (mut origin, mut input, mut output, mut interior) =
                    ([0; 3], image as isize, image, true);
                for (axis, walk) in phase.walks.iter().enumerate() {
                    origin[axis] = (at[axis] * walk.input_step) as isize;
                    interior &= walk.interior.contains(&origin[axis]);
                    input =
                        input.wrapping_mul(input_sizes[axis] as isize).wrapping_add(origin[axis]);
                    output = output * output_sizes[axis]
                        + walk.first_output
                        + at[axis] * walk.output_step;
                }
                // SAFETY: the plan has room for the longest chunk's tables, in this worker's own memory.
                unsafe { self.output_pixels().add(row).write(output) };
                for (i, tap) in phase.taps.iter().enumerate() {
                    let mut source = self
                        .input
                        .at_signed(input.wrapping_add(tap.distance).wrapping_mul(stride))
                        .cast_const();
                    if !interior {
                        let position = std::array::from_fn(|axis| origin[axis] + tap.offsets[axis]);
                        source = self.near_edge(source, position, &mut patches);
                    }
                    // SAFETY: as above.
                    unsafe {
                        self.table(block).add(i).cast::<*const f32>().add(slot).write(source)
                    };
                }

                image += 1;
                for (i, walk) in at.iter_mut().zip(&phase.walks).rev() {
                    *i += 1;
                    if *i < walk.count {
                        image -= 1;
                        break;
                    }
                    *i = 0;
                }
            }
        }
    }

    /// What to read for a tap at `position`, which would be `source` if there were no edges. A
    /// merged run that is partly outside is copied to `patches`.
    fn near_edge(
        &self,
        source: *const f32,
        position: [isize; 3],
        patches: &mut *mut f32,
    ) -> *const f32 {
        let geometry = &self.layer.plan.geometry;
        let [depth, height, width] = geometry.input_sizes().map(|size| size as isize);
        let [z, y, x] = position;
        let length = if geometry.merges_taps() { geometry.axes[2].kernel as isize } else { 1 };
        let inside = (-x).max(0)..(width - x).min(length);
        if inside.is_empty() || !(0..depth).contains(&z) || !(0..height).contains(&y) {
            return self.layer.zeros.as_ptr();
        }
        if inside == (0..length) {
            return source;
        }
        let [start, end, length] =
            [inside.start, inside.end, length].map(|n| n as usize * geometry.channels);
        let patch = *patches;
        // SAFETY: the plan has room for every run of the chunk, and `start..end` is in the input.
        unsafe {
            patch.write_bytes(0, length);
            patch.add(start).copy_from_nonoverlapping(source.wrapping_add(start), end - start);
            *patches = patch.add(length);
        }
        patch
    }
}

/// A few rows times one slice of one panel.
struct Block<'a> {
    table: *const TapRows,
    runs: &'a [Run],
    /// The group's first channel in the input.
    input_channel: usize,
    /// The panel's first row.
    weights: *const f32,
    lookahead: Lookahead,
    /// The sums of earlier slices.
    partial: *mut f32,
    is_first: bool,
    is_last: bool,
    output_pixels: *const usize,
    /// The panel's channels in the output.
    channels: Range<usize>,
    sink: &'a Sink,
}

#[simd]
fn multiply<S: Isa>(simd: S, task: &Task, panels: Range<usize>) {
    let DirectPlan { geometry, panels: cut, .. } = &task.layer.plan;
    let panel_rows = geometry.taps() * geometry.channels;
    let (slices, blocks) = (&task.phase.slices, row_blocks(task.pixels.len()));
    for index in panels {
        let (group, Panel { start, width, filters }) =
            (index / cut.count, cut.get(index % cut.count));
        let weights = task.weights.at((group * cut.padded() + start) * panel_rows);
        let first_channel = group * geometry.filters + start;
        for (i, runs) in slices.iter().enumerate() {
            let next_row = slices.get(i + 1).map_or(panel_rows, |next| next[0].weight_row);
            let mut block = Block {
                table: task.table(0),
                runs,
                input_channel: group * geometry.channels,
                weights,
                lookahead: Lookahead::new(
                    weights.wrapping_add(next_row * width),
                    width,
                    blocks.len(),
                ),
                partial: task.scratch.at(0),
                is_first: i == 0,
                is_last: i + 1 == slices.len(),
                output_pixels: task.output_pixels(),
                channels: first_channel..first_channel + filters,
                sink: &task.sink,
            };
            for (number, rows) in blocks.clone().enumerate() {
                block.table = task.table(number);
                block.partial = task.scratch.at(rows.start * width);
                block.output_pixels = task.output_pixels().wrapping_add(rows.start);
                // SAFETY: `write_tables` has filled in these rows, with pointers to whole runs.
                unsafe {
                    with_block_size!(
                        S,
                        rows.len(),
                        width / S::LANES,
                        multiply_block(simd, &mut block)
                    )
                };
            }
        }
    }
}

/// # Safety
/// The block's tables must be filled in for `R` rows, and its panel must be `V` vectors wide.
#[simd]
#[inline(never)]
unsafe fn multiply_block<S: Isa, const R: usize, const V: usize>(simd: S, block: &mut Block) {
    let (sink, channel, count) = (*block.sink, block.channels.start, block.channels.len());
    let partial = |row: usize, v: usize| block.partial.wrapping_add((row * V + v) * S::LANES);
    // SAFETY: the caller's promise, and the sizes that `Direct::new` has asserted.
    unsafe {
        let pixels = block.output_pixels.cast::<[usize; R]>();
        if block.is_last {
            for pixel in *pixels {
                for line in 0..(V * S::LANES).div_ceil(LINE) {
                    sink.prefetch(pixel, channel + line * LINE);
                }
            }
        }
        let mut sums = [[simd.splat(0.0); V]; R];
        let mut lookahead = block.lookahead;
        for run in block.runs {
            let mut rows = block.table.add(run.tap).cast::<[*const f32; R]>().read();
            rows.iter_mut().for_each(|row| *row = row.add(block.input_channel + run.start));
            let weights = block.weights.add(run.weight_row * V * S::LANES);
            accumulate(simd, &mut sums, rows, weights, run.depth, &mut lookahead);
        }
        block.lookahead = lookahead;

        // Adding slices together, rather than running on, also keeps the rounding error down.
        for v in 0..V {
            let available = if v + 1 < V { S::LANES } else { count - v * S::LANES };
            if block.is_first {
                let bias = sink.bias(simd, channel + v * S::LANES, available);
                sums.iter_mut().for_each(|sums| sums[v] += bias);
            } else {
                for (row, sums) in sums.iter_mut().enumerate() {
                    sums[v] += simd.load(partial(row, v));
                }
            }
        }
        if !block.is_last {
            for (row, sums) in sums.iter().enumerate() {
                for (v, &sum) in sums.iter().enumerate() {
                    simd.store(partial(row, v), sum);
                }
            }
            return;
        }
        for (sums, pixel) in sums.iter().zip(*pixels) {
            for (v, &sum) in sums.iter().enumerate() {
                let available = if v + 1 < V { S::LANES } else { count - v * S::LANES };
                sink.emit(simd, sum, pixel, channel + v * S::LANES, available);
            }
        }
        if sink.has_costly_activation() {
            (*pixels)
                .into_iter()
                .for_each(|pixel| sink.activate_stored(simd, pixel, channel, count));
        }
    }
}
