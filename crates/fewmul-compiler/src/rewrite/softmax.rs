//! Recognises a softmax that is written as several nodes, as in TensorFlow's and ONNX's own functions.
//! One kernel is faster than five, and keeps the digits of a logarithm near zero.

use fewmul_ir::{
    Node, NodeId, Op,
    ops::{Activation, Binary, Reduce, Softmax, Statistic},
};

use super::{Context, Edit};

/// The operand and the axis of a reduction over one axis that keeps it.
fn reduction(context: &Context, id: NodeId, wanted: Statistic) -> Option<(NodeId, i64)> {
    let node = context.private(id)?;
    let Op::Reduce(Reduce { statistic, keep_axes: true, .. }) = node.op else { return None };
    let axes = context.graph.constant(*node.inputs.get(1)?)?.view().integers().ok()?;
    (statistic == wanted && axes.len() == 1).then(|| (node.inputs[0], axes[0]))
}

/// With `s = x - max(x)`, either `exp(s) / sum(exp(s))` or `s - log(sum(exp(s)))`.
pub(super) fn from_parts(context: &Context, node: &Node) -> Option<Edit> {
    let operand = |id: NodeId, op: Op| {
        Some(&context.graph[id]).filter(|node| node.op == op).map(|node| &node.inputs)
    };
    let (log, sum) = match node.op {
        Op::Binary(Binary::Div) => (false, node.inputs[1]),
        Op::Binary(Binary::Sub) => (true, operand(node.inputs[1], Activation::Log.into())?[0]),
        _ => return None,
    };
    let (exp, axis) = reduction(context, sum, Statistic::Sum)?;
    let shifted = operand(exp, Activation::Exp.into())?[0];
    let &[x, peak] = &operand(shifted, Binary::Sub.into())?[..] else { return None };
    let matches = reduction(context, peak, Statistic::Max)? == (x, axis)
        && node.inputs[0] == if log { shifted } else { exp };
    let absorbs =
        Vec::from_iter([peak, shifted, exp, sum].into_iter().chain(log.then_some(node.inputs[1])));
    matches.then(|| Edit::new(Softmax { axis, through_last: false, log }, &[x], &absorbs))
}
