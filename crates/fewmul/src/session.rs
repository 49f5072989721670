//! Loads a model, and runs it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use fewmul_compiler::{CacheLock, Failure, Stage, Targets};
use fewmul_format::Compiled;
use fewmul_ir::{Budget, Description, Model, Port, Tensor, Type, Value};
use fewmul_onnx::Imported;

use crate::{
    Error, Options, choices,
    load::{self, Source},
    planner::Planner,
    ports,
    runner::{RunSegment, Runner},
    stages::{self, Stages},
};

/// A model that is ready to run.
///
/// Each new set of input shapes is planned on first use, and shares the weights that are packed
/// already. One session may be used from several threads at once.
pub struct Session {
    /// Its graph is the rewritten one, whose weights the stages share. Rewrites use weights up, so a
    /// model with overridable ones keeps the graph as its file has it.
    pub(crate) model: Model,
    pub(crate) is_rewritten: bool,
    /// The model's file, with links resolved.
    pub(crate) file: Option<PathBuf>,
    /// The files of its external weights.
    weight_files: Vec<PathBuf>,
    /// The stages of the last run that replaced weights.
    overriding: CacheLock<Option<Arc<Overriding>>>,
    /// Whether the latest run of all is one that replaced weights.
    is_overridden: AtomicBool,
    pub(crate) stages: Arc<Stages>,
    pub(crate) planner: Planner,
}

/// The model with some of its weights as inputs.
struct Overriding {
    weights: BTreeSet<String>,
    /// The model's own inputs and those of the weights that it uses, in the stages' order.
    inputs: Vec<String>,
    stages: Arc<Stages>,
}

