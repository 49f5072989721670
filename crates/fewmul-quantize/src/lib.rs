//! Post-training quantisation to 8 bits, of a rewritten graph.
//!
//! [`Calibration`] runs the float model on each sample once, and keeps a histogram of every tensor
//! that may be quantised. It then evens out each tensor's channels, picks its range, leaves in float
//! what a shared scale would destroy, rounds the weights, puts Quantize and Dequantize nodes around the
//! layers, and compares the two models on a few of the samples.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

mod balance;
mod comparison;
mod declarations;
mod histogram;
mod insert;
mod layers;
mod limit;
mod meter;
mod moments;
mod origins;
mod params;
mod probe;
mod protect;
mod report;
mod residual;
mod scheme;
mod screen;
mod sets;
mod sharing;
mod statistics;
mod subset;
mod trial;
mod weights;

use std::collections::HashSet;

use fewmul_ir::{DType, Graph, Model, Tensor, TensorView, Type};

pub use self::report::{FloatLayer, FloatReason, LayerError, OutputError, OutputPart, Report};
use self::{
    comparison::Comparison, insert::Inserted, layers::Layer, meter::Meter, probe::Probe,
    residual::Residuals, statistics::Statistics, subset::Subset,
};

/// Why a model could not be quantised.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum QuantizeError {
    /// A node rounds to integers, or has weights of one bit.
    #[error("the model is quantised already, at node '{node}'")]
    AlreadyQuantized {
        /// The first such node.
        node: String,
    },
    /// No node is of a kind that is quantised.
    #[error(
        "the model has nothing to quantise: no convolution or dense layer with constant weights, \
         pooling or addition of float activations, outside of branches"
    )]
    NothingToQuantize,
    /// No layer is left to quantise.
    #[error(
        "there is nothing to quantise, since every layer would stay in float: each is named to be \
         kept so, or one scale would destroy a part of its values"
    )]
    AllInFloat,
    /// The error is over the limit unless every layer stays in float.
    #[error("the limit on the error is met only if every layer stays in float")]
    LimitOutOfReach,
    /// A name to keep in float is not in the model.
    #[error("the model has no node '{name}' to keep in float")]
    UnknownNode {
        /// The name that was asked for.
        name: String,
    },
    /// The calibration set is empty.
    #[error("there are no calibration samples")]
    NoSamples,
    /// A calibration sample holds NaN or an infinity.
    #[error("input '{name}' has a calibration value that is NaN or infinite")]
    NonFiniteInput {
        /// The input's name.
        name: String,
    },
    /// A layer holds, reads or gives NaN or an infinity.
    #[error("node '{node}' cannot be quantised: its {part} are NaN, infinite or too large")]
    NonFiniteLayer {
        /// The layer's name in the model.
        node: String,
        /// `weights`, `inputs` or `results`.
        part: &'static str,
    },
}

/// Runs graphs for the quantiser.
pub trait Runner {
    /// A graph that is ready to run.
    type Program;
    /// The caller's error, which loading and running give too.
    type Error: From<QuantizeError>;

    /// Makes `graph` ready to run.
    fn load(&self, graph: &Graph) -> Result<Self::Program, Self::Error>;

    /// Runs a graph that is loaded, and gives its outputs.
    fn run(
        &self,
        program: &Self::Program,
        inputs: &[TensorView],
    ) -> Result<Vec<Tensor>, Self::Error>;
}

/// A model, and what is known so far of the values in it.
pub struct Calibration<R: Runner> {
    runner: R,
    model: Model,
    float: Probe<R>,
    layers: Vec<Layer>,
    /// The layers that the caller wants in float.
    requested: scheme::Exclusions,
    residuals: Residuals,
    statistics: Statistics,
    subset: Subset,
    /// The types of the inputs and then the outputs, in the last sample.
    observed_types: Vec<Type>,
}

impl<R: Runner> Calibration<R> {
    /// Takes a model whose graph is rewritten.
    pub fn new(runner: R, model: Model) -> Result<Self, R::Error> {
        let layers = layers::find(&model.graph)?;
        let tensors = layers.iter().flat_map(Layer::tensors).collect();
        let float = Probe::new(&runner, &model.graph, tensors)?;
        let (statistics, subset) = (Statistics::new(layers.len()), Subset::default());
        let residuals = Residuals::find(&model.graph, &layers);
        Ok(Self {
            runner,
            model,
            float,
            layers,
            requested: scheme::Exclusions::default(),
            residuals,
            statistics,
            subset,
            observed_types: Vec::new(),
        })
    }

