//! A session as Python sees it. `run` checks its own arguments, to keep each call short.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    str::FromStr,
    time::{Duration, Instant},
};

use fewmul::{
    Dim, Keys, Kind, Options, Port, RunOptions, StepReport, TensorView,
    fpga::Architecture,
    internal::{Located, Placement},
};
use numpy::PyUntypedArray;
use pyo3::{
    prelude::*,
    pybacked::PyBackedStr,
    types::{PyBytes, PyMapping},
};

use crate::{
    arrays::{self, Input},
    device_tensor::PyDeviceTensor,
    devices,
    error::{classified, error, without_gil, without_gil_until, wrong_type},
    run_options::Terminate,
};

/// A name, NumPy's name for the element type, the axes if their number is known, and ONNX Runtime's
/// spelling of the whole type with `{}` for the element type.
type Declaration = (String, String, Option<Vec<Axis>>, String);

/// A step's nodes, operators, algorithm and device, and in nanoseconds its start within the run and its length.
type TimedStep = (Vec<String>, Vec<String>, String, String, u128, u128);

/// Each input's name, and its array.
type Feed<'a, 'py> = Vec<(&'a str, Box<dyn Input + 'py>)>;

/// An output's name and its tensor on a GPU. With a GPU's name, the run replaces a tensor that does not suit.
type Placed<'py> = (PyBackedStr, Option<Bound<'py, PyDeviceTensor>>, Option<PyBackedStr>);

#[derive(IntoPyObject)]
enum Axis {
    Size(usize),
    Name(Option<String>),
}

#[pyclass(frozen, module = "fewmul._native")]
pub struct Session(pub fewmul::Session);

