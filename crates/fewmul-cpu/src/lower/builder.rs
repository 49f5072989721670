//! Collects buffers and kernels, and plans their memory.

use std::{collections::HashMap, sync::Arc};

use fewmul_compiler::memory::{self, Request};
use fewmul_ir::Type;

use crate::{
    buffer::LINE,
    kernels::{
        Kernel, Storage, elementwise::Elementwise, subnormals::Subnormals, transpose::Transpose,
    },
    program::{Program, ProgramStep, Stored},
    runtime::Runtime,
    view::{BufferId, Layout, View},
    weights::Packed,
};

/// A program that is being written.
#[derive(Default)]
pub struct Builder {
    pub buffers: Vec<Storage>,
    steps: Vec<ProgramStep>,
    /// The kernels of the step that is being lowered.
    pending: Vec<Box<dyn Kernel>>,
    /// Copies made so far, so that several users of one tensor share them.
    conversions: HashMap<(View, Vec<usize>), View>,
    /// Packed weights, by their address.
    packed: HashMap<usize, View>,
}

/// The fastest kernel that copies `source` to `target`.
pub fn copy_kernel(source: &View, target: &View) -> Box<dyn Kernel> {
    match Transpose::new(source, target) {
        Some(transpose) => Box::new(transpose),
        None => Box::new(Elementwise::new(vec![source.clone()], Vec::new(), target.clone())),
    }
}

impl Builder {
    fn add(&mut self, storage: Storage, shape: &[usize], order: &[usize]) -> View {
        self.buffers.push(storage);
        View::in_order(BufferId(self.buffers.len() - 1), shape, order)
    }

    /// Views memory that is not the arena's.
    pub fn external(&mut self, storage: Storage, shape: &[usize]) -> View {
        self.add(storage, shape, &Layout::Plain.order(shape.len()))
    }

    /// Views packed weights. Layers that share them get the same buffer.
    pub fn packed(&mut self, packed: Arc<Packed>) -> View {
        let (key, _) = packed.block();
        if !self.packed.contains_key(&key) {
            let shape = [packed.buffer.len()];
            let view = self.external(Storage::Packed(packed), &shape);
            self.packed.insert(key, view);
        }
        self.packed[&key].clone()
    }

    /// A new buffer in the arena.
    pub fn allocate(&mut self, shape: &[usize], layout: Layout) -> View {
        self.allocate_in_order(shape, &layout.order(shape.len()))
    }

    /// The same, with the axes in `order` from outermost to innermost.
    pub fn allocate_in_order(&mut self, shape: &[usize], order: &[usize]) -> View {
        self.add(Storage::Arena { offset: 0, len: shape.iter().product() }, shape, order)
    }

    /// Adds a kernel to the current step.
    pub fn emit(&mut self, kernel: Box<dyn Kernel>) {
        self.pending.push(kernel);
    }

    /// Copies `source` to `target`, unless it is there already.
    pub fn copy(&mut self, source: &View, target: &View) {
        if source != target {
            self.emit(copy_kernel(source, target));
        }
    }

    /// `view` if it has `layout`, or else a copy that has.
    pub fn convert(&mut self, view: &View, layout: Layout) -> View {
        if view.has(layout) { view.clone() } else { self.compact(view, layout) }
    }

    /// A copy of `view` in `layout`, without gaps.
    pub fn compact(&mut self, view: &View, layout: Layout) -> View {
        self.compact_in_order(view, &layout.order(view.shape.len()))
    }

    /// The same, with the axes in `order`. Equal requests share one copy.
    pub fn compact_in_order(&mut self, view: &View, order: &[usize]) -> View {
        let key = (view.clone(), order.to_vec());
        if let Some(copy) = self.conversions.get(&key) {
            return copy.clone();
        }
        let copy = self.allocate_in_order(&view.shape, order);
        self.copy(view, &copy);
        self.conversions.insert(key, copy.clone());
        copy
    }

