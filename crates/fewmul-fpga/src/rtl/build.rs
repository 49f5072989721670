//! Builds the harness with Verilator, once for each core.

use std::{fs, io, path::PathBuf};

use fewmul_compiler::{DeviceError, cache_folder};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::{sources, verilator::Verilator};
use crate::{Architecture, device::Outcome, file_lock::Unlocking};

/// The lines of a failed build's output that the error has.
const LAST_LINES: usize = 12;
const FLAGS: &str = "--cc --exe --build -j 0 -O3 --x-assign fast --x-initial unique --no-timing -Wno-fatal \
    --top-module fewmul_core -o harness sim/harness.cpp -MAKEFLAGS OPT_FAST=-O1";

/// The built harness. Unless it is cached, it lies in a temporary folder that goes with this value.
pub struct Built {
    pub path: PathBuf,
    _folder: Option<TempDir>,
}

pub fn harness(architecture: &Architecture) -> Outcome<Built> {
    let mut files = sources::modules(architecture);
    files.extend(sources::owned(sources::HARNESS));
    let verilator = Verilator::find()?;
    let mut hash = Sha256::new().chain_update(&verilator.version).chain_update(FLAGS);
    // A file's first line is a comment, which may have the architecture's name.
    files.iter().flat_map(|(_, text)| text.lines().skip(1)).for_each(|line| hash.update(line));
    let name: String = hash.finalize().iter().take(16).map(|byte| format!("{byte:02x}")).collect();

    let cached = cache_folder("cores").filter(|folder| fs::create_dir_all(folder).is_ok());
    let cached = cached.map(|folder| folder.join(name));
    // Others who want the same core wait for this build.
    let lock = cached.as_ref().and_then(|path| fs::File::create(path.with_extension("lock")).ok());
    let lock = lock.map(Unlocking::from);
    _ = lock.as_ref().map(|own| own.file.lock());
    if let Some(path) = cached.clone().filter(|path| path.is_file()) {
        return Ok(Built { path, _folder: None });
    }
    verilator.check_tools()?;
    let failed = |cause: io::Error| DeviceError::Failed(format!("cannot build the core: {cause}"));
    let folder = build(&verilator, &files).map_err(failed)?;
    let path = folder.path().join("obj_dir/harness");
    let keep = |cached: &PathBuf| {
        let partial = cached.with_extension("partial");
        // Without the sync, a power cut could leave the name without its content.
        let copied = fs::copy(&path, &partial).and_then(|_| fs::File::open(&partial)?.sync_all());
        copied.and_then(|()| fs::rename(partial, cached)).is_ok()
    };
    Ok(match cached.filter(keep) {
        Some(path) => Built { path, _folder: None },
        None => Built { path, _folder: Some(folder) },
    })
}

fn build(verilator: &Verilator, files: &[(&str, String)]) -> io::Result<TempDir> {
    let folder = tempfile::tempdir()?;
    fs::create_dir(folder.path().join("sim"))?;
    files.iter().try_for_each(|(name, text)| fs::write(folder.path().join(name), text))?;
    let mut command = verilator.command();
    command.args(FLAGS.split_whitespace()).args(["-f", sources::LIST]).current_dir(&folder);
    let output = command.env_remove("MAKEFLAGS").output()?;
    if output.status.success() {
        return Ok(folder);
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let lines = Vec::from_iter(said.lines());
    let last = lines[lines.len().saturating_sub(LAST_LINES)..].join("\n");
    Err(io::Error::other(format!("Verilator has failed:\n{last}")))
}
