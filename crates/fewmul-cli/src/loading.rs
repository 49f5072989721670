//! Turns a job's files into tensors. All the headers are read first, so that a size is refused before
//! any values take memory.

use std::{
    fs::File,
    io::{self, BufReader, Cursor, Read},
    path::Path,
    time::Instant,
};

use fewmul::{Port, Session, Tensor};
use itertools::Itertools;

use crate::{
    Error, Result,
    arrays::{self, Array},
    console,
    folder::is_pb,
    inputs::{Job, Source},
    model::{Feeds, Model, list_inputs},
    picture::{self, Descriptor, Original, PictureFile, Preprocessing},
};

/// A job's tensors.
pub struct Loaded {
    pub feeds: Feeds,
    /// The first picture among them.
    pub picture: Option<Original>,
    /// When the model had been planned for them, and before their values were read.
    pub planned: Instant,
}

impl Loaded {
    /// The width and the height of the first picture, or else of the first array of feature maps.
    pub fn spatial_size(&self) -> Option<[u32; 2]> {
        let of_array = |(_, tensor): &(String, Tensor)| {
            let &[_, _, height, width] = tensor.shape() else { return None };
            // The casts lose nothing, since no axis is over `Tensor::MAX_ELEMENTS`.
            let size = [width as u32, height as u32];
            Some(Descriptor::for_output(tensor).map_or(size, |own| own.size()))
        };
        let picture = self.picture.as_ref().map(|original| original.descriptor.size());
        picture.or_else(|| self.feeds.iter().find_map(of_array))
    }
}

/// What a file holds for one input, with only its header read.
enum Opened<'a> {
    Array(Array<'a>),
    Picture(&'a Port, PictureFile, Descriptor),
}

impl Opened<'_> {
    fn name(&self) -> &str {
        match self {
            Self::Array(Array { port, .. }) | Self::Picture(port, ..) => &port.name,
        }
    }

    /// A picture's width and height.
    fn size(&self) -> Option<[usize; 2]> {
        if let Self::Picture(.., own) = self { Some([own.width, own.height]) } else { None }
    }

    /// The shape, which for a picture may be that at another `size`.
    fn shape_at(&self, size: Option<[usize; 2]>) -> Vec<usize> {
        match self {
            Self::Array(array) => array.shape.clone(),
            &Self::Picture(.., mut descriptor) => {
                [descriptor.width, descriptor.height] =
                    size.unwrap_or([descriptor.width, descriptor.height]);
                descriptor.shape()
            }
        }
    }
}

/// Each input of a job, with its file.
type Parts<'a> = Vec<(&'a Path, Opened<'a>)>;

impl Job {
    /// Loads the inputs of one run, unless one of `sessions` refuses their shapes.
    pub fn load_for(
        &self,
        sessions: &[&Session],
        model: &Model,
        preprocessing: &Preprocessing,
    ) -> Result<Loaded> {
        let parts = self.open(model, preprocessing)?;
        sessions.iter().try_for_each(|session| self.plan(session, &parts))?;
        read(parts, preprocessing)
    }

    /// Loads samples for calibration. An array may hold many, so its shape is not that of a run.
    pub fn load(&self, model: &Model, preprocessing: &Preprocessing) -> Result<Loaded> {
        let parts = self.open(model, preprocessing)?;
        if parts.iter().all(|(_, part)| matches!(part, Opened::Picture(..))) {
            self.plan(&model.session, &parts)?;
        }
        read(parts, preprocessing)
    }

    /// Plans for the shapes in the headers, which refuses those that the model cannot take.
    fn plan(&self, session: &Session, parts: &Parts) -> Result<()> {
        // A run that replaces weights has a plan of its own, which needs their values.
        if parts.len() > session.inputs().len() {
            return Ok(());
        }
        let prepare = |size| {
            let shapes = Vec::from_iter(parts.iter().map(|(_, part)| part.shape_at(size)));
            let named =
                parts.iter().zip(&shapes).map(|((_, part), shape)| (part.name(), &shape[..]));
            session.prepare(&Vec::from_iter(named))
        };
        let Err(error) = prepare(None) else { return Ok(()) };
        let pictures =
            || parts.iter().map(|(_, part)| part).filter_map(|part| Some((part, part.size()?)));
        let own = pictures().next().filter(|_| matches!(error, fewmul::Error::Node(_)));
        let suited = own.and_then(|(_, own)| {
            picture::sizes::near(own).find(|&size| prepare(Some(size)).is_ok())
        });
        let Some(size @ [width, height]) = suited else { return Err(self.blame(error)) };
        let mut flags = pictures().map(|(part, _)| {
            let name = if parts.len() > 1 { format!("{}=", part.name()) } else { String::new() };
            format!("--shape {name}{}", part.shape_at(Some(size)).iter().join(","))
        });
        let advice = format!(
            "A picture of {width}x{height} would suit the model; {} resizes it",
            flags.join(" ")
        );
        Err(Error::Failed(format!("{}. {advice}", self.blame(error))))
    }

