//! Keeps a stage's plans for the shapes that it has met lately.

use std::sync::Arc;

use fewmul_compiler::{CacheLock, Failure, Plan, StaticGraph};
use fewmul_ir::{Tensor, TensorView, Type, TypedGraph, ops::Operand};

use crate::stages::Planner;

/// A plan holds no activations and shares its weights, so it is small. The bound is for services
/// that see endless sizes.
const CAPACITY: usize = 32;

/// The plans that are tuned, if that is asked for. A stage whose sizes never repeat must not take
/// seconds on every run.
const TUNED: usize = 4;

/// What decides a plan: each input's type, and its value where a shape depends on that.
type Key = Vec<(Type, Option<Tensor>)>;

/// A stage and its plans, the most recently used first.
pub struct PlanCache {
    pub stage: StaticGraph,
    plans: CacheLock<Vec<(Key, Arc<Plan>)>>,
    /// Held while planning, so that two threads never pack the same weights. Warm runs go on.
    planning: CacheLock<()>,
}

impl PlanCache {
    pub fn new(stage: StaticGraph) -> Self {
        Self { stage, plans: CacheLock::default(), planning: CacheLock::default() }
    }

    /// The plan for `inputs`, from the cache or from `planner`.
    pub fn plan_for(&self, inputs: &[TensorView], planner: &Planner) -> Result<Arc<Plan>, Failure> {
        let entry = |(&input, &decides): (&TensorView, &bool)| {
            (input.into(), decides.then(|| input.to_tensor()))
        };
        self.plan_for_key(inputs.iter().zip(&self.stage.deciding).map(entry).collect(), planner)
    }

    /// As [`Self::plan_for`], for a caller that has no tensors yet.
    pub fn plan_for_key(&self, key: Key, planner: &Planner) -> Result<Arc<Plan>, Failure> {
        if let Some(plan) = self.find(&key) {
            return Ok(plan);
        }
        let _planning = self.planning.lock();
        if let Some(plan) = self.find(&key) {
            return Ok(plan);
        }
        let operands =
            key.iter().map(|(ty, value)| Operand { ty, value: value.as_ref().map(Tensor::view) });
        let graph =
            TypedGraph::infer(&self.stage.graph, &operands.collect::<Vec<_>>(), planner.budget)?;
        let may_tune = !self.stage.is_sized_by_data && self.plans.lock().len() < TUNED;
        let plan = Arc::new(planner.build(&graph, may_tune, &[])?);
        let mut plans = self.plans.lock();
        plans.insert(0, (key, Arc::clone(&plan)));
        plans.truncate(if self.stage.is_sized_by_data { 1 } else { CAPACITY });
        Ok(plan)
    }

    fn find(&self, key: &Key) -> Option<Arc<Plan>> {
        let mut plans = self.plans.lock();
        let at = plans.iter().position(|(other, _)| other == key)?;
        plans[..=at].rotate_right(1);
        Some(Arc::clone(&plans[0].1))
    }

    pub fn latest(&self) -> Option<Arc<Plan>> {
        self.plans.lock().first().map(|(_, plan)| Arc::clone(plan))
    }
}
