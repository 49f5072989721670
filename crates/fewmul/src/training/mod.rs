//! The passes that train a convolution. The axes are in PyTorch's order: maps are `[N, C, ...]`, and
//! weights `[K, C / groups, ...]`.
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

mod arrays;
mod convolution;
pub(crate) mod gpu;

use std::{fmt, path::Path, sync::Arc};

use fewmul_compiler::{CacheLock, Failure};
pub use fewmul_cpu::training::{Nesting, PassReport};
use fewmul_cpu::{
    Cpu, OpenMp,
    training::{Pass, Placement, Request, Task},
};
use fewmul_gpu::Gpu;
use fewmul_ir::{
    Budget, DType, Fault, Type,
    ops::{Axis, ConvTranspose, Operand, Operands, Operator},
};

use self::gpu::Gradients;
pub use self::{
    arrays::{Array, Layout, Target},
    convolution::Convolution,
};
use crate::{Algorithm, Device, Error, Options, device::open_gpu, environment::vector_level};

/// Enough for every pass of a large network. A plan holds no tensors, so it is small.
const CAPACITY: usize = 512;

/// What decides a plan.
#[derive(PartialEq)]
struct Key {
    task: Task,
    convolution: Convolution,
    operands: Vec<Placement>,
    result: (Vec<usize>, Layout),
}

/// Threads, working memory and plans for the passes of any number of convolutions. It may be used from
/// several threads at once. The same call gives the same bits every time.
pub struct Trainer {
    cpu: Cpu,
    /// With it, the only pass is the weights' gradient.
    gpu: Option<Gradients>,
    budget: Budget,
    is_limited: bool,
    nesting: Nesting,
    /// The most recently used first.
    plans: CacheLock<Vec<(Key, Arc<Pass>)>>,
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
        match options.device {
            own if own == Device::Reference || own.is_fpga() => {
                return Err(Error::Option(format!("the {own} device does not train")));
            }
            Device::Cpu => options.check_for_cpu()?,
            _ => {}
        }
        let gpu = open_gpu(options)?
            .map(|(device, _)| Gpu::for_gradients(device, options.precision.format()));
        Ok(Self {
            gpu: gpu.transpose()?.map(Gradients::new),
            is_limited: options.memory_limit.is_some(),
            cpu: Cpu::with_openmp(
                vector_level()?.checked_for_training(),
                options.thread_count()?,
                openmp,
            ),
            budget: options.budget(),
            nesting: if options.algorithm == Some(Algorithm::Direct) {
                Nesting::Direct
            } else {
                Nesting::Planes
            },
            plans: CacheLock::default(),
        })
    }

    /// Limits the axes that the weights' gradient may transform. The default is [`Nesting::Planes`].
    pub fn nesting(self, nesting: Nesting) -> Self {
        self.gpu.iter().for_each(Gradients::forget);
        Self { nesting, plans: CacheLock::default(), ..self }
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
            return Err(Fault::Shape(format!(
                "the bias {:?} does not suit the weights {:?}",
                bias.shape(),
                weights.shape()
            ))
            .into());
        }
        self.run(
            Task::Forward,
            convolution,
            &axes,
            &Vec::from_iter([input, weights].into_iter().chain(bias)),
            output,
        )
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
        let output_sizes = input_gradient.shape[2..].to_vec();
        let transposed = ConvTranspose {
            window: convolution.window(),
            groups: convolution.groups,
            output_padding: Vec::new(),
            output_sizes,
        };
        let types = [
            Type::new(DType::F32, output_gradient.shape())?,
            Type::new(DType::F32, weights.shape())?,
        ];
        transposed.infer(Operands(&types.each_ref().map(|ty| Operand { ty, value: None })))?;
        self.run(
            Task::BackwardData,
            convolution,
            &axes,
            &[output_gradient, weights],
            input_gradient,
        )
    }

    /// Computes the weights' gradient from the output's. Its workspace does not grow with the batch or the map.
    pub fn backward_filter(
        &self,
        convolution: &Convolution,
        input: &Array,
        output_gradient: &Array,
        weight_gradient: Target,
    ) -> Result<PassReport, Error> {
        let axes =
            convolution.axes([input.shape(), &weight_gradient.shape, output_gradient.shape()])?;
        self.run(
            Task::BackwardFilter,
            convolution,
            &axes,
            &[input, output_gradient],
            weight_gradient,
        )
    }

    /// Computes the bias's gradient from the output's.
    pub fn backward_bias(
        &self,
        output_gradient: &Array,
        bias_gradient: &mut [f32],
    ) -> Result<PassReport, Error> {
        let (shape, filters) = (output_gradient.shape(), bias_gradient.len());
        if shape.get(1) != Some(&filters) {
            return Err(Fault::Shape(format!(
                "the output {shape:?} does not suit a bias of [{filters}]"
            ))
            .into());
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
        match (&self.gpu, task, operands) {
            (None, ..) => {}
            (_, Task::BackwardFilter, &[x, dy]) => {
                return self.backward_filter_on_gpu(convolution, [x, dy], result);
            }
            _ => {
                return Err(Error::Option(
                    "a GPU has only the weights' gradient; choose cpu".to_owned(),
                ));
            }
        }
        let placements = operands.iter().map(|operand| operand.placement.clone()).collect();
        let pass = self.plan(
            Key {
                task,
                convolution: convolution.clone(),
                operands: placements,
                result: (result.shape, result.layout),
            },
            axes,
        );
        self.budget
            .allow(pass.report.workspace_bytes.saturating_add(pass.report.copy_bytes))
            .map_err(Failure::Plan)?;
        let values = Vec::from_iter(operands.iter().map(|operand| operand.values));
        Ok(pass.run(&values, result.values)?.clone())
    }

    fn plan(&self, key: Key, axes: &[Axis]) -> Arc<Pass> {
        let mut plans = self.plans.lock();
        if let Some(at) = plans.iter().position(|(known, _)| *known == key) {
            plans[..=at].rotate_right(1);
        } else {
            let request = Request {
                task: key.task,
                groups: key.convolution.groups,
                axes,
                operands: &key.operands,
                shape: &key.result.0,
                channels_last: key.result.1 == Layout::ChannelsLast,
                nesting: self.nesting,
            };
            let pass = Arc::new(Pass::new(&self.cpu, &request));
            plans.insert(0, (key, pass));
            plans.truncate(CAPACITY);
        }
        Arc::clone(&plans[0].1)
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Trainer").field("nesting", &self.nesting).finish_non_exhaustive()
    }
}
