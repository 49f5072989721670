//! The one error type of the public API.

use std::{any::Any, io, path::PathBuf};

use fewmul_compiler::{DeviceError, Failure};
use fewmul_format::FormatError;
use fewmul_ir::{Fault, GraphError};
use fewmul_onnx::ImportError;

/// Everything that can go wrong. Each message is complete, and includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's file could not be read.
    #[error("cannot read '{}': {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The model is not ONNX, is invalid, or uses what fewmul does not support.
    #[error("{}{cause}", prefix(path))]
    Model {
        /// The file, if the model came from one.
        path: Option<PathBuf>,
        /// What is wrong with it.
        cause: ImportError,
    },
    /// The compiled file is damaged, invalid, or from a later release.
    #[error("{}{cause}", prefix(path))]
    Compiled {
        /// The file, if the model came from one.
        path: Option<PathBuf>,
        /// What is wrong with it.
        cause: FormatError,
    },
    /// A compiled file could not be written, or would replace what it must not.
    #[error("cannot write '{}': {cause}", path.display())]
    Write {
        /// The file.
        path: PathBuf,
        /// What stood in the way.
        cause: io::Error,
    },
    /// An input is missing, unknown, or of the wrong type or shape.
    #[error("input '{name}' {problem}")]
    Input {
        /// The input's name.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// An output is unknown, is no tensor, or does not fit the buffer that it was given.
    #[error("output '{name}' {problem}")]
    Output {
        /// The output's name.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A node cannot work on the shapes or values that reach it.
    #[error(transparent)]
    Node(GraphError),
    /// A tensor's shape or type does not match its values.
    #[error(transparent)]
    Tensor(#[from] Fault),
    /// An option has a value that is not possible.
    #[error("{0}")]
    Option(String),
    /// The job would take more memory than [the limit](crate::Options::memory_limit).
    #[error("{} needs at least {}", node.as_ref().map_or("the model".to_owned(), |name| format!("node '{name}'")), fewmul_ir::size::over_limit(*needed, *limit))]
    MemoryLimit {
        /// The node that would pass the limit, unless it is the plan as a whole.
        node: Option<String>,
        /// The bytes that are needed at least.
        needed: usize,
        /// The limit.
        limit: usize,
    },
    /// A GPU or the accelerator is missing, is out of memory, or has failed.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// The model or its calibration samples do not allow quantisation.
    #[error(transparent)]
    Quantize(#[from] crate::quantize::QuantizeError),
    /// The model cannot be written as ONNX.
    #[error(transparent)]
    Export(#[from] crate::quantize::ExportError),
    /// The job was [interrupted](crate::interruptible).
    #[error("interrupted")]
    Interrupted,
    /// The system refused an allocation.
    #[error("out of memory: could not allocate {}", fewmul_ir::size::format(*bytes))]
    OutOfMemory {
        /// The size of the allocation.
        bytes: usize,
    },
}

/// What a caught panic has said.
pub fn panic_text(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic")
}

fn prefix(path: &Option<PathBuf>) -> String {
    path.as_ref().map(|path| format!("'{}': ", path.display())).unwrap_or_default()
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (node, fault) = match &failure {
            Failure::Graph(error) => (Some(error.node.clone()), error.fault.clone()),
            Failure::Plan(fault) => (None, fault.clone()),
            &Failure::OutOfMemory(bytes) => return Self::OutOfMemory { bytes },
            Failure::Device(error) => return Self::Device(error.clone()),
        };
        match (fault, failure) {
            (Fault::Memory { needed, limit }, _) => Self::MemoryLimit { node, needed, limit },
            (Fault::Interrupted, _) => Self::Interrupted,
            (_, Failure::Graph(error)) => Self::Node(error),
            (fault, _) => Self::Tensor(fault),
        }
    }
}
