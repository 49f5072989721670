//! The graph, before its shapes are known.

mod control;
mod op;
mod overriding;
mod result_names;
mod rewriter;
mod verify;

use std::{collections::HashMap, fmt, ops::Index};

pub use self::{
    control::{If, Loop, Outcome, Stack},
    op::Op,
    rewriter::Rewriter,
};
use crate::{Fault, GraphError, Tensor};

/// Names a node of one [`Graph`], and the one tensor that the node produces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(usize);

impl NodeId {
    /// The node's position in its graph, for indexing side tables.
    pub fn index(self) -> usize {
        self.0
    }
}

/// An operator applied to the results of earlier nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// The model's nodes that this one stands for: several after a rewrite has merged them.
    pub names: Vec<String>,
    /// What it computes.
    pub op: Op,
    /// Its operands.
    pub inputs: Vec<NodeId>,
}

impl Node {
    /// The name to use in messages.
    pub fn label(&self) -> &str {
        self.names.first().map_or("", String::as_str)
    }

    /// Ties `fault` to this node.
    pub fn error(&self, fault: Fault) -> GraphError {
        GraphError { node: self.label().to_owned(), op: self.op.name(), fault }
    }

    /// The operands whose values decide the shape of the result.
    pub fn deciding_operands(&self) -> impl Iterator<Item = NodeId> {
        self.op.signature().shape_operands.iter().filter_map(|&i| self.inputs.get(i).copied())
    }

    /// The operands whose values matter, and not only their types.
    pub fn read_operands(&self) -> impl Iterator<Item = NodeId> {
        let unread = self.op.signature().type_operand;
        (0..self.inputs.len()).filter(move |&i| Some(i) != unread).map(|i| self.inputs[i])
    }

    /// A node that has this one's names and is replaced by `op`, which takes no operands.
    pub fn as_leaf(&self, op: Op) -> Self {
        Self { names: self.names.clone(), op, inputs: Vec::new() }
    }

    /// An input that has this node's names.
    fn as_input(&self) -> Self {
        self.as_leaf(Op::Input)
    }
}

/// A result of the graph.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    /// The name that callers ask for.
    pub name: String,
    /// The node that produces it.
    pub node: NodeId,
}

/// Nodes in an order that can be executed. The [`Op::Input`] nodes, in order, are its inputs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    nodes: Vec<Node>,
    outputs: Vec<Output>,
    /// The [results' names](Self::result_name) that differ from the last of their nodes' names.
    renamed: HashMap<NodeId, String>,
}

/// A part of a graph, as a graph of its own.
#[derive(Debug)]
pub struct Subgraph<G> {
    /// The part, or what a caller has made of it.
    pub graph: G,
    /// The nodes of the whole that feed the part's inputs.
    pub inputs: Vec<NodeId>,
    /// The nodes of the whole that the part's outputs stand for.
    pub outputs: Vec<NodeId>,
}

impl Graph {
    /// The most operations of a model, counting those in its branches and loops.
    pub const MAX_OPERATIONS: usize = 1_000_000;

    /// How deep a model's branches and loops may nest.
    pub const MAX_NESTING: usize = 16;

