//! Keeps a stage's plans for the shapes that it has met lately.

use std::{sync::Arc, thread, time::Duration};

use fewmul_compiler::{CacheLock, Failure, Plan, StaticGraph};
use fewmul_ir::{Fault, Tensor, TensorView, Type, interrupt, ops::Operand};

use crate::{SavedChoices, choices, stages::Planner};

/// A plan holds no activations and shares its weights, so it is small. The bound is for services
/// that see endless sizes.
const CAPACITY: usize = 32;

/// The plans that are tuned, if that is asked for. A stage whose sizes never repeat must not take
/// seconds on every run.
const TUNED: usize = 4;

/// What decides a plan: each input's type, and its value where a shape depends on that.
pub type Key = Vec<(Type, Option<Tensor>)>;

/// A plan, and how it came about.
pub struct Entry {
    pub key: Key,
    pub plan: Plan,
    pub is_tuned: bool,
    /// Unless the model came from an ONNX file.
    pub saved_choices: Option<SavedChoices>,
}

/// A stage and its plans, the most recently used first.
pub struct PlanCache {
    pub stage: StaticGraph,
    /// What saved choices know the stage by. They know none whose weights are replaced.
    pub number: Option<usize>,
    plans: CacheLock<Vec<Arc<Entry>>>,
    /// Held while planning, so that two threads never pack the same weights. Warm runs go on.
    planning: CacheLock<()>,
}

impl PlanCache {
    pub fn new(stage: StaticGraph, number: Option<usize>) -> Self {
        Self { stage, number, plans: CacheLock::default(), planning: CacheLock::default() }
    }

    /// The plan for `inputs`, from the cache or from `planner`.
    pub fn plan_for(
        &self,
        inputs: &[TensorView],
        planner: &Planner,
    ) -> Result<Arc<Entry>, Failure> {
        let entry = |(&input, &decides): (&TensorView, &bool)| {
            (input.into(), decides.then(|| input.to_tensor()))
        };
        self.plan_for_key(inputs.iter().zip(&self.stage.deciding).map(entry).collect(), planner)
    }

    /// As [`Self::plan_for`], for a caller that has no tensors yet.
    pub fn plan_for_key(&self, key: Key, planner: &Planner) -> Result<Arc<Entry>, Failure> {
        if let Some(plan) = self.find(&key) {
            return Ok(plan);
        }
        // Another thread may be tuning for seconds, so the wait heeds an interrupt.
        let _planning = loop {
            match self.planning.try_lock() {
                Some(guard) => break guard,
                None if interrupt::requested() => return Err(Fault::Interrupted.into()),
                None => thread::sleep(Duration::from_millis(1)),
            }
        };
        if let Some(plan) = self.find(&key) {
            return Ok(plan);
        }
        let entry = match self.build(key.clone(), planner) {
            // The other plans may be holding the memory, in weights of other forms or in a larger arena.
            Err(Failure::Plan(Fault::Memory { .. })) if self.latest().is_some() => {
                self.plans.lock().clear();
                self.build(key, planner)
            }
            outcome => outcome,
        };
        let entry = Arc::new(entry.map_err(|failure| planner.name_the_limit(failure))?);
        let mut plans = self.plans.lock();
        plans.insert(0, Arc::clone(&entry));
        plans.truncate(if self.stage.is_sized_by_data { 1 } else { CAPACITY });
        Ok(entry)
    }

    fn build(&self, key: Key, planner: &Planner) -> Result<Entry, Failure> {
        let operands =
            key.iter().map(|(ty, value)| Operand { ty, value: value.as_ref().map(Tensor::view) });
        let graph = fewmul_compiler::infer(
            &self.stage.graph,
            &operands.collect::<Vec<_>>(),
            planner.budget,
        )?;
        let may_tune = !self.stage.is_sized_by_data && self.plans.lock().len() < TUNED;
        let tunes = may_tune && planner.tunes();
        let file = planner.saved.as_ref().filter(|_| !self.stage.is_sized_by_data);
        let saved = file.map(|saved| choices::find(saved, self.number, &key, tunes));
        let earlier = saved.iter().flatten().flat_map(|saved| choices::decisions(saved));
        let plan = planner.build(&graph, may_tune, &earlier.collect::<Vec<_>>())?;
        let followed =
            saved.map(|saved| saved.and_then(|s| choices::compare(s, &plan).map(|()| s)));
        let is_tuned = tunes || followed.iter().flatten().any(|saved| saved.tuned);
        let saved_choices = followed.map(|followed| SavedChoices::new(followed.err()));
        Ok(Entry { key, plan, is_tuned, saved_choices })
    }

    fn find(&self, key: &Key) -> Option<Arc<Entry>> {
        let mut plans = self.plans.lock();
        let at = plans.iter().position(|entry| entry.key == *key)?;
        plans[..=at].rotate_right(1);
        Some(Arc::clone(&plans[0]))
    }

    pub fn latest(&self) -> Option<Arc<Entry>> {
        self.plans.lock().first().cloned()
    }

    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.plans.lock().clone()
    }
}
