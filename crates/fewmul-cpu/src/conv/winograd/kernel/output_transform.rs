//! The output transform: takes products out of the Winograd domain, with bias, residual, activation and
//! pooling.

use std::{mem::MaybeUninit, ops::Range};

use fewmul_macros::simd;

use super::{AHEAD, Job, Matrices, Origin, WinogradPlan, Workspace};
use crate::{
    conv::winograd::Coefficients,
    epilogue::OutputWriter,
    isa::{Simd, Vector, prefetch},
};

/// Transforms consecutive rows of the products, and stores them as these `channels` of `tiles`, which
/// belong to one group. An output that the guard has flagged is taken from the recomputed sums.
///
/// # Safety
/// `from` must have those rows in whole vectors, and the channels must exist.
pub(super) unsafe fn transform_outputs<S: Simd>(
    simd: S,
    job: &Job,
    tiles: Range<usize>,
    channels: (usize, Range<usize>),
    from: &Workspace,
) {
    let tile = &job.layer.plan.tile;
    let transform = match (tile.points(), tile.is_three_by_three()) {
        (4, _) => transform_tiles::<S, 1, 4, false>,
        (6, _) => transform_tiles::<S, 1, 6, false>,
        (8, _) => transform_tiles::<S, 1, 8, false>,
        (16, false) => transform_tiles::<S, 4, 4, false>,
        (36, false) => transform_tiles::<S, 6, 6, false>,
        (64, false) => transform_tiles::<S, 8, 8, false>,
        (16, true) => transform_tiles::<S, 4, 4, true>,
        (36, true) => transform_tiles::<S, 6, 6, true>,
        (64, true) => transform_tiles::<S, 8, 8, true>,
        _ => unreachable!("there is no such tile"),
    };
    // SAFETY: `from` has the tiles' rows, the channels exist, and the kernel has the tile's points.
    unsafe { transform(simd, job, tiles, channels, from) }
}

/// The part of a tile that lies inside the output.
struct Target {
    pixel: usize,
    steps: [usize; 2],
    rows: usize,
    columns: usize,
    pooled_pixel: usize,
    pooled_width: usize,
    pools: bool,
    /// The pixels from this tile to the next one of its phase.
    ahead: usize,
    /// A bit for each output that has been recomputed, in rows of `tile_width`.
    recomputed: u64,
    tile_width: usize,
}

