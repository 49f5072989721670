//! The plan as text. The summary comes last, where a terminal leaves it in view.

use std::slice;

use fewmul::{Explanation, StepReport, internal::size};
use itertools::{Itertools, chain};

use super::{breakdown::Breakdown, facts};
use crate::{table, text};

const SLOWEST_STEPS: usize = 5;
/// The columns' titles are repeated after this many steps, which is about a screenful.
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
    parts.push(totals.iter().map(line).join("\n"));
    parts.push(KEY.to_owned());
    parts.join("\n\n")
}

/// A row for each step. Unless it is `brief`, [`remarks`] follow each row.
fn step_table(explanation: &Explanation, breakdown: &Breakdown, brief: bool) -> String {
    let steps = &explanation.steps;
    let has_devices = explanation.gpu.is_some() || explanation.accelerator.is_some();
    let figures = [">estimate", ">share", ">weights", ">scratch"];
    let titles = chain!(has_devices.then_some("device"), figures, brief.then_some("nodes"));
    let rows = steps.iter().enumerate().map(|(index, step)| {
        Vec::from_iter(chain!(
            text::step_cells(index, step),
            has_devices.then(|| step.device.clone()),
            breakdown.cells(step.estimated_seconds),
            [step.weight_bytes, step.workspace_bytes].map(size::format),
            brief.then(|| text::first_node(step)),
        ))
    });
    let table = table::render_steps(&titles.collect_vec(), rows);
    let Some((titles, rows)) = table.split_once('\n').filter(|_| !brief) else { return table };
    // The remarks go in after the table is laid out, so that they do not widen its columns.
    let indent = " ".repeat(steps.len().to_string().len() + 4);
    let mut paragraphs = rows.lines().zip(steps).enumerate().map(|(index, (row, step))| {
        let head = chain((index % STEPS_UNDER_TITLES == 0).then_some(titles), [row]).join("\n");
        let remarks =
            remarks(step).into_iter().map(|line| indent.clone() + &text::printable(&line));
        chain([head], remarks).join("\n")
    });
    paragraphs.join("\n\n")
}

/// The lines under a step's row: its nodes, its schedule, its work and the declined algorithms.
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
    let rows = breakdown.families.iter().map(|own| {
        [[own.name.clone(), own.steps.len().to_string()], breakdown.cells(own.seconds)].concat()
    });
    table::render(&["by algorithm", ">steps", ">estimate", ">share"], rows)
}

fn slowest_table(steps: &[StepReport], breakdown: &Breakdown) -> String {
    let titles = [">slowest", "operators", "algorithm", "shape", ">estimate", ">share", "nodes"];
    let rows = breakdown.slowest(SLOWEST_STEPS).into_iter().map(|index| {
        let (step, time) = (&steps[index], breakdown.cells(breakdown.seconds[index]));
        chain!(text::step_cells(index, step), time, [text::first_node(step)]).collect()
    });
    table::render(&titles, rows)
}
