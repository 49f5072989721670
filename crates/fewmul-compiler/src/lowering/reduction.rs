//! Brings the operand of a Reduce, a Softmax or a Standardize into the shape that their kernels take.

use fewmul_ir::{NodeId, Op, TypedGraph};

use super::{Emit, Lowering};
use crate::{CHECKED, view::View};

impl<B: Emit> Lowering<'_, B> {
    /// Lowers a Reduce, a Softmax or a Standardize. `emit` gets views of its input and its output whose last
    /// axis is the one that is reduced. For a Reduce, that axis of the output has one element.
    pub fn reduction(&mut self, id: NodeId, emit: impl FnOnce(&mut B, View, View)) -> View {
        let ((mut shape, reduced), node) = (reduced_axes(self.graph, id), &self.graph[id]);
        let mut x = self.value_as(node.inputs[0], &shape);

        // The reduced axes become one. Their own order does not matter, so it is the memory's.
        let (reduced, kept): (Vec<_>, Vec<_>) =
            x.order().into_iter().partition(|axis| reduced.contains(axis));
        let order = [&kept[..], &reduced].concat();
        let merged = |view: &View| {
            let length = reduced.iter().map(|&axis| view.shape[axis]).product();
            let sizes = kept.iter().map(|&axis| view.shape[axis]).chain([length]);
            view.permute(&order).reshape(&Vec::from_iter(sizes))
        };
        // The result has the operand's order without its gaps, and has to merge too.
        if merged(&x).and(merged(&View::in_order(x.buffer, &shape, &x.order()))).is_none() {
            x = self.builder.compact(&x, &order);
        }
        if matches!(node.op, Op::Reduce(_)) {
            reduced.iter().for_each(|&axis| shape[axis] = 1);
        }
        let result = self.builder.allocate_in_order(&shape, &x.order(), self.dtypes[id.index()]);
        let [input, output] = [&x, &result].map(|view| merged(view).expect("that order was tried"));
        emit(&mut self.builder, input, output);
        self.builder.reshape(&result, self.graph.shape(id))
    }
}

/// A shape for the node's operand, and the axes of that shape which its statistics are taken over.
fn reduced_axes(graph: &TypedGraph, id: NodeId) -> (Vec<usize>, Vec<usize>) {
    let (node, shape) = (&graph[id], graph.shape(graph[id].inputs[0]).to_vec());
    match &node.op {
        Op::Reduce(reduce) => {
            let reduced =
                graph.with_operands(node, |inputs| reduce.reduced(inputs)).expect(CHECKED);
            (shape, (0..reduced.len()).filter(|&axis| reduced[axis]).collect())
        }
        Op::Softmax(softmax) => {
            let axes = softmax.axes(shape.len()).expect(CHECKED);
            (shape, axes.collect())
        }
        Op::Standardize(standardize) => {
            let (grouped, axes) = standardize.grouped(&shape).expect(CHECKED);
            (grouped, axes.collect())
        }
        op => unreachable!("{} takes no statistics", op.name()),
    }
}
