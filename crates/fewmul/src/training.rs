//! The passes that train a convolution. The axes are in PyTorch's order: feature maps are `[N, C, ...]`,
//! and weights `[K, C / groups, ...]`.
//!
//! ```
//! use fewmul::{Options, training::{Array, Convolution, Layout, Target, Trainer}};
//!
//! let trainer = Trainer::new(&Options::default())?;
//! let (x, dy, mut dw) = (vec![1.0; 4 * 10 * 10], vec![0.5; 6 * 8 * 8], vec![0.0; 6 * 4 * 3 * 3]);
//! trainer.backward_filter(
//!     &Convolution::default(),
//!     &Array::new(&x, &[1, 4, 10, 10], Layout::ChannelsLast)?,
//!     &Array::new(&dy, &[1, 6, 8, 8], Layout::ChannelsLast)?,
//!     Target::new(&mut dw, &[6, 4, 3, 3], Layout::RowMajor)?,
//! )?;
//! assert!(dw.iter().all(|sum| (sum - 32.0).abs() < 1e-3));
//! # Ok::<(), fewmul::Error>(())
//! ```

use std::{fmt, path::Path};

pub use fewmul_cpu::training::{Nesting, PassReport};
use fewmul_cpu::{OpenMp, training::Task};
use fewmul_ir::{
    DType, Fault, Type,
    ops::{Axis, ConvTranspose, Operand, Operands, Operator},
};

pub use crate::passes::{Array, Convolution, Layout, Target};
use crate::{Algorithm, Error, Options, device::kind_of, passes};

/// Threads, working memory and plans for the passes of any number of convolutions. It may be used from
/// several threads at once. The same call gives the same bits every time.
pub struct Trainer {
    pub(crate) passes: Box<dyn passes::Passes>,
    pub(crate) nesting: Nesting,
}

impl Trainer {
    /// Of `options`, it follows the device, the precision, the threads, the memory limit, and [`Algorithm::Direct`].
    pub fn new(options: &Options) -> Result<Self, Error> {
        Self::with_openmp(options, None)
    }

    /// As [`Self::new`], on the threads of the OpenMP runtime that `library` uses, if that is loaded
    /// and uses one. Those threads spin when they are idle, and would slow any others down.
    pub fn sharing_threads_with(
        library: impl AsRef<Path>,
        options: &Options,
    ) -> Result<Self, Error> {
        Self::with_openmp(options, OpenMp::of_library(library.as_ref()))
    }

    fn with_openmp(options: &Options, openmp: Option<OpenMp>) -> Result<Self, Error> {
        let is_direct = options.algorithm == Some(Algorithm::Direct);
        let nesting = if is_direct { Nesting::Direct } else { Nesting::Planes };
        Ok(Self { passes: kind_of(options.device)?.train(options, openmp)?, nesting })
    }

    /// Limits the axes that the weights' gradient may transform. The default is [`Nesting::Planes`].
    pub fn nesting(self, nesting: Nesting) -> Self {
        Self { nesting, ..self }
    }

    /// Computes the output.
    pub fn forward(
        &self,
        convolution: &Convolution,
        input: &Array,
        weights: &Array,
        bias: Option<&Array>,
        output: Target,
    ) -> Result<PassReport, Error> {
        let axes = convolution.axes([input.shape(), weights.shape(), &output.shape])?;
        if let Some(bias) = bias.filter(|bias| bias.shape() != &weights.shape()[..1]) {
            let (bias, weights) = (bias.shape(), weights.shape());
            let problem = format!("the bias {bias:?} does not suit the weights {weights:?}");
            return Err(Fault::Shape(problem).into());
        }
        let operands = Vec::from_iter([input, weights].into_iter().chain(bias));
        self.run(Task::Forward, convolution, &axes, &operands, output)
    }

    /// Computes the input's gradient from the output's.
    pub fn backward_data(
        &self,
        convolution: &Convolution,
        output_gradient: &Array,
        weights: &Array,
        input_gradient: Target,
    ) -> Result<PassReport, Error> {
        let axes =
            convolution.axes([&input_gradient.shape, weights.shape(), output_gradient.shape()])?;
        // This is a transposed convolution, and has the limits of one.
        let (window, groups) = (convolution.window(), convolution.groups);
        let output_sizes = input_gradient.shape[2..].to_vec();
        let transposed = ConvTranspose { window, groups, output_padding: Vec::new(), output_sizes };
        let operands = [output_gradient, weights];
        let [first, second] = operands.map(|operand| Type::new(DType::F32, operand.shape()));
        transposed.infer(Operands(&[&first?, &second?].map(|ty| Operand { ty, value: None })))?;
        self.run(Task::BackwardData, convolution, &axes, &operands, input_gradient)
    }

    /// Computes the weights' gradient from the output's. Its workspace does not grow with the batch or the feature map.
    pub fn backward_filter(
        &self,
        convolution: &Convolution,
        input: &Array,
        output_gradient: &Array,
        weight_gradient: Target,
    ) -> Result<PassReport, Error> {
        let axes =
            convolution.axes([input.shape(), &weight_gradient.shape, output_gradient.shape()])?;
        let operands = [input, output_gradient];
        self.run(Task::BackwardFilter, convolution, &axes, &operands, weight_gradient)
    }

    /// Computes the bias's gradient from the output's.
    pub fn backward_bias(
        &self,
        output_gradient: &Array,
        bias_gradient: &mut [f32],
    ) -> Result<PassReport, Error> {
        let (shape, filters) = (output_gradient.shape(), bias_gradient.len());
        if shape.get(1) != Some(&filters) {
            let problem = format!("the output {shape:?} does not suit a bias of [{filters}]");
            return Err(Fault::Shape(problem).into());
        }
        let target = Target::new(bias_gradient, &[filters], Layout::RowMajor)?;
        self.run(Task::BackwardBias, &Convolution::default(), &[], &[output_gradient], target)
    }

    fn run(
        &self,
        task: Task,
        convolution: &Convolution,
        axes: &[Axis],
        operands: &[&Array],
        result: Target,
    ) -> Result<PassReport, Error> {
        if operands.iter().any(|operand| operand.shape().contains(&0)) {
            result.values.fill(0.0);
            return Ok(PassReport::default());
        }
        let nesting = self.nesting;
        self.passes.run(passes::PassCall { task, nesting, convolution, axes, operands, result })
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Trainer").field("nesting", &self.nesting).finish_non_exhaustive()
    }
}