    /// The float model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Leaves in float the layers that stand for any of these nodes. A failure leaves no trace.
    pub fn keep_float(&mut self, names: &[&str]) -> Result<(), QuantizeError> {
        let graph = &self.model.graph;
        // A constant may share its name with a tensor, and there is nothing to keep for that.
        let nodes = graph.all_nodes().into_iter();
        let operations = nodes.filter(|node| node.op.operator().is_some());
        let known: HashSet<_> = operations.flat_map(|op| &op.names).map(String::as_str).collect();
        if let Some(&name) = names.iter().find(|name| !known.contains(*name)) {
            return Err(QuantizeError::UnknownNode { name: name.to_owned() });
        }
        let names: HashSet<_> = names.iter().copied().collect();
        for layer in &self.layers {
            if layer.names(graph).iter().any(|name| names.contains(name.as_str())) {
                self.requested.layers.insert(layer.number, FloatReason::Requested);
                self.statistics.ignore(layer);
            }
        }
        Ok(())
    }

    /// Takes in one sample: a tensor for each input, in order. One that fails leaves no trace.
    pub fn observe(&mut self, inputs: &[TensorView]) -> Result<(), R::Error> {
        for (port, input) in self.model.inputs.iter().zip(inputs) {
            if !input.floats().all(f64::is_finite) {
                return Err(QuantizeError::NonFiniteInput { name: port.name.clone() }.into());
            }
        }
        let values = self.float.run(&self.runner, inputs)?;
        self.statistics.add(&self.model.graph, &self.layers, &self.residuals, &values)?;
        let outputs = values.outputs.iter().map(Tensor::view);
        self.observed_types = inputs.iter().copied().chain(outputs).map(Type::from).collect();
        self.subset.offer(inputs);
        Ok(())
    }

    /// The quantised model, whose activations are of `dtype`, which is int8 or uint8. With
    /// a `limit`, enough layers stay in float that no output's error is over it.
    pub fn finish(&self, dtype: DType, limit: Option<f64>) -> Result<(Model, Report), R::Error> {
        if self.subset.offered() == 0 {
            return Err(QuantizeError::NoSamples.into());
        }
        let (graph, samples) = (&self.model.graph, self.subset.kept());
        let basis =
            scheme::Basis { graph, layers: &self.layers, statistics: &self.statistics, dtype };
        let mut exclusions = self.requested.clone();
        protect::protect(basis, &self.runner, &self.float, samples, &mut exclusions)?;
        let mut scheme = basis.scheme(&exclusions);
        if scheme.layers.is_empty() {
            if exclusions.layers.is_empty() && exclusions.tensors.is_empty() {
                return Err(QuantizeError::NothingToQuantize.into());
            }
            return Err(QuantizeError::AllInFloat.into());
        }
        let outputs: Vec<_> = graph.outputs().iter().map(|output| output.node).collect();
        let meter = Meter::new(&self.runner, graph, &outputs, samples)?;
        if let Some(limit) = limit {
            exclusions = limit::meet(basis, &meter, &exclusions, limit)?;
            scheme = basis.scheme(&exclusions);
            if scheme.layers.is_empty() {
                return Err(QuantizeError::LimitOutOfReach.into());
            }
        }
        let inserted = insert::insert(basis, &scheme)?;
        let comparison = self.compare(basis, &scheme, &inserted)?;
        // Watching the layers changes the kernels, and with them how ties are rounded. The outputs
        // are measured without that, as they are in use and in the search for a limit.
        let readings = meter.measure(&inserted.graph)?;
        let output_error = |(port, reading)| comparison::output_error(graph, port, reading);
        let report = Report {
            samples: self.subset.offered(),
            measured_samples: samples.len(),
            layers: comparison.layers(),
            float_layers: comparison.float_layers(&exclusions),
            outputs: self.model.outputs.iter().zip(&readings).map(output_error).collect(),
        };

        let (inputs, outputs) = self.observed_types.split_at(self.model.inputs.len());
        let model = Model {
            graph: inserted.graph.prune(),
            inputs: declarations::completed(&self.model.inputs, inputs),
            overridable: Vec::new(),
            outputs: declarations::completed(&self.model.outputs, outputs),
            metadata: self.model.metadata.clone(),
            description: self.model.description.clone(),
        };
        Ok((model, report))
    }

    fn compare<'a>(
        &self,
        basis: scheme::Basis<'a>,
        scheme: &'a scheme::Scheme,
        inserted: &'a Inserted,
    ) -> Result<Comparison<'a>, R::Error> {
        let results = inserted.layers.iter().map(|layer| layer.result).collect();
        let rounded = Probe::new(&self.runner, &inserted.graph, results)?;
        let mut comparison = Comparison::new(basis, scheme, inserted);
        for sample in self.subset.kept() {
            let inputs: Vec<_> = sample.iter().map(Tensor::view).collect();
            let expected = self.float.run(&self.runner, &inputs)?;
            comparison.add(&self.residuals, &expected, &rounded.run(&self.runner, &inputs)?);
        }
        Ok(comparison)
    }
}
