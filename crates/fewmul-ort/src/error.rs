//! What the plugin reports to ONNX Runtime.

use fewmul_ir::Fault;
use ort_sys::OrtErrorCode;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Fewmul(#[from] fewmul::Error),
    /// A call of ONNX Runtime's has failed, or has given what its interface rules out.
    #[error("{0}")]
    Ort(String),
    #[error("internal error: {0}")]
    Panic(String),
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Fewmul(fault.into())
    }
}

impl Error {
    /// It is never `ORT_EP_FAIL`, on which ONNX Runtime's Python package drops the provider and runs again.
    pub fn code(&self) -> OrtErrorCode {
        use fewmul::Error::{Input, Node, Option};
        match self {
            Self::Fewmul(Input { .. } | Option(_)) => OrtErrorCode::ORT_INVALID_ARGUMENT,
            Self::Fewmul(Node(error)) if matches!(error.fault, Fault::Value(_)) => {
                OrtErrorCode::ORT_INVALID_ARGUMENT
            }
            _ => OrtErrorCode::ORT_FAIL,
        }
    }
}
