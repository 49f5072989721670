//! The weights' gradient on a GPU.

use std::{collections::HashMap, sync::Arc};

use fewmul_compiler::{
    CacheLock,
    geometry::Geometry,
    view::{BufferId, View},
};
use fewmul_gpu::{
    Format, Gpu,
    gradient::{Gradient, Operand, Report, Request},
};
use fewmul_ir::{DType, Fault, Type};

use super::{Array, CAPACITY, Convolution, Layout, PassReport, Target, Trainer};
use crate::{Error, Precision};

/// A tensor in a GPU's memory.
#[derive(Clone, Debug)]
pub struct DeviceArray {
    /// Where its first element lies.
    pub address: u64,
    /// What its elements are.
    pub precision: Precision,
    /// The sizes of its axes.
    pub shape: Vec<usize>,
    /// The elements from one index to the next, on each axis.
    pub strides: Vec<usize>,
}

impl DeviceArray {
    fn operand(&self) -> Result<Operand, Fault> {
        let ty = Type::new(DType::F32, &*self.shape)?;
        let reach = self
            .shape
            .iter()
            .zip(&self.strides)
            .map(|(&size, &stride)| size as u128 * stride as u128);
        if self.strides.len() != self.shape.len()
            || ty.elements() == 0
            || reach.sum::<u128>() > 1 << 60
        {
            return Err(Fault::Shape(format!(
                "{:?} with strides {:?} is empty or no tensor",
                self.shape, self.strides
            )));
        }
        let strides = self.strides.iter().map(|&stride| stride as isize).collect();
        let view = View { buffer: BufferId(0), offset: 0, shape: self.shape.clone(), strides };
        Ok(Operand { view: view.broadcast(&self.shape), format: self.precision.format() })
    }
}

type Key = (Convolution, [Operand; 2], View);

/// A GPU, and the gradients that have been compiled for it.
pub(super) struct Gradients {
    gpu: Gpu,
    compiled: CacheLock<HashMap<Key, Arc<Gradient>>>,
}

impl Gradients {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, compiled: CacheLock::default() }
    }

    pub fn forget(&self) {
        self.compiled.lock().clear();
    }
}

fn describe(report: &Report, copy_bytes: usize) -> PassReport {
    let mut own = PassReport::default();
    (own.algorithm, own.tasks) = (report.algorithm.clone(), report.blocks);
    (own.workspace_bytes, own.copy_bytes) = (report.workspace_bytes, copy_bytes);
    own
}

impl Trainer {
    fn gradients(&self) -> Result<&Gradients, Error> {
        self.gpu
            .as_ref()
            .ok_or_else(|| Error::Option("a GPU's memory needs a trainer for that GPU".to_owned()))
    }

    fn gradient(
        &self,
        convolution: &Convolution,
        operands: [Operand; 2],
        result: View,
    ) -> Result<Arc<Gradient>, Error> {
        let (Gradients { gpu, compiled }, key) =
            (self.gradients()?, (convolution.clone(), operands, result));
        let mut compiled = compiled.lock();
        if let Some(known) = compiled.get(&key) {
            return Ok(Arc::clone(known));
        }
        let (_, operands, result) = key.clone();
        let [input, output] = operands.each_ref().map(|operand| &operand.view.shape[..]);
        let layer = Geometry::new(
            input,
            output,
            convolution.groups,
            &convolution.axes([input, &result.shape, output])?,
        );
        let request = Request {
            layer,
            operands,
            result,
            may_transform: self.nesting != super::Nesting::Direct,
        };
        let gradient = Arc::new(Gradient::new(gpu, &request)?);
        if compiled.len() >= CAPACITY {
            compiled.clear();
        }
        Ok(Arc::clone(compiled.entry(key).or_insert(gradient)))
    }

    /// [`Self::backward_filter`], by way of copies on the GPU.
    pub(super) fn backward_filter_on_gpu(
        &self,
        convolution: &Convolution,
        arrays: [&Array; 2],
        result: Target,
    ) -> Result<PassReport, Error> {
        // Only the span that an array's elements lie in is copied.
        let [(input, x), (output, dy)] = arrays.map(|Array { values, placement }| {
            let view = View {
                buffer: BufferId(0),
                offset: placement.offset,
                shape: placement.shape.clone(),
                strides: placement.strides.clone(),
            };
            let span = view.extent().start as usize..view.extent().end as usize;
            (
                Operand {
                    view: View { offset: view.offset - span.start, ..view },
                    format: Format::Fp32,
                },
                &values[span],
            )
        });
        let gradient =
            self.gradient(convolution, [input, output], dense(&result.shape, result.layout))?;
        let copies = size_of_val(x) + size_of_val(dy) + size_of_val(result.values);
        if self.is_limited {
            self.budget
                .allow(copies + gradient.report.workspace_bytes)
                .map_err(fewmul_compiler::Failure::Plan)?;
        }
        gradient.run([x, dy], result.values)?;
        Ok(describe(&gradient.report, copies))
    }

    /// Prepares the weights' gradient for tensors that are in this trainer's GPU already. The result is in fp32.
    #[doc(hidden)]
    pub fn backward_filter_in_place(
        &self,
        convolution: &Convolution,
        [input, output_gradient]: [&DeviceArray; 2],
        weights: &[usize],
        layout: Layout,
    ) -> Result<DevicePass, Error> {
        Type::new(DType::F32, weights)?;
        let gradient = self.gradient(
            convolution,
            [input.operand()?, output_gradient.operand()?],
            dense(weights, layout),
        )?;
        Ok(DevicePass { gradient, operands: [input.address, output_gradient.address] })
    }
}

fn dense(shape: &[usize], layout: Layout) -> View {
    View { buffer: BufferId(0), offset: 0, shape: shape.to_vec(), strides: layout.strides(shape) }
}

/// A pass on a GPU's own memory, ready to be launched.
pub struct DevicePass {
    gradient: Arc<Gradient>,
    operands: [u64; 2],
}

impl DevicePass {
    /// What it does, and the workspace that [`Self::launch`] needs.
    pub fn report(&self) -> PassReport {
        describe(&self.gradient.report, 0)
    }

    /// Starts it on a `CUstream` or a `hipStream_t`, and does not wait.
    ///
    /// # Safety
    /// The operands, the result and the workspace are memory of the trainer's device, or of the host for
    /// the emulator. They have the sizes that were described, and `stream` orders this with their other uses.
    #[allow(unsafe_code)]
    pub unsafe fn launch(&self, result: u64, workspace: u64, stream: usize) -> Result<(), Error> {
        // SAFETY: as the caller has promised.
        Ok(unsafe {
            self.gradient.launch([self.operands[0], self.operands[1], result, workspace], stream)
        }?)
    }
}
