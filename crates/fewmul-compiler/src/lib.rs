//! The part of the compiler that every back end shares.
//!
//! [`rewrite()`] simplifies a graph once. [`stages`] cuts it where a shape depends on data. For each
//! set of input shapes, [`Plan::build`] cuts a stage where the device changes, matches a
//! [`Backend`]'s templates, and searches for the cheapest cover.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

mod algorithm;
pub mod arena;
mod backend;
pub mod binary;
mod cache_folder;
mod cache_lock;
mod failure;
pub mod filters;
mod fit;
pub mod geometry;
mod goal;
mod inference;
pub mod integer;
pub mod lowering;
mod matcher;
mod plan;
mod report;
mod rewrite;
mod schedule;
mod search;
mod segment;
mod sequence;
mod single_node;
mod stage;
mod template;
pub mod view;
pub mod weights;

pub use algorithm::{AlgorithmId, Algorithms, Family, UnknownName};
pub use backend::{
    Backend, Built, Candidate, Candidates, Executable, Observer, Request, Step, StepEvent, Targets,
};
pub use cache_folder::cache_folder;
pub use cache_lock::CacheLock;
pub use failure::{DeviceError, Failure};
pub use fit::fit_factors;
pub use goal::{Decision, Goal, Grouping, Progress};
pub use inference::{infer, infer_changed};
pub use plan::Plan;
pub use report::{Alternative, Peak, StepReport};
pub use rewrite::rewrite;
pub use schedule::Schedule;
pub use segment::{BuildError, Compiler, Segment, SegmentRequest};
pub use sequence::{Carried, Sequence};
pub use single_node::SingleNode;
pub use stage::{Stage, StaticGraph, stages};
pub use template::{OpPredicate, Template};

/// The message for unwrapping a node's attributes after its types have been inferred.
pub const CHECKED: &str = "shape inference and the back end have accepted the node";
