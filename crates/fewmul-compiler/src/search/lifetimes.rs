//! Estimates the tensors that are in memory while a step runs.

use fewmul_ir::{NodeId, TypedGraph};

use crate::matcher::Match;

/// When each computed tensor takes memory, if the nodes run in the graph's order.
pub struct Lifetimes {
    /// The position of each node's last user. An output's is past the end.
    last_use: Vec<usize>,
    /// The bytes that are still needed after each node.
    live_after: Vec<usize>,
}

impl Lifetimes {
    pub fn new(graph: &TypedGraph) -> Self {
        let count = graph.nodes().len();
        let mut last_use: Vec<_> = (0..count).collect();
        for (id, node) in graph.operations() {
            node.inputs.iter().for_each(|input| last_use[input.index()] = id.index());
        }
        graph.outputs().iter().for_each(|output| last_use[output.node.index()] = count);
        let (mut freed, mut live) = (vec![0; count + 1], 0);
        let after = |(id, _): (NodeId, _)| {
            freed[last_use[id.index()]] += computed_bytes(graph, id);
            live = live + computed_bytes(graph, id) - freed[id.index()];
            live
        };
        Self { live_after: graph.nodes().map(after).collect(), last_use }
    }

    pub fn during(&self, graph: &TypedGraph, found: &Match) -> usize {
        let last = found.nodes[found.nodes.len() - 1].index();
        let inputs = found.nodes.iter().flat_map(|&id| &graph[id].inputs);
        let mut ending: Vec<_> = inputs
            .filter(|id| !found.nodes.contains(id))
            .chain(&found.results)
            .filter(|id| self.last_use[id.index()] <= last)
            .collect();
        ending.sort_unstable();
        ending.dedup();
        self.live_after[last]
            + ending.into_iter().map(|&id| computed_bytes(graph, id)).sum::<usize>()
    }
}

/// Inputs and constants take the same memory in every plan.
fn computed_bytes(graph: &TypedGraph, id: NodeId) -> usize {
    graph[id].op.operator().map_or(0, |_| graph.ty(id).bytes())
}
