//! Orders a graph so that the CPU's work on the outputs does not cut the accelerator's program in two.

use std::collections::HashMap;

use fewmul_compiler::infer_changed;
use fewmul_ir::{Budget, GraphError, NodeId, Rewriter, TypedGraph};

/// The reason for each node that the accelerator declines.
pub type Declined = HashMap<NodeId, String>;

/// The graph with those declined nodes at its end that nothing on the accelerator depends on, such as the
/// conversions of a detector's several outputs.
pub fn with_tails_last(
    graph: &TypedGraph,
    declined: Declined,
    budget: Budget,
) -> Result<(TypedGraph, Declined), GraphError> {
    let mut is_tail = Vec::from_iter(graph.nodes().map(|(id, _)| declined.contains_key(&id)));
    for (id, node) in graph.nodes().rev() {
        if !is_tail[id.index()] {
            node.inputs.iter().for_each(|input| is_tail[input.index()] = false);
        }
    }
    let (tails, others): (Vec<_>, Vec<_>) =
        graph.nodes().map(|(id, _)| id).partition(|id| is_tail[id.index()]);
    let mut new = Rewriter::new(graph);
    others.into_iter().chain(tails).for_each(|id| _ = new.copy(id));
    let declined = declined.into_iter().map(|(id, reason)| (new.new_id(id), reason)).collect();
    Ok((infer_changed(graph, &new.finish(), budget)?, declined))
}
