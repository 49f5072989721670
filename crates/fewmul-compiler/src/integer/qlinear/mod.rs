//! The CPU's integer operators, which work on uint8 and requantise as ONNX Runtime does.

mod binary;
mod layer;
mod unsigned;

use std::collections::HashMap;

use fewmul_ir::{
    Budget, DType, Graph, GraphError, Node, NodeId, Op, Tensor, TypedGraph,
    ops::{
        Binary, Cast, Edge, Interpolation, Pool, QLinear, QLinearMean, Rescaling, Resize,
        Statistic, Table,
    },
};

use super::{
    Reasons, Recognised,
    lifter::{Dialect, Lifter, Translation, translated},
    params::QuantParams,
    table,
};
use crate::{CHECKED, inference::infer_changed, lowering::support};

/// The most that an operand's scale may be, over the result's. Beyond it, fp32 no longer holds the sum of
/// such operands to a small part of a step.
const MOST_RATIO: f32 = 512.0;

/// The most bytes whose sum fits 32 bits.
const MOST_TAPS: usize = 1 << 23;
/// The largest constant that is quantised for a Concat or the like. Each plan holds its own copy.
const MOST_CONSTANT: usize = 1 << 16;

const DIALECT: Dialect = Dialect { translate, keeps_values, table: entries, dtypes: &[DType::U8] };

/// Replaces every quantised operator that has a [`QLinear`] form. A layer needs only quantised operands: if
/// its result is not quantised, it gives floats.
pub fn recognise_qlinear(graph: &TypedGraph, budget: Budget) -> Result<Recognised, GraphError> {
    let unsigned =
        unsigned::rewrite(graph).map(|new| infer_changed(graph, &new, budget)).transpose()?;
    let graph = unsigned.as_ref().unwrap_or(graph);
    let mut unrounded = Reasons::new();
    // A layer that would run twice gives floats in the next round. Each round but the last adds such a layer,
    // and there is seldom more than one.
    loop {
        let mut lifter = Lifter::new(graph, DIALECT, unrounded.clone());
        graph.nodes().for_each(|(id, _)| visit(&mut lifter, id));
        let (new, reasons, origins) = lifter.finish();
        let count = unrounded.len();
        let reason = "its result is needed in floats, or at several scales";
        let repeated = repeated_layers(&new).filter_map(|id| origins.get(new.result_name(id)));
        unrounded.extend(repeated.map(|origin| (origin.clone(), reason.to_owned())));
        if unrounded.len() == count {
            let graph =
                infer_changed(graph, &table::merge_into_operands(&new, merged_tables), budget)?;
            return Ok(Recognised { graph, reasons, origins });
        }
    }
}

fn visit(lifter: &mut Lifter, id: NodeId) {
    let (old, node) = (lifter.old, &lifter.old[id]);
    let (origin, layer) = match node.op {
        Op::Quantize(_) if old.ty(id).dtype != DType::U8 => {
            lifter.new.copy(id);
            return;
        }
        Op::Cast(Cast::To(DType::F32)) if matches!(old[node.inputs[0]].op, Op::IntegerSums(_)) => {
            (node.inputs[0], layer::of_sums(lifter, node.inputs[0]))
        }
        ref op if op.is_layer() => (id, layer::of_floats(lifter, id, None, 0)),
        _ => return lifter.visit(id),
    };
    match layer {
        Ok(layer) => {
            _ = lifter.new.replace(id, Node { names: old.names_of([origin, id]), ..layer })
        }
        Err(reason) => {
            lifter.reasons.insert(old.result_name(origin).to_owned(), reason);
            lifter.new.copy(id);
        }
    }
}

/// The layers that compute the same sums as another. They stand for one node of the model, and so start with
/// its name.
fn repeated_layers(graph: &Graph) -> impl Iterator<Item = NodeId> {
    let mut by_work: HashMap<_, Vec<_>> = HashMap::new();
    for (id, node) in graph.operations() {
        if let Op::QLinear(QLinear::Layer(_)) = node.op {
            let weights = graph.constant(node.inputs[1]).map(Tensor::address).ok_or(node.inputs[1]);
            by_work.entry((node.label(), node.inputs[0], weights)).or_default().push(id);
        }
    }
    by_work.into_values().filter(|layers| layers.len() > 1).flatten()
}

fn entries(op: &Op) -> Option<&Table> {
    if let Op::QLinear(QLinear::Table(table)) = op { Some(table) } else { None }
}

fn merged_tables(first: &Op, second: &Op) -> Option<Op> {
    Some(QLinear::Table(table::composed(entries(first)?, entries(second)?)).into())
}

/// Whether an operator only rearranges the values of its first operand.
fn moves_values(op: &Op) -> bool {
    use Op::*;
    matches!(
        op,
        Expand(_) | Gather(_) | Reshape(_) | Shuffle(_) | Slice(_) | Split(_) | Transpose(_)
    )
}

