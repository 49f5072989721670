//! Writes a session to a compiled file.

use std::{
    fs::{self, File},
    io::{self, BufWriter},
    path::Path,
};

use fewmul_format::{Compiled, Failure, is_compiled};

use crate::{
    Error, Session, choices,
    load::first_bytes,
    whole_file::{check_folder, write_whole},
};

impl Session {
    /// Writes the optimised graph, its weights, and the choices for the shapes that are planned so
    /// far, to one file that [`Self::open`] loads on any machine.
    ///
    /// The file appears whole or not at all. It never replaces the session's model, and replaces
    /// another file only if that is a compiled one, is empty, or ends in `.fewmul`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        check_save_path(path, self.file.as_deref())?;
        let write = |file: &File| {
            fewmul_format::write(BufWriter::new(file), self.compiled())?;
            // Otherwise a power cut could leave the name without its content.
            Ok(file.sync_all()?)
        };
        write_whole(path, write).map_err(|failure| write_error(path, failure))
    }

    /// The content of the file that [`Self::save`] would write, for [`Self::from_bytes`].
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        fewmul_format::write(&mut bytes, self.compiled())
            .map_err(|failure| write_error(Path::new("memory"), failure))?;
        Ok(bytes)
    }

    fn compiled(&self) -> Compiled {
        Compiled {
            model: self.model.clone(),
            is_rewritten: self.is_rewritten,
            choices: choices::gather(&self.planner, &self.stages),
        }
    }
}

fn write_error(path: &Path, failure: Failure) -> Error {
    match failure {
        Failure::Stopped(fault) => fewmul_compiler::Failure::Plan(fault).into(),
        Failure::Io(cause) => Error::Write { path: path.into(), cause },
        other => Error::Write { path: path.into(), cause: io::Error::other(other) },
    }
}

/// Fails where [`Session::save`] would refuse `path` for a session of the file `model`. Call it before
/// a long tuning.
pub fn check_save_path(path: &Path, model: Option<&Path>) -> Result<(), Error> {
    let failed = |cause| Error::Write { path: path.into(), cause };
    let refuse = |reason| Err(failed(io::Error::new(io::ErrorKind::AlreadyExists, reason)));
    let Ok(existing) = fs::metadata(path) else {
        return check_folder(path).map_err(failed);
    };
    let real = path.canonicalize().ok();
    if real.is_some() && real == model.and_then(|model| model.canonicalize().ok()) {
        return refuse("it is the model itself; choose another name");
    }
    if !existing.is_file() {
        return refuse("it is a folder or a device; name a file");
    }
    // Any other file might be a model, or hold one's weights.
    let start = File::open(path).and_then(|mut file| first_bytes(&mut file)).map_err(failed)?;
    match start.is_empty() || is_compiled(&start) || path.extension().is_some_and(|e| e == "fewmul")
    {
        true => Ok(()),
        false => refuse("it exists and is not a compiled file; choose another name"),
    }
}
