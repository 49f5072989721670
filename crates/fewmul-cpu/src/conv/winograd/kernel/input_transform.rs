//! The input transform: takes tiles into the Winograd domain. Padding, stride and dilation are all addressing.

use std::{mem::MaybeUninit, ops::Range};

use fewmul_ir::ops::Axis;
use fewmul_macros::simd;

use super::{AHEAD, Job, Matrices, Origin, Workspace, guard};
use crate::{
    conv::winograd::{Coefficients, OUTSIDE, pixel_or_zeros},
    isa::{Floats, Simd, Vector, prefetch},
};

/// Transforms the inputs of `tiles` into consecutive rows of `to`, and leaves the guard's flags for them.
///
/// # Safety
/// `to` must have those rows, as the plan lays them out.
pub unsafe fn transform_inputs<S: Simd>(simd: S, job: &Job, tiles: Range<usize>, to: &Workspace) {
    let tile = &job.layer.plan.tile;
    // SAFETY: `to` has a row for each tile, and the kernel has the tile's points. A tile with one transformed
    // axis is one row, whichever that is.
    unsafe {
        match tile.points() {
            4 => transform_tiles::<S, 1, 4>(simd, job, tiles, to),
            6 => transform_tiles::<S, 1, 6>(simd, job, tiles, to),
            8 => transform_tiles::<S, 1, 8>(simd, job, tiles, to),
            16 => transform_tiles::<S, 4, 4>(simd, job, tiles, to),
            36 => transform_tiles::<S, 6, 6>(simd, job, tiles, to),
            64 => transform_tiles::<S, 8, 8>(simd, job, tiles, to),
            _ => unreachable!("there is no such tile"),
        }
    }
}

/// The inputs of one subfilter of one tile, row by row. Those in the padding are the row of zeros.
type Sources<const M: usize, const N: usize> = [[*const f32; N]; M];

/// The offsets of a tile's `N` inputs on one axis, in units of `step`.
#[inline(always)]
fn offsets<const N: usize>(axis: &Axis, output: usize, tap: usize, step: usize) -> [isize; N] {
    let mut offsets = [OUTSIDE; N];
    for (i, offset) in offsets.iter_mut().enumerate() {
        *offset =
            axis.inside(output + i * axis.dilation, tap).map_or(OUTSIDE, |at| (at * step) as isize);
    }
    offsets
}

impl Job<'_> {
    #[inline(always)]
    fn locate<const M: usize, const N: usize>(
        &self,
        Origin { image, z, y, x }: Origin,
        subfilter: [usize; 3],
    ) -> Sources<M, N> {
        let (plan, zeros) = (&self.layer.plan, self.layer.zeros.as_ptr());
        let ([deep, down, across], [_, tall, wide]) = (&plan.geometry.axes, &plan.tile.sides);
        let mut sources = [[zeros; N]; M];
        let Some(z) = deep.inside(z, subfilter[0]) else { return sources };
        let (pixel, row) = (self.layer.input.stride, across.size * self.layer.input.stride);
        let plane = self.input.at((image * deep.size + z) * down.size * row).cast_const();
        let (top, left) = (tall.tap(subfilter[1], 0), wide.tap(subfilter[2], 0));
        let (outer, inner): ([_; M], [_; N]) = match wide.points == N {
            true => (offsets(down, y, top, row), offsets(across, x, left, pixel)),
            false => (offsets(across, x, left, pixel), offsets(down, y, top, row)),
        };
        for (sources, outer) in sources.iter_mut().zip(outer) {
            for (source, inner) in sources.iter_mut().zip(inner) {
                *source = pixel_or_zeros(plane, outer + inner, zeros);
            }
        }
        sources
    }
}

