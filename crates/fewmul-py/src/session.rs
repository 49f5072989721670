//! A session as Python sees it. `run` checks its own arguments, to keep each call short.

use std::{collections::BTreeMap, path::PathBuf, str::FromStr};

use fewmul::{Dim, Options, Port, TensorView, fpga::Architecture};
use pyo3::{
    prelude::*,
    pybacked::PyBackedStr,
    types::{PyBytes, PyMapping},
};

use crate::{
    arrays::{self, Input, into_array},
    devices,
    error::{error, without_gil, without_gil_until, wrong_type},
    run_options::Terminate,
};

/// A name, NumPy's name for the element type, and the axes if their number is known.
type Declaration = (String, String, Option<Vec<Axis>>);

/// Each input's name, and its array.
type Feed<'a, 'py> = Vec<(&'a str, Box<dyn Input + 'py>)>;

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

    fn run<'py>(
        &self,
        output_names: &Bound<'py, PyAny>,
        feed: &Bound<'py, PyAny>,
        run_options: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let terminate = Terminate::of(run_options)?;
        let wanted = self.output_positions(output_names)?;
        let inputs = self.read_feed(feed, "input_feed")?;
        let views = views(&inputs)?;
        let mut outputs =
            without_gil_until(feed.py(), || terminate.check(), || self.0.run(&views))?;
        if !wanted.is_empty() {
            // The full list is dropped here, which leaves each clone the only owner of its memory.
            outputs = wanted.into_iter().map(|at| outputs[at].clone()).collect();
        }
        outputs.into_iter().map(|tensor| into_array(feed.py(), tensor)).collect()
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
    /// The positions of the named outputs. There are none for `None`, which like an empty list asks for every output.
    fn output_positions(&self, names: &Bound<PyAny>) -> PyResult<Vec<usize>> {
        let list = names.extract::<Option<Vec<PyBackedStr>>>();
        let list = list.map_err(|_| wrong_type("output_names", "a list of str, or None", names))?;
        list.iter().flatten().map(|name| position(self.0.outputs(), "output", name)).collect()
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
                None => &self.0.inputs()[position(self.0.inputs(), "input", name)?],
            };
            Ok((port.name.as_str(), arrays::input(port, &value)?))
        };
        mapping.items()?.iter().map(read).collect()
    }
}

/// Parses the name of an option's value, if one is given.
fn choice<T: FromStr<Err = fewmul::Error>>(name: Option<&str>) -> PyResult<Option<T>> {
    name.map(str::parse).transpose().map_err(error)
}

pub fn views<'a>(feed: &'a Feed) -> PyResult<Vec<(&'a str, TensorView<'a>)>> {
    feed.iter().map(|(name, input)| Ok((*name, input.view()?))).collect()
}

fn position(ports: &[Port], kind: &str, name: &str) -> PyResult<usize> {
    ports.iter().position(|port| port.name == name).ok_or_else(|| {
        let known = Vec::from_iter(ports.iter().map(|port| format!("'{}'", port.name))).join(", ");
        error(format!("{kind} '{name}' is not in the model, whose {kind}s are {known}"))
    })
}

fn declaration(port: &Port) -> Declaration {
    let axis = |dim: &Dim| match dim {
        Dim::Fixed(size) => Axis::Size(*size),
        Dim::Free(name) => Axis::Name(name.clone()),
    };
    let axes = port.shape.as_ref().map(|dims| dims.iter().map(axis).collect());
    (port.name.clone(), port.dtype.to_string(), axes)
}
