//! Simplifications that hold for every input shape, and so run once for a session.
//!
//! A rule looks at one node, whose operands are rewritten already, and returns an [`Edit`]. It
//! leaves alone what it does not understand, including faults: shape inference reports those.

mod activation;
mod affine;
mod clamp;
mod padding;
mod signs;
mod softmax;

use std::sync::Arc;

use fewmul_ir::{
    Budget, Graph, GraphError, Node, NodeId, Op, Tensor, TypedGraph,
    ops::{If, Operands},
    reference,
};

type Rule = fn(&Context, &Node) -> Option<Edit>;

const RULES: [Rule; 9] = [
    activation::from_product,
    activation::from_power,
    affine::fold_into_weights,
    clamp::from_choice,
    clamp::from_constant_bound,
    clamp::merge_neighbours,
    padding::fold_into_conv,
    signs::even_out_weights,
    softmax::from_parts,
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
        // Each merge copies names and weights, so an endless chain would take quadratic time.
        const MOST_MERGED: usize = 32;
        Some(&self.graph[id])
            .filter(|node| self.uses[id.index()] == 1 && node.names.len() < MOST_MERGED)
    }

    fn floats(&self, id: NodeId) -> Option<&[f32]> {
        self.graph.constant(id)?.values().ok()
    }

    fn push(&mut self, name: &str, node: Node, uses: usize) -> NodeId {
        self.uses.push(uses);
        self.graph.push_named(name, node)
    }

    fn apply(&mut self, edit: Edit, old: &Node) -> Node {
        let absorbed = edit.absorbs.iter().flat_map(|&id| &self.graph[id].names);
        let names = absorbed.chain(&old.names).cloned().collect();
        let mut inputs = edit.inputs;
        for tensor in edit.new_constants {
            let node = Node { names: Vec::new(), op: Op::Constant(tensor), inputs: Vec::new() };
            inputs.push(self.push("", node, 1));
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
    /// The nodes whose work the new node takes over, in order.
    absorbs: Vec<NodeId>,
}

/// Folds constants, batch normalisation and padding, and recognises activations.
pub fn rewrite(graph: &Graph, budget: &mut Budget) -> Result<Graph, GraphError> {
    apply(graph, &RULES, Some(budget))
}

/// Folds the padding whose amounts only the shapes have settled, if there is any.
pub(crate) fn fold_late_padding(
    graph: &TypedGraph,
    budget: Budget,
) -> Result<Option<TypedGraph>, GraphError> {
    let is_padded =
        |node: &Node| matches!((&node.op, &graph[node.inputs[0]].op), (Op::Conv(_), Op::Pad(_)));
    if !graph.operations().any(|(_, node)| is_padded(node)) {
        return Ok(None);
    }
    graph.infer_changed(&apply(graph, &[padding::fold_into_conv], None)?, budget).map(Some)
}

/// Constants are folded too if there is a budget for them.
fn apply(
    graph: &Graph,
    rules: &[Rule],
    mut budget: Option<&mut Budget>,
) -> Result<Graph, GraphError> {
    graph.verify()?;
    let uses = graph.use_counts();
    let mut context = Context { graph: Graph::default(), uses: Vec::new() };
    let mut places: Vec<NodeId> = Vec::new();
    for (id, node) in graph.nodes() {
        let mut node = node.clone();
        node.inputs.iter_mut().for_each(|input| *input = places[input.index()]);
        if let Some(budget) = budget.as_deref_mut() {
            if let Op::If(If { arms }) = &mut node.op {
                *arms = Arc::new([rewrite(&arms[0], budget)?, rewrite(&arms[1], budget)?]);
            } else if let Some(value) = constant_value(&context.graph, &node, budget)? {
                node = node.as_leaf(Op::Constant(value));
            }
        }
        while let Some(edit) = rules.iter().find_map(|rule| rule(&context, &node)) {
            node = context.apply(edit, &node);
        }
        places.push(context.push(graph.result_name(id), node, uses[id.index()]));
    }
    for output in graph.outputs() {
        context.graph.add_output(&output.name, places[output.node.index()]);
    }
    let rewritten = context.graph.prune();
    rewritten.verify()?;
    Ok(rewritten)
}

/// The result of an operation on nothing but constants, unless it is much larger than they are: a
/// back end repeats a value without storing the copies.
///
/// A node that is at fault is left for planning to report, since it may lie in a branch that never runs.
fn constant_value(
    graph: &Graph,
    node: &Node,
    budget: &mut Budget,
) -> Result<Option<Tensor>, GraphError> {
    const SMALL: usize = 1 << 20;
    let values = node.inputs.iter().map(|&id| graph.constant(id).map(Tensor::view));
    let Some(values) = values.collect::<Option<Vec<_>>>().filter(|_| node.op.operator().is_some())
    else {
        return Ok(None);
    };
    Operands::with_values(&values, |operands| {
        let largest = SMALL + 2 * operands.0.iter().map(|own| own.ty.elements()).sum::<usize>();
        let ty = reference::infer(node, operands).ok().filter(|ty| ty.elements() <= largest);
        let Some(ty) = ty else { return Ok(None) };
        budget.spend_on_reference(&ty).map_err(|fault| node.error(fault))?;
        Ok(reference::compute(node, operands, &ty).ok())
    })
}
