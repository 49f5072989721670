//! The GPU as a back end of the compiler.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use fewmul_compiler::{
    Backend, Built, Candidate, Candidates, Family, Request, Schedule, Step, Template,
};
use fewmul_ir::{Budget, NodeId, TypedGraph};

use crate::{
    Device, Format, Gpu, Outcome, candidates::Pricing, choice::Choice,
    graph_check::before_first_graph, lower::lower, program::Program, self_test::before_first_use,
    support, templates,
};

impl Gpu {
    /// Starts a session's use of `device`. If it `is_limited`, the budget of a plan counts the device's
    /// memory too.
    pub fn new(device: Arc<Device>, format: Format, is_limited: bool) -> Outcome<Self> {
        let mut gpu = Self::unchecked(device, format, is_limited)?;
        if gpu.device.is_real() && !gpu.device.waives_checks.load(Relaxed) {
            gpu.check_first_use = before_first_use;
            gpu.checks_graphs = true;
        }
        Ok(gpu)
    }
}

impl Backend for Gpu {
    type Choice = Choice;

    /// The costs have not been fitted to any GPU.
    const SHORTLIST: f64 = 2.5;

    fn device(&self) -> &'static str {
        self.device.name
    }

    fn decline_reason(&self, graph: &TypedGraph, id: NodeId) -> Option<String> {
        support::decline_reason(graph, id)
    }

    fn templates(&self, graph: &TypedGraph) -> &[Template] {
        templates::of(graph)
    }

    fn candidates(&self, request: Request) -> Candidates<Choice> {
        Pricing { gpu: self, request, schedule: None }.candidates()
    }

    fn reschedule(
        &self,
        request: Request,
        candidate: &Candidate<Choice>,
        schedule: Schedule,
    ) -> Option<Candidate<Choice>> {
        let request = Request { preferred: Some(candidate.algorithm.0[0]), ..request };
        let all = Pricing { gpu: self, request, schedule: Some(schedule) }.candidates().viable;
        all.into_iter().find(|own| own.algorithm == candidate.algorithm && own.schedule == schedule)
    }

    fn lower(&self, graph: &TypedGraph, steps: &[Step<Choice>], budget: &mut Budget) -> Built {
        for Step { nodes, candidate, .. } in steps {
            // Any step may need a copy.
            let algorithms = [candidate.algorithm.0[0], Family::Copy.into()];
            (self.check_first_use)(&self.device, self.format_of(graph, nodes[0]), &algorithms)?;
        }
        if self.checks_graphs {
            before_first_graph(&self.device)?;
        }
        Ok(Box::new(Program::new(self, lower(self, graph, steps)?, budget)?))
    }
}
