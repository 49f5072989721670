//! The command's errors and their exit statuses.

use std::{fmt::Display, io, path::Path};

use fewmul::ImportError;

use crate::text::printable;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a command failed. Each message is complete.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The arguments do not fit the model or each other.
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Engine(fewmul::Error),
    #[error("cannot write to standard output: {0}")]
    Stdout(io::Error),
    /// A file cannot be read, written or used, or a check has failed.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub fn read(path: &Path, cause: impl Display) -> Self {
        Self::Failed(format!("cannot read '{}': {cause}", path.display()))
    }

    pub fn write(path: &Path, cause: impl Display) -> Self {
        Self::Failed(format!("cannot write '{}': {cause}", path.display()))
    }

    /// The file was read, but the model cannot run on it.
    pub fn unsuitable(path: &Path, cause: impl Display) -> Self {
        Self::Failed(format!("'{}': {cause}", path.display()))
    }

    /// The message, cut at line breaks of its own: those of a list, an excerpt of a TOML file, or a
    /// compiler's log. In any other message, a line break comes from a name.
    pub fn lines(&self) -> Vec<String> {
        use fewmul::Error::{Device, Model, Option};
        let message = self.to_string();
        match self {
            Self::Engine(
                Model { cause: ImportError::Unsupported(_), .. } | Option(_) | Device(_),
            ) => message.lines().map(str::to_owned).collect(),
            _ => vec![message],
        }
    }

    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Usage(_) | Self::Engine(fewmul::Error::Option(_)) => 2,
            _ => 1,
        }
    }
}

impl From<fewmul::Error> for Error {
    fn from(mut error: fewmul::Error) -> Self {
        // This message keeps its line breaks, so those within the names in it are escaped now.
        if let fewmul::Error::Model { cause: ImportError::Unsupported(parts), .. } = &mut error {
            for part in parts {
                (part.subject, part.reason) = (printable(&part.subject), printable(&part.reason));
            }
        }
        Self::Engine(error)
    }
}

/// Why some bytes or values could not be converted. The caller knows which file they belong to.
pub type Cause = Box<dyn std::error::Error>;
