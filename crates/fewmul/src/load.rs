//! Reads a model from an ONNX file or a compiled one, which are told apart by their first bytes.

use std::{
    fs::File,
    io::{self, BufReader, Read},
    path::Path,
};

use fewmul_compiler::Failure;
use fewmul_format::{Compiled, MAGIC, is_compiled};
use fewmul_ir::Budget;
use fewmul_onnx::{ImportError, Imported, InMemory};

use crate::Error;

/// Protobuf's limit. Larger models keep their weights in other files.
const MAX_ONNX_BYTES: u64 = 2 << 30;

/// What a file held.
pub enum Source {
    Onnx(Imported),
    Compiled(Compiled),
}

/// What a file held, before ONNX is imported.
pub enum Content {
    Onnx(Vec<u8>),
    Compiled(Box<Compiled>),
}

impl Content {
    /// `path` is where it was read.
    pub fn import(self, path: &Path, budget: &mut Budget) -> Result<Source, Error> {
        match self {
            Self::Onnx(bytes) => onnx(bytes, Some(path), budget),
            Self::Compiled(compiled) => Ok(Source::Compiled(*compiled)),
        }
    }
}

pub fn from_path(path: &Path, budget: &mut Budget) -> Result<Source, Error> {
    read(path, budget)?.import(path, budget)
}

pub fn read(path: &Path, budget: &mut Budget) -> Result<Content, Error> {
    let failed = |cause| Error::Read { path: path.into(), cause };
    let mut file = File::open(path).map_err(failed)?;
    let mut bytes = Vec::new();
    (&mut file).take(MAGIC.len() as u64).read_to_end(&mut bytes).map_err(failed)?;
    if is_compiled(&bytes) {
        let content = compiled(bytes.chain(BufReader::new(file)), Some(path), budget)?;
        return Ok(Content::Compiled(Box::new(content)));
    }

    let too_large = || failed(io::Error::other("it is over the limit of 2 GiB for an ONNX file"));
    let size = file.metadata().map_err(failed)?.len();
    if size > MAX_ONNX_BYTES {
        return Err(too_large());
    }
    budget.allow(size as usize).map_err(Failure::Plan)?;
    bytes.reserve_exact((size as usize).saturating_sub(bytes.len()));
    // A pipe has no size to go by.
    file.take(MAX_ONNX_BYTES).read_to_end(&mut bytes).map_err(failed)?;
    if bytes.len() as u64 > MAX_ONNX_BYTES {
        return Err(too_large());
    }
    Ok(Content::Onnx(bytes))
}

pub fn from_bytes(
    bytes: impl AsRef<[u8]> + Into<Vec<u8>>,
    budget: &mut Budget,
) -> Result<Source, Error> {
    match is_compiled(bytes.as_ref()) {
        true => compiled(bytes.as_ref(), None, budget).map(Source::Compiled),
        false => onnx(bytes.into(), None, budget),
    }
}

fn onnx(bytes: Vec<u8>, path: Option<&Path>, budget: &mut Budget) -> Result<Source, Error> {
    imported(fewmul_onnx::import(bytes, path, budget), path)
}

pub fn from_memory(model: &InMemory, budget: &mut Budget) -> Result<Source, Error> {
    imported(model.import(budget), None)
}

fn imported(outcome: Result<Imported, ImportError>, path: Option<&Path>) -> Result<Source, Error> {
    outcome.map(Source::Onnx).map_err(|cause| match cause {
        ImportError::Interrupted => Error::Interrupted,
        ImportError::Memory(fault) => Failure::Plan(fault).into(),
        cause => Error::Model { path: path.map(Path::to_path_buf), cause },
    })
}

fn compiled(
    source: impl Read,
    path: Option<&Path>,
    budget: &mut Budget,
) -> Result<Compiled, Error> {
    use fewmul_format::Failure::*;
    let path = path.map(Path::to_path_buf);
    fewmul_format::read(source, budget).map_err(|failure| match failure {
        Format(cause) => Error::Compiled { path, cause },
        Io(cause) => Error::Read { path: path.unwrap_or_default(), cause },
        Stopped(fault) => Failure::Plan(fault).into(),
        OutOfMemory(bytes) => Error::OutOfMemory { bytes },
    })
}
