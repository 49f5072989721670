//! Why a compiled file could not be read or written.

use std::io;

use fewmul_ir::Fault;

use crate::VERSION;

/// What is wrong with a compiled file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FormatError {
    /// It ends too soon.
    #[error("the compiled file is truncated; copy it or compile it again")]
    Truncated,
    /// Its bytes are not those that were written.
    #[error("the compiled file is damaged ({0}); copy it or compile it again")]
    Damaged(&'static str),
    /// A later release has written it.
    #[error(
        "the compiled file has format version {version}, which is newer than this fewmul's {VERSION}; \
         upgrade fewmul, or compile the model again"
    )]
    Newer {
        /// The file's version.
        version: u32,
    },
    /// Its checksums are right, but what it says is not a model, or is over the limits.
    #[error("invalid compiled file: {0}")]
    Invalid(String),
}

/// Why a file could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// Its content is at fault.
    #[error(transparent)]
    Format(#[from] FormatError),
    /// The system has refused.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The memory limit, or the caller, has stopped the job.
    #[error(transparent)]
    Stopped(#[from] Fault),
    /// An allocation of this many bytes failed.
    #[error("could not allocate {}", fewmul_ir::size::format(*.0))]
    OutOfMemory(usize),
}

pub(crate) fn invalid(problem: impl ToString) -> FormatError {
    FormatError::Invalid(problem.to_string())
}
