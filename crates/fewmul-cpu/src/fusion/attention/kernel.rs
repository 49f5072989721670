//! A task takes a few queries of one head. Its worker packs that head's keys and values, unless it has them already.

#![allow(unsafe_code)]

use std::{f32::consts::LOG2_E, ops::Range};

use fewmul_compiler::view::View;
use fewmul_macros::simd;

use crate::{
    cost::{FLOAT, Machine},
    epilogue::decay,
    gemm::{
        Fp32, Lookahead, MAX_MR, Panels, ScratchBlock,
        pack::{PanelRows, Strides, rearrange},
        row_blocks, scratch_block, with_block_size,
    },
    isa::{Floats, LINE, Mask, Simd, with_simd},
    runtime::{
        Address, Frame, Kernel, ScratchParts, TAG_BYTES, TaggedScratch, matrix_offset, share,
    },
};

/// The most queries of a task.
const MOST_ROWS: usize = 8 * MAX_MR;
/// The keys whose values are summed at a time. A second level of sums keeps the rounding error small.
const SLICE: usize = 512;
/// The vectors that go through the exponential together.
const TOGETHER: usize = 4;

/// Attention, apart from its operands.
#[derive(Clone, Debug)]
pub struct AttentionPlan {
    /// The heads of the whole batch.
    pub matrices: usize,
    pub queries: usize,
    /// The columns of the two products.
    pub keys: Panels,
    pub values: Panels,
    /// The length of a query and of a key.
    pub depth: usize,
    /// The tasks of a head, and the most queries that one has.
    blocks: usize,
    pub rows: usize,
    /// The packed keys and values, the scores, and the sums of each slice.
    scratch: ScratchParts<4>,
}

impl AttentionPlan {
    pub fn new([matrices, queries, keys, depth, width]: [usize; 5], machine: &Machine) -> Self {
        let [keys, values] = [keys, width].map(|count| Panels::new(count, machine.registers));
        let fitting = (machine.private_cache / 4.0 / (FLOAT * keys.padded() as f64)) as usize;
        let blocks = queries.div_ceil(fitting.clamp(2 * MAX_MR, MOST_ROWS));
        let blocks =
            blocks.max((2 * machine.threads).div_ceil(matrices)).min(queries.div_ceil(MAX_MR));
        let rows = queries.div_ceil(MAX_MR).div_ceil(blocks) * MAX_MR;
        let floats = [
            depth * keys.padded(),
            keys.filters * values.padded(),
            rows * Self::score_stride(keys),
            keys.filters.div_ceil(SLICE) * rows * values.padded(),
        ];
        let scratch = ScratchParts::new(floats.map(|count| count * size_of::<f32>()));
        Self { matrices, queries, keys, values, depth, blocks, rows, scratch }
    }

    fn score_stride(keys: Panels) -> usize {
        keys.filters.next_multiple_of(LINE)
    }

    pub fn tasks(&self) -> usize {
        self.matrices * self.blocks
    }

    pub fn scratch_bytes(&self) -> usize {
        TAG_BYTES + self.scratch.bytes()
    }
}

/// All have the same leading axes. Only the keys and the values may have gaps in their rows.
pub struct Operands {
    /// `[query, depth]`
    pub queries: View,
    /// `[depth, key]`
    pub keys: View,
    /// `[key, column]`
    pub values: View,
    /// `[query, key]`
    pub mask: Option<View>,
    /// `[query, column]`
    pub output: View,
}

/// An [`AttentionPlan`] with its operands.
pub struct AttentionKernel {
    plan: AttentionPlan,
    scale: f32,
    operands: Operands,
}

impl AttentionKernel {
    pub fn new(plan: AttentionPlan, scale: f32, operands: Operands) -> Self {
        let Operands { queries, keys, values, mask, output } = &operands;
        let (batch, last) = (&output.shape[..output.shape.len() - 2], output.shape.len() - 1);
        let has = |view: &View, sizes: [usize; 2]| view.shape == [batch, &sizes].concat();
        let has_rows =
            |view: &View, columns| has(view, [plan.queries, columns]) && view.is_unit(last);
        assert_eq!(batch.iter().product::<usize>(), plan.matrices);
        assert!(has_rows(queries, plan.depth) && has_rows(output, plan.values.filters));
        assert!(
            has(keys, [plan.depth, plan.keys.filters])
                && has(values, [plan.keys.filters, plan.values.filters])
        );
        assert!(mask.iter().all(|mask| has_rows(mask, plan.keys.filters)));
        Self { plan, scale, operands }
    }
}

