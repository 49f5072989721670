//! The candidates for the nodes that are no plain stream of fp32 values, and their lowering: those that
//! search, gather, sample or recur, and those on wide types.

use std::sync::Arc;

use fewmul_compiler::{
    CHECKED, Failure, Request,
    lowering::{Emit, Value},
    view::{Layout, View},
};
use fewmul_ir::{
    DType, NodeId, Op, Tensor, TypedGraph, index,
    ops::{Binary, Cast, Reduce, Statistic},
};

use crate::{
    builder::{Builder, Lowering},
    cost::Machine,
    gemm::{Panels, Steps, pack::PackedPanels},
    isa::Registers,
    ops::{
        Accumulation, AlignRegions, Dense, DenseOp, FindArgMax, FindTopK, GatherRows,
        NormalizeLocally, PickRuns, SampleGrid, ScatterRuns, Transform, Wide, WideOp,
    },
    step::{Candidate, StepPlan, memory_bound},
    support::{family_of_irregular, storage_type},
};

/// Such a node is always a step of its own.
#[derive(Debug)]
struct Irregular;

/// The one way to run a match of one node that [`family_of_irregular`] knows.
pub fn candidate(machine: &Machine, request: Request) -> Option<Candidate> {
    let &[id] = request.nodes else { return None };
    let (graph, node) = (request.graph, &request.graph[id]);
    let weights =
        if let Op::Recurrent(_) = node.op { graph.constant(node.inputs[1]) } else { None };
    let candidate = memory_bound(machine, request, family_of_irregular(graph, id)?, Irregular);
    Some(Candidate { weight_bytes: weights.map_or(0, Tensor::bytes), ..candidate })
}

impl StepPlan for Irregular {
    fn lower(&self, ctx: &mut Lowering, nodes: &[NodeId]) -> Result<Vec<Value>, Failure> {
        let (id, graph) = (nodes[0], ctx.graph);
        let (node, shape) = (&graph[id], graph.shape(id));
        let [operand_rank, rank] = [node.inputs[0], id].map(|own| graph.shape(own).len());
        let axis = |axis: i64| index::axis(axis, operand_rank).expect(CHECKED);
        let (nchw, nhwc) = (Layout::Nchw.order(rank), Layout::Nhwc.order(rank));
        Ok(vec![Value::Strided(match node.op {
            Op::Gather(op) => gather(ctx, id, axis(op.0)),
            Op::Pick(op) => {
                let inputs =
                    vec![ctx.value_in(node.inputs[0], Layout::Nchw), indices(ctx, node.inputs[1])];
                emit(ctx, id, PickRuns(op.0), inputs, &nchw)
            }
            Op::Scatter(op) => {
                let (data, result) = (ctx.value(node.inputs[0]), ctx.result_in(id, Layout::Nchw));
                ctx.builder.copy(&data, &result);
                let inputs =
                    vec![ctx.value_in(node.inputs[2], Layout::Nchw), indices(ctx, node.inputs[1])];
                ctx.builder.emit(Dense::new(node, ScatterRuns(op), inputs, result.clone()));
                result
            }
            Op::ArgMax(op) => {
                along_axis(ctx, id, [axis(op.axis), 1], comparable(graph, id), FindArgMax(op), None)
            }
            Op::TopK(op) => {
                let order = Vec::from_iter(
                    (0..rank).filter(|&own| own != axis(op.axis)).chain([axis(op.axis)]),
                );
                let x = ctx.value(node.inputs[0]);
                let x = dense(&mut ctx.builder, &x, &order, comparable(graph, id));
                emit(ctx, id, FindTopK { largest: op.largest }, vec![x], &order)
            }
            Op::CumSum(op) => {
                let given =
                    graph.constant(node.inputs[1]).and_then(|own| own.view().integers().ok());
                let (axis, wide) = (axis(given.expect(CHECKED)[0]), widest(graph, id));
                along_axis(ctx, id, [axis, shape[axis]], wide, Accumulation::Running(op), None)
            }
            Op::Reduce(Reduce { statistic, .. }) => reduce(ctx, id, statistic),
            Op::GridSample(op) => {
                let (map, sizes) =
                    (ctx.value(node.inputs[0]), graph.shape(node.inputs[0])[2..].to_vec());
                // A few planes are read as they lie. More would each cost a cache line for every tap.
                let is_nhwc = shape[1] > 4 || !map.has(Layout::Nchw);
                let map =
                    dense(&mut ctx.builder, &map, if is_nhwc { &nhwc } else { &nchw }, DType::F32);
                let inputs = vec![map, ctx.value_in(node.inputs[1], Layout::Nchw)];
                emit(ctx, id, SampleGrid { op, sizes, is_nhwc }, inputs, &nhwc)
            }
            Op::RoiAlign(op) => {
                let map = ctx.value(node.inputs[0]);
                let map = dense(&mut ctx.builder, &map, &nhwc, DType::F32);
                let inputs = vec![
                    map,
                    ctx.value_in(node.inputs[1], Layout::Nchw),
                    indices(ctx, node.inputs[2]),
                ];
                emit(ctx, id, AlignRegions(op), inputs, &nhwc)
            }
            Op::LocalResponse(op) => {
                let x = ctx.value(node.inputs[0]);
                let x = dense(&mut ctx.builder, &x, &nhwc, DType::F32);
                emit(ctx, id, NormalizeLocally(op), vec![x], &nhwc)
            }
            Op::Fourier(op) => {
                let (axis, points) =
                    graph.with_operands(node, |inputs| op.resolve(inputs)).expect(CHECKED);
                ctx.builder
                    .allow(points * Transform::BYTES_PER_POINT * ctx.builder.cpu.machine.threads)?;
                let result = ctx.result_in(id, Layout::Nchw);
                let [x, y] = [&ctx.value_in(node.inputs[0], Layout::Nchw), &result].map(|view| {
                    let [outer, length, inner] =
                        index::around(&view.shape[..rank - 1], axis..axis + 1);
                    view.reshape(&[outer, length, inner, view.shape[rank - 1]]).expect(CHECKED)
                });
                ctx.builder.emit(Dense::new(node, Transform::new(op, points), vec![x], y));
                result
            }
            Op::Recurrent(_) => recurrent(ctx, id)?,
            _ => elementwise(ctx, id),
        })])
    }
}

