//! What the compiler asks of a device.

use std::{any::Any, collections::HashMap, time::Duration};

use fewmul_ir::{Budget, Fault, GraphError, NodeId, Tensor, TensorView, TypedGraph};

use crate::{Alternative, Step, Template};

/// Why a plan could not be built or run.
#[derive(Debug)]
pub enum Failure {
    /// A node is at fault.
    Graph(GraphError),
    /// The plan as a whole takes too much memory, or was interrupted.
    Plan(Fault),
    /// An allocation of this many bytes failed.
    OutOfMemory(usize),
    /// A device has failed.
    Device(DeviceError),
}

/// Why a GPU or an accelerator could not do its work.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// The device, its driver or its compiler is not there. The message says what to install.
    #[error("{0}")]
    Unavailable(String),
    /// The device's memory does not suffice.
    #[error("out of device memory{}", bytes.map(|bytes| format!(": {} are needed", fewmul_ir::size::format(bytes))).unwrap_or_default())]
    OutOfMemory {
        /// The size of the allocation or the plan, if that is known.
        bytes: Option<usize>,
    },
    /// A kernel has failed its check against the reference, and so is not used.
    #[error("{0}")]
    WrongResult(String),
    /// The driver, the compiler or the emulator has reported a fault.
    #[error("{0}")]
    Failed(String),
}

impl From<DeviceError> for Failure {
    fn from(error: DeviceError) -> Self {
        Self::Device(error)
    }
}

impl From<GraphError> for Failure {
    fn from(error: GraphError) -> Self {
        Self::Graph(error)
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Plan(fault)
    }
}

/// One way to run a match.
#[derive(Clone, Debug)]
pub struct Candidate<C> {
    /// The algorithm's name, which starts with its family. Those of several layers are joined by `+`.
    pub algorithm: String,
    /// How the work is cut up. With the name, it tells the candidate from the match's others.
    pub schedule: String,
    /// The tasks that the threads share.
    pub tasks: usize,
    /// The multiply-adds that it performs, which Winograd makes fewer than the model's.
    pub multiplications: u64,
    /// The estimated time of one run.
    pub seconds: f64,
    /// The scratch memory that it needs while it runs.
    pub workspace_bytes: usize,
    /// The size of its weights in the form that it reads them.
    pub weight_bytes: usize,
    /// Whatever the back end needs to lower it.
    pub choice: C,
}

/// A back end's answer for one match.
#[derive(Clone, Debug)]
pub struct Offer<C> {
    /// The ways to run it. With none, the match is not used.
    pub candidates: Vec<Candidate<C>>,
    /// Algorithms that a user might expect here, and why they do not apply.
    pub declined: Vec<Alternative>,
}

impl<C> Default for Offer<C> {
    fn default() -> Self {
        Self { candidates: Vec::new(), declined: Vec::new() }
    }
}

/// A device's templates, costs and code generation.
pub trait Backend {
    /// Carries a candidate's details from [`Self::offer`] to [`Self::lower`].
    type Choice: Clone;

    /// Tuning times a candidate if its estimate is within this factor of what the untuned plan does.
    const SHORTLIST: f64 = 1.3;

    /// The device's name.
    fn device(&self) -> &'static str;

    /// Why the device does not run this node, which then goes to the reference interpreter.
    fn declines(&self, graph: &TypedGraph, node: NodeId) -> Option<String>;

    /// The groups of operators that it may run as one step in `graph`. A single node is always a match.
    fn templates(&self, graph: &TypedGraph) -> &[Template];

    /// The ways to run a match, whose nodes are in the graph's order. There is at least one for a
    /// single node that is not declined.
    ///
    /// A node that can run with an algorithm whose name starts with `preferred` is offered no other.
    fn offer(
        &self,
        graph: &TypedGraph,
        nodes: &[NodeId],
        preferred: Option<&str>,
    ) -> Offer<Self::Choice>;

    /// Other schedules for one of a match's candidates, which are worth timing.
    fn variations(
        &self,
        _graph: &TypedGraph,
        _nodes: &[NodeId],
        _candidate: &Candidate<Self::Choice>,
    ) -> Vec<Candidate<Self::Choice>> {
        Vec::new()
    }

    /// A schedule of `candidate`'s algorithm that is neither offered nor a variation, if it still works.
    /// A stored plan may have one that other costs favoured.
    fn rescheduled(
        &self,
        _graph: &TypedGraph,
        _nodes: &[NodeId],
        _candidate: &Candidate<Self::Choice>,
        _schedule: &str,
    ) -> Option<Candidate<Self::Choice>> {
        None
    }

    /// Prepares `steps`, which cover `graph`, to be run in that order. It spends its memory
    /// from `budget` before it takes any.
    fn lower(
        &self,
        graph: &TypedGraph,
        steps: &[Step<Self::Choice>],
        budget: &mut Budget,
    ) -> Result<Box<dyn Executable>, Failure>;
}

/// Tells an observer that a step has just run.
pub struct StepEvent<'a> {
    /// The step's position in its segment.
    pub index: usize,
    /// How long it took.
    pub elapsed: Duration,
    /// Fetches its [results](Step::results).
    pub results: &'a dyn Fn() -> Vec<Tensor>,
}

/// A segment that is ready to run, for the input types that it was lowered for.
pub trait Executable: Any + Send + Sync {
    /// Runs every step, and returns the graph's outputs.
    fn run(
        &self,
        inputs: &[TensorView],
        observer: Option<&mut dyn FnMut(StepEvent)>,
    ) -> Result<Vec<Tensor>, Failure>;

    /// The memory that a run works in, besides its inputs, outputs and weights.
    fn arena_bytes(&self) -> usize;

    /// The size of each block of weights that it reads, by an address that tells shared ones.
    fn weights(&self) -> HashMap<usize, usize>;
}
