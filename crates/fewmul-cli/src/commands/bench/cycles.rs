//! What stands in for timings on the simulated accelerator, whose cycles are the same in every run.

use std::time::Instant;

use fewmul::{TensorView, fpga::Cycles, internal::size};
use itertools::Itertools;
use serde::Serialize;

use super::{Arguments, Profile};
use crate::{Result, console, model::Model, text};

const TIMES: &str = "times      simulated for the accelerator's steps, and measured for the CPU's";

#[derive(Serialize)]
struct Report {
    device: &'static str,
    accelerator: String,
    /// The time to read the file and compile it.
    load_seconds: f64,
    /// What the simulation has taken on this machine.
    simulation_seconds: f64,
    #[serde(flatten)]
    cycles: Cycles,
    #[serde(flatten)]
    profile: Option<Profile>,
}

pub fn report(
    arguments: &Arguments,
    model: &Model,
    inputs: &[(&str, TensorView)],
    load_seconds: f64,
) -> Result<()> {
    let (session, start) = (&model.session, Instant::now());
    let report = Report {
        cycles: session.count_cycles(inputs)?,
        simulation_seconds: start.elapsed().as_secs_f64(),
        device: arguments.model.device.name(),
        accelerator: session.explain().accelerator.unwrap_or_default(),
        load_seconds,
        profile: arguments.profile.then(|| Profile::measure(session, inputs, 1)).transpose()?,
    };
    model.note_layers_on_cpu();
    if arguments.json {
        return console::print_json(&report);
    }
    if let Some(profile) = &report.profile {
        console::print(format_args!("{}\n{TIMES}\n", profile.render()))?;
    }
    let time = text::duration(report.cycles.seconds);
    let megahertz = report.cycles.clock_hertz / 1e6;
    let mut all = vec![
        format!("device     {}, {}", report.device, text::printable(&report.accelerator)),
        format!("load       {}", text::duration(load_seconds)),
        format!("simulation {}", text::duration(report.simulation_seconds)),
    ];
    all.extend(lines(&report.cycles));
    let how = format!("simulated, at an assumed {megahertz} MHz, without the CPU's steps");
    all.push(format!("time       {time}: {how}"));
    console::print(all.join("\n"))
}

/// The lines on the accelerator's counters, which a board's report has too.
pub fn lines(counted: &Cycles) -> [String; 4] {
    let Cycles { cycles, macs_per_cycle, ddr_bytes, ddr_bytes_per_cycle, .. } = *counted;
    let (used, macs) = (text::percent(counted.utilisation), text::count(counted.macs));
    let (bytes, rate) = (size::format(ddr_bytes as usize), ddr_bytes as f64 / cycles.max(1) as f64);
    let busy = counted.busy.iter().map(|(name, share)| format!("{name} {}", text::percent(*share)));
    [
        format!("cycles     {cycles}"),
        format!("array      {used} used: {macs} multiply-adds, of {macs_per_cycle} a cycle"),
        format!("DDR        {bytes}: {rate:.1} of {ddr_bytes_per_cycle} bytes a cycle"),
        format!("busy       {}", busy.format(", ")),
    ]
}
