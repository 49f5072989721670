//! Lowers a Winograd layer, in each of its forms.

use fewmul_compiler::{
    geometry::{Geometry, geometry},
    lowering::CHECKED,
    view::{BufferId, View},
};
use fewmul_ir::NodeId;

use super::{
    Element, Lowering,
    layers::{Operands, outputs_of},
};
use crate::{
    Format,
    cost::quad_blocks,
    method::{Blocks, Exchange, Form, Packing, ROW_BYTES, Sizes, Walk},
    offer::before_pooling,
    source::{Draft, body},
};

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
        draft.epilogue(&self.operands.stages).result(&self.operands.result).tiles(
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

impl Lowering<'_> {
    pub(super) fn winograd(&mut self, nodes: &[NodeId], tile: usize, form: Form) -> View {
        let (head, packing) = (nodes[0], Packing::of(tile, form));
        let (geometry, (chain, pools)) =
            (geometry(self.graph, head).expect(CHECKED), before_pooling(self.graph, nodes));
        let (mut operands, tensor) = self.map_operands(chain, nodes[nodes.len() - 1], 1);
        let sums = outputs_of(&geometry, geometry.filters);
        operands.stages.splice(..0, self.unscaling(head, packing, &sums));
        operands.input = self.in_chunks(operands.input);
        let weights = self.packed(head, &geometry, &geometry.axes.map(Walk::of), packing);
        let layer = Layer {
            geometry,
            tile,
            format: self.format,
            pools,
            product: Sizes::winograd(&geometry, tile),
            operands,
            weights,
        };
        match form {
            Form::Unfused(blocks) => self.unfused(&layer, blocks),
            Form::Fused => self.fused(&layer),
            Form::Quads(exchange) => self.quads(&layer, exchange),
        }
        tensor
    }

    fn unfused(&mut self, layer: &Layer, blocks: Blocks) {
        let (format, wave) = (self.format, self.gpu.device.hardware.target.wave);
        let Sizes { groups: points, pixels: tiles, depth, filters } = layer.product;
        // Both are padded to whole chunks, so that every access to them has 16 bytes.
        let (channels, padded_filters) =
            (depth.next_multiple_of(format.per_chunk()), filters.next_multiple_of(4));
        let mut by_points = |width, element| {
            self.builder.allocate_in_order(
                &[tiles, points, 1, 1, 1, width],
                &[1, 0, 2, 3, 4, 5],
                element,
            )
        };
        let (transformed, sums) =
            (by_points(channels, format.into()), by_points(padded_filters, Element::Float));

        let kernel = (self.builder.draft().matrix(format))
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
        self.builder.emit(kernel);

        let products = Geometry::new(
            &[tiles, points * channels],
            &[tiles, points * padded_filters],
            points,
            &[],
        );
        let operands = Operands { input: transformed, stages: Vec::new(), result: sums.clone() };
        self.product(&products, &products.axes.map(Walk::of), blocks, layer.weights, operands);

        let draft = layer.ending(self.builder.draft().reads("input", &sums));
        self.builder.emit(draft.streaming(body!("winograd_output"), tiles * padded_filters / 4));
    }

    fn fused(&mut self, layer: &Layer) {
        let target = &self.gpu.device.hardware.target;
        let (blocks, points) = (Blocks::fused(layer.tile, target), layer.product.groups);
        let has_chunks = self.has_chunks(&layer.operands.input);
        let buffers = 1 + usize::from(has_chunks && target.copies_async);
        let threads = (layer.tile + 2) * blocks.waves[1] * target.wave;
        let kernel = (layer.whole(self.builder.draft().matrix(self.format)))
            .number("WAVES_ACROSS", blocks.waves[1])
            .number("PATCHES_DOWN", blocks.patches[0])
            .number("READS_CHUNKS", has_chunks)
            .finish(
                body!("winograd_fused"),
                blocks.count(&layer.product) / points,
                threads,
                buffers * points * blocks.size()[0] * ROW_BYTES,
            );
        self.builder.emit(kernel);
    }

    fn quads(&mut self, layer: &Layer, exchange: Exchange) {
        // The tiles, each stage of weights, and the trades. The kernel asserts the sum.
        let stages = 1 + usize::from(self.gpu.device.hardware.target.copies_async);
        let kibibytes = 16 + 32 * stages + 16 * usize::from(exchange == Exchange::Shared);
        let kernel = (layer.whole(self.builder.draft()))
            .number("EXCHANGE_NUMBER", exchange as usize)
            .finish(body!("winograd_lanes"), quad_blocks(&layer.product), 256, kibibytes << 10);
        self.builder.emit(kernel);
    }
}
