//! How the work is cut up and how much memory it has, whatever the batch and the map.

use fewmul_compiler::geometry::Geometry;
use fewmul_winograd::winrs::{self, MOST_SUMMED, Region};

use crate::{
    conv::{direct::merges_taps, winograd::MOST_POINTS},
    gemm::Panels,
    isa::{LINE, Registers},
};

/// The most filters whose transformed gradients a task holds. Each band transforms the inputs again.
pub const BAND: usize = 64;
/// The same where no axis can be transformed, so that a tile has one point.
const DIRECT_BAND: usize = 256;
/// The floats from one point's products to the next's. The extra line spreads them over the cache's sets.
pub const PRODUCT_STRIDE: usize = LINE * BAND + LINE;

const TILE_POINTS: usize = MOST_POINTS * MOST_POINTS;
/// The fewest tiles that pay for transforming their products back.
const FEWEST_SUMMED: usize = 24;
/// The most tiles whose gradients at one point stay in the first-level cache.
const MOST_CACHED: usize = 128;

/// The floats from one tile to the next. A wide band is read a part at a time, which would keep to a few of
/// the cache's sets without the extra line.
pub fn tile_stride(width: usize) -> usize {
    if width > BAND { (width.div_ceil(LINE) | 1) * LINE } else { width }
}

/// The bands, the buckets and the scratch memory of a filter's gradient.
#[derive(Clone, Copy, Debug)]
pub struct GradientPlan {
    pub geometry: Geometry,
    pub registers: Registers,
    pub threads: usize,
    pub bands: Panels,
    pub segments: usize,
    /// The floats in a bucket from one tap to the next, and from one channel to the next. The filters
    /// are innermost, in whole vectors.
    pub strides: [usize; 2],
    /// Whether a task's part of a bucket stays in the cache from one bundle to the next.
    pub is_bucket_cached: bool,
    /// The points of all the tiles that go through together.
    points: usize,
}

impl GradientPlan {
    /// A bucket has the channels within each tap if the result has, so that it is copied in long runs.
    pub fn new(
        geometry: Geometry,
        registers: Registers,
        threads: usize,
        private_cache: usize,
        channels_last: bool,
    ) -> Self {
        let is_direct = geometry.axes[1..].iter().all(|axis| axis.kernel == 1 || axis.stride > 1);
        let wide = Registers {
            max_nr: if is_direct { DIRECT_BAND } else { BAND } / registers.lanes,
            ..registers
        };
        let bands = Panels::new(geometry.filters, wide);
        let strides = match channels_last || merges_taps(&geometry) {
            true => [geometry.channels, 1],
            false => [1, geometry.taps()],
        };
        let strides = strides.map(|rows| rows * bands.padded());
        // The rest of the cache is for the products, and for the maps on their way in.
        let tile_bytes = TILE_POINTS * (bands.widest() + LINE) * size_of::<f32>();
        let tiles = (private_cache * 3 / 8 / tile_bytes).clamp(FEWEST_SUMMED, MOST_SUMMED);
        let points = if is_direct { MOST_CACHED } else { tiles * TILE_POINTS };
        let is_bucket_cached =
            geometry.channels * geometry.taps() * bands.widest() * size_of::<f32>()
                <= private_cache / 3;
        let mut plan = Self {
            is_bucket_cached,
            geometry,
            registers,
            threads,
            bands,
            segments: 1,
            strides,
            points,
        };
        plan.segments = winrs::segments(
            threads,
            geometry.groups * bands.count,
            plan.bucket_size() * size_of::<f32>(),
            private_cache / 2,
        );
        plan
    }

    /// The floats of a bucket, for all the groups.
    pub fn bucket_size(&self) -> usize {
        let g = &self.geometry;
        g.groups * g.channels * g.taps() * self.bands.padded()
    }

    /// Whether a row of taps counts as the channels of one tap.
    pub fn merges_taps(&self, region: &Region) -> bool {
        region.points() == 1 && merges_taps(&self.geometry)
    }

    /// The floats that are read from each pixel on.
    pub fn depth(&self, region: &Region) -> usize {
        let g = &self.geometry;
        if self.merges_taps(region) { g.channels * g.axes[2].kernel } else { g.channels }
    }

    /// The pieces of the filter on each axis.
    pub fn pieces(&self, region: &Region) -> [usize; 3] {
        let [down, across] = region.sides.each_ref().map(|side| side.pieces);
        [self.geometry.axes[0].kernel, down, if self.merges_taps(region) { 1 } else { across }]
    }

    /// The tiles of a region, in the whole batch.
    pub fn tiles(&self, region: &Region) -> usize {
        self.geometry.batch * self.geometry.axes[0].windows * region.tiles()
    }

    /// In how many bundles they go through.
    pub fn bundles(&self, region: &Region) -> usize {
        let most = if region.points() > MOST_POINTS { MOST_SUMMED } else { MOST_CACHED };
        self.tiles(region).div_ceil(most.min(self.points / region.points()))
    }

    /// The floats for the transformed gradients, the transformed inputs, the products of a column of
    /// points, and the products that are half transformed back.
    pub fn rooms(&self) -> [usize; 4] {
        let [gradients, inputs] = [self.bands.widest(), LINE]
            .map(|width| self.points * tile_stride(width) + TILE_POINTS * LINE);
        let taps = self.geometry.axes[1].kernel.min(MOST_POINTS - 1);
        let columns = MOST_POINTS * PRODUCT_STRIDE;
        [gradients, inputs, columns, taps * columns]
    }

    /// The scratch memory that each worker needs.
    pub fn scratch_bytes(&self) -> usize {
        self.rooms().iter().sum::<usize>() * size_of::<f32>()
    }
}
