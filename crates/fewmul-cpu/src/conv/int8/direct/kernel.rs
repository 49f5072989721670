//! Runs a direct int8 layer. A task is a group of rows and a block of filters.

use std::{ops::Range, slice};

use fewmul_compiler::geometry::Geometry;
use fewmul_macros::simd;

use super::{
    gather::{Gathering, gather},
    phase::Phase,
};
use crate::{
    conv::int8::{
        kernel::{Int8Kernel, Int8Plan},
        weights::{PackedMatrix, operand},
    },
    epilogue::{BLOCK_FILTERS, ByteRuns, Int8Writer, Pixels, SumBlock, store_sums},
    gemm::{IntegerFormat, IntegerGemm, Lane, MAX_MR, Panels, Split, WeightPrefetch},
    isa::{LINE_BYTES, Simd, with_simd},
    runtime::{Address, ByteSource, Frame, ScratchParts, TAG_BYTES},
};

/// The size of a slice of one panel, which stays in the first-level cache while the rows pass.
pub const KC_BYTES: usize = 16 << 10;

/// The GEMMs of a layer, and where their weights lie.
pub struct Gemms {
    /// Each with the matrices that its rows are multiplied by, one after another along K.
    pub phases: Vec<(Phase, Vec<PackedMatrix>)>,
    pub blocks: Panels,
    pub lane_bytes: usize,
    pub weight_bytes: usize,
}

impl Gemms {
    /// The rows of each, and its lanes along K.
    pub fn sizes(&self) -> impl Iterator<Item = [usize; 2]> {
        self.phases
            .iter()
            .map(|(phase, own)| [phase.rows(), own.iter().map(|matrix| matrix.depth).sum()])
    }
}

/// A direct layer, apart from its operands.
pub struct Plan {
    format: IntegerFormat,
    geometry: Geometry,
    gemms: Gemms,
    /// How each phase of each group is cut.
    split: Split,
    /// The bytes from one gathered row to the next.
    row_bytes: usize,
    /// The output stage's runs, the pixels, the sums, a slice of widened weights, and the rows.
    scratch: ScratchParts<5>,
}

impl Plan {
    pub fn new(format: IntegerFormat, geometry: Geometry, gemms: Gemms, split: Split) -> Self {
        let rows = gemms.sizes().map(|[rows, _]| split.most_rows(rows)).max().unwrap_or(0);
        let depth = gemms.sizes().map(|[_, depth]| depth).max().unwrap_or(0);
        let vector_bytes = size_of::<Lane>() * format.isa().isa().registers().lanes;
        let row_bytes = (depth * size_of::<Lane>()).next_multiple_of(vector_bytes) + vector_bytes;
        let scratch = ScratchParts::new([
            size_of::<ByteRuns>(),
            rows * size_of::<usize>(),
            rows.next_multiple_of(4) * BLOCK_FILTERS * size_of::<i32>(),
            KC_BYTES,
            rows * row_bytes,
        ]);
        Self { format, geometry, gemms, split, row_bytes, scratch }
    }
}

impl Int8Plan for Plan {
    fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    fn weight_bytes(&self) -> usize {
        self.gemms.weight_bytes
    }

    fn scratch_bytes(&self) -> usize {
        TAG_BYTES + self.scratch.bytes()
    }

    fn run(kernel: &Int8Kernel<Self>, frame: &Frame) {
        let plan @ Plan { format, geometry, gemms, split, .. } = kernel.plan();
        let (source, weights, writer) = kernel.bind(frame);
        let (blocks, each) = (gemms.blocks.count, gemms.phases.len() * geometry.groups);
        let all = Split { groups: split.groups * each, parts: split.parts.min(blocks) };
        all.run(frame, kernel, blocks, |group, block, scratch, is_loaded| {
            let ((phase, matrices), set) = (&gemms.phases[group % each / geometry.groups], group % geometry.groups);
            let task = Task {
                plan,
                phase,
                matrices,
                rows: split.group(phase.rows(), group / each),
                block: [set, block],
                weights: weights.clone(),
                source: (!is_loaded).then_some(source),
            };
            if !task.rows.is_empty() {
                // SAFETY: the operands have the plan's sizes, and each task has rows and filters of its own.
                with_simd!(format.isa().isa(), simd => unsafe { run_task(simd, &task, &writer, scratch.cast()) });
            }
        });
    }
}

struct Task<'a> {
    plan: &'a Plan,
    phase: &'a Phase,
    matrices: &'a [PackedMatrix],
    rows: Range<usize>,
    /// The set of filters, and the block of that.
    block: [usize; 2],
    weights: Range<Address<u8>>,
    /// The input, unless the scratch memory has these rows already.
    source: Option<ByteSource>,
}

