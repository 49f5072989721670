//! The graph once its input shapes are known.

use std::ops::Deref;

use crate::{
    Budget, DType, Graph, GraphError, Node, NodeId, Op, Subgraph, Tensor, Type,
    ops::{Activation, Operand, Operands},
    reference,
};

/// A verified [`Graph`] with a type for every node, and with its shape arithmetic done.
#[derive(Clone, Debug, Default)]
pub struct TypedGraph {
    graph: Graph,
    types: Vec<Type>,
    has_thresholds: bool,
    /// See [`Self::is_rounded_later`].
    rounded_later: Vec<bool>,
}

impl TypedGraph {
    /// Infers every type from those of the inputs, and evaluates whatever the shapes decide.
    ///
    /// # Panics
    /// If `inputs` does not have one entry for each input of `graph`.
    pub fn infer(
        graph: &Graph,
        inputs: &[Operand],
        mut budget: Budget,
    ) -> Result<Self, GraphError> {
        graph.verify()?;
        assert_eq!(inputs.len(), graph.inputs().count(), "one operand for each input");
        let mut inputs = inputs.iter();
        let mut typed = Self::default();
        let mut places: Vec<NodeId> = Vec::new();
        let decides = graph.shape_deciders();
        for (id, node) in graph.nodes() {
            let mut node = node.clone();
            node.inputs.iter_mut().for_each(|input| *input = places[input.index()]);
            let (ty, value) = match &node.op {
                Op::Input => {
                    let input = inputs.next().expect("counted above");
                    (input.ty.clone(), input.value.map(|value| value.to_tensor()))
                }
                Op::Constant(tensor) => (tensor.view().into(), None),
                _ => typed.with_operands(&node, |operands| {
                    fold(&node, operands, decides[id.index()], &mut budget)
                })?,
            };
            // A node whose value is known is followed by a constant, which its users see instead.
            let constant = value.map(|value| node.as_leaf(Op::Constant(value)));
            let place = typed.push(node, ty.clone());
            typed.graph.rename(place, graph.result_name(id));
            places.push(constant.map_or(place, |constant| typed.push(constant, ty)));
        }
        for output in graph.outputs() {
            typed.graph.add_output(&output.name, places[output.node.index()]);
        }
        let (graph, origins) = typed.graph.prune_with_origins();
        let types = picked(&typed.types, &origins);
        Ok(Self::new(rounded_later(&graph), graph, types))
    }

    /// Infers the types of `changed`, which a pass has made from this graph and has the same inputs.
    pub fn infer_changed(&self, changed: &Graph, budget: Budget) -> Result<Self, GraphError> {
        let inputs = self.inputs().map(|id| Operand { ty: self.ty(id), value: None });
        Self::infer(changed, &Vec::from_iter(inputs), budget)
    }

    fn push(&mut self, node: Node, ty: Type) -> NodeId {
        self.types.push(ty);
        self.graph.push(node)
    }

    fn new(rounded_later: Vec<bool>, graph: Graph, types: Vec<Type>) -> Self {
        let has_thresholds =
            graph.operations().any(|(_, node)| matches!(node.op, Op::Threshold(_)));
        Self { graph, types, has_thresholds, rounded_later }
    }

    /// Whether there is a [`Threshold`](crate::ops::Threshold).
    pub fn has_thresholds(&self) -> bool {
        self.has_thresholds
    }

    /// Whether a node's result reaches a sign or a rounding to integers, with no layer between. Sums of
    /// quantised values are exact and often land on a step, where the least error changes the result.
    pub fn is_rounded_later(&self, id: NodeId) -> bool {
        self.rounded_later[id.index()]
    }

    /// The type of a node's result.
    pub fn ty(&self, id: NodeId) -> &Type {
        &self.types[id.index()]
    }

    /// The shape of a node's result.
    pub fn shape(&self, id: NodeId) -> &[usize] {
        &self.ty(id).shape
    }

    /// Calls `f` on what is known of the operands of `node`.
    pub fn with_operands<T>(&self, node: &Node, f: impl FnOnce(Operands) -> T) -> T {
        let known = |&id: &NodeId| Operand {
            ty: self.ty(id),
            value: self.constant(id).map(|tensor| tensor.view()),
        };
        f(Operands(&node.inputs.iter().map(known).collect::<Vec<_>>()))
    }

    /// As [`Graph::extract`].
    pub fn extract(&self, members: &[NodeId], use_counts: &[usize]) -> Subgraph<Self> {
        let (part, origins) = self.graph.extract_with_origins(members, use_counts);
        // The rounding may be in another part.
        let graph = Self::new(
            picked(&self.rounded_later, &origins),
            part.graph,
            picked(&self.types, &origins),
        );
        Subgraph { graph, inputs: part.inputs, outputs: part.outputs }
    }
}

fn picked<T: Clone>(all: &[T], ids: &[NodeId]) -> Vec<T> {
    ids.iter().map(|id| all[id.index()].clone()).collect()
}

fn rounded_later(graph: &Graph) -> Vec<bool> {
    use Activation::{Ceil, Floor, Round, Sign};
    let mut marks = vec![false; graph.nodes().len()];
    for (id, node) in graph.operations().rev() {
        let passes_on = match node.op {
            Op::Threshold(_) | Op::Activation(Ceil | Floor | Round | Sign) => true,
            Op::Conv(_) | Op::ConvTranspose(_) | Op::MatMul(_) => false,
            _ => marks[id.index()],
        };
        node.inputs.iter().for_each(|input| marks[input.index()] |= passes_on);
    }
    marks
}

/// An operation's type, and its value if that is known and worth keeping in a plan.
///
/// Large float tensors are left to the back end, although they are the same on every run: the
/// reference would make planning slow, and each cached plan would hold a copy.
fn fold(
    node: &Node,
    operands: Operands,
    decides_a_shape: bool,
    budget: &mut Budget,
) -> Result<(Type, Option<Tensor>), GraphError> {
    const SMALL: usize = 1024;
    let ty = reference::infer(node, operands)?;
    let is_known = |(i, operand): (usize, &Operand)| {
        operand.value.is_some() || node.op.operator().is_some_and(|op| !op.reads(i))
    };
    let is_float_work = ty.dtype == DType::F32 && operands.0[0].ty.dtype == DType::F32;
    let is_light = !node.op.is_sized_by_data() && (!is_float_work || ty.elements() <= SMALL);
    let folds = (decides_a_shape || is_light) && operands.0.iter().enumerate().all(is_known);
    let room = if folds {
        budget.spend_on_reference(&ty)
    } else {
        budget.allow(least_bytes(&node.op, &ty))
    };
    room.map_err(|fault| node.error(fault))?;
    let value = folds.then(|| reference::compute(node, operands, &ty)).transpose()?;
    Ok((ty, value))
}

/// What a result takes in any plan. A back end may hold a map between two layers a few rows at a time.
fn least_bytes(op: &Op, ty: &Type) -> usize {
    const MOST_STRIPS: usize = 64;
    match (op, &ty.shape[..]) {
        (
            Op::Conv(_) | Op::Activation(_) | Op::Pool(_) | Op::Binary(_) | Op::Threshold(_),
            &[images, _, rows, _],
        ) => ty.bytes() / (images * rows).clamp(1, MOST_STRIPS),
        _ => ty.bytes(),
    }
}

impl Deref for TypedGraph {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}
