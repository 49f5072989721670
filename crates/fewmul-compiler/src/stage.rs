//! Cuts a graph where a shape depends on data, and around the nodes that no plan can hold.

use std::sync::atomic::AtomicUsize;

use fewmul_ir::{Graph, If, Loop, Node, NodeId, Op, Subgraph, ops::Generator};

use crate::{CacheLock, Sequence};

/// A part of a graph whose shapes all follow from its inputs' shapes and a few inputs' values.
#[derive(Debug)]
pub struct StaticGraph {
    /// The nodes of the part.
    pub graph: Graph,
    /// For each input, whether its value decides a shape, and so belongs to a plan's key.
    pub deciding: Vec<bool>,
}

/// One part of a graph.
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
    /// A Loop.
    Loop {
        /// The Loop node.
        node: Box<Node>,
        /// The stages of its body.
        body: Box<Sequence<Stage<S>>>,
        /// The loop's results that are needed.
        outputs: Vec<usize>,
    },
    /// An operator on sequences or optionals.
    Collection(Box<Node>),
    /// A Slice in a loop, whose bounds may change with each iteration. In a plan they would be part of the key.
    Slice(Box<Node>),
    /// A node that draws random numbers, and its state once it has run.
    Random(Box<Node>, CacheLock<Option<Generator>>),
}

/// Cuts a verified graph into stages. Most networks have one.
pub fn stages<S>(graph: &Graph, wrap: &impl Fn(StaticGraph) -> S) -> Sequence<Stage<S>> {
    cut(graph, false, wrap)
}

fn cut<S>(graph: &Graph, is_in_loop: bool, wrap: &impl Fn(StaticGraph) -> S) -> Sequence<Stage<S>> {
    let use_counts = graph.use_counts();
    let stage = |(members, is_apart): (Vec<NodeId>, bool)| {
        let first = &graph[members[0]];
        if is_apart && !first.op.is_sized_by_data() {
            let outputs = members[usize::from(!first.op.inner_graphs().is_empty())..].to_vec();
            let stage = between_plans(graph, &members, is_in_loop, wrap);
            return Subgraph { graph: stage, inputs: first.inputs.clone(), outputs };
        }
        let Subgraph { graph, inputs, outputs } = graph.extract(&members, &use_counts);
        // The plan for a node that its data sizes serves all data.
        let decides = graph.shape_deciders();
        let deciding = graph.inputs().map(|id| decides[id.index()] && !is_apart).collect();
        Subgraph { graph: Stage::Static(wrap(StaticGraph { graph, deciding })), inputs, outputs }
    };
    Sequence::new(graph, groups(graph, is_in_loop).into_iter().map(stage).collect())
}

/// The stage of a node that no plan can hold. The other `members` are its outcomes.
fn between_plans<S>(
    graph: &Graph,
    members: &[NodeId],
    is_in_loop: bool,
    wrap: &impl Fn(StaticGraph) -> S,
) -> Stage<S> {
    let node = Box::new(graph[members[0]].clone());
    let index = |&id: &NodeId| {
        if let Op::Outcome(outcome) = graph[id].op { Some(outcome.0) } else { None }
    };
    let outputs = members.iter().filter_map(index).collect();
    match &node.op {
        Op::If(If { branches }) => {
            let branches =
                Box::new(branches.each_ref().map(|branch| cut(branch, is_in_loop, wrap)));
            Stage::Branch { node, branches, outputs, latest: AtomicUsize::new(0) }
        }
        Op::Loop(Loop { body, .. }) => {
            Stage::Loop { body: Box::new(cut(body, true, wrap)), node, outputs }
        }
        Op::Random(_) => Stage::Random(node, CacheLock::default()),
        Op::Slice(_) => Stage::Slice(node),
        _ => Stage::Collection(node),
    }
}

/// The nodes of each stage, and whether no others may join them.
fn groups(graph: &Graph, is_in_loop: bool) -> Vec<(Vec<NodeId>, bool)> {
    let mut groups: Vec<(Vec<NodeId>, bool)> = Vec::new();
    // Whether planning the node's own stage can give its value.
    let mut planned = vec![false; graph.nodes().len()];
    // Whether its value depends on those of the inputs, and not only on their shapes.
    let mut varies = Vec::from_iter(graph.nodes().map(|(_, node)| node.op == Op::Input));
    for (id, node) in graph.operations() {
        varies[id.index()] =
            node.op.runs_between_plans() || node.read_operands().any(|i| varies[i.index()]);
        let slides = is_in_loop
            && matches!(node.op, Op::Slice(_))
            && node.deciding_operands().any(|i| varies[i.index()]);
        let open = groups.last().filter(|(_, is_apart)| !is_apart).map(|(members, _)| members[0]);
        let is_member = |first: Option<NodeId>, i: NodeId| {
            first.is_some_and(|first| i >= first) && graph[i].op.operator().is_some()
        };
        let is_known = |first, i: NodeId| {
            graph.constant(i).is_some() || is_member(first, i) && planned[i.index()]
        };
        // A large operand must not become a key, or a constant, for the other nodes of a stage.
        let is_apart = node.op.runs_between_plans()
            || slides
            || node.op.is_sized_by_data() && !node.read_operands().all(|i| is_known(open, i));
        let waits = node.deciding_operands().any(|i| is_member(open, i) && !planned[i.index()]);
        let joins = matches!(node.op, Op::Outcome(_)) || open.is_some() && !is_apart && !waits;
        planned[id.index()] =
            !is_apart && node.read_operands().all(|i| is_known(open.filter(|_| joins), i));
        match groups.last_mut() {
            Some((members, _)) if joins => members.push(id),
            _ => groups.push((vec![id], is_apart)),
        }
    }
    groups
}
