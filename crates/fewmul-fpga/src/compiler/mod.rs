//! Compiles the integer layers of a quantised model to programs.
//!
//! A [`network`] has each node as a [`layer`]. The common search fuses layers into steps, each of which
//! is a [`group`] with a [`tiling`]. From those [`emit`] writes the instructions, and [`link`] orders them
//! and derives their tokens. A program works on the images of one run, which is a part of the [`batch`].

pub mod assignment;
pub mod batch;
pub mod emit;
mod filter;
mod gaps;
pub mod group;
pub mod layer;
mod layout;
pub mod link;
pub mod network;
mod patch;
mod ring;
pub mod schedule;
mod stem;
mod steps;
mod sweep;
pub mod tiling;

/// A step of the search's cover. One that only changes addresses has no tiling.
pub type Step = fewmul_compiler::Step<Option<tiling::Tiling>>;
