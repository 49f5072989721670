//! `fewmul explain`

use fewmul::Explanation;

use crate::{
    console,
    error::Result,
    model::ModelArguments,
    text::{self, Table},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub fn explain(arguments: &Arguments) -> Result<()> {
    let model = arguments.model.load()?;
    model.prepare()?;
    let explanation = model.session.explain();
    if arguments.json {
        return console::print_json(&explanation);
    }
    console::print(steps(&explanation).render())?;
    console::print(format_args!("\n{}", totals(&explanation).join("\n")))
}

fn steps(explanation: &Explanation) -> Table {
    let columns = ["device", ">estimate", ">weights", ">scratch", "nodes"];
    let mut table = Table::new(text::STEP_COLUMNS.into_iter().chain(columns));
    for (index, step) in explanation.steps.iter().enumerate() {
        table.add_row(text::step_cells(index, step).into_iter().chain([
            step.device.clone(),
            text::estimate(step),
            text::bytes(step.weight_bytes),
            text::bytes(step.workspace_bytes),
            step.nodes.join(", "),
        ]));
        for declined in &step.declined {
            table.add_remark(format!("not {}: {}", declined.algorithm, declined.reason));
        }
    }
    table
}

fn totals(explanation: &Explanation) -> Vec<String> {
    let mut lines = vec![
        format!("steps     {}", explanation.steps.len()),
        format!("weights   {}", text::bytes(explanation.weight_bytes)),
        format!("arena     {}", text::bytes(explanation.arena_bytes)),
        format!("threads   {}", explanation.threads),
    ];
    lines.extend(explanation.vector_level.iter().map(|level| format!("vectors   {level}")));
    let estimates: Vec<_> = explanation.steps.iter().filter_map(|s| s.estimated_seconds).collect();
    if !estimates.is_empty() {
        let total = text::duration(estimates.iter().sum());
        lines.push(format!("estimate  {total} by the cost model; `fewmul bench` measures"));
    }
    if !explanation.unplanned_nodes.is_empty() {
        let nodes = explanation.unplanned_nodes.join(", ");
        lines.push(format!("not planned until the data gives their shapes: {nodes}"));
    }
    lines
}
