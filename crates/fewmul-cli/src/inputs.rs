//! Turns the `INPUT` arguments into jobs, and a job's files into tensors.
//!
//! Each file without a name, and each file of a folder, is a job. `NAME=FILE` is part of every job.

use std::{
    fmt::Display,
    fs,
    path::{Path, PathBuf},
};

use fewmul::{Port, Tensor};

use crate::{
    arrays,
    destination::Format,
    error::{Error, Result},
    model::{Feeds, Model, find_input, list_inputs},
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
pub fn jobs(arguments: &[PathBuf], ports: &[Port]) -> Result<Vec<Job>> {
    let (mut own, mut shared) = (Vec::new(), Vec::new());
    for argument in arguments {
        let source = parse_source(argument, ports)?;
        if source.path.is_dir() {
            let files = list_folder(&source.path)?.into_iter();
            own.extend(files.map(|path| Source { input: source.input.clone(), path }));
        } else if source.input.is_some() {
            shared.push(source);
        } else {
            own.push(source);
        }
    }
    if own.is_empty() {
        return Ok(vec![Job(shared)]);
    }
    Ok(own.into_iter().map(|source| Job([&[source], &shared[..]].concat())).collect())
}

fn parse_source(argument: &Path, ports: &[Port]) -> Result<Source> {
    // A file may have `=` in its name too.
    let named = argument.to_str().and_then(|text| text.split_once('='));
    Ok(match named.filter(|_| !argument.exists()) {
        Some((name, path)) => {
            Source { input: Some(find_input(ports, name)?.name.clone()), path: path.into() }
        }
        None => Source { input: None, path: argument.into() },
    })
}

/// The pictures and arrays directly in `folder`, in the order of their names.
fn list_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).map_err(|cause| Error::read(folder, cause))? {
        let entry = entry.map_err(|cause| Error::read(folder, cause))?;
        // macOS leaves a hidden `._photo.jpg`, which is no picture, beside `photo.jpg`.
        let hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        let path = entry.path();
        if !hidden && Format::of(&path).is_some() && !path.is_dir() {
            files.push(path);
        }
    }
    if files.is_empty() {
        return Err(Error::unsuitable(folder, "the folder holds no pictures, .npy or .npz files"));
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
        let all = model.session.inputs();
        let mut loaded = Loaded { feeds: Vec::new(), picture: None };
        for source in &self.0 {
            let is_fed = |port: &&Port| match &source.input {
                Some(name) => port.name == *name,
                None => self.source_named(&port.name).is_none(),
            };
            let ports: Vec<_> = all.iter().filter(is_fed).collect();
            let (tensors, picture) = read(&source.path, &ports, model, preparation)?;
            loaded.feeds.extend(ports.iter().map(|port| port.name.clone()).zip(tensors));
            loaded.picture = loaded.picture.or(picture);
        }
        for port in all {
            let name = &port.name;
            let mut fed = loaded.feeds.iter().filter(|(other, _)| other == name);
            let problem = match (fed.next(), fed.next(), model.given_shape(name)) {
                (None, ..) => format!("has no file; {}", list_inputs(all)),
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

/// Reads a tensor for each of `ports`. The file's content says what it is, not its name.
fn read(
    path: &Path,
    ports: &[&Port],
    model: &Model,
    preparation: &Preparation,
) -> Result<(Vec<Tensor>, Option<Layout>)> {
    let bytes = fs::read(path).map_err(|cause| Error::read(path, cause))?;
    let unreadable = |cause| Error::read(path, cause);
    match ports {
        [_, ..] if bytes.starts_with(arrays::NPZ_MAGIC) => {
            Ok((arrays::read_npz(&bytes, ports).map_err(unreadable)?, None))
        }
        [port] if bytes.starts_with(arrays::NPY_MAGIC) => {
            Ok((vec![arrays::read_npy(&bytes[..], port).map_err(unreadable)?], None))
        }
        [port] => {
            let pixels = picture::decode(&bytes).map_err(unreadable)?;
            let layout =
                Layout::for_input(port, model.given_shape(&port.name), pixels.dimensions())?;
            preparation.check_channels(&layout)?;
            let tensor = picture::to_tensor(pixels, &layout, preparation);
            Ok((vec![tensor.map_err(|cause| Error::unsuitable(path, cause))?], Some(layout)))
        }
        _ => Err(Error::Usage(format!(
            "which input is '{}' for? Give NAME=FILE for each, or one .npz; {}",
            path.display(),
            list_inputs(model.session.inputs()),
        ))),
    }
}
