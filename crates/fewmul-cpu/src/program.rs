//! Plans the memory of a lowered segment, and runs it.

use std::{collections::HashMap, sync::Arc, time::Instant};

use bytemuck::allocation::try_zeroed_vec;
use fewmul_compiler::{
    Executable, Failure, Observer, StepEvent,
    lowering::{Buffer, Code, Lifetime, LoweredStep, Storage, Value},
    view::{BufferId, View},
};
use fewmul_ir::{DType, Fault, Tensor, TensorView, Type, interrupt};

use crate::{
    bits::fetch_bits,
    isa::LINE_BYTES,
    runtime::{AlignedBuffer, Binding, Frame, Kernel, Memory, Output, Runtime, Subnormals},
    support::storage_type,
};

/// A segment that is ready to run.
pub struct Program {
    runtime: Arc<Runtime>,
    steps: Vec<(LoweredStep<Box<dyn Kernel>>, Subnormals)>,
    pub buffers: Vec<Buffer<Binding>>,
    /// Where each buffer that lives in the arena starts.
    offsets: Vec<usize>,
    /// The scratch memory that each worker has, at the arena's start.
    pub scratch_bytes: usize,
    arena_bytes: Arc<usize>,
    outputs: Vec<Type>,
}

/// Lets a result take over the memory of an operand that dies with it, which halves the traffic of a
/// residual connection. Gives the buffer whose memory each one has, and moves the lifetimes there.
fn share_in_place(code: &Code<Box<dyn Kernel>, Binding>, lifetimes: &mut [Lifetime]) -> Vec<usize> {
    let mut hosts: Vec<_> = (0..code.buffers.len()).collect();
    // Broadcasting zeroes the strides of axes that have one element, which make no difference.
    let pattern = |view: &View| {
        let Buffer { storage: Storage::Arena, dtype, bytes } = *code.buffer(view) else {
            return None;
        };
        Some((dtype, bytes, View { buffer: BufferId(0), ..view.broadcast(&view.shape) }))
    };
    for (kernel, now) in code.kernels().zip(1..) {
        let Some([operand, result]) = kernel.in_place() else { continue };
        let (host, guest) = (hosts[operand.buffer.0], result.buffer.0);
        if let (Some([first, death]), Some([birth, last])) = (lifetimes[host], lifetimes[guest])
            && (death, birth) == (now, now)
            && pattern(operand).is_some_and(|own| pattern(result) == Some(own))
            && kernel.views().iter().filter(|view| view.buffer == operand.buffer).count() == 1
        {
            (hosts[guest], lifetimes[host], lifetimes[guest]) = (host, Some([first, last]), None);
        }
    }
    hosts
}

impl Program {
    /// Places the buffers of `code` in the arena. `modes` has one entry for each step.
    pub fn new(
        runtime: &Arc<Runtime>,
        code: Code<Box<dyn Kernel>, Binding>,
        modes: Vec<Subnormals>,
        outputs: Vec<Type>,
    ) -> Self {
        let mut lifetimes =
            code.lifetimes(|kernel| kernel.views().iter().map(|view| view.buffer).collect());
        let hosts = share_in_place(&code, &mut lifetimes);
        let placement = code.place(&lifetimes, LINE_BYTES);
        let most_scratch = code.kernels().map(|kernel| kernel.scratch_bytes()).max();
        let scratch_bytes = most_scratch.unwrap_or(0).next_multiple_of(LINE_BYTES);
        let start = scratch_bytes * runtime.pool.threads();
        Self {
            runtime: Arc::clone(runtime),
            steps: code.steps.into_iter().zip(modes).collect(),
            buffers: code.buffers,
            offsets: hosts.into_iter().map(|host| start + placement.offsets[host]).collect(),
            scratch_bytes,
            arena_bytes: runtime.arena.claim(start + placement.size),
            outputs,
        }
    }

