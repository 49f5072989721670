//! Folds zero padding into the convolution after it.
//!
//! Pooling is left alone: its own padding never wins a maximum, and a zero can.

use fewmul_ir::{Node, NodeId, Op, Tensor, ops};

use super::{Context, Edit};

pub(super) fn fold_into_conv(context: &Context, node: &Node) -> Option<Edit> {
    let Op::Conv(conv) = &node.op else { return None };
    let ops::Padding::Explicit(own) = &conv.window.padding else { return None };
    let source = &context.graph[node.inputs[0]];
    let fill = source.inputs.get(2).map(|&id| context.graph.constant(id));
    let is_zero = |fill: &Tensor| fill.bytes() == 0 || fill.values() == Ok(&[0f32]);
    let fills_zeros = fill.is_none_or(|fill| fill.is_some_and(is_zero));
    if source.op != Op::Pad(ops::Pad(ops::Edge::Constant)) || !fills_zeros {
        return None;
    }
    let integers = |id: NodeId| context.graph.constant(id)?.view().integers().ok();
    let axes = source.inputs.get(3).map_or(Some(Vec::new()), |&id| integers(id))?;
    let rank = context.graph.constant(node.inputs[1])?.shape().len();
    let amounts = ops::Pad::amounts(rank, &integers(source.inputs[1])?, &axes).ok()?;
    let (leading, spatial) = amounts.split_at_checked(2)?;
    if leading != [[0; 2]; 2] || !(own.is_empty() || own.len() == spatial.len()) {
        return None;
    }

    let sum = |axis: usize, end: usize| {
        let own = own.get(axis).map_or(0, |own| own[end]);
        usize::try_from(spatial[axis][end]).ok()?.checked_add(own)
    };
    let pads = (0..spatial.len()).map(|axis| Some([sum(axis, 0)?, sum(axis, 1)?]));
    let mut conv = conv.clone();
    conv.window.padding = ops::Padding::Explicit(pads.collect::<Option<_>>()?);
    Some(Edit::new(conv, &[&source.inputs[..1], &node.inputs[1..]].concat(), &node.inputs[..1]))
}
