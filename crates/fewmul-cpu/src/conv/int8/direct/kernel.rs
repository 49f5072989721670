//! Runs a direct int8 layer. A task is a group of rows and a block of filters.

use std::{ops::Range, slice};

use fewmul_compiler::{geometry::Geometry, view::View};
use fewmul_macros::simd;

use super::gather::{Gathering, Phase, gather};
use crate::{
    conv::int8::weights::{Block, Matrix, operand, packed_range},
    epilogue::{BLOCK_FILTERS, ByteRuns, Int8Output, Int8Writer, Pixels, SumBlock, store_sums},
    gemm::{IntegerFormat, IntegerGemm, Lane, MAX_MR, Split, WeightPrefetch},
    isa::{LINE_BYTES, Simd, with_simd},
    runtime::{Address, ByteSource, Frame, Kernel, NhwcView, ScratchParts, TAG_BYTES, assert_flat},
};

/// The size of a slice of one panel, which stays in the first-level cache while the rows pass.
pub const KC_BYTES: usize = 16 << 10;

/// A direct layer, apart from its operands.
pub struct Plan {
    format: IntegerFormat,
    geometry: Geometry,
    phases: Vec<(Phase, Matrix)>,
    lane_bytes: usize,
    weight_bytes: usize,
    /// How each phase of each group is cut.
    split: Split,
    /// The bytes from one gathered row to the next.
    row_bytes: usize,
    /// The output stage's runs, the pixels, the sums, a slice of widened weights, and the rows.
    scratch: ScratchParts<5>,
}

impl Plan {
    pub fn new(
        format: IntegerFormat,
        geometry: Geometry,
        phases: Vec<(Phase, Matrix)>,
        [lane_bytes, weight_bytes]: [usize; 2],
        split: Split,
    ) -> Self {
        let rows = phases.iter().map(|(phase, _)| split.most_rows(phase.rows())).max().unwrap_or(0);
        let depth = phases.iter().map(|(_, matrix)| matrix.depth).max().unwrap_or(0);
        let vector_bytes = size_of::<Lane>() * format.isa().isa().registers().lanes;
        let row_bytes = (depth * size_of::<Lane>()).next_multiple_of(vector_bytes) + vector_bytes;
        let scratch = ScratchParts::new([
            size_of::<ByteRuns>(),
            rows * size_of::<usize>(),
            rows.next_multiple_of(4) * BLOCK_FILTERS * size_of::<i32>(),
            KC_BYTES,
            rows * row_bytes,
        ]);
        Self { format, geometry, phases, lane_bytes, weight_bytes, split, row_bytes, scratch }
    }

    pub fn scratch_bytes(&self) -> usize {
        TAG_BYTES + self.scratch.bytes()
    }
}

/// A [`Plan`] with its operands.
pub struct DirectKernel {
    plan: Plan,
    input: NhwcView,
    weights: View,
    output: Int8Output,
}

impl DirectKernel {
    pub fn new(plan: Plan, input: NhwcView, weights: View, output: Int8Output) -> Self {
        let geometry = &plan.geometry;
        input.assert_size(geometry.input_pixels(), geometry.groups * geometry.channels);
        assert_flat(&weights, plan.weight_bytes);
        output.assert_size(geometry.output_pixels(), geometry.groups * geometry.filters, false);
        Self { plan, input, weights, output }
    }
}

impl Kernel for DirectKernel {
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
        let Plan { format, geometry, phases, split, .. } = &self.plan;
        let (source, weights) = (ByteSource::new(frame, &self.input), frame.read(&self.weights));
        let (writer, blocks) = (self.output.bind(frame), phases[0].1.blocks.count);
        let each = phases.len() * geometry.groups;
        let all = Split { groups: split.groups * each, parts: split.parts.min(blocks) };
        all.run(frame, self, blocks, |group, block, scratch, is_loaded| {
            let ((phase, matrix), set) = (&phases[group % each / geometry.groups], group % geometry.groups);
            let task = Task {
                plan: &self.plan,
                phase,
                depth: matrix.depth,
                rows: split.group(phase.rows(), group / each),
                channels: set * geometry.channels..(set + 1) * geometry.channels,
                block: matrix.block(weights, set, block),
                weights_end: packed_range(weights, &self.weights).end,
                source: (!is_loaded).then_some(source),
            };
            if !task.rows.is_empty() {
                // SAFETY: `new` has asserted the sizes, and each task has rows and filters of its own.
                with_simd!(format.isa().isa(), simd => unsafe { run_task(simd, &task, &writer, scratch.cast()) });
            }
        });
    }
}

