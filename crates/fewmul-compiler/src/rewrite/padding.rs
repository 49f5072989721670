//! Folds zero padding into the convolution after it.
//!
//! Pooling is left alone: its own padding never wins a maximum, and a zero can.

use fewmul_ir::{
    Node, NodeId, Op,
    ops::{Pad, Padding},
};

use super::{Context, Edit};

pub(super) fn fold_into_conv(context: &Context, node: &Node) -> Option<Edit> {
    let Op::Conv(conv) = &node.op else { return None };
    let Padding::Explicit(own) = &conv.window.padding else { return None };
    let source = &context.graph[node.inputs[0]];
    let Op::Pad(pad) = source.op else { return None };
    if pad.has_value && context.floats(source.inputs[2])? != [0.0] {
        return None;
    }
    let integers = |id: NodeId| context.graph.constant(id)?.view().integers().ok();
    let axes = match source.inputs.get(pad.axes_operand()) {
        Some(&id) => Some(integers(id)?),
        None => None,
    };
    let rank = context.graph.constant(node.inputs[1])?.shape().len();
    let amounts = Pad::amounts(rank, &integers(source.inputs[1])?, axes.as_deref()).ok()?;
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
    conv.window.padding = Padding::Explicit(pads.collect::<Option<_>>()?);
    Some(Edit {
        op: conv.into(),
        inputs: [&source.inputs[..1], &node.inputs[1..]].concat(),
        new_constants: Vec::new(),
        absorbs: Some(node.inputs[0]),
    })
}
