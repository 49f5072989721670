//! `fewmul explain`

mod breakdown;
mod facts;
mod listing;
mod page;

use std::path::PathBuf;

use fewmul::Device;
use itertools::Itertools;

use crate::{Error, Result, console, model::ModelArguments};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// Give each step one line, without its schedule and the declined algorithms
    #[arg(long, group = "form")]
    brief: bool,
    /// Print JSON instead of text
    #[arg(long, group = "form")]
    json: bool,
    /// Print the FPGA accelerator's programs, for `fewmul asm`
    #[arg(long, group = "form")]
    asm: bool,
    /// Time the steps on sample data, and write a web page with the graph and where the time goes
    #[arg(long, group = "form", value_name = "FILE")]
    html: Option<PathBuf>,
    /// Do not run the model for --html; show the cost model's estimates
    #[arg(long, requires = "html", conflicts_with_all = ["brief", "json", "asm"])]
    no_run: bool,
}

pub fn explain(arguments: &Arguments) -> Result<()> {
    if let Some(path) = &arguments.html {
        // The emulator is not timed, because its times would pass for a GPU's.
        let runs = !arguments.no_run && arguments.model.device != Device::GpuEmulator;
        return page::write(path, &arguments.model, runs);
    }
    if arguments.asm && !arguments.model.device.is_fpga() {
        return Err(Error::Usage("--asm needs --device fpga-sim, fpga-rtl or fpga".to_owned()));
    }
    let model = arguments.model.load()?;
    model.prepare()?;
    if arguments.asm {
        model.note_layers_on_cpu();
        let programs = model.session.listings().iter().map(|own| &own.assembly).join("\n");
        return console::print(programs.trim_end());
    }
    let explanation = model.session.explain();
    match arguments.json {
        true => console::print_json(&explanation),
        false => console::print(listing::render(&explanation, arguments.brief)),
    }
}
