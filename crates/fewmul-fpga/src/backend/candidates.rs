//! The accelerator's candidates with their costs, for the common search.

use std::sync::Arc;

use fewmul_compiler::{
    AlgorithmId, Algorithms, Alternative, Backend, Built, Candidate, Candidates, Family, Request,
    Template,
};
use fewmul_ir::{Budget, NodeId, TypedGraph};

use super::{Fpga, templates::TEMPLATES};
use crate::{
    Program,
    compiler::{
        Step,
        emit::Emitter,
        group::Group,
        layer::{Kind, integer_conv},
        network::Network,
        schedule::Schedule,
        tiling::Tiling,
    },
};

/// The cycles of a step with more instructions than this are extrapolated from its first tiles.
const SAMPLED_TASKS: usize = 1000;

/// The multiply-adds of a node by its definition, for the whole batch.
fn macs(graph: &TypedGraph, id: NodeId) -> u64 {
    integer_conv(&graph[id].op).map_or(0, |layer| layer.macs() * graph.shape(id)[0] as u64)
}

/// The back end for one segment.
pub struct SegmentBackend<'a> {
    pub fpga: &'a Fpga,
    pub network: Arc<Network>,
    /// The images of one run.
    pub images: usize,
}

impl SegmentBackend<'_> {
    /// The cycles that a step adds to a run.
    fn cycles(&self, group: &Group, tiling: &Tiling) -> f64 {
        let mut emitter = Emitter::default();
        let part = emitter.step(group, tiling, self.images, None, SAMPLED_TASKS);
        let schedule = Schedule::new(&emitter.tasks, &self.network.architecture, false);
        // About half of its start and its end overlap with its neighbours.
        (schedule.cycles + schedule.busiest) as f64 / 2.0 / part
    }

    fn algorithm(&self, nodes: &[NodeId]) -> Algorithms {
        let id = |&id: &NodeId| match &self.network.layer(id).kind {
            Kind::Filter(_) if self.network.is_stem(id) => {
                AlgorithmId::variant(Family::Conv, "folded")
            }
            Kind::Filter(filter) if filter.is_depthwise => {
                AlgorithmId::variant(Family::Conv, "depthwise")
            }
            Kind::Filter(_) => Family::Conv.into(),
            Kind::Max | Kind::Mean(..) => Family::Pool.into(),
            Kind::Sum(_) | Kind::Product(_) => Family::Eltwise.into(),
            Kind::View(_) => Family::Addressing.into(),
        };
        Algorithms(nodes.iter().map(id).collect())
    }
}

impl Backend for SegmentBackend<'_> {
    /// A step that only changes addresses has no tiling.
    type Choice = Option<Tiling>;

    fn device(&self) -> &'static str {
        self.fpga.name
    }

    fn decline_reason(&self, _: &TypedGraph, node: NodeId) -> Option<String> {
        self.network.declined.get(&node).cloned()
    }

    fn templates(&self, _: &TypedGraph) -> &[Template] {
        &TEMPLATES
    }

    fn candidates(&self, Request { graph, nodes, .. }: Request) -> Candidates<Self::Choice> {
        let (network, algorithm) = (&*self.network, self.algorithm(nodes));
        let (architecture, batch) = (&network.architecture, graph.shape(nodes[0])[0]);
        let best = |group: Group| {
            let all = Tiling::candidates(&group, self.images, nodes.len() == 1).into_iter();
            let costed = all.map(|tiling| (self.cycles(&group, &tiling), Some(tiling)));
            costed.min_by(|a, b| a.0.total_cmp(&b.0)).ok_or("two tiles do not fit the buffers")
        };
        let outcome = match network.is_view(nodes[0]) {
            true => Ok((0.0, None)),
            false => Group::new(network, nodes).and_then(best),
        };
        let (cycles, choice) = match outcome {
            Ok(found) => found,
            Err(reason) => {
                let declined = vec![Alternative::new(algorithm, reason)];
                return Candidates { declined, ..Candidates::default() };
            }
        };
        let words: usize = nodes.iter().map(|&id| network.constant_words_of(id)).sum();
        let candidate = Candidate {
            algorithm,
            schedule: choice.as_ref().map_or(fewmul_compiler::Schedule::Fixed, Tiling::schedule),
            tasks: batch,
            multiplications: nodes.iter().map(|&id| macs(graph, id)).sum(),
            seconds: cycles * batch.div_ceil(self.images * architecture.cores()) as f64
                / architecture.clock_hertz(),
            workspace_bytes: 0,
            weight_bytes: words * network.core.channels,
            choice,
        };
        Candidates::from_iter([candidate])
    }

    fn lower(&self, graph: &TypedGraph, steps: &[Step], budget: &mut Budget) -> Built {
        let (network, runtime) = (Arc::clone(&self.network), Arc::clone(&self.fpga.runtime));
        Ok(Box::new(Program::new(graph, network, steps, self.images, runtime, budget)?))
    }
}
