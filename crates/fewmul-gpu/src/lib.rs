//! The GPU back end: kernels for CUDA and HIP, their costs, the drivers, and an emulator.
//!
//! The kernels are in `kernels/`, beside this crate's `src/`. Lowering puts a layer's sizes and strides
//! in front of one, and a [`Toolchain`] compiles that at run time for a [`Driver`] to launch.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

mod algorithm;
mod backend;
mod candidates;
mod choice;
mod context;
pub mod cost;
mod device;
pub mod driver;
mod emulator;
mod format;
pub mod gradient;
mod graph_check;
mod kernel;
mod library;
mod lower;
mod occupancy;
pub mod probe;
mod program;
mod region;
pub mod self_test;
mod source;
mod staging;
mod support;
mod target;
mod templates;
pub mod toolchain;

pub use context::{Gpu, Overrides};
pub use device::Device;
pub use driver::Driver;
pub use emulator::{Counts, Emulator};
pub use format::Format;
pub use library::Libraries;
pub use occupancy::Footprint;
pub use program::{Program, Source, replay};
pub use region::Region;
pub use target::{Capacity, Hardware, Matrix, Target, Vendor};
pub use toolchain::Toolchain;

/// What a call to a driver or a compiler gives.
pub type Outcome<T> = Result<T, fewmul_compiler::DeviceError>;
