//! The `fewmul` command. `docs/command.md` describes it for users.
//!
//! It is a library so that the Python package can hold it too. The library is internal to fewmul and
//! may change in any release.

mod arrays;
mod classes;
mod commands;
mod console;
mod destination;
mod error;
mod folder;
mod inputs;
mod json;
mod loading;
mod memory;
mod model;
mod picture;
mod signals;
mod table;
mod text;
mod tuning;
mod writer;

use std::{ffi::OsString, io::ErrorKind, panic};

use clap::{CommandFactory, Parser};

use crate::{
    commands::*,
    error::{Cause, Error, Result},
};

/// Runs convolutional networks with fewer multiplications.
#[derive(Parser)]
#[command(name = "fewmul", bin_name = "fewmul", version)]
enum Command {
    /// Run a model on pictures, folders, .npy, .npz or .pb files
    Run(run::Arguments),
    /// Show a model's inputs, outputs and operators, and whether fewmul runs it
    Info(info::Arguments),
    /// Time a model on sample data, or on input files
    Bench(bench::Arguments),
    /// Show each step's device and algorithm, and what was declined
    Explain(explain::Arguments),
    /// Compare each step and each output with the reference interpreter
    Check(check::Arguments),
    /// Save the optimised graph, its weights and the plan's choices in one file
    Compile(compile::Arguments),
    /// Quantise a model to 8 bits, from samples of its inputs, and report each layer's error
    Quantize(quantize::Arguments),
    /// List the devices, and say what is missing for those that cannot be used
    Devices(devices::Arguments),
    /// Compare each of a device's kernels with the reference, on small cases
    Selftest(selftest::Arguments),
    /// Verify a program for the FPGA accelerator, and turn its text into bytes
    Asm(assembly::AsmArguments),
    /// Print the text of such a program
    Disasm(assembly::DisasmArguments),
    /// Write the FPGA accelerator's SystemVerilog for an architecture
    Rtl(rtl::Arguments),
    /// Print a shell's script for completing these commands and flags
    Completions(completions::Arguments),
}

/// Runs a command line, which starts with the program's name, and returns the exit status. It takes
/// over the process's signals and its panic hook.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let command = Command::parse_from(arguments);
    // Even a bug, here or in a decoder, ends in one message and a documented exit status.
    panic::set_hook(Box::new(|bug| {
        console::report(&Error::Failed(format!("internal error: {bug}").replace('\n', " ")));
    }));
    let outcome = panic::catch_unwind(|| match &command {
        Command::Run(arguments) => run::run(arguments),
        Command::Info(arguments) => info::info(arguments),
        Command::Bench(arguments) => bench::bench(arguments),
        Command::Explain(arguments) => explain::explain(arguments),
        Command::Check(arguments) => check::check(arguments),
        Command::Compile(arguments) => compile::compile(arguments),
        Command::Quantize(arguments) => quantize::quantize(arguments),
        Command::Devices(arguments) => devices::devices(arguments),
        Command::Selftest(arguments) => selftest::selftest(arguments),
        Command::Asm(arguments) => assembly::asm(arguments),
        Command::Disasm(arguments) => assembly::disasm(arguments),
        Command::Rtl(arguments) => rtl::rtl(arguments),
        Command::Completions(arguments) => completions::completions(arguments, Command::command()),
    });
    match outcome {
        Ok(Ok(())) => 0,
        // A reader such as `head` has seen enough, and wants no message.
        Ok(Err(Error::Stdout(cause))) if cause.kind() == ErrorKind::BrokenPipe => 1,
        Ok(Err(error)) => {
            console::report(&error);
            error.exit_status()
        }
        Err(_reported) => 1,
    }
}
