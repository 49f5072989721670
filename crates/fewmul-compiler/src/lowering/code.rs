//! The output of lowering: typed buffers, and steps of kernels that work on them.

use std::collections::HashMap;

use fewmul_ir::{DType, Tensor, Type};

use super::Value;
use crate::{
    arena::{self, Interval, Placement},
    view::{BufferId, View},
};

/// Where a buffer lives. `X` has the places that only the back end knows.
pub enum Storage<X> {
    /// In the arena, for as long as kernels use it.
    Arena,
    /// In a constant as the model has it.
    Constant(Tensor),
    /// In the caller's memory, in packed weights, or the like.
    External(X),
}

/// Memory that holds elements of one type. The offsets and strides of its views count those.
pub struct Buffer<X> {
    /// Where it lives.
    pub storage: Storage<X>,
    /// The type of its elements.
    pub dtype: DType,
    /// Its size.
    pub bytes: usize,
}

/// The kernels `K` of one step: its own, and the copies that bring its operands and results into shape.
pub struct LoweredStep<K> {
    /// The kernels, in the order that they run.
    pub kernels: Vec<K>,
    /// Where each result lies afterwards, and the type that the graph gives it.
    pub results: Vec<(Value, Type)>,
}

/// The first and the last moment at which a buffer is used, if it is. Kernels count from 1.
pub type Lifetime = Option<[usize; 2]>;

/// A segment as kernels `K` on buffers, which have no addresses yet.
pub struct Code<K, X> {
    /// The buffers, by [`BufferId`].
    pub buffers: Vec<Buffer<X>>,
    /// The segment's inputs, in NCHW.
    pub inputs: Vec<View>,
    /// The segment's outputs, in NCHW.
    pub outputs: Vec<View>,
    /// The steps that are complete.
    pub steps: Vec<LoweredStep<K>>,
    /// The kernels of the step that is being lowered.
    pub pending: Vec<K>,
    /// The buffer of each constant, by its address.
    pub(super) constants: HashMap<usize, BufferId>,
    /// The copies made so far, by source, order of axes and type, so that a tensor's users share them.
    pub(super) copies: HashMap<(View, Vec<usize>, DType), View>,
}

impl<K, X> Default for Code<K, X> {
    fn default() -> Self {
        let (buffers, inputs, outputs, steps, pending, constants, copies) = Default::default();
        Self { buffers, inputs, outputs, steps, pending, constants, copies }
    }
}

impl<K, X> Code<K, X> {
    /// Adds a buffer of so many elements.
    pub fn add_buffer(&mut self, storage: Storage<X>, dtype: DType, elements: usize) -> BufferId {
        self.buffers.push(Buffer { storage, dtype, bytes: elements.saturating_mul(dtype.bytes()) });
        BufferId(self.buffers.len() - 1)
    }

    /// The buffer that `view` lies in.
    pub fn buffer(&self, view: &View) -> &Buffer<X> {
        &self.buffers[view.buffer.0]
    }

    /// Makes a step of the pending kernels.
    pub fn end_step(&mut self, results: Vec<(Value, Type)>) {
        self.steps.push(LoweredStep { kernels: std::mem::take(&mut self.pending), results });
    }

    /// Every kernel, in the order of a run.
    pub fn kernels(&self) -> impl Iterator<Item = &K> {
        self.steps.iter().flat_map(|step| &step.kernels)
    }

    /// The lifetime of each buffer. `buffers_of` lists those that a kernel reads or writes.
    pub fn lifetimes(&self, buffers_of: impl Fn(&K) -> Vec<BufferId>) -> Vec<Lifetime> {
        let (mut lifetimes, mut now) = (vec![None; self.buffers.len()], 0);
        let mut touch =
            |buffer: BufferId, now| lifetimes[buffer.0].get_or_insert([now; 2])[1] = now;
        self.inputs.iter().for_each(|input| touch(input.buffer, now));
        for LoweredStep { kernels, results } in &self.steps {
            for kernel in kernels {
                now += 1;
                buffers_of(kernel).into_iter().for_each(|buffer| touch(buffer, now));
            }
            // An observer may fetch the results once the step is over.
            let views = results.iter().flat_map(|(value, _)| value.views());
            views.for_each(|view| touch(view.buffer, now));
        }
        self.outputs.iter().for_each(|output| touch(output.buffer, now + 1));
        lifetimes
    }

    /// The offset in bytes of each buffer that lives in the arena, as a multiple of `alignment`.
    pub fn place(&self, lifetimes: &[Lifetime], alignment: usize) -> Placement {
        let interval =
            |(buffer, lifetime): (&Buffer<X>, &Lifetime)| match (&buffer.storage, *lifetime) {
                (Storage::Arena, Some([first, last])) => {
                    Interval { size: buffer.bytes.next_multiple_of(alignment), live: first..=last }
                }
                _ => Interval { size: 0, live: 0..=0 },
            };
        arena::place(&Vec::from_iter(self.buffers.iter().zip(lifetimes).map(interval)))
    }
}
