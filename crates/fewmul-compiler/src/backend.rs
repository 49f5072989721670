//! What the compiler asks of a device.

use std::{any::Any, collections::HashMap, time::Duration};

use fewmul_ir::{Budget, NodeId, Tensor, TensorView, TensorViewMut, TypedGraph};

use crate::{AlgorithmId, Algorithms, Alternative, Failure, Schedule, Template};

/// A match that the search wants candidates for.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The segment.
    pub graph: &'a TypedGraph,
    /// The match's nodes, in the graph's order.
    pub nodes: &'a [NodeId],
    /// A layer that has an algorithm which [satisfies](AlgorithmId::satisfies) this gets no other.
    pub preferred: Option<AlgorithmId>,
}

impl Request<'_> {
    /// The match's last node.
    pub fn last(&self) -> NodeId {
        self.nodes[self.nodes.len() - 1]
    }

    /// The tensors that the match reads from outside itself, once for each use.
    pub fn operands(&self) -> impl Iterator<Item = NodeId> {
        let inputs = self.nodes.iter().flat_map(|&id| &self.graph[id].inputs);
        inputs.copied().filter(|id| !self.nodes.contains(id))
    }
}

/// An algorithm and a schedule that can run a match, with their costs.
#[derive(Clone, Debug)]
pub struct Candidate<C> {
    /// The algorithm of each of its layers.
    pub algorithm: Algorithms,
    /// How the work is cut up.
    pub schedule: Schedule,
    /// The tasks that the threads share.
    pub tasks: usize,
    /// The multiply-adds that it performs, which Winograd makes fewer than the model's.
    pub multiplications: u64,
    /// The estimated time of one run.
    pub seconds: f64,
    /// The scratch memory that it needs while it runs.
    pub workspace_bytes: usize,
    /// The size of its packed weights.
    pub weight_bytes: usize,
    /// Whatever the back end needs to lower it.
    pub choice: C,
}

impl<C> Candidate<C> {
    /// A candidate with one schedule, and with no multiplications, scratch memory or weights.
    pub fn new(algorithm: impl Into<Algorithms>, tasks: usize, seconds: f64, choice: C) -> Self {
        let (algorithm, schedule) = (algorithm.into(), Schedule::Fixed);
        Self {
            algorithm,
            schedule,
            tasks,
            multiplications: 0,
            seconds,
            workspace_bytes: 0,
            weight_bytes: 0,
            choice,
        }
    }
}

/// A back end's answer to a [`Request`].
#[derive(Clone, Debug)]
pub struct Candidates<C> {
    /// The candidates that can run the match. With none, the search does not use it.
    pub viable: Vec<Candidate<C>>,
    /// Algorithms that a user might expect here, and why they do not apply.
    pub declined: Vec<Alternative>,
}

impl<C> FromIterator<Candidate<C>> for Candidates<C> {
    fn from_iter<I: IntoIterator<Item = Candidate<C>>>(viable: I) -> Self {
        Self { viable: Vec::from_iter(viable), declined: Vec::new() }
    }
}

impl<C> Default for Candidates<C> {
    fn default() -> Self {
        Self::from_iter([])
    }
}

/// A match and the candidate that runs it.
#[derive(Clone, Debug)]
pub struct Step<C> {
    /// Its nodes, in the graph's order.
    pub nodes: Vec<NodeId>,
    /// The nodes whose results leave the step.
    pub results: Vec<NodeId>,
    /// The chosen candidate.
    pub candidate: Candidate<C>,
    /// What else was considered for its nodes.
    pub declined: Vec<Alternative>,
}

/// A device's templates, costs and code generation.
pub trait Backend {
    /// Carries a candidate's details from [`Self::candidates`] to [`Self::lower`].
    type Choice: Clone;

    /// Tuning times a candidate if its estimate is within this factor of what the untuned plan does.
    const SHORTLIST: f64 = 1.3;

    /// Whether it runs [`QLinear`](fewmul_ir::ops::QLinear) nodes, so that quantised graphs should get them.
    const HAS_INT8: bool = false;

    /// The device's name.
    fn device(&self) -> &'static str;

    /// Why the device does not run this node, which then goes to the next device.
    fn decline_reason(&self, graph: &TypedGraph, node: NodeId) -> Option<String>;

    /// The groups of operators that it may run as one step in `graph`. A single node is always a match.
    fn templates(&self, graph: &TypedGraph) -> &[Template];

    /// The candidates for a match. There is at least one for a single node that is not declined.
    fn candidates(&self, request: Request) -> Candidates<Self::Choice>;

    /// The schedules near a candidate's own, which tuning times as well.
    fn neighbours(&self, _candidate: &Candidate<Self::Choice>) -> Vec<Schedule> {
        Vec::new()
    }

    /// One of a match's candidates under another schedule, if it can run so. The schedule is a
    /// neighbour or comes from a compiled file, so its numbers may be anything.
    fn reschedule(
        &self,
        _request: Request,
        _candidate: &Candidate<Self::Choice>,
        _schedule: Schedule,
    ) -> Option<Candidate<Self::Choice>> {
        None
    }

    /// Prepares `steps`, which cover `graph`, to be run in that order. It spends its memory
    /// from `budget` before it takes any.
    fn lower(&self, graph: &TypedGraph, steps: &[Step<Self::Choice>], budget: &mut Budget)
    -> Built;
}

/// What [`Backend::lower`] gives.
pub type Built = Result<Box<dyn Executable>, Failure>;

/// Tells an observer that a step has just run.
pub struct StepEvent<'a> {
    /// The step's position in its segment.
    pub index: usize,
    /// How long it took.
    pub elapsed: Duration,
    /// Fetches its [results](Step::results).
    pub results: &'a dyn Fn() -> Vec<Tensor>,
}

/// An optional callback, which is called after each step of a run.
pub type Observer<'a> = Option<&'a mut dyn FnMut(StepEvent)>;

/// The caller's memory for some outputs, by their positions. The slice may end early. Whatever writes an
/// output there takes the entry out, and returns an empty tensor in the output's place.
pub type Targets<'a, 'b> = &'a mut [Option<TensorViewMut<'b>>];

/// A segment that is ready to run, for the input types that it was lowered for.
pub trait Executable: Any + Send + Sync {
    /// Runs every step, and returns the graph's outputs.
    fn run(&self, inputs: &[TensorView], observer: Observer) -> Result<Vec<Tensor>, Failure>;

    /// As [`Self::run`], but it may write outputs to their `_targets`.
    fn run_into(
        &self,
        inputs: &[TensorView],
        _targets: Targets,
        observer: Observer,
    ) -> Result<Vec<Tensor>, Failure> {
        self.run(inputs, observer)
    }

    /// The memory that a run works in, besides its inputs, outputs and weights.
    fn arena_bytes(&self) -> usize;

    /// The size of each block of weights that it reads, by an address that tells shared ones.
    fn weights(&self) -> HashMap<usize, usize>;
}