struct Task<'a> {
    plan: &'a Plan,
    phase: &'a Phase,
    depth: usize,
    rows: Range<usize>,
    channels: Range<usize>,
    block: Block,
    weights_end: *const u8,
    /// The input, unless the scratch memory has these rows already.
    source: Option<ByteSource>,
}

/// # Safety
/// The task must be one of its plan's, on operands of the plan's sizes, and `scratch` this worker's.
#[simd]
unsafe fn run_task<S: Simd>(simd: S, task: &Task, writer: &Int8Writer, scratch: Address<u8>) {
    let (&Task { plan, depth, block, .. }, rows) = (task, task.rows.len());
    let (format, [runs, pixels, sums, widened, gathered]) = (plan.format, plan.scratch.at(scratch));
    let (runs, sums, pixels) =
        (runs.cast::<ByteRuns>(), sums.cast::<i32>(), pixels.cast::<usize>());
    // SAFETY: the scratch memory has each part for the most rows, and the block has `depth` rows of each panel.
    unsafe {
        if let Some(source) = task.source {
            let job = Gathering {
                phase: task.phase,
                rows: task.rows.clone(),
                source,
                channels: task.channels.clone(),
                zero_point: writer.input_zero_point,
                target: gathered,
                target_stride: plan.row_bytes,
                pixels: slice::from_raw_parts_mut(pixels, rows),
            };
            if format.is_quads() {
                gather::<S, 1>(simd, job)
            } else {
                gather::<S, 2>(simd, job)
            };
        }
        let pixels = match plan.phases.len() {
            1 => Pixels::From(task.rows.start),
            _ => Pixels::Listed(slice::from_raw_parts(pixels, rows)),
        };
        writer.prefetch(pixels, rows, block.channel);

        let (panel_width, mut packed) = (S::MAX_NR * S::LANES, block.panels);
        let slices = depth.div_ceil(KC_BYTES / (size_of::<Lane>() * panel_width)).max(1);
        let most_kc = depth.div_ceil(slices).next_multiple_of(4);
        for column in (0..block.width).step_by(panel_width) {
            let vectors = panel_width.min(block.width - column) / S::LANES;
            for slice in 0..slices {
                let (k, kc) = (slice * most_kc, most_kc.min(depth.saturating_sub(slice * most_kc)));
                let weights =
                    operand(simd, format, plan.lane_bytes, (packed, kc * vectors), widened.cast());
                let bytes = kc * vectors * S::LANES * plan.lane_bytes;
                packed = packed.add(bytes);
                let mut ahead = WeightPrefetch::new(
                    packed..task.weights_end,
                    bytes + LINE_BYTES,
                    rows.div_ceil(MAX_MR),
                );
                let gemm = IntegerGemm {
                    inputs: gathered.cast::<Lane>().wrapping_add(k),
                    input_stride: plan.row_bytes / size_of::<Lane>(),
                    rows,
                    weights,
                    kc,
                    vectors,
                    sums: sums.add(column),
                    sum_stride: block.width,
                    accumulates: slice > 0,
                };
                gemm.run(simd, format, &mut ahead);
            }
        }
        let Block { channel, filters, weight_sums, .. } = block;
        let input_shift = if format.is_quads() && S::HAS_SIGNED_QUADS { 128 } else { 0 };
        store_sums(
            simd,
            writer,
            &SumBlock { sums, rows, pixels, channel, filters, weight_sums, input_shift },
            &mut *runs,
        );
    }
}