/// The elements of `view` without gaps and as `dtype`, with its axes permuted into `order`.
fn dense(builder: &mut Builder, view: &View, order: &[usize], dtype: DType) -> View {
    match view.permute(order).has(Layout::Nchw) && builder.code.buffer(view).dtype == dtype {
        true => view.permute(order),
        false => builder.compact_as(view, order, dtype).permute(order),
    }
}

fn indices(ctx: &mut Lowering, id: NodeId) -> View {
    let view = ctx.value(id);
    dense(&mut ctx.builder, &view, &Layout::Nchw.order(view.shape.len()), DType::I64)
}

/// The type that the operand of a search is compared in.
fn comparable(graph: &TypedGraph, id: NodeId) -> DType {
    let stored = storage_type(graph.ty(graph[id].inputs[0]).dtype);
    match stored {
        DType::F32 | DType::U8 => DType::F32,
        DType::F64 => DType::F64,
        _ => DType::I64,
    }
}

/// The type that a node accumulates in.
fn widest(graph: &TypedGraph, id: NodeId) -> DType {
    if graph.ty(id).dtype.is_float() { DType::F64 } else { DType::I64 }
}

/// Emits `op`, which writes the result of `id` with its axes in `order`.
fn emit(
    ctx: &mut Lowering,
    id: NodeId,
    op: impl DenseOp + 'static,
    inputs: Vec<View>,
    order: &[usize],
) -> View {
    let assigned =
        ctx.assigned.get(&id).filter(|view| view.permute(order).has(Layout::Nchw)).cloned();
    let ty = ctx.graph.ty(id);
    let result = assigned
        .unwrap_or_else(|| ctx.builder.allocate_in_order(&ty.shape, order, storage_type(ty.dtype)));
    ctx.builder.emit(Dense::new(&ctx.graph[id], op, inputs, result.permute(order)));
    result
}

/// Emits `op` on the first operand as `[outer, size, inner]` of `dtype`, in whatever order its axes lie.
/// The result has `count` elements in place of those on `axis`.
fn along_axis(
    ctx: &mut Lowering,
    id: NodeId,
    [axis, count]: [usize; 2],
    dtype: DType,
    op: impl DenseOp + 'static,
    other: Option<View>,
) -> View {
    let (node, ty) = (&ctx.graph[id], ctx.graph.ty(id));
    let x = ctx.value(node.inputs[0]);
    let (order, mut shape) = (x.order(), x.shape.clone());
    let at = order.iter().position(|&own| own == axis).expect("it has every axis");
    let x = dense(&mut ctx.builder, &x, &order, dtype);
    let x = x.reshape(&index::around(&x.shape, at..at + 1)).expect("it has no gaps");
    shape[axis] = count;

    let stored = storage_type(ty.dtype);
    let own_type = if matches!(node.op, Op::CumSum(_)) { dtype } else { stored };
    let assigned = ctx.assigned.get(&id).and_then(|view| view.reshape(&shape));
    let assigned =
        assigned.filter(|view| own_type == stored && view.permute(&order).has(Layout::Nchw));
    let mut result =
        assigned.unwrap_or_else(|| ctx.builder.allocate_in_order(&shape, &order, own_type));
    ctx.builder.emit(Dense::new(
        node,
        op,
        [x].into_iter().chain(other).collect(),
        result.permute(&order),
    ));
    if own_type != stored {
        let narrow = ctx.result(id, &order);
        ctx.builder.emit(Wide::new(
            WideOp::Convert,
            vec![(narrow.clone(), ty.dtype), (result, own_type)],
            None,
        ));
        result = narrow;
    }
    ctx.builder.reshape(&result, &ty.shape)
}

