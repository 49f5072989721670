//! What the CPU's candidates carry from the search to lowering.

use std::{fmt::Debug, sync::Arc};

use fewmul_compiler::{Algorithms, Failure, Request, Schedule, lowering::Value};
use fewmul_ir::NodeId;

use crate::{builder::Lowering, cost::Machine, runtime::TASK_ELEMENTS, support::storage_type};

/// How a step runs: a layer, a fusion of layers, or the work between them.
pub trait StepPlan: Debug + Send + Sync {
    /// Emits the kernels for `nodes`, and says where each result lies, in the graph's order.
    fn lower(&self, ctx: &mut Lowering, nodes: &[NodeId]) -> Result<Vec<Value>, Failure>;

    /// The schedules near its own, which tuning times as well.
    fn neighbours(&self, _machine: &Machine) -> Vec<Schedule> {
        Vec::new()
    }

    /// The candidate for the same work under `schedule`, if that is valid. Its time does not count.
    fn reschedule(&self, _machine: &Machine, _schedule: Schedule) -> Option<Candidate> {
        None
    }

    /// Whether its kernels need gradual underflow, whatever the data.
    fn keeps_subnormals(&self) -> bool {
        false
    }
}

pub type Choice = Arc<dyn StepPlan>;
pub type Candidate = fewmul_compiler::Candidate<Choice>;
pub type Candidates = fewmul_compiler::Candidates<Choice>;

/// The candidate for a match whose time is that of reading its operands and writing its result.
pub fn memory_bound(
    machine: &Machine,
    request: Request,
    algorithm: impl Into<Algorithms>,
    plan: impl StepPlan + 'static,
) -> Candidate {
    let (graph, head) = (request.graph, request.nodes[0]);
    let elements = |id| graph.ty(id).elements();
    let bytes = |id| (elements(id) * storage_type(graph.ty(id).dtype).bytes()) as f64;
    let bytes = request.operands().chain([request.last()]).map(bytes).sum();
    let tasks = elements(head).max(elements(graph[head].inputs[0])).div_ceil(TASK_ELEMENTS);
    let seconds = machine.join() + machine.warm_read(bytes, bytes);
    Candidate::new(algorithm, tasks, seconds, Arc::new(plan))
}
