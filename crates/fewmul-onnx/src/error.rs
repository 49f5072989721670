//! Why a model, or one part of it, could not be imported.

use std::{collections::HashMap, fmt, io, path::PathBuf};

use fewmul_ir::{Fault, GraphError};

/// A result whose error is an [`ImportError`] unless it names another.
pub(crate) type Result<T, E = ImportError> = std::result::Result<T, E>;

/// Why a model could not be imported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ImportError {
    /// The bytes are something else, or are cut short.
    #[error("not an ONNX model, or a damaged one ({0})")]
    NotOnnx(String),
    /// The model is valid, but uses what fewmul does not run.
    #[error("the model uses what fewmul does not support:{}", list(.0))]
    Unsupported(Vec<Unsupported>),
    /// The model breaks ONNX's rules.
    #[error("invalid model: {0}")]
    Invalid(String),
    /// The model is larger than fewmul's limits.
    #[error("{0}")]
    Limit(String),
    /// Its weights are over the memory limit.
    #[error(transparent)]
    Memory(Fault),
    /// The caller has asked to stop.
    #[error("interrupted")]
    Interrupted,
    /// A node has the wrong operands.
    #[error("invalid model: {0}")]
    Graph(#[from] GraphError),
    /// A file of external weights could not be read.
    #[error("cannot read the weights file '{}': {cause}", path.display())]
    WeightsFile {
        /// Where the file was looked for.
        path: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
}

/// One part of a model that fewmul does not run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Unsupported {
    /// Which part, as in `node 'up1' (Resize, opset 13)`.
    pub subject: String,
    /// What about it is not supported.
    pub reason: String,
    /// The operator, with its domain, if the part is a node.
    pub operator: Option<String>,
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.subject, self.reason)
    }
}

/// One line for each operator, and one for each reason that other parts have.
fn list(parts: &[Unsupported]) -> String {
    const MOST_REASONS: usize = 4;
    let (mut kinds, mut known) = (Vec::<(&Unsupported, usize, Vec<&str>)>::new(), HashMap::new());
    for part in parts {
        let at = *known.entry(part.operator.as_ref().ok_or(&part.reason)).or_insert(kinds.len());
        if at == kinds.len() {
            kinds.push((part, 0, Vec::new()));
        }
        let (_, count, reasons) = &mut kinds[at];
        *count += 1;
        if reasons.len() < MOST_REASONS && !reasons.contains(&&*part.reason) {
            reasons.push(&part.reason);
        }
    }
    let line = |(first, count, reasons): (&Unsupported, usize, Vec<&str>)| {
        let noun = if first.operator.is_some() { "nodes" } else { "parts" };
        let all = if count > 1 { format!("{count} {noun} like ") } else { String::new() };
        format!("\n  {all}{}: {}", first.subject, reasons.join("; "))
    };
    kinds.into_iter().map(line).collect()
}

/// Why one node or tensor was not imported. The caller knows which it was.
#[derive(Debug)]
pub(crate) enum Refusal {
    Unsupported(String),
    Invalid(String),
    WeightsFile(PathBuf, io::Error),
}

impl Refusal {
    pub fn about(self, subject: String) -> ImportError {
        match self {
            Self::Unsupported(what) => ImportError::Unsupported(vec![Unsupported {
                subject,
                reason: format!("{what} is not supported"),
                operator: None,
            }]),
            Self::Invalid(why) => ImportError::Invalid(format!("{subject}: {why}")),
            Self::WeightsFile(path, cause) => ImportError::WeightsFile { path, cause },
        }
    }
}
