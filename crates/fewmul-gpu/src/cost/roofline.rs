//! What each kernel asks of a device.

use fewmul_compiler::geometry::Geometry;

use super::{CACHE_RATE, Demand, Work};
use crate::{
    Footprint, Format, Hardware, Vendor,
    algorithm::{
        BitBlockShape, BitPath, BlockShape, Exchange, GemmSize, QUAD_BLOCK, QUAD_STEP, ROW_BYTES,
    },
};

/// The demands on one device, in one format.
#[derive(Clone, Copy)]
pub struct Roofline<'a> {
    pub hardware: &'a Hardware,
    pub format: Format,
}

impl Roofline<'_> {
    /// A kernel that only moves this much through the device's memory.
    pub fn stream(self, bytes: usize) -> Demand {
        Demand {
            memory_seconds: bytes as f64 / self.hardware.bytes_per_second,
            cycle_seconds: 1.0 / self.hardware.clock,
            blocks: 0,
            resident: 1,
            steps: 0,
            work: Work::default(),
        }
    }

    /// As [`Self::stream`], for a kernel that also moves `cached` bytes that stay in the last cache.
    pub fn stream_and_cache(self, bytes: usize, cached: usize) -> Demand {
        let (own, Hardware { multiprocessors, clock, .. }) = (self.stream(bytes), self.hardware);
        let seconds = (bytes + cached) as f64 / (CACHE_RATE * *multiprocessors as f64 * clock);
        Demand { memory_seconds: own.memory_seconds.max(seconds), ..own }
    }

    fn kernel(
        self,
        blocks: usize,
        each: Footprint,
        steps: usize,
        work: Work,
        bytes: usize,
    ) -> Demand {
        Demand {
            blocks: blocks.div_ceil(self.hardware.multiprocessors),
            resident: self.hardware.resident_blocks(each),
            steps,
            work,
            ..self.stream(bytes)
        }
    }

    /// What the lanes of a wave read from shared memory for its patches, as a multiple of their size.
    fn repeats(self) -> usize {
        if self.hardware.target.has_small_fragments(self.format) { 1 } else { 2 }
    }

    /// The products in fp16 that take the matrix units as long as these. TF32 has half the rate.
    fn on_matrix_units(self, products: usize) -> usize {
        products * self.format.bytes() / Format::Fp16.bytes()
    }

    /// `product.cu`, and the kernel that reduces split-K. `bytes` are those of its operands and result.
    pub fn gemm(self, gemm: &GemmSize, blocks: BlockShape, bytes: usize) -> Vec<Demand> {
        let ([pixels, filters], k) = (blocks.size(), self.format.step_k());
        let copied = (pixels + filters) * ROW_BYTES;
        let read =
            (pixels * blocks.waves[1] + filters * blocks.waves[0]) * ROW_BYTES * self.repeats();
        let products = pixels * filters * k;
        let (matrix_products, plain_products) = match self.format.uses_matrix_units() {
            true => (self.on_matrix_units(products), 0),
            false => (0, products),
        };
        let work = Work {
            matrix_products,
            arithmetic: plain_products + copied / 2,
            shared_bytes: copied + read,
            cache_bytes: copied,
        };
        let steps = gemm.k.div_ceil(k).div_ceil(blocks.splits);
        let each = Footprint::gemm(blocks, &self.hardware.target, self.format);
        let parts = partial_bytes(gemm, blocks);
        let main = self.kernel(blocks.count(gemm), each, steps, work, bytes + parts);
        [main].into_iter().chain((parts > 0).then(|| self.stream(parts))).collect()
    }

    /// `winograd_fused.cu`. Each block reads the weights of all the points, which is what bounds it.
    pub fn fused(self, gemm: &GemmSize, tile: usize, bytes: usize) -> Demand {
        let (blocks, k) = (BlockShape::fused(tile), self.format.step_k());
        let ([tiles, filters], points) = (blocks.size(), gemm.groups);
        let [inputs, weights] = [tiles, filters].map(|rows| points * rows * ROW_BYTES);
        let work = Work {
            matrix_products: self.on_matrix_units(points * tiles * filters * k),
            // Each of the two passes takes up to three instructions for a word.
            arithmetic: 2 * 3 * inputs / 4,
            // The inputs arrive, each pass reads and writes them, and the waves read their points.
            shared_bytes: inputs * (5 + blocks.waves[1] * self.repeats()) + weights,
            cache_bytes: inputs + weights,
        };
        let each = Footprint::fused(tile, &self.hardware.target);
        self.kernel(blocks.count(gemm) / points, each, gemm.k.div_ceil(k), work, bytes)
    }

    /// `bit_layer.cu`, for inputs without a zero.
    pub fn binary(
        self,
        layer: &Geometry,
        blocks: BitBlockShape,
        pools: bool,
        bytes: usize,
    ) -> Demand {
        let ([pixels, filters], [steps, step_blocks]) =
            (blocks.tile.size(), blocks.steps(layer, &self.hardware.target));
        let (row_bytes, [down, across]) = (16 * step_blocks, blocks.tile.waves);
        let (copied, read) = (pixels + filters, pixels * across + filters * down);
        // A bit MMA has 16 times the rate of fp16's, and AND takes 8 more columns for each wave's own ones.
        // NVIDIA's population count has a quarter of the rate of other instructions.
        let word_cost = if self.hardware.target.vendor == Vendor::Nvidia { 6 } else { 2 };
        let words = layer.channels.div_ceil(32).min(4);
        let (columns, counting, repeats) = match blocks.path {
            BitPath::Xor => (filters, 0, 1),
            BitPath::And => (filters + 8 * across, 0, 1),
            BitPath::Popcount => (0, words * word_cost, 4),
        };
        let each = Footprint::binary(blocks, step_blocks, &self.hardware.target);
        // The epilogue takes about 16 instructions for each sum, which is more than a short main loop.
        let ending = 16 * pixels * filters / steps;
        let work = Work {
            matrix_products: pixels * columns * 8 * step_blocks,
            arithmetic: pixels * filters * counting * step_blocks
                + 48 * each.threads
                + 8 * copied * step_blocks
                + ending,
            shared_bytes: (copied + repeats * read) * row_bytes,
            cache_bytes: copied * row_bytes,
        };
        self.kernel(blocks.count(layer, pools), each, steps, work, bytes)
    }

    /// `winograd_lanes.cu`.
    pub fn quads(self, gemm: &GemmSize, exchange: Exchange, bytes: usize) -> Demand {
        let [tiles, filters] = QUAD_BLOCK;
        let [inputs, weights] = QUAD_BLOCK.map(|rows| 16 * rows * QUAD_STEP * size_of::<f32>());
        // Its 8 waves each read all the inputs, and an eighth of the weights.
        let (traded, extra_inputs, weight_reads) = match exchange {
            Exchange::Lanes => (inputs, 0, 2),
            Exchange::Shared => (2 * inputs, 0, 2),
            Exchange::Private => (0, inputs, 8),
        };
        let products = 16 * tiles * filters * QUAD_STEP;
        let work = Work {
            matrix_products: 0,
            // Each access to shared memory takes a turn from the arithmetic too.
            arithmetic: products + inputs + traded / 4 + weight_reads * weights / 4,
            shared_bytes: 9 * inputs + (1 + weight_reads) * weights + traded,
            cache_bytes: inputs + extra_inputs + weights,
        };
        let each = Footprint::quads(exchange, &self.hardware.target);
        self.kernel(quad_blocks(gemm), each, gemm.k.div_ceil(QUAD_STEP), work, bytes)
    }
}

/// The workspace for the partial sums of split-K.
pub fn partial_bytes(gemm: &GemmSize, blocks: BlockShape) -> usize {
    let each = gemm.groups * gemm.pixels * gemm.filters * size_of::<f32>();
    if blocks.splits > 1 { blocks.splits * each } else { 0 }
}

pub fn quad_blocks(gemm: &GemmSize) -> usize {
    gemm.pixels.div_ceil(QUAD_BLOCK[0]) * gemm.filters.div_ceil(QUAD_BLOCK[1])
}
