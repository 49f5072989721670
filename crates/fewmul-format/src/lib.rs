//! Reads and writes compiled files. `docs/format.md` defines the format.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

mod choices;
mod error;
mod file;
mod graph;
mod header;
mod mirror;
pub mod schema;
mod stream;
mod tensors;
mod version;

pub use choices::{Choices, Plan, PlanInput, Step};
pub use error::{Failure, FormatError};
use fewmul_ir::Model;
pub use file::{MAGIC, is_compiled, read, write};

/// The newest format version. Every earlier one is read too.
const VERSION: u32 = 3;

/// What a compiled file holds.
#[derive(Clone, Debug)]
pub struct Compiled {
    /// The graph, its weights, and the declarations of its inputs and outputs.
    pub model: Model,
    /// Whether the graph has been through the compiler's rewrites.
    pub is_rewritten: bool,
    /// What the search chose, unless the file was made for the reference interpreter.
    pub choices: Option<Choices>,
}
