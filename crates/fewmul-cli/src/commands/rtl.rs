//! `fewmul rtl`

use std::{fs, path::PathBuf};

use fewmul::fpga;

use crate::{
    Error, Result, console,
    model::ArchitectureFlag,
    writer::{self, Writer},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    architecture: ArchitectureFlag,
    /// The folder to write to
    #[arg(short, long, value_name = "FOLDER")]
    output: PathBuf,
    /// Replace files there that differ
    #[arg(long)]
    force: bool,
}

pub fn rtl(Arguments { architecture, output, force }: &Arguments) -> Result<()> {
    let architecture = architecture.read()?.unwrap_or_default();
    let files = fpga::sources(&architecture);
    fs::create_dir_all(output).map_err(|cause| Error::write(output, cause))?;
    let writer = Writer::new(writer::any_name("a source file"), []);
    // All are checked before any is written, so that a refusal leaves no mix of two cores.
    let mut changed = Vec::new();
    for (name, text) in &files {
        let path = output.join(name);
        // Only a regular file is read: a pipe would block.
        if path.is_file() && fs::read(&path).is_ok_and(|own| own == text.as_bytes()) {
            continue;
        }
        writer.check_file(&path)?;
        // The user may have edited a file that differs.
        if path.exists() && !force {
            return Err(Error::write(&path, "it exists and differs; add --force to replace it"));
        }
        changed.push((path, text));
    }
    changed.iter().try_for_each(|(path, text)| writer.write(path, text.as_bytes()))?;
    let (count, folder) = (files.len(), output.display());
    console::note(format_args!("wrote {count} files to {folder}, for {architecture}"));
    if architecture.cores() > 1 {
        console::note("note: kria.tcl builds only one core; your design needs a copy for each");
    }
    Ok(())
}