/// # Safety
/// As for [`transform_inputs`], and the plan's tile must have `M` rows of `N` points.
#[simd]
#[inline(never)]
unsafe fn transform_tiles<S: Simd, const M: usize, const N: usize>(
    simd: S,
    job: &Job,
    tiles: Range<usize>,
    workspace: &Workspace,
) {
    let plan = &job.layer.plan;
    let (across, channels) = (plan.geometry.axes[2], job.layer.zeros.len());
    let ahead =
        plan.tilings[1].tile * plan.tilings[1].dilation * across.stride * job.layer.input.stride;
    // The input transform depends only on the number of points.
    let table = plan.coefficients[usize::from(plan.tile.sides[2].points == N)];
    let whole = channels / S::LANES * S::LANES;
    let (subfilters, energies) =
        (plan.tile.sides.map(|side| side.subfilters), workspace.energies.at(0));
    for (row, tile) in tiles.enumerate() {
        let origin = plan.origin(tile);
        let mut subfilter = [0; 3];
        // In order, since a subfilter's last vector may reach into the next one's place.
        for number in 0..plan.tile.subfilters() {
            let sources = job.locate::<M, N>(origin, subfilter);
            let to = workspace.inputs.skip(row, number * channels);
            for (at, count) in subfilter.iter_mut().zip(subfilters).rev() {
                *at = if *at + 1 < count { *at + 1 } else { 0 };
                if *at > 0 {
                    break;
                }
            }
            // SAFETY: every source is a pixel or the row of zeros, and the workspace has whole vectors.
            unsafe {
                for channel in (0..whole).step_by(S::LANES) {
                    let energy =
                        transform_vector(simd, table, &sources, channel, S::LANES, ahead, to);
                    add_energy(simd, energies.add(channel), energy, number == 0);
                }
                if whole < channels {
                    let rest = channels - whole;
                    let energy = transform_vector(simd, table, &sources, whole, rest, ahead, to);
                    add_energy(simd, energies.add(whole), energy, number == 0);
                }
            }
        }
        // SAFETY: every subfilter has added its energies, and the workspace has this row's flags.
        unsafe { guard::check_tile(simd, job, origin, energies, workspace.flags(row, 0)) };
        if let Some(int16) = &plan.int16 {
            // SAFETY: the workspace has just got this tile's points and flags.
            unsafe { job.quantize_tile(simd, int16, (origin, row), workspace) };
        }
    }
}

/// # Safety
/// `total` must be a whole vector of this worker's memory.
#[inline(always)]
unsafe fn add_energy<S: Simd>(simd: S, total: *mut f32, energy: Vector<S>, is_first: bool) {
    // SAFETY: no other thread touches that vector.
    unsafe { simd.store(total, if is_first { energy } else { simd.load(total) + energy }) };
}

/// Transforms one vector of channels, and gives the sum of the squares of each.
///
/// # Safety
/// Each source must have `count` channels from `channel`, and `to` a whole vector at each point.
#[inline(always)]
unsafe fn transform_vector<S: Simd, const M: usize, const N: usize>(
    simd: S,
    coefficients: &Coefficients,
    sources: &Sources<M, N>,
    channel: usize,
    count: usize,
    ahead: usize,
    to: Matrices,
) -> Vector<S> {
    // With one sum, each square would wait for the one before.
    let mut energies = [simd.splat(0.0); 2];
    let mut half = MaybeUninit::<[[Vector<S>; N]; M]>::uninit();
    let half = half.as_mut_ptr().cast::<[Vector<S>; N]>();
    let (mut row, mut column) = ([simd.splat(0.0); N], [simd.splat(0.0); M]);
    // SAFETY: each source has these channels, and `to` has a vector at each point. The first loop fills
    // `half` before the second reads it.
    unsafe {
        for (i, sources) in sources.iter().enumerate() {
            for (j, (value, source)) in row.iter_mut().zip(sources).enumerate() {
                *value = simd.load_up_to(source.add(channel), count);
                energies[j % 2] = value.mul_add(*value, energies[j % 2]);
                // The next tile along the row shares at least a column or two with this one.
                if j >= 2 {
                    prefetch(source.wrapping_add(channel + ahead));
                }
            }
            half.add(i).write(coefficients.input::<S, N>(row));
        }
        for j in 0..N {
            for (i, value) in column.iter_mut().enumerate() {
                *value = (*half.add(i))[j];
            }
            for (i, point) in coefficients.input::<S, M>(column).into_iter().enumerate() {
                let place = to.at(j * M + i, 0).add(channel);
                prefetch(place.wrapping_add(AHEAD));
                simd.store(place, point);
            }
        }
    }
    energies[0] + energies[1]
}
