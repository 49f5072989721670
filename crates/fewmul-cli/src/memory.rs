//! `--memory-limit`. The library applies it to the model, and this module to input files.

use fewmul::internal::size;

use crate::Cause;

/// The limit in bytes, or `None` if the user has set none.
#[derive(Clone, Copy)]
pub struct MemoryLimit(pub Option<usize>);

impl MemoryLimit {
    /// Fails if `bytes` are over the limit. A small compressed file can hold a huge picture or
    /// array, so call it before allocating.
    pub fn admit(self, bytes: usize) -> Result<(), Cause> {
        match self.0.filter(|&limit| bytes > limit) {
            Some(limit) => Err(format!("it needs {}", size::over_limit(bytes, limit)).into()),
            None => Ok(()),
        }
    }
}
