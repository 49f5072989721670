//! Turns views into addresses for one run.

use std::{
    marker::PhantomData,
    sync::{Arc, OnceLock},
};

use fewmul_compiler::{
    lowering::{Buffer, Storage},
    view::View,
};
use fewmul_ir::{Element, GraphError, TensorView, index::map_indices, with_element};

use super::{Address, AlignedBuffer, Kernel, PackedWeights, Team};
use crate::{Isa, isa::LINE_BYTES};

/// Where a buffer lives, if that is neither the arena nor a constant.
pub enum Binding {
    Input(usize),
    Output(usize),
    Packed(Arc<PackedWeights>),
    /// One of the [`Strip`] windows.
    Window(usize),
}

/// The start and the bytes of a stretch of memory.
pub type Region = (Address<u8>, usize);

/// The memory of an output, which kernels write through its address.
pub struct Output<'a>(Region, PhantomData<&'a mut [u8]>);

impl<'a> Output<'a> {
    pub fn new<T: bytemuck::Pod>(values: &'a mut [T]) -> Self {
        let values: &mut [u8] = bytemuck::cast_slice_mut(values);
        #[cfg(target_os = "linux")]
        advise_huge_pages(values);
        Self((Address(values.as_mut_ptr()), values.len()), PhantomData)
    }
}

/// An output is often fresh memory, and a fault for every 4 KiB can take longer than computing it.
#[cfg(target_os = "linux")]
fn advise_huge_pages(values: &mut [u8]) {
    use super::memory::HUGE_PAGE;

    let start = values.as_ptr().align_offset(HUGE_PAGE);
    let bytes = values.len().saturating_sub(start) / HUGE_PAGE * HUGE_PAGE;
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
    /// Indexed by [`BufferId`](fewmul_compiler::view::BufferId).
    pub buffers: &'a [Buffer<Binding>],
    /// Where each buffer that lives in the arena starts, in bytes.
    pub offsets: &'a [usize],
    pub inputs: &'a [TensorView<'a>],
    pub outputs: &'a [Output<'a>],
    /// It starts with the scratch memory, so that each worker's stays in its cache.
    pub arena: Option<&'a AlignedBuffer>,
    /// The scratch memory that each worker has.
    pub scratch_bytes: usize,
    /// Where a kernel that meets bad data says so, which ends the run.
    pub error: Option<&'a OnceLock<GraphError>>,
}

/// What a kernel runs with.
pub struct Frame<'a> {
    pub isa: Isa,
    pub team: &'a Team<'a>,
    pub threads: usize,
    pub memory: Memory<'a>,
    /// The strip's memory, for the kernels of a depth-first chain.
    pub strip: Option<Strip>,
}

/// The memory of a kernel that one worker runs on a few rows.
#[derive(Clone, Copy)]
pub struct Strip {
    /// The input, the output and the residual.
    pub windows: [Region; 3],
    pub scratch: Region,
    /// Whether the output is a buffer of the worker's own.
    pub is_inner: bool,
}

/// Finds each worker's scratch memory, which starts on a cache line.
#[derive(Clone, Copy)]
pub struct Scratch {
    start: Address<u8>,
    stride: usize,
}

impl Scratch {
    pub fn of<T>(self, worker: usize) -> Address<T> {
        Address(self.start.at(worker * self.stride)).cast()
    }
}

impl Frame<'_> {
    /// Ends the run with `error`, once this kernel has returned.
    pub fn fail(&self, error: GraphError) {
        self.memory.error.expect("only a program has kernels that can fail").get_or_init(|| error);
    }

    fn arena(&self, offset: usize, bytes: usize) -> Region {
        let arena = self.memory.arena.filter(|arena| offset + bytes <= arena.bytes());
        (Address(arena.expect("the arena holds what was planned").start().at(offset)), bytes)
    }

    /// The memory from a view's first element to its last, whatever their type.
    pub fn locate(&self, view: &View) -> Region {
        let Buffer { storage, dtype, bytes } = &self.memory.buffers[view.buffer.0];
        let of = |tensor: TensorView| {
            with_element!(*dtype, T => {
                let values = tensor.values::<T>().expect("a tensor has its buffer's type");
                (Address(values.as_ptr().cast_mut()).cast(), size_of_val(values))
            })
        };
        let (start, bytes) = match storage {
            Storage::Arena => self.arena(self.memory.offsets[view.buffer.0], *bytes),
            Storage::Constant(tensor) => of(tensor.view()),
            Storage::External(Binding::Input(i)) => of(self.memory.inputs[*i]),
            Storage::External(Binding::Output(i)) => self.memory.outputs[*i].0,
            Storage::External(Binding::Packed(own)) => (own.memory.start(), own.memory.bytes()),
            Storage::External(Binding::Window(i)) => {
                self.strip.expect("only a strip has windows").windows[*i]
            }
        };
        let (extent, first) = (view.extent(), view.offset.wrapping_mul(dtype.bytes()));
        let end = (extent.end as usize).saturating_mul(dtype.bytes());
        assert!(extent.start >= 0 && end <= bytes, "{view:?} leaves its buffer");
        (Address(start.at(first)), end - first)
    }

    /// As [`Self::locate`], for a view that the kernel writes.
    pub fn locate_writable(&self, view: &View) -> Region {
        let storage = &self.memory.buffers[view.buffer.0].storage;
        let is_read_only =
            matches!(storage, Storage::Constant(_) | Storage::External(Binding::Input(_)));
        assert!(!is_read_only, "read-only buffer");
        self.locate(view)
    }

    fn typed<T: Element>(&self, view: &View, (start, _): Region) -> Address<T> {
        let dtype = self.memory.buffers[view.buffer.0].dtype;
        assert_eq!(dtype, T::DTYPE, "the buffer has another type");
        start.cast()
    }

    /// The address of a view's first element.
    pub fn read<T: Element>(&self, view: &View) -> Address<T> {
        self.typed(view, self.locate(view))
    }

    /// As [`Self::read`], for a view that the kernel writes.
    pub fn write<T: Element>(&self, view: &View) -> Address<T> {
        self.typed(view, self.locate_writable(view))
    }

    pub fn scratch(&self, kernel: &impl Kernel) -> Scratch {
        if let Some(Strip { scratch: (start, stride), .. }) = self.strip {
            assert!(kernel.scratch_bytes() <= stride && self.threads == 1, "too little scratch");
            return Scratch { start, stride };
        }
        let stride = self.memory.scratch_bytes;
        let is_aligned = stride.is_multiple_of(LINE_BYTES);
        assert!(kernel.scratch_bytes() <= stride && is_aligned, "too little scratch");
        Scratch { start: self.arena(0, stride * self.threads).0, stride }
    }

    /// Copies out the elements of a view that a kernel has written, in their logical order.
    pub fn fetch<T: Element>(&self, view: &View) -> Vec<T> {
        let start = self.read(view);
        // SAFETY: `read` has checked the view, and no task can hold this frame, so none is running.
        map_indices(&view.shape, |at| unsafe { *start.at_signed(view.distance(at)) })
    }
}
