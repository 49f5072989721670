//! Writes a command's files through the library's writer, which decides what may be replaced.

use std::{io::Write, path::Path};

pub use fewmul::internal::Content;

use crate::{
    error::{Error, Result},
    signals,
};

/// For files whose names have been vetted already. They replace anything but a model.
pub const fn any_name(noun: &'static str) -> Content {
    Content { noun, owns_start: |_| false, owns_extension: |_| true }
}

pub struct Writer(fewmul::internal::Writer);

impl Writer {
    /// None of `inputs` will be replaced.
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

    pub fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        signals::deferred(|| self.0.write(path, |mut file| file.write_all(bytes)))
            .map_err(|cause| Error::write(path, cause))
    }
}
