//! Runs a lowered segment.

use std::{collections::HashMap, sync::Arc, time::Instant};

use fewmul_compiler::{Executable, Failure, StepEvent};
use fewmul_ir::{DType, Fault, Tensor, TensorView, Type, interrupt};

use crate::{
    kernels::{Frame, Kernel, Memory, Output, Storage, binary::Bits, subnormals::Subnormals},
    runtime::Runtime,
    view::View,
};

/// The kernels of one step: its own, and the copies that bring its operands and result into shape.
pub struct ProgramStep {
    pub kernels: Vec<Box<dyn Kernel>>,
    pub results: Vec<(Stored, Type)>,
    pub subnormals: Subnormals,
}

/// How a step leaves a result.
#[derive(Clone)]
pub enum Stored {
    Floats(View),
    Bits(Bits),
}

impl Stored {
    pub fn views(&self) -> &[View] {
        match self {
            Self::Floats(view) => std::slice::from_ref(view),
            Self::Bits(bits) => &bits.planes,
        }
    }

    fn fetch(&self, frame: &Frame, ty: &Type) -> Tensor {
        match self {
            Self::Floats(view) => frame.fetch(view).cast(ty.dtype),
            Self::Bits(bits) => bits.fetch(frame, &ty.shape),
        }
    }
}

/// A segment that is ready to run.
pub struct Program {
    pub runtime: Arc<Runtime>,
    pub steps: Vec<ProgramStep>,
    pub buffers: Vec<Storage>,
    pub scratch: usize,
    pub arena_len: Arc<usize>,
    pub outputs: Vec<Type>,
}

impl Program {
    /// Runs every step, on inputs that are fp32.
    pub fn run_into(
        &self,
        inputs: &[TensorView],
        outputs: &[Output],
        mut observer: Option<&mut dyn FnMut(StepEvent)>,
    ) -> Result<(), Failure> {
        let arena = self.runtime.take_arena(*self.arena_len)?;
        let (buffers, scratch) = (&self.buffers, self.scratch);
        let memory = Memory { buffers, inputs, outputs, arena: Some(&arena), scratch };
        let team = self.runtime.pool.team();
        let frame = self.runtime.frame(&team, memory);
        for (index, step) in self.steps.iter().enumerate() {
            let start = observer.is_some().then(Instant::now);
            team.set_subnormals(step.subnormals);
            for kernel in &step.kernels {
                kernel.run(&frame);
                if interrupt::requested() {
                    // Unmapping a large arena would keep the caller waiting.
                    self.runtime.return_arena(arena);
                    return Err(Fault::Interrupted.into());
                }
            }
            if let (Some(observer), Some(start)) = (&mut observer, start) {
                let results =
                    &|| step.results.iter().map(|(stored, ty)| stored.fetch(&frame, ty)).collect();
                observer(StepEvent { index, elapsed: start.elapsed(), results });
            }
        }
        self.runtime.return_arena(arena);
        Ok(())
    }
}

impl Executable for Program {
    fn run(
        &self,
        inputs: &[TensorView],
        observer: Option<&mut dyn FnMut(StepEvent)>,
    ) -> Result<Vec<Tensor>, Failure> {
        let widen =
            |input: &TensorView| (input.dtype() != DType::F32).then(|| input.cast(DType::F32));
        let widened: Vec<_> = inputs.iter().map(widen).collect();
        let inputs = &Vec::from_iter(
            inputs
                .iter()
                .zip(&widened)
                .map(|(&input, wide)| wide.as_ref().map_or(input, Tensor::view)),
        );
        let allocate = |ty: &Type| {
            bytemuck::allocation::try_zeroed_vec::<f32>(ty.elements())
                .map_err(|()| Failure::OutOfMemory(ty.elements() * size_of::<f32>()))
        };
        let mut outputs = self.outputs.iter().map(allocate).collect::<Result<Vec<_>, _>>()?;
        self.run_into(
            inputs,
            &Vec::from_iter(outputs.iter_mut().map(|values| Output::new(values))),
            observer,
        )?;
        let tensor = |(output, ty): (Vec<f32>, &Type)| {
            Tensor::new(&*ty.shape, output).expect("allocated for this shape").cast(ty.dtype)
        };
        Ok(outputs.into_iter().zip(&self.outputs).map(tensor).collect())
    }

    fn arena_bytes(&self) -> usize {
        *self.arena_len * size_of::<f32>()
    }

    fn weights(&self) -> HashMap<usize, usize> {
        let views = self.steps.iter().flat_map(|step| &step.kernels).flat_map(|k| k.views());
        let block = |view: &View| match &self.buffers[view.buffer.0] {
            Storage::Constant(tensor) => Some((tensor.address(), tensor.bytes())),
            Storage::Packed(packed) => Some(packed.block()),
            _ => None,
        };
        views.filter_map(block).collect()
    }
}
