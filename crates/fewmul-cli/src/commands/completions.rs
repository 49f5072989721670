//! `fewmul completions`

use clap_complete::Shell;

use crate::{Result, console};

#[derive(clap::Args)]
pub struct Arguments {
    /// The shell
    shell: Shell,
}

pub fn completions(arguments: &Arguments, mut command: clap::Command) -> Result<()> {
    // The generator panics if it cannot write, as on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "fewmul", &mut script);
    console::print(String::from_utf8_lossy(&script).trim_end())
}
