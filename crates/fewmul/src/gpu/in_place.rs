//! The weights' gradient for tensors that are in a GPU's memory already, as PyTorch's are.

use std::{any::Any, sync::Arc};

use fewmul_compiler::view::{BufferId, View};
use fewmul_gpu::gradient::{Gradient, Operand};
use fewmul_ir::{DType, Fault, Type};

use crate::{
    Error, Precision,
    device::gpu::{
        format_of,
        gradients::{self, Gradients, Key},
    },
    training::{Convolution, Layout, PassReport, Trainer},
};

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
    fn operand(&self) -> Result<Operand, Error> {
        let Self { shape, strides, .. } = self;
        let ty = Type::new(DType::F32, &**shape)?;
        let reach = shape.iter().zip(strides).map(|(&size, &stride)| size as u128 * stride as u128);
        if strides.len() != shape.len() || ty.elements() == 0 || reach.sum::<u128>() > 1 << 60 {
            let problem = format!("{shape:?} with strides {strides:?} is empty or no tensor");
            return Err(Fault::Shape(problem).into());
        }
        let strides = strides.iter().map(|&stride| stride as isize).collect();
        let view = View { buffer: BufferId(0), offset: 0, shape: shape.clone(), strides };
        Ok(Operand { view: view.broadcast(shape), format: format_of(self.precision)? })
    }
}

impl Trainer {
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
        let key = Key {
            convolution: convolution.clone(),
            operands: [input.operand()?, output_gradient.operand()?],
            result: gradients::dense(weights, layout),
            nesting: self.nesting,
        };
        let no_gpu = || Error::Option("a GPU's memory needs a trainer for that GPU".to_owned());
        let gpu: &Gradients = (&*self.passes as &dyn Any).downcast_ref().ok_or_else(no_gpu)?;
        let gradient = gpu.get(key)?;
        Ok(DevicePass { gradient, operands: [input.address, output_gradient.address] })
    }
}

/// A pass on a GPU's own memory, ready to be launched.
pub struct DevicePass {
    gradient: Arc<Gradient>,
    operands: [u64; 2],
}

impl DevicePass {
    /// What the pass does, and the workspace that [`Self::launch`] needs.
    pub fn report(&self) -> PassReport {
        gradients::report(&self.gradient, 0)
    }

    /// Starts the pass on a `CUstream` or a `hipStream_t`, and does not wait.
    ///
    /// # Safety
    /// The operands, the result and the workspace are memory of the trainer's device, or of the host for
    /// the emulator. They have the sizes that were described, and `stream` orders this with their other uses.
    #[allow(unsafe_code)]
    pub unsafe fn launch(&self, result: u64, workspace: u64, stream: usize) -> Result<(), Error> {
        let addresses = [self.operands[0], self.operands[1], result, workspace];
        // SAFETY: the caller upholds this function's contract: each address is the device's memory, of
        // the size that `gradient` was compiled for, and `stream` orders all other uses of it.
        Ok(unsafe { self.gradient.launch(addresses, stream) }?)
    }
}
