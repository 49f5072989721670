//! The part of the compiler that every back end shares.
//!
//! [`rewrite`] simplifies a graph once. [`stages`] cuts it where a shape depends on data. For each
//! set of input shapes, [`Plan::build`] cuts a stage where the device changes, matches a
//! [`Backend`]'s templates, and searches for the cheapest cover.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

mod backend;
pub mod binary;
mod cache_folder;
mod cache_lock;
pub mod filters;
pub mod geometry;
mod goal;
mod inference;
pub mod integer;
pub mod lowering;
mod matcher;
pub mod memory;
mod plan;
mod report;
mod rewrite;
mod search;
mod segment;
mod sequence;
mod stage;
mod template;
pub mod view;

pub use backend::{Backend, Candidate, DeviceError, Executable, Failure, Offer, StepEvent};
pub use cache_folder::cache_folder;
pub use cache_lock::CacheLock;
pub use goal::{Decision, Goal, Grouping, Progress};
pub use inference::infer;
pub use plan::Plan;
pub use report::{Alternative, Peak, StepReport};
pub use rewrite::rewrite;
pub use search::Step;
pub use segment::{Compiler, Segment};
pub use sequence::Sequence;
pub use stage::{Stage, StaticGraph, stages};
pub use template::{Link, Template};
