//! The arithmetic on a staged patch.

use std::{mem::MaybeUninit, ops::Range};

use fewmul_macros::simd;

use super::{Job, MOST_PIXELS, StemKernel, guard};
use crate::{
    conv::winograd::{MOST_POINTS, Tile},
    gemm::{Fp32, Panel, step},
    isa::{Simd, Vector},
    runtime::Address,
};

/// How a patch is computed.
#[derive(Clone, Copy)]
enum Route<'a> {
    Direct,
    /// With the guard's flags, if it has set any.
    Winograd(&'a Tile, Option<*const f32>),
}

impl Job<'_> {
    /// # Safety
    /// The patch must be staged in `planes`, which has the plan's scratch memory.
    pub unsafe fn run<S: Simd>(&self, simd: S) {
        let StemKernel { plan, panels, .. } = self.layer;
        // SAFETY: the patch is staged, and with a tile the scratch memory has room for the widest panel.
        unsafe {
            let route = match plan.tile.as_ref().zip(self.unpacked) {
                Some((tile, unpacked)) if !unpacked.is_declined => {
                    transform_rows(simd, self, tile);
                    Route::Winograd(tile, guard::spoiled_columns(simd, self, tile))
                }
                _ => Route::Direct,
            };
            for panel in (0..panels.count).map(|panel| panels.get(panel)) {
                if let Some(unpacked) = self.unpacked
                    && !matches!(route, Route::Winograd(_, None))
                {
                    let channels = 0..plan.geometry.channels;
                    unpacked.pack(simd, 0, panel, channels, self.direct_weights(panel));
                }
                match plan.geometry.axes[2].stride {
                    1 => self.run_panel::<S, 1>(simd, panel, route),
                    _ => self.run_panel::<S, 2>(simd, panel, route),
                }
            }
        }
    }

    /// Picks the block that fills the registers, of which there are eight for each vector of a panel.
    ///
    /// # Safety
    /// As for [`Self::run`], the rows and the weights must be ready for `route`, and `STRIDE` be the layer's.
    unsafe fn run_panel<S: Simd, const STRIDE: usize>(&self, simd: S, panel: Panel, route: Route) {
        macro_rules! block {
            ($rows:expr, $vectors:literal) => {
                match route {
                    Route::Winograd(tile, spoiled) => {
                        winograd::<S, { $rows }, $vectors, STRIDE>(simd, self, panel, tile, spoiled)
                    }
                    Route::Direct => {
                        let columns = 0..self.patch.columns.len();
                        direct::<S, { $rows }, $vectors, STRIDE>(simd, self, panel, columns)
                    }
                }
            };
        }
        // SAFETY: the patch is staged, the panel is packed for `route`, and the block has its width.
        unsafe {
            match panel.width / S::LANES {
                1 if const { S::MAX_NR == 4 } => block!(MOST_PIXELS, 1),
                2 if const { S::MAX_NR == 4 } => block!(14, 2),
                3 if const { S::MAX_NR == 4 } => block!(8, 3),
                4 if const { S::MAX_NR == 4 } => block!(6, 4),
                1 if const { S::MAX_NR == 2 } => block!(12, 1),
                2 if const { S::MAX_NR == 2 } => block!(6, 2),
                _ => unreachable!("the panels were cut for another ISA"),
            }
            for y in self.patch.rows.clone() {
                let (first, count) = (self.first_pixel(y), self.patch.columns.len());
                self.writer.activate_stored(simd, first, 1, count, channels(panel));
            }
        }
    }

    /// A panel as `[tap][channel][filter]`. With a tile, it is packed there when it is needed.
    #[inline(always)]
    fn direct_weights(&self, panel: Panel) -> Address {
        Address(match self.layer.plan.tile {
            Some(_) => self.planes.at(self.layer.plan.panel_at()),
            None => self.weights.at(panel.start * self.layer.offsets.len()),
        })
    }

    #[inline(always)]
    fn first_pixel(&self, y: usize) -> usize {
        self.patch.first_pixel(&self.layer.plan.geometry, y) - self.origin
    }

    /// # Safety
    /// The panel must be the layer's, and `NR` vectors wide.
    #[inline(always)]
    unsafe fn bias<S: Simd, const NR: usize>(&self, simd: S, panel: Panel) -> [Vector<S>; NR] {
        let mut vectors = [simd.splat(0.0); NR];
        for (v, bias) in vectors.iter_mut().enumerate() {
            // SAFETY: the panel has filters in each of its `NR` vectors, and so has the bias.
            *bias = unsafe {
                self.writer.bias(simd, panel.start + v * S::LANES, panel.filters - v * S::LANES)
            };
        }
        vectors
    }
}

fn channels(panel: Panel) -> Range<usize> {
    panel.start..panel.start + panel.filters
}

/// Adds the products of `MR` neighbouring pixels to `accumulators`.
///
/// # Safety
/// There must be `NR` vectors of weights for each offset, and inputs from `origin` at each.
#[inline(always)]
unsafe fn accumulate<S: Simd, const MR: usize, const NR: usize, const STRIDE: usize>(
    simd: S,
    accumulators: &mut [[Vector<S>; NR]; MR],
    origin: *const f32,
    offsets: &[usize],
    weights: *const f32,
) {
    for (k, &offset) in offsets.iter().enumerate() {
        // SAFETY: the planes have `MR` pixels from each offset on, and the panel has a row for each offset.
        unsafe {
            let inputs = simd.opaque_address(origin.add(offset));
            let rows = std::array::from_fn(|i| inputs.add(i * STRIDE));
            step::<Fp32, S, MR, NR>(simd, accumulators, rows, 0, weights.add(k * NR * S::LANES));
        }
    }
}