fn keeps_values(op: &Op) -> bool {
    match op {
        Op::Pool(pool) => pool.statistic == Statistic::Max,
        Op::Resize(resize) => matches!(resize.interpolation, Interpolation::Nearest(_)),
        Op::Pad(pad) => pad.0 != Edge::Constant,
        op => moves_values(op),
    }
}

/// The operator that gives the float `id`, quantised by `params`.
fn translate(lifter: &mut Lifter, id: NodeId, params: QuantParams, depth: usize) -> Translation {
    let (old, node) = (lifter.old, &lifter.old[id]);
    if params.dtype != DType::U8 || old.ty(id).dtype != DType::F32 || node.op == Op::Input {
        return Err("it does not lie between quantised tensors".to_owned());
    }
    if let Op::Constant(constant) = &node.op {
        let values = (old.ty(id).elements() <= MOST_CONSTANT).then(|| constant.view().floats());
        let bytes =
            values.ok_or("it is a large constant")?.map(|value| params.quantize(value as f32));
        return translated(
            Op::Constant(Tensor::new(constant.shape(), bytes.collect()).expect(CHECKED)),
            Vec::new(),
        );
    }
    if let Some(table) = table::of(lifter, id, params, |table| QLinear::Table(table).into()) {
        return Ok(table);
    }
    if let (Op::Resize(_) | Op::Pad(_), Some(reason)) = (&node.op, support::decline_reason(old, id))
    {
        return Err(reason.to_owned());
    }
    match &node.op {
        op if op.is_layer() || lifter.biased_product(id).is_some() => {
            layer::of_floats(lifter, id, Some(params), depth)
        }
        Op::Binary(op @ (Binary::Add | Binary::Sub | Binary::Mul)) => {
            binary::translate(lifter, id, *op, params, depth)
        }
        Op::Pool(Pool { statistic: Statistic::Max, .. }) => {
            lifter.full_windows(id)?;
            lifter.commute(id, params, depth)
        }
        Op::Pool(_) | Op::Reduce(_) => {
            let (axes, count_padding) = lifter.averaged_windows(id, MOST_TAPS)?;
            let (x, rescaling) = rescaled_source(lifter, id, params, depth)?;
            let keeps_axes = old.shape(id).len() > 2;
            translated(
                QLinear::Mean(QLinearMean { axes, count_padding, keeps_axes, rescaling }),
                vec![x],
            )
        }
        Op::Pad(_) => pad(lifter, id, params, depth),
        op if keeps_values(op) || matches!(op, Op::Concat(_)) => lifter.commute(id, params, depth),
        Op::Resize(resize) => interpolate(lifter, id, resize, params, depth),
        Op::Activation(_) => Err("its operand is not quantised".to_owned()),
        op => Err(format!("there is no integer form of {}", op.name())),
    }
}

/// The bytes that the float `id` is made from, and their parameters.
fn source(lifter: &mut Lifter, id: NodeId, depth: usize) -> Result<(NodeId, QuantParams), String> {
    let found = lifter.source(id, depth)?;
    Some(found)
        .filter(|(_, own)| own.dtype == DType::U8)
        .ok_or("an operand is not quantised".into())
}

/// The bytes of the first operand of `id`, and what takes them to `params`.
fn rescaled_source(
    lifter: &mut Lifter,
    id: NodeId,
    params: QuantParams,
    depth: usize,
) -> Result<(NodeId, Rescaling), String> {
    let (x, own) = source(lifter, lifter.old[id].inputs[0], depth)?;
    let ratio = checked_ratio(own.scale / params.scale)?;
    Ok((x, Rescaling { zero: own.zero(), ratio, output_stage: params.output_stage }))
}

fn checked_ratio(ratio: f32) -> Result<f32, String> {
    match ratio {
        ..=MOST_RATIO => Ok(ratio),
        _ => Err(format!("an operand's scale is {ratio:.0} times the result's")),
    }
}

fn interpolate(
    lifter: &mut Lifter,
    id: NodeId,
    resize: &Resize,
    params: QuantParams,
    depth: usize,
) -> Translation {
    let (x, rescaling) = rescaled_source(lifter, id, params, depth)?;
    let others = lifter.old[id].inputs[1..].iter().map(|&input| lifter.new.new_id(input));
    translated(QLinear::Resize(resize.clone(), rescaling), [x].into_iter().chain(others).collect())
}

/// A padding of the bytes, with the byte that its constant becomes.
fn pad(lifter: &mut Lifter, id: NodeId, params: QuantParams, depth: usize) -> Translation {
    let fill = match lifter.old[id].inputs.get(2) {
        Some(&fill) => {
            lifter.old.constant(fill).ok_or("its constant is computed")?.view().floats().next()
        }
        None => None,
    };
    let mut node = lifter.commute(id, params, depth)?;
    let fill = lifter.new.add_constant(Tensor::scalar(params.quantize(fill.unwrap_or(0.0) as f32)));
    node.inputs.splice(2..node.inputs.len().min(3), [fill]);
    Ok(node)
}
