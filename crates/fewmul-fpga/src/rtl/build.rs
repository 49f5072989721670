//! Builds the harness with Verilator, once for each core.

use std::{
    env,
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
    process::Command,
};

use fewmul_compiler::{DeviceError, cache_folder};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::{HARNESS, LIST, modules, owned};
use crate::{Architecture, device::Outcome, file_lock::Unlocking};

const VARIABLE: &str = "FEWMUL_VERILATOR";
/// The lines of a failed build's output that the error has.
const LAST_LINES: usize = 12;
const FLAGS: &str = "--cc --exe --build -j 0 -O3 --x-assign fast --x-initial unique --no-timing -Wno-fatal \
    --top-module fewmul_core -o harness sim/harness.cpp -MAKEFLAGS OPT_FAST=-O1";

/// A program, which may lie in a folder that goes with this value.
pub struct Built {
    pub path: PathBuf,
    _folder: Option<TempDir>,
}

fn verilator() -> Command {
    let named = env::var_os(VARIABLE).filter(|name| !name.is_empty());
    let path = PathBuf::from(named.unwrap_or_else(|| "verilator".into()));
    let Some(path) =
        path.parent().filter(|own| *own != Path::new("")).and(std::path::absolute(&path).ok())
    else {
        return Command::new(path);
    };
    // One from a conda environment calls the compiler beside it, whether that is activated or not.
    let others = env::var_os("PATH").unwrap_or_default();
    let folders = path.parent().map(Path::to_owned).into_iter().chain(env::split_paths(&others));
    let mut command = Command::new(&path);
    command.env("PATH", env::join_paths(folders).unwrap_or_else(|_| OsString::from(&others)));
    command
}

/// What the installed Verilator calls itself, or how to get one.
pub fn verilator_version() -> Outcome<String> {
    let output =
        verilator().arg("--version").output().ok().filter(|output| output.status.success());
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
    let words = text.map(|text| Vec::from_iter(text.split_whitespace().take(2)).join(" "));
    words.filter(|words| words.starts_with("Verilator") && !words.starts_with("Verilator 4")).ok_or_else(|| {
        DeviceError::Unavailable(format!(
            "fpga-rtl needs Verilator 5, make and a C++ compiler; install them, or set {VARIABLE} to its path"
        ))
    })
}

pub fn harness(architecture: &Architecture) -> Outcome<Built> {
    let mut files = modules(architecture);
    files.extend(owned(HARNESS));
    let mut hash = Sha256::new().chain_update(verilator_version()?).chain_update(FLAGS);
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
    let failed = |cause: io::Error| DeviceError::Failed(format!("cannot build the core: {cause}"));
    let folder = build(&files).map_err(failed)?;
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

fn build(files: &[(&str, String)]) -> io::Result<TempDir> {
    let folder = tempfile::tempdir()?;
    fs::create_dir(folder.path().join("sim"))?;
    files.iter().try_for_each(|(name, text)| fs::write(folder.path().join(name), text))?;
    let mut command = verilator();
    command.args(FLAGS.split_whitespace()).args(["-f", LIST]).current_dir(&folder);
    let output = command.env_remove("MAKEFLAGS").output()?;
    if output.status.success() {
        return Ok(folder);
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let lines = Vec::from_iter(said.lines());
    let last = lines[lines.len().saturating_sub(LAST_LINES)..].join("\n");
    Err(io::Error::other(format!("Verilator has failed:\n{last}")))
}
