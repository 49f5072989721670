//! The plan as text. The summary comes last, where a terminal leaves it in view.

use std::slice;

use fewmul::{Explanation, StepReport};

use super::{breakdown::Breakdown, facts};
use crate::{table::Table, text};

const SLOWEST_STEPS: usize = 5;
/// About a screenful.
const STEPS_UNDER_TITLES: usize = 10;
/// With the indent and the label, this keeps a line of names within 100 columns.
const NAMES_WIDTH: usize = 84;

const KEY: &str = "\
A step is a group of the model's nodes that run as one; its shape is that of its last result.
A line that starts with `not` gives an alternative that was declined, and why.
Times are the cost model's estimates. `fewmul bench --profile` measures them, and
`fewmul explain --html FILE` draws them with the graph.";

pub fn render(explanation: &Explanation, brief: bool) -> String {
    let steps = &explanation.steps;
    let breakdown = Breakdown::estimated(steps);
    let mut parts = Vec::new();
    if !steps.is_empty() {
        parts.push(step_table(explanation, &breakdown, brief));
        parts.push(family_table(&breakdown));
    }
    if steps.len() > SLOWEST_STEPS && breakdown.total_seconds.is_some() {
        parts.push(slowest_table(steps, &breakdown));
    }
    let mut totals = facts::totals(explanation);
    totals.extend(breakdown.total_seconds.map(|total| ("estimate", text::duration(total))));
    let line = |(label, fact): &facts::Fact| format!("{label:10}{}", text::printable(fact));
    parts.push(totals.iter().map(line).collect::<Vec<_>>().join("\n"));
    parts.push(KEY.to_owned());
    parts.join("\n\n")
}

fn step_table(explanation: &Explanation, breakdown: &Breakdown, brief: bool) -> String {
    let (steps, has_devices) =
        (&explanation.steps, explanation.gpu.is_some() || explanation.accelerator.is_some());
    let columns = has_devices.then_some("device").into_iter().chain([
        ">estimate",
        ">share",
        ">weights",
        ">scratch",
    ]);
    let titles = text::STEP_COLUMNS.into_iter().chain(columns).chain(brief.then_some("nodes"));
    let mut table = Table::new(titles);
    for (index, step) in steps.iter().enumerate() {
        if !brief && index > 0 && index % STEPS_UNDER_TITLES == 0 {
            table.repeat_titles();
        }
        let cells = text::step_cells(index, step)
            .into_iter()
            .chain(has_devices.then(|| step.device.clone()))
            .chain(breakdown.cells(step.estimated_seconds))
            .chain([step.weight_bytes, step.workspace_bytes].map(text::bytes));
        table.add_row(cells.chain(brief.then(|| text::first_node(step))));
        if !brief {
            remarks(step).iter().for_each(|remark| table.add_remark(remark));
        }
    }
    table.render()
}

fn remarks(step: &StepReport) -> Vec<String> {
    let mut lines = Vec::new();
    for (at, names) in wrap(&step.nodes).iter().enumerate() {
        lines.push(format!("{:7}{names}", if at == 0 { "nodes" } else { "" }));
    }
    lines.push(format!("runs   {}", facts::placement(step)));
    lines.extend(facts::work(slice::from_ref(step)).map(|work| format!("does   {work}")));
    let declined = step.declined.iter();
    lines.extend(declined.map(|other| format!("not {}: {}", other.algorithm, other.reason)));
    lines
}

/// Lines of a list with commas. No name is broken, so that each can be searched for.
fn wrap(names: &[String]) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for (at, name) in names.iter().enumerate() {
        let item = if at + 1 < names.len() { format!("{name},") } else { name.clone() };
        match lines.last_mut() {
            Some(line) if line.len() + item.len() < NAMES_WIDTH => *line += &format!(" {item}"),
            _ => lines.push(item),
        }
    }
    lines
}

fn family_table(breakdown: &Breakdown) -> String {
    let mut table = Table::new(["by algorithm", ">steps", ">estimate", ">share"]);
    for family in &breakdown.families {
        let head = [family.name.clone(), family.steps.len().to_string()];
        table.add_row(head.into_iter().chain(breakdown.cells(family.seconds)));
    }
    table.render()
}

fn slowest_table(steps: &[StepReport], breakdown: &Breakdown) -> String {
    let titles = [">slowest", "operators", "algorithm", "shape", ">estimate", ">share", "nodes"];
    let mut table = Table::new(titles);
    for (index, seconds) in breakdown.slowest(SLOWEST_STEPS) {
        let head = text::step_cells(index, &steps[index]).into_iter();
        let nodes = text::first_node(&steps[index]);
        table.add_row(head.chain(breakdown.cells(Some(seconds))).chain([nodes]));
    }
    table.render()
}
