//! `fewmul compile`

use std::path::PathBuf;

use crate::{
    Error, Result, console,
    model::{Model, ModelArguments, views},
    signals,
    writer::{Content, Writer},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// The file to write
    #[arg(short, long, value_name = "FILE.fewmul")]
    output: PathBuf,
}

pub fn compile(Arguments { model: arguments, output }: &Arguments) -> Result<()> {
    Writer::new(Content::COMPILED, [arguments.path.as_path()]).check_file(output)?;
    let model = arguments.load()?;
    match model.prepare() {
        Ok(()) => plan_later_stages(&model),
        // Without a shape there is no plan. The file is still of use, unless it was to be tuned.
        Err(Error::Usage(advice)) if !arguments.tune => {
            console::note(format_args!("note: no plan is made, because {advice}"));
        }
        Err(error) => return Err(error),
    }
    let saved = signals::deferred(|| Ok(model.session.save(output)));
    saved.map_err(|cause| Error::write(output, cause))??;
    console::note(format_args!("wrote {}", output.display()));
    Ok(())
}

/// Runs the model once if need be: what follows an If, or a size that depends on data, is planned
/// only as a run reaches it.
fn plan_later_stages(model: &Model) {
    if model.session.explain().unplanned_nodes.is_empty() {
        return;
    }
    let run = model.sample_feeds().and_then(|feeds| Ok(model.run(&views(&feeds))?));
    if let Err(error) = run {
        console::note(format_args!(
            "note: a part of the model has no plan, because it did not run on sample data: {error}"
        ));
    }
}
