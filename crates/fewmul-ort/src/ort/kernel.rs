//! The inputs and outputs of one run of a fused node.

use std::{ffi::c_void, ops::Range, ptr, slice};

use fewmul_ir::{
    BoolBytes, DType, Element, Tensor, TensorView, TensorViewMut, Type, Value, with_element,
};
use ort_sys::{OrtKernelContext, OrtValue};

use super::{Ref, check, required};
use crate::error::{Error, Result};

pub type KernelContext<'k> = Ref<'k, OrtKernelContext>;

impl KernelContext<'_> {
    /// Calls `work` `count` times, on the caller and on as many of the session's threads as are free. A panic in it
    /// ends the process.
    pub fn parallel(self, count: usize, work: &(dyn Fn() + Sync)) {
        unsafe extern "C" fn call(work: *mut c_void, _: usize) {
            // SAFETY: it points to the reference below, which outlives the loop.
            let work = unsafe { *work.cast::<&(dyn Fn() + Sync)>() };
            work();
        }
        let (parallel_for, data) =
            (self.api.KernelContext_ParallelFor, (&raw const work).cast_mut().cast());
        // SAFETY: the context is alive, and the function waits for all the calls. Without batches, each is a task.
        let status = unsafe { parallel_for(self.raw(), call, count, 0, data) };
        check(self.api, status).expect("only a missing argument makes it fail");
    }
}

/// A tensor in ONNX Runtime's memory, or in that of its caller.
struct Buffer {
    ty: Type,
    /// It may be null if the tensor is empty.
    data: *mut u8,
}

impl Buffer {
    fn of(value: Ref<OrtValue>) -> Result<Self> {
        let ty = value.tensor_type()?;
        let ty = Type::new(required(ty.dtype())?, required(ty.shape())?)?;
        Ok(Self { ty, data: value.memory()?.0.cast_mut().cast() })
    }

    /// Whether it can be a slice of its elements. A caller's memory may be unaligned, and its bools may be any byte.
    fn is_slice(&self) -> bool {
        let Type { dtype, .. } = self.ty;
        dtype != DType::Bool
            && self.ty.bytes() > 0
            && self.data.addr().is_multiple_of(dtype.bytes())
    }

    fn addresses(&self) -> Range<usize> {
        self.data.addr()..self.data.addr() + self.ty.bytes()
    }

    /// # Safety
    /// It has been written, and nothing writes it while the value lives.
    unsafe fn value(&self) -> Result<Value<'_>> {
        let (shape, count) = (&self.ty.shape[..], self.ty.elements());
        Ok(with_element!(self.ty.dtype, T => if self.is_slice() {
            // SAFETY: it is aligned, and any bytes are a `T`.
            TensorView::new(shape, unsafe { slice::from_raw_parts(self.data.cast::<T>(), count) })?.into()
        } else {
            // SAFETY: the buffer has `count` elements, and bytes need no alignment.
            let element = |i| T::from_le_bytes(unsafe { *self.data.add(i * size_of::<T>()).cast() });
            Tensor::new(shape, (0..count).map(element).collect())?.into()
        }))
    }

    /// # Safety
    /// It [is a slice](Self::is_slice), and nothing else reads or writes it while the view lives.
    unsafe fn view_mut(&mut self) -> Result<TensorViewMut<'_>> {
        let (shape, count) = (&self.ty.shape[..], self.ty.elements());
        Ok(with_element!(self.ty.dtype, T => {
            // SAFETY: it is aligned, and we have it to ourselves. It comes from C++, so to us it holds some bytes, and
            // any bytes are a `T`.
            TensorViewMut::new(shape, unsafe { slice::from_raw_parts_mut(self.data.cast::<T>(), count) })?
        }))
    }
}

/// For each range, whether it shares an address with another.
fn are_shared(ranges: &[Range<usize>]) -> Vec<bool> {
    let mut order = Vec::from_iter((0..ranges.len()).filter(|&at| !ranges[at].is_empty()));
    order.sort_by_key(|&at| ranges[at].start);
    let (mut is_shared, mut furthest) = (vec![false; ranges.len()], None::<usize>);
    for at in order {
        if let Some(other) = furthest.filter(|&other| ranges[at].start < ranges[other].end) {
            (is_shared[at], is_shared[other]) = (true, true);
        }
        furthest = furthest.filter(|&other| ranges[other].end > ranges[at].end).or(Some(at));
    }
    is_shared
}

/// The tensors of one run. Borrowing keeps what is read apart from what is written.
pub struct Kernel<'k> {
    context: KernelContext<'k>,
    inputs: Vec<Buffer>,
    /// The outputs that can be written while the inputs are read.
    lent: Vec<Option<Buffer>>,
}