    /// Appends a node.
    pub fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        NodeId(self.nodes.len() - 1)
    }

    /// Appends an operator.
    pub fn add(&mut self, name: &str, op: impl Into<Op>, inputs: &[NodeId]) -> NodeId {
        self.push(Node { names: vec![name.to_owned()], op: op.into(), inputs: inputs.to_vec() })
    }

    /// Appends an input.
    pub fn add_input(&mut self, name: &str) -> NodeId {
        self.add(name, Op::Input, &[])
    }

    /// Appends a constant.
    pub fn add_constant(&mut self, tensor: Tensor) -> NodeId {
        self.push(Node { names: Vec::new(), op: Op::Constant(tensor), inputs: Vec::new() })
    }

    /// Makes `node` the next output.
    pub fn add_output(&mut self, name: &str, node: NodeId) {
        self.outputs.push(Output { name: name.to_owned(), node });
    }

    /// Every node, operands before their users.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> + ExactSizeIterator {
        self.nodes.iter().enumerate().map(|(i, node)| (NodeId(i), node))
    }

    /// Every node, and those in each branch and loop too.
    pub fn all_nodes(&self) -> Vec<&Node> {
        let mut all = Vec::new();
        for node in &self.nodes {
            all.push(node);
            all.extend(node.op.inner_graphs().iter().flat_map(Self::all_nodes));
        }
        all
    }

    /// The nodes that compute something: all but inputs and constants.
    pub fn operations(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> {
        self.nodes().filter(|(_, node)| node.op.operator().is_some())
    }

    /// The inputs, in the order that they are fed.
    pub fn inputs(&self) -> impl Iterator<Item = NodeId> {
        self.nodes().filter(|(_, node)| node.op == Op::Input).map(|(id, _)| id)
    }

    /// The outputs, in the order that they are returned.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// The value of `id`, if it is a constant.
    pub fn constant(&self, id: NodeId) -> Option<&Tensor> {
        if let Op::Constant(tensor) = &self[id].op { Some(tensor) } else { None }
    }

    /// For each node, how many operands and outputs refer to it.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.nodes.len()];
        let operands = self.nodes.iter().flat_map(|node| &node.inputs);
        for id in operands.chain(self.outputs.iter().map(|output| &output.node)) {
            counts[id.0] += 1;
        }
        counts
    }

    /// For each node, whether some shape depends on its value.
    pub fn shape_deciders(&self) -> Vec<bool> {
        self.read_by(self.nodes.iter().flat_map(Node::deciding_operands))
    }

    /// For each node, whether it is one of `targets`, or one of those depends on its value.
    pub fn read_by(&self, targets: impl Iterator<Item = NodeId>) -> Vec<bool> {
        self.upstream(targets, Node::read_operands)
    }

    /// For each node, whether it is one of `targets`, or is reached from one by following `operands`.
    pub fn upstream<'a, I: IntoIterator<Item = NodeId>>(
        &'a self,
        targets: impl Iterator<Item = NodeId>,
        operands: impl Fn(&'a Node) -> I,
    ) -> Vec<bool> {
        let mut marks = vec![false; self.nodes.len()];
        targets.for_each(|id| marks[id.0] = true);
        for (id, node) in self.nodes().rev() {
            if marks[id.0] {
                operands(node).into_iter().for_each(|operand| marks[operand.0] = true);
            }
        }
        marks
    }

    /// The names of the model's nodes that `ids` stand for. One that comes twice in a row counts once.
    pub fn names_of(&self, ids: impl IntoIterator<Item = NodeId>) -> Vec<String> {
        let mut names = Vec::from_iter(ids.into_iter().flat_map(|id| self[id].names.clone()));
        names.dedup();
        names
    }

    /// Drops the nodes that no output needs. Inputs stay, so that callers feed the same list.
    pub fn prune(&self) -> Self {
        self.prune_with_origins().0
    }

    /// Prunes the graph, and gives the id that each kept node has in `self`.
    pub(crate) fn prune_with_origins(&self) -> (Self, Vec<NodeId>) {
        let targets = self.outputs.iter().map(|output| output.node).chain(self.inputs());
        let needed = self.upstream(targets, |node| node.inputs.iter().copied());
        let kept: Vec<_> = self.nodes().map(|(id, _)| id).filter(|id| needed[id.0]).collect();
        (self.copy(&kept, |_| false).finish(), kept)
    }

    /// Cuts out `members`, which must be in order. Constants are copied along, other operands from
    /// outside become inputs, and results that are used outside become outputs.
    pub fn extract(&self, members: &[NodeId], use_counts: &[usize]) -> Subgraph<Self> {
        self.extract_with_origins(members, use_counts).0
    }

    /// Cuts out a part as [`Self::extract`] does, and gives the id that each of its nodes has in `self`.
    pub(crate) fn extract_with_origins(
        &self,
        members: &[NodeId],
        use_counts: &[usize],
    ) -> (Subgraph<Self>, Vec<NodeId>) {
        let is_fed = |id| members.binary_search(&id).is_err() && self.constant(id).is_none();
        let operands = members.iter().flat_map(|&id| &self[id].inputs);
        let mut origins: Vec<_> = operands.chain(members).copied().collect();
        origins.sort_unstable();
        origins.dedup();

        let part = self.copy(&origins, is_fed);
        let inner_counts = part.use_counts();
        let escapes = |id: &NodeId| use_counts[id.0] > inner_counts[part.new_id(*id).0];
        let outputs: Vec<_> = members.iter().copied().filter(escapes).collect();
        let graph = part.finish_with(&outputs);
        let inputs = origins.iter().copied().filter(|&id| is_fed(id)).collect();
        (Subgraph { graph, inputs, outputs }, origins)
    }

    /// Starts a new graph with the nodes `ids`, of which those that are `is_fed` become inputs.
    fn copy(&self, ids: &[NodeId], is_fed: impl Fn(NodeId) -> bool) -> Rewriter<'_> {
        let mut copy = Rewriter::new(self);
        for &id in ids {
            let node = if is_fed(id) { self[id].as_input() } else { copy.remap(&self[id]) };
            copy.replace(id, node);
        }
        copy
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}

impl fmt::Display for Graph {
    /// One line for each node and output.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (id, node) in self.nodes() {
            write!(f, "%{} = {}", id.0, node.op.name())?;
            node.inputs.iter().try_for_each(|input| write!(f, " %{}", input.0))?;
            writeln!(f, " {:?}", node.names)?;
        }
        self.outputs.iter().try_for_each(|out| writeln!(f, "{} = %{}", out.name, out.node.0))
    }
}
