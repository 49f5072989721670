//! Decides which steps may flush subnormal numbers to zero.
//!
//! Weight decay leaves subnormals in the dead channels of trained networks, and Intel's cores take a
//! hundred cycles over each. The next layer adds those channels to live ones, so flushing them changes
//! nothing. A step keeps gradual underflow where flushing could be seen:
//!
//! - It reads a constant that is tiny throughout, such as an epsilon, or a value derived from one.
//! - It may produce a subnormal that is *observed*: one that reaches an output, or an operator such as
//!   Log that tells it from zero, before a sum over channels or a larger constant absorbs it.

use fewmul_ir::{
    DType, NodeId, Op, Tensor, TypedGraph,
    ops::{Activation, Binary},
};

use crate::runtime::Subnormals;

/// 2⁻⁶⁴, as bits. Products of smaller numbers underflow, and a subnormal is lost in a sum with a larger.
/// Magnitudes are compared as bits, since the caller's own mode may take subnormals for zero.
const TINY: u32 = (127 - 64) << 23;
/// 2⁶⁴, as bits. A factor above it brings subnormals into the ordinary range.
const HUGE: u32 = (127 + 64) << 23;

/// How many of a layer's weights stand for all. Scanning the rest for each plan would take too long.
const SAMPLE: usize = 1024;

/// Whether a tensor may hold subnormals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Content {
    /// It holds none.
    Normal,
    /// Some may have come with the input, from dead channels, or by underflow.
    Incidental,
    /// The model has put tiny values there on purpose.
    Deliberate,
}

/// The mode that each node of a segment needs.
pub struct Underflow {
    is_gradual: Vec<bool>,
}

impl Underflow {
    /// The segment's inputs may hold subnormals, and its outputs count as observed.
    pub fn of(graph: &TypedGraph) -> Self {
        let observed = observed(graph);
        let (mut contents, mut is_gradual) = (Vec::<Content>::new(), Vec::new());
        for (id, node) in graph.nodes() {
            let operands = node.inputs.iter().map(|input| contents[input.index()]);
            let own = is_tiny(attributes(&node.op)).then_some(Content::Deliberate);
            let read = operands.chain(own).max().unwrap_or(Content::Normal);
            let result = match &node.op {
                Op::Input => Content::Incidental,
                Op::Constant(tensor) => content(tensor),
                _ if absorbs(graph, id) => Content::Normal,
                // A tiny divisor gives no tiny quotient.
                Op::Binary(Binary::Div) => {
                    contents[node.inputs[0].index()].max(Content::Incidental)
                }
                op if never_underflows(op) => read,
                _ => read.max(Content::Incidental),
            };
            let is_magnified = |i: usize| {
                contents[node.inputs[i].index()] > Content::Normal && magnifies(graph, id, i)
            };
            // The reasoning here is about the range of fp32.
            let is_float64 = |own: &NodeId| graph.ty(*own).dtype == DType::F64;
            is_gradual.push(
                read == Content::Deliberate
                    || node.inputs.iter().any(is_float64)
                    || result > Content::Normal && observed[id.index()]
                    || (0..node.inputs.len()).any(is_magnified),
            );
            contents.push(result);
        }
        Self { is_gradual }
    }

    /// The mode of a step that computes `nodes`.
    pub fn mode(&self, nodes: &[NodeId]) -> Subnormals {
        match nodes.iter().any(|id| self.is_gradual[id.index()]) {
            true => Subnormals::Kept,
            false => Subnormals::Flushed,
        }
    }
}

/// Whether a subnormal in each node's result could be told from zero.
fn observed(graph: &TypedGraph) -> Vec<bool> {
    let mut marks = vec![false; graph.nodes().len()];
    graph.outputs().iter().for_each(|output| marks[output.node.index()] = true);
    for (id, node) in graph.operations().rev() {
        let passes_on = marks[id.index()] && !absorbs(graph, id) && !sums_channels(graph, id);
        for (i, input) in node.inputs.iter().enumerate() {
            marks[input.index()] |= passes_on || magnifies(graph, id, i);
        }
    }
    marks
}

fn magnitude(value: f32) -> u32 {
    value.abs().to_bits()
}

