//! The graph, before its shapes are known.

use std::{collections::HashMap, fmt, ops::Index};

use crate::{
    Fault, GraphError, Op, Tensor,
    ops::{Operator, check_wiring},
};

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

    /// The operands whose values decide the shape of the result.
    pub fn deciding_operands(&self) -> impl Iterator<Item = NodeId> {
        let decides = |i: &usize| self.op.operator().is_some_and(|op| op.shape_depends_on(*i));
        (0..self.inputs.len()).filter(decides).map(|i| self.inputs[i])
    }

    /// The operands whose values matter, and not only their types.
    pub fn read_operands(&self) -> impl Iterator<Item = NodeId> {
        let reads = |i: &usize| self.op.operator().is_some_and(|op| op.reads(*i));
        (0..self.inputs.len()).filter(reads).map(|i| self.inputs[i])
    }

    /// A node that has this one's names and is replaced by `op`, which takes no operands.
    pub fn as_leaf(&self, op: Op) -> Self {
        Self { names: self.names.clone(), op, inputs: Vec::new() }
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
    pub(crate) nodes: Vec<Node>,
    outputs: Vec<Output>,
    /// See [`Self::result_name`].
    pub(crate) renamed: HashMap<NodeId, String>,
}

/// A part of a graph, as a graph of its own.
#[derive(Debug)]
pub struct Subgraph<G> {
    /// The part.
    pub graph: G,
    /// The nodes of the whole that feed the part's inputs.
    pub inputs: Vec<NodeId>,
    /// The nodes of the whole that the part's outputs stand for.
    pub outputs: Vec<NodeId>,
}

impl Graph {
    /// The most operations of a model, counting those in its branches.
    pub const MAX_OPERATIONS: usize = 1_000_000;

    /// How deep a model's branches may nest.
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

    /// Every node, and those in the arms of branches too.
    pub fn nodes_with_arms(&self) -> Vec<&Node> {
        let mut all = Vec::new();
        for node in &self.nodes {
            all.push(node);
            if let Op::If(branch) = &node.op {
                all.extend(branch.arms.iter().flat_map(Self::nodes_with_arms));
            }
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
        let mut decides = vec![false; self.nodes.len()];
        for (id, node) in self.nodes().rev() {
            node.deciding_operands().for_each(|operand| decides[operand.0] = true);
            if decides[id.0] {
                node.read_operands().for_each(|operand| decides[operand.0] = true);
            }
        }
        decides
    }

    /// Checks what does not depend on shapes: order, operand counts, attributes and outputs.
    pub fn verify(&self) -> Result<(), GraphError> {
        for (id, node) in self.nodes() {
            let refuse = |message| Err(node.error(Fault::Structure(message)));
            let (arity, count) = (node.op.arity(), node.inputs.len());
            if count < *arity.start() {
                return refuse(format!("needs at least {} inputs, has {count}", arity.start()));
            }
            if count > *arity.end() {
                return refuse(format!("takes at most {} inputs, has {count}", arity.end()));
            }
            if node.inputs.iter().any(|&input| input >= id) {
                return refuse("uses a result that is computed after it".to_owned());
            }
            if let Op::If(branch) = &node.op {
                branch.arms.iter().try_for_each(Self::verify)?;
            }
            let attributes = node.op.operator().map_or(Ok(()), Operator::check_attributes);
            attributes.and_then(|()| check_wiring(self, id)).map_err(|fault| node.error(fault))?;
        }
        let is_tensor = |node: &Node| !matches!(node.op, Op::If(_));
        match self.outputs.iter().find(|out| !self.nodes.get(out.node.0).is_some_and(is_tensor)) {
            Some(output) => Err(GraphError {
                node: output.name.clone(),
                op: "output",
                fault: Fault::Structure("no node produces it".to_owned()),
            }),
            None => Ok(()),
        }
    }

    /// Drops the nodes that no output needs. Inputs stay, so that callers feed the same list.
    pub fn prune(&self) -> Self {
        self.prune_with_origins().0
    }

    /// As [`Self::prune`], with each kept node's place in `self`.
    pub(crate) fn prune_with_origins(&self) -> (Self, Vec<NodeId>) {
        let mut needed = vec![false; self.nodes.len()];
        self.outputs.iter().for_each(|output| needed[output.node.0] = true);
        for (id, node) in self.nodes().rev() {
            needed[id.0] |= node.op == Op::Input;
            if needed[id.0] {
                node.inputs.iter().for_each(|input| needed[input.0] = true);
            }
        }
        let kept: Vec<_> = self.nodes().map(|(id, _)| id).filter(|id| needed[id.0]).collect();
        let (mut graph, places) = self.copy(&kept, |_| false);
        for output in &self.outputs {
            graph.add_output(&output.name, places[&output.node]);
        }
        (graph, kept)
    }

    /// Cuts out `members`, which must be in order. Constants are copied along, other operands from
    /// outside become inputs, and results that are used outside become outputs.
    pub fn extract(&self, members: &[NodeId], use_counts: &[usize]) -> Subgraph<Self> {
        self.extract_with_origins(members, use_counts).0
    }

    /// As [`Self::extract`], with each new node's place in `self`.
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

        let (mut graph, places) = self.copy(&origins, is_fed);
        let inner_counts = graph.use_counts();
        let escapes = |id: &NodeId| use_counts[id.0] > inner_counts[places[id].0];
        let outputs: Vec<_> = members.iter().copied().filter(escapes).collect();
        outputs.iter().for_each(|&id| graph.add_output(self[id].label(), places[&id]));
        let inputs = origins.iter().copied().filter(|&id| is_fed(id)).collect();
        (Subgraph { graph, inputs, outputs }, origins)
    }

    /// Copies `ids` to a new graph, as inputs where `is_fed`, and says where each went.
    pub(crate) fn copy(
        &self,
        ids: &[NodeId],
        is_fed: impl Fn(NodeId) -> bool,
    ) -> (Self, HashMap<NodeId, NodeId>) {
        let (mut graph, mut places) = (Self::default(), HashMap::new());
        for &id in ids {
            let mut node = if is_fed(id) { self[id].as_leaf(Op::Input) } else { self[id].clone() };
            node.inputs.iter_mut().for_each(|input| *input = places[input]);
            let place = graph.push(node);
            graph.rename(place, self.result_name(id));
            places.insert(id, place);
        }
        (graph, places)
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
