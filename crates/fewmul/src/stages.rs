//! Runs a graph's stages, and plans each as its inputs become known.

use std::{cell::Cell, sync::atomic::Ordering::Relaxed};

use fewmul_compiler::{Failure, Plan, Sequence, Stage};
use fewmul_ir::{Fault, Graph, Tensor, TensorView};

use crate::{cache::PlanCache, planner::Planner};

pub type Stages = Sequence<Stage<PlanCache>>;

/// What to do with a plan and its inputs.
pub type RunPlan<'a> = dyn FnMut(&Plan, &[TensorView]) -> Result<Vec<Tensor>, Failure> + 'a;

/// The stages of a session's own graph, with the numbers by which a compiled file knows them.
pub fn numbered(graph: Graph) -> Stages {
    let next = Cell::new(0);
    let cache = |stage| PlanCache::new(stage, Some(next.replace(next.get() + 1)));
    fewmul_compiler::stages(&graph.with_distinct_results(), &cache)
}

/// The stages of a graph that no saved choices are for.
pub fn unnumbered(graph: Graph) -> Stages {
    fewmul_compiler::stages(&graph.with_distinct_results(), &|stage| PlanCache::new(stage, None))
}

impl Planner {
    /// Runs `stages` in order, and hands the plan of each static one to `run_plan`.
    pub fn run(
        &self,
        stages: &Stages,
        inputs: &[TensorView],
        run_plan: &mut RunPlan,
    ) -> Result<Vec<Tensor>, Failure> {
        stages.run(inputs, |stage, inputs| match stage {
            Stage::Static(cache) => run_plan(&cache.plan_for(inputs, self)?.plan, inputs),
            Stage::Branch { node, branches, outputs, latest } => {
                let condition = inputs[0];
                let Ok(&[is_true]) = condition.values::<bool>() else {
                    let problem = format!("the condition must be one bool, not {condition:?}");
                    return Err(node.error(Fault::Shape(problem)).into());
                };
                let branch = usize::from(!is_true);
                latest.store(branch, Relaxed);
                let results = self.run(&branches[branch], &inputs[1..], run_plan)?;
                Ok(outputs.iter().map(|&i| results[i].clone()).collect())
            }
        })
    }
}

/// The static stages in order. Of an If, only the branch that ran last counts.
pub fn latest_path(stages: &Stages) -> Vec<&PlanCache> {
    caches(stages, |branch, latest| branch == latest)
}

/// The static stages in order, with both branches of each If.
pub fn all_caches(stages: &Stages) -> Vec<&PlanCache> {
    caches(stages, |_, _| true)
}

fn caches(stages: &Stages, counts: fn(branch: usize, latest: usize) -> bool) -> Vec<&PlanCache> {
    let mut found = Vec::new();
    for stage in stages.parts() {
        match stage {
            Stage::Static(cache) => found.push(cache),
            Stage::Branch { branches, latest, .. } => {
                let latest = latest.load(Relaxed);
                let wanted = (0..branches.len()).filter(|&branch| counts(branch, latest));
                found.extend(wanted.flat_map(|branch| caches(&branches[branch], counts)));
            }
        }
    }
    found
}
