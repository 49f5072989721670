//! The choices in a compiled file: whether they are followed, and which go into the next file.

use fewmul_compiler::{Decision, Plan};
use fewmul_format::{Choices, Plan as SavedPlan, PlanInput, Step};
use serde::Serialize;

use crate::{
    Options,
    cache::Key,
    stages::{Planner, Stages, all_caches},
};

/// What became of the choices in a compiled file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SavedChoices {
    /// Whether the plan is the one in the file.
    pub followed: bool,
    /// Why not.
    pub reason: Option<String>,
}

impl SavedChoices {
    pub(crate) fn new(reason: Option<String>) -> Self {
        Self { followed: reason.is_none(), reason }
    }
}

/// A compiled file's choices, or the reason that none of them suits the session.
pub type Saved = Result<Choices, String>;

/// Fills in the options that the caller has left open from the file's, and compares the rest.
pub fn adopt(choices: Option<Choices>, hardware: Option<String>, options: &mut Options) -> Saved {
    let choices = choices.ok_or("the file has none")?;
    let hardware = hardware.ok_or("the reference device makes no choices")?;
    options.algorithm = options.algorithm.or(choices.algorithm.parse().ok());
    options.fusion = options.fusion.or(choices.fusion.parse().ok());
    let settings = [
        ("hardware", &choices.hardware, &*hardware),
        ("algorithm", &choices.algorithm, options.algorithm.unwrap_or_default().name()),
        ("fusion", &choices.fusion, options.fusion.unwrap_or_default().name()),
    ];
    if let Some((what, then, now)) = settings.into_iter().find(|(_, then, now)| then != now) {
        return Err(format!("they are for the {what} '{then}', and this is '{now}'"));
    }
    // Under a lower limit, the compiler finds out whether they still fit.
    match choices.memory_limit.zip(options.memory_limit) {
        Some((then, now)) if then < now as u64 => {
            let then = fewmul_ir::size::format(then as usize);
            Err(format!("they are for a lower memory limit, of {then}"))
        }
        _ => Ok(choices),
    }
}

/// The file's plan for a stage's inputs, or why there is none to follow.
pub fn find<'a>(
    saved: &'a Saved,
    stage: Option<usize>,
    key: &Key,
    tunes: bool,
) -> Result<&'a SavedPlan, String> {
    let stage = stage.ok_or("the run has replaced weights")?;
    let (plans, inputs) = (&saved.as_ref()?.plans, inputs_of(key));
    match plans.iter().find(|plan| plan.stage == stage && plan.inputs == inputs) {
        None => Err("the file has none for these shapes".to_owned()),
        Some(plan) if tunes && !plan.tuned => Err("they are not tuned".to_owned()),
        Some(plan) => Ok(plan),
    }
}

pub fn decisions(saved: &SavedPlan) -> Vec<Vec<Decision>> {
    let decision = |Step { nodes, algorithm, schedule }| Decision { nodes, algorithm, schedule };
    let of_segment = |steps: &Vec<Step>| steps.iter().cloned().map(decision).collect();
    saved.segments.iter().map(of_segment).collect()
}

/// Fails unless the compiler has followed `saved`. It may have put the steps in another order.
pub fn compare(saved: &SavedPlan, plan: &Plan) -> Result<(), String> {
    let sorted = |mut segments: Vec<Vec<Step>>| {
        segments.iter_mut().for_each(|steps| steps.sort_unstable());
        segments
    };
    match sorted(saved.segments.clone()) == sorted(steps_of(plan)) {
        true => Ok(()),
        false => Err("they are over the memory limit, or this release does not offer them".into()),
    }
}

/// One answer from those of the stages that are planned.
pub fn summary(saved: &Saved, stages: &[SavedChoices]) -> SavedChoices {
    let reasons: Vec<_> = stages.iter().filter_map(|stage| stage.reason.as_ref()).collect();
    SavedChoices::new(match (saved, reasons.first()) {
        (Err(reason), _) => Some(reason.clone()),
        _ if stages.is_empty() => Some("nothing is planned yet".to_owned()),
        (_, Some(reason)) if reasons.len() < stages.len() => {
            Some(format!("in {} of {} stages, {reason}", reasons.len(), stages.len()))
        }
        (_, reason) => reason.copied().cloned(),
    })
}

/// The choices of every cached plan, and those from the session's own file that are still of use.
pub fn gather(planner: &Planner, stages: &Stages) -> Option<Choices> {
    let hardware = planner.hardware()?;
    let mut plans = Vec::new();
    // A stage that the data sizes never meets the same plan again.
    for cache in all_caches(stages).into_iter().filter(|cache| !cache.stage.is_sized_by_data) {
        let Some(stage) = cache.number else { continue };
        plans.extend(cache.entries().into_iter().map(|entry| SavedPlan {
            stage,
            inputs: inputs_of(&entry.key),
            tuned: entry.is_tuned,
            segments: steps_of(&entry.plan),
        }));
    }
    let earlier = planner.saved.as_ref().and_then(|saved| saved.as_ref().ok());
    let is_superseded = |old: &&SavedPlan| {
        plans.iter().any(|new| new.stage == old.stage && new.inputs == old.inputs)
    };
    let kept = earlier.iter().flat_map(|earlier| &earlier.plans).filter(|old| !is_superseded(old));
    plans.extend(kept.cloned().collect::<Vec<_>>());

    let Options { algorithm, fusion, memory_limit, .. } = planner.options;
    Some(Choices {
        hardware,
        algorithm: algorithm.unwrap_or_default().name().to_owned(),
        fusion: fusion.unwrap_or_default().name().to_owned(),
        memory_limit: memory_limit.map(|bytes| bytes as u64).or_else(|| earlier?.memory_limit),
        plans,
    })
}

fn inputs_of(key: &Key) -> Vec<PlanInput> {
    let inputs = key.iter().cloned();
    inputs.map(|(ty, value)| PlanInput { dtype: ty.dtype, shape: ty.shape, value }).collect()
}

fn steps_of(plan: &Plan) -> Vec<Vec<Step>> {
    let step = |Decision { nodes, algorithm, schedule }| Step { nodes, algorithm, schedule };
    plan.decisions().into_iter().map(|steps| steps.into_iter().map(step).collect()).collect()
}
