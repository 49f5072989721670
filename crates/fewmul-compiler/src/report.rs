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
    /// The shape of its result.
    pub shape: Vec<usize>,
    /// Where it runs.
    pub device: String,
    /// How it runs. The name starts with the algorithm's family, such as `winograd` or `direct`.
    pub algorithm: String,
    /// The scratch memory that it needs while it runs.
    pub workspace_bytes: usize,
    /// The size of its weights in the form that it reads them.
    pub weight_bytes: usize,
    /// The cost model's estimate, which is no measurement. The reference has none.
    pub estimated_seconds: Option<f64>,
    /// What else was considered.
    pub declined: Vec<Alternative>,
}