/// One matrix of an operand.
#[derive(Clone, Copy)]
struct Matrix {
    start: Address,
    /// The distances down and across.
    strides: [isize; 2],
}

impl Matrix {
    fn of(view: &View, start: Address, index: usize) -> Self {
        let strides = *view.strides.last_chunk().expect("it has two axes");
        Self { start: Address(start.at_signed(matrix_offset(view, index))), strides }
    }

    #[inline(always)]
    fn row(&self, row: usize) -> *mut f32 {
        self.start.at_signed(row as isize * self.strides[0])
    }
}

impl Kernel for AttentionKernel {
    fn views(&self) -> Vec<&View> {
        let Operands { queries, keys, values, mask, output } = &self.operands;
        [queries, keys, values, output].into_iter().chain(mask).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.plan.scratch_bytes()
    }

    fn run(&self, frame: &Frame) {
        let (plan, isa, scratch) = (&self.plan, frame.isa, TaggedScratch::new(frame, self));
        let Operands { queries, keys, values, mask, output } = &self.operands;
        let inputs = [queries, keys, values].map(|view| (view, frame.read(view)));
        let (mask, result) =
            (mask.as_ref().map(|view| (view, frame.read(view))), frame.write(output));
        frame.team.run(plan.tasks(), |index, worker| {
            let (head, blocks) = (
                index / plan.blocks,
                share(plan.queries.div_ceil(MAX_MR), plan.blocks, index % plan.blocks),
            );
            let rows = blocks.start * MAX_MR..plan.queries.min(blocks.end * MAX_MR);
            let matrix = |(view, start)| Matrix::of(view, start, head);
            let ([queries, keys, values], mask) = (inputs.map(matrix), mask.map(matrix));
            let parts @ [packed_keys, packed_values, ..] =
                plan.scratch.at(scratch.of(worker)).map(<*mut u8>::cast::<f32>);
            // SAFETY: `new` has asserted the sizes. The scratch memory is this worker's, and the rows this task's.
            with_simd!(isa, simd => unsafe {
                if scratch.replace(worker, head) != Some(head) {
                    pack(simd, keys, plan.depth, plan.keys, packed_keys);
                    pack(simd, values, plan.keys.filters, plan.values, packed_values);
                }
                attend(simd, self, (queries, mask, matrix((output, result))), rows, parts);
            });
        });
    }
}

/// # Safety
/// `source` must have `k` rows of the panels' columns, and `target` room for the panels.
unsafe fn pack<S: Simd>(simd: S, source: Matrix, k: usize, panels: Panels, target: *mut f32) {
    let [by_channel, by_filter] = source.strides;
    for panel in (0..panels.count).map(|index| panels.get(index)) {
        let from = Address(source.start.at_signed(panel.start as isize * by_filter));
        let to = PanelRows { start: Address(target.wrapping_add(panel.start * k)), stride: 0 };
        // SAFETY: the source has this panel's columns, and the target its rows.
        unsafe {
            rearrange(
                simd,
                Strides { taps: 1, by_filter, by_channel, by_tap: 0 },
                panel,
                k,
                from,
                to,
            )
        };
    }
}

/// Multiplies so many `rows` of inputs by a `part` of the `k` rows of each of the packed panels.
///
/// # Safety
/// The inputs must have that part of each row, and the sums those rows of the panels' padded width.
#[inline(always)]
unsafe fn multiply<S: Simd>(
    simd: S,
    (inputs, input_stride, rows): (*const f32, usize, usize),
    (packed, panels, k): (*const f32, Panels, usize),
    part: Range<usize>,
    (sums, sum_stride): (*mut f32, usize),
) {
    for panel in (0..panels.count).map(|index| panels.get(index)) {
        let weights = packed.wrapping_add(panel.start * k + part.start * panel.width);
        let lookahead = Lookahead::new(weights..weights, 0, 0, 1);
        for block in row_blocks(rows) {
            let inputs = inputs
                .wrapping_add(block.start.wrapping_mul(input_stride).wrapping_add(part.start));
            let sums = sums.wrapping_add(block.start * sum_stride + panel.start);
            let own = &mut ScratchBlock {
                inputs,
                next_inputs: inputs,
                input_stride,
                weights,
                kc: part.len(),
                sums,
                sum_stride,
                lookahead,
            };
            // SAFETY: the inputs and the sums have this block's rows, and the panel that part.
            unsafe {
                with_block_size!(
                    S,
                    block.len(),
                    panel.width / S::LANES,
                    scratch_block[Fp32](simd, own)
                )
            };
        }
    }
}

