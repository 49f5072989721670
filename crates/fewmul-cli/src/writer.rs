//! Writes a command's files through the library's writer, which decides what may be replaced.

use std::{io::Write, path::Path};

pub use fewmul::internal::Content;

use crate::{Error, Result, signals};

/// The rule for files whose names the caller has vetted: they replace anything but a model.
pub const fn any_name(noun: &'static str) -> Content {
    Content { noun, owns_start: |_| false, owns_extension: |_| true }
}

pub struct Writer(fewmul::internal::Writer);

impl Writer {
    /// A writer for one kind of file. It will replace none of `inputs`.
    pub fn new<'a>(content: Content, inputs: impl IntoIterator<Item = &'a Path>) -> Self {
        Self(fewmul::internal::Writer::new(content, inputs))
    }

    pub fn is_input(&self, path: &Path) -> bool {
        self.0.is_input(path)
    }

    /// Fails now on what [`Self::write`] would refuse after the work is done.
    pub fn check_file(&self, path: &Path) -> Result<()> {
        self.0.check(path).map_err(|cause| Error::write(path, cause))
    }

    /// Writes the file whole or not at all, even on Ctrl-C.
    pub fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        signals::deferred(|| self.0.write(path, |mut file| file.write_all(bytes)))
            .map_err(|cause| Error::write(path, cause))
    }
}
