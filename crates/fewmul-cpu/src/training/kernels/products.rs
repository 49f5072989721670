//! Sums products over tiles at each point, transforms the sums back, and adds them to a bucket.

use fewmul_macros::simd;

use super::{Item, Task, plan::PRODUCT_STRIDE};
use crate::{
    conv::winograd::{Coefficients, MOST_POINTS},
    gemm::{MAX_MR, Panels, row_blocks, with_block_size},
    isa::{Floats, LINE, Simd, Vector, prefetch},
};

/// Evaluates to `$pass` for a number of points.
macro_rules! pass_for {
    ($pass:ident, $S:ident, $points:expr) => {
        match $points {
            8 => $pass::<$S, 8>,
            6 => $pass::<$S, 6>,
            4 => $pass::<$S, 4>,
            _ => $pass::<$S, 1>,
        }
    };
}

/// Where an item's sums go.
pub struct Taps {
    /// The first tap of its first channel.
    start: *mut f32,
    /// The rows and the columns of the piece that lie inside the filter.
    counts: [usize; 2],
    /// The points that those rows and columns need.
    points: [usize; 2],
    /// The floats from one row to the next, and the same for the columns and the channels.
    strides: [usize; 3],
    channels: usize,
    width: usize,
}

impl Taps {
    pub fn new(task: &Task, item: &Item) -> Self {
        let plan = &task.layer.plan;
        let ([_, down, across], [tap, channel]) = (plan.geometry.axes, plan.strides);
        let [tall, wide] = item.k_block.region.sides.each_ref().map(|side| side.unit);
        let (top, left) = (item.piece[1] * tall.taps, item.piece[2] * wide.taps);
        let counts = [tall.taps.min(down.kernel - top), wide.taps.min(across.kernel - left)];
        let first = (item.piece[0] * down.kernel + top) * across.kernel + left;
        Self {
            start: task.bucket.at(first * tap + item.channels.start * channel),
            counts,
            points: [tall.points_for(counts[0]), wide.points_for(counts[1])],
            strides: [across.kernel * tap, tap, channel],
            channels: item.channels.len(),
            width: task.n_block.width,
        }
    }

    /// Adds the cache lines of the bucket that these taps touch to `lines`.
    pub fn list(&self, lines: &mut Vec<*const f32>) {
        for (i, j) in (0..self.counts[0]).flat_map(|i| (0..self.counts[1]).map(move |j| (i, j))) {
            for at in (0..self.width).step_by(LINE) {
                let offset = i * self.strides[0] + j * self.strides[1] + at;
                let first = self.start.cast_const().wrapping_add(offset);
                lines.extend((0..self.channels).map(|c| first.wrapping_add(c * self.strides[2])));
            }
        }
    }
}

/// A few channels times a few vectors of filters, at one point.
struct Block<'a> {
    inputs: *const f32,
    gradients: *const f32,
    /// The floats from one tile's gradients to the next's.
    stride: usize,
    tiles: usize,
    products: *mut f32,
    /// The floats from one channel's products to the next's.
    width: usize,
    /// Cache lines to fetch meanwhile. They take turns at an even pace, so that memory is always busy
    /// and never holds the products up. The turn and its step are in units of 2⁻¹⁶ lines.
    wanted: &'a [*const f32],
    turn: usize,
    step: usize,
}

/// The tiles for each line that is fetched.
const UNROLL: usize = 2;

/// Adds an item to the bucket, and fetches the cache lines that are `wanted` next.
///
/// # Safety
/// The scratch memory must hold the item's transformed inputs, and its K block's gradients.
#[simd]
pub unsafe fn add<S: Simd>(simd: S, task: &Task, item: &Item, taps: &Taps, wanted: &[*const f32]) {
    let region = item.k_block.region;
    let [tall, wide] = region.sides.each_ref().map(|side| side.unit);
    let tables = [tall, wide].map(|unit| Coefficients::of(unit.points, unit.taps));
    let (gradients, inputs) = (task.gradients(&item.k_block), task.inputs(&item.k_block));
    let [_, _, column, half] = task.scratch;
    let panels = Panels::new(task.n_block.filters, task.layer.plan.registers);
    let mut calls = Vec::with_capacity(panels.count * LINE.div_ceil(MAX_MR));
    for panel in (0..panels.count).map(|panel| panels.get(panel)) {
        for rows in row_blocks(item.channels.len()) {
            let micro_kernel =
                with_block_size!(S, rows.len(), panel.width / S::LANES, micro_kernel_for[]());
            calls.push((micro_kernel, rows.start, panel.start));
        }
    }
    let tiles = item.k_block.tiles.len();
    let all_calls = taps.points[0] * taps.points[1] * calls.len();
    let turns = all_calls * (tiles / UNROLL);
    // With so few products that memory is the limit, the rest is fetched between the calls.
    let (wanted, rest) = wanted.split_at(wanted.len().min(turns));
    let mut rest = rest.chunks(rest.len().div_ceil(all_calls).max(1));
    let mut block = Block {
        inputs: inputs.start.at(0),
        gradients: gradients.start.at(0),
        stride: gradients.tile_stride,
        tiles,
        products: column.at(0),
        width: taps.width,
        wanted,
        turn: 0,
        step: (wanted.len() << 16) / turns.max(1),
    };
    assert!(turns == 0 || !wanted.is_empty());
    for j in 0..taps.points[1] {
        // A column of one point needs no transform.
        let products = if tall.points == 1 { half.at(j * PRODUCT_STRIDE) } else { column.at(0) };
        for i in 0..taps.points[0] {
            let point = j * tall.points + i;
            for &(micro_kernel, channel, filter) in &calls {
                if let Some(lines) = rest.next() {
                    lines.iter().for_each(|&line| prefetch(line));
                }
                block.inputs = inputs.start.at(point * inputs.point_stride + channel);
                block.gradients = gradients.start.at(point * gradients.point_stride + filter);
                block.products =
                    products.wrapping_add(i * PRODUCT_STRIDE + channel * taps.width + filter);
                // SAFETY: both operands have this point, and the pace lets no turn pass the last line.
                unsafe { micro_kernel(simd, &mut block) };
            }
        }
        if tall.points > 1 {
            let to = half.at(j * PRODUCT_STRIDE);
            // SAFETY: the column is complete, and the plan has room for each row of taps.
            unsafe {
                pass_for!(collect_column, S, tall.points)(simd, tables[0], taps, products, to)
            };
        }
    }
    let collect = pass_for!(collect_rows, S, wide.points);
    // SAFETY: every column is done, and the taps are this task's.
    unsafe { collect(simd, tables[1], taps, half.at(0), item.k_block.is_first) };
}