/// Computes the blocks that start in these `columns` of the patch.
///
/// # Safety
/// The patch must be staged, the panel packed and `NR` vectors wide, and `STRIDE` the layer's along a row.
#[simd]
#[inline(never)]
unsafe fn direct<S: Simd, const MR: usize, const NR: usize, const STRIDE: usize>(
    simd: S,
    job: &Job,
    panel: Panel,
    columns: Range<usize>,
) {
    let (&Job { layer, patch, writer, .. }, offsets) = (job, &job.layer.offsets[..]);
    let row_step = layer.plan.geometry.axes[1].stride * layer.plan.plane[1];
    let weights = job.direct_weights(panel).at(0);
    for (row, first) in patch.rows.clone().map(|y| job.first_pixel(y)).enumerate() {
        for x in columns.clone().step_by(MR) {
            writer.prefetch_block::<S, MR, NR>(|i| first + x + i, panel.start);
            // SAFETY: the planes have `MR` pixels past any column, and only the patch's outputs are stored.
            unsafe {
                let mut accumulators = [job.bias(simd, panel); MR];
                let origin = job.planes.at(row * row_step + x * STRIDE);
                accumulate::<S, MR, NR, STRIDE>(simd, &mut accumulators, origin, offsets, weights);
                let (rows, pixel) = (patch.columns.len() - x, |i| first + x + i);
                writer.emit_block(simd, &mut accumulators, rows, pixel, &channels(panel));
            }
        }
    }
}

/// The input transform: takes the staged planes to a set of rows for each point.
///
/// # Safety
/// As for [`Job::run`].
#[simd]
unsafe fn transform_rows<S: Simd>(simd: S, job: &Job, tile: &Tile) {
    let (plan, side) = (&job.layer.plan, &tile.sides[1]);
    let ([height, width], channels) = (plan.plane, plan.geometry.channels);
    let (coefficients, point_size) = (side.coefficients(), plan.point_size());
    let mut column = [simd.splat(0.0); MOST_POINTS];
    for row in 0..side.subfilters * channels {
        let sources: [_; MOST_POINTS] = std::array::from_fn(|i| {
            job.planes.at((row % channels * height + side.tap(row / channels, i)) * width)
        });
        let target = job.planes.at(plan.planes_size() + row * width);
        for x in (0..width).step_by(S::LANES) {
            // SAFETY: the scratch memory has the planes and each point's rows, all in whole vectors.
            unsafe {
                for (value, source) in column.iter_mut().zip(sources) {
                    *value = simd.load(source.add(x));
                }
                let points = coefficients.input::<S, MOST_POINTS>(column);
                for (point, value) in points.into_iter().enumerate() {
                    simd.store(target.add(point * point_size + x), value);
                }
            }
        }
    }
}

/// # Safety
/// As for [`direct`], and the rows must be transformed. `spoiled` must be what the guard gave.
#[simd]
#[inline(never)]
unsafe fn winograd<S: Simd, const MR: usize, const NR: usize, const STRIDE: usize>(
    simd: S,
    job: &Job,
    panel: Panel,
    tile: &Tile,
    spoiled: Option<*const f32>,
) {
    let &Job { layer: StemKernel { plan, point_offsets: offsets, .. }, patch, writer, .. } = job;
    let coefficients = tile.sides[1].coefficients();
    let weights = job.weights.at(panel.start * MOST_POINTS * offsets.len());
    let mut products = MaybeUninit::<[[[Vector<S>; NR]; MR]; MOST_POINTS]>::uninit();
    let products = products.as_mut_ptr().cast::<[[Vector<S>; NR]; MR]>();
    let mut column = [simd.splat(0.0); MOST_POINTS];
    for x in (0..patch.columns.len()).step_by(MR) {
        // SAFETY: the rows are transformed, `spoiled` has a flag for each column, and only the patch's
        // outputs are stored. The first loop fills `products` before the others read it.
        unsafe {
            let columns = x..patch.columns.len().min(x + MR);
            if spoiled.is_some_and(|flags| columns.clone().any(|x| *flags.add(x * STRIDE) != 0.0)) {
                direct::<S, MR, NR, STRIDE>(simd, job, panel, columns);
                continue;
            }
            for point in 0..MOST_POINTS {
                if point < patch.rows.len() {
                    let first = job.first_pixel(patch.rows.start + point) + x;
                    writer.prefetch_block::<S, MR, NR>(|i| first + i, panel.start);
                }
                let origin =
                    job.planes.at(plan.planes_size() + point * plan.point_size() + x * STRIDE);
                let mut accumulators = [[simd.splat(0.0); NR]; MR];
                let weights = weights.add(point * offsets.len() * NR * S::LANES);
                accumulate::<S, MR, NR, STRIDE>(simd, &mut accumulators, origin, offsets, weights);
                products.add(point).write(accumulators);
            }
            let bias = job.bias::<S, NR>(simd, panel);
            for at in 0..MR * NR {
                let place = |point: usize| products.add(point).cast::<Vector<S>>().add(at);
                for (point, value) in column.iter_mut().enumerate() {
                    *value = *place(point);
                }
                let outputs = coefficients.output::<S, MOST_POINTS, false>(column);
                for (row, &output) in outputs[..MOST_POINTS - 1].iter().enumerate() {
                    *place(row) = output + bias[at % NR];
                }
            }
            for (row, y) in patch.rows.clone().enumerate() {
                let (mut accumulators, first) = (*products.add(row), job.first_pixel(y) + x);
                let rows = patch.columns.len() - x;
                writer.emit_block(simd, &mut accumulators, rows, |i| first + i, &channels(panel));
            }
        }
    }
}
