//! Runs a graph's stages, and plans each as its inputs become known.

use std::sync::atomic::Ordering::Relaxed;

use fewmul_compiler::{Decision, Failure, Goal, Grouping, Plan, Sequence, Stage};
use fewmul_cpu::Cpu;
use fewmul_ir::{Budget, DType, Fault, Graph, Tensor, TensorView, TypedGraph};

use crate::{Algorithm, Fusion, Options, cache::PlanCache};

pub type Stages = Sequence<Stage<PlanCache>>;

/// What to do with a plan and its inputs.
pub type RunPlan<'a> = dyn FnMut(&Plan, &[TensorView]) -> Result<Vec<Tensor>, Failure> + 'a;

/// Everything that decides how graphs are compiled.
pub struct Planner {
    /// Without it, everything runs on the reference interpreter, as the file has it.
    pub cpu: Option<Cpu>,
    pub options: Options,
    pub budget: Budget,
}

impl Planner {
    pub fn stages(&self, graph: &Graph) -> Result<Stages, Failure> {
        let rewritten = self
            .cpu
            .as_ref()
            .map(|_| fewmul_compiler::rewrite(graph, &mut { self.budget }))
            .transpose()?;
        Ok(fewmul_compiler::stages(rewritten.as_ref().unwrap_or(graph), &PlanCache::new))
    }

    pub fn build(
        &self,
        graph: &TypedGraph,
        may_tune: bool,
        earlier: &[Vec<Decision>],
    ) -> Result<Plan, Failure> {
        let Some(cpu) = &self.cpu else { return Plan::reference(graph, self.budget) };
        let Options { algorithm, fusion, tunes, ref listener, .. } = self.options;
        let report = |progress| listener.iter().for_each(|listener| listener.0(progress));
        let goal = Goal {
            preferred: (algorithm != Algorithm::Auto).then(|| algorithm.name()),
            grouping: match fusion {
                Fusion::Search => Grouping::Cheapest,
                Fusion::Greedy => Grouping::Greedy,
                Fusion::None => Grouping::Separate,
            },
            tuning: (tunes && may_tune).then_some(&report),
            earlier,
        };
        Plan::build(cpu, graph, &goal, self.budget)
    }

    pub fn run(
        &self,
        stages: &Stages,
        inputs: &[TensorView],
        run_plan: &mut RunPlan,
    ) -> Result<Vec<Tensor>, Failure> {
        stages.run(inputs, |stage, inputs| match stage {
            Stage::Static(cache) => run_plan(&*cache.plan_for(inputs, self)?, inputs),
            Stage::Branch { node, arms, outputs, latest } => {
                let arm = match inputs[0].values::<bool>() {
                    Ok(&[condition]) => usize::from(!condition),
                    _ => {
                        let problem = format!(
                            "the condition must be one {}, not {:?}",
                            DType::Bool,
                            inputs[0]
                        );
                        return Err(node.error(Fault::Shape(problem)).into());
                    }
                };
                latest.store(arm, Relaxed);
                let results = self.run(&arms[arm], &inputs[1..], run_plan)?;
                Ok(outputs.iter().map(|&i| results[i].clone()).collect())
            }
        })
    }
}

/// The static stages in order. Of a branch, only the arm that ran last counts.
pub fn latest_path(stages: &Stages) -> Vec<&PlanCache> {
    let mut caches = Vec::new();
    for stage in stages.parts() {
        match stage {
            Stage::Static(cache) => caches.push(cache),
            Stage::Branch { arms, latest, .. } => {
                caches.extend(latest_path(&arms[latest.load(Relaxed)]))
            }
        }
    }
    caches
}
