//! Finds the groups of nodes that can work on 8-bit tensors.

use fewmul_ir::{
    DType, Graph, Node, NodeId, Op, Tensor,
    ops::{Activation, Binary, Coordinates, Operands, Pool, Reduce, Statistic},
};

use crate::{QuantizeError, probe::Values};

/// What a layer does to its operands.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A convolution or a dense layer.
    Weighted { weights: NodeId, bias: Option<NodeId> },
    /// An addition, a product of two activations, or an average.
    Arithmetic,
    /// Max pooling, which keeps its operand's scale.
    Maximum,
    /// Concat, a reshape, a slice, a resizing or the like, which keep their operands' scale too.
    Movement,
}

/// Nodes that read rounded tensors and give one, with no rounding between them.
pub struct Layer {
    /// Its position among all the layers that were found.
    pub number: usize,
    pub kind: Kind,
    /// The operator, then a dense layer's addition of its bias, then a clamp.
    pub nodes: Vec<NodeId>,
    /// The first of the operator's inputs: those that are activations.
    pub operands: Vec<NodeId>,
}

impl Layer {
    pub fn result(&self) -> NodeId {
        self.nodes[self.nodes.len() - 1]
    }

    /// The operands and the result.
    pub fn tensors(&self) -> impl Iterator<Item = NodeId> {
        self.operands.iter().copied().chain([self.result()])
    }

    pub fn is_weighted(&self) -> bool {
        matches!(self.kind, Kind::Weighted { .. })
    }

    pub fn is_join(&self, graph: &Graph) -> bool {
        matches!(graph[self.nodes[0]].op, Op::Concat(_))
    }

    /// Whether it is quantised only if its result is to be rounded anyway. These often come after the last
    /// layer, where 8 bits would cost accuracy and gain nothing.
    pub fn is_on_demand(&self, graph: &Graph) -> bool {
        let op = &graph[self.nodes[0]].op;
        matches!(
            op,
            Op::Binary(Binary::Mul)
                | Op::Resize(_)
                | Op::Slice(_)
                | Op::Split(_)
                | Op::Transpose(_)
        )
    }

    /// Whether its operands and its result have one scale.
    pub fn shares_scale(&self) -> bool {
        matches!(self.kind, Kind::Maximum | Kind::Movement)
    }

    /// The names of the model's nodes that it stands for.
    pub fn names(&self, graph: &Graph) -> Vec<String> {
        graph.names_of(self.nodes.iter().copied())
    }

    pub fn non_finite(&self, graph: &Graph, part: &'static str) -> QuantizeError {
        QuantizeError::NonFiniteLayer { node: graph[self.nodes[0]].label().to_owned(), part }
    }

    /// Checks what only a run can tell: the types and the shapes.
    pub fn suits(&self, graph: &Graph, values: &Values) -> bool {
        let node = &graph[self.nodes[0]];
        let shape = |i: usize| values.inner[&self.operands[i]].shape();
        let fits = match &node.op {
            // A transposed product with more axes belongs to a recurrent layer.
            Op::MatMul(op) => {
                shape(0).len() == 2 || shape(0).len() > 2 && op.transposed == [false; 2]
            }
            Op::Binary(Binary::Add) => shape(0) == shape(1),
            Op::Reduce(reduce) => is_global(graph, node, reduce, &values.inner[&self.operands[0]]),
            _ => true,
        };
        fits && self.tensors().all(|id| values.inner[&id].dtype() == DType::F32)
    }

    /// Whether it has weights for each channel of its operand, or else treats each channel by itself
    /// and leaves it in its place.
    pub fn keeps_channels(&self, graph: &Graph, values: &Values) -> bool {
        let leading = |id: NodeId| values.inner[&id].shape().get(..2);
        match graph[self.nodes[0]].op {
            Op::MatMul(product) => {
                !product.transposed[0] && values.inner[&self.operands[0]].shape().len() == 2
            }
            Op::Concat(_) => false,
            _ if self.is_on_demand(graph) => false,
            Op::Reshape(_) => leading(self.operands[0]) == leading(self.result()),
            _ => true,
        }
    }
}

/// Whether a reduction covers all the spatial axes, and no others.
fn is_global(graph: &Graph, node: &Node, reduce: &Reduce, x: &Tensor) -> bool {
    let axes = node.inputs[1..].iter().filter_map(|&id| graph.constant(id));
    let tensors: Vec<_> = [x].into_iter().chain(axes).map(Tensor::view).collect();
    Operands::with_values(&tensors, |operands| reduce.is_global(operands))
}