/// Computes and stores these `rows` of one head.
///
/// # Safety
/// The matrices must be that head's, and the parts of the scratch memory must start with its packed keys and values.
#[simd]
unsafe fn attend<S: Simd>(
    simd: S,
    AttentionKernel { plan, scale, .. }: &AttentionKernel,
    (queries, mask, output): (Matrix, Option<Matrix>, Matrix),
    rows: Range<usize>,
    [keys, values, scores, sums]: [*mut f32; 4],
) {
    let (count, length, stride) =
        (rows.len(), plan.keys.filters, AttentionPlan::score_stride(plan.keys));
    let (columns, padded, slices) =
        (plan.values.filters, plan.values.padded(), length.div_ceil(SLICE));
    // SAFETY: the operands have these rows, and the scratch memory room for them.
    unsafe {
        let inputs = (queries.row(rows.start).cast_const(), queries.strides[0] as usize, count);
        multiply(simd, inputs, (keys, plan.keys, plan.depth), 0..plan.depth, (scores, stride));
        for i in 0..count {
            let mask = mask.map(|mask| mask.row(rows.start + i).cast_const());
            softmax(simd, scores.add(i * stride), length, *scale, mask);
        }
        for slice in 0..slices {
            let (part, sums) =
                (slice * SLICE..length.min((slice + 1) * SLICE), sums.add(slice * count * padded));
            multiply(
                simd,
                (scores, stride, count),
                (values, plan.values, length),
                part,
                (sums, padded),
            );
        }
        for i in 0..count {
            for column in (0..columns).step_by(S::LANES) {
                let mut sum = simd.splat(0.0);
                for slice in 0..slices {
                    sum += simd.load(sums.add((slice * count + i) * padded + column));
                }
                simd.store_up_to(output.row(rows.start + i).add(column), columns - column, sum);
            }
        }
    }
}

/// Turns a row of scores into its softmax.
///
/// # Safety
/// The row must have `length` scores in whole vectors, and the mask `length` floats.
#[inline(always)]
unsafe fn softmax<S: Simd>(
    simd: S,
    row: *mut f32,
    length: usize,
    scale: f32,
    mask: Option<*const f32>,
) {
    let (lowest, whole, vectors) =
        (simd.splat(f32::NEG_INFINITY), length / S::LANES, length.div_ceil(S::LANES));
    // SAFETY: the row has these vectors, and the mask is read up to its length.
    unsafe {
        // A NaN may hide from the maximum, but not from the sum.
        let mut peak = lowest;
        macro_rules! scaled {
            ($vector:expr, $lanes:expr) => {{
                let score = simd.load(row.add($vector * S::LANES)) * scale;
                match mask {
                    Some(mask) => score + simd.load_up_to(mask.add($vector * S::LANES), $lanes),
                    None => score,
                }
            }};
        }
        for vector in 0..whole {
            let score = scaled!(vector, S::LANES);
            simd.store(row.add(vector * S::LANES), score);
            peak = peak.max(score);
        }
        if whole < vectors {
            let is_inside = simd.each_lane(|i| i as f32).simd_lt((length % S::LANES) as f32);
            let score = is_inside.select(scaled!(whole, length % S::LANES), lowest);
            simd.store(row.add(whole * S::LANES), score);
            peak = peak.max(score);
        }
        let (peak, mut total) = (peak.reduce_max(), simd.splat(0.0));
        macro_rules! exponentiate {
            ($first:expr, $count:expr) => {{
                let mut lot = [lowest; $count];
                for (i, score) in lot.iter_mut().enumerate() {
                    *score = (simd.load(row.add(($first + i) * S::LANES)) - peak) * LOG2_E;
                }
                let mut sum = simd.splat(-0.0);
                for (i, power) in decay(simd, lot).into_iter().enumerate() {
                    simd.store(row.add(($first + i) * S::LANES), power);
                    sum += power;
                }
                total += sum;
            }};
        }
        for first in (0..vectors - vectors % TOGETHER).step_by(TOGETHER) {
            exponentiate!(first, TOGETHER);
        }
        for vector in vectors - vectors % TOGETHER..vectors {
            exponentiate!(vector, 1);
        }
        // Dividing the second product's sums would be cheaper, but they could overflow.
        let factor = total.reduce_sum().recip();
        for place in (0..vectors).map(|vector| row.add(vector * S::LANES)) {
            simd.store(place, simd.load(place) * factor);
        }
    }
}
