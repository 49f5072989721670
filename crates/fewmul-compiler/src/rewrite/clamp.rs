//! Turns constant bounds into one activation, which kernels can fuse.

use fewmul_ir::{
    Node, Op,
    ops::{Activation, Binary},
};

use super::{Context, Edit};

/// The maximum or minimum with a constant scalar is a one-sided clamp.
pub(super) fn from_constant_bound(context: &Context, node: &Node) -> Option<Edit> {
    let Op::Binary(op @ (Binary::Max | Binary::Min)) = node.op else { return None };
    (0..2).find_map(|side| {
        let bound = context.scalar(node.inputs[side]).filter(|bound| !bound.is_nan())?;
        let (low, high) =
            if op == Binary::Max { (bound, f32::INFINITY) } else { (f32::NEG_INFINITY, bound) };
        Some(Edit::new(Activation::Clamp { low, high }, &[node.inputs[1 - side]], &[]))
    })
}

/// A Where that takes a constant scalar in place of each value beyond it, as Brevitas clamps.
pub(super) fn from_choice(context: &Context, node: &Node) -> Option<Edit> {
    let (Op::Where(_), &[test, bound, x]) = (&node.op, &node.inputs[..]) else { return None };
    let comparison = &context.graph[test];
    let op = match comparison.op {
        Op::Binary(Binary::Greater | Binary::GreaterOrEqual) => Binary::Min,
        Op::Binary(Binary::Less | Binary::LessOrEqual) => Binary::Max,
        _ => return None,
    };
    let &[compared, pivot] = &comparison.inputs[..] else { return None };
    let is_clamp = compared == x && context.scalar(pivot)? == context.scalar(bound)?;
    is_clamp.then(|| Edit::new(op, &[x, bound], &[test]))
}

/// A clamp of a clamp is a clamp to the clamped bounds.
pub(super) fn merge_neighbours(context: &Context, node: &Node) -> Option<Edit> {
    let bounds = |node: &Node| match node.op {
        Op::Activation(Activation::Clamp { low, high }) => Some((low, high)),
        _ => None,
    };
    let (outer_low, outer_high) = bounds(node)?;
    let inner = context.private(node.inputs[0])?;
    let (low, high) = bounds(inner)?;
    let clamp = |bound: f32| bound.max(outer_low).min(outer_high);
    let merged = Activation::Clamp { low: clamp(low), high: clamp(high) };
    Some(Edit::new(merged, &inner.inputs, &node.inputs))
}
