//! The arguments that every command shares, and the model that they load.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use fewmul::{
    Algorithm, Device, Explanation, Fusion, Kind, Options, Port, Precision, RunOptions, Session,
    Tensor, TensorView, Value,
    fpga::{self, Architecture},
};
use itertools::Itertools;

use crate::{
    Error, Result,
    console::{self, note_ignored},
    memory::MemoryLimit,
    text, tuning,
};

#[derive(Clone, clap::Args)]
pub struct ModelArguments {
    /// An ONNX file, or one from `fewmul compile`
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    /// Where the model runs: cpu, reference, cuda[:N], rocm[:N], gpu-emulator, fpga-sim, fpga-rtl or fpga
    #[allow(rustdoc::broken_intra_doc_links, reason = "the brackets are for the help")]
    #[arg(long, default_value_t, verbatim_doc_comment)]
    pub device: Device,
    #[command(flatten)]
    architecture: ArchitectureFlag,
    /// The number of threads [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// An input's shape. NAME is optional if the model has one input; repeat the flag for several
    #[arg(long = "shape", value_name = "NAME=1,3,224,224", value_parser = parse_shape)]
    shapes: Vec<GivenShape>,
    /// The number format that layers multiply in. int16 needs the cpu, and fp16 and tf32 a GPU
    #[arg(long, default_value_t, value_parser = one_of::<Precision>(Precision::NAMES))]
    pub precision: Precision,
    /// The convolution algorithm, for the layers that it applies to [default: auto, or as compiled]
    #[arg(long, value_parser = one_of::<Algorithm>(Algorithm::NAMES))]
    algorithm: Option<Algorithm>,
    /// How nodes are grouped into steps [default: search, or as compiled]
    #[arg(long, value_parser = one_of::<Fusion>(Fusion::NAMES))]
    fusion: Option<Fusion>,
    /// Time the promising algorithms, rather than trust the cost model. It takes seconds
    #[arg(long)]
    pub tune: bool,
    /// Plan within this memory, such as 512M or 2G, or refuse the work [default: the machine's memory]
    #[arg(long, value_name = "SIZE", value_parser = fewmul::internal::size::parse)]
    memory_limit: Option<usize>,
    /// Makes the model's random operators repeatable, where they have no seed of their own
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
}

#[derive(Clone, clap::Args)]
pub struct ArchitectureFlag {
    /// The FPGA accelerator: k26, zu2, zu9, ecp5 or a TOML file [default: k26]
    #[arg(long, value_name = "NAME|FILE")]
    arch: Option<PathBuf>,
}

impl ArchitectureFlag {
    pub fn read(&self) -> Result<Option<Architecture>> {
        Ok(self.arch.as_ref().map(fpga::architecture).transpose()?)
    }

    pub fn apply(&self, options: Options) -> Result<Options> {
        Ok(self.read()?.into_iter().fold(options, Options::architecture))
    }
}

/// Parses one of the library's choices, and lists them in the help.
fn one_of<T>(names: &'static [&'static str]) -> impl TypedValueParser<Value = T>
where
    T: std::str::FromStr<Err = fewmul::Error> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(names).try_map(|name| name.parse())
}

/// What one `--shape` says: the input's name, if it has one, and the sizes.
pub type GivenShape = (Option<String>, Vec<usize>);

pub fn parse_shape(text: &str) -> Result<GivenShape, &'static str> {
    let (name, sizes) = match text.rsplit_once('=') {
        Some((name, sizes)) => (Some(name.to_owned()), sizes),
        None => (None, text),
    };
    let sizes: Result<_, _> = sizes.split([',', 'x']).map(|size| size.trim().parse()).collect();
    Ok((name, sizes.map_err(|_| "expected sizes such as 1,3,224,224")?))
}

impl ModelArguments {
    pub fn load(&self) -> Result<Model> {
        let model = Model::new(self.open_on(self.device)?, &self.shapes, self.memory_limit)?;
        self.note_ignored_flags();
        Ok(model)
    }

    /// Names the flags that this device, or this kind of fusion, has no use for.
    fn note_ignored_flags(&self) {
        let is_reference = self.device == Device::Reference;
        let is_untimed =
            is_reference || self.device == Device::GpuEmulator || self.device.is_fpga();
        let flags = [
            ("--precision", is_reference && self.precision != Precision::default()),
            ("--algorithm", is_reference && self.algorithm.is_some()),
            ("--fusion", is_reference && self.fusion.is_some()),
            ("--tune", is_untimed && self.tune),
        ];
        note_ignored(&flags, format_args!("with --device {}", self.device));
        let is_greedy = self.fusion == Some(Fusion::Greedy);
        note_ignored(&[("--tune", is_greedy && self.tune)], "with --fusion greedy");
    }

    /// Opens the model with these flags, but on `device`, as `check` does for the reference.
    pub fn open_on(&self, device: Device) -> Result<Session> {
        let mut options = Options::default()
            .device(device)
            .threads(self.threads.unwrap_or(0))
            .precision(self.precision)
            .tune(self.tune)
            .on_progress(tuning::listener());
        if device == self.device {
            options = self.architecture.apply(options)?;
        }
        options = self.algorithm.into_iter().fold(options, Options::algorithm);
        options = self.fusion.into_iter().fold(options, Options::fusion);
        options = self.memory_limit.into_iter().fold(options, Options::memory_limit);
        options = self.seed.into_iter().fold(options, Options::seed);
        Ok(Session::open(&self.path, &options)?)
    }
}

