//! Why a tensor, an operator or a graph is not valid.

use crate::DType;

/// Why an operator or a tensor is not valid.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// Sizes that do not fit together.
    #[error("{0}")]
    Shape(String),
    /// A value that the operator does not define a result for.
    #[error("{0}")]
    Value(String),
    /// The wrong element type.
    #[error("expected {expected} elements, found {found}")]
    ElementType {
        /// The type that is needed.
        expected: DType,
        /// The type that was given.
        found: DType,
    },
    /// It is valid, but fewmul does not run it, whatever its sizes are.
    #[error("{0}")]
    Unsupported(String),
    /// The graph is wired wrongly.
    #[error("{0}")]
    Structure(String),
    /// It would take more memory than the limit.
    #[error("it needs {}", crate::size::over_limit(*needed, *limit))]
    Memory {
        /// The bytes that are needed at least.
        needed: usize,
        /// The memory limit in bytes.
        limit: usize,
    },
    /// The caller has asked to stop.
    #[error("interrupted")]
    Interrupted,
}

/// A [`Fault`] tied to the node that has it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("node '{node}' ({op}): {fault}")]
#[non_exhaustive]
pub struct GraphError {
    /// The node's name in the model.
    pub node: String,
    /// The operator's name.
    pub op: &'static str,
    /// What is wrong.
    pub fault: Fault,
}

/// Returns the named kind of [`Fault`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Fault::$kind(format!($($message)+)));
        }
    };
}
pub(crate) use require;
