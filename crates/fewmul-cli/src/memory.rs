//! `--memory-limit`. The library applies it to the model, and this module to input files.

use crate::{error::Cause, text};

/// `None` if the user has set no limit.
#[derive(Clone, Copy)]
pub struct MemoryLimit(pub Option<usize>);

impl MemoryLimit {
    /// Call it before allocating: a small compressed file can hold a huge picture or array.
    pub fn admit(self, bytes: usize) -> Result<(), Cause> {
        match self.0 {
            Some(limit) if bytes > limit => {
                let (needed, limit) = (text::bytes(bytes), text::bytes(limit));
                Err(format!("it needs {needed}, which is over the memory limit of {limit}").into())
            }
            _ => Ok(()),
        }
    }
}
