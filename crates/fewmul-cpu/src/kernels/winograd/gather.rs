//! Gathers tiles into the Winograd domain. Padding, stride and dilation are all addressing.

use std::{mem::MaybeUninit, ops::Range};

use fearless_simd_macros::simd;

use super::{AHEAD, Job, MOST_POINTS, Matrices, transform::Coefficients};
use crate::kernels::simd::{Isa, Vector, prefetch};

/// Transforms the inputs of `tiles` into consecutive rows of `to`.
///
/// # Safety
/// `to` must have those rows, as the plan lays them out.
pub(super) unsafe fn gather<S: Isa>(simd: S, job: &Job, tiles: Range<usize>, to: Matrices) {
    let tile = &job.layer.plan.tile;
    // SAFETY: the caller's promise. A tile with one transformed axis is one row, whichever that is.
    unsafe {
        match tile.points() {
            4 => gather_tiles::<S, 1, 4>(simd, job, tiles, to),
            6 => gather_tiles::<S, 1, 6>(simd, job, tiles, to),
            8 => gather_tiles::<S, 1, 8>(simd, job, tiles, to),
            16 => gather_tiles::<S, 4, 4>(simd, job, tiles, to),
            36 => gather_tiles::<S, 6, 6>(simd, job, tiles, to),
            64 => gather_tiles::<S, 8, 8>(simd, job, tiles, to),
            _ => unreachable!("there is no such tile"),
        }
    }
}

/// The inputs of one slab of one tile, row by row. Those in the padding are the row of zeros.
type Sources = [*const f32; MOST_POINTS * MOST_POINTS];

impl Job<'_> {
    #[inline(always)]
    fn locate(&self, (plane, y, x): (usize, usize, usize), slab: usize, sources: &mut Sources) {
        let plan = &self.layer.plan;
        let ([deep, down, across], tile) = (&plan.geometry.axes, &plan.tile);
        let (slab, [_, tall, wide]) = (tile.slab(slab), &tile.sides);
        let z = deep.inside(plane % deep.windows, slab[0]);
        let first_row = z.map(|z| (plane / deep.windows * deep.size + z) * down.size);
        let (top, left) = (tall.tap(slab[1], 0), wide.tap(slab[2], 0));
        for (i, sources) in sources.chunks_mut(wide.points).take(tall.points).enumerate() {
            let row =
                first_row.zip(down.inside(y + i * down.dilation, top)).map(|(first, y)| first + y);
            for (j, source) in sources.iter_mut().enumerate() {
                *source = match row.zip(across.inside(x + j * across.dilation, left)) {
                    Some((y, x)) => self.input.at((y * across.size + x) * self.layer.input.stride),
                    None => self.layer.zeros.as_ptr(),
                };
            }
        }
    }
}

/// # Safety
/// As for [`gather`], and the plan's tile must have `M` rows of `N` points.
#[simd]
#[inline(never)]
unsafe fn gather_tiles<S: Isa, const M: usize, const N: usize>(
    simd: S,
    job: &Job,
    tiles: Range<usize>,
    to: Matrices,
) {
    let plan = &job.layer.plan;
    let (across, channels) = (plan.geometry.axes[2], job.layer.zeros.len());
    let ahead =
        plan.tilings[1].tile * plan.tilings[1].dilation * across.stride * job.layer.input.stride;
    // The input transform depends only on the number of points.
    let coefficients = plan.coefficients[usize::from(plan.tile.sides[2].points == N)];
    let whole = channels / S::LANES * S::LANES;
    let mut sources = [std::ptr::null(); _];
    for (row, tile) in tiles.enumerate() {
        let origin = plan.origin(tile);
        // In order, since a slab's last vector may reach into the next one's place.
        for slab in 0..plan.tile.slabs() {
            job.locate(origin, slab, &mut sources);
            let to = to.skip(row, slab * channels);
            // SAFETY: every source is a pixel or the row of zeros; the caller vouches for `to`.
            unsafe {
                for channel in (0..whole).step_by(S::LANES) {
                    gather_vector::<S, M, N>(
                        simd,
                        coefficients,
                        &sources,
                        channel,
                        S::LANES,
                        ahead,
                        to,
                    );
                }
                if whole < channels {
                    gather_vector::<S, M, N>(
                        simd,
                        coefficients,
                        &sources,
                        whole,
                        channels - whole,
                        ahead,
                        to,
                    );
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn gather_vector<S: Isa, const M: usize, const N: usize>(
    simd: S,
    coefficients: &Coefficients,
    sources: &Sources,
    channel: usize,
    count: usize,
    ahead: usize,
    to: Matrices,
) {
    let mut half = MaybeUninit::<[[Vector<S>; N]; M]>::uninit();
    let half = half.as_mut_ptr().cast::<[Vector<S>; N]>();
    let (mut row, mut column) = ([simd.splat(0.0); N], [simd.splat(0.0); M]);
    // SAFETY: the caller's promise. The first loop fills `half` before the second reads it.
    unsafe {
        for i in 0..M {
            for (j, value) in row.iter_mut().enumerate() {
                let source = sources[i * N + j];
                *value = simd.load_up_to(source.add(channel), count);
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
}
