//! The order in which the search goes through a graph's nodes.

use fewmul_ir::{Graph, NodeId};

/// The operations, each branch in one piece and the deepest first. A match that reaches across a
/// branch then stays open only for a short while, however the model's file has ordered its nodes.
pub fn depth_first(graph: &Graph) -> Vec<NodeId> {
    let mut depths = vec![0; graph.nodes().len()];
    for (id, node) in graph.operations() {
        depths[id.index()] = 1 + node.inputs.iter().map(|i| depths[i.index()]).max().unwrap_or(0);
    }
    let mut is_seen: Vec<_> = depths.iter().map(|&depth| depth == 0).collect();
    let mut pending: Vec<_> = graph.operations().map(|(id, _)| (id, false)).collect();
    let mut order = Vec::new();
    while let Some((id, is_ready)) = pending.pop() {
        if is_ready {
            order.push(id);
        } else if !std::mem::replace(&mut is_seen[id.index()], true) {
            pending.push((id, true));
            let first = pending.len();
            pending.extend(graph[id].inputs.iter().rev().map(|&input| (input, false)));
            pending[first..].sort_by_key(|(input, _)| depths[input.index()]);
        }
    }
    order
}
