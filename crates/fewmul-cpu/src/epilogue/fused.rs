//! Decides whether the nodes after a layer fit into its kernel.

use fewmul_compiler::lowering::support::halves_by_maximum;
use fewmul_ir::{
    DType, NodeId, Op, TypedGraph,
    ops::{Binary, Product, QLinear},
};

use super::output::is_costly;

/// What follows the first node of a match, and runs in its kernel.
#[derive(Clone, Debug, Default)]
pub struct Fused {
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
        let (mut fused, mut activation) = (Self::default(), None);
        for &[previous, id] in nodes.array_windows() {
            match &graph[id].op {
                Op::QLinear(QLinear::Table(_)) => {}
                op @ (Op::Binary(Binary::Add) | Op::QLinear(QLinear::Binary(..)))
                    if fused.nodes.is_empty()
                        || matches!(op, Op::QLinear(_)) && fused.residual.is_none() =>
                {
                    let other = *graph[id].inputs.iter().find(|&input| !nodes.contains(input))?;
                    // A dense layer's bias arrives this way, repeated for each row.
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