    /// Runs every step, on inputs of the types that they are stored in.
    pub fn run_into(
        &self,
        inputs: &[TensorView],
        outputs: &[Output],
        mut observer: Observer,
    ) -> Result<(), Failure> {
        let Self { runtime, buffers, offsets, .. } = self;
        runtime.arena.lend(*self.arena_bytes, AlignedBuffer::for_reuse, |arena| {
            let (team, arena, scratch_bytes) =
                (runtime.pool.team(), Some(arena), self.scratch_bytes);
            let frame = runtime
                .frame(&team, Memory { buffers, offsets, inputs, outputs, arena, scratch_bytes });
            for (index, (step, subnormals)) in self.steps.iter().enumerate() {
                let start = observer.is_some().then(Instant::now);
                team.set_subnormals(*subnormals);
                for kernel in &step.kernels {
                    #[cfg(address_sanitizer)]
                    crate::runtime::sanitizer::run_guarded(&**kernel, &frame);
                    #[cfg(not(address_sanitizer))]
                    kernel.run(&frame);
                    if interrupt::requested() {
                        return Err(Fault::Interrupted.into());
                    }
                }
                if let (Some(observer), Some(start)) = (&mut observer, start) {
                    let results = &|| step.results.iter().map(|own| fetch(&frame, own)).collect();
                    observer(StepEvent { index, elapsed: start.elapsed(), results });
                }
            }
            Ok(())
        })
    }
}

/// Copies out a step's result.
fn fetch(frame: &Frame, (value, ty): &(Value, Type)) -> Tensor {
    let values = match value {
        Value::Strided(view) if ty.dtype == DType::U8 => {
            return Tensor::new::<u8>(&*ty.shape, frame.fetch(view))
                .expect("a result has its node's elements");
        }
        Value::Strided(view) => frame.fetch(view),
        Value::Bits(bits) => fetch_bits(frame, bits),
    };
    Tensor::new(&*ty.shape, values).expect("a result has its node's elements").cast(ty.dtype)
}

/// An output, in the type that kernels store it in.
enum OutputValues {
    Floats(Vec<f32>),
    Bytes(Vec<u8>),
}

impl OutputValues {
    fn new(ty: &Type) -> Result<Self, Failure> {
        let (stored, count) = (storage_type(ty.dtype), ty.elements());
        let values = match stored {
            DType::U8 => try_zeroed_vec(count).map(Self::Bytes),
            _ => try_zeroed_vec(count).map(Self::Floats),
        };
        values.map_err(|()| Failure::OutOfMemory(count * stored.bytes()))
    }

    fn memory(&mut self) -> Output<'_> {
        match self {
            Self::Floats(values) => Output::new(values),
            Self::Bytes(values) => Output::new(values),
        }
    }

    fn into_tensor(self, ty: &Type) -> Tensor {
        let tensor = match self {
            Self::Floats(values) => Tensor::new(&*ty.shape, values),
            Self::Bytes(values) => Tensor::new(&*ty.shape, values),
        };
        tensor.expect("allocated for this shape").cast(ty.dtype)
    }
}

impl Executable for Program {
    fn run(&self, inputs: &[TensorView], observer: Observer) -> Result<Vec<Tensor>, Failure> {
        let widen = |input: &TensorView| {
            let stored = storage_type(input.dtype());
            (input.dtype() != stored).then(|| input.cast(stored))
        };
        let widened: Vec<_> = inputs.iter().map(widen).collect();
        let both = inputs.iter().zip(&widened);
        let inputs = both.map(|(&input, wide)| wide.as_ref().map_or(input, Tensor::view));
        let mut outputs =
            self.outputs.iter().map(OutputValues::new).collect::<Result<Vec<_>, _>>()?;
        let memory = Vec::from_iter(outputs.iter_mut().map(OutputValues::memory));
        self.run_into(&Vec::from_iter(inputs), &memory, observer)?;
        Ok(outputs
            .into_iter()
            .zip(&self.outputs)
            .map(|(values, ty)| values.into_tensor(ty))
            .collect())
    }

    fn arena_bytes(&self) -> usize {
        *self.arena_bytes
    }

    fn weights(&self) -> HashMap<usize, usize> {
        let views = self.steps.iter().flat_map(|(step, _)| &step.kernels).flat_map(|k| k.views());
        let block = |view: &View| match &self.buffers[view.buffer.0].storage {
            Storage::Constant(tensor) => Some((tensor.address(), tensor.bytes())),
            Storage::External(Binding::Packed(packed)) => Some(packed.block()),
            _ => None,
        };
        views.filter_map(block).collect()
    }
}
