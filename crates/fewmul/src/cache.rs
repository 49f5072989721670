//! Keeps a stage's plans for the shapes that it has met lately.

use std::{
    hash::{Hash, Hasher},
    ptr,
    sync::Arc,
    thread,
    time::Duration,
};

use fewmul_compiler::{CacheLock, Failure, Plan, StaticGraph};
use fewmul_ir::{Fault, NodeId, Tensor, TensorView, Type, interrupt, ops::Operand};

use crate::{
    choices::{self, Key, SavedChoices},
    planner::Planner,
    recent::Recent,
};

/// A plan holds no activations and shares its weights, so it is small. The bound is for services
/// that see endless sizes.
const CAPACITY: usize = 32;

/// How many of a stage's plans are tuned, if that is asked for. A stage whose sizes never repeat must not
/// take seconds on every run.
const TUNED: usize = 4;

/// A [`Key`] in a hash table. Only its types are hashed, since a value may be large and every run looks one up.
struct Hashed(Key);

impl Hash for Hashed {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.iter().for_each(|(ty, _)| ty.hash(state));
    }
}

impl PartialEq for Hashed {
    /// A key that holds a NaN has to equal itself, or the table could not find it to evict it.
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other) || self.0 == other.0
    }
}

impl Eq for Hashed {}

/// A plan, and how it came about.
pub struct Entry {
    pub key: Key,
    pub plan: Plan,
    /// The type of each result, unless the data decides its size.
    pub outputs: Vec<Option<Type>>,
    pub is_tuned: bool,
    /// Whether it follows the model's file, if that is a compiled one.
    pub saved_choices: Option<SavedChoices>,
}

/// A stage and its plans.
pub struct PlanCache {
    pub stage: StaticGraph,
    /// What saved choices know the stage by. They know none whose weights are replaced.
    pub number: Option<usize>,
    plans: CacheLock<Recent<Hashed, Arc<Entry>, CAPACITY>>,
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

    /// The plan for `key`, from the cache or from `planner`. It is for a caller that has no tensors yet.
    pub fn plan_for_key(&self, key: Key, planner: &Planner) -> Result<Arc<Entry>, Failure> {
        let key = Hashed(key);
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
        let entry = match self.build(key.0.clone(), planner) {
            // The other plans may be holding the memory, in other weight layouts or in a larger arena.
            Err(Failure::Plan(Fault::Memory { .. })) if self.latest().is_some() => {
                self.plans.lock().0.clear();
                self.build(key.0.clone(), planner)
            }
            outcome => outcome,
        };
        let entry = Arc::new(entry.map_err(|failure| planner.name_the_limit(failure))?);
        self.plans.lock().0.put(key, Arc::clone(&entry));
        Ok(entry)
    }

    fn build(&self, key: Key, planner: &Planner) -> Result<Entry, Failure> {
        let operands =
            key.iter().map(|(ty, value)| Operand { ty, value: value.as_ref().map(Tensor::view) });
        let graph =
            fewmul_compiler::infer(&self.stage.graph, &Vec::from_iter(operands), planner.budget)?;
        let may_tune = self.plans.lock().0.len() < TUNED;
        let tunes = may_tune && planner.tunes();
        let saved =
            planner.saved.as_ref().map(|saved| choices::find(saved, self.number, &key, tunes));
        let earlier = saved.iter().flatten().flat_map(|saved| choices::decisions(saved));
        let plan = planner.build(&graph, may_tune, &earlier.collect::<Vec<_>>())?;
        let followed =
            saved.map(|saved| saved.and_then(|s| choices::compare(s, &plan).map(|()| s)));
        let is_tuned = tunes || followed.iter().flatten().any(|saved| saved.tuned);
        let saved_choices = followed.map(|followed| SavedChoices::new(followed.err()));
        let known = |id: NodeId| (!graph[id].op.is_sized_by_data()).then(|| graph.ty(id).clone());
        let outputs = graph.outputs().iter().map(|output| known(output.node)).collect();
        Ok(Entry { key, plan, outputs, is_tuned, saved_choices })
    }

    fn find(&self, key: &Hashed) -> Option<Arc<Entry>> {
        self.plans.lock().0.get(key).cloned()
    }

    /// The plan that was used last.
    pub fn latest(&self) -> Option<Arc<Entry>> {
        self.plans.lock().0.peek_mru().map(|(_, entry)| Arc::clone(entry))
    }

    /// Every plan, the most recently used first.
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.plans.lock().0.iter().map(|(_, entry)| Arc::clone(entry)).collect()
    }
}
