//! The wording that `explain`'s text and its web page share.

use fewmul::{Explanation, StepReport, internal::size};

use crate::text;

/// The most unplanned nodes that are named. A detector can have a hundred.
const MOST_NAMED: usize = 5;

/// A label, and what follows it.
pub type Fact = (&'static str, String);

/// Where a step runs, and how its work is cut up.
pub fn placement(step: &StepReport) -> String {
    let place = format!("on {}, as {}", step.device, text::counted(step.tasks, "task"));
    if step.schedule.is_empty() { place } else { format!("{place}: {}", step.schedule) }
}

/// The multiply-adds of some steps, if they have any.
pub fn work(steps: &[StepReport]) -> Option<String> {
    let sum = |count: fn(&StepReport) -> u64| steps.iter().map(count).fold(0, u64::saturating_add);
    let (defined, performed) = (sum(|step| step.macs), sum(|step| step.multiplications));
    let (ours, models) = (text::count(performed), text::count(defined));
    match defined {
        0 => None,
        _ if ours == models => Some(format!("{ours} multiply-adds")),
        _ => Some(format!("{ours} multiply-adds in place of the model's {models}")),
    }
}

/// Where the choices come from, unless it is the cost model as usual.
fn origin(explanation: &Explanation) -> Option<String> {
    let how = if explanation.tuned { "tuned by timing" } else { "made by the cost model" };
    match explanation.saved_choices.as_ref().map(|saved| &saved.reason) {
        None => explanation.tuned.then(|| how.to_owned()),
        Some(None) => Some(format!("followed from the compiled file, {how}")),
        Some(Some(reason)) => Some(format!("not followed from the compiled file: {reason}")),
    }
}

/// The facts about the plan as a whole.
pub fn totals(explanation: &Explanation) -> Vec<Fact> {
    let Explanation { steps, weight_bytes, arena_bytes, unplanned_nodes, .. } = explanation;
    let mut facts = vec![("steps", steps.len().to_string())];
    facts.extend(work(steps).map(|work| ("work", work)));
    facts.extend([
        ("weights", format!("{}, packed for their algorithms", size::format(*weight_bytes))),
        ("arena", format!("{}, for a run's tensors and scratch", size::format(*arena_bytes))),
        ("threads", explanation.threads.to_string()),
    ]);
    facts.extend(explanation.vector_level.clone().map(|level| ("vectors", level)));
    facts.extend(explanation.gpu.clone().map(|gpu| ("gpu", gpu)));
    facts.extend(explanation.accelerator.clone().map(|own| ("fpga", own)));
    facts.extend(origin(explanation).map(|origin| ("choices", origin)));
    if !unplanned_nodes.is_empty() {
        let (named, others) = unplanned_nodes.split_at(unplanned_nodes.len().min(MOST_NAMED));
        let mut nodes = named.join(", ");
        if !others.is_empty() {
            nodes += &format!(" and {} more, which --json lists", others.len());
        }
        facts.push(("later", format!("not planned until the data gives their shapes: {nodes}")));
    }
    facts
}
