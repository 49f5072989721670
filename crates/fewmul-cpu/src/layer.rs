//! Reads a match as a kernel's operands.

pub use fewmul_compiler::geometry::{Product, filter_view, geometry};
use fewmul_compiler::lowering::halves_by_maximum;
use fewmul_ir::{
    NodeId, Op, TypedGraph,
    ops::{Activation, Binary},
};

use crate::{
    geometry::Geometry,
    kernels::{epilogue::is_costly, strips::Link},
    method::Method,
};

/// What follows the first node of a match, and runs in its kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fused {
    pub residual: Option<NodeId>,
    pub activation: Option<Activation>,
    /// Whether the match ends by taking the maximum of each 2×2 block.
    pub pools: bool,
}

/// A convolution, a matrix product or a pooling, with what is fused after it.
#[derive(Clone, Copy, Debug)]
pub struct Layer {
    pub head: NodeId,
    /// The node whose result it stores.
    pub last: NodeId,
    pub geometry: Geometry,
    pub fused: Fused,
}

impl Layer {
    pub fn of(graph: &TypedGraph, nodes: &[NodeId]) -> Option<Self> {
        let (head, last) = (nodes[0], nodes[nodes.len() - 1]);
        Some(Self { head, last, geometry: geometry(graph, head)?, fused: Fused::of(graph, nodes)? })
    }

    /// Cuts a chain of nodes before each convolution, and before each pooling unless `fuses_pooling`.
    pub fn chain(graph: &TypedGraph, nodes: &[NodeId], fuses_pooling: bool) -> Option<Vec<Self>> {
        let starts = |id: NodeId| match graph[id].op {
            Op::Conv(_) => true,
            Op::Pool(_) => !fuses_pooling,
            _ => false,
        };
        let layers = nodes.chunk_by(|_, &next| !starts(next)).map(|nodes| Self::of(graph, nodes));
        let layers = layers.collect::<Option<Vec<_>>>()?;
        // A layer's result could also be a later one's weights or residual.
        let feeds = |[a, b]: &[Self; 2]| {
            let operands = &graph[b.head].inputs;
            let mut others = operands[1..].iter().chain(&b.fused.residual);
            operands[0] == a.last && !others.any(|other| nodes.contains(other))
        };
        layers.array_windows().all(feeds).then_some(layers)
    }

    /// The convolutions among `nodes` that read the same tensor as the first, each with the node that
    /// follows it.
    pub fn siblings(graph: &TypedGraph, nodes: &[NodeId]) -> Option<Vec<Self>> {
        let reads = |id: NodeId, source: NodeId| graph[id].inputs[0] == source;
        let heads = nodes.iter().filter(|&&id| {
            matches!(graph[id].op, Op::Conv(_)) && reads(id, graph[nodes[0]].inputs[0])
        });
        let with_follower = |&head: &NodeId| {
            Vec::from_iter(nodes.iter().copied().filter(|&id| id == head || reads(id, head)))
        };
        let chains: Vec<_> = heads.map(with_follower).collect();
        let is_fed_inside =
            |chain: &Vec<NodeId>| graph[chain[0]].inputs.iter().any(|id| nodes.contains(id));
        if chains.len() < 2
            || chains.iter().any(is_fed_inside)
            || chains.concat().len() != nodes.len()
        {
            return None;
        }
        chains.iter().map(|chain| Self::of(graph, chain)).collect()
    }

    /// The layer as part of a chain in strips.
    pub fn link(&self, method: Method) -> Link {
        Link::new(self.geometry, self.fused.pools, method.tile().as_ref())
    }
}

impl Fused {
    /// `None` if the nodes match a template, but their shapes or attributes do not suit a kernel.
    pub fn of(graph: &TypedGraph, nodes: &[NodeId]) -> Option<Self> {
        let mut fused = Self::default();
        for &[previous, id] in nodes.array_windows() {
            match &graph[id].op {
                // The kernels add once, and then activate once.
                Op::Binary(Binary::Add)
                    if fused.residual.is_none() && fused.activation.is_none() =>
                {
                    let other = *graph[id].inputs.iter().find(|&input| !nodes.contains(input))?;
                    // A dense layer's bias arrives this way, repeated for each row.
                    let may_repeat = matches!(graph[previous].op, Op::MatMul(_));
                    let same = |id| graph.shape(id) == graph.shape(previous);
                    fused.residual =
                        Some((same(id) && (may_repeat || same(other))).then_some(other)?);
                }
                Op::Activation(activation) if fused.activation.is_none() => {
                    fused.activation = Some(*activation)
                }
                Op::Pool(_) => {
                    let in_registers = !fused.activation.as_ref().is_some_and(is_costly);
                    fused.pools = (halves_by_maximum(graph, id) && in_registers).then_some(true)?;
                }
                _ => return None,
            }
        }
        Some(fused)
    }
}
