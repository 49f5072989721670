//! Lowers convolutions and matrix products without Winograd, and pooling.

use fewmul_compiler::{
    CHECKED,
    geometry::{Geometry, Product, geometry},
    lowering::{Emit, PostOp, change_operands},
    view::{BufferId, Layout, View},
};
use fewmul_ir::{
    DType, NodeId, Op, Tensor,
    ops::{Binary, Statistic},
};

use super::{
    builder::{Builder, Lowering, lifted},
    weights::{packed, unscaling},
};
use crate::{
    Footprint,
    algorithm::{Blocks, Sizes, Walk, WeightLayout, phases},
    source::{AXES, aligned_run, body},
};

/// Channels-last, for the axes `[n, group, z, y, x, channel]`.
const PIXEL_ORDER: [usize; AXES] = [0, 2, 3, 4, 1, 5];

/// A map `[N, C, ...]` in a layer's coordinates.
pub fn in_groups(view: &View, groups: usize) -> View {
    let (shape, missing) = (&view.shape, vec![1; 5 - view.shape.len()]);
    let split =
        view.reshape(&[&[shape[0], groups, shape[1] / groups], &missing[..], &shape[2..]].concat());
    split.expect("any axis can be split").permute(&[0, 1, 3, 4, 5, 2])
}

/// The same for a batch of matrices, if strides can express that.
fn in_rows(view: &View, layer: &Geometry) -> Option<View> {
    let (groups, rows) = (layer.groups, layer.batch);
    let matrices = view.reshape(&[groups, rows, 1, 1, 1, view.elements() / groups / rows])?;
    Some(matrices.permute(&[1, 0, 2, 3, 4, 5]))
}

/// A layer's outputs, in its coordinates.
pub fn outputs_of(layer: &Geometry, channels: usize) -> Vec<usize> {
    [&[layer.batch, 1], &layer.output_sizes()[..], &[channels]].concat()
}

/// A layer's tensors, in its coordinates.
#[derive(Clone)]
pub struct Operands {
    pub input: View,
    pub epilogue: Vec<PostOp>,
    pub result: View,
}

/// The operands of a map's kernel whose first node is followed by `epilogue`, and its result as a tensor.
pub fn map_operands(
    ctx: &mut Lowering,
    nodes: &[NodeId],
    last: NodeId,
    groups: usize,
) -> (Operands, View) {
    let (head, shape) = (&ctx.graph[nodes[0]], ctx.graph.shape(nodes[0]));
    let mut epilogue = Vec::new();
    if let (Op::Conv(_) | Op::ConvTranspose(_), Some(&bias)) = (&head.op, head.inputs.get(2)) {
        let per_channel = [&shape[1..2], &vec![1; shape.len() - 2]].concat();
        let operand = ctx.value_as(bias, &per_channel).broadcast(shape);
        epilogue.push(PostOp::binary(Binary::Add, operand));
    }
    epilogue.extend(ctx.epilogue(nodes[0], &nodes[1..]));
    change_operands(&mut epilogue, |view| in_groups(view, groups));
    let (input, tensor) =
        (ctx.value(head.inputs[0]), ctx.result(last, &Layout::Nhwc.order(shape.len())));
    (
        Operands { input: in_groups(&input, groups), epilogue, result: in_groups(&tensor, groups) },
        tensor,
    )
}

fn matrix_operands(
    ctx: &mut Lowering,
    nodes: &[NodeId],
    layer: &Geometry,
    product: &Product,
) -> (Operands, View) {
    let tensor =
        ctx.result_if(nodes[nodes.len() - 1], Layout::Nchw, |view| in_rows(view, layer).is_some());
    let input = product.operand(0, &ctx.value(ctx.graph[nodes[0]].inputs[0]));
    let mut epilogue = ctx.epilogue(nodes[0], &nodes[1..]);
    let mut rows = |view: &View| {
        let flat = in_rows(view, layer)
            .or_else(|| in_rows(&ctx.builder.reshape(view, &[view.elements()]), layer));
        flat.expect("one axis takes any shape")
    };
    change_operands(&mut epilogue, &mut rows);
    (Operands { input: rows(&input), epilogue, result: rows(&tensor) }, tensor)
}

pub fn direct(ctx: &mut Lowering, nodes: &[NodeId], blocks: Blocks) -> View {
    let (head, layer) = (nodes[0], geometry(ctx.graph, nodes[0]).expect(CHECKED));
    let (Operands { input, mut epilogue, result }, tensor) = match Product::of(ctx.graph, head) {
        Some(product) => matrix_operands(ctx, nodes, &layer, &product),
        None => map_operands(ctx, nodes, nodes[nodes.len() - 1], layer.groups),
    };
    epilogue.splice(..0, unscaling(ctx, head, WeightLayout::Direct, &result.shape));
    let input = ctx.builder.in_chunks(input);
    for walks in phases(&layer) {
        let own_part = |view: &View| {
            walks
                .iter()
                .zip(2..)
                .fold(view.clone(), |view, (walk, axis)| view.slice(axis, walk.outputs))
        };
        let (mut epilogue, result) = (epilogue.clone(), own_part(&result));
        change_operands(&mut epilogue, own_part);
        if walks.iter().any(|walk| walk.taps.count == 0) {
            let zero = ctx.builder.constant(Tensor::scalar(0f32)).broadcast(&result.shape);
            ctx.builder.elementwise(&zero, epilogue, &result);
        } else {
            let weights = packed(ctx, head, &layer, &walks, WeightLayout::Direct);
            ctx.builder.product(
                &layer,
                &walks,
                blocks,
                weights,
                Operands { input: input.clone(), epilogue, result },
            );
        }
    }
    tensor
}

