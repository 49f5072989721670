//! Lets the operands of a concatenation be written straight into it.

use std::collections::HashMap;

use fewmul_ir::{NodeId, Op, TypedGraph, index, ops::Span};

use super::CHECKED;
use crate::view::{Layout, View};

/// Where results are wanted. A kernel that can write there saves a copy.
pub type Homes = HashMap<NodeId, View>;

/// Gives each concatenation of maps its memory ahead of time, and its operands their parts of it.
/// `allocate` makes a node a buffer with the channels last.
pub fn house_concatenated(
    graph: &TypedGraph,
    homes: &mut Homes,
    mut allocate: impl FnMut(NodeId) -> View,
) {
    for (id, node) in graph.operations().rev() {
        if matches!(node.op, Op::Concat(_)) && node.inputs.iter().any(|&input| is_map(graph, input))
        {
            let own = homes.get(&id).filter(|home| home.has(Layout::ChannelsLast)).cloned();
            let whole = housed_together(graph, homes, id).or(own).unwrap_or_else(|| allocate(id));
            for (input, part) in concatenated_parts(graph, id, &whole) {
                homes.entry(input).or_insert(part);
            }
            homes.insert(id, whole);
        }
    }
}

/// Where a concatenation is already, if a later one has all its operands side by side. That is how
/// a densely connected block grows.
fn housed_together(graph: &TypedGraph, homes: &Homes, id: NodeId) -> Option<View> {
    let first = homes.get(&graph[id].inputs[0]).filter(|_| !homes.contains_key(&id))?;
    let whole = View { shape: graph.shape(id).to_vec(), ..first.clone() };
    let is_there = |(input, part): &(NodeId, View)| homes.get(input) == Some(part);
    (whole.has(Layout::ChannelsLast) && concatenated_parts(graph, id, &whole).iter().all(is_there))
        .then_some(whole)
}

/// Whether `id` is likely to be channels-last: a layer computed it, or did so a few nodes earlier.
fn is_map(graph: &TypedGraph, id: NodeId) -> bool {
    let earlier =
        std::iter::successors(Some(&graph[id]), |node| Some(&graph[*node.inputs.first()?]));
    let mut same_axes =
        earlier.take(8).take_while(|node| !matches!(node.op, Op::Reshape(_) | Op::Transpose(_)));
    same_axes.any(|node| {
        matches!(node.op, Op::Conv(_) | Op::ConvTranspose(_) | Op::Pool(_) | Op::Resize(_))
    })
}

/// Each operand of a concatenation, and its part of `whole`.
pub fn concatenated_parts(graph: &TypedGraph, id: NodeId, whole: &View) -> Vec<(NodeId, View)> {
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
