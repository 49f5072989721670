//! Lowers a Winograd layer, in each of its forms, and the kernels that mend its result.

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
    layers::{Operands, map_operands, outputs_of},
    weights::{packed, unscaling},
};
use crate::{
    Footprint, Format,
    algorithm::{Blocks, Exchange, Sizes, Walk, WeightLayout, WinogradVariant},
    cost::quad_blocks,
    source::{Draft, STREAMING_THREADS, body},
    templates::before_pooling,
};

/// The threads that share a pixel in `winograd_energy.cu`.
const ENERGY_PARTS: usize = 8;

/// What the forms have in common.
struct Layer {
    geometry: Geometry,
    tile: usize,
    format: Format,
    pools: bool,
    product: Sizes,
    operands: Operands,
    weights: BufferId,
}

impl Layer {
    /// The part of a kernel that ends in the layer's result.
    fn ending<'a>(&self, draft: Draft<'a>) -> Draft<'a> {
        draft.epilogue(&self.operands.epilogue).result(&self.operands.result).tiles(
            &self.geometry,
            self.tile,
            self.format,
            self.pools,
        )
    }

    /// And of one that is the whole layer.
    fn whole<'a>(&self, draft: Draft<'a>) -> Draft<'a> {
        self.ending(draft.reads("input", &self.operands.input).flat("weights", self.weights, false))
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
    let (mut operands, tensor) = map_operands(ctx, chain, nodes[nodes.len() - 1], 1);
    operands.input = ctx.builder.in_chunks(operands.input);
    // In fp16 each layout has a scale of its own, which the epilogue takes out again.
    let [layer, direct] = [WeightLayout::of(tile, variant), WeightLayout::Direct].map(|layout| {
        let (mut operands, sums) = (operands.clone(), outputs_of(&geometry, geometry.filters));
        operands.epilogue.splice(..0, unscaling(ctx, head, layout, &sums));
        Layer {
            geometry,
            tile,
            format: ctx.builder.format,
            pools,
            product: Sizes::winograd(&geometry, tile),
            operands,
            weights: packed(ctx, head, &geometry, &geometry.axes.map(Walk::of), layout),
        }
    });
    match variant {
        WinogradVariant::Unfused(blocks) => ctx.builder.unfused(&layer, blocks),
        WinogradVariant::Fused => ctx.builder.fused(&layer),
        WinogradVariant::Quads(exchange) => ctx.builder.quads(&layer, exchange),
    }
    let energies = energies(ctx, head, &layer);
    ctx.builder.mend(&direct, &energies);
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
    let kernel = (ctx.builder.draft().layer(geometry, &geometry.axes.map(Walk::of)))
        .number("PARTS", ENERGY_PARTS)
        .number("RUN", layer.format.per_chunk())
        .reads("input", input)
        .reads("gains", &gains)
        .result(&energies)
        .finish(
            body!("winograd_energy"),
            (geometry.input_pixels() * ENERGY_PARTS).div_ceil(STREAMING_THREADS),
            STREAMING_THREADS,
            8 * STREAMING_THREADS,
        );
    ctx.builder.emit(kernel);
    energies
}

impl Builder<'_> {
    /// `layer` has the weights of a direct product.
    fn mend(&mut self, layer: &Layer, energies: &View) {
        let (geometry, tile) = (&layer.geometry, layer.tile);
        let direct = Sizes::direct(geometry, &geometry.axes.map(Walk::of));
        let [filters, depth] = WeightLayout::Direct.padded(&direct, layer.format);
        // That of fp32 in either format, since fp16 promises nothing about a single window's error.
        let growth = Transform::new(tile, 3).expect("it has 4 or 6 points").growth();
        let error = expected_error(growth * growth, geometry.channels);
        let stored = layer.product.pixels * (tile >> u8::from(layer.pools)).pow(2);
        let kernel = (layer.whole(self.draft().matrix(layer.format).reads("energies", energies)))
            .size("PADDED_FILTERS", filters)
            .size("PADDED_DEPTH", depth)
            .float("LEAST_SHARE", least_share(geometry.taps(), layer.product.groups, error))
            .float("LEAST_ENERGY", *SOUND_ENERGIES.start())
            .float("MOST_ENERGY", *SOUND_ENERGIES.end())
            .streaming(body!("winograd_mend"), stored);
        self.emit(kernel);
    }

    fn unfused(&mut self, layer: &Layer, blocks: Blocks) {
        let (format, wave) = (self.format, self.gpu.device.hardware.target.wave);
        let Sizes { groups: points, pixels: tiles, depth, filters } = layer.product;
        // Both are padded to whole chunks, so that every access to them has 16 bytes.
        let (channels, padded_filters) =
            (depth.next_multiple_of(format.per_chunk()), filters.next_multiple_of(4));
        let mut by_points = |width, element| {
            self.allocate_in_order(&[tiles, points, 1, 1, 1, width], &[1, 0, 2, 3, 4, 5], element)
        };
        let (transformed, sums) =
            (by_points(channels, format.dtype()), by_points(padded_filters, DType::F32));

        let kernel = (self.draft().matrix(format))
            .reads("input", &layer.operands.input)
            .epilogue(&[])
            .result(&transformed)
            .tiles(&layer.geometry, layer.tile, format, false)
            .finish(
                body!("winograd_input"),
                (tiles * channels / format.per_chunk()).div_ceil(wave),
                (layer.tile + 2) * wave,
                0,
            );
        self.emit(kernel);

        let products = Geometry::new(
            &[tiles, points * channels],
            &[tiles, points * padded_filters],
            points,
            &[],
        );
        let operands = Operands { input: transformed, epilogue: Vec::new(), result: sums.clone() };
        self.product(&products, &products.axes.map(Walk::of), blocks, layer.weights, operands);

        let draft = layer.ending(self.draft().reads("input", &sums));
        self.emit(draft.streaming(body!("winograd_output"), tiles * padded_filters / 4));
    }

    fn fused(&mut self, layer: &Layer) {
        let target = &self.gpu.device.hardware.target;
        let (blocks, points) = (Blocks::fused(layer.tile, target), layer.product.groups);
        let has_chunks = self.has_chunks(&layer.operands.input);
        let Footprint { threads, shared_bytes, .. } =
            Footprint::fused(layer.tile, target, has_chunks);
        let kernel = (layer.whole(self.draft().matrix(self.format)))
            .number("WAVES_ACROSS", blocks.waves[1])
            .number("PATCHES_DOWN", blocks.patches[0])
            .number("READS_CHUNKS", has_chunks)
            .finish(
                body!("winograd_fused"),
                blocks.count(&layer.product) / points,
                threads,
                shared_bytes,
            );
        self.emit(kernel);
    }

    fn quads(&mut self, layer: &Layer, exchange: Exchange) {
        let Footprint { threads, shared_bytes, .. } =
            Footprint::quads(exchange, &self.gpu.device.hardware.target);
        let kernel = (layer.whole(self.draft()))
            .number("EXCHANGE_NUMBER", exchange as usize)
            .finish(body!("winograd_lanes"), quad_blocks(&layer.product), threads, shared_bytes);
        self.emit(kernel);
    }
}
