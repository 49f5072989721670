//! The CPU back end: vector kernels, their costs, and the executor.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

mod backend;
mod bits;
mod builder;
mod conv;
pub mod cost;
mod cpu;
mod epilogue;
mod fusion;
mod gemm;
mod glue;
mod irregular;
mod isa;
mod lower;
mod ops;
mod peak;
mod program;
mod runtime;
mod self_check;
mod step;
mod support;
pub mod training;
mod underflow;

pub use cpu::Cpu;
pub use isa::{IntegerIsa, Isa};
pub use runtime::{OpenMp, with_borrowed_threads, without_threads};
