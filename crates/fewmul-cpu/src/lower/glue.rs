//! Lowers what lies between the layers: arithmetic, global pooling and data movement.

use fewmul_ir::{
    NodeId, Op, Tensor,
    ops::{Binary, Span},
};

use super::Lowering;
use crate::{
    kernels::{Storage, elementwise::Elementwise, reduce::GlobalPool},
    layer::Fused,
    view::{Layout, Pixels, View},
};

const CHECKED: &str = "shape inference and `Cpu::declines` have accepted the node";

impl Lowering<'_> {
    pub(super) fn glue(&mut self, nodes: &[NodeId], fused: Fused) -> View {
        let (graph, id) = (self.graph, nodes[0]);
        let (node, shape) = (&graph[id], graph.shape(id));
        let x = self.value(node.inputs[0]);
        match &node.op {
            Op::Activation(activation) => self.arithmetic(
                nodes,
                x,
                Vec::new(),
                Fused { activation: Some(*activation), ..fused },
            ),
            Op::Binary(operation) => {
                let operations = vec![(*operation, self.value(node.inputs[1]))];
                self.arithmetic(nodes, x, operations, fused)
            }
            Op::BatchNorm(norm) => {
                let get = |i: usize| graph.constant(node.inputs[i]).and_then(|t| t.values().ok());
                let affine = norm.affine([1, 2, 3, 4].map(|i| get(i).expect(CHECKED)));
                let (factors, offsets) =
                    affine.into_iter().map(|(a, b)| (a as f32, b as f32)).unzip();
                let mut per_channel = vec![1; shape.len()];
                per_channel[1] = shape[1];
                let operations =
                    [(Binary::Mul, factors), (Binary::Add, offsets)].map(|(op, values)| {
                        (
                            op,
                            self.builder.external(
                                Storage::Constant(Tensor::vector::<f32>(values)),
                                &per_channel,
                            ),
                        )
                    });
                self.arithmetic(nodes, x, operations.into(), fused)
            }
            Op::Reduce(reduce) => {
                let input = Pixels::new(self.builder.convert(&x, Layout::ChannelsLast));
                let result = self.result_view(id, Layout::ChannelsLast);
                let kernel = GlobalPool::new(reduce.statistic, input, Pixels::new(result.clone()));
                self.builder.emit(Box::new(kernel));
                result
            }
            Op::Concat(_) => {
                let whole = self.homes[&id].clone();
                for (input, part) in self.concatenated_parts(id, &whole) {
                    let source = self.value(input);
                    self.builder.copy(&source, &part);
                }
                whole
            }
            Op::Pad(pad) => {
                let amounts =
                    graph.with_operands(node, |inputs| pad.resolve(inputs)).expect(CHECKED);
                let fill = match pad.has_value {
                    true => self.value(node.inputs[2]).reshape(&[]).expect(CHECKED),
                    false => self.builder.external(Storage::Constant(Tensor::scalar(0f32)), &[]),
                };
                let layout =
                    if x.has(Layout::ChannelsLast) { Layout::ChannelsLast } else { Layout::Plain };
                let result = self.result_view(id, layout);
                self.builder.copy(&fill.broadcast(shape), &result);
                if let Some((source, target)) = overlap(x, result.clone(), &amounts) {
                    self.builder.copy(&source, &target);
                }
                result
            }
            // The rest only change the view.
            Op::Cast(_) => x,
            Op::Expand(_) => x.broadcast(shape),
            Op::Reshape(_) => self.builder.reshape(&x, shape),
            Op::Transpose(transpose) => x.permute(&transpose.order(shape.len()).expect(CHECKED)),
            Op::Slice(slice) => {
                let spans = graph.with_operands(node, |inputs| slice.spans(inputs)).expect(CHECKED);
                spans.into_iter().enumerate().fold(x, |view, (axis, span)| view.slice(axis, span))
            }
            Op::Gather(gather) => {
                let (axis, at) =
                    graph.with_operands(node, |inputs| gather.positions(inputs)).expect(CHECKED);
                self.builder
                    .reshape(&x.slice(axis, Span { start: at[0], step: 1, count: 1 }), shape)
            }
            op => unreachable!("{} is no glue that the CPU accepts", op.name()),
        }
    }

    fn arithmetic(
        &mut self,
        nodes: &[NodeId],
        source: View,
        operations: Vec<(Binary, View)>,
        fused: Fused,
    ) -> View {
        let last = nodes[nodes.len() - 1];
        let shape = self.graph.shape(last);
        // Keep the layout of the operands, unless that would leave the vectors mostly empty.
        let mut full = [&source].into_iter().chain(operations.iter().map(|(_, view)| view));
        let channels_last = full.any(|view| view.shape == shape && view.has(Layout::ChannelsLast))
            && shape[1] >= self.cpu.runtime.level.registers().lanes / 2;
        let layout = if channels_last { Layout::ChannelsLast } else { Layout::Plain };
        let result = self.result_view(last, layout);

        let innermost = (0..shape.len()).find(|&axis| shape[axis] > 1 && result.strides[axis] == 1);
        let mut aligned = |view: &View| {
            let repeated = view.broadcast(shape);
            if innermost.is_none_or(|axis| matches!(repeated.strides[axis], 0 | 1)) {
                return repeated;
            }
            let padded = [&vec![1; shape.len() - view.shape.len()], &view.shape[..]].concat();
            self.builder.compact(&view.broadcast(&padded), layout).broadcast(shape)
        };
        let source = aligned(&source);
        let operations = operations.iter().map(|(op, view)| (*op, aligned(view))).collect();
        self.builder.emit(Box::new(Elementwise::new(
            source,
            operations,
            fused.activation,
            result.clone(),
        )));
        result
    }
}

/// The part of `source` that padding by `amounts` keeps, and where it goes in `target`.
fn overlap(mut source: View, mut target: View, amounts: &[[i64; 2]]) -> Option<(View, View)> {
    for (axis, &[before, _]) in amounts.iter().enumerate() {
        let (cut, gap) = (before.min(0).unsigned_abs() as usize, before.max(0) as usize);
        let count =
            source.shape[axis].saturating_sub(cut).min(target.shape[axis].saturating_sub(gap));
        if count == 0 {
            return None;
        }
        source = source.slice(axis, Span { start: cut, step: 1, count });
        target = target.slice(axis, Span { start: gap, step: 1, count });
    }
    Some((source, target))
}