pub fn window(ctx: &mut Lowering, nodes: &[NodeId]) -> View {
    let (head, layer) = (nodes[0], geometry(ctx.graph, nodes[0]).expect(CHECKED));
    let (Operands { input, epilogue, result }, tensor) =
        map_operands(ctx, nodes, nodes[nodes.len() - 1], 1);
    let (input, walks) = (ctx.builder.with_unit_channels(input), layer.axes.map(Walk::of));
    // The kinds are those of the enum in `window.cu`.
    let (kind, counts_padding, weights): (usize, _, _) = match &ctx.graph[head].op {
        Op::Pool(pool) if pool.statistic == Statistic::Max => (1, false, input.clone()),
        Op::Pool(pool) if pool.statistic == Statistic::Sum => (2, false, input.clone()),
        Op::Pool(pool) => (3, pool.count_padding, input.clone()),
        _ => {
            let packed = packed(ctx, head, &layer, &walks, WeightLayout::Depthwise);
            (0, false, lifted(&View::dense(packed, &[layer.taps(), layer.groups], Layout::Nchw)))
        }
    };
    let pads = layer.axes.map(|axis| if counts_padding { axis.pads } else { [0; 2] });
    let run = 16 / ctx.builder.dtype(&input).bytes();
    let width = layer.axes[2].windows;
    let strip: usize = if kind == 0 && width >= 4 { 4 } else { 1 };
    let kernel = (ctx.builder.draft().walks(&walks))
        .size("BATCH", layer.batch)
        .size("CHANNELS", layer.groups)
        .sizes("FIRST", &pads.map(|[before, _]| -before))
        .sizes("END", &[0, 1, 2].map(|i| layer.axes[i].size as isize + pads[i][1]))
        .number("KIND_NUMBER", kind)
        .number("RUN", run)
        .number("STRIP", strip)
        .reads("input", &input)
        .reads("weights", &weights)
        .epilogue(&epilogue)
        .result(&result)
        .streaming(
            body!("window"),
            layer.output_pixels() / width * width.div_ceil(strip) * layer.groups.div_ceil(run),
        );
    ctx.builder.emit(kernel);
    tensor
}

impl Builder<'_> {
    /// Whether a product can copy `input` in whole chunks.
    pub(super) fn has_chunks(&self, input: &View) -> bool {
        let dtype = self.format.dtype();
        self.dtype(input) == dtype && aligned_run(input, dtype) == self.format.per_chunk()
    }

    /// `input` in whole chunks, if a copy gives that. Otherwise the kernel gathers it one by one.
    pub(super) fn in_chunks(&mut self, input: View) -> View {
        let format = self.format;
        match self.has_chunks(&input) || !input.shape[AXES - 1].is_multiple_of(format.per_chunk()) {
            true => input,
            false => self.compact_as(&input, &PIXEL_ORDER, format.dtype()),
        }
    }

    /// `input` with contiguous channels, unless there are too few for that to matter.
    pub(super) fn with_unit_channels(&mut self, input: View) -> View {
        match input.strides[AXES - 1] == 1 || input.shape[AXES - 1] < 8 {
            true => input,
            false => self.compact(&input, &PIXEL_ORDER),
        }
    }

    pub(super) fn product(
        &mut self,
        layer: &Geometry,
        walks: &[Walk; 3],
        blocks: Blocks,
        weights: BufferId,
        operands: Operands,
    ) {
        let (format, target, sizes) =
            (self.format, &self.gpu.device.hardware.target, Sizes::direct(layer, walks));
        let (blocks, Operands { input, epilogue, result }) =
            (blocks.fitted(&sizes, format), operands);
        let parts = (blocks.splits > 1).then(|| {
            let shape = [&[blocks.splits * layer.batch], &result.shape[1..]].concat();
            self.allocate_in_order(&shape, &PIXEL_ORDER, DType::F32)
        });
        let Footprint { threads, shared_bytes, .. } = Footprint::product(blocks, target, format);
        let kernel = (self.draft().matrix(format).layer(layer, walks))
            .number("WAVES_DOWN", blocks.waves[0])
            .number("WAVES_ACROSS", blocks.waves[1])
            .number("PATCHES_DOWN", blocks.patches[0])
            .number("PATCHES_ACROSS", blocks.patches[1])
            .number("SPLITS", blocks.splits)
            .number("STAGES", Blocks::stages(target))
            .number("READS_CHUNKS", self.has_chunks(&input))
            .reads("input", &input)
            .flat("weights", weights, false)
            .epilogue(if parts.is_some() { &[] } else { &epilogue })
            .result(parts.as_ref().unwrap_or(&result))
            .finish(body!("product"), blocks.count(&sizes), threads, shared_bytes);
        self.emit(kernel);
        if let Some(parts) = parts {
            self.sum(&parts, &epilogue, &result);
        }
    }
}
