//! Winograd's minimal filtering, apart from any device: exact transforms, their rounding error and
//! the guard against it, the tiling that makes a dilated convolution an ordinary one, and the plan of a
//! filter's gradient.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

pub mod guard;
mod tiling;
mod transform;
pub mod winrs;

pub use tiling::Tiling;
pub use transform::{Matrix, Transform, expected_error};
