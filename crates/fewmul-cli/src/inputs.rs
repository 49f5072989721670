//! Turns the `INPUT` arguments into jobs.
//!
//! Each file without a name, and each file of a folder, is a job. `NAME=FILE` is part of every job.

use std::{
    fmt::Display,
    fs,
    path::{Path, PathBuf},
};

use crate::{Error, Result, folder, model::Model};

/// A file, and the input that the user named for it.
#[derive(Clone)]
pub struct Source {
    pub input: Option<String>,
    pub path: PathBuf,
}

/// The files for one run of the model: its own first, and then those that all jobs share.
pub struct Job(pub Vec<Source>);

/// The jobs for these arguments. With no arguments there is one job, without files.
pub fn jobs(arguments: &[PathBuf], model: &Model) -> Result<Vec<Job>> {
    let (mut own, mut shared) = (Vec::new(), Vec::new());
    for argument in arguments {
        let Source { input, path } = parse_source(argument, model)?;
        let is_folder = path.is_dir();
        for path in if is_folder { folder::list_folder(&path)? } else { vec![path] } {
            let stored = if input.is_none() { stored_name(&path, model) } else { None };
            let is_shared = stored.is_some() || (input.is_some() && !is_folder);
            let source = Source { input: input.clone().or(stored), path };
            if is_shared { shared.push(source) } else { own.push(source) }
        }
    }
    if own.is_empty() {
        return Ok(vec![Job(shared)]);
    }
    Ok(own.into_iter().map(|source| Job([&[source], &shared[..]].concat())).collect())
}

fn parse_source(argument: &Path, model: &Model) -> Result<Source> {
    // A file may have `=` in its name too.
    let named = argument.to_str().and_then(|text| text.split_once('='));
    let Some((name, path)) = named.filter(|_| !argument.exists()) else {
        return Ok(Source { input: None, path: argument.into() });
    };
    Ok(Source { input: Some(model.port(name)?.name.clone()), path: path.into() })
}

/// Which weight, or which of several inputs, a `.pb` file says it is for. A bad file is reported
/// when it is loaded.
fn stored_name(path: &Path, model: &Model) -> Option<String> {
    let (inputs, weights) = (model.session.inputs(), model.session.overridable_inputs());
    if !folder::is_pb(path) || inputs.len() + weights.len() < 2 {
        return None;
    }
    let (name, _) = fewmul::read_onnx_tensor(fs::read(path).ok()?).ok()?;
    // Each file for a lone input is a job of its own.
    let is_lone = matches!(inputs, [only] if only.name == name);
    (model.port(&name).is_ok() && !is_lone).then_some(name)
}

impl Job {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|source| source.path.as_path())
    }

    /// The file that messages and results are named after.
    pub fn path(&self) -> Option<&Path> {
        self.paths().next()
    }

    pub fn name(&self) -> impl Display {
        self.path().unwrap_or(Path::new("")).display()
    }

    /// Puts the file at fault in front of an error from the library.
    pub fn blame(&self, error: fewmul::Error) -> Error {
        let culprit = match &error {
            fewmul::Error::Input { name, .. } => self.source_named(name).or(self.0.first()),
            _ => self.0.first(),
        };
        match culprit {
            Some(source) => Error::unsuitable(&source.path, error),
            None => error.into(),
        }
    }

    pub fn source_named(&self, input: &str) -> Option<&Source> {
        self.0.iter().find(|source| source.input.as_deref() == Some(input))
    }
}
