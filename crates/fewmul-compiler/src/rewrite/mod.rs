//! Simplifications that hold for every input shape, and so run once for a session.
//!
//! A rule looks at one node, whose operands are rewritten already, and returns an [`Edit`]. It
//! leaves alone what it does not understand, including faults: shape inference reports those.

mod affine;
mod clamp;
mod padding;

use fewmul_ir::{Graph, GraphError, Node, NodeId, Op, Tensor, reference};

type Rule = fn(&Context, &Node) -> Option<Edit>;

const RULES: [Rule; 4] = [
    affine::fold_into_weights,
    clamp::from_constant_bound,
    clamp::merge_neighbours,
    padding::fold_into_conv,
];

/// The graph so far, as a rule sees it.
struct Context {
    graph: Graph,
    /// How often each node is used in the whole graph.
    uses: Vec<usize>,
}

impl Context {
    /// The node `id`, if nothing but the node being rewritten needs its result.
    fn private(&self, id: NodeId) -> Option<&Node> {
        (self.uses[id.index()] == 1).then(|| &self.graph[id])
    }

    fn floats(&self, id: NodeId) -> Option<&[f32]> {
        self.graph.constant(id)?.values().ok()
    }

    fn push(&mut self, node: Node, uses: usize) -> NodeId {
        self.uses.push(uses);
        self.graph.push(node)
    }

    fn apply(&mut self, edit: Edit, old: &Node) -> Node {
        let absorbed = edit.absorbs.map_or(&[][..], |id| &self.graph[id].names);
        let names = [absorbed, &old.names].concat();
        let mut inputs = edit.inputs;
        for tensor in edit.new_constants {
            let node = Node { names: Vec::new(), op: Op::Constant(tensor), inputs: Vec::new() };
            inputs.push(self.push(node, 1));
        }
        Node { names, op: edit.op, inputs }
    }
}

/// What to compute in place of a node.
struct Edit {
    op: Op,
    inputs: Vec<NodeId>,
    /// Further operands, which follow `inputs`.
    new_constants: Vec<Tensor>,
    /// An operand whose work the new node takes over.
    absorbs: Option<NodeId>,
}

/// Folds constants, batch normalisation, padding and clipping.
pub fn rewrite(graph: &Graph) -> Result<Graph, GraphError> {
    graph.verify()?;
    let uses = graph.use_counts();
    let mut context = Context { graph: Graph::default(), uses: Vec::new() };
    let mut places: Vec<NodeId> = Vec::new();
    for (id, node) in graph.nodes() {
        let mut node = node.clone();
        node.inputs.iter_mut().for_each(|input| *input = places[input.index()]);
        if let Some(value) = constant_value(&context.graph, &node)? {
            node = node.as_leaf(Op::Constant(value));
        }
        while let Some(edit) = RULES.iter().find_map(|rule| rule(&context, &node)) {
            node = context.apply(edit, &node);
        }
        places.push(context.push(node, uses[id.index()]));
    }
    for output in graph.outputs() {
        context.graph.add_output(&output.name, places[output.node.index()]);
    }
    let rewritten = context.graph.prune();
    rewritten.verify()?;
    Ok(rewritten)
}

/// The result of an operation on nothing but constants.
fn constant_value(graph: &Graph, node: &Node) -> Result<Option<Tensor>, GraphError> {
    let operands = node.inputs.iter().map(|&id| graph.constant(id).map(Tensor::view));
    let operands = operands.collect::<Option<Vec<_>>>().filter(|_| node.op.operator().is_some());
    operands.map(|operands| reference::evaluate(node, &operands)).transpose()
}
