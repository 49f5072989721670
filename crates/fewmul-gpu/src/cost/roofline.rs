//! What each kernel asks of a device.

use fewmul_compiler::geometry::Geometry;

use super::{Demand, Work};
use crate::{
    Footprint, Format, Hardware, Matrix,
    algorithm::{
        BitBlocks, BitPath, Blocks, Exchange, PATCH_FILTERS, PATCH_PIXELS, QUAD_BLOCK, QUAD_STEP,
        ROW_BYTES, Sizes,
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

    /// What the lanes of a wave read from shared memory for its patches, against their plain size.
    fn repeats(self) -> usize {
        if self.format == Format::Fp16 && self.hardware.target.matrix != Some(Matrix::Wmma) {
            1
        } else {
            2
        }
    }

    /// `product.cu`, and the kernel that adds up its parts. `bytes` are those of its operands and result.
    pub fn product(self, product: &Sizes, blocks: Blocks, bytes: usize) -> Vec<Demand> {
        let ([pixels, filters], depth) = (blocks.size(), self.format.step_depth());
        let copied = (pixels + filters) * ROW_BYTES;
        let read =
            (pixels * blocks.waves[1] + filters * blocks.waves[0]) * ROW_BYTES * self.repeats();
        let products = pixels * filters * depth;
        let on_matrix_units = if self.format == Format::Fp16 { products } else { 0 };
        let work = Work {
            matrix_products: on_matrix_units,
            arithmetic: products - on_matrix_units + copied / 2,
            shared_bytes: copied + read,
            cache_bytes: copied,
        };
        let steps = product.depth.div_ceil(depth).div_ceil(blocks.splits);
        let each = Footprint::product(blocks, &self.hardware.target, self.format);
        let parts = partial_bytes(product, blocks);
        let main = self.kernel(blocks.count(product), each, steps, work, bytes + parts);
        [main].into_iter().chain((parts > 0).then(|| self.stream(parts))).collect()
    }

    /// `winograd_fused.cu`. Each block reads the weights of all the points, which is what bounds it.
    pub fn fused(self, product: &Sizes, tile: usize, bytes: usize) -> Demand {
        let (blocks, depth) =
            (Blocks::fused(tile, &self.hardware.target), self.format.step_depth());
        let ([tiles, filters], points) = (blocks.size(), product.groups);
        // A row of points draws on about `tile` rows of inputs.
        let inputs = points * tiles * tile;
        let work = Work {
            matrix_products: points * tiles * filters * depth,
            arithmetic: 3 * inputs * depth,
            shared_bytes: (inputs + points * (tiles * (2 + blocks.waves[1]) + filters)) * ROW_BYTES,
            cache_bytes: points * (tiles + filters) * ROW_BYTES,
        };
        let has_chunks = product.depth.is_multiple_of(self.format.per_chunk());
        let each = Footprint::fused(tile, &self.hardware.target, has_chunks);
        self.kernel(
            blocks.count(product) / points,
            each,
            product.depth.div_ceil(depth),
            work,
            bytes,
        )
    }

    /// `bit_layer.cu`, whose step here is 128 bits. Its loads go through the memory that is also shared.
    pub fn binary(self, layer: &Geometry, blocks: BitBlocks, pools: bool, bytes: usize) -> Demand {
        let (pixels, filters) = (blocks.patches * PATCH_PIXELS, BitBlocks::WAVES * PATCH_FILTERS);
        // A population count runs at a quarter of the rate, and bit MMAs at 16 times that of fp16.
        let counting = if blocks.path == BitPath::Popcount {
            4 * 6 * pixels * filters
        } else {
            pixels * filters
        };
        let work = Work {
            matrix_products: 0,
            arithmetic: counting + 32 * pixels * BitBlocks::WAVES,
            shared_bytes: 32 * (BitBlocks::WAVES * pixels + filters),
            cache_bytes: 16 * (pixels + filters),
        };
        self.kernel(
            blocks.count(layer, pools),
            Footprint::binary(blocks, &self.hardware.target),
            layer.taps() * layer.channels.div_ceil(128),
            work,
            bytes,
        )
    }

    /// `winograd_lanes.cu`.
    pub fn quads(self, product: &Sizes, exchange: Exchange, bytes: usize) -> Demand {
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
        self.kernel(quad_blocks(product), each, product.depth.div_ceil(QUAD_STEP), work, bytes)
    }
}

/// The room for the sums of a product whose depth is split.
pub fn partial_bytes(product: &Sizes, blocks: Blocks) -> usize {
    let each = product.groups * product.pixels * product.filters * size_of::<f32>();
    if blocks.splits > 1 { blocks.splits * each } else { 0 }
}

pub fn quad_blocks(product: &Sizes) -> usize {
    product.pixels.div_ceil(QUAD_BLOCK[0]) * product.filters.div_ceil(QUAD_BLOCK[1])
}
