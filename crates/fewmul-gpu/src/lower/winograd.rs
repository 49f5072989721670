//! Lowers a Winograd layer, in each of its variants, and the guard that follows it: two kernels that find
//! the outputs which a value outside their own window has spoiled, and recompute those directly.

use fewmul_compiler::{
    CHECKED,
    geometry::{Geometry, geometry},
    lowering::Emit,
    view::{BufferId, Layout, View},
};
use fewmul_ir::{DType, NodeId, Tensor};
use fewmul_winograd::{
    Transform, expected_error,
    guard::{SOUND_ENERGIES, into_gains, least_share},
};

use super::{
    builder::{Builder, Lowering, lifted},
    layers::{Operands, feature_map_operands, outputs_of},
    weights::{packed, unscaling},
};
use crate::{
    Footprint, Format,
    algorithm::{
        BlockShape, Chunked, ConvAxis, Exchange, GemmSize, WeightLayout, WinogradVariant,
        with_whole_vectors,
    },
    cost::quad_blocks,
    source::{KernelWriter, STREAMING_THREADS, body},
    templates::before_pooling,
};

/// The threads that share a pixel in `winograd_energy.cu`.
const ENERGY_PARTS: usize = 8;

/// What the variants have in common.
struct Layer {
    geometry: Geometry,
    tile: usize,
    format: Format,
    pools: bool,
    gemm: GemmSize,
    operands: Operands,
    weights: BufferId,
}

impl Layer {
    /// Writes what a kernel needs to store the layer's result.
    fn ending<'a>(&self, writer: KernelWriter<'a>) -> KernelWriter<'a> {
        let Self { geometry, operands, .. } = self;
        let writer = writer.epilogue(&operands.epilogue).result(&operands.result);
        writer.tiles(geometry, self.tile, self.format, self.pools)
    }

    /// Writes what a kernel needs to compute the whole layer.
    fn whole<'a>(&self, writer: KernelWriter<'a>) -> KernelWriter<'a> {
        let writer = writer.reads("input", &self.operands.input);
        self.ending(writer.flat("weights", self.weights, false))
    }
}

pub fn winograd(
    ctx: &mut Lowering,
    nodes: &[NodeId],
    tile: usize,
    variant: WinogradVariant,
) -> View {
    let head = nodes[0];
    let (geometry, (chain, pools)) =
        (geometry(ctx.graph, head).expect(CHECKED), before_pooling(ctx.graph, nodes));
    let (mut operands, tensor) = feature_map_operands(ctx, chain, nodes[nodes.len() - 1], 1);
    // The fused kernel reads only whole vectors. The others can gather single values.
    let width =
        if variant == WinogradVariant::Fused { ctx.builder.format.vector_width() } else { 1 };
    operands.input =
        ctx.builder.vectorised(operands.input, geometry.channels.next_multiple_of(width));
    // In fp16 each layout has a scale of its own, which the epilogue takes out again.
    let [layer, direct] = [WeightLayout::of(tile, variant), WeightLayout::Direct].map(|layout| {
        let (mut operands, sums) = (operands.clone(), outputs_of(&geometry, geometry.filters));
        operands.epilogue.splice(..0, unscaling(ctx, head, layout, &sums));
        let weights = packed(ctx, head, &geometry, &ConvAxis::all(&geometry), layout);
        let (format, gemm) = (ctx.builder.format, GemmSize::winograd(&geometry, tile));
        Layer { geometry, tile, format, pools, gemm, operands, weights }
    });
    match variant {
        WinogradVariant::Unfused(cut) => ctx.builder.unfused(&layer, cut),
        WinogradVariant::Fused => ctx.builder.fused(&layer),
        WinogradVariant::Quads(exchange) => ctx.builder.quads(&layer, exchange),
    }
    let energies = energies(ctx, head, &layer);
    ctx.builder.recompute_spoiled(&direct, &energies);
    tensor
}

/// The guard's energy of each input pixel.
fn energies(ctx: &mut Lowering, head: NodeId, layer: &Layer) -> View {
    let (input, geometry) = (&layer.operands.input, &layer.geometry);
    let weights = ctx.graph.constant(ctx.graph[head].inputs[1]).expect("Winograd needs that");
    let mut gains = vec![0.0; geometry.channels];
    for (i, kernel) in weights.values::<f32>().expect(CHECKED).chunks(geometry.taps()).enumerate() {
        gains[i % geometry.channels] += kernel.iter().map(|w| w * w).sum::<f32>();
    }
    into_gains(&mut gains);
    let gains = lifted(&ctx.builder.constant(Tensor::vector(gains)));
    let shape = [&input.shape[..5], &[1]].concat();
    let energies = ctx.builder.allocate(&shape, Layout::Nchw, DType::F32);
    let blocks = (geometry.input_pixels() * ENERGY_PARTS).div_ceil(STREAMING_THREADS);
    let kernel = (ctx.builder.writer().layer(geometry))
        .number("PARTS", ENERGY_PARTS)
        .number("RUN", layer.format.vector_width())
        .reads("input", input)
        .reads("gains", &gains)
        .result(&energies)
        .finish(body!("winograd_energy"), blocks, STREAMING_THREADS, 8 * STREAMING_THREADS);
    ctx.builder.emit(kernel);
    energies
}

