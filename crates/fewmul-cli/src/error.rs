use std::{
    fmt::Display,
    io,
    path::{Path, PathBuf},
};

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
    #[error("cannot read '{}': {cause}", path.display())]
    Read { path: PathBuf, cause: String },
    #[error("cannot write '{}': {cause}", path.display())]
    Write { path: PathBuf, cause: String },
    /// The file was read, but the model cannot run on it.
    #[error("'{}': {cause}", path.display())]
    Unsuitable { path: PathBuf, cause: String },
    #[error("the model's metadata has {key}='{value}': {cause}")]
    Metadata { key: String, value: String, cause: String },
    #[error("cannot write to standard output: {0}")]
    Stdout(io::Error),
    /// The work was done, and the outcome is bad.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub fn read(path: &Path, cause: impl Display) -> Self {
        Self::Read { path: path.into(), cause: cause.to_string() }
    }

    pub fn write(path: &Path, cause: impl Display) -> Self {
        Self::Write { path: path.into(), cause: cause.to_string() }
    }

    pub fn unsuitable(path: &Path, cause: impl Display) -> Self {
        Self::Unsuitable { path: path.into(), cause: cause.to_string() }
    }

    /// Whether the message has line breaks of its own: a list, an excerpt of a TOML file, or a
    /// compiler's log. In any other, a line break comes from a name.
    pub fn has_lines(&self) -> bool {
        use fewmul::Error::{Device, Model, Option};
        matches!(
            self,
            Self::Engine(Model { cause: ImportError::Unsupported(_), .. } | Option(_) | Device(_))
        )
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
        // This list has a line for each part, so the names in it are spelt out beforehand.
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