#[pymethods]
impl Session {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "one for each of Python's keywords")]
    fn new(
        model: &Bound<PyAny>,
        device: Option<&str>,
        threads: usize,
        precision: Option<&str>,
        algorithm: Option<&str>,
        fusion: Option<&str>,
        memory_limit: Option<usize>,
        tune: bool,
        arch_toml: Option<&str>,
        seed: Option<u64>,
        sizes_by_name: Vec<(String, usize)>,
        sizes_by_denotation: Vec<(String, usize)>,
    ) -> PyResult<Self> {
        let mut options = devices::options(model.py())?
            .device(choice(device)?.unwrap_or_default())
            .threads(threads)
            .precision(choice(precision)?.unwrap_or_default())
            .tune(tune);
        // Left unset, these two are a compiled file's own.
        options = choice(algorithm)?.into_iter().fold(options, Options::algorithm);
        options = choice(fusion)?.into_iter().fold(options, Options::fusion);
        if let Some(text) = arch_toml {
            options = options.architecture(Architecture::from_toml(text).map_err(error)?);
        }
        options = memory_limit.into_iter().fold(options, Options::memory_limit);
        options = seed.into_iter().fold(options, Options::seed);
        options = sizes_by_name.iter().fold(options, |own, (name, size)| own.fix_size(name, *size));
        options = sizes_by_denotation
            .iter()
            .fold(options, |own, (name, size)| own.fix_size_by_denotation(name, *size));
        let session = if let Ok(bytes) = model.cast::<PyBytes>() {
            let bytes = bytes.as_bytes();
            without_gil(model.py(), || fewmul::Session::from_bytes(bytes, &options))
        } else {
            let path = model.extract::<PathBuf>();
            let path = path.map_err(|_| wrong_type("the model", "a path or bytes", model))?;
            without_gil(model.py(), || fewmul::Session::open(path, &options))
        };
        session.map(Self)
    }

    fn inputs(&self) -> Vec<Declaration> {
        self.0.inputs().iter().map(declaration).collect()
    }

    fn overridable_inputs(&self) -> Vec<Declaration> {
        self.0.overridable_inputs().iter().map(declaration).collect()
    }

    fn outputs(&self) -> Vec<Declaration> {
        self.0.outputs().iter().map(declaration).collect()
    }

    fn metadata(&self) -> BTreeMap<String, String> {
        self.0.metadata().clone()
    }

    /// The producer, the domain, the version, the documentation, and the graph's name and documentation.
    fn description(&self) -> (&str, &str, i64, &str, &str, &str) {
        let own = self.0.description();
        (&own.producer, &own.domain, own.version, &own.text, &own.graph_name, &own.graph_text)
    }

    /// Returns the outputs, with `None` for those that have `buffers`, and the first `most_steps` steps.
    fn run<'py>(
        &self,
        output_names: &Bound<'py, PyAny>,
        feed: &Bound<'py, PyAny>,
        run_options: &Bound<'py, PyAny>,
        buffers: Vec<(PyBackedStr, Bound<'py, PyUntypedArray>)>,
        placed: Vec<Placed<'py>>,
        most_steps: usize,
    ) -> PyResult<(Vec<Bound<'py, PyAny>>, Vec<TimedStep>)> {
        let (start, terminate) = (Instant::now(), Terminate::of(run_options)?);
        let wanted = self.output_positions(output_names)?;
        let inputs = self.read_feed(feed, "input_feed")?;
        let values = inputs
            .iter()
            .map(|(name, input)| Ok((*name, input.located()?)))
            .collect::<PyResult<Vec<_>>>()?;
        let placements =
            placed.iter().map(|own| placement(feed.py(), own)).collect::<PyResult<_>>()?;
        let borrowed =
            buffers.iter().map(|(name, array)| Ok((&**name, arrays::buffer(name, array)?)));
        let mut borrowed = borrowed.collect::<PyResult<Vec<_>>>()?;
        let targets = borrowed
            .iter_mut()
            .map(|(name, own)| Ok((*name, own.view_mut()?)))
            .collect::<PyResult<Vec<_>>>()?;

        let mut steps = Vec::new();
        let run = || {
            let mut record = |step: &StepReport, length: Duration| {
                if steps.len() < most_steps {
                    let StepReport { nodes, operators, algorithm, device, .. } = step.clone();
                    let offset = start.elapsed().saturating_sub(length);
                    steps.push((
                        nodes,
                        operators,
                        algorithm,
                        device,
                        offset.as_nanos(),
                        length.as_nanos(),
                    ));
                }
            };
            let options = targets
                .into_iter()
                .fold(RunOptions::default(), |own, (name, view)| own.output(name, view));
            let options = if most_steps > 0 { options.on_step(&mut record) } else { options };
            self.0.run_located(&values, placements, options)
        };
        let all = without_gil_until(feed.py(), || terminate.check(), run)?;
        let outputs =
            Vec::from_iter(wanted.into_iter().map(|at| (&self.0.outputs()[at], all[at].clone())));
        // This leaves each clone the only owner of its memory.
        drop(all);
        let outputs = outputs.into_iter().map(|(port, output)| match output {
            Located::Host(value) => arrays::output(feed.py(), port, value),
            Located::Device(tensor) => {
                Ok(Bound::new(feed.py(), PyDeviceTensor(tensor))?.into_any())
            }
        });
        Ok((outputs.collect::<PyResult<_>>()?, steps))
    }

    fn count_cycles_json(&self, feed: &Bound<PyAny>) -> PyResult<String> {
        let inputs = self.read_feed(feed, "input_feed")?;
        let views = views(&inputs)?;
        serde_json::to_string(&without_gil(feed.py(), || self.0.count_cycles(&views))?)
            .map_err(error)
    }

    fn prepare(&self, py: Python, shapes: BTreeMap<String, Vec<usize>>) -> PyResult<()> {
        let shapes: Vec<_> = shapes.iter().map(|(name, shape)| (&name[..], &shape[..])).collect();
        without_gil(py, || self.0.prepare(&shapes))
    }

    fn save(&self, path: &Bound<PyAny>) -> PyResult<()> {
        let file = path.extract::<PathBuf>();
        let file = file.map_err(|_| wrong_type("the path", "str or PathLike", path))?;
        without_gil(path.py(), || self.0.save(file))
    }

    fn save_onnx(&self, py: Python, path: PathBuf) -> PyResult<()> {
        without_gil(py, || fewmul::internal::save_onnx(&self.0, &path))
    }

    fn to_bytes(&self, py: Python) -> PyResult<Vec<u8>> {
        without_gil(py, || self.0.to_bytes())
    }

    fn explain_json(&self, py: Python) -> PyResult<String> {
        // This waits for any thread that is planning.
        serde_json::to_string(&without_gil(py, || Ok(self.0.explain()))?).map_err(error)
    }
}

