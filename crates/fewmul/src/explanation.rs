//! The report on a session's plan, to which each of its devices adds.

use fewmul_compiler::StepReport;
use serde::Serialize;

use crate::SavedChoices;

/// How a session runs its model.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The steps, in order.
    pub steps: Vec<StepReport>,
    /// The size of the weights in the form that the steps read them.
    pub weight_bytes: usize,
    /// The memory that a run works in: activations and scratch.
    pub arena_bytes: usize,
    /// The threads that share the work.
    pub threads: usize,
    /// The CPU's vector level, such as `avx2`, if the CPU's kernels are used.
    pub vector_level: Option<String>,
    /// The GPU's name, target and precision, if there is one.
    pub gpu: Option<String>,
    /// The FPGA accelerator's architecture, if there is one.
    pub accelerator: Option<String>,
    /// The nodes that have no plan yet, because their shapes are not known.
    pub unplanned_nodes: Vec<String>,
    /// Whether timing has chosen any of the steps, in this session or for its compiled file.
    pub tuned: bool,
    /// What became of the file's choices, if the model came from a compiled file.
    pub saved_choices: Option<SavedChoices>,
}
