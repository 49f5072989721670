//! Lowers the nodes that only move data, to changes of views and to copies.

use fewmul_ir::{
    NodeId, Op, Tensor, TypedGraph,
    ops::{Pattern, QLinear, Sampling, Span},
};

use super::{Emit, Lowering, Value, concat};
use crate::{CHECKED, view::View};

impl<B: Emit> Lowering<'_, B> {
    /// Lowers a Concat, a constant Pad, a Shuffle, or a node that only changes its operand's view.
    pub fn movement(&mut self, id: NodeId) -> Value {
        let (graph, node, shape) = (self.graph, &self.graph[id], self.graph.shape(id));
        if let (Op::Reshape(_), Some(bits)) = (&node.op, self.bits.get(&node.inputs[0])) {
            return Value::Bits(bits.clone());
        }
        let x = self.value(node.inputs[0]);
        let take = |spans: Vec<Span>| {
            let spans = spans.into_iter().enumerate();
            spans.fold(x.clone(), |view, (axis, span)| view.slice(axis, span))
        };
        Value::Strided(graph.with_operands(node, |inputs| match &node.op {
            Op::Concat(_) => {
                // Operands that were assigned no part of it keep their order in memory.
                let assigned = self.assigned.get(&id).cloned();
                let whole = assigned.unwrap_or_else(|| self.allocate(id, &x.order()));
                for (input, part) in concat::parts(graph, id, &whole) {
                    let source = self.value(input);
                    self.builder.copy(&source, &part);
                }
                whole
            }
            Op::Pad(pad) => {
                let fill = match inputs.given(2) {
                    true => self.value_as(node.inputs[2], &[]),
                    false => self.builder.constant(Tensor::scalar(0f32)),
                };
                let (result, amounts) = (self.result(id, &x.order()), pad.resolve(inputs));
                self.builder.copy(&fill.broadcast(shape), &result);
                let amounts = amounts.expect(CHECKED);
                if let Some((from, to)) = overlap(x.clone(), result.clone(), &amounts) {
                    self.builder.copy(&from, &to);
                }
                result
            }
            Op::Shuffle(shuffle) => {
                let Pattern { split, order, spread, .. } = shuffle.pattern(inputs).expect(CHECKED);
                let source = self.builder.reshape(&x, &split).permute(&order).broadcast(&spread);
                let result = self.result(id, &x.order());
                self.builder
                    .copy(&source, &result.reshape(&spread).expect("any axis can be split"));
                result
            }
            Op::Cast(_) => x.clone(),
            Op::Expand(_) => x.broadcast(shape),
            Op::Reshape(_) => self.builder.reshape(&x, shape),
            Op::Transpose(transpose) => x.permute(&transpose.order(shape.len()).expect(CHECKED)),
            Op::Slice(slice) => take(slice.spans(inputs).expect(CHECKED)),
            Op::Split(split) => take(split.spans(inputs).expect(CHECKED)),
            Op::Gather(gather) => {
                let (axis, at) = gather.positions(inputs).expect(CHECKED);
                self.builder
                    .reshape(&x.slice(axis, Span { start: at[0], step: 1, count: 1 }), shape)
            }
            op => unreachable!("{} does more than move data", op.name()),
        }))
    }
}

/// The part of `source` that padding by `amounts` keeps, and where it goes in `target`.
fn overlap(mut source: View, mut target: View, amounts: &[[i64; 2]]) -> Option<(View, View)> {
    for (axis, &[before, after]) in amounts.iter().enumerate() {
        let kept = source.shape[axis] as i64 + before.min(0) + after.min(0);
        let count = usize::try_from(kept).ok().filter(|&n| n > 0)?;
        source = source.slice(axis, Span { start: (-before).max(0) as usize, step: 1, count });
        target = target.slice(axis, Span { start: before.max(0) as usize, step: 1, count });
    }
    Some((source, target))
}

/// How a Resize, or a Pad that is not constant, samples each spatial axis. `None` leaves one alone.
pub fn samplings(graph: &TypedGraph, id: NodeId) -> Vec<Option<Sampling>> {
    let node = &graph[id];
    let mut all = graph.with_operands(node, |inputs| match &node.op {
        Op::Resize(resize) | Op::QLinear(QLinear::Resize(resize, _)) => {
            resize.samplings(inputs).expect(CHECKED)
        }
        Op::Pad(pad) => {
            let sampling = |(&size, amounts): (&usize, [i64; 2])| {
                let sources = pad.sources(size, amounts).into_iter();
                Some(sources.map(|source| source.map(|at| (at, 1.0))).collect())
            };
            let sizes = graph.shape(node.inputs[0]).iter();
            sizes.zip(pad.resolve(inputs).expect(CHECKED)).map(sampling).collect()
        }
        op => unreachable!("{} samples nothing", op.name()),
    });
    all.split_off(2)
}
