//! `fewmul run`

use std::{num::NonZero, path::PathBuf};

use fewmul::{Tensor, Value, internal::Meaning};
use image::ImageFormat;
use itertools::{Itertools, izip};

use crate::{
    Error, Result, arrays,
    classes::{Labels, Scores},
    console::{self, Progress},
    destination::{Destination, Format, Namer},
    inputs::{self, Job},
    json,
    loading::Loaded,
    model::{Model, ModelArguments, views},
    picture::{self, Descriptor, PictureOutput, Preprocessing, PreprocessingFlags},
    text,
    writer::{self, Writer},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// Pictures, folders, .npy, .npz or .pb files; NAME=FILE if the model has several inputs
    #[arg(value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Write the result here: a picture, .npy, .npz, .json, or a folder
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Print the top classes, with the names in this file, one on each line
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// How many classes to print
    #[arg(long, value_name = "N", default_value = "5")]
    top: NonZero<usize>,
    /// What the result is; overrides the metadata fewmul.output [default: judged by its shape]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    output_kind: Option<OutputKind>,
    /// Write a picture from black at the result's least value to white at its greatest
    #[arg(long)]
    stretch: bool,
    #[command(flatten)]
    preprocessing: PreprocessingFlags,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OutputKind {
    Picture,
    Tensor,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let model = arguments.model.load()?;
    let jobs = inputs::jobs(&arguments.inputs, &model)?;
    let mut runner = Runner::new(arguments, &model, &jobs)?;
    let progress = Progress::new(jobs.len());
    let mut failures = 0;
    for job in &jobs {
        let prefix = if jobs.len() > 1 { format!("{}: ", job.name()) } else { String::new() };
        let print = |line| console::print(text::printable(&format!("{prefix}{line}")));
        match runner.run_job(job, &progress) {
            Ok(lines) => progress.suspend(|| lines.iter().try_for_each(print))?,
            // Wrong usage would only repeat itself for every file.
            Err(error) if jobs.len() == 1 || matches!(error, Error::Usage(_)) => return Err(error),
            Err(error) => {
                progress.suspend(|| console::report(&error));
                failures += 1;
            }
        }
        progress.advance(job.name());
    }
    model.note_layers_on_cpu();
    match failures {
        0 => Ok(()),
        _ => Err(Error::Failed(format!("{failures} of {} inputs failed", jobs.len()))),
    }
}

/// The tensors of one run. Those of a sequence are named `NAME.0`, `NAME.1` and so on.
#[derive(Default)]
struct Outputs {
    names: Vec<String>,
    tensors: Vec<Tensor>,
    meanings: Vec<Meaning>,
}

/// What all the jobs share.
struct Runner<'a> {
    arguments: &'a Arguments,
    model: &'a Model,
    /// What each output's values stand for, by the model's last operators.
    meanings: Vec<Meaning>,
    preprocessing: Preprocessing,
    labels: Option<Labels>,
    /// Whether results are pictures, or `None` if each one's shape decides.
    kind: Option<OutputKind>,
    destination: Destination,
    namer: Namer,
    writer: Writer,
}

impl<'a> Runner<'a> {
    fn new(arguments: &'a Arguments, model: &'a Model, jobs: &[Job]) -> Result<Self> {
        let metadata = model.session.metadata();
        let preprocessing = Preprocessing::new(&arguments.preprocessing, metadata)?;
        let labels = arguments.labels.as_deref().map(Labels::read).transpose()?;
        let stated =
            picture::setting(arguments.output_kind, metadata, "output", picture::parse_choice)?;
        let destination = Destination::new(arguments.output.as_deref(), jobs.len())?;
        let kind = match (&destination, model.session.outputs().len()) {
            (Destination::File(_, Format::Npy), outputs @ 2..) => {
                let problem =
                    format!("the model has {outputs} outputs, so -o must be .npz, not .npy");
                return Err(Error::Usage(problem));
            }
            (Destination::File(_, Format::Npy | Format::Npz | Format::Json), _) => {
                let is_picture = arguments.output_kind == Some(OutputKind::Picture);
                let flags = [("--output-kind", is_picture), ("--stretch", arguments.stretch)];
                console::note_ignored(&flags, "on an array, which keeps the values as they are");
                Some(OutputKind::Tensor)
            }
            _ => stated,
        };
        let files = || jobs.iter().flat_map(Job::paths);
        let others = arguments.labels.as_deref().into_iter().chain(model.session.files());
        let writer = Writer::new(writer::any_name("a result"), files().chain(others));
        let (meanings, namer) = (model.session.output_meanings()?, Namer::new(files()));
        destination.prepare(&writer)?;
        Ok(Self {
            arguments,
            model,
            meanings,
            preprocessing,
            labels,
            kind,
            destination,
            namer,
            writer,
        })
    }

