//! Tensors, operators, graphs and the reference interpreter.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

mod error;
mod graph;
pub mod index;
mod model;
pub mod ops;
pub mod reference;
mod tensor;
mod typed;

pub use error::{Fault, GraphError};
pub use graph::{Graph, Node, NodeId, Output, Subgraph};
pub use model::{Dim, Model, Port};
pub use ops::Op;
pub use tensor::{DType, Element, Tensor, TensorView, Type};
pub use typed::TypedGraph;