fn micro_kernel_for<S: Simd, const MR: usize, const NR: usize>() -> unsafe fn(S, &mut Block) {
    micro_kernel::<S, MR, NR>
}

/// # Safety
/// The block must have `MR` channels and `NR` vectors of filters, and a line for each turn.
#[simd]
#[inline(never)]
unsafe fn micro_kernel<S: Simd, const MR: usize, const NR: usize>(simd: S, block: &mut Block) {
    let (mut accumulators, mut row) = ([[simd.splat(0.0); NR]; MR], [simd.splat(0.0); NR]);
    let Block { mut inputs, mut gradients, stride, tiles, products, width, wanted, mut turn, step } =
        *block;
    // SAFETY: the operands have `tiles` rows, the products `MR` rows of `NR` vectors, and `wanted` a line for
    // each turn.
    unsafe {
        macro_rules! add_tile {
            () => {
                for (v, vector) in row.iter_mut().enumerate() {
                    *vector = simd.load(gradients.add(v * S::LANES));
                }
                for (channel, sums) in accumulators.iter_mut().enumerate() {
                    let input = simd.splat(*inputs.add(channel));
                    for (sum, &gradient) in sums.iter_mut().zip(&row) {
                        *sum = simd.fence(input.mul_add(gradient, *sum));
                    }
                }
                (inputs, gradients) = (inputs.wrapping_add(LINE), gradients.wrapping_add(stride));
            };
        }
        for _ in 0..tiles % UNROLL {
            add_tile!();
        }
        for _ in 0..tiles / UNROLL {
            prefetch(*wanted.get_unchecked(turn >> 16));
            turn += step;
            add_tile!();
            add_tile!();
        }
        for (channel, sums) in accumulators.iter().enumerate() {
            for (v, &sum) in sums.iter().enumerate() {
                simd.store(products.add(channel * width + v * S::LANES), sum);
            }
        }
    }
    block.turn = turn;
}

/// # Safety
/// `from` must have that many `points`, which is all or all but the last.
#[inline(always)]
unsafe fn load_points<S: Simd, const N: usize>(
    simd: S,
    from: *const f32,
    points: usize,
) -> [Vector<S>; N] {
    let mut line = [simd.splat(0.0); N];
    for (i, value) in line.iter_mut().enumerate() {
        if i + 1 < N || points == N {
            // SAFETY: `from` has every point but perhaps the last, which is read only if it is there.
            *value = unsafe { simd.load(from.add(i * PRODUCT_STRIDE)) };
        }
    }
    line
}

/// Takes a column of `N` points to the rows of taps.
///
/// # Safety
/// `from` must hold the column's products, and `to` must have room.
#[simd]
#[inline(never)]
unsafe fn collect_column<S: Simd, const N: usize>(
    simd: S,
    table: &Coefficients,
    taps: &Taps,
    from: *const f32,
    to: *mut f32,
) {
    let (table, rows, points) = (*table, taps.counts[0], taps.points[0]);
    for channel in 0..taps.channels {
        for at in (0..taps.width / S::LANES).map(|vector| channel * taps.width + vector * S::LANES)
        {
            // SAFETY: `from` holds this vector of every point, and `to` has room for each row of taps.
            unsafe {
                let line = load_points(simd, from.add(at), points);
                table.collect::<S, N>(
                    line,
                    rows,
                    #[inline(always)]
                    |i, value| simd.store(to.add(i * MOST_POINTS * PRODUCT_STRIDE + at), value),
                );
            }
        }
    }
}

/// Takes each row of `N` points to its taps.
///
/// # Safety
/// `from` must hold the rows, and the taps must be the caller's to write.
#[simd]
#[inline(never)]
unsafe fn collect_rows<S: Simd, const N: usize>(
    simd: S,
    table: &Coefficients,
    taps: &Taps,
    from: *const f32,
    is_first: bool,
) {
    let table = *table;
    let Taps { start, counts: [rows, columns], points: [_, points], strides, channels, width } =
        *taps;
    for (i, channel) in (0..rows).flat_map(|i| (0..channels).map(move |channel| (i, channel))) {
        for at in (0..width / S::LANES).map(|vector| vector * S::LANES) {
            // SAFETY: `from` holds this vector of the row's points, and the taps are this task's.
            unsafe {
                let row = from.add(i * MOST_POINTS * PRODUCT_STRIDE + channel * width + at);
                let line = load_points(simd, row, points);
                let to = start.add(i * strides[0] + channel * strides[2] + at);
                table.collect::<S, N>(
                    line,
                    columns,
                    #[inline(always)]
                    |j, value| {
                        let place = to.add(j * strides[1]);
                        simd.store(place, if is_first { value } else { value + simd.load(place) });
                    },
                );
            }
        }
    }
}
