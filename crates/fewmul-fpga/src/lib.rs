//! The FPGA back end: an instruction set, its compiler, verifier and simulator, and the runtime.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

mod architecture;
mod backend;
pub mod board;
mod compiler;
pub mod device;
mod executable;
mod file_lock;
mod hazards;
pub mod isa;
pub mod rtl;
mod runtime;
pub mod sample;
mod simulator;
mod verify;
mod work;

pub use architecture::{Architecture, ArchitectureError};
pub use backend::Fpga;
pub use executable::{Difference, Listing, Program, Span};
pub use runtime::{Job, Runtime, Usage};
pub use simulator::Simulator;
pub use verify::{Flaw, Problem, verify};