    /// The same elements under another shape, copied if strides cannot express it.
    pub fn reshape(&mut self, view: &View, shape: &[usize]) -> View {
        let reshaped =
            view.reshape(shape).or_else(|| self.compact(view, Layout::Plain).reshape(shape));
        reshaped.expect("a plain view takes any shape")
    }

    /// Closes the current step, which runs in this mode and leaves these results.
    pub fn end_step(&mut self, subnormals: Subnormals, results: Vec<(Stored, Type)>) {
        let kernels = std::mem::take(&mut self.pending);
        self.steps.push(ProgramStep { kernels, results, subnormals });
    }

    /// Lets a result take over the memory of an operand that dies with it, which halves the traffic of a
    /// residual connection. Gives the buffer whose memory each one has, and moves the lifetimes there.
    fn share_in_place(&self, lifetimes: &mut [Option<[usize; 2]>]) -> Vec<usize> {
        let mut hosts: Vec<_> = (0..self.buffers.len()).collect();
        let arena_len = |view: &View| match self.buffers[view.buffer.0] {
            Storage::Arena { len, .. } => Some(len),
            _ => None,
        };
        // Broadcasting settles the strides of axes that have one element.
        let pattern = |view: &View| View { buffer: BufferId(0), ..view.broadcast(&view.shape) };
        for (kernel, now) in self.steps.iter().flat_map(|step| &step.kernels).zip(1..) {
            let Some([operand, result]) = kernel.in_place() else { continue };
            let (host, guest) = (hosts[operand.buffer.0], result.buffer.0);
            let is_alike = arena_len(operand).is_some_and(|len| arena_len(result) == Some(len))
                && pattern(operand) == pattern(result);
            if let (true, Some([first, death]), Some([birth, last])) =
                (is_alike, lifetimes[host], lifetimes[guest])
                && (death, birth) == (now, now)
                && kernel.views().iter().filter(|view| view.buffer == operand.buffer).count() == 1
            {
                (hosts[guest], lifetimes[host], lifetimes[guest]) =
                    (host, Some([first, last]), None);
            }
        }
        hosts
    }

    /// Places the buffers in the arena, after the scratch memory.
    pub fn finish(mut self, runtime: &Arc<Runtime>, outputs: Vec<Type>) -> Program {
        let mut scratch = 0;
        let mut lifetimes = vec![None; self.buffers.len()];
        let mut now = 0;
        let mut touch =
            |view: &View, now| lifetimes[view.buffer.0].get_or_insert([now; 2])[1] = now;
        for step in &self.steps {
            for kernel in &step.kernels {
                now += 1;
                scratch = kernel.scratch().next_multiple_of(LINE).max(scratch);
                kernel.views().into_iter().for_each(|view| touch(view, now));
            }
            // An observer may fetch them.
            step.results
                .iter()
                .flat_map(|(stored, _)| stored.views())
                .for_each(|view| touch(view, now));
        }

        let hosts = self.share_in_place(&mut lifetimes);
        let request =
            |(storage, lifetime): (&Storage, Option<[usize; 2]>)| match (storage, lifetime) {
                (Storage::Arena { len, .. }, Some([first, last])) => {
                    Request { size: len.next_multiple_of(LINE), live: first..=last }
                }
                _ => Request { size: 0, live: 0..=0 },
            };
        let placement =
            memory::place(&Vec::from_iter(self.buffers.iter().zip(lifetimes).map(request)));
        let start = scratch * runtime.pool.threads();
        for (storage, host) in self.buffers.iter_mut().zip(hosts) {
            if let Storage::Arena { offset, .. } = storage {
                *offset = start + placement.offsets[host];
            }
        }
        let (Self { steps, buffers, .. }, arena_len) =
            (self, runtime.claim(start + placement.size));
        Program { runtime: Arc::clone(runtime), steps, buffers, scratch, arena_len, outputs }
    }
}