    /// Runs the model, writes what is to be written, and returns the lines to print.
    fn run_job(&mut self, job: &Job, progress: &Progress) -> Result<Vec<String>> {
        let session = &self.model.session;
        let loaded = job.load_for(&[session], self.model, &self.preprocessing)?;
        if let Some(original) = &loaded.picture {
            progress.suspend(|| self.preprocessing.announce_defaults(&original.descriptor));
        }
        let values = self.model.run(&views(&loaded.feeds)).map_err(|error| job.blame(error))?;
        let outputs = self.flatten(&values);
        let shown = self.find_picture(&outputs, &loaded)?;
        let shown_index = shown.as_ref().map(|shown| shown.index);
        let file = self.choose_file(job, &outputs, shown_index);

        let top = self.arguments.top.get();
        let mut lines = match &self.labels {
            Some(labels) => labels.top_classes(&outputs.tensors, &outputs.meanings, top)?,
            None if matches!(file, Some((_, Format::Npy | Format::Npz | Format::Json))) => {
                Vec::new()
            }
            None => self.describe(&outputs, shown_index),
        };
        if let Some((path, format)) = file {
            let bytes = match (format, shown) {
                (Format::Picture(format), Some(shown)) => {
                    let (original, stretch) = (loaded.picture.as_ref(), self.arguments.stretch);
                    picture::to_picture(&shown, original, &self.preprocessing, stretch, format)
                        .and_then(|pixels| picture::encode(pixels, format))
                }
                (Format::Json, _) => json::encode(session.outputs(), &values),
                (Format::Npy, _) => match &outputs.tensors[..] {
                    [only] => arrays::encode_npy(only),
                    all => Err(format!("the result has {} tensors; use .npz", all.len()).into()),
                },
                _ => arrays::encode_npz(&outputs.names, &outputs.tensors),
            };
            self.writer.write(&path, &bytes.map_err(|cause| Error::write(&path, cause))?)?;
            lines.push(format!("wrote {}", path.display()));
        }
        Ok(lines)
    }

    fn flatten(&self, values: &[Value]) -> Outputs {
        let (mut all, ports) = (Outputs::default(), self.model.session.outputs());
        for (port, value, &meaning) in izip!(ports, values, &self.meanings) {
            let named = match value {
                Value::Tensor(tensor) => vec![(port.name.clone(), tensor)],
                Value::Sequence(items) => {
                    (0..).map(|i| format!("{}.{i}", port.name)).zip(&items[..]).collect()
                }
                _ => Vec::new(),
            };
            for (name, tensor) in named {
                all.names.push(name);
                all.tensors.push(tensor.clone());
                all.meanings.push(meaning);
            }
        }
        all
    }

    /// The output to write as a picture, if any is.
    fn find_picture<'t>(
        &self,
        Outputs { tensors: outputs, meanings, .. }: &'t Outputs,
        loaded: &Loaded,
    ) -> Result<Option<PictureOutput<'t>>> {
        let is_needed = match self.destination {
            Destination::File(_, format) => matches!(format, Format::Picture(_)),
            _ => self.kind == Some(OutputKind::Picture) || self.arguments.stretch,
        };
        let candidate = |(index, tensor)| {
            let descriptor = Descriptor::for_output(tensor)?;
            Some(PictureOutput { index, tensor, descriptor, meaning: meanings[index] })
        };
        let candidates = || outputs.iter().enumerate().filter_map(candidate);
        let input = loaded.spatial_size();
        let is_spatial = |output: &PictureOutput| match input {
            Some(size) => output.descriptor.is_feature_map_of(size),
            None => output.descriptor.is_picture_alone(),
        };
        let spatial = || candidates().find(is_spatial);
        let shown = match self.kind {
            Some(OutputKind::Picture) => spatial().or_else(|| candidates().next()),
            None if is_needed || loaded.picture.is_some() => spatial(),
            _ => None,
        };
        if shown.is_some() || !is_needed {
            return Ok(shown);
        }
        let shapes = outputs.iter().map(|output| text::shape(output.shape())).join(", ");
        let formats = if outputs.len() == 1 { ".npy or .npz" } else { ".npz" };
        let advice = ", or add --output-kind picture if it is one";
        let (problem, remedy) = match candidates().next() {
            Some(_) => ("is a tensor, not a picture", advice),
            None => ("is not one picture of 1 or 3 channels", ""),
        };
        Err(Error::Usage(format!("the result ({shapes}) {problem}; write it to {formats}{remedy}")))
    }

    /// The file for a job's result, if one is written. `shown` is the output that is a picture.
    fn choose_file(
        &mut self,
        job: &Job,
        outputs: &Outputs,
        shown: Option<usize>,
    ) -> Option<(PathBuf, Format)> {
        let (ports, writer) = (self.model.session.outputs(), &self.writer);
        let format = match (shown, ports) {
            (Some(_), _) => Format::Picture(ImageFormat::Png),
            (None, [only]) if only.is_tensor() => Format::Npy,
            (None, _) => Format::Npz,
        };
        let path = match &self.destination {
            Destination::File(path, format) => return Some((path.clone(), *format)),
            Destination::Folder(folder) => self.namer.in_folder(folder, job.path(), format, writer),
            Destination::Unset => {
                self.namer.in_current_folder(job.path(), &outputs.names[shown?], writer)
            }
        };
        Some((path, format))
    }

    /// A summary of each output but the one that is `shown` as a picture.
    fn describe(&self, outputs: &Outputs, shown: Option<usize>) -> Vec<String> {
        let mut lines = Vec::new();
        let all = outputs.names.iter().zip(&outputs.tensors).enumerate();
        for (index, (name, tensor)) in all.filter(|&(index, _)| Some(index) != shown) {
            lines.push(arrays::summary(name, tensor));
            let scores = Scores::of(tensor, outputs.meanings[index]);
            if let Some(scores) = scores.filter(Scores::is_one_row) {
                lines.extend(scores.top_indices(self.arguments.top.get()));
            }
        }
        lines
    }
}
