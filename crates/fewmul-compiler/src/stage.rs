//! Cuts a graph where a shape depends on data.

use fewmul_ir::{Graph, NodeId, Subgraph};

use crate::Sequence;

/// A part of a graph whose shapes all follow from its inputs' shapes and a few inputs' values.
#[derive(Debug)]
pub struct Stage {
    /// The part.
    pub graph: Graph,
    /// For each input, whether its value decides a shape, and so belongs to a plan's key.
    pub deciding: Vec<bool>,
}

/// Cuts a verified graph into stages. Most networks have one.
pub fn stages(graph: &Graph) -> Sequence<Stage> {
    let use_counts = graph.use_counts();
    let mut groups: Vec<Vec<NodeId>> = Vec::new();
    let mut current: Vec<NodeId> = Vec::new();
    // Whether planning the node's own stage gives its value.
    let mut planned = vec![false; use_counts.len()];
    for (id, node) in graph.operations() {
        let is_member = |current: &[NodeId], id: NodeId| current.binary_search(&id).is_ok();
        if node.deciding_operands().any(|i| is_member(&current, i) && !planned[i.index()]) {
            groups.push(std::mem::take(&mut current));
        }
        let known = |&i: &NodeId| {
            graph.constant(i).is_some() || is_member(&current, i) && planned[i.index()]
        };
        planned[id.index()] = !node.op.reads_values() || node.inputs.iter().all(known);
        current.push(id);
    }
    groups.extend((!current.is_empty()).then_some(current));

    let stage = |members: &Vec<NodeId>| {
        let Subgraph { graph, inputs, outputs } = graph.extract(members, &use_counts);
        let decides = graph.shape_deciders();
        let deciding = graph.inputs().map(|id| decides[id.index()]).collect();
        Subgraph { graph: Stage { graph, deciding }, inputs, outputs }
    };
    Sequence::new(graph, groups.iter().map(stage).collect())
}
