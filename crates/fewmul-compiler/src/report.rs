//! What the compiler says about its choices.

use serde::Serialize;

/// An algorithm that was not used for a step.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Alternative {
    /// The algorithm, its family, or another device.
    pub algorithm: String,
    /// Why not.
    pub reason: String,
}

impl Alternative {
    /// Records why `algorithm` was not used.
    pub fn new(algorithm: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { algorithm: algorithm.into(), reason: reason.into() }
    }
}

/// One step of a plan: nodes that run together.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    /// The model's nodes that the step computes.
    pub nodes: Vec<String>,
    /// Its operators, after rewriting.
    pub operators: Vec<String>,
    /// The names of the tensors that it reads, constants aside. Each is an input of the model, or
    /// among the `results` of an earlier step.
    pub operands: Vec<String>,
    /// The names of the tensors that it makes.
    pub results: Vec<String>,
    /// The shape of its last result.
    pub shape: Vec<usize>,
    /// Where it runs.
    pub device: String,
    /// How it runs. The name starts with the algorithm's family, such as `winograd` or `direct`.
    pub algorithm: String,
    /// How the work is cut up.
    pub schedule: String,
    /// The tasks that the threads share.
    pub tasks: usize,
    /// The multiply-adds of its convolutions and matrix products, as the model defines them.
    pub macs: u64,
    /// The multiply-adds that it performs for them, which Winograd makes fewer.
    pub multiplications: u64,
    /// The size of its operands and results, constants aside.
    pub tensor_bytes: usize,
    /// The scratch memory that it needs while it runs.
    pub workspace_bytes: usize,
    /// The size of its weights in the form that it reads them.
    pub weight_bytes: usize,
    /// The cost model's estimate, which is no measurement. The reference has none.
    pub estimated_seconds: Option<f64>,
    /// What else was considered.
    pub declined: Vec<Alternative>,
}

/// The most that a device was measured to do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Peak {
    /// Multiply-adds on values in registers.
    pub macs_per_second: f64,
    /// Reading from main memory.
    pub bytes_per_second: f64,
}
