//! The candidates for a match that reads or writes bits.

use fewmul_compiler::{
    AlgorithmId, Candidate, Candidates, Family,
    binary::{BinaryLayer, windows},
    geometry::geometry,
    lowering::support::{halves_by_maximum, is_one_pass},
};
use fewmul_ir::{NodeId, Op};

use super::Pricing;
use crate::{
    algorithm::{Algorithm, BitBlockShape, BitPath, GemmSize},
    choice::Choice,
    lower::{Chain, packed_bytes},
    source::STREAMING_THREADS,
};

impl Pricing<'_> {
    /// The candidates for a match that has a node on bits, unless no kernel takes those nodes.
    pub(super) fn on_bits(&self) -> Option<Candidates<Choice>> {
        let (graph, head) = (self.request.graph, self.head());
        let is_on_channels =
            |id: NodeId| matches!(&graph[id].op, Op::Threshold(own) if own.axis == 1);
        let variant = |name| AlgorithmId::variant(Family::Binary, name);
        let id = match (&graph[head].op, self.request.nodes) {
            (Op::Conv(_) | Op::MatMul(_), _) => return self.bit_layer(),
            (Op::Threshold(_), [_]) => Family::Threshold.into(),
            (Op::Pad(_), [_]) => variant("pad"),
            (Op::Pool(_), [_]) => variant("pool"),
            (Op::Pool(_), &[_, last]) if windows(graph, head).is_some() && is_on_channels(last) => {
                variant("pool")
            }
            _ => return None,
        };
        let blocks = graph.ty(self.request.last()).elements().div_ceil(8 * STREAMING_THREADS);
        let bytes = self.traffic() / if id.family == Family::Threshold { 2 } else { 16 };
        let demands = vec![self.roofline().stream(bytes)];
        Some(Candidates::from_iter([self.candidate(id, Algorithm::BitWindow, demands, blocks)]))
    }

    fn bit_layer(&self) -> Option<Candidates<Choice>> {
        let (graph, head) = (self.request.graph, self.head());
        BinaryLayer::of(graph, head, &self.gpu.facts, self.request.preferred)?.ok()?;
        let (chain, layer) = (Chain::of(graph, self.request.nodes)?, geometry(graph, head)?);
        let is_conv = matches!(graph[head].op, Op::Conv(_));
        let axis = if is_conv { 1 } else { graph.shape(head).len().saturating_sub(1) };
        let fits = is_one_pass(graph, chain.floats)
            && chain.threshold.iter().chain(&chain.flips).all(|own| own.axis == axis)
            && chain.pooling.is_none_or(|id| is_conv && halves_by_maximum(graph, id));
        if !fits {
            return None;
        }

        let (pools, weight_bytes) =
            (chain.pooling.is_some(), packed_bytes(layer.filters, layer.channels, layer.taps()));
        let bytes = weight_bytes + self.traffic() / if chain.threshold.is_some() { 16 } else { 2 };
        let multiplications = GemmSize::direct(&layer).multiplications();
        let with = |blocks: BitBlockShape| {
            let schedule = blocks.tile.schedule();
            let demands = vec![self.roofline().binary(&layer, blocks, pools, bytes)];
            let tasks = blocks.count(&layer, pools);
            let base = self.candidate(blocks.path.id(), Algorithm::Binary(blocks), demands, tasks);
            Candidate { schedule, multiplications, weight_bytes, ..base }
        };
        let shapes = |path| {
            let mut all = BitBlockShape::shapes(path, self.gpu.target()).to_vec();
            all.retain(|own| !pools || own.can_pool(self.gpu.target()));
            self.gpu.overrides.blocks.map(|number| vec![all[number % all.len()]]).unwrap_or(all)
        };
        let paths = BitPath::all(self.gpu.target()).into_iter();
        let mut all = Candidates::from_iter(paths.flat_map(shapes).map(with));
        self.keep_preferred(&mut all);
        Some(all)
    }
}
