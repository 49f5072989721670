//! The files of a core: those in `rtl/`, and those that are written for an architecture.

use super::{package, wrapper};
use crate::Architecture;

macro_rules! files {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../rtl/", $name)))),*]
    };
}

/// Packages come before the modules that import them.
const MODULES: &[(&str, &str)] = files![
    "fewmul_types.sv",
    "fewmul_array.sv",
    "fewmul_bank_router.sv",
    "fewmul_burst_walker.sv",
    "fewmul_constant_buffer.sv",
    "fewmul_control.sv",
    "fewmul_conv.sv",
    "fewmul_core.sv",
    "fewmul_delay.sv",
    "fewmul_dispatch.sv",
    "fewmul_dot_pair.sv",
    "fewmul_eltwise.sv",
    "fewmul_engines.sv",
    "fewmul_feature_bank.sv",
    "fewmul_feature_buffer.sv",
    "fewmul_fetch.sv",
    "fewmul_fifo.sv",
    "fewmul_lane_port.sv",
    "fewmul_line_walker.sv",
    "fewmul_load.sv",
    "fewmul_lookup.sv",
    "fewmul_passes.sv",
    "fewmul_pool.sv",
    "fewmul_queue.sv",
    "fewmul_reader.sv",
    "fewmul_register_port.sv",
    "fewmul_requantiser.sv",
    "fewmul_rounder.sv",
    "fewmul_save.sv",
    "fewmul_shifter.sv",
    "fewmul_stepper.sv",
    "fewmul_window_walker.sv",
    "fewmul_writer.sv",
];
pub const HARNESS: &[(&str, &str)] = files!["sim/harness.cpp", "sim/ddr.h",];
const SCRIPTS: &[(&str, &str)] = files!["kria.tcl",];

/// The file that lists the SystemVerilog ones, in the order in which tools have to read them.
pub const LIST: &str = "files.f";

/// The name and the text of each file of one core: its SystemVerilog, their list, and a Vivado script.
pub fn sources(architecture: &Architecture) -> Vec<(&'static str, String)> {
    let mut all = modules(architecture);
    let (_, core) = all.iter().find(|(name, _)| *name == "fewmul_core.sv").expect("it is listed");
    all.push(("fewmul_top.v", wrapper::wrapper(core, architecture)));
    all.extend(owned(SCRIPTS));
    all
}

pub fn owned(files: &'static [(&str, &str)]) -> impl Iterator<Item = (&'static str, String)> {
    files.iter().map(|&(name, text)| (name, text.to_owned()))
}

/// The SystemVerilog files and their list.
pub fn modules(architecture: &Architecture) -> Vec<(&'static str, String)> {
    let mut all = vec![("fewmul_isa.sv", package::package(architecture))];
    all.extend(owned(MODULES));
    all.push((LIST, all.iter().map(|(name, _)| format!("{name}\n")).collect()));
    all
}
