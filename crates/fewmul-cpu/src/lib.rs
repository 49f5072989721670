//! The CPU back end: vector kernels, their costs, and the executor.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

mod applicable;
mod backend;
mod binary;
mod blueprint;
mod buffer;
mod cost;
mod geometry;
mod kernels;
mod layer;
mod level;
mod lower;
mod method;
mod offer;
mod pool;
mod program;
mod runtime;
mod self_check;
mod support;
mod templates;
pub mod training;
mod underflow;
mod view;
mod weights;

pub use backend::Cpu;
pub use level::Level;
pub use pool::OpenMp;
