//! `fewmul selftest`

use fewmul::{Device, Options, Trial, internal::self_test_where};
use itertools::Itertools;
use serde_json::json;

use crate::{Error, Result, console, model::ArchitectureFlag, text::printable};

#[derive(clap::Args)]
pub struct Arguments {
    /// Try only the cases of these algorithms
    #[arg(value_name = "ALGORITHM")]
    algorithms: Vec<String>,
    /// The device to test: cpu, cuda[:N], rocm[:N], gpu-emulator, fpga-sim, fpga-rtl or fpga
    #[allow(rustdoc::broken_intra_doc_links, reason = "the brackets are for the help")]
    #[arg(long, default_value_t, verbatim_doc_comment)]
    device: Device,
    #[command(flatten)]
    architecture: ArchitectureFlag,
    /// Print the names of the device's algorithms instead
    #[arg(long, conflicts_with_all = ["algorithms", "json"])]
    list: bool,
    /// Print a line of JSON for each case
    #[arg(long)]
    json: bool,
}

/// The names of the device's algorithms, from a self-test whose filter sees and rejects each.
fn algorithms_of(options: &Options) -> Result<Vec<&'static str>> {
    let mut names = Vec::new();
    let record = |name| {
        names.push(name);
        false
    };
    self_test_where(options, record, drop)?;
    Ok(names.into_iter().unique().collect())
}

fn describe(trial: &Trial, arguments: &Arguments) -> String {
    let Trial { algorithm, case, error, tolerance, .. } = trial;
    let is_int8 = arguments.device.is_fpga() || *algorithm == "int8";
    let format = if is_int8 { "int8" } else { trial.precision.name() };
    if arguments.json {
        let record = json!({
            "precision": format,
            "algorithm": algorithm,
            "case": case,
            "passed": trial.passed(),
            "error": error.as_ref().ok(),
            "tolerance": tolerance,
            "failure": error.as_ref().err().map(ToString::to_string),
        });
        return record.to_string();
    }
    let verdict = match error {
        Ok(error) => format!("{error:7.1e}  {}", if trial.passed() { "ok" } else { "MISMATCH" }),
        Err(cause) => format!("FAILED: {}", printable(&cause.to_string())),
    };
    format!("{format:5} {algorithm:20}  {case:27}  {verdict}")
}

pub fn selftest(arguments: &Arguments) -> Result<()> {
    let Arguments { algorithms, device, .. } = arguments;
    let options = &arguments.architecture.apply(Options::default().device(*device))?;
    if arguments.list {
        return console::print(algorithms_of(options)?.join("\n"));
    }
    if !algorithms.is_empty() {
        let known = algorithms_of(options)?;
        if let Some(name) = algorithms.iter().find(|name| !known.contains(&name.as_str())) {
            let (name, known) = (printable(name), known.join(", "));
            return Err(Error::Usage(format!("{device} has no '{name}'; choose from {known}")));
        }
    }

    let (mut cases, mut failures, mut printed) = (0, 0, Ok(()));
    let is_wanted = |name| algorithms.is_empty() || algorithms.iter().any(|own| own == name);
    // A case can take seconds to compile, so each line appears when it is known.
    self_test_where(options, is_wanted, |trial| {
        cases += 1;
        failures += usize::from(!trial.passed());
        if printed.is_ok() {
            printed = console::print(describe(&trial, arguments));
        }
    })?;
    printed?;
    match failures {
        0 if arguments.json => Ok(()),
        0 => console::print(format_args!("all {cases} cases match the reference on {device}")),
        _ => Err(Error::Failed(format!("{failures} of {cases} cases fail on {device}"))),
    }
}
