//! The candidates for the nodes between layers, and their lowering.

use std::sync::Arc;

use fewmul_compiler::{
    AlgorithmId, Failure, Family, Request,
    lowering::{Emit, Value, change_operands, concatenated_parts, samplings, support::is_one_pass},
    view::{Layout, View},
};
use fewmul_ir::{
    DType, NodeId, Op,
    ops::{Edge, QLinear},
};

use crate::{
    builder::Lowering,
    conv::step::byte_ops,
    cost::Machine,
    epilogue::{Fused, OutputStage},
    fusion::templates::STARTS_CHAIN,
    ops::{ByteMap, Reduction, ReductionOp, Resample, ResampleBytes, ResizePlanes},
    runtime::NhwcView,
    step::{Candidate, StepPlan, memory_bound},
};

/// The kinds of step that run between layers.
#[derive(Clone, Copy, Debug)]
enum Glue {
    Elementwise,
    Reduction,
    Resample,
    Movement,
    /// Reshapes and Transposes in a row.
    Rearrangement,
    /// Element-wise operations on bytes.
    Bytes,
    ResampleBytes,
    /// A cast of bytes to floats.
    Widen,
}

/// The one way to run a match that has no layer, unless its nodes do not fit one kernel.
pub fn candidate(machine: &Machine, request: Request) -> Option<Candidate> {
    let Request { graph, nodes, .. } = request;
    let (first, dtype) = (&graph[nodes[0]], graph.ty(nodes[0]).dtype);
    let (family, glue) = match &first.op {
        op if STARTS_CHAIN(op) => {
            is_one_pass(graph, nodes).then_some((Family::Elementwise, Glue::Elementwise))?
        }
        Op::QLinear(QLinear::Table(_) | QLinear::Binary(..)) => (Family::Elementwise, Glue::Bytes),
        Op::QLinear(_) | Op::Resize(_) if dtype == DType::U8 => {
            (Family::Resample, Glue::ResampleBytes)
        }
        Op::Resize(_) => Fused::of(graph, nodes).map(|_| (Family::Resample, Glue::Resample))?,
        Op::Reduce(_) => (Family::Reduce, Glue::Reduction),
        Op::Softmax(_) | Op::Standardize(_) => (Family::Normalize, Glue::Reduction),
        Op::Pad(pad) if pad.0 != Edge::Constant && dtype == DType::U8 => {
            (Family::Copy, Glue::ResampleBytes)
        }
        Op::Pad(pad) if pad.0 != Edge::Constant => (Family::Copy, Glue::Resample),
        Op::Pad(_) | Op::Shuffle(_) => (Family::Copy, Glue::Movement),
        Op::Cast(_) if graph.ty(first.inputs[0]).dtype == DType::U8 && dtype != DType::U8 => {
            (Family::Copy, Glue::Widen)
        }
        Op::Reshape(_) if nodes.len() > 1 => {
            let is_chain =
                nodes.array_windows().all(|&[previous, id]| graph[id].inputs[0] == previous);
            is_chain.then_some((Family::View, Glue::Rearrangement))?
        }
        // These copy only where their operands' producers or their users need another layout.
        _ => (Family::View, Glue::Movement),
    };
    let is_on_bytes = dtype == DType::U8 && !matches!(glue, Glue::Elementwise);
    let id = AlgorithmId::variant(family, if is_on_bytes { "int8" } else { "" });
    Some(match family {
        // Only lowering knows whether a view is copied. A token cost makes the search take a chain as one step.
        Family::View => Candidate::new(id, 1, machine.cycle(), Arc::new(glue)),
        _ => memory_bound(machine, request, id, glue),
    })
}

impl StepPlan for Glue {
    fn lower(&self, ctx: &mut Lowering, nodes: &[NodeId]) -> Result<Vec<Value>, Failure> {
        // In NHWC, fewer channels than this would leave vectors mostly empty.
        let least_channels = ctx.builder.cpu.machine.registers.lanes / 2;
        Ok(vec![Value::Strided(match self {
            Self::Elementwise => ctx.elementwise(nodes, least_channels),
            Self::Reduction => reduction(ctx, nodes[0]),
            Self::Resample => resize_planes(ctx, nodes).unwrap_or_else(|| resample(ctx, nodes)),
            Self::Bytes => map_bytes(ctx, nodes),
            Self::ResampleBytes => resample_bytes(ctx, nodes[0]),
            Self::Widen => {
                let bytes = ctx.value(ctx.graph[nodes[0]].inputs[0]);
                let result = ctx.result(nodes[0], &bytes.order());
                ctx.builder.copy(&bytes, &result);
                result
            }
            Self::Rearrangement => ctx.rearrangement(nodes),
            Self::Movement => return Ok(vec![movement(ctx, nodes[0])]),
        })])
    }
}

