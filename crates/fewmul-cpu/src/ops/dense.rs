//! Runs safe code as a kernel, on operands that lie in memory without gaps.
//!
//! Searching, gathering and sampling go where the data says. So they index slices, whose bounds are
//! checked, and may end the run with an error.

use std::{ops::Range, slice};

use bytemuck::Pod;
use fewmul_compiler::view::{Layout, View};
use fewmul_ir::{DType, Fault, Node};

use crate::{
    Isa,
    runtime::{Frame, Kernel, Region, TASK_ELEMENTS, share},
};

/// What a [`Dense`] kernel does.
pub trait DenseOp: Send + Sync {
    /// Writes the whole result.
    fn run(&self, inputs: Inputs, output: Output) -> Result<(), Fault>;
}

/// A kernel on row-major views.
pub struct Dense {
    /// The node that errors name.
    node: Node,
    op: Box<dyn DenseOp>,
    inputs: Vec<View>,
    output: View,
}

impl Dense {
    /// # Panics
    /// Unless each view is row-major and has no gaps, and the result has elements.
    pub fn new(node: &Node, op: impl DenseOp + 'static, inputs: Vec<View>, output: View) -> Self {
        assert!(inputs.iter().chain([&output]).all(|view| view.has(Layout::Nchw)));
        assert!(output.elements() > 0);
        Self { node: node.clone(), op: Box::new(op), inputs, output }
    }
}

impl Kernel for Dense {
    fn views(&self) -> Vec<&View> {
        self.inputs.iter().chain([&self.output]).collect()
    }

    fn run(&self, frame: &Frame) {
        let inputs = Inputs { frame, views: &self.inputs, isa: frame.isa };
        if let Err(fault) = self.op.run(inputs, Output { frame, view: &self.output }) {
            frame.fail(self.node.error(fault));
        }
    }
}

/// The operands of one run.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    frame: &'a Frame<'a>,
    views: &'a [View],
    pub isa: Isa,
}

impl<'a> Inputs<'a> {
    pub fn shape(self, i: usize) -> &'a [usize] {
        &self.views[i].shape
    }

    /// The type that operand `i` is stored in.
    pub fn dtype(self, i: usize) -> DType {
        self.frame.memory.buffers[self.views[i].buffer.0].dtype
    }

    /// The elements of operand `i`, as any type of their width.
    pub fn get<T: Pod>(self, i: usize) -> &'a [T] {
        assert_eq!(self.dtype(i).bytes(), size_of::<T>());
        let (start, bytes) = self.frame.locate(&self.views[i]);
        // SAFETY: `locate` has checked that the view lies in its buffer, and it has no gaps. The memory
        // plan keeps it apart from the result, so nothing writes it while this kernel runs.
        bytemuck::cast_slice(unsafe { slice::from_raw_parts(start.at(0), bytes) })
    }
}

/// The result of one run. Each method uses it up, so that it is lent only once.
pub struct Output<'a> {
    frame: &'a Frame<'a>,
    view: &'a View,
}

impl<'a> Output<'a> {
    pub fn shape(&self) -> &'a [usize] {
        &self.view.shape
    }

    pub fn threads(&self) -> usize {
        self.frame.threads
    }

    fn locate<T>(&self) -> Region {
        let region = self.frame.locate_writable(self.view);
        assert_eq!(region.1, self.view.elements() * size_of::<T>());
        region
    }

    /// All the elements, for work that one thread has to do in order.
    pub fn whole<T: Pod>(self) -> &'a mut [T] {
        let (start, bytes) = self.locate::<T>();
        // SAFETY: the view lies in its buffer and has no gaps, and no operand shares that memory.
        bytemuck::cast_slice_mut(unsafe { slice::from_raw_parts_mut(start.at(0), bytes) })
    }

    /// Cuts the result into rows of `length`, and has the threads fill ranges of them. One row takes
    /// about as long as copying `work` elements.
    pub fn fill_rows<T: Pod>(
        self,
        [length, work]: [usize; 2],
        fill: impl Fn(Range<usize>, &mut [T]) -> Result<(), Fault> + Sync,
    ) -> Result<(), Fault> {
        let tasks = (self.view.elements() / length).saturating_mul(work).div_ceil(TASK_ELEMENTS);
        self.fill_in_tasks(length, tasks, &fill)
    }

    /// As [`Self::fill_rows`], in at most so many `tasks`.
    pub fn fill_in_tasks<T: Pod>(
        self,
        length: usize,
        tasks: usize,
        fill: Fill<T>,
    ) -> Result<(), Fault> {
        let ((start, _), rows) = (self.locate::<T>(), self.view.elements() / length);
        let (tasks, row_bytes) = (tasks.clamp(1, rows), length * size_of::<T>());
        let first_fault = std::sync::OnceLock::new();
        self.frame.team.run(tasks, |index, _| {
            let own = share(rows, tasks, index);
            // SAFETY: these rows lie in the view, which has no gaps, and no other task or operand has them.
            let bytes = unsafe {
                slice::from_raw_parts_mut(start.at(own.start * row_bytes), own.len() * row_bytes)
            };
            if let Err(fault) = fill(own, bytemuck::cast_slice_mut(bytes)) {
                first_fault.get_or_init(|| fault);
            }
        });
        first_fault.into_inner().map_or(Ok(()), Err)
    }
}

/// Writes a range of rows, which it is handed.
type Fill<'a, T> = &'a (dyn Fn(Range<usize>, &mut [T]) -> Result<(), Fault> + Sync);
