//! `fewmul check`

use std::path::PathBuf;

use fewmul::{Device, Port, Precision, Session, fpga::Difference, relative_error};
use itertools::{chain, izip};

use crate::{
    Error, Result,
    console::{self, Progress},
    inputs,
    model::{Feeds, ModelArguments, views},
    picture::{Preprocessing, PreprocessingFlags},
    table, text,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// Inputs, as for `run` [default: sample data]
    #[arg(value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    preprocessing: PreprocessingFlags,
}

pub fn check(arguments: &Arguments) -> Result<()> {
    // Both sessions have to draw the same random numbers.
    let mut seeded = arguments.model.clone();
    seeded.seed.get_or_insert(0);
    let (model, reference) = (seeded.load()?, seeded.open_on(Device::Reference)?);
    let ModelArguments { device, precision, .. } = arguments.model;
    let mut tally = Tally { device, precision, has_int8: false, compared: 0, mismatches: 0 };
    if arguments.inputs.is_empty() {
        console::note_ignored(&arguments.preprocessing.given(), "on sample data");
        // The reference keeps more tensors than a plan does, and may be alone in refusing a size.
        model.prepare()?;
        model.prepare_other(&reference)?;
        let tables = compare(&model.session, &reference, &model.sample_feeds()?, &mut tally)?;
        console::print(tables)?;
    } else {
        let preprocessing = Preprocessing::new(&arguments.preprocessing, model.session.metadata())?;
        for job in inputs::jobs(&arguments.inputs, &model)? {
            let feeds = job.load_for(&[&model.session, &reference], &model, &preprocessing)?.feeds;
            let tables = compare(&model.session, &reference, &feeds, &mut tally);
            let name = text::printable(&job.name().to_string());
            console::print(format_args!("{name}\n{}", tables.map_err(|e| job.blame(e))?))?;
        }
    }
    model.note_layers_on_cpu();
    let Tally { has_int8, compared, mismatches, .. } = tally;
    let (step, output) = (precision.layer_tolerance(), precision.network_tolerance());
    let (int16, step) = match precision {
        Precision::Int16 => (format!("{step:e} in int16, "), Precision::Fp32.layer_tolerance()),
        _ => (String::new(), step),
    };
    let limits = match device.is_fpga() {
        true => format!("exactly on the accelerator, {int16}{step:e} for other steps"),
        false if has_int8 => format!("exactly in int8, {int16}{step:e} for other steps"),
        false if int16.is_empty() => format!("{step:e} for a step, {output:e} for an output"),
        false => format!("{int16}{step:e} for other steps, {output:e} for an output"),
    };
    match mismatches {
        0 => console::print(format_args!("all {compared} results match the reference ({limits})")),
        _ => Err(Error::Failed(format!(
            "{mismatches} of {compared} results differ from the reference ({limits})"
        ))),
    }
}

/// Counts the comparisons with the reference, whose tolerances depend on the device and precision.
struct Tally {
    device: Device,
    precision: Precision,
    /// Whether a step has run in integers on the CPU.
    has_int8: bool,
    compared: usize,
    mismatches: usize,
}

impl Tally {
    /// Counts a comparison, and returns its cells: the error and the verdict.
    fn record(&mut self, error: f64, tolerance: f64) -> [String; 2] {
        let matches = error <= tolerance;
        self.compared += 1;
        self.mismatches += usize::from(!matches);
        [format!("{error:.1e}"), if matches { "ok" } else { "MISMATCH" }.to_owned()]
    }
}

/// Returns a table of the steps and one of the outputs.
///
/// The steps are compared within the rewritten graph, so only the outputs can show a wrong rewrite.
fn compare(
    session: &Session,
    reference: &Session,
    feeds: &Feeds,
    tally: &mut Tally,
) -> Result<String, fewmul::Error> {
    let inputs = views(feeds);
    let mut shapes: Vec<_> = inputs.iter().map(|(name, tensor)| (*name, tensor.shape())).collect();
    shapes.retain(|(name, _)| session.inputs().iter().any(|port| port.name == *name));
    session.prepare(&shapes)?;
    reference.prepare(&shapes)?;
    let progress = Progress::new(session.explain().steps.len() + reference.explain().steps.len());

    let mut steps = Vec::new();
    let found = session.check(&inputs, |step, error| {
        let nodes = step.nodes.join(", ");
        progress.advance(format_args!("step {nodes}"));
        tally.has_int8 |= step.is_int8();
        let is_exact =
            step.is_int8() || tally.device.is_fpga() && step.device == tally.device.name();
        let tolerance = match tally.precision {
            _ if is_exact => 0.0,
            Precision::Int16 if !step.is_int16() => Precision::Fp32.layer_tolerance(),
            precision => precision.layer_tolerance(),
        };
        let verdict = tally.record(error, tolerance);
        steps.push(chain!(text::step_cells(steps.len(), step), verdict, [nodes]).collect());
    })?;
    let expected = reference.profile(&inputs, |step, _| {
        progress.advance(format_args!("reference {}", step.nodes.join(", ")));
    })?;

    let mut outputs = Vec::new();
    if found.len() != expected.len() {
        let verdict = tally.record(f64::INFINITY, 0.0);
        outputs.push(
            [["the number of tensors".to_owned(), found.len().to_string()], verdict].concat(),
        );
    }
    // Where a sequence's tensors stand in its place, only their order tells them apart.
    let ports = Some(session.outputs()).filter(|ports| ports.iter().all(Port::is_tensor));
    for (at, found, expected) in izip!(0.., &found, &expected) {
        let name = ports.map_or_else(|| format!("tensor {at}"), |ports| ports[at].name.clone());
        let error = relative_error(found.view(), expected.view());
        // The reference's floats round a few values the other way, and later layers spread that.
        let verdict = match tally.device.is_fpga() || tally.has_int8 {
            true => [format!("{error:.1e}"), "not judged: the file is evaluated in floats".into()],
            false => tally.record(error, tally.precision.network_tolerance()),
        };
        outputs.push([[name, text::shape(found.shape())], verdict].concat());
    }
    let steps = table::render_steps(&[">error", "verdict", "nodes"], steps);
    let mut parts = vec![steps, table::render(&["output", "shape", ">error", "verdict"], outputs)];
    if tally.device.is_fpga() {
        let difference = session.first_difference(&inputs)?;
        let is_used = session.explain().steps.iter().any(|step| step.device == tally.device.name());
        tally.record(f64::from(difference.is_some() || !is_used), 0.0);
        parts.push(match difference {
            Some(difference) => describe(difference),
            None if is_used => "every layer equals the integer reference".to_owned(),
            None => "no layer runs on the accelerator".to_owned(),
        });
    }
    Ok(parts.join("\n\n") + "\n")
}

fn describe(Difference { layer, index, found, expected, instruction, .. }: Difference) -> String {
    let layer = text::printable(&layer);
    let maker = instruction.map(|(at, text)| format!("\ninstruction {at} computes it: {text}"));
    let values = format!("at {index:?} it has {found}, and the integer reference {expected}");
    format!("the first layer that differs is '{layer}': {values}{}", maker.unwrap_or_default())
}
