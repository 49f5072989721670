//! Plans the memory of a lowered segment, and runs it.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Instant,
};

use bytemuck::allocation::try_zeroed_vec;
use fewmul_compiler::{
    Executable, Failure, Observer, StepEvent, Targets,
    lowering::{Buffer, Code, Lifetime, LoweredStep, Storage, Value},
    view::{BufferId, View},
};
use fewmul_ir::{Element, Fault, Tensor, TensorView, TensorViewMut, Type, interrupt};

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
    pub fn run_steps(
        &self,
        inputs: &[TensorView],
        outputs: &[Output],
        mut observer: Observer,
    ) -> Result<(), Failure> {
        let Self { runtime, buffers, offsets, .. } = self;
        runtime.arena.lend(*self.arena_bytes, AlignedBuffer::for_reuse, |arena| {
            let (team, arena, scratch_bytes) =
                (runtime.pool.team(), Some(arena), self.scratch_bytes);
            let error = OnceLock::new();
            let memory = Memory {
                buffers,
                offsets,
                inputs,
                outputs,
                arena,
                scratch_bytes,
                error: Some(&error),
            };
            let frame = runtime.frame(&team, memory);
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
                    if let Some(error) = error.get() {
                        return Err(error.clone().into());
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

/// Evaluates an expression with `T` standing for the [storage type](storage_type) of `$dtype`.
macro_rules! with_storage {
    ($dtype:expr, $T:ident => $body:expr) => {
        fewmul_ir::with_element!(@match storage_type($dtype), $T, $body, F32 f32, F64 f64, U8 u8, I32 i32, I64 i64, U32 u32, U64 u64)
    };
}

/// Copies out a step's result.
fn fetch(frame: &Frame, (value, ty): &(Value, Type)) -> Tensor {
    let tensor = match value {
        Value::Strided(view) => {
            with_storage!(ty.dtype, T => Tensor::new::<T>(&*ty.shape, frame.fetch(view)))
        }
        Value::Bits(bits) => Tensor::new(&*ty.shape, fetch_bits(frame, bits)),
    };
    tensor.expect("a result has its node's elements").cast(ty.dtype)
}

/// The memory that kernels write an output to.
trait OutputValues {
    fn memory(&mut self) -> Output<'_>;
    fn into_tensor(self: Box<Self>, ty: &Type) -> Tensor;
}

impl<T: Element + bytemuck::Pod> OutputValues for Vec<T> {
    fn memory(&mut self) -> Output<'_> {
        Output::new(self)
    }

    fn into_tensor(self: Box<Self>, ty: &Type) -> Tensor {
        Tensor::new(&*ty.shape, *self).expect("allocated for this shape").cast(ty.dtype)
    }
}

impl OutputValues for TensorViewMut<'_> {
    fn memory(&mut self) -> Output<'_> {
        with_storage!(self.ty().dtype, T => Output::new(self.values_mut::<T>().expect("it has a storage type")))
    }

    fn into_tensor(self: Box<Self>, _: &Type) -> Tensor {
        Tensor::vector::<f32>(Vec::new())
    }
}

/// The caller's `target` if kernels can write an output of type `ty` there, and otherwise new memory.
fn output_values<'a>(
    ty: &Type,
    target: Option<&mut Option<TensorViewMut<'a>>>,
) -> Result<Box<dyn OutputValues + 'a>, Failure> {
    let (stored, count) = (storage_type(ty.dtype), ty.elements());
    if let Some(target) =
        target.and_then(|own| own.take_if(|own| stored == ty.dtype && own.ty() == *ty))
    {
        return Ok(Box::new(target));
    }
    let refused = |()| Failure::OutOfMemory(count * stored.bytes());
    with_storage!(ty.dtype, T => Ok(Box::new(try_zeroed_vec::<T>(count).map_err(refused)?)))
}

impl Executable for Program {
    fn run(&self, inputs: &[TensorView], observer: Observer) -> Result<Vec<Tensor>, Failure> {
        self.run_into(inputs, &mut [], observer)
    }

    fn run_into(
        &self,
        inputs: &[TensorView],
        targets: Targets,
        observer: Observer,
    ) -> Result<Vec<Tensor>, Failure> {
        let widen = |input: &TensorView| {
            let stored = storage_type(input.dtype());
            (input.dtype() != stored).then(|| input.cast(stored))
        };
        let widened: Vec<_> = inputs.iter().map(widen).collect();
        let both = inputs.iter().zip(&widened);
        let inputs = both.map(|(&input, wide)| wide.as_ref().map_or(input, Tensor::view));
        let outputs =
            self.outputs.iter().enumerate().map(|(i, ty)| output_values(ty, targets.get_mut(i)));
        let mut outputs = outputs.collect::<Result<Vec<_>, _>>()?;
        let memory = Vec::from_iter(outputs.iter_mut().map(|own| own.memory()));
        self.run_steps(&Vec::from_iter(inputs), &memory, observer)?;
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
