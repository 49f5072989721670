//! Lowers convolutions and MatMuls as implicit GEMMs, and pooling.

use fewmul_compiler::{
    CHECKED,
    geometry::{Geometry, MatMulShape, geometry},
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
    Footprint, Vendor,
    algorithm::{BlockShape, ConvAxis, GemmSize, WeightLayout, phases, with_whole_vectors},
    source::{AXES, body, is_vectorisable},
};

/// NHWC, for the axes `[n, group, z, y, x, channel]`.
const PIXEL_ORDER: [usize; AXES] = [0, 2, 3, 4, 1, 5];

/// A feature map `[N, C, ...]` in a layer's coordinates, which are `[n, group, z, y, x, channel]`.
pub fn in_groups(view: &View, groups: usize) -> View {
    let (shape, missing) = (&view.shape, vec![1; 5 - view.shape.len()]);
    let split =
        view.reshape(&[&[shape[0], groups, shape[1] / groups], &missing[..], &shape[2..]].concat());
    split.expect("any axis can be split").permute(&[0, 1, 3, 4, 5, 2])
}

/// A batch of matrices in a layer's coordinates, if strides can express that.
fn in_rows(view: &View, layer: &Geometry) -> Option<View> {
    let (groups, rows) = (layer.groups, layer.batch);
    let matrices = view.reshape(&[groups, rows, 1, 1, 1, view.elements() / groups / rows])?;
    Some(matrices.permute(&[1, 0, 2, 3, 4, 5]))
}

/// The shape of a layer's outputs, in its coordinates.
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

/// The operands of a kernel on feature maps, and the result of `last` as a tensor. `nodes` are a layer and
/// its post-ops.
pub fn feature_map_operands(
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
    let [input, result] = [&input, &tensor].map(|view| in_groups(view, groups));
    (Operands { input, epilogue, result }, tensor)
}

fn matrix_operands(
    ctx: &mut Lowering,
    nodes: &[NodeId],
    layer: &Geometry,
    matmul: &MatMulShape,
) -> (Operands, View) {
    let tensor =
        ctx.result_if(nodes[nodes.len() - 1], Layout::Nchw, |view| in_rows(view, layer).is_some());
    let input = matmul.operand(0, &ctx.value(ctx.graph[nodes[0]].inputs[0]));
    let mut epilogue = ctx.epilogue(nodes[0], &nodes[1..]);
    let mut rows = |view: &View| {
        let flat = in_rows(view, layer)
            .or_else(|| in_rows(&ctx.builder.reshape(view, &[view.elements()]), layer));
        flat.expect("one axis takes any shape")
    };
    change_operands(&mut epilogue, &mut rows);
    (Operands { input: rows(&input), epilogue, result: rows(&tensor) }, tensor)
}

pub fn direct(ctx: &mut Lowering, nodes: &[NodeId], blocks: BlockShape) -> View {
    let (head, layer) = (nodes[0], geometry(ctx.graph, nodes[0]).expect(CHECKED));
    let (Operands { input, mut epilogue, result }, tensor) = match MatMulShape::of(ctx.graph, head)
    {
        Some(matmul) => matrix_operands(ctx, nodes, &layer, &matmul),
        None => feature_map_operands(ctx, nodes, nodes[nodes.len() - 1], layer.groups),
    };
    epilogue.splice(..0, unscaling(ctx, head, WeightLayout::Direct, &result.shape));
    let padded = with_whole_vectors(&layer, ctx.builder.format);
    let input = ctx.builder.vectorised(input, padded.channels);
    for axes in phases(&layer) {
        let own_part =
            |view: &View| (0..3).fold(view.clone(), |view, i| view.slice(2 + i, axes[i].outputs));
        let (mut epilogue, result) = (epilogue.clone(), own_part(&result));
        change_operands(&mut epilogue, own_part);
        if axes.iter().any(|axis| axis.taps.count == 0) {
            let zero = ctx.builder.constant(Tensor::scalar(0f32)).broadcast(&result.shape);
            ctx.builder.elementwise(&zero, epilogue, &result);
        } else {
            let weights = packed(ctx, head, &layer, &axes, WeightLayout::Direct);
            let operands = Operands { input: input.clone(), epilogue, result };
            ctx.builder.gemm(&padded, &axes, blocks, weights, operands);
        }
    }
    tensor
}

