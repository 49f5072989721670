//! `fewmul asm` and `fewmul disasm`

use std::{fs, path::PathBuf};

use fewmul::fpga;

use crate::{Error, Result, console, writer};

/// `asm` knows its own files only by their content, since external weights end in `.bin` too.
const PROGRAM: writer::Content = writer::Content {
    noun: "an assembled program",
    owns_start: |start| fpga::disassemble(start).is_ok(),
    owns_extension: |_| false,
};

#[derive(clap::Args)]
pub struct AsmArguments {
    /// Assembly, such as `fewmul explain --asm` prints
    #[arg(value_name = "FILE")]
    path: PathBuf,
    /// The file for the bytes [default: only verify]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct DisasmArguments {
    /// A file from `fewmul asm`
    #[arg(value_name = "FILE")]
    path: PathBuf,
}

pub fn asm(AsmArguments { path, output }: &AsmArguments) -> Result<()> {
    let source = fs::read(path).map_err(|cause| Error::read(path, cause))?;
    // A comment in another encoding does no harm, and anything else gets its line named.
    let bytes = fpga::assemble(&String::from_utf8_lossy(&source))
        .map_err(|cause| Error::unsuitable(path, cause))?;
    let Some(output) = output else { return console::print("the program is sound") };
    writer::Writer::new(PROGRAM, [path.as_path()]).write(output, &bytes)?;
    console::note(format_args!("wrote {}", output.display()));
    Ok(())
}

pub fn disasm(DisasmArguments { path }: &DisasmArguments) -> Result<()> {
    let bytes = fs::read(path).map_err(|cause| Error::read(path, cause))?;
    let text = fpga::disassemble(&bytes).map_err(|cause| Error::unsuitable(path, cause))?;
    console::print(text.trim_end())
}
