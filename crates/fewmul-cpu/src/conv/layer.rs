//! Reads a match as layers.

use fewmul_compiler::geometry::{Geometry, geometry};
use fewmul_ir::{DType, NodeId, Op, TypedGraph, ops::QLinear};

use crate::{epilogue::Fused, support::storage_type};

/// A convolution, a matrix product or a pooling, with what is fused after it.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The head of a match is its first node: here the convolution, the product or the pooling itself.
    pub head: NodeId,
    /// The node whose result it stores.
    pub last: NodeId,
    pub geometry: Geometry,
    pub fused: Fused,
    /// What its input and its result are stored in.
    pub dtypes: [DType; 2],
}

impl Layer {
    pub fn of(graph: &TypedGraph, nodes: &[NodeId]) -> Option<Self> {
        let (head, last) = (nodes[0], nodes[nodes.len() - 1]);
        let dtypes = [graph[head].inputs[0], last].map(|id| storage_type(graph.ty(id).dtype));
        Some(Self {
            head,
            last,
            geometry: geometry(graph, head)?,
            fused: Fused::of(graph, nodes)?,
            dtypes,
        })
    }

    /// Whether its input is `input`, and it reads nothing else that `nodes` compute.
    pub fn takes_only(&self, graph: &TypedGraph, input: NodeId, nodes: &[NodeId]) -> bool {
        let (operands, Fused { bias, residual, .. }) = (&graph[self.head].inputs, &self.fused);
        let mut others = operands[1..].iter().chain(bias).chain(residual);
        operands[0] == input && !others.any(|other| nodes.contains(other))
    }

    /// Whether it reads bytes.
    pub fn is_int8(&self) -> bool {
        self.dtypes[0] == DType::U8
    }

    /// Cuts a chain of nodes before each convolution, and before each pooling unless `fuses_pooling`.
    pub fn chain(graph: &TypedGraph, nodes: &[NodeId], fuses_pooling: bool) -> Option<Vec<Self>> {
        let starts = |id: NodeId| match graph[id].op {
            Op::Conv(_) | Op::QLinear(QLinear::Layer(_)) => true,
            Op::Pool(_) => !fuses_pooling,
            _ => false,
        };
        let layers = nodes.chunk_by(|_, &next| !starts(next)).map(|nodes| Self::of(graph, nodes));
        let layers = layers.collect::<Option<Vec<_>>>()?;
        // A layer's result could also be a later one's weights or residual.
        let feeds = |[a, b]: &[Self; 2]| b.takes_only(graph, a.last, nodes);
        layers.array_windows().all(feeds).then_some(layers)
    }

    /// For horizontal fusion: the convolutions among `nodes` that read the same tensor as the first, each
    /// with the node that follows it.
    pub fn branches(graph: &TypedGraph, nodes: &[NodeId]) -> Option<Vec<Self>> {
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
        let covers_match = chains.concat().len() == nodes.len();
        if chains.len() < 2 || chains.iter().any(is_fed_inside) || !covers_match {
            return None;
        }
        chains.iter().map(|chain| Self::of(graph, chain)).collect()
    }

    /// The size of the feature map that it reads.
    pub fn input_bytes(&self) -> f64 {
        let Self { geometry, .. } = self;
        (geometry.input_pixels() * geometry.groups * geometry.channels * self.dtypes[0].bytes())
            as f64
    }

    /// The size of what it stores, and of its residual.
    pub fn output_bytes(&self) -> f64 {
        let Self { geometry, fused, .. } = self;
        let passes = if fused.pools { 0.25 } else { 1.0 } + f64::from(fused.residual.is_some());
        passes
            * (geometry.output_pixels()
                * geometry.groups
                * geometry.filters
                * self.dtypes[1].bytes()) as f64
    }
}