/// A constant's elements, or none if it is of another type than fp32.
fn floats(tensor: &Tensor) -> impl Iterator<Item = f32> + Clone {
    tensor.values::<f32>().unwrap_or_default().iter().copied()
}

/// Whether all of `values` are tiny, and not all are zero. It stops at the first ordinary one.
fn is_tiny(values: impl IntoIterator<Item = f32, IntoIter: Clone>) -> bool {
    let mut magnitudes = values.into_iter().map(magnitude);
    magnitudes.clone().all(|bits| bits < TINY) && magnitudes.any(|bits| bits > 0)
}

fn content(tensor: &Tensor) -> Content {
    // Scanning a layer's weights for each plan would take too long.
    const MOST_SCANNED: usize = 64 << 10;
    let has_tiny = || floats(tensor).any(|value| is_tiny([value]));
    // Training does not make a constant tiny throughout.
    if is_tiny(floats(tensor)) {
        Content::Deliberate
    } else if tensor.bytes() > MOST_SCANNED || has_tiny() {
        Content::Incidental
    } else {
        Content::Normal
    }
}

/// The least of an operator's float attributes that is not zero.
fn attributes(op: &Op) -> Option<f32> {
    use Activation::*;
    let all = match *op {
        Op::Activation(LeakyRelu(a) | ThresholdedRelu(a) | Swish(a)) => [a; 3],
        Op::Activation(Clamp { low, high }) => [low, high, high],
        Op::Activation(
            HardSigmoid { alpha, beta } | Affine { alpha, beta } | ScaledTanh { alpha, beta },
        ) => [alpha, beta, beta],
        Op::Activation(Elu { alpha, gain, width }) => [alpha, gain, width],
        Op::Standardize(ref standardize) => [standardize.epsilon; 3],
        _ => return None,
    };
    all.into_iter().filter(|&value| magnitude(value) > 0).min_by_key(|&value| magnitude(value))
}

/// Whether the result is never subnormal for being computed from subnormals.
fn absorbs(graph: &TypedGraph, id: NodeId) -> bool {
    use Activation::{Ceil, Cos, Floor, Log, Round, Sign, Sqrt};
    let node = &graph[id];
    let is_ordinary = |id: &NodeId| {
        graph.constant(*id).is_some_and(|tensor| floats(tensor).all(|x| magnitude(x) >= TINY))
    };
    match node.op {
        Op::Activation(Ceil | Cos | Floor | Log | Round | Sign | Sqrt) | Op::Threshold(_) => true,
        Op::Binary(Binary::Add | Binary::Sub) => node.inputs.iter().any(is_ordinary),
        // That operand is the bias.
        Op::Conv(_) | Op::ConvTranspose(_) => node.inputs.get(2).is_some_and(is_ordinary),
        _ => !graph.ty(id).dtype.is_float(),
    }
}

/// Whether the result is subnormal only where an operand or an attribute is.
fn never_underflows(op: &Op) -> bool {
    use Activation::{Abs, Clamp, Neg};
    let rearranges = matches!(op, Op::Reshape(_) | Op::Slice(_) | Op::Split(_) | Op::Transpose(_));
    let joins = matches!(op, Op::Concat(_) | Op::Pad(_) | Op::Where(_));
    let picks = matches!(op, Op::Binary(Binary::Max | Binary::Min));
    rearranges || joins || picks || matches!(op, Op::Activation(Abs | Clamp { .. } | Neg))
}

/// Whether each result is a sum over several channels, among which dead ones do not count.
fn sums_channels(graph: &TypedGraph, id: NodeId) -> bool {
    // Weights that are mostly zeros, as those of an identity are, pass single channels on.
    let selects = |weights: &Tensor| {
        let sample = floats(weights).take(SAMPLE);
        2 * sample.clone().filter(|&w| magnitude(w) == 0).count() >= sample.count()
    };
    let node = &graph[id];
    match &node.op {
        _ if node.inputs.get(1).and_then(|&id| graph.constant(id)).is_some_and(selects) => false,
        Op::Conv(conv) => graph.shape(node.inputs[0])[1] > conv.groups,
        Op::ConvTranspose(conv) => graph.shape(node.inputs[0])[1] > conv.groups,
        Op::MatMul(_) | Op::Recurrent(_) => true,
        _ => false,
    }
}

