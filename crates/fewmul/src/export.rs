//! Writes a session's rewritten graph as ONNX.

use std::{fs::File, io::Write, path::Path};

use fewmul_ir::Model;

use crate::{
    Error, Session,
    whole_file::{Content, Writer},
};

/// Writes the graph that `session` runs to `path`, whole or not at all. It replaces no model but one that
/// fewmul has written, and never the session's own. Overridable weights become plain ones.
pub fn save_onnx(session: &Session, path: &Path) -> Result<(), Error> {
    let failed = |cause| Error::Write { path: path.into(), cause };
    let writer = Writer::new(Content::ONNX, session.files());
    writer.check(path).map_err(failed)?;
    let graph = match session.is_rewritten {
        true => session.model.graph.clone(),
        false => session.planner.rewrite(&session.model.graph)?,
    };
    let bytes = fewmul_onnx::export(&Model { graph, ..session.model.clone() })?;
    writer.write(path, |mut file: &File| file.write_all(&bytes)).map_err(failed)
}
