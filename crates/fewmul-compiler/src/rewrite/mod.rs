//! Simplifications that hold for every input shape, and so run once for a session.
//!
//! A rule looks at one node, whose operands are rewritten already, and returns an [`Edit`]. It
//! leaves alone what it does not understand, including faults: shape inference reports those.

mod activation;
mod affine;
mod clamp;
mod invariants;
mod layer_scale;
mod padding;
mod signs;
mod softmax;

use fewmul_ir::{
    Budget, Graph, GraphError, Node, NodeId, Op, Quantized, Rewriter, Tensor, TypedGraph,
    ops::Operands, reference,
};

use crate::inference::infer_changed;

type Rule = fn(&Context, &Node) -> Option<Edit>;

const RULES: [Rule; 10] = [
    activation::from_product,
    activation::from_power,
    affine::fold_into_weights,
    clamp::from_choice,
    clamp::from_constant_bound,
    clamp::merge_neighbours,
    layer_scale::fold_into_matrix,
    padding::fold_into_conv,
    signs::even_out_weights,
    softmax::from_parts,
];

/// The graph so far, as a rule sees it.
struct Context<'a> {
    graph: Rewriter<'a>,
    /// For each node so far, how often the whole graph uses it.
    uses: Vec<usize>,
}

impl Context<'_> {
    /// The node `id`, if nothing but the node being rewritten needs its result.
    fn private(&self, id: NodeId) -> Option<&Node> {
        // Each merge copies names and weights, so an endless chain would take quadratic time.
        const MOST_MERGED: usize = 32;
        Some(&self.graph[id])
            .filter(|node| self.uses[id.index()] == 1 && node.names.len() < MOST_MERGED)
    }

    /// The value of a float32 constant without axes. One with axes could broadcast the other operand
    /// to more of them, and does not count.
    fn scalar(&self, id: NodeId) -> Option<f32> {
        let constant = self.graph.constant(id).filter(|tensor| tensor.shape().is_empty())?;
        Some(constant.values().ok()?[0])
    }

    /// Adds the edit's constants, and gives the node that takes the place of `old`.
    fn apply(&mut self, edit: Edit, old: &Node) -> Node {
        let mut node = self.build(edit);
        node.names.extend(old.names.iter().cloned());
        node
    }

    /// Adds what the edit's node needs, and gives that node.
    fn build(&mut self, edit: Edit) -> Node {
        let names = edit.absorbs.iter().flat_map(|&id| &self.graph[id].names).cloned().collect();
        let mut inputs = edit.inputs;
        if let Some(earlier) = edit.after {
            let earlier = self.build(*earlier);
            inputs.insert(0, self.graph.push(earlier));
            self.uses.push(1);
        }
        for tensor in edit.new_constants {
            inputs.push(self.graph.add_constant(tensor));
            self.uses.push(1);
        }
        Node { names, op: edit.op, inputs }
    }
}

/// What to compute in place of a node.
struct Edit {
    op: Op,
    /// A further new node, whose result goes before `inputs`.
    after: Option<Box<Edit>>,
    inputs: Vec<NodeId>,
    /// Further operands, which follow `inputs`.
    new_constants: Vec<Tensor>,
    /// The nodes whose work the new node takes over, in order.
    absorbs: Vec<NodeId>,
}

impl Edit {
    fn new(op: impl Into<Op>, inputs: &[NodeId], absorbs: &[NodeId]) -> Self {
        let (inputs, absorbs) = (inputs.to_vec(), absorbs.to_vec());
        Self { op: op.into(), after: None, inputs, new_constants: Vec::new(), absorbs }
    }
}

/// Folds constants, batch normalisation and padding, and recognises activations.
pub fn rewrite(graph: &Graph, budget: &mut Budget) -> Result<Graph, GraphError> {
    apply(graph, &RULES, Some(budget))
}

