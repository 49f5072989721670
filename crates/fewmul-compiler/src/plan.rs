//! A stage compiled for one set of shapes.

use fewmul_ir::{Budget, Fault, Subgraph, Tensor, TensorView, TypedGraph};

use crate::{
    Alternative, Backend, BuildError, Compiler, Decision, Failure, Goal, Segment, SegmentRequest,
    Sequence, StepReport, binary, integer, rewrite,
};

/// Static segments that run one after another, cut where the device changes.
pub struct Plan {
    /// The segments.
    pub segments: Sequence<Segment>,
}

impl Plan {
    /// Plans `graph` for `backend`, leaving what that declines to the reference interpreter.
    pub fn build<B: Backend>(
        backend: &B,
        graph: &TypedGraph,
        goal: &Goal,
        budget: Budget,
    ) -> Result<Self, Failure> {
        Self::build_on(&[backend], graph, goal, budget)
    }

    /// Gives each node to the first of `devices` that takes it, and the rest to the reference.
    pub fn build_on(
        devices: &[&dyn Compiler],
        graph: &TypedGraph,
        goal: &Goal,
        budget: Budget,
    ) -> Result<Self, Failure> {
        let folded = rewrite::fold_late_padding(graph, budget)?;
        let graph = folded.as_ref().unwrap_or(graph);
        let recognised = binary::recognise(graph, budget)?;
        let graph = recognised.as_ref().unwrap_or(graph);
        if !(devices.first().is_some_and(|first| first.has_int8()) && integer::is_quantised(graph))
        {
            return Ok(Self::build_as_it_is(devices, graph, goal, budget)?);
        }
        let integer::Recognised { graph, reasons, .. } = integer::recognise_qlinear(graph, budget)?;
        let mut plan = Self::build_as_it_is(devices, &graph, goal, budget)?;
        for Segment { graph, steps, .. } in plan.segments.parts_mut() {
            for (nodes, report) in steps.iter_mut().filter(|(_, report)| !report.is_int8()) {
                let reason = nodes.iter().find_map(|&id| reasons.get(graph.result_name(id)));
                report.declined.splice(..0, reason.map(|reason| Alternative::new("int8", reason)));
            }
        }
        Ok(plan)
    }

    /// Plans like [`Self::build_on`] but rewrites nothing, so the devices are asked about the very nodes of
    /// `graph`. With no devices, the reference runs the graph as it stands.
    pub fn build_as_it_is(
        devices: &[&dyn Compiler],
        graph: &TypedGraph,
        goal: &Goal,
        budget: Budget,
    ) -> Result<Self, BuildError> {
        let mut reached = 0;
        match Self::build_segments(devices, graph, goal, budget, &mut reached) {
            // A later segment does not fit, perhaps because the earlier ones traded memory for speed.
            Err(BuildError::Failed(Failure::Plan(Fault::Memory { .. }))) if reached > 0 => {
                let frugal = Goal { is_frugal: true, earlier: &[], ..*goal };
                Self::build_segments(devices, graph, &frugal, budget, &mut reached)
            }
            outcome => outcome,
        }
    }

    /// Sets `reached` to the index of the last segment that was tried.
    fn build_segments(
        devices: &[&dyn Compiler],
        graph: &TypedGraph,
        goal: &Goal,
        mut budget: Budget,
        reached: &mut usize,
    ) -> Result<Self, BuildError> {
        // A node goes to the first device that takes it, so its count of reasons is that device's index.
        let reasons =
            |id| Vec::from_iter(devices.iter().map_while(|own| own.decline_reason(graph, id)));
        let nodes: Vec<_> = graph.operations().map(|(id, _)| (id, reasons(id))).collect();
        let use_counts = graph.use_counts();
        let mut segments = Vec::new();
        for group in nodes.chunk_by(|a, b| a.1.len() == b.1.len() && a.1.len() < devices.len()) {
            *reached = segments.len();
            let members: Vec<_> = group.iter().map(|(id, _)| *id).collect();
            let Subgraph { graph, inputs, outputs } = graph.extract(&members, &use_counts);
            let mut segment = match devices.get(group[0].1.len()) {
                None => Segment::interpreted(graph, budget)?,
                Some(device) => {
                    let earlier = goal.earlier.get(segments.len()).map_or(&[][..], Vec::as_slice);
                    device.compile(SegmentRequest { graph, goal, earlier, budget: &mut budget })?
                }
            };
            let own = Vec::from_iter(segment.graph.operations().map(|(id, _)| id));
            for (nodes, report) in &mut segment.steps {
                let all = nodes.iter().flat_map(|id| &group[own.partition_point(|at| at < id)].1);
                let mut distinct = Vec::new();
                for reason in all {
                    if !distinct.contains(reason) {
                        distinct.push(reason.clone());
                    }
                }
                report.declined.splice(..0, distinct);
            }
            segments.push(Subgraph { graph: segment, inputs, outputs });
        }
        Ok(Self { segments: Sequence::new(graph, segments) })
    }

    /// Runs the plan, on inputs of the types that it was built for.
    pub fn run(&self, inputs: &[TensorView]) -> Result<Vec<Tensor>, Failure> {
        self.segments
            .run_on_tensors(inputs, &mut [], |own, inputs, _| own.executable.run(inputs, None))
    }

    /// What was chosen for each segment, for [`Goal::earlier`].
    pub fn decisions(&self) -> Vec<Vec<Decision>> {
        self.segments.parts().map(|segment| segment.decisions.clone()).collect()
    }

    /// The reports on all the steps, in order.
    pub fn steps(&self) -> impl Iterator<Item = &StepReport> {
        self.segments.parts().flat_map(|segment| &segment.steps).map(|(_, report)| report)
    }
}