impl Builder<'_> {
    /// `winograd_mend.cu`. `layer` has its weights in the direct layout.
    fn recompute_spoiled(&mut self, layer: &Layer, energies: &View) {
        let (geometry, tile) = (&layer.geometry, layer.tile);
        let padded = with_whole_vectors(geometry, layer.format);
        let [filters, k] = WeightLayout::Direct.padded(&GemmSize::direct(&padded), layer.format);
        // The error of fp32 in any format, since the others promise nothing about a single window's error.
        let growth = Transform::new(tile, 3).expect("it has 4 or 6 points").growth();
        let error = expected_error(growth * growth, geometry.channels);
        let stored = layer.gemm.pixels * (tile >> u8::from(layer.pools)).pow(2);
        let kernel = (layer.whole(self.writer().matrix(layer.format).reads("energies", energies)))
            .size("PADDED_FILTERS", filters)
            .size("PADDED_DEPTH", k)
            .size("TAP_DEPTH", padded.channels)
            .float("LEAST_SHARE", least_share(geometry.taps(), layer.gemm.groups, error))
            .float("LEAST_ENERGY", *SOUND_ENERGIES.start())
            .float("MOST_ENERGY", *SOUND_ENERGIES.end())
            .streaming(body!("winograd_mend"), stored);
        self.emit(kernel);
    }

    /// Every chunk has the same three kernels, since the transforms read its number from memory. The
    /// GEMM of a shorter last chunk also multiplies what the one before has left, which nothing reads.
    fn unfused(&mut self, layer: &Layer, cut: Chunked) {
        let (format, wave, points) = (self.format, self.gpu.target().wave, layer.gemm.groups);
        let (tiles, [channels, filters]) = (cut.tiles, Chunked::widths(&layer.gemm, format));
        let mut by_points = |width, element| {
            self.allocate_in_order(&[tiles, points, 1, 1, 1, width], &[1, 0, 2, 3, 4, 5], element)
        };
        let (transformed, sums) =
            (by_points(channels, format.dtype()), by_points(filters, DType::F32));
        let [inputs, outputs] = [channels, filters].map(|width| [tiles, points * width]);
        let products = Geometry::new(&inputs, &outputs, points, &[]);
        let input_blocks = (tiles * channels / format.vector_width()).div_ceil(wave);

        for chunk in 0..cut.count(&layer.gemm) {
            let number = self.chunk_number(chunk);
            let kernel = (self.writer().matrix(format).size("CHUNK_TILES", tiles))
                .flat("chunk", number, false)
                .reads("input", &layer.operands.input)
                .epilogue(&[])
                .result(&transformed)
                .tiles(&layer.geometry, layer.tile, format, false)
                .finish(body!("winograd_input"), input_blocks, (layer.tile + 2) * wave, 0);
            self.emit(kernel);

            let (input, result) = (transformed.clone(), sums.clone());
            let operands = Operands { input, epilogue: Vec::new(), result };
            self.gemm(&products, &ConvAxis::all(&products), cut.blocks, layer.weights, operands);

            let writer = self.writer().size("CHUNK_TILES", tiles).flat("chunk", number, false);
            let writer = layer.ending(writer.reads("input", &sums));
            self.emit(writer.streaming(body!("winograd_output"), tiles * filters / 4));
        }
    }

    /// A buffer that holds `chunk`, which the segment's layers share. Chunks are asked for in order.
    fn chunk_number(&mut self, chunk: usize) -> BufferId {
        if chunk == self.chunk_numbers.len() {
            let view = self.constant(Tensor::vector(vec![chunk as u32]));
            self.chunk_numbers.push(view.buffer);
        }
        self.chunk_numbers[chunk]
    }

    fn fused(&mut self, layer: &Layer) {
        let blocks = BlockShape::fused(layer.tile);
        let count = blocks.count(&layer.gemm) / layer.gemm.groups;
        let Footprint { threads, shared_bytes, .. } =
            Footprint::fused(layer.tile, self.gpu.target());
        let kernel = (layer.whole(self.writer().matrix(self.format)).packed_transform())
            .block_shape(blocks)
            .finish(body!("winograd_fused"), count, threads, shared_bytes);
        self.emit(kernel);
    }

    fn quads(&mut self, layer: &Layer, exchange: Exchange) {
        let Footprint { threads, shared_bytes, .. } = Footprint::quads(exchange, self.gpu.target());
        let kernel = (layer.whole(self.writer()))
            .number("EXCHANGE_NUMBER", exchange as usize)
            .finish(body!("winograd_lanes"), quad_blocks(&layer.gemm), threads, shared_bytes);
        self.emit(kernel);
    }
}
