//! The weights' gradient on a GPU, which is its only pass of training.

use std::sync::Arc;

use fewmul_compiler::{
    CacheLock, Failure,
    geometry::Geometry,
    view::{BufferId, View},
};
use fewmul_cpu::training::{Nesting, PassReport, Placement, Task};
use fewmul_gpu::{
    Format, Gpu,
    gradient::{Gradient, Operand, Request},
};
use fewmul_ir::Budget;

use crate::{
    Error,
    passes::{Array, Convolution, Layout, PassCache, PassCall, Passes},
};

/// What decides a gradient's kernels.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub convolution: Convolution,
    /// The input, and the output's gradient.
    pub operands: [Operand; 2],
    pub result: View,
    pub nesting: Nesting,
}

/// A GPU, and the gradients that have been compiled for it.
pub struct Gradients {
    gpu: Gpu,
    /// The user's memory limit. Without one, only the device's own memory bounds a pass.
    budget: Budget,
    compiled: PassCache<Key, Gradient>,
}

impl Gradients {
    pub fn new(gpu: Gpu, memory_limit: Option<usize>) -> Self {
        let budget = memory_limit.map_or(Budget::UNLIMITED, Budget::new);
        Self { gpu, budget, compiled: CacheLock::default() }
    }

    /// The gradient for `key`, which is compiled unless it is cached.
    pub fn get(&self, key: Key) -> Result<Arc<Gradient>, Error> {
        let compile = |key: &Key| {
            let Key { convolution, operands, result, nesting } = key.clone();
            let [input, output] = operands.each_ref().map(|operand| &operand.view.shape[..]);
            let axes = convolution.axes([input, &result.shape, output])?;
            let layer = Geometry::new(input, output, convolution.groups, &axes);
            let may_transform = nesting != Nesting::Direct;
            let request = Request { layer, operands, result, may_transform };
            Ok(Arc::new(Gradient::new(&self.gpu, &request)?))
        };
        self.compiled.lock().0.try_get_or_insert_with_key(key, compile).cloned()
    }
}

impl Passes for Gradients {
    /// Copies the operands to the GPU, and the result back.
    fn run(&self, call: PassCall) -> Result<PassReport, Error> {
        let (Task::BackwardFilter, &[x, dy]) = (call.task, call.operands) else {
            return Err(Error::Option("a GPU has only the weights' gradient; choose cpu".into()));
        };
        // Only the span that an array's elements lie in is copied.
        let [(input, x), (output, dy)] = [x, dy].map(|Array { values, placement }| {
            let Placement { shape, strides, offset } = placement.clone();
            let mut view = View { buffer: BufferId(0), offset, shape, strides };
            let span = view.extent().start as usize..view.extent().end as usize;
            view.offset -= span.start;
            (Operand { view, format: Format::Fp32 }, &values[span])
        });
        let result = dense(&call.result.shape, call.result.layout);
        let (convolution, nesting) = (call.convolution.clone(), call.nesting);
        let gradient = self.get(Key { convolution, operands: [input, output], result, nesting })?;
        let copies = size_of_val(x) + size_of_val(dy) + size_of_val(call.result.values);
        self.budget.allow(copies + gradient.report.workspace_bytes).map_err(Failure::Plan)?;
        gradient.run([x, dy], call.result.values)?;
        Ok(report(&gradient, copies))
    }
}

/// The view of a tensor that fills its memory.
pub fn dense(shape: &[usize], layout: Layout) -> View {
    View { buffer: BufferId(0), offset: 0, shape: shape.to_vec(), strides: layout.strides(shape) }
}

pub fn report(Gradient { report, .. }: &Gradient, copy_bytes: usize) -> PassReport {
    let mut own = PassReport::default();
    (own.algorithm, own.tasks) = (report.algorithm.clone(), report.blocks);
    (own.workspace_bytes, own.copy_bytes) = (report.workspace_bytes, copy_bytes);
    own
}