/// # Safety
/// The task must be one of its plan's, on operands of the plan's sizes, and `scratch` this worker's.
#[simd]
unsafe fn run_task<S: Simd>(simd: S, task: &Task, writer: &Int8Writer, scratch: Address<u8>) {
    let (&Task { plan, block: [set, index], .. }, rows) = (task, task.rows.len());
    let (Geometry { channels, filters: each_set, .. }, own) =
        (plan.geometry, plan.gemms.blocks.get(index));
    let (channel, filters) = (set * each_set + own.start, own.filters);
    let (format, [runs, pixels, sums, widened, gathered]) = (plan.format, plan.scratch.at(scratch));
    let (runs, sums, pixels) =
        (runs.cast::<ByteRuns>(), sums.cast::<i32>(), pixels.cast::<usize>());
    // SAFETY: the scratch memory has each part for the most rows, and a gathered row is as long as the matrices.
    unsafe {
        if let Some(source) = task.source {
            let job = Gathering {
                phase: task.phase,
                rows: task.rows.clone(),
                source,
                channels: set * channels..(set + 1) * channels,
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
        let pixels = match plan.gemms.phases.len() {
            1 => Pixels::From(task.rows.start),
            _ => Pixels::Listed(slice::from_raw_parts(pixels, rows)),
        };
        writer.prefetch(pixels, rows, channel);

        let mut weight_sums = [0i32; BLOCK_FILTERS];
        let mut gemm = IntegerGemm {
            inputs: gathered.cast(),
            input_stride: plan.row_bytes / size_of::<Lane>(),
            rows,
            weights: widened.cast(),
            kc: 0,
            vectors: 0,
            sums,
            sum_stride: own.width,
            accumulates: false,
        };
        for matrix in task.matrices {
            let block = matrix.block(task.weights.start, set, index);
            for at in (0..own.width).step_by(S::LANES) {
                let total = weight_sums.as_mut_ptr().add(at);
                simd.store_ints(
                    total,
                    simd.add32(simd.load_ints(total), simd.load_ints(block.weight_sums.add(at))),
                );
            }
            multiply_block(simd, task, gemm, block.panels, matrix.depth, widened.cast());
            (gemm.inputs, gemm.accumulates) = (gemm.inputs.add(matrix.depth), true);
        }
        if task.matrices.is_empty() {
            sums.write_bytes(0, rows * own.width);
        }
        let weight_sums = weight_sums.as_ptr();
        let input_shift = format.input_shift::<S>();
        store_sums(
            simd,
            writer,
            &SumBlock { sums, rows, pixels, channel, filters, weight_sums, input_shift },
            &mut *runs,
        );
    }
}

/// Runs `whole` for each slice of each panel of the block at `packed`, which is as wide as a row of sums.
///
/// # Safety
/// The inputs and the block must be `depth` lanes long, and `widened` must have room for a slice.
#[inline(always)]
unsafe fn multiply_block<S: Simd>(
    simd: S,
    task: &Task,
    whole: IntegerGemm,
    mut packed: *const u8,
    depth: usize,
    widened: *mut Lane,
) {
    let (format, lane_bytes) = (task.plan.format, task.plan.gemms.lane_bytes);
    let panel_width = S::MAX_NR * S::LANES;
    let slices = depth.div_ceil(KC_BYTES / (size_of::<Lane>() * panel_width)).max(1);
    let most_kc = depth.div_ceil(slices).next_multiple_of(4);
    for column in (0..whole.sum_stride).step_by(panel_width) {
        let vectors = panel_width.min(whole.sum_stride - column) / S::LANES;
        for k in (0..slices).map(|slice| slice * most_kc) {
            let kc = most_kc.min(depth.saturating_sub(k));
            let bytes = kc * vectors * S::LANES * lane_bytes;
            let next = packed.wrapping_add(bytes);
            let mut ahead = WeightPrefetch::new(
                next..task.weights.end.at(0),
                bytes + LINE_BYTES,
                whole.rows.div_ceil(MAX_MR),
            );
            let (inputs, sums) = (whole.inputs.wrapping_add(k), whole.sums.wrapping_add(column));
            // SAFETY: the slice lies within the depth, and the panel within the block.
            unsafe {
                let weights = operand(simd, format, lane_bytes, (packed, kc * vectors), widened);
                let accumulates = whole.accumulates || k > 0;
                IntegerGemm { inputs, weights, kc, vectors, sums, accumulates, ..whole }
                    .run(simd, format, &mut ahead);
            }
            packed = next;
        }
    }
}
