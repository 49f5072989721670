//! Reads ONNX files into the IR, and writes them from it. Opsets and ONNX's many variants end here.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

mod attributes;
mod declarations;
mod error;
mod export;
mod external;
mod file;
mod import;
mod limits;
mod loops;
mod modes;
mod nodes;
mod operators;
mod order;
mod outline;
#[allow(missing_docs, reason = "ONNX's specification describes these messages")]
pub mod proto;
mod scope;
mod tensor;
#[cfg(test)]
mod tests;
mod undeclared;

pub use error::{ImportError, Unsupported};
pub use export::{ExportError, export};
pub use external::LentWeights;
pub use file::{is_exported, is_onnx};
pub use import::{Imported, InMemory, import};
pub use operators::{OPERATORS, OPSETS, Operator};
pub use outline::{Outline, outline};
pub use tensor::{dtype_of, read_tensor};