pub fn window(ctx: &mut Lowering, nodes: &[NodeId]) -> View {
    let (head, layer) = (nodes[0], geometry(ctx.graph, nodes[0]).expect(CHECKED));
    let (Operands { input, epilogue, result }, tensor) =
        feature_map_operands(ctx, nodes, nodes[nodes.len() - 1], 1);
    let (input, axes) = (ctx.builder.with_unit_channels(input), ConvAxis::all(&layer));
    // The kinds are those of the enum in `window.cu`.
    let (kind, counts_padding, weights): (usize, _, _) = match &ctx.graph[head].op {
        Op::Pool(pool) if pool.statistic == Statistic::Max => (1, false, input.clone()),
        Op::Pool(pool) if pool.statistic == Statistic::Sum => (2, false, input.clone()),
        Op::Pool(pool) => (3, pool.count_padding, input.clone()),
        _ => {
            let packed = packed(ctx, head, &layer, &axes, WeightLayout::Depthwise);
            (0, false, lifted(&View::dense(packed, &[layer.taps(), layer.groups], Layout::Nchw)))
        }
    };
    let pads = layer.axes.map(|axis| if counts_padding { axis.pads } else { [0; 2] });
    let run = 16 / ctx.builder.dtype(&input).bytes();
    let width = layer.axes[2].windows;
    let strip: usize = if kind == 0 && width >= 4 { 4 } else { 1 };
    let strips = layer.output_pixels() / width * width.div_ceil(strip);
    let kernel = (ctx.builder.writer().conv_axes(&axes))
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
        .streaming(body!("window"), strips * layer.groups.div_ceil(run));
    ctx.builder.emit(kernel);
    tensor
}

impl Builder<'_> {
    /// `input` with this many channels, of which any new ones are zeros. If they fill whole vectors, a GEMM
    /// can copy it by aligned accesses of 16 bytes. Otherwise it gathers single values.
    pub(super) fn vectorised(&mut self, input: View, channels: usize) -> View {
        let (dtype, width) = (self.format.dtype(), self.format.vector_width());
        if channels > input.shape[AXES - 1] {
            let shape = [&input.shape[..AXES - 1], &[channels]].concat();
            let padded = self.allocate_in_order(&shape, &PIXEL_ORDER, dtype);
            // A read past the last channel gives zeros.
            self.sum(&input, &[], &padded);
            return padded;
        }
        match is_vectorisable(&input, self.dtype(&input), self.format)
            || !channels.is_multiple_of(width)
        {
            true => input,
            false => self.compact_as(&input, &PIXEL_ORDER, dtype),
        }
    }

    /// `input` with contiguous channels, unless there are too few for that to matter.
    pub(super) fn with_unit_channels(&mut self, input: View) -> View {
        match input.strides[AXES - 1] == 1 || input.shape[AXES - 1] < 8 {
            true => input,
            false => self.compact(&input, &PIXEL_ORDER),
        }
    }

    pub(super) fn gemm(
        &mut self,
        layer: &Geometry,
        axes: &[ConvAxis; 3],
        blocks: BlockShape,
        weights: BufferId,
        Operands { input, epilogue, result }: Operands,
    ) {
        let (format, target) = (self.format, self.gpu.target());
        let gemm = GemmSize::of_phase(layer, axes);
        let blocks = blocks.fitted(&gemm, format);
        let parts = (blocks.splits > 1).then(|| {
            let shape = [&[blocks.splits * layer.batch], &result.shape[1..]].concat();
            self.allocate_in_order(&shape, &PIXEL_ORDER, DType::F32)
        });
        let Footprint { threads, shared_bytes, .. } = Footprint::gemm(blocks, target, format);
        let kernel = (self.writer().matrix(format).phase(layer, axes))
            .block_shape(blocks)
            .number("SPLITS", blocks.splits)
            // AMD's compiler would copy fragments between registers from one step to the next.
            .number("LOADS_AHEAD", target.vendor == Vendor::Nvidia)
            .number("STAGES", BlockShape::stages(target))
            .reads("input", &input)
            .flat("weights", weights, false)
            .epilogue(if parts.is_some() { &[] } else { &epilogue })
            .result(parts.as_ref().unwrap_or(&result))
            .finish(body!("product"), blocks.count(&gemm), threads, shared_bytes);
        self.emit(kernel);
        if let Some(parts) = parts {
            self.sum(&parts, &epilogue, &result);
        }
    }
}
