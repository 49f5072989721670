//! Compiled kernels on disk. It is only a cache: whatever goes wrong with it costs a compilation.

use std::{
    cmp::Reverse,
    fs,
    io::{self, Write},
    path::PathBuf,
};

use sha2::{Digest, Sha256};

use super::Toolchain;
use crate::{Outcome, Target};

/// Beyond this, the oldest files go.
const MOST_BYTES: u64 = 1 << 30;
const ENDING: &str = "kernel";
const DIGEST_BYTES: usize = 32;

/// A folder with a file for each kernel, which is named by a hash of all that went into it.
pub struct Cache {
    folder: Option<PathBuf>,
}

impl Cache {
    /// The one that all of a user's processes share.
    pub fn of_user() -> Self {
        Self::new(fewmul_compiler::cache_folder("kernels"))
    }

    /// Without a folder, nothing is kept.
    pub fn new(folder: Option<PathBuf>) -> Self {
        let cache = Self { folder };
        _ = cache.shrink_to(MOST_BYTES);
        cache
    }

    /// What `toolchain` makes of `source`.
    pub(crate) fn compile(
        &self,
        toolchain: &dyn Toolchain,
        source: &str,
        target: &Target,
    ) -> Outcome<Vec<u8>> {
        let key = Sha256::digest([&toolchain.identity(), &target.name, source].join("\0"));
        let name = key.iter().map(|byte| format!("{byte:02x}")).collect::<String>() + "." + ENDING;
        if let Some(image) = self.read(&name) {
            return Ok(image);
        }
        let image = toolchain.compile(source, target)?;
        _ = self.write(&name, &image);
        Ok(image)
    }

    /// A file starts with a hash of its name and the rest, since a driver would run a damaged kernel.
    fn read(&self, name: &str) -> Option<Vec<u8>> {
        let content = fs::read(self.folder.as_ref()?.join(name)).ok()?;
        let (digest, image) = content.split_at_checked(DIGEST_BYTES)?;
        (digest == seal(name, image)).then(|| image.to_vec())
    }

    fn write(&self, name: &str, image: &[u8]) -> io::Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&[&seal(name, image), image].concat())?;
        file.persist(folder.join(name))?;
        Ok(())
    }

    fn shrink_to(&self, mut room: u64) -> io::Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let mut files = Vec::new();
        for path in fs::read_dir(folder)?.flatten().map(|entry| entry.path()) {
            if path.extension().is_some_and(|ending| ending == ENDING) {
                let metadata = path.metadata()?;
                files.push((Reverse(metadata.modified()?), metadata.len(), path));
            }
        }
        files.sort();
        for (_, bytes, path) in files {
            match room.checked_sub(bytes) {
                Some(left) => room = left,
                None => fs::remove_file(path)?,
            }
        }
        Ok(())
    }
}

fn seal(name: &str, image: &[u8]) -> [u8; DIGEST_BYTES] {
    Sha256::new().chain_update(name).chain_update(image).finalize().into()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    /// Its image is the source, and it counts its calls.
    #[derive(Default)]
    struct Echo(AtomicUsize);

    impl crate::toolchain::Sealed for Echo {}

    impl Toolchain for Echo {
        fn identity(&self) -> String {
            String::new()
        }

        fn platform(&self) -> &'static [&'static str] {
            &[]
        }

        fn compile(&self, source: &str, _: &Target) -> Outcome<Vec<u8>> {
            self.0.fetch_add(1, Relaxed);
            Ok(source.into())
        }
    }

    #[test]
    fn a_kernel_is_compiled_again_only_if_its_file_is_damaged_or_gone() {
        let (folder, echo) = (tempfile::tempdir().unwrap(), Echo::default());
        let cache = Cache::new(Some(folder.path().into()));
        let calls_after = |target| {
            let target = Target::named(target).unwrap();
            assert_eq!(cache.compile(&echo, "text", &target).unwrap(), b"text");
            echo.0.load(Relaxed)
        };
        assert_eq!([calls_after("sm_90"), calls_after("sm_90")], [1, 1]);

        let file = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
        fs::write(&file, &fs::read(&file).unwrap()[..DIGEST_BYTES + 3]).unwrap();
        assert_eq!([calls_after("sm_90"), calls_after("sm_90"), calls_after("sm_80")], [2, 2, 3]);

        fs::write(folder.path().join("notes.txt"), "not ours").unwrap();
        cache.shrink_to(40).unwrap();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
        assert!(folder.path().join("notes.txt").exists());
    }

    #[test]
    fn a_folder_that_cannot_be_made_does_no_harm() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache::new(Some(file.path().join("kernels")));
        let target = Target::named("sm_90").unwrap();
        assert_eq!(cache.compile(&Echo::default(), "text", &target).unwrap(), b"text");
    }
}
