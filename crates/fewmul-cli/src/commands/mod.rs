//! One module for each command: its arguments, and what it does.

pub mod assembly;
pub mod bench;
pub mod check;
pub mod compile;
pub mod completions;
pub mod devices;
pub mod explain;
pub mod info;
pub mod quantize;
pub mod rtl;
pub mod run;
pub mod selftest;
