//! The graph once its input shapes are known.

use std::ops::Deref;

use crate::{
    Budget, DType, Graph, GraphError, Node, NodeId, Op, Rewriter, Subgraph, Tensor, Type,
    ops::{Concat, Operand, Operands},
    reference,
};

/// A verified [`Graph`] with a type for every node, and with its shape arithmetic done.
#[derive(Clone, Debug, Default)]
pub struct TypedGraph {
    graph: Graph,
    types: Vec<Type>,
    has_thresholds: bool,
    /// For each node, [`Self::is_rounded_later`].
    rounded_later: Vec<bool>,
}

impl TypedGraph {
    /// Infers every type from those of the inputs, and evaluates whatever the shapes decide. Each
    /// result has to fit `budget` as a whole.
    ///
    /// # Panics
    /// If `inputs` does not have one entry for each input of `graph`.
    pub fn infer(graph: &Graph, inputs: &[Operand], budget: Budget) -> Result<Self, GraphError> {
        Self::infer_with(graph, inputs, budget, |_, ty| ty.bytes())
    }

    /// Does what [`Self::infer`] does, for a caller that may never hold some results whole. Only
    /// `least_bytes` of each result has to fit `budget`.
    pub fn infer_with(
        graph: &Graph,
        inputs: &[Operand],
        mut budget: Budget,
        least_bytes: fn(&Op, &Type) -> usize,
    ) -> Result<Self, GraphError> {
        graph.verify()?;
        assert_eq!(inputs.len(), graph.inputs().count(), "one operand for each input");
        let mut inputs = inputs.iter();
        let (mut new, mut types) = (Rewriter::new(graph), Vec::new());
        let decides = graph.shape_deciders();
        for (id, node) in graph.nodes() {
            let mut node = new.remap(node);
            let (ty, value) = match &node.op {
                Op::Input => {
                    let input = inputs.next().expect("counted above");
                    (input.ty.clone(), input.value.map(|value| value.to_tensor()))
                }
                Op::Constant(tensor) => (tensor.view().into(), None),
                _ => with_operands(&new, &types, &node, |operands| {
                    fold(&node, operands, decides[id.index()], &mut budget, least_bytes)
                })?,
            };
            if value.is_none() {
                drop_empty_operands(&mut node, &types);
            }
            // A node whose value is known is followed by a constant, which its users see instead.
            let constant = value.map(|value| node.as_leaf(Op::Constant(value)));
            new.replace(id, node);
            if let Some(constant) = constant.map(|constant| new.push(constant)) {
                new.redirect(id, constant);
            }
            types.resize(new.nodes().len(), ty);
        }
        let (graph, origins) = new.finish().prune_with_origins();
        Ok(Self::new(rounded_later(&graph), graph, picked(&types, &origins)))
    }

    fn new(rounded_later: Vec<bool>, graph: Graph, types: Vec<Type>) -> Self {
        let has_thresholds = graph.nodes().any(|(_, node)| matches!(node.op, Op::Threshold(_)));
        Self { graph, types, has_thresholds, rounded_later }
    }

    /// Whether any node is a [`Threshold`](crate::ops::Threshold).
    pub fn has_thresholds(&self) -> bool {
        self.has_thresholds
    }

    /// Whether a node's result reaches a sign or a rounding to integers, with no [layer](Op::is_layer)
    /// between, in this graph or the one that it was cut from. Sums of quantised values are exact and
    /// often land on a step of that function, where the least error changes the result.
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
        with_operands(self, &self.types, node, f)
    }

    /// Cuts out `members` as [`Graph::extract`] does, and keeps their types.
    pub fn extract(&self, members: &[NodeId], use_counts: &[usize]) -> Subgraph<Self> {
        let (part, origins) = self.graph.extract_with_origins(members, use_counts);
        // The rounding may be in another part.
        let rounded_later = picked(&self.rounded_later, &origins);
        let graph = Self::new(rounded_later, part.graph, picked(&self.types, &origins));
        Subgraph { graph, inputs: part.inputs, outputs: part.outputs }
    }
}

/// Kernels take no empty tensors. Detectors join and scatter many, one for each size of box that is not found.
fn drop_empty_operands(node: &mut Node, types: &[Type]) {
    let is_empty = |id: &NodeId| types[id.index()].elements() == 0;
    match node.op {
        Op::Concat(_) => node.inputs.retain(|id| !is_empty(id)),
        Op::Scatter(_) if is_empty(&node.inputs[2]) => {
            (node.op, node.inputs) = (Concat(0).into(), vec![node.inputs[0]])
        }
        _ => {}
    }
}

fn with_operands<T>(
    graph: &Graph,
    types: &[Type],
    node: &Node,
    f: impl FnOnce(Operands) -> T,
) -> T {
    let known = |&id: &NodeId| Operand {
        ty: &types[id.index()],
        value: graph.constant(id).map(Tensor::view),
    };
    f(Operands(&Vec::from_iter(node.inputs.iter().map(known))))
}

fn picked<T: Clone>(all: &[T], ids: &[NodeId]) -> Vec<T> {
    ids.iter().map(|id| all[id.index()].clone()).collect()
}

fn rounded_later(graph: &Graph) -> Vec<bool> {
    let rounds = |op: &Op| match op {
        Op::Activation(activation) => activation.is_step(),
        op => matches!(op, Op::Threshold(_)),
    };
    let roundings = graph.operations().filter(|(_, node)| rounds(&node.op));
    let operands = roundings.map(|(_, node)| node.inputs[0]);
    graph.upstream(operands, |node| node.inputs.iter().copied().filter(|_| !node.op.is_layer()))
}

/// An operation's type, and its value if that is known and worth keeping in a plan.
///
/// Large tensors are left for each run to compute, although they are the same on every run: the
/// reference would make planning slow, and each cached plan would hold a copy.
fn fold(
    node: &Node,
    operands: Operands,
    decides_a_shape: bool,
    budget: &mut Budget,
    least_bytes: fn(&Op, &Type) -> usize,
) -> Result<(Type, Option<Tensor>), GraphError> {
    const SMALL: usize = 1024;
    /// Indices and masks are kept up to this size, since only the CPU has kernels for them.
    const SMALL_INDICES: usize = 64 << 10;
    let ty = reference::infer(node, operands)?;
    let is_known = |(i, operand): (usize, &Operand)| {
        operand.value.is_some() || node.op.signature().type_operand == Some(i)
    };
    let is_float_work = ty.dtype == DType::F32 && operands.0[0].ty.dtype == DType::F32;
    let most = if is_float_work { SMALL } else { SMALL_INDICES };
    let is_light = node.op.is_sized_by_data() || ty.elements() <= most;
    let is_empty = ty.elements() == 0 && !node.op.is_sized_by_data();
    let folds =
        is_empty || (decides_a_shape || is_light) && operands.0.iter().enumerate().all(is_known);
    let room = if folds {
        budget.spend_on_reference(&ty)
    } else {
        budget.allow(least_bytes(&node.op, &ty))
    };
    room.map_err(|fault| node.error(fault))?;
    let value = folds.then(|| reference::compute(node, operands, &ty)).transpose()?;
    Ok((value.as_ref().map_or(ty, |value| value.view().into()), value))
}

impl Deref for TypedGraph {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}
