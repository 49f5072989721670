use std::{collections::BTreeMap, fmt, fs, path::Path};

use fewmul_compiler::{Failure, Plan, Sequence};
use fewmul_cpu::Cpu;
use fewmul_ir::{Dim, Port, Tensor, TensorView, Type, TypedGraph};

use crate::{Algorithm, Device, Error, Options, cache::PlanCache, options::vector_level};

/// A model that is ready to run.
///
/// Each new set of input shapes is planned on first use, and shares the weights that are packed
/// already. One session may be used from several threads at once.
pub struct Session {
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    metadata: BTreeMap<String, String>,
    pub(crate) stages: Sequence<PlanCache>,
    pub(crate) threads: usize,
    /// Without it, everything runs on the reference interpreter.
    pub(crate) cpu: Option<Cpu>,
    algorithm: Algorithm,
}

impl Session {
    /// Loads an ONNX file, and any files of weights beside it.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        let path = path.as_ref();
        let bytes = fs::read(path).map_err(|cause| Error::Read { path: path.into(), cause })?;
        Self::load(bytes, Some(path), options)
    }

    /// Loads a serialised ONNX model that holds all its weights.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>, options: &Options) -> Result<Self, Error> {
        Self::load(bytes.into(), None, options)
    }

    fn load(bytes: Vec<u8>, path: Option<&Path>, options: &Options) -> Result<Self, Error> {
        let threads = options.thread_count()?;
        let model = fewmul_onnx::import(bytes, path.and_then(Path::parent))
            .map_err(|cause| Error::Model { path: path.map(Path::to_path_buf), cause })?;
        let (mut graph, mut cpu) = (model.graph, None);
        if options.device == Device::Cpu {
            graph = fewmul_compiler::rewrite(&graph)?;
            cpu = Some(Cpu::new(vector_level()?.checked(), threads));
        }
        let session = Self {
            stages: fewmul_compiler::stages(&graph).map(PlanCache::new),
            inputs: model.inputs,
            outputs: model.outputs,
            metadata: model.metadata,
            threads: if cpu.is_some() { threads } else { 1 },
            cpu,
            algorithm: options.algorithm,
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
        self.run_plans(inputs, Plan::run)
    }

    /// Plans for these input shapes now, rather than on the first run.
    ///
    /// An input may be left out if its shape is fixed but for the first axis, which is then 1.
    pub fn prepare(&self, shapes: &[(&str, &[usize])]) -> Result<(), Error> {
        let types = self.input_types(shapes)?;
        // Later stages, and a stage whose shapes depend on an input's value, have to wait for data.
        let first = self.stages.first().filter(|(cache, _)| !cache.stage.deciding.contains(&true));
        if let Some((cache, fed_by)) = first {
            let key = fed_by.into_iter().map(|input| (types[input].clone(), None)).collect();
            cache.plan_for_key(key, |graph| self.build_plan(graph))?;
        }
        Ok(())
    }

    /// Repeatable sample data for each of [`Self::inputs`], with shapes as in [`Self::prepare`].
    pub fn sample_inputs(&self, shapes: &[(&str, &[usize])]) -> Result<Vec<Tensor>, Error> {
        let sample = |(ty, seed): (Type, u64)| Ok(Tensor::sample(ty.dtype, &ty.shape, seed)?);
        self.input_types(shapes)?.into_iter().zip(0..).map(sample).collect()
    }

    /// Plans each stage as its inputs become known, and hands it to `run_plan`.
    pub(crate) fn run_plans(
        &self,
        inputs: &[(&str, TensorView)],
        mut run_plan: impl FnMut(&Plan, &[TensorView]) -> Result<Vec<Tensor>, Failure>,
    ) -> Result<Vec<Tensor>, Error> {
        let checked = |(port, tensor): (&Port, Option<TensorView<'_>>)| {
            let tensor = tensor.ok_or_else(|| input_error(&port.name, "is missing"))?;
            check_input(port, &tensor.into())
        };
        let given = self.by_port(inputs)?;
        self.inputs.iter().zip(given.iter().copied()).try_for_each(checked)?;
        let ordered: Vec<_> = given.into_iter().flatten().collect();
        Ok(self.stages.run(&ordered, |cache, inputs| {
            run_plan(&*cache.plan_for(inputs, |graph| self.build_plan(graph))?, inputs)
        })?)
    }

    fn build_plan(&self, graph: &TypedGraph) -> Result<Plan, Failure> {
        let preferred = (self.algorithm != Algorithm::Auto).then(|| self.algorithm.name());
        match &self.cpu {
            Some(cpu) => Plan::build(cpu, graph, preferred),
            None => Ok(Plan::reference(graph)),
        }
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
