//! A lock on a file that ends when its holder drops it, even if that has forked.

use std::{fs::File, process};

/// A file that may be locked. Closing it would not unlock it while a forked child has its copy open.
pub struct Unlocking {
    pub file: File,
    owner: u32,
}

impl From<File> for Unlocking {
    fn from(file: File) -> Self {
        Self { file, owner: process::id() }
    }
}

impl Drop for Unlocking {
    fn drop(&mut self) {
        // A child would unlock it for its parent too.
        if process::id() == self.owner {
            _ = self.file.unlock();
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn only_the_owner_unlocks_it_and_a_copy_does_not_keep_it() {
        let other = tempfile::NamedTempFile::new().unwrap();
        let held = Unlocking::from(other.reopen().unwrap());
        held.file.lock().unwrap();
        let copy = || held.file.try_clone().unwrap();
        let _kept_by_a_child = copy();
        drop(Unlocking { file: copy(), owner: 0 });
        assert!(other.as_file().try_lock().is_err());
        drop(held);
        other.as_file().try_lock().unwrap();
    }
}
