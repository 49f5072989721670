//! Tensors, operators, graphs and the reference interpreter.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

mod budget;
mod distance;
mod element;
mod error;
mod graph;
pub mod index;
pub mod interrupt;
mod model;
mod names;
pub mod ops;
pub mod reference;
mod scalar;
pub mod size;
mod tensor;
mod typed;
mod value;
mod weight_axes;

pub use budget::Budget;
pub use element::{BoolBytes, DType, Element};
pub use error::{Fault, GraphError};
pub use graph::{Graph, If, Loop, Node, NodeId, Op, Outcome, Output, Rewriter, Stack, Subgraph};
pub use half::f16;
pub use model::{Description, Dim, Keys, Kind, Model, Port};
pub use names::Names;
pub use scalar::Scalar;
pub use tensor::{Quantized, Tensor, TensorView, TensorViewMut, Type};
pub use typed::TypedGraph;
pub use value::{TensorList, Value};
pub use weight_axes::WeightAxes;