impl Session {
    /// Loads an ONNX file and any files of weights beside it, or a file from [`Self::save`]. The
    /// content tells which it is.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        let path = path.as_ref();
        Self::new(options, path.canonicalize().ok(), |budget| load::from_path(path, budget))
    }

    /// Loads the content of an ONNX file that holds all its weights, or of a file from [`Self::save`].
    pub fn from_bytes(
        bytes: impl AsRef<[u8]> + Into<Vec<u8>>,
        options: &Options,
    ) -> Result<Self, Error> {
        Self::new(options, None, |budget| load::from_bytes(bytes, budget))
    }

    /// The files that the model was loaded from, which nothing may replace.
    #[doc(hidden)]
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.file.iter().chain(&self.weight_files).map(PathBuf::as_path)
    }

    pub(crate) fn new(
        options: &Options,
        file: Option<PathBuf>,
        read: impl FnOnce(&mut Budget) -> Result<Source, Error>,
    ) -> Result<Self, Error> {
        let mut planner = Planner::new(options)?;
        let source = read(&mut planner.budget)?;
        Self::with_planner(planner, file, source)
    }

    /// The weights of `source` have been paid for from the planner's budget.
    pub(crate) fn with_planner(
        mut planner: Planner,
        file: Option<PathBuf>,
        source: Source,
    ) -> Result<Self, Error> {
        let (mut model, mut is_rewritten, weight_files, denotations) = match source {
            Source::Onnx(Imported { model, weight_files, denotations }) => {
                (model, false, weight_files, denotations)
            }
            Source::Compiled(Compiled { model, is_rewritten, choices }) => {
                let hardware = planner.device().hardware();
                planner.saved = Some(choices::adopt(choices, hardware, &mut planner.options));
                (model, is_rewritten, Vec::new(), Vec::new())
            }
        };
        ports::fix_sizes(&mut model, &denotations, &planner.options.sizes)?;
        planner.device().check_model(&model.graph, file.as_deref())?;
        let graph =
            if is_rewritten { model.graph.clone() } else { planner.rewrite(&model.graph)? };
        if planner.device().wants_rewrites() && model.overridable.is_empty() {
            (model.graph, is_rewritten) = (graph.clone(), true);
        }
        let stages = stages::numbered(graph.clone());
        if let [Stage::Static(only)] = Vec::from_iter(stages.parts())[..]
            && !only.stage.deciding.contains(&true)
        {
            ports::infer_output_shapes(&mut model, &graph, planner.budget);
        }
        let session = Self {
            model,
            is_rewritten,
            file,
            weight_files,
            overriding: CacheLock::default(),
            is_overridden: AtomicBool::new(false),
            stages: Arc::new(stages),
            planner,
        };
        if session.model.inputs.iter().all(|port| port.fixed_shape().is_some()) {
            session.prepare(&[])?;
        }
        Ok(session)
    }

    /// The inputs to feed. Weights that the file lists as inputs are not among them.
    pub fn inputs(&self) -> &[Port] {
        &self.model.inputs
    }

    /// The weights that the file lists as inputs. A run may feed any of them, to replace it for that
    /// run. They are then packed on each such run.
    pub fn overridable_inputs(&self) -> &[Port] {
        &self.model.overridable
    }

    /// The outputs, in the order that [`Self::run`] returns them.
    pub fn outputs(&self) -> &[Port] {
        &self.model.outputs
    }

    /// The model's free-form properties.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.model.metadata
    }

    /// What the model's file says of its origin.
    pub fn description(&self) -> &Description {
        &self.model.description
    }

    /// Plans for these input shapes now, rather than on the first run.
    ///
    /// An input may be left out if its shape is fixed but for the first axis, which is then 1.
    pub fn prepare(&self, shapes: &[(&str, &[usize])]) -> Result<(), Error> {
        let types = ports::types(self.inputs(), shapes)?;
        self.is_overridden.store(false, Relaxed);
        // Later stages, and a stage whose shapes depend on an input's value, have to wait for data.
        if let Some((Stage::Static(cache), fed_by)) = self.stages.first()
            && !cache.stage.deciding.contains(&true)
        {
            let key = fed_by.into_iter().map(|input| (types[input].clone(), None)).collect();
            cache.plan_for_key(key, &self.planner)?;
        }
        Ok(())
    }

    /// Plans for `inputs`, and gives the type of each output that a run on them can write to a
    /// [buffer](crate::RunOptions::output) without a copy. Those of later stages are not known yet.
    #[doc(hidden)]
    pub fn output_types(&self, inputs: &[(&str, Value)]) -> Result<Vec<Option<Type>>, Error> {
        let mut types = vec![None; self.outputs().len()];
        if let Some((Stage::Static(cache), fed_by)) = self.stages.first() {
            let named = Vec::from_iter(inputs.iter().map(|(name, value)| (*name, value)));
            let ordered = ports::in_order(self.inputs(), &named)?;
            let views =
                fed_by.into_iter().map(|at| ordered[at].view()).collect::<Result<Vec<_>, _>>()?;
            let entry = cache.plan_for(&views, &self.planner)?;
            for (at, ty) in self.stages.outputs_of_first().iter().zip(&entry.outputs) {
                if let Some(at) = *at {
                    types[at] = ty.clone();
                }
            }
        }
        Ok(types)
    }

    /// Repeatable sample data for each of [`Self::inputs`], with shapes as in [`Self::prepare`].
    pub fn sample_inputs(&self, shapes: &[(&str, &[usize])]) -> Result<Vec<Tensor>, Error> {
        let mut budget = self.planner.budget;
        let sample = |(ty, seed): (Type, u64)| {
            budget.spend(ty.bytes()).map_err(Failure::Plan)?;
            Ok(Tensor::sample(ty.dtype, &ty.shape, seed)?)
        };
        ports::types(self.inputs(), shapes)?.into_iter().zip(0..).map(sample).collect()
    }

    /// Checks the inputs, plans each stage as its own become known, and hands its segments to `run_segment`.
    pub(crate) fn run_values(
        &self,
        inputs: &[(&str, Value)],
        targets: Targets,
        run_segment: &mut RunSegment,
    ) -> Result<Vec<Value<'static>>, Error> {
        let (weights, inputs): (Vec<_>, Vec<_>) = inputs
            .iter()
            .map(|(name, value)| (*name, value))
            .partition(|(name, _)| self.is_weight(name));
        let mut ordered = ports::in_order(self.inputs(), &inputs)?;
        let (stages, weights) = self.stages_for(&weights)?;
        ordered.extend(weights);
        let mut runner =
            Runner { planner: &self.planner, budget: self.planner.budget, run_segment };
        let outputs = self.outputs().iter().zip(runner.run(&stages, ordered, targets)?);
        outputs.map(|(port, value)| ports::output(port, value)).collect()
    }

    pub(crate) fn is_weight(&self, name: &str) -> bool {
        self.model.overridable.iter().any(|port| port.name == name)
    }

    /// The stages for a run that replaces `weights`, and the values that follow the model's own inputs.
    pub(crate) fn stages_for<'a>(
        &self,
        weights: &[(&str, &Value<'a>)],
    ) -> Result<(Arc<Stages>, Vec<Value<'a>>), Error> {
        if weights.is_empty() {
            self.is_overridden.store(false, Relaxed);
            return Ok((Arc::clone(&self.stages), Vec::new()));
        }
        let mut weights = ports::weights(self.overridable_inputs(), weights)?;
        let overriding = self.overriding(weights.keys().cloned().collect())?;
        self.is_overridden.store(true, Relaxed);
        let used = overriding.inputs[self.inputs().len()..].iter();
        Ok((Arc::clone(&overriding.stages), used.filter_map(|name| weights.remove(name)).collect()))
    }

    fn overriding(&self, weights: BTreeSet<String>) -> Result<Arc<Overriding>, Failure> {
        let mut latest = self.overriding.lock();
        if let Some(known) = latest.as_ref().filter(|known| known.weights == weights) {
            return Ok(Arc::clone(known));
        }
        let names = Vec::from_iter(weights.iter().map(String::as_str));
        let graph = self.model.graph.with_inputs(&names);
        let inputs = graph.inputs().map(|id| graph[id].label().to_owned()).collect();
        let stages = Arc::new(stages::unnumbered(self.planner.rewrite(&graph)?));
        Ok(Arc::clone(latest.insert(Arc::new(Overriding { weights, inputs, stages }))))
    }

    /// The stages that were last run or prepared: the session's own, unless that run replaced weights.
    pub(crate) fn latest_stages(&self) -> Arc<Stages> {
        let latest = self.overriding.lock();
        let overriding = latest.as_ref().filter(|_| self.is_overridden.load(Relaxed));
        Arc::clone(overriding.map_or(&self.stages, |overriding| &overriding.stages))
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Model { inputs, outputs, .. } = &self.model;
        let mut fields = f.debug_struct("Session");
        fields.field("inputs", inputs).field("outputs", outputs).finish_non_exhaustive()
    }
}
