//! Lowers a binary layer, and all that is fused after it.

use fewmul_compiler::{
    CHECKED,
    binary::{self, BinaryLayer, on_products},
    geometry::{Geometry, constant_filter_view},
    lowering::{Emit, PostOp, Value, change_operands},
    view::Layout,
};
use fewmul_ir::{NodeId, Op, Tensor, TypedGraph, ops::Threshold};

use super::{format, threshold_of, totals::Totals};
use crate::{
    Footprint,
    algorithm::{BitBlockShape, BlockShape},
    lower::{
        builder::Lowering,
        layers::{in_groups, outputs_of},
    },
    source::body,
};

/// A flattened feature map with fewer channels would leave most of each block empty.
const FEWEST_CHANNELS: usize = 48;

/// A binary layer's match, in its parts.
pub struct Chain<'a> {
    /// The layer, and the element-wise nodes after it.
    pub floats: &'a [NodeId],
    pub threshold: Option<&'a Threshold>,
    pub pooling: Option<NodeId>,
    /// A second threshold, after the pooling.
    pub flips: Option<&'a Threshold>,
}

impl<'a> Chain<'a> {
    /// `None` if the nodes are in another order.
    pub fn of(graph: &'a TypedGraph, nodes: &'a [NodeId]) -> Option<Self> {
        let ends = |id: &NodeId| matches!(graph[*id].op, Op::Threshold(_) | Op::Pool(_));
        let (floats, rest) = nodes.split_at(nodes.iter().position(ends).unwrap_or(nodes.len()));
        let threshold =
            |i: usize| rest.get(i).map_or(Some(None), |&id| threshold_of(&graph[id].op).map(Some));
        let pooling = rest.get(1).copied();
        Some(Self { floats, threshold: threshold(0)?, pooling, flips: threshold(2)? })
    }
}

fn bit_weights(ctx: &Lowering, head: NodeId, layer: &Geometry) -> [Tensor; 2] {
    let weights = ctx.graph.constant(ctx.graph[head].inputs[1]).expect(CHECKED);
    let view = constant_filter_view(ctx.graph, head, layer).expect("a matrix's axes can be split");
    let pack = || format::pack(weights.values().expect(CHECKED), &view);
    ctx.builder.gpu.signs.get(weights, view.clone(), pack)
}

pub fn bit_layer(ctx: &mut Lowering, nodes: &[NodeId], blocks: BitBlockShape) -> Value {
    let (graph, head, last) = (ctx.graph, nodes[0], nodes[nodes.len() - 1]);
    let Chain { floats, threshold, pooling, flips } = Chain::of(graph, nodes).expect(CHECKED);
    let binary = BinaryLayer::of(graph, head, &ctx.builder.gpu.facts, None).and_then(Result::ok);
    let affine = binary.expect(CHECKED).affine(graph, head);
    let (input, layer) = ctx.binary_input(head, FEWEST_CHANNELS);
    let ([weights, by_tap], sums) =
        (bit_weights(ctx, head, &layer), outputs_of(&layer, layer.filters));
    let Totals { table, inside_row, strides } =
        Totals::new(&layer, by_tap.values().expect("they are floats"), blocks.path);
    let [weights, totals] = [weights, table].map(|tensor| ctx.builder.constant(tensor));
    let is_conv = matches!(graph[head].op, Op::Conv(_));
    let map_shape =
        |id| if is_conv { graph.shape(id).to_vec() } else { vec![layer.batch, layer.filters] };

    // A threshold straight after the layer compares the integer sums.
    let (mut epilogue, mut all_bounds) = (Vec::new(), threshold.map(|own| own.bounds.to_vec()));
    if let (Some(all_bounds), [_]) = (&mut all_bounds, floats) {
        let parity = binary::parity(&layer).filter(|_| !input.may_have_zeros());
        for (bounds, &affine) in all_bounds.iter_mut().zip(&affine) {
            *bounds = on_products(*bounds, affine, layer.channels * layer.taps(), parity);
        }
    } else {
        epilogue = ctx.epilogue(head, &floats[1..]);
        let shape = map_shape(head);
        change_operands(&mut epilogue, |view| in_groups(&ctx.builder.reshape(view, &shape), 1));
        let parts = [0, 1]
            .map(|i| ctx.builder.per_channel(affine.iter().map(|pair| pair[i] as f32), &sums));
        epilogue.insert(0, PostOp::MulAdd(parts));
    }

    let mut after_pooling = Vec::new();
    let (result, stored) = match all_bounds.zip(threshold) {
        Some((all_bounds, threshold)) => {
            epilogue.push(ctx.builder.threshold_op(&all_bounds, &sums));
            let has_zeros = all_bounds.iter().any(|own| own.has_zero());
            let mut bits =
                ctx.builder.allocate_bits(&map_shape(last), has_zeros, threshold.magnitude);
            if let Some(flips) = flips {
                let (post_op, has_zeros) = ctx.builder.threshold_on_signs(flips, &bits, &sums);
                after_pooling.push(post_op);
                bits = ctx.builder.allocate_bits(&bits.shape, has_zeros, flips.magnitude);
            }
            (Value::Bits(bits.clone()), Value::Bits(bits))
        }
        None => {
            let layout = if is_conv { Layout::Nhwc } else { Layout::Nchw };
            let tensor =
                ctx.result_if(last, layout, |view| view.reshape(&map_shape(last)).is_some());
            let output = in_groups(&tensor.reshape(&map_shape(last)).expect("that was tried"), 1);
            (Value::Strided(output), Value::Strided(tensor))
        }
    };
    let target = ctx.builder.gpu.target();
    let [_, step_blocks] = blocks.steps(&layer, target);
    let Footprint { threads, shared_bytes, .. } = Footprint::binary(blocks, step_blocks, target);
    let kernel = (ctx.builder.writer().layer(&layer))
        .counting(blocks.path)
        .including(include_str!("../../../kernels/bits/copier.h"))
        .block_shape(blocks.tile)
        .number("STEP_BLOCKS", step_blocks)
        .number("STAGES", BlockShape::stages(target))
        .size("INSIDE_ROW", inside_row)
        .size("ONES_ROW", totals.shape[0] - 1)
        .sizes("CASE_STRIDE", &strides)
        .number("POOLS", pooling.is_some())
        .holds("input", &Value::Bits(input), false)
        .flat("weights", weights.buffer, false)
        .flat("totals", totals.buffer, false)
        .epilogue(&epilogue)
        .named_epilogue("after_pooling", &after_pooling)
        .holds("result", &result, true)
        .finish(body!("bit_layer"), blocks.count(&layer, pooling.is_some()), threads, shared_bytes);
    ctx.builder.emit(kernel);
    stored
}
