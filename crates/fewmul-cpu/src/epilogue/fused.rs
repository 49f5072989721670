//! Decides whether the nodes after a layer fit into its kernel.

use fewmul_compiler::{geometry::MatMulShape, lowering::support::halves_by_maximum};
use fewmul_ir::{
    DType, NodeId, Op, TypedGraph,
    ops::{Binary, Product, QLinear},
};

use super::output::is_costly;

/// What follows the first node of a match, and runs in its kernel.
#[derive(Clone, Debug)]
pub struct Fused {
    /// What is added to a dense layer first, if that has one value for each column.
    pub bias: Option<NodeId>,
    /// The order of the axes in a Transpose between a dense layer and its residual.
    pub transposition: Option<Vec<usize>>,
    /// The node whose result the epilogue's nodes start from.
    pub start: NodeId,
    /// The epilogue's nodes: perhaps an addition, and then perhaps an activation. On bytes the addition may
    /// be a product, and have a table before it too.
    pub nodes: Vec<NodeId>,
    /// The addition's other operand.
    pub residual: Option<NodeId>,
    /// Whether the match ends by taking the maximum of each 2×2 block.
    pub pools: bool,
}

impl Fused {
    /// `None` if the nodes match a template, but their shapes or attributes do not suit a kernel.
    pub fn of(graph: &TypedGraph, nodes: &[NodeId]) -> Option<Self> {
        let (bias, transposition, residual, mut activation) = (None, None, None, None);
        let mut fused = Self {
            bias,
            transposition,
            start: nodes[0],
            nodes: Vec::new(),
            residual,
            pools: false,
        };
        let dense = MatMulShape::of(graph, nodes[0])
            .filter(|own| own.batch.is_empty() && matches!(graph[nodes[0]].op, Op::MatMul(_)));
        for &[previous, id] in nodes.array_windows() {
            let other = graph[id].inputs.iter().copied().find(|input| !nodes.contains(input));
            let is_bias = |other: NodeId| {
                let columns = dense.as_ref().map(|own| own.sizes[2]);
                columns == Some(graph.ty(other).elements())
                    && columns.as_ref() == graph.shape(other).last()
                    && columns.as_ref() == graph.shape(previous).last()
                    && graph.shape(id) == graph.shape(previous)
            };
            match &graph[id].op {
                Op::Binary(Binary::Add) if previous == nodes[0] && other.is_some_and(is_bias) => {
                    (fused.bias, fused.start) = (other, id);
                    continue;
                }
                Op::Transpose(own) if dense.is_some() && fused.nodes.is_empty() => {
                    (fused.transposition, fused.start) =
                        (own.order(graph.shape(id).len()).ok(), id);
                    continue;
                }
                Op::QLinear(QLinear::Table(_)) => {}
                op @ (Op::Binary(Binary::Add) | Op::QLinear(QLinear::Binary(..)))
                    if fused.nodes.is_empty()
                        || matches!(op, Op::QLinear(_)) && fused.residual.is_none() =>
                {
                    let other = other?;
                    // Such as a batched product's bias, or the mask of attention.
                    let may_repeat =
                        matches!(graph[nodes[0]].op.product(), Some(Product::MatMul(_)));
                    let same = |id| graph.shape(id) == graph.shape(previous);
                    fused.residual =
                        Some((same(id) && (may_repeat || same(other))).then_some(other)?);
                }
                Op::Activation(own) if activation.is_none() => activation = Some(own),
                // The kernels on bytes know only the pixels that they store, and so not the residual's.
                Op::Pool(_) if graph.ty(id).dtype == DType::U8 && fused.residual.is_some() => {
                    return None;
                }
                Op::Pool(_)
                    if halves_by_maximum(graph, id) && !activation.is_some_and(is_costly) =>
                {
                    fused.pools = true;
                    continue;
                }
                _ => return None,
            }
            fused.nodes.push(id);
        }
        Some(fused)
    }
}