impl Target {
    /// A tile that is transformed only downwards is turned, so that it is one row.
    #[inline(always)]
    fn new(plan: &WinogradPlan, tile: usize, recomputed: u64) -> Self {
        let Origin { image, z, y, x } = plan.origin(tile);
        let plane = image * plan.geometry.axes[0].windows + z;
        let [down, across] = plan.tilings;
        let (height, width) = (down.outputs, across.outputs);
        let mut steps = [down.dilation * width, across.dilation];
        let mut counts = plan.counts(y, x);
        if across.tile == 1 {
            steps.reverse();
            counts.reverse();
        }
        Self {
            pixel: (plane * height + y) * width + x,
            steps,
            rows: counts[0],
            columns: counts[1],
            pooled_pixel: (plane * (height / 2) + y / 2) * (width / 2) + x / 2,
            pooled_width: width / 2,
            pools: plan.pools,
            ahead: across.tile * across.dilation,
            recomputed,
            tile_width: across.tile,
        }
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> usize {
        self.pixel + row * self.steps[0] + column * self.steps[1]
    }
}

/// # Safety
/// As for [`transform_outputs`]. The plan's tile must have `M` rows of `N` points, and three taps if `THREE`.
#[simd]
#[inline(never)]
unsafe fn transform_tiles<S: Simd, const M: usize, const N: usize, const THREE: bool>(
    simd: S,
    job: &Job,
    tiles: Range<usize>,
    (group, channels): (usize, Range<usize>),
    workspace: &Workspace,
) {
    let (plan, writer) = (&job.layer.plan, job.writer);
    let mut tables = plan.coefficients;
    if THREE || plan.tilings[1].tile == 1 {
        tables[1] = tables[0];
    }
    for (row, tile) in tiles.enumerate() {
        // SAFETY: the workspace has flags for each row and group.
        let target = Target::new(plan, tile, unsafe { *workspace.flags(row, group) }.recomputed());
        for channel in channels.clone().step_by(S::LANES) {
            let from =
                [workspace.products, workspace.sums].map(|m| m.skip(row, channel - channels.start));
            // SAFETY: the workspace has this row in whole vectors, and `target` lies inside the output.
            unsafe {
                let (count, to) = (channels.end - channel, &target);
                if count < S::LANES || !THREE {
                    let count = count.min(S::LANES);
                    store_vector::<S, M, N, THREE>(simd, tables, &writer, from, to, channel, count)
                } else {
                    let count = S::LANES;
                    store_vector::<S, M, N, THREE>(simd, tables, &writer, from, to, channel, count)
                }
            }
        }
        let (step, count) = (target.steps[1], target.columns);
        for i in 0..target.rows {
            // SAFETY: this task has just stored these outputs. A layer that pools has no costly activation.
            unsafe { writer.activate_stored(simd, target.at(i, 0), step, count, channels.clone()) };
        }
    }
}

/// Transforms one vector of channels of a tile, and stores its outputs.
///
/// # Safety
/// `from` must have a vector at each point, `sums` one for each recomputed output, and the output `count`
/// channels from `channel`.
#[inline(always)]
unsafe fn store_vector<S: Simd, const M: usize, const N: usize, const THREE: bool>(
    simd: S,
    [down, across]: [&Coefficients; 2],
    writer: &OutputWriter,
    [from, sums]: [Matrices; 2],
    target: &Target,
    channel: usize,
    count: usize,
) {
    let mut half = MaybeUninit::<[[Vector<S>; M]; N]>::uninit();
    let half = half.as_mut_ptr().cast::<[Vector<S>; M]>();
    let (mut row, mut column) = ([simd.splat(0.0); N], [simd.splat(0.0); M]);
    // SAFETY: the matrices have a vector at each place that is read, and `target` lies inside the output. The
    // first loop fills `half` before the second reads it.
    unsafe {
        for j in 0..N {
            for (i, value) in column.iter_mut().enumerate() {
                prefetch(from.at(j * M + i, 0).wrapping_add(AHEAD));
                *value = simd.load(from.at(j * M + i, 0));
            }
            half.add(j).write(down.output::<S, M, THREE>(column));
        }
        let bias = writer.bias(simd, channel, count);
        let mut above = row;
        for i in 0..target.rows {
            for (j, value) in row.iter_mut().enumerate() {
                *value = (*half.add(j))[i];
            }
            let mut outputs = across.output::<S, N, THREE>(row);
            if target.recomputed != 0 {
                for (j, output) in outputs.iter_mut().enumerate().take(N - 1) {
                    let bit = i * target.tile_width + j;
                    if j < target.columns && target.recomputed >> bit & 1 == 1 {
                        *output = simd.load(sums.at(bit, 0));
                    }
                }
            }
            if !(THREE && target.pools) {
                for (j, &sum) in outputs.iter().enumerate().take(if THREE { N - 2 } else { N - 1 })
                {
                    if j < target.columns {
                        writer.prefetch(target.at(i, j) + target.ahead, channel);
                        writer.emit(simd, sum + bias, target.at(i, j), channel, count);
                    }
                }
                continue;
            }
            for j in 0..N / 2 - 1 {
                if 2 * j + 1 < target.columns {
                    for j in [2 * j, 2 * j + 1] {
                        outputs[j] =
                            writer.finish(simd, outputs[j] + bias, target.at(i, j), channel, count);
                    }
                    let pair = simd.maximum(outputs[2 * j], outputs[2 * j + 1]);
                    if i % 2 == 1 {
                        let pixel = target.pooled_pixel + i / 2 * target.pooled_width + j;
                        writer.store(simd, simd.maximum(above[j], pair), pixel, channel, count);
                    }
                    above[j] = pair;
                }
            }
        }
    }
}