/// A session, and the shapes that the user gave for its inputs.
pub struct Model {
    pub session: Session,
    pub memory_limit: MemoryLimit,
    shapes: Vec<(String, Vec<usize>)>,
}

/// A tensor for each input's name.
pub type Feeds = Vec<(String, Tensor)>;

pub fn views(feeds: &Feeds) -> Vec<(&str, TensorView<'_>)> {
    feeds.iter().map(|(name, tensor)| (name.as_str(), tensor.view())).collect()
}

impl Model {
    /// Matches each `--shape` with its input, and fails on one that the input does not accept.
    pub fn new(session: Session, given: &[GivenShape], limit: Option<usize>) -> Result<Self> {
        let mut shapes: Vec<(String, Vec<usize>)> = Vec::new();
        for (name, shape) in given {
            let port = match (name, session.inputs()) {
                (Some(name), ports) => find_input(ports, name)?,
                (None, [only]) => only,
                (None, ports) => {
                    let known = list_inputs(ports);
                    return Err(Error::Usage(format!("--shape needs NAME= in front; {known}")));
                }
            };
            let name = port.name.clone();
            if shapes.iter().any(|(other, _)| *other == name) {
                return Err(Error::Usage(format!("--shape is given twice for '{name}'")));
            }
            if !port.accepts(shape) {
                let problem = format!("must be {port}, but --shape says {shape:?}");
                return Err(fewmul::Error::Input { name, problem }.into());
            }
            shapes.push((name, shape.clone()));
        }
        Ok(Self { session, memory_limit: MemoryLimit(limit), shapes })
    }

    /// The input of this name, or the overridable weight.
    pub fn port(&self, name: &str) -> Result<&Port> {
        let weights = self.session.overridable_inputs().iter().find(|port| port.name == name);
        weights.map_or_else(|| find_input(self.session.inputs(), name), Ok)
    }

    /// What `--shape` says about an input.
    pub fn given_shape(&self, name: &str) -> Option<&[usize]> {
        self.shapes.iter().find(|(other, _)| other == name).map(|(_, shape)| shape.as_slice())
    }

    /// Notes the layers that a plan for the FPGA accelerator leaves to the CPU. The accelerator takes
    /// few kinds of quantisation, and figures for the rest of such a model would mislead.
    pub fn note_layers_on_cpu(&self) {
        let Explanation { steps, accelerator, .. } = self.session.explain();
        let layers = || steps.iter().filter(|step| step.macs > 0);
        let left =
            || layers().filter(|step| step.device.parse().is_ok_and(|own: Device| !own.is_fpga()));
        let Some(first) = left().next().filter(|_| accelerator.is_some()) else { return };
        let left = text::count(left().map(|step| step.macs).sum());
        let all = text::count(layers().map(|step| step.macs).sum());
        let reason = first.declined.first().map_or("", |declined| &declined.reason);
        console::note(format_args!(
            "note: {left} of {all} multiply-adds run on the CPU, in float; see `fewmul explain`. {}: {reason}",
            text::first_node(first),
        ));
    }

    /// Runs the model, whatever the kinds of its outputs.
    pub fn run(&self, inputs: &[(&str, TensorView)]) -> Result<Vec<Value<'static>>, fewmul::Error> {
        let values = Vec::from_iter(inputs.iter().map(|&(name, view)| (name, view.into())));
        self.session.run_with(&values, RunOptions::default())
    }

    /// Plans for the shapes from `--shape`.
    pub fn prepare(&self) -> Result<()> {
        self.prepare_other(&self.session)
    }

    /// Plans for the same shapes in another session of the same file.
    pub fn prepare_other(&self, session: &Session) -> Result<()> {
        self.with_shapes(|shapes| session.prepare(shapes))
    }

    /// Sample data of the given shapes. Planning comes first, since it refuses a size at no cost.
    pub fn sample_feeds(&self) -> Result<Feeds> {
        self.prepare()?;
        let names = self.session.inputs().iter().map(|port| port.name.clone());
        Ok(names.zip(self.with_shapes(|shapes| self.session.sample_inputs(shapes))?).collect())
    }

    /// Calls the library with the shapes from `--shape`, and advises that flag if one is missing.
    fn with_shapes<T>(
        &self,
        call: impl FnOnce(&[(&str, &[usize])]) -> Result<T, fewmul::Error>,
    ) -> Result<T> {
        let shapes: Vec<_> = self.shapes.iter().map(|(name, s)| (&name[..], &s[..])).collect();
        let has_shape = |name: &str| self.port(name).is_ok_and(|port| port.kind != Kind::Sequence);
        call(&shapes).map_err(|error| match &error {
            fewmul::Error::Input { name, .. }
                if self.given_shape(name).is_none() && has_shape(name) =>
            {
                Error::Usage(format!("{error}; add --shape {name}=SIZE,SIZE,..."))
            }
            _ => error.into(),
        })
    }
}

fn find_input<'a>(ports: &'a [Port], name: &str) -> Result<&'a Port> {
    let unknown = || Error::Usage(format!("there is no input '{name}'; {}", list_inputs(ports)));
    ports.iter().find(|port| port.name == name).ok_or_else(unknown)
}

/// Says what the model takes, to end a message with.
pub fn list_inputs(ports: &[Port]) -> String {
    let listed = ports.iter().map(|port| format!("'{}' ({port})", port.name)).join(", ");
    match ports {
        [] => "the model has no inputs".to_owned(),
        _ => format!("the model takes {listed}"),
    }
}
