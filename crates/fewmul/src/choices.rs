//! The choices in a compiled file: whether they are followed, and which go into the next file.

use fewmul_compiler::{Decision, Plan};
use fewmul_format::{Choices, Plan as SavedPlan, PlanInput, Step};
use fewmul_ir::{Tensor, Type};
use serde::Serialize;

use crate::Options;

/// What decides a stage's plan: each input's type, and its value where a shape depends on that.
pub type Key = Vec<(Type, Option<Tensor>)>;

/// What became of the choices in a compiled file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SavedChoices {
    /// Whether the plan is the one in the file.
    pub followed: bool,
    /// Why the plan is not the one in the file.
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

/// The decisions for each segment. One with a name that this release lacks gets none, and is planned afresh.
pub fn decisions(saved: &SavedPlan) -> Vec<Vec<Decision>> {
    let decision = |Step { nodes, algorithm, schedule }: &Step| {
        let (algorithm, schedule) = (algorithm.parse().ok()?, schedule.parse().ok()?);
        Some(Decision { nodes: nodes.clone(), algorithm, schedule })
    };
    let of_segment = |steps: &Vec<Step>| steps.iter().map(decision).collect::<Option<_>>();
    saved.segments.iter().map(|steps| of_segment(steps).unwrap_or_default()).collect()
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

/// What became of the file's choices as a whole, from what became of them in each planned stage.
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

pub fn inputs_of(key: &Key) -> Vec<PlanInput> {
    let inputs = key.iter().cloned();
    inputs.map(|(ty, value)| PlanInput { dtype: ty.dtype, shape: ty.shape, value }).collect()
}

pub fn steps_of(plan: &Plan) -> Vec<Vec<Step>> {
    let step = |Decision { nodes, algorithm, schedule }| Step {
        nodes,
        algorithm: algorithm.to_string(),
        schedule: schedule.to_string(),
    };
    plan.decisions().into_iter().map(|steps| steps.into_iter().map(step).collect()).collect()
}
