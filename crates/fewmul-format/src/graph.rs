//! A graph as the header has it.

use std::sync::Arc;

use fewmul_ir::{Graph, If, Loop, Node, NodeId, Op, Stack, Tensor, Type};
use serde::{Deserialize, Serialize};

use crate::{
    FormatError,
    error::invalid,
    schema::{self, Mirror},
    tensors::{Numbering, numbered},
};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoredGraph {
    nodes: Vec<StoredNode>,
    outputs: Vec<StoredOutput>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredNode {
    names: Vec<String>,
    kind: Kind,
    inputs: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
enum Kind {
    Input,
    Constant(usize),
    If(Box<[StoredGraph; 2]>),
    Loop { body: Box<StoredGraph>, carried: usize, stacks: Vec<StoredStack> },
    Operator(Box<schema::Op>),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredStack {
    axis: i64,
    reverse: bool,
    declared: Option<(schema::DType, Vec<usize>)>,
}

impl Mirror<Stack> for StoredStack {
    fn from_ir(&Stack { axis, reverse, ref declared }: &Stack) -> Self {
        let declared = declared.as_ref().map(|ty| (Mirror::from_ir(&ty.dtype), ty.shape.clone()));
        Self { axis, reverse, declared }
    }

    fn into_ir(self) -> Stack {
        let declared = self.declared.map(|(dtype, shape)| Type { dtype: dtype.into_ir(), shape });
        Stack { axis: self.axis, reverse: self.reverse, declared }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredOutput {
    name: String,
    node: usize,
}

impl StoredGraph {
    pub fn new(graph: &Graph, tensors: &mut Numbering) -> Self {
        let node = |(_, node): (_, &Node)| StoredNode {
            names: node.names.clone(),
            kind: match &node.op {
                Op::Input => Kind::Input,
                Op::Constant(tensor) => Kind::Constant(tensors.number(tensor)),
                Op::If(If { branches }) => {
                    Kind::If(Box::new(branches.each_ref().map(|branch| Self::new(branch, tensors))))
                }
                Op::Loop(Loop { body, carried, stacks }) => Kind::Loop {
                    body: Box::new(Self::new(body, tensors)),
                    carried: *carried,
                    stacks: Mirror::from_ir(stacks),
                },
                op => Kind::Operator(Box::new(schema::Op::from_ir(op))),
            },
            inputs: node.inputs.iter().map(|id| id.index()).collect(),
        };
        let outputs = graph.outputs().iter();
        let outputs = outputs.map(|o| StoredOutput { name: o.name.clone(), node: o.node.index() });
        Self { nodes: graph.nodes().map(node).collect(), outputs: outputs.collect() }
    }

    pub fn check_limits(&self) -> Result<(), FormatError> {
        let (count, limit) = (self.count_operations(0)?, Graph::MAX_OPERATIONS);
        let problem = || format!("the number of nodes is over the limit of {limit}");
        if count <= limit { Ok(()) } else { Err(invalid(problem())) }
    }

    fn count_operations(&self, depth: usize) -> Result<usize, FormatError> {
        let limit = Graph::MAX_NESTING;
        if depth > limit {
            return Err(invalid(format!(
                "the nesting of branches and loops is over the limit of {limit}"
            )));
        }
        let inner = |branch: &Self| branch.count_operations(depth + 1);
        let count = |node: &StoredNode| match &node.kind {
            Kind::Input | Kind::Constant(_) => Ok(0),
            Kind::If(branches) => Ok(1 + inner(&branches[0])? + inner(&branches[1])?),
            Kind::Loop { body, .. } => Ok(1 + inner(body)?),
            Kind::Operator(_) => Ok(1),
        };
        self.nodes.iter().map(count).sum()
    }

    /// The graph, which has yet to be verified.
    pub fn resolve(self, tensors: &[Tensor]) -> Result<Graph, FormatError> {
        let (mut graph, mut ids) = (Graph::default(), Vec::new());
        let earlier = |ids: &[NodeId], at: usize| {
            let too_early = || invalid(format!("node {at} is used before it is made"));
            ids.get(at).copied().ok_or_else(too_early)
        };
        for StoredNode { names, kind, inputs } in self.nodes {
            let op = match kind {
                Kind::Input => Op::Input,
                Kind::Constant(number) => Op::Constant(numbered(tensors, number)?),
                Kind::If(branches) => {
                    let [first, second] = branches.map(|branch| branch.resolve(tensors));
                    If { branches: Arc::new([first?, second?]) }.into()
                }
                Kind::Loop { body, carried, stacks } => Loop {
                    body: Arc::new(body.resolve(tensors)?),
                    carried,
                    stacks: stacks.into_ir(),
                }
                .into(),
                Kind::Operator(op) => op.into_ir(),
            };
            let inputs =
                inputs.into_iter().map(|at| earlier(&ids, at)).collect::<Result<_, _>>()?;
            ids.push(graph.push(Node { names, op, inputs }));
        }
        for output in self.outputs {
            graph.add_output(&output.name, earlier(&ids, output.node)?);
        }
        // The compiler counts on every node being needed.
        Ok(graph.prune())
    }
}
