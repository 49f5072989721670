use std::{
    collections::BTreeMap,
    fmt,
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use fewmul_compiler::{CacheLock, Failure, Plan, Stage};
use fewmul_cpu::Cpu;
use fewmul_ir::{Dim, Graph, Port, Tensor, TensorView, Type};
use fewmul_onnx::ImportError;

use crate::{
    Device, Error, Options,
    options::vector_level,
    stages::{Planner, RunPlan, Stages},
};

/// Protobuf's limit. Larger models keep their weights in other files.
const MAX_FILE_BYTES: u64 = 2 << 30;

/// A model that is ready to run.
///
/// Each new set of input shapes is planned on first use, and shares the weights that are packed
/// already. One session may be used from several threads at once.
pub struct Session {
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    metadata: BTreeMap<String, String>,
    overridable: Vec<Port>,
    overrides: Option<Overrides>,
    pub(crate) stages: Stages,
    pub(crate) planner: Planner,
    pub(crate) threads: usize,
}

/// What it takes to run with some weights replaced. Folding has used them up, so that needs the
/// graph as the file has it.
struct Overrides {
    graph: Graph,
    /// The names that were replaced last, and the stages for that.
    latest: CacheLock<Option<(Vec<String>, Arc<Stages>)>>,
}

impl Session {
    /// Loads an ONNX file, and any files of weights beside it.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        let path = path.as_ref();
        let failed = |cause| Error::Read { path: path.into(), cause };
        let too_large =
            || failed(io::Error::other("it is over the limit of 2 GiB for an ONNX file"));
        let file = File::open(path).map_err(failed)?;
        let size = file.metadata().map_err(failed)?.len();
        if size > MAX_FILE_BYTES {
            return Err(too_large());
        }
        options.budget().allow(size as usize).map_err(Failure::Plan)?;
        // A pipe has no size to go by.
        let mut bytes = Vec::with_capacity(size as usize);
        if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(failed)? as u64
            > MAX_FILE_BYTES
        {
            return Err(too_large());
        }
        Self::load(bytes, Some(path), options)
    }

    /// Loads a serialised ONNX model that holds all its weights.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>, options: &Options) -> Result<Self, Error> {
        Self::load(bytes.into(), None, options)
    }

    fn load(bytes: Vec<u8>, path: Option<&Path>, options: &Options) -> Result<Self, Error> {
        let threads = options.thread_count()?;
        let mut budget = options.budget();
        let model = fewmul_onnx::import(bytes, path, &mut budget).map_err(|cause| match cause {
            ImportError::Interrupted => Error::Interrupted,
            ImportError::Memory(fault) => Failure::Plan(fault).into(),
            cause => Error::Model { path: path.map(Path::to_path_buf), cause },
        })?;
        let cpu = match options.device {
            Device::Cpu => Some(Cpu::new(vector_level()?.checked(), threads)),
            Device::Reference => None,
        };
        let threads = if cpu.is_some() { threads } else { 1 };
        let planner = Planner { cpu, options: options.clone(), budget };
        let session = Self {
            stages: planner.stages(&model.graph)?,
            overrides: (!model.overridable.is_empty())
                .then(|| Overrides { graph: model.graph, latest: CacheLock::default() }),
            inputs: model.inputs,
            outputs: model.outputs,
            metadata: model.metadata,
            overridable: model.overridable,
            planner,
            threads,
        };
        if session.inputs.iter().all(|port| port.fixed_shape().is_some()) {
            session.prepare(&[])?;
        }
        Ok(session)
    }

    /// The inputs to feed. Weights that the file lists as inputs are not among them.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The weights that the file lists as inputs. A run may feed any of them, to replace it for that
    /// run. They are then packed on each such run.
    pub fn overridable_inputs(&self) -> &[Port] {
        &self.overridable
    }

    /// The outputs, in the order that [`Self::run`] returns them.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// The model's free-form properties.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Runs the model on a tensor for each input's name, and returns all its outputs.
    pub fn run(&self, inputs: &[(&str, TensorView)]) -> Result<Vec<Tensor>, Error> {
        self.run_plans(inputs, &mut Plan::run)
    }

    /// Plans for these input shapes now, rather than on the first run.
    ///
    /// An input may be left out if its shape is fixed but for the first axis, which is then 1.
    pub fn prepare(&self, shapes: &[(&str, &[usize])]) -> Result<(), Error> {
        let types = self.input_types(shapes)?;
        // Later stages, and a stage whose shapes depend on an input's value, have to wait for data.
        if let Some((Stage::Static(cache), fed_by)) = self.stages.first()
            && !cache.stage.deciding.contains(&true)
        {
            let key = fed_by.into_iter().map(|input| (types[input].clone(), None)).collect();
            cache.plan_for_key(key, &self.planner)?;
        }
        Ok(())
    }

    /// Repeatable sample data for each of [`Self::inputs`], with shapes as in [`Self::prepare`].
    pub fn sample_inputs(&self, shapes: &[(&str, &[usize])]) -> Result<Vec<Tensor>, Error> {
        let mut budget = self.planner.budget;
        let sample = |(ty, seed): (Type, u64)| {
            budget.spend(ty.bytes()).map_err(Failure::Plan)?;
            Ok(Tensor::sample(ty.dtype, &ty.shape, seed)?)
        };
        self.input_types(shapes)?.into_iter().zip(0..).map(sample).collect()
    }

    /// Plans each stage as its inputs become known, and hands it to `run_plan`.
    pub(crate) fn run_plans(
        &self,
        inputs: &[(&str, TensorView)],
        run_plan: &mut RunPlan,
    ) -> Result<Vec<Tensor>, Error> {
        let weight = |name: &str| self.overridable.iter().find(|port| port.name == name);
        let (weights, inputs): (Vec<_>, Vec<_>) =
            inputs.iter().copied().partition(|(name, _)| weight(name).is_some());
        let mut ordered = Vec::new();
        for (port, tensor) in self.inputs.iter().zip(self.by_port(&inputs)?) {
            let tensor = tensor.ok_or_else(|| input_error(&port.name, "is missing"))?;
            check_input(port, &tensor.into())?;
            ordered.push(tensor);
        }
        let Some(overrides) = self.overrides.as_ref().filter(|_| !weights.is_empty()) else {
            return Ok(self.planner.run(&self.stages, &ordered, run_plan)?);
        };

        weights.iter().try_for_each(|&(name, tensor)| {
            weight(name).map_or(Ok(()), |port| check_input(port, &tensor.into()))
        })?;
        let graph =
            overrides.graph.with_inputs(&Vec::from_iter(weights.iter().map(|(name, _)| *name)));
        let names: Vec<_> = graph.inputs().map(|id| graph[id].label().to_owned()).collect();
        let tensor = |name: &String| {
            weights.iter().chain(&inputs).find(|(own, _)| own == name).map(|(_, tensor)| *tensor)
        };
        let ordered: Vec<_> = names.iter().filter_map(tensor).collect();
        let mut latest = overrides.latest.lock();
        let stages = match &*latest {
            Some((known, stages)) if *known == names => Arc::clone(stages),
            _ => Arc::clone(&latest.insert((names, Arc::new(self.planner.stages(&graph)?))).1),
        };
        drop(latest);
        Ok(self.planner.run(&stages, &ordered, run_plan)?)
    }

    fn input_types(&self, shapes: &[(&str, &[usize])]) -> Result<Vec<Type>, Error> {
        let input_type = |(port, shape): (&Port, Option<&[usize]>)| {
            let shape = shape.map(<[_]>::to_vec).or_else(|| default_shape(port));
            let free = || input_error(&port.name, format!("is {port}, so its shape must be given"));
            let ty = Type::new(port.dtype, shape.ok_or_else(free)?);
            let ty =
                ty.map_err(|fault| input_error(&port.name, format!("is too large: {fault}")))?;
            check_input(port, &ty).map(|()| ty)
        };
        self.inputs.iter().zip(self.by_port(shapes)?).map(input_type).collect()
    }

    /// Sorts named values into the order of the inputs.
    fn by_port<T: Copy>(&self, named: &[(&str, T)]) -> Result<Vec<Option<T>>, Error> {
        let mut sorted = vec![None; self.inputs.len()];
        for &(name, value) in named {
            let Some(at) = self.inputs.iter().position(|port| port.name == name) else {
                let known: Vec<_> = self.inputs.iter().map(|p| format!("'{}'", p.name)).collect();
                let problem = format!("is not in the model, whose inputs are {}", known.join(", "));
                return Err(input_error(name, problem));
            };
            if sorted[at].replace(value).is_some() {
                return Err(input_error(name, "is given twice"));
            }
        }
        Ok(sorted)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("Session");
        fields.field("inputs", &self.inputs).field("outputs", &self.outputs).finish_non_exhaustive()
    }
}

fn default_shape(port: &Port) -> Option<Vec<usize>> {
    let size = |(axis, dim): (usize, &Dim)| match dim {
        Dim::Fixed(size) => Some(*size),
        Dim::Free(_) => (axis == 0).then_some(1),
    };
    port.shape.as_ref()?.iter().enumerate().map(size).collect()
}

fn check_input(port: &Port, ty: &Type) -> Result<(), Error> {
    if ty.dtype == port.dtype && port.accepts(&ty.shape) {
        return Ok(());
    }
    Err(input_error(&port.name, format!("must be {port}, but is {ty}")))
}

fn input_error(name: &str, problem: impl Into<String>) -> Error {
    Error::Input { name: name.to_owned(), problem: problem.into() }
}
