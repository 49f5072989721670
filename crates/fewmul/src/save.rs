//! Writes a session to a compiled file.

use std::{
    fs::File,
    io::{self, BufWriter},
    path::Path,
};

use fewmul_format::{Compiled, Failure};

use crate::{
    Error, Session, choices,
    whole_file::{Content, Writer},
};

impl Session {
    /// Writes the optimised graph, its weights, and the choices for the shapes that are planned so
    /// far, to one file that [`Self::open`] loads on any machine.
    ///
    /// The file appears whole or not at all. It replaces another only if that is a compiled one, is
    /// empty, or ends in `.fewmul`, and then keeps its mode. It never replaces the session's own
    /// file, an ONNX model or a read-only file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        let write = |file: &File| {
            fewmul_format::write(BufWriter::new(file), self.compiled())?;
            // Otherwise a power cut could leave the name without its content.
            Ok(file.sync_all()?)
        };
        let writer = Writer::new(Content::COMPILED, self.files());
        writer.write(path, write).map_err(|failure| write_error(path, failure))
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