/// Folds the padding whose amounts are known only once the shapes are, if there is any.
pub(crate) fn fold_late_padding(
    graph: &TypedGraph,
    budget: Budget,
) -> Result<Option<TypedGraph>, GraphError> {
    let is_padded =
        |node: &Node| matches!((&node.op, &graph[node.inputs[0]].op), (Op::Conv(_), Op::Pad(_)));
    if !graph.operations().any(|(_, node)| is_padded(node)) {
        return Ok(None);
    }
    infer_changed(graph, &apply(graph, &[padding::fold_into_conv], None)?, budget).map(Some)
}

/// Applies `rules` to each node until none has an edit. Constants are folded too, if there is a
/// budget for them.
fn apply(
    graph: &Graph,
    rules: &[Rule],
    mut budget: Option<&mut Budget>,
) -> Result<Graph, GraphError> {
    graph.verify()?;
    let uses = graph.use_counts();
    let mut context = Context { graph: Rewriter::new(graph), uses: Vec::new() };
    for (id, node) in graph.nodes() {
        let mut node = context.graph.remap(node);
        if let Some(budget) = budget.as_deref_mut() {
            invariants::pass_constants(&context.graph, &mut node);
            for inner in node.op.inner_graphs_mut() {
                *inner = rewrite(inner, budget)?;
            }
            if let Some(value) = constant_value(&context.graph, &node, budget)? {
                node = node.as_leaf(Op::Constant(value));
            }
        }
        while let Some(edit) = rules.iter().find_map(|rule| rule(&context, &node)) {
            node = context.apply(edit, &node);
        }
        context.graph.replace(id, node);
        context.uses.push(uses[id.index()]);
    }
    let rewritten = context.graph.finish().prune();
    rewritten.verify()?;
    Ok(rewritten)
}

/// The result of an operation on nothing but constants, unless it is much larger than they are: a
/// back end repeats a value without storing the copies. Dequantised weights keep their integers.
///
/// A node that is at fault is left for planning to report, since it may lie in a branch that never runs.
fn constant_value(
    graph: &Graph,
    node: &Node,
    budget: &mut Budget,
) -> Result<Option<Tensor>, GraphError> {
    const SMALL: usize = 1 << 20;
    let constants = node.inputs.iter().map(|&id| graph.constant(id)).collect::<Option<Vec<_>>>();
    let Some(constants) = constants.filter(|_| node.op.operator().is_some()) else {
        return Ok(None);
    };
    let views = Vec::from_iter(constants.iter().map(|own| own.view()));
    Operands::with_values(&views, |operands| {
        let largest = SMALL + 2 * operands.0.iter().map(|own| own.ty.elements()).sum::<usize>();
        let ty = reference::infer(node, operands).ok().filter(|ty| ty.elements() <= largest);
        let Some(ty) = ty else { return Ok(None) };
        budget.spend_on_reference(&ty).map_err(|fault| node.error(fault))?;
        let dequantized = quantized_form(node, &constants).map(Tensor::dequantized);
        Ok(dequantized.or_else(|| reference::compute(node, operands, &ty).ok()))
    })
}

/// The result of a valid node on `constants` as integers and scales, if it dequantises weights or rearranges
/// such weights.
fn quantized_form(node: &Node, constants: &[&Tensor]) -> Option<Quantized> {
    if let Op::Dequantize(op) = node.op {
        return op.weights(constants);
    }
    let mut form = constants[0].exact_form()?.clone();
    form.axis = match &node.op {
        Op::Transpose(transpose) => transpose
            .order(constants[0].shape().len())
            .ok()?
            .iter()
            .position(|&own| own == form.axis)?,
        Op::Reshape(_) if form.scales.len() == 1 && form.zero_points.len() == 1 => 0,
        _ => return None,
    };
    let operands = [&form.integers].into_iter().chain(constants[1..].iter().copied());
    form.integers = reference::evaluate_tensors(node, operands).ok()?;
    Some(form).filter(|form| !form.integers.shape().is_empty())
}

/// Attaches the quantised form, if there is one, to the float32 weights that it stands for.
fn with_form(weights: Tensor, form: Option<Quantized>) -> Tensor {
    let Some(form) = form else { return weights };
    weights.with_quantized(form).expect("the integers have the shape of the floats")
}
