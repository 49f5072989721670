//! Quantises a model to 8 bits, from samples of its inputs.
//!
//! ```
//! use fewmul::{DType, Options, Session, quantize::Quantizer};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/denoise/denoiser.onnx");
//! let session = Session::open(path, &Options::default())?;
//! let mut quantizer = Quantizer::new(&session, DType::I8)?;
//! # let pictures = session.sample_inputs(&[("image", &[1, 3, 32, 32])])?;
//! for picture in &pictures {
//!     quantizer.observe(&[("image", picture.view())])?;
//! }
//! let quantized = quantizer.finish()?;
//! assert!(quantized.report.outputs[0].error < 0.1);
//! let session = Session::from_bytes(quantized.onnx, &Options::default())?;
//! # Ok::<(), fewmul::Error>(())
//! ```

mod samples;

use std::fmt;

use fewmul_compiler::{Segment, Targets};
use fewmul_ir::{DType, Graph, Kind, Model, Tensor, TensorView};
pub use fewmul_onnx::ExportError;
use fewmul_quantize::{Calibration, Runner};
pub use fewmul_quantize::{
    FloatLayer, FloatReason, LayerError, OutputError, OutputPart, QuantizeError, Report,
};

use crate::{
    Error, Options, Session,
    planner::Planner,
    stages::{self, Stages},
};

/// Gathers the ranges of a model's tensors. Its memory does not grow with the number of samples.
pub struct Quantizer {
    calibration: Calibration<Planner>,
    activations: DType,
    max_error: Option<f64>,
}

/// A quantised model.
#[derive(Clone)]
#[non_exhaustive]
pub struct Quantized {
    /// The content of an ONNX file, with QuantizeLinear and DequantizeLinear around each layer.
    pub onnx: Vec<u8>,
    /// The error of each layer and each output.
    pub report: Report,
}

impl Quantizer {
    /// Starts on the model of `session`. The activations will be [`DType::I8`] or [`DType::U8`].
    ///
    /// It runs on the CPU whatever the session's device, with the session's threads and memory limit.
    pub fn new(session: &Session, activations: DType) -> Result<Self, Error> {
        if !matches!(activations, DType::I8 | DType::U8) {
            let problem = format!("activations must be int8 or uint8, not {activations}");
            return Err(Error::Option(problem));
        }
        let mut ports = session.inputs().iter().chain(session.outputs());
        if let Some(port) = ports.find(|port| port.kind != Kind::Tensor || port.is_optional) {
            let problem = format!("only tensors can be quantised, but '{}' is: {port}", port.name);
            return Err(Error::Option(problem));
        }
        let mut options = Options::default().threads(session.planner.describe().threads);
        options.memory_limit = session.planner.options.memory_limit;
        let planner = Planner::new(&options)?;
        let mut model = Model { overridable: Vec::new(), ..session.model.clone() };
        if !session.is_rewritten {
            model.graph = planner.rewrite(&model.graph)?;
        }
        Ok(Self { calibration: Calibration::new(planner, model)?, activations, max_error: None })
    }

    /// Leaves in float the layers that have these nodes, which are named as in the model and the report.
    ///
    /// If one of the names is unknown, it keeps none and gives [`QuantizeError::UnknownNode`].
    pub fn keep_float(&mut self, nodes: &[impl AsRef<str>]) -> Result<(), Error> {
        Ok(self.calibration.keep_float(&Vec::from_iter(nodes.iter().map(AsRef::as_ref)))?)
    }

    /// Makes [`Self::finish`] leave as few layers in float as it can find, so that no
    /// [output's error](OutputError::error) is over `limit`. A limit of 0.02 is 2%.
    pub fn max_error(&mut self, limit: f64) -> Result<(), Error> {
        if !(limit > 0.0 && limit.is_finite()) {
            return Err(Error::Option(format!(
                "the limit on the error must be a finite number above 0, not {limit}"
            )));
        }
        self.max_error = Some(limit);
        Ok(())
    }

    /// Runs the float model on a tensor for each input's name. The tensors may hold several samples
    /// along their first axis, even if the model's batch size is fixed.
    pub fn observe(&mut self, inputs: &[(&str, TensorView)]) -> Result<(), Error> {
        let samples = samples::Samples::new(self.calibration.model(), inputs)?;
        (0..samples.count).try_for_each(|at| self.calibration.observe(&samples.get(at)?))
    }

    /// Quantises the model for the samples so far, and measures the errors.
    pub fn finish(&self) -> Result<Quantized, Error> {
        let (model, report) = self.calibration.finish(self.activations, self.max_error)?;
        Ok(Quantized { onnx: fewmul_onnx::export(&model)?, report })
    }
}

impl Runner for Planner {
    type Program = Stages;
    type Error = Error;

    fn load(&self, graph: &Graph) -> Result<Stages, Error> {
        Ok(stages::unnumbered(self.rewrite(graph)?))
    }

    fn run(&self, stages: &Stages, inputs: &[TensorView]) -> Result<Vec<Tensor>, Error> {
        let run_segment = &mut |segment: &Segment, inputs: &[TensorView], _: Targets| {
            segment.executable.run(inputs, None)
        };
        let mut runner = crate::runner::Runner { planner: self, budget: self.budget, run_segment };
        let outputs =
            runner.run(stages, inputs.iter().map(|&input| input.into()).collect(), &mut [])?;
        outputs.into_iter().map(|output| Ok(output.into_tensor()?)).collect()
    }
}

impl fmt::Debug for Quantizer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Quantizer").field("activations", &self.activations).finish_non_exhaustive()
    }
}

impl fmt::Debug for Quantized {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Quantized").field("report", &self.report).finish_non_exhaustive()
    }
}