impl Session {
    /// The positions of the named outputs. `None`, like an empty list, asks for every output.
    fn output_positions(&self, names: &Bound<PyAny>) -> PyResult<Vec<usize>> {
        let list = names.extract::<Option<Vec<PyBackedStr>>>();
        let list = list.map_err(|_| wrong_type("output_names", "a list of str, or None", names))?;
        let ports = self.0.outputs();
        let find = |name: &PyBackedStr| {
            position(ports, "output", name).map_err(|problem| {
                classified(fewmul::Error::Output { name: name.to_string(), problem })
            })
        };
        match list.filter(|list| !list.is_empty()) {
            Some(list) => list.iter().map(find).collect(),
            None => Ok((0..ports.len()).collect()),
        }
    }

    pub fn read_feed<'py>(&self, feed: &Bound<'py, PyAny>, role: &str) -> PyResult<Feed<'_, 'py>> {
        let mapping = feed.cast::<PyMapping>();
        let mapping = mapping.map_err(|_| wrong_type(role, "a dict of arrays", feed))?;
        let read = |item: Bound<'py, PyAny>| {
            let (key, value): (Bound<PyAny>, Bound<PyAny>) = item.extract()?;
            let name =
                key.extract::<&str>().map_err(|_| wrong_type("an input's name", "str", &key))?;
            let port = match self.0.overridable_inputs().iter().find(|port| port.name == name) {
                Some(weights) => weights,
                None => {
                    let unknown = |problem| {
                        classified(fewmul::Error::Input { name: name.to_owned(), problem })
                    };
                    &self.0.inputs()[position(self.0.inputs(), "input", name).map_err(unknown)?]
                }
            };
            Ok((port.name.as_str(), arrays::input(port, &value)?))
        };
        mapping.items()?.iter().map(read).collect()
    }
}

fn placement<'a>(py: Python, (name, tensor, device): &'a Placed) -> PyResult<(&'a str, Placement)> {
    let placement = match (tensor.as_ref().map(|own| own.get().0.clone()), device) {
        (Some(earlier), Some(_)) => Placement::On(earlier.memory().clone(), Some(earlier)),
        (None, Some(device)) => Placement::On(devices::memory_named(py, device)?, None),
        (Some(tensor), None) => Placement::Into(tensor),
        (None, None) => return Err(error(format_args!("output '{name}' is placed nowhere"))),
    };
    Ok((name, placement))
}

/// Parses the name of an option's value, if one is given.
fn choice<T: FromStr<Err = fewmul::Error>>(name: Option<&str>) -> PyResult<Option<T>> {
    name.map(str::parse).transpose().map_err(classified)
}

/// The feed, for a call that takes only tensors.
pub fn views<'a>(feed: &'a Feed) -> PyResult<Vec<(&'a str, TensorView<'a>)>> {
    feed.iter().map(|(name, input)| Ok((*name, input.view()?))).collect()
}

/// The position of a port, or what is wrong with its name.
fn position(ports: &[Port], kind: &str, name: &str) -> Result<usize, String> {
    ports.iter().position(|port| port.name == name).ok_or_else(|| {
        let known = Vec::from_iter(ports.iter().map(|port| format!("'{}'", port.name))).join(", ");
        format!("is not in the model, whose {kind}s are {known}")
    })
}

fn declaration(port: &Port) -> Declaration {
    let axis = |dim: &Dim| match dim {
        Dim::Fixed(size) => Axis::Size(*size),
        Dim::Free(name) => Axis::Name(name.clone()),
    };
    let pattern = match &port.kind {
        Kind::Maps(Keys::Integers(_)) => "seq(map(int64,tensor({})))",
        Kind::Maps(Keys::Texts(_)) => "seq(map(string,tensor({})))",
        Kind::Sequence => "seq(tensor({}))",
        _ => "tensor({})",
    };
    let pattern =
        if port.is_optional { format!("optional({pattern})") } else { pattern.to_owned() };
    let dims = port.shape.as_ref().filter(|_| port.kind == Kind::Tensor);
    (
        port.name.clone(),
        port.dtype.to_string(),
        dims.map(|dims| dims.iter().map(axis).collect()),
        pattern,
    )
}