// SAFETY: nothing in a kernel's context or its buffers is tied to a thread, and the thread that has made the kernel
// uses only the context's thread pool meanwhile.
unsafe impl Send for Kernel<'_> {}

impl<'k> Kernel<'k> {
    /// # Safety
    /// No other kernel is made of `context`, since two could each lend one output.
    pub unsafe fn new(context: KernelContext<'k>) -> Self {
        Self { context, inputs: Vec::new(), lent: Vec::new() }
    }

    pub fn context(&self) -> KernelContext<'k> {
        self.context
    }

    /// Takes the node's inputs that are at these `positions`.
    pub fn select_inputs(&mut self, positions: &[usize]) -> Result<()> {
        let context = self.context;
        let input = |&at: &usize| {
            let (api, mut value) = (context.api, ptr::null());
            // SAFETY: the context is alive, and owns its inputs.
            unsafe {
                check(api, (api.KernelContext_GetInput)(context.raw(), at, &mut value))?;
                Buffer::of(required(Ref::new(api, value))?)
            }
        };
        self.inputs = positions.iter().map(input).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn inputs(&self) -> Result<Vec<Value<'_>>> {
        // SAFETY: ONNX Runtime writes no input during a run, and we write only through `&mut self`.
        self.inputs.iter().map(|input| unsafe { input.value() }).collect()
    }

    /// The inputs, and the memory of each output that has one of `types`. An output gets none if a caller has
    /// bound it to the memory of an input or of another output.
    pub fn split(
        &mut self,
        types: &[Option<Type>],
    ) -> Result<(Vec<Value<'_>>, Vec<Option<TensorViewMut<'_>>>)> {
        let output = |(at, ty): (usize, &Option<Type>)| {
            ty.as_ref().map(|ty| self.output(at, ty)).transpose()
        };
        let outputs = types.iter().enumerate().map(output).collect::<Result<Vec<_>>>()?;
        let written = outputs.iter().map(|own| own.as_ref().map_or(0..0, Buffer::addresses));
        let is_shared =
            are_shared(&Vec::from_iter(written.chain(self.inputs.iter().map(Buffer::addresses))));
        let lent = |(own, is_shared): (Option<Buffer>, bool)| {
            own.filter(|own| own.is_slice() && !is_shared)
        };
        self.lent = outputs.into_iter().zip(is_shared).map(lent).collect();
        // SAFETY: no buffer that is lent overlaps an input, and ONNX Runtime writes none during a run.
        let inputs = self.inputs.iter().map(|input| unsafe { input.value() });
        // SAFETY: each is a slice, and overlaps neither an input nor another of them.
        let outputs = self
            .lent
            .iter_mut()
            .map(|own| own.as_mut().map(|own| unsafe { own.view_mut() }).transpose());
        Ok((inputs.collect::<Result<_>>()?, outputs.collect::<Result<_>>()?))
    }

    /// Copies `tensor` to the output at this position.
    pub fn write(&mut self, at: usize, tensor: &Tensor) -> Result<()> {
        fn copy<T: Element>(values: &[T], buffer: &Buffer) {
            // SAFETY: the buffer has the tensor's type, no view of it is alive, and the tensor is in our own memory.
            unsafe {
                ptr::copy_nonoverlapping(values.as_ptr().cast(), buffer.data, size_of_val(values))
            }
        }
        let buffer = self.output(at, &tensor.view().into())?;
        with_element!(tensor.dtype(), T => copy(tensor.values::<T>()?, &buffer));
        Ok(())
    }

    /// Has ONNX Runtime allocate an output, unless it has or a caller has bound one. The buffer has type `ty`.
    fn output(&self, at: usize, ty: &Type) -> Result<Buffer> {
        let (api, mut value) = (self.context.api, ptr::null_mut());
        let dims = Vec::from_iter(ty.shape.iter().map(|&size| size as i64));
        // SAFETY: the context is alive and owns its outputs, and the sizes are copied.
        let buffer = unsafe {
            let get = api.KernelContext_GetOutput;
            check(api, get(self.context.raw(), at, dims.as_ptr(), dims.len(), &mut value))?;
            Buffer::of(required(Ref::new(api, value))?)?
        };
        match buffer.ty == *ty {
            true => Ok(buffer),
            false => {
                Err(Error::Ort(format!("output {at} is {ty}, but its buffer is {}", buffer.ty)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn shared_ranges_are_those_that_meet_another() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let range = |_| {
                let start = random.usize(0..40);
                start..start + random.usize(0..12)
            };
            let ranges = Vec::from_iter((0..6).map(range));
            let meets = |at: usize| {
                (0..6).any(|other| {
                    other != at && ranges[at].clone().any(|byte| ranges[other].contains(&byte))
                })
            };
            assert_eq!(super::are_shared(&ranges), Vec::from_iter((0..6).map(meets)), "{ranges:?}");
        }
    }
}