/// The layers that the graph's structure allows, in the order of their operators.
pub fn find(graph: &Graph) -> Result<Vec<Layer>, QuantizeError> {
    if let Some(node) = first_quantized(graph) {
        return Err(QuantizeError::AlreadyQuantized { node: node.label().to_owned() });
    }
    // Arithmetic on shapes may be in floats too, but does not follow from the values of an input.
    let mut is_activation = vec![false; graph.nodes().len()];
    let (uses, mut only_user) = (graph.use_counts(), vec![None; graph.nodes().len()]);
    for (id, node) in graph.nodes() {
        is_activation[id.index()] =
            node.op == Op::Input || node.read_operands().any(|i| is_activation[i.index()]);
        for input in node.inputs.iter().filter(|input| uses[input.index()] == 1) {
            only_user[input.index()] = Some(id);
        }
    }

    let mut layers = Vec::new();
    for (id, node) in graph.operations() {
        let Some((mut kind, count)) = classify(graph, node) else { continue };
        let (mut nodes, operands) = (vec![id], node.inputs[..count].to_vec());
        if !operands.iter().all(|operand| is_activation[operand.index()]) {
            continue;
        }
        if let (Kind::Weighted { bias, .. }, Some(user)) = (&mut kind, only_user[id.index()])
            && let Some(constant) = dense_bias(graph, node, &graph[user])
        {
            *bias = Some(constant);
            nodes.push(user);
        }
        let is_clamp =
            |id: &NodeId| matches!(graph[*id].op, Op::Activation(Activation::Clamp { .. }));
        nodes.extend(only_user[nodes[nodes.len() - 1].index()].filter(is_clamp));
        let layer = Layer { number: layers.len(), kind, nodes, operands };
        if let Kind::Weighted { weights, bias } = kind {
            let constants = [weights].into_iter().chain(bias).filter_map(|id| graph.constant(id));
            let mut values =
                constants.flat_map(|tensor| tensor.values::<f32>().unwrap_or_default());
            if !values.all(|value| value.is_finite()) {
                return Err(layer.non_finite(graph, "weights"));
            }
        }
        layers.push(layer);
    }
    let computes =
        layers.iter().any(|layer| layer.kind != Kind::Movement && !layer.is_on_demand(graph));
    if computes { Ok(layers) } else { Err(QuantizeError::NothingToQuantize) }
}

/// A node's kind, and how many of its inputs are activations.
fn classify(graph: &Graph, node: &Node) -> Option<(Kind, usize)> {
    let rest_is_constant = node.inputs[1..].iter().all(|&id| graph.constant(id).is_some());
    let weighted =
        || (Kind::Weighted { weights: node.inputs[1], bias: node.inputs.get(2).copied() }, 1);
    let weights = || graph.constant(node.inputs[1]).filter(|weights| weights.bytes() > 0);
    match node.op {
        Op::Conv(_) | Op::ConvTranspose(_) if rest_is_constant => weights().map(|_| weighted()),
        Op::MatMul(_) => (weights()?.shape().len() == 2).then(weighted),
        Op::Binary(Binary::Add | Binary::Mul) => Some((Kind::Arithmetic, 2)),
        Op::Pool(Pool { statistic: Statistic::Mean, .. })
        | Op::Reduce(Reduce { statistic: Statistic::Mean, .. }) => {
            rest_is_constant.then_some((Kind::Arithmetic, 1))
        }
        Op::Pool(Pool { statistic: Statistic::Max, .. }) => Some((Kind::Maximum, 1)),
        Op::Concat(_) => Some((Kind::Movement, node.inputs.len())),
        Op::Reshape(_) | Op::Slice(_) | Op::Split(_) | Op::Transpose(_) => {
            Some((Kind::Movement, 1))
        }
        // Cropping fills in a value, which ONNX Runtime would take for a byte.
        Op::Resize(ref resize) if resize.coordinates != Coordinates::CropAndResize => {
            Some((Kind::Movement, 1))
        }
        _ => None,
    }
}

/// The constant that `user` adds to each row of `product`, if it does.
fn dense_bias(graph: &Graph, product: &Node, user: &Node) -> Option<NodeId> {
    let (Op::MatMul(op), Op::Binary(Binary::Add)) = (&product.op, &user.op) else { return None };
    let columns = graph.constant(product.inputs[1])?.shape()[op.filter_axis()];
    let is_row = |tensor: &Tensor| match *tensor.shape() {
        [] => true,
        [size] | [1, size] => size == columns || size == 1,
        _ => false,
    };
    user.inputs.iter().copied().find(|&id| graph.constant(id).is_some_and(is_row))
}

fn first_quantized(graph: &Graph) -> Option<&Node> {
    graph.operations().find_map(|(_, node)| match &node.op {
        Op::Quantize(_) | Op::Dequantize(_) => Some(node),
        Op::Conv(_) => has_one_bit_weights(graph, node, 0).then_some(node),
        Op::MatMul(op) => has_one_bit_weights(graph, node, op.filter_axis()).then_some(node),
        op => op.inner_graphs().iter().find_map(first_quantized),
    })
}

/// Whether a layer's weights are binary. Small fixed filters, such as Haar's, have one magnitude
/// too, and so do those that average.
fn has_one_bit_weights(graph: &Graph, node: &Node, filter_axis: usize) -> bool {
    const FEWEST_WEIGHTS: usize = 32;
    let Some(weights) = graph.constant(node.inputs[1]) else { return false };
    let values = weights.values::<f32>().unwrap_or_default();
    let is_wide = |magnitudes: Vec<f32>| values.len() / magnitudes.len() >= FEWEST_WEIGHTS;
    weights.magnitudes(filter_axis).is_some_and(is_wide)
        && values.iter().any(|&weight| weight < 0.0)
        && values.iter().any(|&weight| weight > 0.0)
}
