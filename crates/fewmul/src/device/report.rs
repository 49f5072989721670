//! What is reported about devices: whether each can be used, and whether its kernels are right.

use serde::Serialize;

use crate::{Error, Precision};

/// A device, or a kind of GPU that this machine cannot use.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceReport {
    /// What to ask for it by.
    pub name: String,
    /// Whether models can run on it.
    pub available: bool,
    /// What it is, or else what is missing.
    pub description: String,
    /// The instruction set of a GPU that is available, such as `sm_90`.
    pub target: Option<String>,
    /// The precisions of such a GPU.
    pub precisions: Vec<&'static str>,
}

impl DeviceReport {
    /// From a device's description, or the error that opening it would give.
    pub(super) fn new(name: impl Into<String>, description: Result<String, Error>) -> Self {
        let (name, available) = (name.into(), description.is_ok());
        let description = description.unwrap_or_else(|problem| problem.to_string());
        Self { name, available, description, target: None, precisions: Vec::new() }
    }
}

/// How one case of a [`self_test`](crate::self_test) went.
#[derive(Debug)]
#[non_exhaustive]
pub struct Trial {
    /// The kernels that it tries.
    pub algorithm: &'static str,
    /// What sets it apart from their other cases.
    pub case: String,
    /// What it computes in. The accelerator has only integers, and leaves this at its default.
    pub precision: Precision,
    /// The relative L2 error against the reference, or why there is none.
    pub error: Result<f64, Error>,
    /// The most that the error may be.
    pub tolerance: f64,
}

impl Trial {
    /// Whether the error is within the tolerance.
    pub fn passed(&self) -> bool {
        self.error.as_ref().is_ok_and(|&error| error <= self.tolerance)
    }
}
