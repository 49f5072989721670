//! Reads weights that lie outside the model's messages: in files beside it, or in the caller's memory.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::{Component, Path, PathBuf},
};

use crate::{error::Refusal, proto};

/// Where a model's external weights are.
#[derive(Clone, Copy)]
pub enum External<'a> {
    /// Beside the model's file, if it came from one.
    Files(Option<&'a Path>),
    Lent(&'a LentWeights<'a>),
}

impl<'a> External<'a> {
    /// The `size` bytes of `stored`.
    pub fn read(self, stored: &proto::Tensor, size: usize) -> Result<Cow<'a, [u8]>, Refusal> {
        match self {
            Self::Files(file) => read_file(stored, file, size).map(Cow::Owned),
            Self::Lent(weights) => {
                let lent = stored
                    .external
                    .first()
                    .and_then(|own| weights.0.get(own.value.parse::<usize>().ok()?));
                lent.map(|&bytes| bytes.into())
                    .ok_or_else(|| Refusal::Invalid("its bytes are missing".to_owned()))
            }
        }
    }
}

/// The bytes of weights that stay in the caller's memory until they are imported.
#[derive(Default)]
pub struct LentWeights<'a>(Vec<&'a [u8]>);

impl<'a> LentWeights<'a> {
    /// Makes `bytes` the elements of `tensor`.
    pub fn lend(&mut self, tensor: proto::Tensor, bytes: &'a [u8]) -> proto::Tensor {
        let location = proto::Entry { key: "location".to_owned(), value: self.0.len().to_string() };
        self.0.push(bytes);
        proto::Tensor { external: vec![location], is_external: true, ..tensor }
    }
}

fn read_file(stored: &proto::Tensor, file: Option<&Path>, size: usize) -> Result<Vec<u8>, Refusal> {
    let entry = |key| stored.external.iter().find(|e| e.key == key).map(|e| e.value.as_str());
    let number = |key| {
        let invalid = |_| Refusal::Invalid(format!("the external {key} is not a number"));
        entry(key).map(str::parse::<u64>).transpose().map_err(invalid)
    };
    let location = entry("location").unwrap_or_default();
    // A model from a stranger must not be able to read the user's other files.
    let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    let outside = || Refusal::Invalid(format!("'{location}' is not a file in the model's folder"));
    if location.is_empty() || !Path::new(location).components().all(stays) {
        return Err(outside());
    }
    if number("length")?.is_some_and(|stated| stated != size as u64) {
        let problem = format!("the external length is not {size}, the tensor's size");
        return Err(Refusal::Invalid(problem));
    }
    let Some(file) = file else {
        let cause = io::Error::other("a model with external weights must be opened by its path");
        return Err(Refusal::WeightsFile(location.into(), cause));
    };
    let path = file.with_file_name(location);
    let failed = |cause| Refusal::WeightsFile(path.clone(), cause);
    let real = path.canonicalize().map_err(failed)?;
    // A link may not lead out either. Model hubs' caches link both the model and its weights into
    // one other folder, which therefore counts too.
    let linked_folder = file.canonicalize().map(|real| real.with_file_name(""));
    let folders = [file.with_file_name(".").canonicalize(), linked_folder];
    if !real.is_file() || !folders.iter().flatten().any(|folder| real.starts_with(folder)) {
        return Err(outside());
    }
    read_range(&real, number("offset")?.unwrap_or(0), size).map_err(failed)
}

/// The files that the tensors of `model`, which came from `file`, lie in.
pub fn files(model: &proto::Model, file: &Path) -> Vec<PathBuf> {
    let mut graphs = Vec::from_iter(&model.graph);
    let mut nodes = Vec::from_iter(model.functions.iter().flat_map(|function| &function.nodes));
    let mut tensors = Vec::new();
    while let Some(graph) = graphs.pop() {
        tensors.extend(&graph.initializers);
        nodes.extend(&graph.nodes);
        for attribute in nodes.drain(..).flat_map(|node| &node.attributes) {
            tensors.extend(&attribute.tensor);
            graphs.extend(&attribute.graph);
        }
    }
    let entries = tensors.into_iter().flat_map(|tensor| &tensor.external);
    let locations = BTreeSet::from_iter(entries.filter(|e| e.key == "location").map(|e| &e.value));
    locations.into_iter().map(|location| file.with_file_name(location)).collect()
}

fn read_range(path: &Path, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    if file.metadata()?.len() < offset.saturating_add(length as u64) {
        let mut start = Vec::new();
        file.take(32).read_to_end(&mut start)?;
        let problem = crate::file::impostor(&start).unwrap_or("it is shorter than the model says");
        return Err(io::Error::other(problem));
    }
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length)?;
    file.take(length as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
