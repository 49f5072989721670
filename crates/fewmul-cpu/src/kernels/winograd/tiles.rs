//! Gathers tiles into the Winograd domain, and scatters products back out of it.
//!
//! Padding and dilation are addressing in the gather. Bias, residual, activation and pooling happen
//! in the scatter.

use std::ops::Range;

use fearless_simd_macros::simd;

use super::{Job, WinogradPlan};
use crate::kernels::{
    Address,
    multiply::Panel,
    simd::{Isa, Vector, prefetch},
};

/// How many floats ahead the matrices are prefetched. There is a stream for each point, which is more
/// than the hardware follows.
const AHEAD: usize = 32;

/// One matrix of tiles by channels for each point.
#[derive(Clone, Copy)]
pub struct Matrices {
    pub start: Address,
    pub point_stride: usize,
    pub row_stride: usize,
}

impl Matrices {
    #[inline(always)]
    pub fn at(&self, point: usize, row: usize) -> *mut f32 {
        self.start.at(point * self.point_stride + row * self.row_stride)
    }

    pub fn skip_rows(self, rows: usize) -> Self {
        Self { start: Address(self.at(0, rows)), ..self }
    }
}

impl WinogradPlan {
    /// A tile's image, and its first output's row and column.
    #[inline(always)]
    fn origin(&self, tile: usize) -> (usize, usize, usize) {
        let [rows, columns] = self.tile_counts;
        let (row, column) = (tile / columns, tile % columns);
        (row / rows, self.tilings[0].origin(row % rows), self.tilings[1].origin(column))
    }
}

/// Transforms the inputs of `tiles` into consecutive rows of `to`.
///
/// # Safety
/// `N` must be the plan's number of points, and `to` must have those rows, in whole vectors.
#[simd]
#[inline(never)]
pub unsafe fn gather<S: Isa, const N: usize>(
    simd: S,
    job: &Job,
    tiles: Range<usize>,
    to: Matrices,
) {
    let plan = &job.layer.plan;
    let ([_, down, across], channels) = (plan.geometry.axes, plan.geometry.channels);
    let stride = job.layer.input.stride;
    let ahead = plan.tilings[1].tile * across.dilation * stride;
    for (row, tile) in tiles.enumerate() {
        let (image, y, x) = plan.origin(tile);
        let mut sources = [[job.layer.zeros.as_ptr(); N]; N];
        for (i, sources) in sources.iter_mut().enumerate() {
            let Some(y) = down.inside(y, i) else { continue };
            for (j, source) in sources.iter_mut().enumerate() {
                if let Some(x) = across.inside(x, j) {
                    *source = job.input.at(((image * down.size + y) * across.size + x) * stride);
                }
            }
        }
        let to = to.skip_rows(row);
        let whole = channels / S::LANES * S::LANES;
        // SAFETY: every source is a pixel of the input or the row of zeros; the caller vouches for `to`.
        unsafe {
            for channel in (0..whole).step_by(S::LANES) {
                gather_vector(simd, plan, &sources, channel, S::LANES, ahead, to);
            }
            if whole < channels {
                gather_vector(simd, plan, &sources, whole, channels - whole, ahead, to);
            }
        }
    }
}

#[inline(always)]
unsafe fn gather_vector<S: Isa, const N: usize>(
    simd: S,
    plan: &WinogradPlan,
    sources: &[[*const f32; N]; N],
    channel: usize,
    count: usize,
    ahead: usize,
    to: Matrices,
) {
    let mut half = std::mem::MaybeUninit::<[[Vector<S>; N]; N]>::uninit();
    let half = half.as_mut_ptr().cast::<[Vector<S>; N]>();
    let mut line = [simd.splat(0.0); N];
    // SAFETY: the caller's promise. The first loop fills `half` before the second reads it.
    unsafe {
        for (i, sources) in sources.iter().enumerate() {
            for (j, source) in sources.iter().enumerate() {
                line[j] = simd.load_up_to(source.add(channel), count);
                // The next tile along the row shares two columns with this one.
                if j >= 2 {
                    prefetch(source.wrapping_add(channel + ahead));
                }
            }
            half.add(i).write(plan.coefficients.input::<S, N>(line));
        }
        for j in 0..N {
            for (i, value) in line.iter_mut().enumerate() {
                *value = (*half.add(i))[j];
            }
            for (i, point) in plan.coefficients.input::<S, N>(line).into_iter().enumerate() {
                let place = to.at(j * N + i, 0).add(channel);
                prefetch(place.wrapping_add(AHEAD));
                simd.store(place, point);
            }
        }
    }
}

