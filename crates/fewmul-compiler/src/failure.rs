//! The errors of planning and running.

use fewmul_ir::{Fault, GraphError};

/// Why a plan could not be built or run.
#[derive(Debug)]
pub enum Failure {
    /// A node is at fault.
    Graph(GraphError),
    /// The plan as a whole takes too much memory, or was interrupted.
    Plan(Fault),
    /// An allocation of this many bytes failed.
    OutOfMemory(usize),
    /// A device has failed.
    Device(DeviceError),
}

/// Why a GPU or an accelerator could not do its work.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// The device, its driver or its compiler is not there. The message says what to install.
    #[error("{0}")]
    Unavailable(String),
    /// The device's memory does not suffice.
    #[error("out of device memory{}", bytes.map(|bytes| format!(": {} are needed", fewmul_ir::size::format(bytes))).unwrap_or_default())]
    OutOfMemory {
        /// The size of the allocation or the plan, if that is known.
        bytes: Option<usize>,
    },
    /// A kernel has failed its check against the reference, and so is not used.
    #[error("{0}")]
    WrongResult(String),
    /// The driver, the compiler or the emulator has reported a fault.
    #[error("{0}")]
    Failed(String),
}

impl From<DeviceError> for Failure {
    fn from(error: DeviceError) -> Self {
        Self::Device(error)
    }
}

impl From<GraphError> for Failure {
    fn from(error: GraphError) -> Self {
        Self::Graph(error)
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Plan(fault)
    }
}
