//! How the work is cut up and how much memory it has, whatever the batch and the feature map.

use fewmul_compiler::geometry::Geometry;
use fewmul_winograd::winrs::{self, MOST_SUMMED, Region};

use crate::{
    conv::{direct::merges_taps, winograd::MOST_POINTS},
    cost::Machine,
    gemm::Panels,
    isa::{LINE, Registers},
};

/// The most filters in an N block, whose transformed gradients a task holds. Each block transforms the inputs
/// again.
pub const N_BLOCK: usize = 64;
/// The limit on an N block where no axis can be transformed, so that a tile has one point.
const DIRECT_N_BLOCK: usize = 256;
/// The floats from one point's products to the next's. The extra line spreads them over the cache's sets.
pub const PRODUCT_STRIDE: usize = LINE * N_BLOCK + LINE;

const TILE_POINTS: usize = MOST_POINTS * MOST_POINTS;
/// The fewest tiles that pay for transforming their products back.
const FEWEST_SUMMED: usize = 24;
/// The most tiles whose gradients at one point stay in the first-level cache.
const MOST_CACHED: usize = 128;

/// The floats from one tile to the next. A wide N block is read a part at a time, which would keep to a few of
/// the cache's sets without the extra line.
pub fn tile_stride(width: usize) -> usize {
    if width > N_BLOCK { (width.div_ceil(LINE) | 1) * LINE } else { width }
}

/// The N blocks, the buckets and the scratch memory of a filter's gradient.
#[derive(Clone, Copy, Debug)]
pub struct GradientPlan {
    pub geometry: Geometry,
    pub registers: Registers,
    pub threads: usize,
    pub n_blocks: Panels,
    pub segments: usize,
    /// The floats in a bucket from one tap to the next, and from one channel to the next. The filters
    /// are innermost, in whole vectors.
    pub strides: [usize; 2],
    /// Whether a task's part of a bucket stays in the cache from one K block to the next.
    pub is_bucket_cached: bool,
    /// The points of all the tiles that go through together.
    points: usize,
}

impl GradientPlan {
    /// A bucket has the channels within each tap if the result has, so that it is copied in long runs.
    pub fn new(geometry: Geometry, machine: &Machine, channels_last: bool) -> Self {
        let (Machine { registers, threads, .. }, cache) =
            (*machine, machine.private_cache as usize);
        let is_direct = geometry.axes[1..].iter().all(|axis| axis.kernel == 1 || axis.stride > 1);
        let max_nr = if is_direct { DIRECT_N_BLOCK } else { N_BLOCK } / registers.lanes;
        let n_blocks = Panels::new(geometry.filters, Registers { max_nr, ..registers });
        let strides = match channels_last || merges_taps(&geometry) {
            true => [geometry.channels, 1],
            false => [1, geometry.taps()],
        };
        let strides = strides.map(|rows| rows * n_blocks.padded());
        // The rest of the cache is for the products, and for the feature maps on their way in.
        let tile_bytes = TILE_POINTS * (n_blocks.widest() + LINE) * size_of::<f32>();
        let tiles = (cache * 3 / 8 / tile_bytes).clamp(FEWEST_SUMMED, MOST_SUMMED);
        let points = if is_direct { MOST_CACHED } else { tiles * TILE_POINTS };
        let filter_bytes = geometry.channels * geometry.taps() * size_of::<f32>();
        let is_bucket_cached = filter_bytes * n_blocks.widest() <= cache / 3;
        let bucket_bytes = geometry.groups * filter_bytes * n_blocks.padded();
        let segments =
            winrs::segments(threads, geometry.groups * n_blocks.count, bucket_bytes, cache / 2);
        Self { geometry, registers, threads, n_blocks, segments, strides, is_bucket_cached, points }
    }

    /// The floats of a bucket, for all the groups.
    pub fn bucket_size(&self) -> usize {
        let g = &self.geometry;
        g.groups * g.channels * g.taps() * self.n_blocks.padded()
    }

    /// Whether a row of taps counts as the channels of one tap.
    pub fn merges_taps(&self, region: &Region) -> bool {
        region.points() == 1 && merges_taps(&self.geometry)
    }

    /// The floats that are read from each pixel on.
    pub fn read_length(&self, region: &Region) -> usize {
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

    /// How many K blocks a region's tiles are cut into.
    pub fn k_blocks(&self, region: &Region) -> usize {
        let most = if region.points() > MOST_POINTS { MOST_SUMMED } else { MOST_CACHED };
        self.tiles(region).div_ceil(most.min(self.points / region.points()))
    }

    /// The floats for the transformed gradients, the transformed inputs, the products of a column of
    /// points, and the products that are half transformed back.
    pub fn scratch_sizes(&self) -> [usize; 4] {
        let [gradients, inputs] = [self.n_blocks.widest(), LINE]
            .map(|width| self.points * tile_stride(width) + TILE_POINTS * LINE);
        let taps = self.geometry.axes[1].kernel.min(MOST_POINTS - 1);
        let columns = MOST_POINTS * PRODUCT_STRIDE;
        [gradients, inputs, columns, taps * columns]
    }

    /// The scratch memory that each worker needs.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_sizes().iter().sum::<usize>() * size_of::<f32>()
    }
}
