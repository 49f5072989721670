//! Lets the operands of a concatenation be written straight into it.

use std::collections::HashMap;

use fewmul_ir::{
    NodeId, Op, TypedGraph, index,
    ops::{Product, QLinear, Span},
};

use crate::{
    CHECKED,
    view::{Layout, View},
};

/// Assigns each concatenation of feature maps its memory ahead of time, and its operands their parts
/// of it. `allocate` makes a node an NHWC buffer.
pub fn assign_buffers(
    graph: &TypedGraph,
    assigned: &mut HashMap<NodeId, View>,
    mut allocate: impl FnMut(NodeId) -> View,
) {
    for (id, node) in graph.operations().rev() {
        if matches!(node.op, Op::Concat(_))
            && node.inputs.iter().any(|&input| is_feature_map(graph, input))
        {
            let own = assigned.get(&id).filter(|view| view.has(Layout::Nhwc)).cloned();
            let whole = side_by_side(graph, assigned, id).or(own).unwrap_or_else(|| allocate(id));
            for (input, part) in parts(graph, id, &whole) {
                assigned.entry(input).or_insert(part);
            }
            assigned.insert(id, whole);
        }
    }
}

/// Where a concatenation is already, if a later one has all its operands side by side. That is how
/// a densely connected block grows.
fn side_by_side(graph: &TypedGraph, assigned: &HashMap<NodeId, View>, id: NodeId) -> Option<View> {
    let first = assigned.get(&graph[id].inputs[0]).filter(|_| !assigned.contains_key(&id))?;
    let whole = View { shape: graph.shape(id).to_vec(), ..first.clone() };
    let is_there = |(input, part): &(NodeId, View)| assigned.get(input) == Some(part);
    (whole.has(Layout::Nhwc) && parts(graph, id, &whole).iter().all(is_there)).then_some(whole)
}

/// Whether `id` is likely to be NHWC: a layer computed it, or did so a few nodes earlier.
fn is_feature_map(graph: &TypedGraph, id: NodeId) -> bool {
    let earlier =
        std::iter::successors(Some(&graph[id]), |node| Some(&graph[*node.inputs.first()?]));
    let mut same_axes =
        earlier.take(8).take_while(|node| !matches!(node.op, Op::Reshape(_) | Op::Transpose(_)));
    same_axes.any(|node| {
        matches!(node.op.product(), Some(Product::Conv(_) | Product::ConvTranspose(_)))
            || matches!(node.op, Op::Pool(_) | Op::Resize(_))
            || matches!(node.op, Op::QLinear(QLinear::Mean(_) | QLinear::Resize(..)))
    })
}

/// Each operand of a concatenation, and its part of `whole`.
pub fn parts(graph: &TypedGraph, id: NodeId, whole: &View) -> Vec<(NodeId, View)> {
    let Op::Concat(concat) = graph[id].op else { unreachable!("not a concatenation") };
    let axis = index::axis(concat.0, whole.shape.len()).expect(CHECKED);
    let mut start = 0;
    let part = |&input: &NodeId| {
        let span = Span { start, step: 1, count: graph.shape(input)[axis] };
        start += span.count;
        (input, whole.slice(axis, span))
    };
    graph[id].inputs.iter().map(part).collect()
}