/// Whether a subnormal in operand `i` can change the result by an ordinary amount.
fn magnifies(graph: &TypedGraph, id: NodeId, i: usize) -> bool {
    use Activation::{Ceil, Floor, Log, Reciprocal, Sign, Sqrt, ThresholdedRelu};
    use Binary::*;
    let node = &graph[id];
    let other = || graph.constant(node.inputs[1 - i]);
    match node.op {
        Op::Activation(Ceil | Floor | Log | Reciprocal | Sign | Sqrt | ThresholdedRelu(_))
        | Op::Binary(Equal | Greater | GreaterOrEqual | Less | LessOrEqual | Mod | Pow | Rem)
        | Op::Threshold(_) => true,
        Op::Binary(Div) => {
            i == 1 || other().is_none_or(|by| floats(by).any(|x| magnitude(x) < TINY))
        }
        Op::Binary(Mul) => other().is_some_and(|by| floats(by).any(|x| magnitude(x) > HUGE)),
        Op::Conv(_) | Op::ConvTranspose(_) | Op::MatMul(_) if i < 2 => {
            other().is_some_and(|by| floats(by).take(SAMPLE).any(|x| magnitude(x) > HUGE))
        }
        Op::Standardize(ref standardize) => magnitude(standardize.epsilon) < TINY,
        Op::Cast(_) => graph.ty(id).dtype != DType::F32,
        Op::ArgMax(_) | Op::TopK(_) => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use fewmul_ir::{
        Budget, DType, Graph, Node, Type,
        ops::{MatMul, Operand},
    };

    use super::{Subnormals::*, *};

    /// Weights of a trained layer whose second filter is dead.
    const TRAINED: [f32; 4] = [0.5, 1e-40, -0.25, 1e-41];
    const PRODUCT: Op = Op::MatMul(MatMul { transposed: [false; 2] });
    const RELU: Op = Op::Activation(Activation::RELU);
    const ADD: Op = Op::Binary(Binary::Add);

    /// The mode of each node in a chain, whose second operands are 2×2 constants.
    fn modes(chain: &[(Op, Option<[f32; 4]>)]) -> Vec<Subnormals> {
        let mut graph = Graph::default();
        let mut push = |op, inputs| graph.push(Node { names: vec!["node".into()], op, inputs });
        let mut last = push(Op::Input, Vec::new());
        for (op, values) in chain {
            let tensor = values.map(|values| Tensor::new([2, 2], values.to_vec()).unwrap());
            let constant = tensor.map(|tensor| push(Op::Constant(tensor), Vec::new()));
            last = push(op.clone(), [last].into_iter().chain(constant).collect());
        }
        graph.add_output("y", last);
        let input = Operand { ty: &Type::new(DType::F32, [2, 2]).unwrap(), value: None };
        let graph = TypedGraph::infer(&graph, &[input], Budget::UNLIMITED).unwrap();
        let underflow = Underflow::of(&graph);
        graph.operations().map(|(id, _)| underflow.mode(&[id])).collect()
    }

    #[test]
    fn a_classifier_with_dead_channels_is_flushed_throughout() {
        let layer = [(PRODUCT, Some(TRAINED)), (ADD, Some(TRAINED)), (RELU, None)];
        let head = [(PRODUCT, Some(TRAINED)), (ADD, Some([0.1; 4]))];
        assert_eq!(modes(&[&layer[..], &layer, &head].concat()), [Flushed; 8]);
    }

    #[test]
    fn only_the_last_layer_before_a_logarithm_keeps_its_dead_channels() {
        let layer = (PRODUCT, Some(TRAINED));
        let chain = [layer.clone(), layer, (RELU, None), (Activation::Log.into(), None)];
        assert_eq!(modes(&chain), [Flushed, Kept, Kept, Kept]);
    }

    #[test]
    fn an_epsilon_is_kept_until_it_is_used_up() {
        let (layer, log) = ((PRODUCT, Some(TRAINED)), (Activation::Log.into(), None));
        let (epsilon, bias) = ((ADD, Some([1e-38; 4])), (ADD, Some([0.1; 4])));
        let chain = [epsilon, layer.clone(), layer.clone(), log, layer, bias];
        assert_eq!(modes(&chain), [Kept, Kept, Kept, Kept, Flushed, Flushed]);
    }
}