fn gather(ctx: &mut Lowering, id: NodeId, axis: usize) -> View {
    let (positions, stored) =
        (indices(ctx, ctx.graph[id].inputs[1]), storage_type(ctx.graph.ty(id).dtype));
    along_axis(ctx, id, [axis, positions.elements()], stored, GatherRows, Some(positions))
}

fn reduce(ctx: &mut Lowering, id: NodeId, statistic: Statistic) -> View {
    let (node, dtype, wide) = (&ctx.graph[id], ctx.graph.ty(id).dtype, widest(ctx.graph, id));
    ctx.reduction(id, |builder, input, output| {
        let rows = dense(builder, &input, &Layout::Nchw.order(input.shape.len()), wide);
        let totals = builder.allocate(&output.shape, Layout::Nchw, wide);
        builder.emit(Dense::new(node, Accumulation::Total(statistic), vec![rows], totals.clone()));
        builder.emit(Wide::new(WideOp::Convert, vec![(output, dtype), (totals, wide)], None));
    })
}

fn recurrent(ctx: &mut Lowering, id: NodeId) -> Result<View, Failure> {
    let (graph, node) = (ctx.graph, &ctx.graph[id]);
    let (Op::Recurrent(op), &[rows, directions, batch, hidden]) = (&node.op, graph.shape(id))
    else {
        unreachable!("not a recurrent node")
    };
    let given = |i: usize| node.inputs.get(i).copied().filter(|&own| graph.ty(own).elements() > 0);
    // The biases of an LSTM are the longest of the operands with a size for each direction.
    let zeros = Tensor::vector(vec![0f32; directions * hidden * batch.max(8)]);
    let panels =
        Panels::new(hidden, Registers { max_nr: Steps::NR, ..ctx.builder.cpu.machine.registers });
    let weights = ctx.value_as(node.inputs[1], &[directions * op.cell.gates(), hidden, hidden, 1]);
    let packed = ctx.builder.pack(&weights, Arc::new(PackedPanels(panels)))?;
    let operand = |i: usize| match (given(i), i) {
        (_, 1) => packed.clone(),
        (Some(lengths), 3) => indices(ctx, lengths),
        (None, 3) => ctx.builder.constant(Tensor::vector(vec![rows as i64 - 2; batch])),
        (Some(own), _) => ctx.value_in(own, Layout::Nchw),
        (None, _) => ctx.builder.constant(zeros.clone()),
    };
    let inputs = Vec::from_iter((0..7).map(operand));
    let steps = Steps { op: op.clone(), panels, has_peepholes: given(6).is_some() };
    Ok(emit(ctx, id, steps, inputs, &[1, 2, 0, 3]))
}

/// The result keeps the order in memory of the largest operand.
fn elementwise(ctx: &mut Lowering, id: NodeId) -> View {
    let (graph, node) = (ctx.graph, &ctx.graph[id]);
    let (op, operands) = match node.op {
        Op::Activation(activation) => (WideOp::Activation(activation), &[0][..]),
        Op::Binary(op) => (WideOp::Binary(op), &[0, 1][..]),
        Op::Where(_) => (WideOp::Select, &[1, 2, 0][..]),
        Op::Cast(Cast::To(_) | Cast::Like) => (WideOp::Convert, &[0][..]),
        ref op => unreachable!("{} is not element-wise", op.name()),
    };
    let operand = |&i: &usize| {
        (ctx.value(node.inputs[i]).broadcast(graph.shape(id)), graph.ty(node.inputs[i]).dtype)
    };
    let mut tensors = Vec::from_iter(operands.iter().map(operand));
    let largest = tensors.iter().rev().max_by_key(|(view, _)| view.without_repeats().elements());
    let result = ctx.result(id, &largest.expect("it has an operand").0.order());
    tensors.insert(0, (result.clone(), graph.ty(id).dtype));
    let may_fail = matches!(op, WideOp::Binary(Binary::Div | Binary::Mod | Binary::Rem));
    ctx.builder.emit(Wide::new(op, tensors, may_fail.then(|| node.clone())));
    result
}