fn movement(ctx: &mut Lowering, id: NodeId) -> Value {
    let result = ctx.movement(id);
    if let (Op::Concat(_), Value::Strided(whole)) = (&ctx.graph[id].op, &result) {
        // An operand is now in its part. A later concatenation that shares that part then copies nothing.
        for (input, part) in concatenated_parts(ctx.graph, id, whole) {
            let is_nhwc = part.has(Layout::Nhwc) && ctx.value(input).has(Layout::Nhwc);
            if is_nhwc && ctx.assigned.get(&input) == Some(&part) {
                ctx.views.insert(input, part);
            }
        }
    }
    result
}

fn reduction(ctx: &mut Lowering, id: NodeId) -> View {
    let op = match &ctx.graph[id].op {
        Op::Reduce(reduce) => ReductionOp::Reduce(reduce.statistic),
        Op::Softmax(softmax) => ReductionOp::Softmax { log: softmax.log },
        Op::Standardize(standardize) => ReductionOp::Standardize { epsilon: standardize.epsilon },
        op => unreachable!("{} takes no statistics", op.name()),
    };
    ctx.reduction(id, |builder, input, output| builder.emit(Reduction::new(op, input, output)))
}

/// Resizes in NCHW, if vectors along the channels would be mostly empty or the result is wanted so.
fn resize_planes(ctx: &mut Lowering, nodes: &[NodeId]) -> Option<View> {
    let (&[id], Op::Resize(_)) = (nodes, &ctx.graph[nodes[0]].op) else { return None };
    let Ok([Some(down), Some(across)]) = <[_; 2]>::try_from(samplings(ctx.graph, id)) else {
        return None;
    };
    let x = ctx.value(ctx.graph[id].inputs[0]);
    let prefers_nchw = match ctx.assigned.get(&id) {
        Some(view) => view.has(Layout::Nchw) && !view.has(Layout::Nhwc),
        None => x.shape[1] <= 4,
    };
    (prefers_nchw && 2 * down.outputs() >= x.shape[2] && ResizePlanes::suits(&across)).then(|| {
        let result = ctx.result_in(id, Layout::Nchw);
        ctx.builder.emit(ResizePlanes::new(x, [down, across], result.clone()));
        result
    })
}

fn resample(ctx: &mut Lowering, nodes: &[NodeId]) -> View {
    let input = NhwcView::new(ctx.value_in(ctx.graph[nodes[0]].inputs[0], Layout::Nhwc));
    let mut epilogue = ctx.epilogue(nodes[0], &nodes[1..]);
    change_operands(&mut epilogue, |view| ctx.builder.in_layout(view, Layout::Nhwc));
    let result = ctx.result_in(nodes[nodes.len() - 1], Layout::Nhwc);
    let output = OutputStage::new(None, epilogue, result.clone());
    ctx.builder.emit(Resample::new(input, samplings(ctx.graph, nodes[0]), output));
    result
}

fn resample_bytes(ctx: &mut Lowering, id: NodeId) -> View {
    let input = NhwcView::new(ctx.value_in(ctx.graph[id].inputs[0], Layout::Nhwc));
    let rescaling =
        if let Op::QLinear(QLinear::Resize(_, own)) = ctx.graph[id].op { Some(own) } else { None };
    let (isa, result) = (ctx.builder.cpu.int8_isa().isa(), ctx.result_in(id, Layout::Nhwc));
    let output = NhwcView::new(result.clone());
    ctx.builder.emit(ResampleBytes::new(isa, input, samplings(ctx.graph, id), rescaling, output));
    result
}

/// The result keeps the order in memory of the largest operand, and the other is brought into that order.
fn map_bytes(ctx: &mut Lowering, nodes: &[NodeId]) -> View {
    let (graph, last) = (ctx.graph, nodes[nodes.len() - 1]);
    let largest = graph[nodes[0]].inputs.iter().rev().max_by_key(|&&id| graph.ty(id).elements());
    let first = *largest.expect("it has an operand");
    let input = ctx.value(first).broadcast(graph.shape(last));
    let ((ops, other), order) = (byte_ops(ctx, first, nodes), input.order());
    let other = other.map(|view| match order.last().map(|&axis| view.strides[axis]) {
        Some(0 | 1) | None => view,
        _ => ctx.builder.compact(&view.without_repeats(), &order).broadcast(&view.shape),
    });
    let (isa, result) = (ctx.builder.cpu.int8_isa().isa(), ctx.result(last, &order));
    ctx.builder.emit(ByteMap::new(isa, input, ops, other, result.clone()));
    result
}
