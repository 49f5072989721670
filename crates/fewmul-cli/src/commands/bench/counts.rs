//! What stands in for timings on the GPU emulator, whose own speed says nothing about a GPU's.

use fewmul::{Device, KernelCounts, StepReport};
use serde::Serialize;

use crate::{
    console,
    error::Result,
    model::{Model, views},
    table::Table,
    text,
};

const KEY: &str = "\
These are the emulator's counts for one run, and no timings. No cache is modelled.
read, written  global memory, as the threads ask for it
shared         shared memory, both ways
lanes          what lanes trade by shuffles or DPP
conflicts      the cycles that shared memory would lose to bank conflicts";

#[derive(Serialize)]
struct Report {
    device: &'static str,
    gpu: Option<String>,
    #[serde(flatten)]
    total: KernelCounts,
    steps: Vec<Step>,
}

#[derive(Serialize)]
struct Step {
    #[serde(flatten)]
    step: StepReport,
    #[serde(flatten)]
    counts: KernelCounts,
}

pub fn report(model: &Model, json: bool) -> Result<()> {
    let (mut steps, mut total) = (Vec::new(), KernelCounts::default());
    model.session.count_kernels(&views(&model.sample_feeds()?), |step, counts| {
        total += counts;
        steps.push(Step { step: step.clone(), counts });
    })?;
    if json {
        let (device, gpu) = (Device::GpuEmulator.name(), model.session.explain().gpu);
        return console::print_json(&Report { device, gpu, total, steps });
    }
    let columns = [">launches", ">read", ">written", ">shared", ">lanes", ">conflicts"];
    let mut table = Table::new(text::STEP_COLUMNS.into_iter().chain(columns));
    for (index, Step { step, counts }) in steps.iter().enumerate() {
        table.add_row(text::step_cells(index, step).into_iter().chain(cells(counts)));
    }
    table.add_row(["", "all steps", "", ""].map(String::from).into_iter().chain(cells(&total)));
    console::print(format_args!("{}\n\n{KEY}", table.render()))
}

fn cells(counts: &KernelCounts) -> impl Iterator<Item = String> {
    let bytes = [
        counts.global_read_bytes,
        counts.global_written_bytes,
        counts.shared_bytes,
        counts.lane_bytes,
    ];
    let sizes = bytes.map(|bytes| text::bytes(bytes as usize));
    [counts.launches.to_string()]
        .into_iter()
        .chain(sizes)
        .chain([counts.bank_conflicts.to_string()])
}
