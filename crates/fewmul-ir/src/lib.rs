//! Tensors, operators, graphs and the reference interpreter.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

mod budget;
mod distance;
mod element;
mod error;
mod exact_float;
mod graph;
pub mod index;
pub mod interrupt;
mod model;
mod names;
pub mod ops;
mod overriding;
pub mod reference;
mod result_names;
mod scalar;
mod signs;
pub mod size;
mod tensor;
mod typed;

pub use budget::Budget;
pub use element::{BoolBytes, DType, Element};
pub use error::{Fault, GraphError};
pub use graph::{Graph, Node, NodeId, Output, Subgraph};
pub use half::f16;
pub use model::{Dim, Model, Port};
pub use names::Names;
pub use ops::Op;
pub use scalar::Scalar;
pub use tensor::{Tensor, TensorView, Type};
pub use typed::TypedGraph;
