//! The candidates of unfused Winograd, which may take its tiles in chunks that stay in the last cache.

use fewmul_compiler::{Candidate, Schedule, geometry::Geometry};

use super::Pricing;
use crate::{
    algorithm::{BlockShape, Chunked, GemmSize, WeightLayout, WinogradVariant},
    choice::Choice,
    cost::Demand,
};

/// Beyond this many, a step's launches would swamp its plan.
const MOST_CHUNKS: usize = 1024;
/// The sizes of a chunk that are priced. A smaller one may fill the multiprocessors more evenly.
const SIZES_TRIED: usize = 8;

impl Pricing<'_> {
    /// The best few block shapes for all the tiles at once, and the best way to cut them into chunks.
    pub(super) fn unfused(&self, layer: &Geometry, tile: usize) -> Vec<Candidate<Choice>> {
        let gemm = GemmSize::winograd(layer, tile);
        let with = |own| self.tiled(layer, tile, WinogradVariant::Unfused(own));
        let most_tiles = self.gpu.overrides.chunk_tiles.unwrap_or(usize::MAX);
        let (count, tiles) = (self.wanted_chunks(), gemm.pixels.min(most_tiles));
        let cut = |blocks| match count {
            Some(count) => Chunked::evenly(blocks, &gemm, count),
            None => Chunked { blocks, tiles },
        };
        let mut all = self.schedules(|blocks| with(cut(blocks)), &[1]);
        let overrides = self.gpu.overrides;
        if self.schedule.is_none() && overrides.blocks.or(overrides.chunk_tiles).is_none() {
            let shapes = BlockShape::shapes(self.gpu.target(), self.format()).into_iter();
            let cuts = shapes.flat_map(|blocks| self.cuts(blocks, &gemm)).map(with);
            all.extend(cuts.min_by(|a, b| a.seconds.total_cmp(&b.seconds)));
        }
        all
    }

    /// The chunks in the schedule that has been asked for.
    fn wanted_chunks(&self) -> Option<usize> {
        match self.schedule? {
            Schedule::Chunks { count: count @ 1..=MOST_CHUNKS, .. } => Some(count),
            _ => None,
        }
    }

    /// The largest chunks that stay in the cache and have a block for each multiprocessor. There are
    /// none if all the tiles stay there anyway.
    fn cuts(&self, blocks: BlockShape, gemm: &GemmSize) -> Vec<Chunked> {
        let room = self.room_for_tiles(gemm);
        let (pixels, hardware) = (blocks.size()[0], &self.gpu.device.hardware);
        let sizes = (1..=room / pixels).rev().take(SIZES_TRIED).filter(|_| room < gemm.pixels);
        let counts = sizes.map(|rows| gemm.pixels.div_ceil(rows * pixels));
        let cuts = counts.map(|count| Chunked::evenly(blocks, gemm, count));
        let suits = |own: &Chunked| {
            own.count(gemm) <= MOST_CHUNKS
                && blocks.count(&own.gemm(gemm)) >= hardware.multiprocessors
        };
        let mut cuts = Vec::from_iter(cuts.filter(suits));
        cuts.dedup();
        cuts
    }

    fn transformed_weight_bytes(&self, gemm: &GemmSize) -> usize {
        WeightLayout::Winograd(gemm.groups.isqrt() - 2).bytes(gemm, self.format())
    }

    /// How many tiles fit in the cache beside the weights: their workspace, and the inputs and results
    /// that pass through meanwhile. A quarter is kept free, since no cache is fully associative.
    fn room_for_tiles(&self, gemm: &GemmSize) -> usize {
        let usable = self.gpu.device.hardware.cache_bytes / 4 * 3;
        let [inputs, sums] = Chunked::tile_bytes(gemm, self.format());
        let each = inputs + sums + self.traffic().div_ceil(gemm.pixels.max(1));
        usable.saturating_sub(self.transformed_weight_bytes(gemm)) / each.max(1)
    }

    /// Three launches for each chunk, and the workspace that they share.
    pub(super) fn chunk_demands(&self, gemm: &GemmSize, cut: Chunked) -> (Vec<Demand>, usize) {
        let (roofline, count) = (self.roofline(), cut.count(gemm));
        let [inputs, sums] = Chunked::tile_bytes(gemm, self.format()).map(|each| each * cut.tiles);
        let (weights, half) = (self.transformed_weight_bytes(gemm), self.traffic() / count / 2);
        let stays = cut.tiles <= self.room_for_tiles(gemm);
        let transform = |workspace| match stays {
            true => roofline.stream_and_cache(half, workspace),
            false => roofline.stream(half + workspace),
        };
        let launches = |chunk| {
            let from_memory = match stays {
                true if chunk > 0 => 0,
                true => weights,
                false => inputs + weights + sums,
            };
            // The last chunk's GEMM is as large as the others.
            let products = roofline.gemm(&cut.gemm(gemm), cut.blocks, from_memory);
            [transform(inputs)].into_iter().chain(products).chain([transform(sums)])
        };
        ((0..count).flat_map(launches).collect(), inputs + sums)
    }
}
