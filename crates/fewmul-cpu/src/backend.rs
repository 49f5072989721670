//! What the CPU offers the compiler.

use fewmul_compiler::{
    Backend, Built, Request, Schedule, SingleNode, Step, Template, binary::is_on_bits,
};
use fewmul_ir::{Budget, NodeId, Op, TypedGraph, ops::QLinear};

use crate::{
    Cpu,
    conv::{self, Layer, binary},
    cost::Machine,
    fusion::{attention, depth_first, group_norm, horizontal, prologue, shuffle, templates},
    glue, irregular,
    lower::lower,
    step::{Candidate, Candidates, Choice},
    support,
};

/// The one way to run a match that has no layer, unless its nodes do not fit one kernel.
fn between_layers(machine: &Machine, request: Request) -> Option<Candidate> {
    let is_standardize = |&id: &NodeId| matches!(request.graph[id].op, Op::Standardize(_));
    let alone = || glue::candidate(machine, request).filter(|_| request.nodes.len() == 1);
    match request.graph[request.nodes[0]].op {
        Op::Standardize(_) => prologue::normalization(machine, request).or_else(alone),
        Op::Reshape(_) if request.nodes.iter().any(is_standardize) => {
            group_norm::candidate(machine, request)
        }
        Op::Concat(_) => shuffle::candidate(machine, request).or_else(alone),
        _ => glue::candidate(machine, request),
    }
}

impl Backend for Cpu {
    type Choice = Choice;

    const HAS_INT8: bool = true;

    fn device(&self) -> &'static str {
        "cpu"
    }

    fn decline_reason(&self, graph: &TypedGraph, id: NodeId) -> Option<String> {
        support::decline_reason(graph, id)
    }

    fn templates(&self, graph: &TypedGraph) -> &[Template] {
        templates::of(graph)
    }

    fn candidates(&self, request: Request) -> Candidates {
        let Request { graph, nodes, .. } = request;
        if nodes.iter().any(|&id| support::family_of_irregular(graph, id).is_some()) {
            return irregular::candidate(&self.machine, request).into_iter().collect();
        }
        if is_on_bits(request, &self.facts) {
            return binary::candidates(self, request);
        }
        let first = &graph[nodes[0]].op;
        if nodes[1..].iter().any(|&id| matches!(graph[id].op, Op::Softmax(_))) {
            return attention::candidate(&self.machine, request).into_iter().collect();
        }
        let mut all = Candidates::default();
        if matches!(graph[request.last()].op, Op::Reduce(_)) && nodes.len() > 1 {
            depth_first::add_candidates_with_mean(self, request, &mut all);
            return all;
        }
        if first.product().is_none()
            && !matches!(first, Op::Pool(_) | Op::QLinear(QLinear::Mean(_)))
        {
            match nodes.iter().position(|&id| graph[id].op.product().is_some()) {
                Some(head) => prologue::add_candidates(self, request, head, &mut all),
                None => all.viable.extend(between_layers(&self.machine, request)),
            }
            return all;
        }
        if let Some(layers) = Layer::branches(graph, nodes) {
            horizontal::add_candidate(self, request, layers, &mut all);
            return all;
        }
        // A pooling may run in the kernel before it, or as a layer of its own in a depth-first chain.
        let has_pooling = nodes[1..].iter().any(|&id| matches!(graph[id].op, Op::Pool(_)));
        for fuses_pooling in [true, false].into_iter().filter(|&fuses| has_pooling || fuses) {
            match Layer::chain(graph, nodes, fuses_pooling).as_deref() {
                Some([layer]) => conv::step::add_candidates(self, request, layer, &mut all),
                Some(layers) => depth_first::add_candidates(self, request, layers, &mut all),
                None => {}
            }
        }
        all
    }

    fn neighbours(&self, candidate: &Candidate) -> Vec<Schedule> {
        candidate.choice.neighbours(&self.machine)
    }

    /// The estimate stays as it is, since such a schedule is there to be timed or has been.
    fn reschedule(&self, _: Request, old: &Candidate, schedule: Schedule) -> Option<Candidate> {
        let new = old.choice.reschedule(&self.machine, schedule)?;
        Some(Candidate { algorithm: old.algorithm.clone(), seconds: old.seconds, ..new })
    }

    fn lower(&self, graph: &TypedGraph, steps: &[Step<Choice>], budget: &mut Budget) -> Built {
        // Such a node is alone in its stage. A program could not give its result a buffer beforehand.
        if graph.operations().any(|(_, node)| node.op.is_sized_by_data()) {
            return Ok(Box::new(SingleNode::new(graph, *budget)?));
        }
        Ok(Box::new(lower(self, graph, steps, budget)?))
    }
}
