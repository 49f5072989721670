//! What stands in for timings on the GPU emulator, whose own speed says nothing about a GPU's.

use fewmul::{Device, KernelCounts, Session, StepReport, TensorView, internal::size};
use itertools::chain;
use serde::Serialize;

use crate::{Result, console, table, text};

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

pub fn report(session: &Session, inputs: &[(&str, TensorView)], json: bool) -> Result<()> {
    let (mut steps, mut total) = (Vec::new(), KernelCounts::default());
    session.count_kernels(inputs, |step, counts| {
        total += counts;
        steps.push(Step { step: step.clone(), counts });
    })?;
    if json {
        let (device, gpu) = (Device::GpuEmulator.name(), session.explain().gpu);
        return console::print_json(&Report { device, gpu, total, steps });
    }
    let titles = [">launches", ">read", ">written", ">shared", ">lanes", ">conflicts"];
    let rows = steps.iter().enumerate();
    let rows = rows.map(|(index, own)| row(text::step_cells(index, &own.step), &own.counts));
    let table = table::render_steps(&titles, rows.chain([row(table::all_steps(), &total)]));
    console::print(format_args!("{table}\n\n{KEY}"))
}

fn row(head: [String; 4], own: &KernelCounts) -> Vec<String> {
    let bytes = [own.global_read_bytes, own.global_written_bytes, own.shared_bytes, own.lane_bytes];
    let sizes = bytes.map(|bytes| size::format(bytes as usize));
    chain!(head, [own.launches.to_string()], sizes, [own.bank_conflicts.to_string()]).collect()
}
