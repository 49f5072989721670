//! Lowers the nodes that move or resample data.

use fewmul_ir::{
    NodeId, Op, Tensor,
    ops::{Edge, Pattern, Sampling, Span},
};

use super::{CHECKED, Lowering};
use crate::{
    kernels::{Storage, epilogue::Epilogue, planes::ResizePlanes, resample::Resample},
    layer::Fused,
    view::{Layout, Pixels, View},
};

impl Lowering<'_> {
    pub(super) fn movement(&mut self, id: NodeId) -> View {
        let graph = self.graph;
        let (node, shape) = (&graph[id], graph.shape(id));
        let x = self.value(node.inputs[0]);
        let take = |x: View, spans: Vec<Span>| {
            spans.into_iter().enumerate().fold(x, |view, (axis, span)| view.slice(axis, span))
        };
        graph.with_operands(node, |inputs| match &node.op {
            Op::Concat(_) => {
                // Operands that were given no part of it beforehand keep their order in memory.
                let whole = self
                    .homes
                    .get(&id)
                    .cloned()
                    .unwrap_or_else(|| self.builder.allocate_in_order(shape, &x.order()));
                for (input, part) in self.concatenated_parts(id, &whole) {
                    let source = self.value(input);
                    self.builder.copy(&source, &part);
                    // A later concatenation may have the same home for it.
                    if self.homes.get(&input) == Some(&part)
                        && part.has(Layout::ChannelsLast)
                        && source.has(Layout::ChannelsLast)
                    {
                        self.values.insert(input, part);
                    }
                }
                whole
            }
            Op::Pad(pad) if pad.0 == Edge::Constant => {
                let fill = match inputs.given(2) {
                    true => self.value(node.inputs[2]).reshape(&[]).expect(CHECKED),
                    false => self.builder.external(Storage::Constant(Tensor::scalar(0f32)), &[]),
                };
                let result = self.result_in_order(id, &x.order());
                self.builder.copy(&fill.broadcast(shape), &result);
                if let Some((source, target)) =
                    overlap(x, result.clone(), &pad.resolve(inputs).expect(CHECKED))
                {
                    self.builder.copy(&source, &target);
                }
                result
            }
            Op::Pad(pad) => {
                let sampling = |(&size, amounts): (&usize, [i64; 2])| {
                    Some(
                        pad.sources(size, amounts)
                            .into_iter()
                            .map(|source| source.map(|at| (at, 1.0)))
                            .collect(),
                    )
                };
                let samplings = x
                    .shape
                    .iter()
                    .zip(pad.resolve(inputs).expect(CHECKED))
                    .skip(2)
                    .map(sampling)
                    .collect();
                self.resample(&[id], samplings)
            }
            Op::Shuffle(shuffle) => {
                let Pattern { split, order, spread, .. } = shuffle.pattern(inputs).expect(CHECKED);
                let source = self.builder.reshape(&x, &split).permute(&order).broadcast(&spread);
                let result = self.result_in_order(id, &x.order());
                self.builder
                    .copy(&source, &result.reshape(&spread).expect("any axis can be split"));
                result
            }
            // The rest only change the view.
            Op::Cast(_) => x,
            Op::Expand(_) => x.broadcast(shape),
            Op::Reshape(_) => self.builder.reshape(&x, shape),
            Op::Transpose(transpose) => x.permute(&transpose.order(shape.len()).expect(CHECKED)),
            Op::Slice(slice) => take(x, slice.spans(inputs).expect(CHECKED)),
            Op::Split(split) => take(x, split.spans(inputs).expect(CHECKED)),
            Op::Gather(gather) => {
                let (axis, at) = gather.positions(inputs).expect(CHECKED);
                self.builder
                    .reshape(&x.slice(axis, Span { start: at[0], step: 1, count: 1 }), shape)
            }
            op => unreachable!("{} moves no data", op.name()),
        })
    }

    pub(super) fn resize(&mut self, nodes: &[NodeId]) -> View {
        let node = &self.graph[nodes[0]];
        let Op::Resize(resize) = &node.op else { unreachable!("not a resize") };
        let mut samplings =
            self.graph.with_operands(node, |inputs| resize.samplings(inputs)).expect(CHECKED);
        let samplings = samplings.split_off(2);
        // Vectors along the channels would be mostly empty, or the result would have to be turned.
        let (id, x) = (nodes[0], self.value(node.inputs[0]));
        let is_wanted_plain = self
            .homes
            .get(&id)
            .is_some_and(|home| !home.has(Layout::ChannelsLast) && home.has(Layout::Plain));
        let is_picture = x.shape[1] <= 4 && !self.homes.contains_key(&id);
        if let ([_], [Some(down), Some(across)]) = (nodes, &samplings[..])
            && (is_picture || is_wanted_plain)
            && 2 * down.outputs() >= x.shape[2]
            && ResizePlanes::suits(across)
        {
            let result = self.result_view(id, Layout::Plain);
            self.builder.emit(Box::new(ResizePlanes::new(
                x,
                [down.clone(), across.clone()],
                result.clone(),
            )));
            return result;
        }
        self.resample(nodes, samplings)
    }

    fn resample(&mut self, nodes: &[NodeId], samplings: Vec<Option<Sampling>>) -> View {
        let Fused { residual, activation, .. } = Fused::of(self.graph, nodes).expect(CHECKED);
        let input =
            Pixels::new(self.value_in(self.graph[nodes[0]].inputs[0], Layout::ChannelsLast));
        let residual = residual.map(|id| Pixels::new(self.value_in(id, Layout::ChannelsLast)));
        let result = self.result_view(nodes[nodes.len() - 1], Layout::ChannelsLast);
        let epilogue =
            Epilogue { bias: None, residual, activation, output: Pixels::new(result.clone()) };
        self.builder.emit(Box::new(Resample::new(input, samplings, epilogue)));
        result
    }
}

/// The part of `source` that padding by `amounts` keeps, and where it goes in `target`.
fn overlap(mut source: View, mut target: View, amounts: &[[i64; 2]]) -> Option<(View, View)> {
    for (axis, &[before, after]) in amounts.iter().enumerate() {
        let count = usize::try_from(source.shape[axis] as i64 + before.min(0) + after.min(0))
            .ok()
            .filter(|&n| n > 0)?;
        source = source.slice(axis, Span { start: (-before).max(0) as usize, step: 1, count });
        target = target.slice(axis, Span { start: before.max(0) as usize, step: 1, count });
    }
    Some((source, target))
}
