//! Opens and reads the files of devices, with errors that name them.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use fewmul_compiler::DeviceError;

use crate::device::Outcome;

pub fn invalid(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem)
}

pub fn unavailable(path: &Path, cause: io::Error) -> DeviceError {
    DeviceError::Unavailable(format!("cannot use '{}': {cause}", path.display()))
}

pub fn open(path: &Path) -> Outcome<File> {
    File::options().read(true).write(true).open(path).map_err(|cause| unavailable(path, cause))
}

pub fn number(path: &Path) -> Outcome<u64> {
    let parse = |text: String| match text.trim().strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).map_err(io::Error::other),
        None => text.trim().parse().map_err(io::Error::other),
    };
    fs::read_to_string(path).and_then(parse).map_err(|cause| unavailable(path, cause))
}
