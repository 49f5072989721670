//! Cuts a graph where a shape, or the choice of a branch, depends on data.

use std::sync::atomic::AtomicUsize;

use fewmul_ir::{Graph, If, Node, NodeId, Op, Subgraph};

use crate::Sequence;

/// A part of a graph whose shapes all follow from its inputs' shapes and a few inputs' values.
#[derive(Debug)]
pub struct StaticGraph {
    /// The nodes of the part.
    pub graph: Graph,
    /// For each input, whether its value decides a shape, and so belongs to a plan's key.
    pub deciding: Vec<bool>,
    /// Whether it is one node whose size changes with the data, so that no plan is used twice.
    pub is_sized_by_data: bool,
}

/// One part of a graph.
#[derive(Debug)]
pub enum Stage<S> {
    /// What the caller has made of a [`StaticGraph`].
    Static(S),
    /// An If. The first input picks one of two branches, which gets the other inputs.
    Branch {
        /// The If node.
        node: Box<Node>,
        /// The stages of the branch for true, and of the one for false.
        branches: Box<[Sequence<Stage<S>>; 2]>,
        /// The branch's outputs that are needed.
        outputs: Vec<usize>,
        /// The branch that ran last, for reports.
        latest: AtomicUsize,
    },
}

/// Cuts a verified graph into stages. Most networks have one.
pub fn stages<S>(graph: &Graph, wrap: &impl Fn(StaticGraph) -> S) -> Sequence<Stage<S>> {
    let use_counts = graph.use_counts();
    let stage = |(members, is_apart): (Vec<NodeId>, bool)| {
        let first = &graph[members[0]];
        if let Op::If(If { branches }) = &first.op {
            let index = |&id: &NodeId| {
                if let Op::Outcome(outcome) = graph[id].op { Some(outcome.0) } else { None }
            };
            let stage = Stage::Branch {
                node: Box::new(first.clone()),
                branches: Box::new(branches.each_ref().map(|branch| stages(branch, wrap))),
                outputs: members.iter().filter_map(index).collect(),
                latest: AtomicUsize::new(0),
            };
            return Subgraph {
                graph: stage,
                inputs: first.inputs.clone(),
                outputs: members[1..].to_vec(),
            };
        }
        let Subgraph { graph, inputs, outputs } = graph.extract(&members, &use_counts);
        let decides = graph.shape_deciders();
        let deciding = graph.inputs().map(|id| decides[id.index()]).collect();
        let stage =
            Stage::Static(wrap(StaticGraph { graph, deciding, is_sized_by_data: is_apart }));
        Subgraph { graph: stage, inputs, outputs }
    };
    Sequence::new(graph, groups(graph).into_iter().map(stage).collect())
}

/// The nodes of each stage, and whether no others may join them.
fn groups(graph: &Graph) -> Vec<(Vec<NodeId>, bool)> {
    let mut groups: Vec<(Vec<NodeId>, bool)> = Vec::new();
    // Whether planning the node's own stage can give its value.
    let mut planned = vec![false; graph.nodes().len()];
    for (id, node) in graph.operations() {
        let open = groups.last().filter(|(_, is_apart)| !is_apart).map(|(members, _)| members[0]);
        let is_member = |first: Option<NodeId>, i: NodeId| {
            first.is_some_and(|first| i >= first) && graph[i].op.operator().is_some()
        };
        let is_known = |first, i: NodeId| {
            graph.constant(i).is_some() || is_member(first, i) && planned[i.index()]
        };
        // A large operand must not become a key, or a constant, for the other nodes of a stage.
        let is_apart = matches!(node.op, Op::If(_))
            || node.op.is_sized_by_data() && !node.read_operands().all(|i| is_known(open, i));
        let waits = node.deciding_operands().any(|i| is_member(open, i) && !planned[i.index()]);
        let joins = matches!(node.op, Op::Outcome(_)) || open.is_some() && !is_apart && !waits;
        planned[id.index()] = node.read_operands().all(|i| is_known(open.filter(|_| joins), i));
        match groups.last_mut() {
            Some((members, _)) if joins => members.push(id),
            _ => groups.push((vec![id], is_apart)),
        }
    }
    groups
}
