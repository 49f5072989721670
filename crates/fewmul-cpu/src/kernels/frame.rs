//! Turns views into addresses for one run.

use std::{marker::PhantomData, sync::Arc};

use fewmul_ir::{Tensor, TensorView};

use super::{Address, Kernel};
use crate::{
    Level,
    buffer::{Buffer, LINE},
    pool::Team,
    view::View,
    weights::Packed,
};

/// Where a buffer lives.
#[derive(Clone)]
pub enum Storage {
    Arena {
        offset: usize,
        len: usize,
    },
    Input(usize),
    Output(usize),
    Constant(Tensor),
    Packed(Arc<Packed>),
    /// One of the [`Strip`] windows.
    Window(usize),
}

/// The memory of an output, which kernels write through its address.
pub struct Output<'a> {
    address: Address,
    len: usize,
    _values: PhantomData<&'a mut [f32]>,
}

impl<'a> Output<'a> {
    pub fn new(values: &'a mut [f32]) -> Self {
        #[cfg(target_os = "linux")]
        advise_huge_pages(values);
        Self { address: Address(values.as_mut_ptr()), len: values.len(), _values: PhantomData }
    }
}

/// An output is often fresh memory, and a fault for every 4 KiB can take longer than computing it.
#[cfg(target_os = "linux")]
fn advise_huge_pages(values: &mut [f32]) {
    use crate::buffer::HUGE_PAGE;

    let start = values.as_ptr().cast::<u8>().align_offset(HUGE_PAGE);
    let bytes = size_of_val(values).saturating_sub(start) / HUGE_PAGE * HUGE_PAGE;
    if bytes > 0 {
        // SAFETY: the range lies within `values`, and this advice does not change its contents.
        unsafe {
            libc::madvise(values.as_mut_ptr().byte_add(start).cast(), bytes, libc::MADV_HUGEPAGE)
        };
    }
}

/// The memory of one run.
#[derive(Clone, Copy, Default)]
pub struct Memory<'a> {
    /// Indexed by [`BufferId`](crate::view::BufferId).
    pub buffers: &'a [Storage],
    pub inputs: &'a [TensorView<'a>],
    pub outputs: &'a [Output<'a>],
    /// It starts with the scratch memory, so that each worker's stays in its cache.
    pub arena: Option<&'a Buffer>,
    /// The floats of scratch memory that each worker has.
    pub scratch: usize,
}

/// What a kernel runs with.
pub struct Frame<'a> {
    pub level: Level,
    pub team: &'a Team<'a>,
    pub threads: usize,
    pub memory: Memory<'a>,
    pub strip: Option<Strip>,
}

/// The memory of a kernel that one worker runs on a few rows. Each part has its address and length.
#[derive(Clone, Copy)]
pub struct Strip {
    /// The input, the output and the residual.
    pub(super) windows: [(Address, usize); 3],
    pub(super) scratch: (Address, usize),
    /// Whether the output is a buffer of the worker's own.
    pub(super) is_inner: bool,
}

/// Finds each worker's scratch memory.
#[derive(Clone, Copy)]
pub(super) struct Scratch {
    start: Address,
    stride: usize,
}

impl Scratch {
    pub fn of(self, worker: usize) -> Address {
        Address(self.start.at(worker * self.stride))
    }
}

impl Frame<'_> {
    fn arena(&self, offset: usize, len: usize) -> *mut f32 {
        let arena = self.memory.arena.filter(|arena| offset + len <= arena.len());
        arena.expect("the arena holds what was planned").as_ptr().wrapping_add(offset)
    }

    /// The address of a view's first element.
    pub(super) fn read(&self, view: &View) -> Address {
        let of = |tensor: TensorView| {
            let values = tensor.values::<f32>().expect("only fp32 nodes are lowered");
            (values.as_ptr().cast_mut(), values.len())
        };
        let (start, len) = match &self.memory.buffers[view.buffer.0] {
            Storage::Arena { offset, len } => (self.arena(*offset, *len), *len),
            Storage::Input(i) => of(self.memory.inputs[*i]),
            Storage::Output(i) => (self.memory.outputs[*i].address.0, self.memory.outputs[*i].len),
            Storage::Constant(tensor) => of(tensor.view()),
            Storage::Window(i) => {
                let (start, len) = self.strip.expect("only a strip has windows").windows[*i];
                (start.0, len)
            }
            Storage::Packed(packed) => (packed.buffer.as_ptr(), packed.buffer.len()),
        };
        let extent = view.extent();
        assert!(extent.start >= 0 && extent.end <= len as isize, "{view:?} leaves its buffer");
        Address(start.wrapping_add(view.offset))
    }

    /// As [`Self::read`], for a view that the kernel writes.
    pub(super) fn write(&self, view: &View) -> Address {
        let storage = &self.memory.buffers[view.buffer.0];
        assert!(!matches!(storage, Storage::Input(_) | Storage::Constant(_)), "read-only buffer");
        self.read(view)
    }

    pub(super) fn scratch(&self, kernel: &impl Kernel) -> Scratch {
        if let Some(Strip { scratch: (start, stride), .. }) = self.strip {
            assert!(kernel.scratch() <= stride && self.threads == 1, "too little scratch");
            return Scratch { start, stride };
        }
        let stride = self.memory.scratch;
        assert!(kernel.scratch() <= stride && stride.is_multiple_of(LINE), "too little scratch");
        Scratch { start: Address(self.arena(0, stride * self.threads)), stride }
    }

    /// Copies out a view that a kernel has written.
    pub fn fetch(&self, view: &View) -> Tensor {
        let address = self.read(view);
        let values = fewmul_ir::index::map_indices(&view.shape, |index| {
            let offset = index.iter().zip(&view.strides).map(|(&i, &stride)| i as isize * stride);
            // SAFETY: `read` has checked the view, and no task can hold this frame, so none is running.
            unsafe { *address.at_signed(offset.sum()) }
        });
        Tensor::new(&*view.shape, values).expect("one value for each index")
    }
}
