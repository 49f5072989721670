//! Keeps a stage's plans for the shapes that it has met lately.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fewmul_compiler::{Failure, Plan, Stage};
use fewmul_ir::{Tensor, TensorView, Type, TypedGraph, ops::Operand};

/// A plan holds no activations and shares its weights, so it is small. The bound is for services
/// that see endless sizes.
const CAPACITY: usize = 32;

/// What decides a plan: each input's type, and its value where a shape depends on that.
type Key = Vec<(Type, Option<Tensor>)>;

/// A stage and its plans, the most recently used first.
pub struct PlanCache {
    pub stage: Stage,
    plans: Mutex<Vec<(Key, Arc<Plan>)>>,
    /// Held while planning, so that two threads never pack the same weights. Warm runs go on.
    planning: Mutex<()>,
}

impl PlanCache {
    pub fn new(stage: Stage) -> Self {
        Self { stage, plans: Mutex::default(), planning: Mutex::default() }
    }

    /// The plan for `inputs`, from the cache or from `build`.
    pub fn plan_for(
        &self,
        inputs: &[TensorView],
        build: impl FnOnce(&TypedGraph) -> Result<Plan, Failure>,
    ) -> Result<Arc<Plan>, Failure> {
        let entry = |(&input, &decides): (&TensorView, &bool)| {
            (input.into(), decides.then(|| input.to_tensor()))
        };
        self.plan_for_key(inputs.iter().zip(&self.stage.deciding).map(entry).collect(), build)
    }

    /// As [`Self::plan_for`], for a caller that has no tensors yet.
    pub fn plan_for_key(
        &self,
        key: Key,
        build: impl FnOnce(&TypedGraph) -> Result<Plan, Failure>,
    ) -> Result<Arc<Plan>, Failure> {
        if let Some(plan) = self.find(&key) {
            return Ok(plan);
        }
        let _planning = self.planning.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(plan) = self.find(&key) {
            return Ok(plan);
        }
        let operands =
            key.iter().map(|(ty, value)| Operand { ty, value: value.as_ref().map(Tensor::view) });
        let graph = TypedGraph::infer(&self.stage.graph, &operands.collect::<Vec<_>>())?;
        let plan = Arc::new(build(&graph)?);
        let mut plans = self.lock();
        plans.insert(0, (key, Arc::clone(&plan)));
        plans.truncate(CAPACITY);
        Ok(plan)
    }

    fn find(&self, key: &Key) -> Option<Arc<Plan>> {
        let mut plans = self.lock();
        let at = plans.iter().position(|(other, _)| other == key)?;
        plans[..=at].rotate_right(1);
        Some(Arc::clone(&plans[0].1))
    }

    pub fn latest(&self) -> Option<Arc<Plan>> {
        self.lock().first().map(|(_, plan)| Arc::clone(plan))
    }

    fn lock(&self) -> MutexGuard<'_, Vec<(Key, Arc<Plan>)>> {
        // The list is whole at every point where a panic could leave it.
        self.plans.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