    /// Opens the files, and checks that each input has exactly one.
    fn open<'a>(&'a self, model: &'a Model, preprocessing: &Preprocessing) -> Result<Parts<'a>> {
        let (all, weights) = (model.session.inputs(), model.session.overridable_inputs());
        let mut parts = Vec::new();
        for Source { input, path } in &self.0 {
            let is_unnamed = |port: &&Port| self.source_named(&port.name).is_none();
            let unnamed = |ports: &'a [Port]| Vec::from_iter(ports.iter().filter(is_unnamed));
            let (ports, optional) = match input {
                Some(name) => (vec![model.port(name)?], Vec::new()),
                None => (unnamed(all), unnamed(weights)),
            };
            let opened = open_file(path, &ports, &optional, model, preprocessing)?;
            parts.extend(opened.into_iter().map(|part| (path.as_path(), part)));
        }
        for port in all.iter().chain(weights) {
            let name = &port.name;
            let mut fed = parts.iter().filter(|(_, part)| part.name() == name);
            let problem = match (fed.next(), fed.next(), model.given_shape(name)) {
                (None, ..) if !port.is_optional && all.iter().any(|port| port.name == *name) => {
                    format!("has no file; {}", list_inputs(all))
                }
                (_, Some(_), _) => "has more than one file".to_owned(),
                (Some((_, part)), _, Some(shape)) if part.shape_at(None) != shape => {
                    let problem =
                        format!("is {:?}, but --shape says {shape:?}", part.shape_at(None));
                    return Err(self.blame(fewmul::Error::Input { name: name.clone(), problem }));
                }
                _ => continue,
            };
            return Err(Error::Usage(format!("input '{name}' {problem}")));
        }
        Ok(parts)
    }
}

/// Opens what `path` holds for each of `ports`, and for the `optional` ones if it is an `.npz` file.
///
/// The file's first bytes decide its format. Only `.pb` goes by the name.
fn open_file<'a>(
    path: &Path,
    ports: &[&'a Port],
    optional: &[&'a Port],
    model: &Model,
    preprocessing: &Preprocessing,
) -> Result<Vec<Opened<'a>>> {
    let failed = |cause: io::Error| Error::read(path, cause);
    let unreadable = |cause| Error::read(path, cause);
    let memory = model.memory_limit;
    let (mut file, mut start) = (File::open(path).map_err(failed)?, Vec::new());
    (&mut file).take(arrays::NPY_MAGIC.len() as u64).read_to_end(&mut start).map_err(failed)?;
    // A pipe cannot be rewound, so the bytes that were read are put back in front.
    let mut content = Cursor::new(start.clone()).chain(BufReader::new(file));
    let mut whole = || {
        let mut bytes = Vec::new();
        content.read_to_end(&mut bytes).map(|_| bytes).map_err(failed)
    };
    let opened = match *ports {
        [_, ..] if start.starts_with(arrays::NPZ_MAGIC) => {
            let arrays = arrays::open_npz(whole()?, ports, optional, memory).map_err(unreadable)?;
            return Ok(arrays.into_iter().map(Opened::Array).collect());
        }
        [port] if start == arrays::NPY_MAGIC => {
            Opened::Array(arrays::open_npy(content, port, memory).map_err(unreadable)?)
        }
        [port] if is_pb(path) => {
            Opened::Array(arrays::open_pb(whole()?, port).map_err(unreadable)?)
        }
        [port] => {
            let file = PictureFile::open(whole()?, memory).map_err(unreadable)?;
            let descriptor =
                Descriptor::for_input(port, model.given_shape(&port.name), file.size())?;
            preprocessing.check(&descriptor)?;
            memory.admit(descriptor.conversion_bytes()).map_err(|e| Error::unsuitable(path, e))?;
            Opened::Picture(port, file, descriptor)
        }
        _ => {
            let (path, known) = (path.display(), list_inputs(model.session.inputs()));
            let advice = "Give NAME=FILE for each, or one .npz";
            return Err(Error::Usage(format!("which input is '{path}' for? {advice}; {known}")));
        }
    };
    Ok(vec![opened])
}

/// Reads the values of the opened files.
fn read(parts: Parts, preprocessing: &Preprocessing) -> Result<Loaded> {
    let mut loaded = Loaded { feeds: Vec::new(), picture: None, planned: Instant::now() };
    for (path, part) in parts {
        let unreadable = |cause| Error::read(path, cause);
        let name = part.name().to_owned();
        let tensor = match part {
            Opened::Array(array) => array.read().map_err(unreadable)?,
            Opened::Picture(_, file, descriptor) => {
                let pixels = file.decode().map_err(unreadable)?;
                let converted = picture::to_tensor(pixels, descriptor, preprocessing);
                let (tensor, original) = converted.map_err(|e| Error::unsuitable(path, e))?;
                loaded.picture.get_or_insert(original);
                tensor
            }
        };
        loaded.feeds.push((name, tensor));
    }
    if loaded.picture.is_none() {
        console::note_ignored(&preprocessing.given, "on an input that is an array");
    }
    Ok(loaded)
}
