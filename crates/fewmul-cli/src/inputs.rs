//! Turns the `INPUT` arguments into jobs, and a job's files into tensors.
//!
//! Each file without a name, and each file of a folder, is a job. `NAME=FILE` is part of every job.

use std::{
    fmt::Display,
    fs,
    path::{Path, PathBuf},
};

use fewmul::Port;

use crate::{
    arrays,
    destination::Format,
    error::{Error, Result},
    model::{Feeds, Model, list_inputs},
    picture::{self, Layout, Preparation},
};

/// A file, and the input that the user named for it.
#[derive(Clone)]
struct Source {
    input: Option<String>,
    path: PathBuf,
}

/// The files for one run of the model. The job's own comes first.
pub struct Job(Vec<Source>);

/// A job's tensors.
pub struct Loaded {
    pub feeds: Feeds,
    /// How the first picture among them went in.
    pub picture: Option<Layout>,
}

/// With no arguments there is one job, without files.
pub fn jobs(arguments: &[PathBuf], model: &Model) -> Result<Vec<Job>> {
    let (mut own, mut shared) = (Vec::new(), Vec::new());
    for argument in arguments {
        let Source { input, path } = parse_source(argument, model)?;
        let is_folder = path.is_dir();
        for path in if is_folder { list_folder(&path)? } else { vec![path] } {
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
    Ok(match named.filter(|_| !argument.exists()) {
        Some((name, path)) => {
            Source { input: Some(model.port(name)?.name.clone()), path: path.into() }
        }
        None => Source { input: None, path: argument.into() },
    })
}

/// Only the extension tells, because a serialised tensor starts with no fixed bytes.
fn is_pb(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("pb"))
}

/// Which of several inputs a `.pb` file says it is for. A bad file is reported when it is loaded.
fn stored_name(path: &Path, model: &Model) -> Option<String> {
    if !is_pb(path) || model.session.inputs().len() < 2 {
        return None;
    }
    let (name, _) = fewmul::read_onnx_tensor(fs::read(path).ok()?).ok()?;
    model.port(&name).is_ok().then_some(name)
}

/// The pictures and arrays directly in `folder`, in the order of their names.
fn list_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).map_err(|cause| Error::read(folder, cause))? {
        let entry = entry.map_err(|cause| Error::read(folder, cause))?;
        let starts_with = |start: &[u8]| entry.file_name().as_encoded_bytes().starts_with(start);
        let path = entry.path();
        // ONNX's test data keeps the expected `output_0.pb` beside `input_0.pb`.
        let is_input = Format::of(&path).is_some() || (is_pb(&path) && !starts_with(b"output_"));
        // macOS leaves a hidden `._photo.jpg`, which is no picture, beside `photo.jpg`.
        if is_input && !starts_with(b".") && !path.is_dir() {
            files.push(path);
        }
    }
    if files.is_empty() {
        let problem = "the folder holds no pictures, .npy, .npz or .pb files";
        return Err(Error::unsuitable(folder, problem));
    }
    files.sort();
    Ok(files)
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

    /// Ties an error of the model to the file that it ran on.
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

    fn source_named(&self, input: &str) -> Option<&Source> {
        self.0.iter().find(|source| source.input.as_deref() == Some(input))
    }

    pub fn load(&self, model: &Model, preparation: &Preparation) -> Result<Loaded> {
        let (all, weights) = (model.session.inputs(), model.session.overridable_inputs());
        let mut loaded = Loaded { feeds: Vec::new(), picture: None };
        for source in &self.0 {
            let is_unnamed = |port: &&Port| self.source_named(&port.name).is_none();
            let (ports, optional): (Vec<_>, Vec<_>) = match &source.input {
                Some(name) => (vec![model.port(name)?], Vec::new()),
                None => (
                    all.iter().filter(is_unnamed).collect(),
                    weights.iter().filter(is_unnamed).collect(),
                ),
            };
            let Loaded { feeds, picture } =
                read(&source.path, &ports, &optional, model, preparation)?;
            loaded.feeds.extend(feeds);
            loaded.picture = loaded.picture.or(picture);
        }
        for port in all.iter().chain(weights) {
            let name = &port.name;
            let mut fed = loaded.feeds.iter().filter(|(other, _)| other == name);
            let problem = match (fed.next(), fed.next(), model.given_shape(name)) {
                (None, ..) if all.iter().any(|port| port.name == *name) => {
                    format!("has no file; {}", list_inputs(all))
                }
                (_, Some(_), _) => "has more than one file".to_owned(),
                (Some((_, tensor)), _, Some(shape)) if tensor.shape() != shape => {
                    let problem = format!("is {:?}, but --shape says {shape:?}", tensor.shape());
                    return Err(self.blame(fewmul::Error::Input { name: name.clone(), problem }));
                }
                _ => continue,
            };
            return Err(Error::Usage(format!("input '{name}' {problem}")));
        }
        Ok(loaded)
    }
}

/// Reads a tensor for each of `ports`, and for the `optional` ones that an `.npz` file holds.
///
/// But for `.pb`, the file's content says what it is, not its name.
fn read(
    path: &Path,
    ports: &[&Port],
    optional: &[&Port],
    model: &Model,
    preparation: &Preparation,
) -> Result<Loaded> {
    let bytes = fs::read(path).map_err(|cause| Error::read(path, cause))?;
    let unreadable = |cause| Error::read(path, cause);
    let memory = model.memory_limit;
    let one = |port: &Port, tensor, picture| {
        Ok(Loaded { feeds: vec![(port.name.clone(), tensor)], picture })
    };
    match ports {
        [_, ..] if bytes.starts_with(arrays::NPZ_MAGIC) => {
            let feeds = arrays::read_npz(&bytes, ports, optional, memory).map_err(unreadable)?;
            Ok(Loaded { feeds, picture: None })
        }
        [port] if bytes.starts_with(arrays::NPY_MAGIC) => {
            one(port, arrays::read_npy(&bytes[..], port, memory).map_err(unreadable)?, None)
        }
        [port] if is_pb(path) => one(port, arrays::read_pb(bytes, port).map_err(unreadable)?, None),
        [port] => {
            let pixels = picture::decode(&bytes, memory).map_err(unreadable)?;
            let layout =
                Layout::for_input(port, model.given_shape(&port.name), pixels.dimensions())?;
            preparation.check_channels(&layout)?;
            let tensor = picture::to_tensor(pixels, &layout, preparation, memory);
            one(port, tensor.map_err(|cause| Error::unsuitable(path, cause))?, Some(layout))
        }
        _ => Err(Error::Usage(format!(
            "which input is '{}' for? Give NAME=FILE for each, or one .npz; {}",
            path.display(),
            list_inputs(model.session.inputs()),
        ))),
    }
}
