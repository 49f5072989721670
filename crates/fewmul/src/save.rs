//! Writes a session to a compiled file, or its rewritten graph as ONNX.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
};

use fewmul_format::{Choices, Compiled, Failure, Plan as SavedPlan};
use fewmul_ir::Model;

use crate::{
    Error, Options, Session,
    choices::{inputs_of, steps_of},
    planner::Planner,
    stages::{Stages, all_caches},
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
        let choices = gather(&self.planner, &self.stages);
        Compiled { model: self.model.clone(), is_rewritten: self.is_rewritten, choices }
    }
}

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

/// The choices of every cached plan, and those from the session's own file that are still of use.
fn gather(planner: &Planner, stages: &Stages) -> Option<Choices> {
    let hardware = planner.device().hardware()?;
    let mut plans = Vec::new();
    for cache in all_caches(stages) {
        let Some(stage) = cache.number else { continue };
        plans.extend(cache.entries().into_iter().map(|entry| SavedPlan {
            stage,
            inputs: inputs_of(&entry.key),
            tuned: entry.is_tuned,
            segments: steps_of(&entry.plan),
        }));
    }
    let earlier = planner.saved.as_ref().and_then(|saved| saved.as_ref().ok());
    let is_superseded = |old: &&SavedPlan| {
        plans.iter().any(|new| new.stage == old.stage && new.inputs == old.inputs)
    };
    let kept = earlier.iter().flat_map(|earlier| &earlier.plans).filter(|old| !is_superseded(old));
    plans.extend(kept.cloned().collect::<Vec<_>>());

    let Options { algorithm, fusion, memory_limit, .. } = planner.options;
    Some(Choices {
        hardware,
        algorithm: algorithm.unwrap_or_default().name().to_owned(),
        fusion: fusion.unwrap_or_default().name().to_owned(),
        memory_limit: memory_limit.map(|bytes| bytes as u64).or_else(|| earlier?.memory_limit),
        plans,
    })
}

fn write_error(path: &Path, failure: Failure) -> Error {
    match failure {
        Failure::Stopped(fault) => fewmul_compiler::Failure::Plan(fault).into(),
        Failure::Io(cause) => Error::Write { path: path.into(), cause },
        other => Error::Write { path: path.into(), cause: io::Error::other(other) },
    }
}