/// Transforms consecutive rows of `from`, and stores them as one panel's channels of `tiles`.
///
/// # Safety
/// `N` must be the plan's number of points, and `from` must have those rows, as wide as `panel`.
#[simd]
#[inline(never)]
pub unsafe fn scatter<S: Isa, const N: usize>(
    simd: S,
    job: &Job,
    tiles: Range<usize>,
    panel: Panel,
    from: Matrices,
) {
    let (plan, sink) = (&job.layer.plan, job.sink);
    let [_, down, across] = plan.geometry.axes;
    let (height, width) = (down.windows, across.windows);
    for (row, tile) in tiles.enumerate() {
        let (image, y, x) = plan.origin(tile);
        let target = Target {
            pixel: (image * height + y) * width + x,
            steps: [down.dilation * width, across.dilation],
            rows: (height - y).div_ceil(down.dilation).min(N - 2),
            columns: (width - x).div_ceil(across.dilation).min(N - 2),
            pooled_pixel: (image * (height / 2) + y / 2) * (width / 2) + x / 2,
            pooled_width: width / 2,
        };
        for offset in (0..panel.filters).step_by(S::LANES) {
            let (from, channel) = (from.skip_rows(row), panel.start + offset);
            let from = Matrices { start: Address(from.start.at(offset)), ..from };
            // SAFETY: the caller's promise, and `target` covers only pixels of the output.
            unsafe {
                match panel.filters - offset {
                    count if count < S::LANES => {
                        scatter_vector::<S, N>(simd, plan, &sink, from, &target, channel, count)
                    }
                    _ => {
                        scatter_vector::<S, N>(simd, plan, &sink, from, &target, channel, S::LANES)
                    }
                }
            }
        }
        if sink.has_costly_activation() {
            for (i, j) in (0..target.rows).flat_map(|i| (0..target.columns).map(move |j| (i, j))) {
                // SAFETY: as above. A layer that pools has no costly activation.
                unsafe { sink.activate_stored(simd, target.at(i, j), panel.start, panel.filters) };
            }
        }
    }
}

/// The part of a tile that lies inside the output.
struct Target {
    pixel: usize,
    steps: [usize; 2],
    rows: usize,
    columns: usize,
    pooled_pixel: usize,
    pooled_width: usize,
}

impl Target {
    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> usize {
        self.pixel + row * self.steps[0] + column * self.steps[1]
    }
}

#[inline(always)]
unsafe fn scatter_vector<S: Isa, const N: usize>(
    simd: S,
    plan: &WinogradPlan,
    sink: &crate::kernels::epilogue::Sink,
    from: Matrices,
    target: &Target,
    channel: usize,
    count: usize,
) {
    let mut half = std::mem::MaybeUninit::<[[Vector<S>; N]; N]>::uninit();
    let half = half.as_mut_ptr().cast::<[Vector<S>; N]>();
    let mut line = [simd.splat(0.0); N];
    // SAFETY: the caller's promise. The first loop fills `half` before the second reads it.
    unsafe {
        for j in 0..N {
            for (i, value) in line.iter_mut().enumerate() {
                prefetch(from.at(j * N + i, 0).wrapping_add(AHEAD));
                *value = simd.load(from.at(j * N + i, 0));
            }
            half.add(j).write(plan.coefficients.output::<S, N>(line));
        }
        let bias = sink.bias(simd, channel, count);
        let mut above = line;
        for i in 0..target.rows {
            for (j, value) in line.iter_mut().enumerate() {
                *value = (*half.add(j))[i];
            }
            let mut outputs = plan.coefficients.output::<S, N>(line);
            if !plan.pools {
                for (j, &sum) in outputs.iter().enumerate().take(N - 2) {
                    if j < target.columns {
                        sink.prefetch(target.at(i, j + N - 2), channel);
                        sink.emit(simd, sum + bias, target.at(i, j), channel, count);
                    }
                }
                continue;
            }
            for j in 0..N / 2 - 1 {
                if 2 * j + 1 < target.columns {
                    for j in [2 * j, 2 * j + 1] {
                        outputs[j] =
                            sink.finish(simd, outputs[j] + bias, target.at(i, j), channel, count);
                    }
                    let pair = simd.maximum(outputs[2 * j], outputs[2 * j + 1]);
                    if i % 2 == 1 {
                        let pixel = target.pooled_pixel + i / 2 * target.pooled_width + j;
                        sink.store(simd, simd.maximum(above[j], pair), pixel, channel, count);
                    }
                    above[j] = pair;
                }
            }
        }
    }
}
