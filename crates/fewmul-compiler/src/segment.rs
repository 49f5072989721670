//! The part of a plan that runs on one device.

use fewmul_ir::{Budget, NodeId, TypedGraph};

use crate::{
    Alternative, Backend, Decision, DeviceError, Executable, Failure, Family, Goal, Schedule,
    SingleNode, Step, StepReport, search,
};

/// A part of a plan that runs on one device.
pub struct Segment {
    /// What it computes.
    pub graph: TypedGraph,
    /// Each step's nodes, and the report on it.
    pub steps: Vec<(Vec<NodeId>, StepReport)>,
    /// What was chosen for each step.
    pub decisions: Vec<Decision>,
    /// The code that runs it.
    pub executable: Box<dyn Executable>,
}

/// What a [`Compiler`] needs to make a segment.
pub struct SegmentRequest<'a> {
    /// The nodes to compile, none of which the compiler has declined.
    pub graph: TypedGraph,
    /// How to choose among the candidates.
    pub goal: &'a Goal<'a>,
    /// This segment's part of [`Goal::earlier`].
    pub earlier: &'a [Decision],
    /// The memory that the segments before it have left.
    pub budget: &'a mut Budget,
}

/// Why a segment, and so its plan, was not built.
#[derive(Debug)]
pub enum BuildError {
    /// The device declines a node for a reason that shows only once the segment is cut out. The caller
    /// can plan again, with that node declined from the start.
    Declined {
        /// The node's label, for messages.
        label: String,
        /// The name of its result, which is the same in the segment and in the whole graph.
        result: String,
        /// Why the device does not run it.
        reason: String,
    },
    /// Planning again would not help.
    Failed(Failure),
}

impl From<Failure> for BuildError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<BuildError> for Failure {
    fn from(error: BuildError) -> Self {
        match error {
            BuildError::Declined { label, reason, .. } => {
                DeviceError::Failed(format!("'{label}' cannot be compiled: {reason}")).into()
            }
            BuildError::Failed(failure) => failure,
        }
    }
}

/// A [`Backend`] without its type of choices, so that one plan can use several.
pub trait Compiler {
    /// Why the device does not run a node, or `None` if it does.
    fn decline_reason(&self, graph: &TypedGraph, node: NodeId) -> Option<Alternative>;

    /// See [`Backend::HAS_INT8`].
    fn has_int8(&self) -> bool {
        false
    }

    /// Searches for a segment's steps, and lowers them.
    fn compile(&self, request: SegmentRequest) -> Result<Segment, BuildError>;
}

impl<B: Backend> Compiler for B {
    fn decline_reason(&self, graph: &TypedGraph, node: NodeId) -> Option<Alternative> {
        Some(Alternative::new(self.device(), self.decline_reason(graph, node)?))
    }

    fn has_int8(&self) -> bool {
        B::HAS_INT8
    }

    fn compile(&self, request: SegmentRequest) -> Result<Segment, BuildError> {
        let SegmentRequest { graph, goal, earlier, budget } = request;
        let (steps, executable) = search::compile(self, &graph, goal, earlier, budget)?;
        let decide = |Step { nodes, candidate, .. }: &Step<_>| {
            Decision::new(nodes, candidate.algorithm.clone(), candidate.schedule)
        };
        let decisions = steps.iter().map(decide).collect();
        let describe = |step: Step<_>| {
            let candidate = step.candidate;
            let report = StepReport {
                device: self.device().to_owned(),
                algorithm: candidate.algorithm.to_string(),
                schedule: candidate.schedule.to_string(),
                tasks: candidate.tasks,
                multiplications: candidate.multiplications,
                workspace_bytes: candidate.workspace_bytes,
                weight_bytes: candidate.weight_bytes,
                estimated_seconds: Some(candidate.seconds),
                declined: step.declined,
                ..StepReport::on_reference(&graph, &step.nodes, &step.results)
            };
            (step.nodes, report)
        };
        let steps = steps.into_iter().map(describe).collect();
        Ok(Segment { steps, decisions, graph, executable })
    }
}

impl Segment {
    /// `graph` has one operation, so that an observer sees each on its own.
    pub(crate) fn interpreted(graph: TypedGraph, budget: Budget) -> Result<Self, Failure> {
        let nodes: Vec<_> = graph.operations().map(|(id, _)| id).collect();
        let executable = Box::new(SingleNode::new(&graph, budget)?);
        let report = StepReport {
            weight_bytes: executable.weights().values().sum(),
            ..StepReport::on_reference(&graph, &nodes, &nodes)
        };
        let decisions = vec![Decision::new(&nodes, Family::Reference.into(), Schedule::Fixed)];
        Ok(Self { graph, steps: vec![(nodes, report)], decisions, executable })
    }
}
