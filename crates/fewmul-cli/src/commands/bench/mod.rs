//! `fewmul bench`

mod counts;
mod cycles;
pub mod profile;

use std::{
    num::NonZero,
    path::PathBuf,
    time::{Duration, Instant},
};

use fewmul::{Device, TensorView, fpga::Cycles};
use itertools::{Itertools, chain};
use serde::Serialize;

use self::profile::{Profile, quantile};
use crate::{
    Error, Result, console, inputs,
    model::{Feeds, Model, ModelArguments, views},
    picture::{Preprocessing, PreprocessingFlags},
    text,
};

/// Long enough for caches to fill and for the cores to reach their working clock.
const WARM_UP: Duration = Duration::from_millis(300);

/// Without `--runs`, timing lasts about this long, within these counts.
const DEFAULT_SECONDS: f64 = 2.0;
const DEFAULT_RUNS: (usize, usize) = (5, 1000);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// The inputs of one run, as for `run` [default: sample data]
    #[arg(value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Also time each step, in runs of their own, and compare it with the machine's peak
    #[arg(long)]
    profile: bool,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
    /// The number of timed runs [default: as many as take two seconds, from 5 to 1000]
    #[arg(long, value_name = "N")]
    runs: Option<NonZero<usize>>,
    #[command(flatten)]
    preprocessing: PreprocessingFlags,
}

#[derive(Serialize)]
struct Timings {
    device: &'static str,
    threads: usize,
    vector_level: Option<String>,
    gpu: Option<String>,
    /// The time to read the file, plan, and pack the weights.
    load_seconds: f64,
    first_run_seconds: f64,
    warm_up_runs: usize,
    runs: usize,
    median_seconds: f64,
    min_seconds: f64,
    p90_seconds: f64,
    #[serde(flatten)]
    profile: Option<Profile>,
    /// The counters of an FPGA board, if the model runs on one.
    #[serde(flatten)]
    cycles: Option<Cycles>,
}

pub fn bench(arguments: &Arguments) -> Result<()> {
    let device = arguments.model.device;
    let is_emulated = device == Device::GpuEmulator;
    let is_simulated = matches!(device, Device::FpgaSim | Device::FpgaRtl);
    let ignored = [
        ("--runs", (is_emulated || is_simulated) && arguments.runs.is_some()),
        ("--profile", is_emulated && arguments.profile),
    ];
    console::note_ignored(&ignored, format_args!("with --device {device}, which counts one run"));

    let start = Instant::now();
    let model = arguments.model.load()?;
    let (feeds, planned) = prepare(arguments, &model)?;
    let load_seconds = (planned - start).as_secs_f64();
    let inputs = views(&feeds);
    if is_emulated {
        return counts::report(&model.session, &inputs, arguments.json);
    }
    if is_simulated {
        return cycles::report(arguments, &model, &inputs, load_seconds);
    }
    let timings = measure(arguments, &model, &inputs, load_seconds)?;
    if arguments.json {
        return console::print_json(&timings);
    }
    if let Some(profile) = &timings.profile {
        console::print(format_args!("{}\n", profile.render()))?;
    }
    let Timings { device, threads, warm_up_runs, runs, .. } = timings;
    let details =
        timings.gpu.or(timings.vector_level).map(|text| format!(", {text}")).unwrap_or_default();
    let lines = [
        format!("device     {device}{details}"),
        format!("threads    {threads}"),
        format!("load       {}", text::duration(timings.load_seconds)),
        format!("first run  {}", text::duration(timings.first_run_seconds)),
        format!("runs       {runs}, after {warm_up_runs} to warm up"),
        format!("median     {}", text::duration(timings.median_seconds)),
        format!("min        {}", text::duration(timings.min_seconds)),
        format!("p90        {}", text::duration(timings.p90_seconds)),
    ];
    console::print(chain(lines, timings.cycles.iter().flat_map(cycles::lines)).join("\n"))
}

/// Plans the model, and gives its inputs and the moment at which the plan was ready.
fn prepare(arguments: &Arguments, model: &Model) -> Result<(Feeds, Instant)> {
    if arguments.inputs.is_empty() {
        console::note_ignored(&arguments.preprocessing.given(), "on sample data");
        let planned = model.prepare().map(|()| Instant::now())?;
        return Ok((model.sample_feeds()?, planned));
    }
    let preprocessing = Preprocessing::new(&arguments.preprocessing, model.session.metadata())?;
    match &inputs::jobs(&arguments.inputs, model)?[..] {
        [job] => {
            let loaded = job.load_for(&[&model.session], model, &preprocessing)?;
            Ok((loaded.feeds, loaded.planned))
        }
        jobs => {
            Err(Error::Usage(format!("bench takes the inputs of one run, not of {}", jobs.len())))
        }
    }
}

fn measure(
    arguments: &Arguments,
    model: &Model,
    inputs: &[(&str, TensorView)],
    load_seconds: f64,
) -> Result<Timings> {
    let (session, device) = (&model.session, arguments.model.device);
    let time_run = || -> Result<f64> {
        let start = Instant::now();
        model.run(inputs)?;
        Ok(start.elapsed().as_secs_f64())
    };
    let start = Instant::now();
    let first_run_seconds = time_run()?;
    let (mut latest, mut warm_up_runs) = (first_run_seconds, 1);
    while start.elapsed() < WARM_UP {
        latest = time_run()?;
        warm_up_runs += 1;
    }

    let by_time = ((DEFAULT_SECONDS / latest) as usize).clamp(DEFAULT_RUNS.0, DEFAULT_RUNS.1);
    let runs = arguments.runs.map_or(by_time, NonZero::get);
    let mut seconds = (0..runs).map(|_| time_run()).collect::<Result<Vec<_>>>()?;
    model.note_layers_on_cpu();
    let explanation = session.explain();
    Ok(Timings {
        device: device.name(),
        threads: explanation.threads,
        vector_level: explanation.vector_level,
        gpu: explanation.gpu,
        load_seconds,
        first_run_seconds,
        warm_up_runs,
        runs,
        median_seconds: quantile(&mut seconds, 0.5),
        min_seconds: quantile(&mut seconds, 0.0),
        p90_seconds: quantile(&mut seconds, 0.9),
        cycles: device.is_fpga().then(|| session.count_cycles(inputs)).transpose()?,
        profile: arguments.profile.then(|| Profile::measure(session, inputs, runs)).transpose()?,
    })
}
