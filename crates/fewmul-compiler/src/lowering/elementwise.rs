//! Lowers element-wise nodes, as a layer's epilogue or as a pass of their own.

use fewmul_ir::{
    NodeId, Op, Tensor, TypedGraph,
    ops::{Activation, Binary, Granularity},
};

use super::{Emit, Lowering, PostOp, change_operands};
use crate::{
    CHECKED,
    view::{Layout, View},
};

impl<B: Emit> Lowering<'_, B> {
    /// What `nodes` do, one after another, to the result of `running`.
    pub fn epilogue(&mut self, mut running: NodeId, nodes: &[NodeId]) -> Vec<PostOp> {
        let mut epilogue = Vec::new();
        for &id in nodes {
            let mut own = self.post_ops(id, running);
            change_operands(&mut own, |view| view.broadcast(self.graph.shape(id)));
            epilogue.extend(own);
            running = id;
        }
        epilogue
    }

    /// Lowers a chain of element-wise nodes to one pass. The result keeps the order in memory of an
    /// operand that is not broadcast: of an NHWC one if it has at least `least_channels`.
    pub fn elementwise(&mut self, nodes: &[NodeId], least_channels: usize) -> View {
        let (head, last) = (&self.graph[nodes[0]], nodes[nodes.len() - 1]);
        let (first, shape) =
            (head.inputs[usize::from(matches!(head.op, Op::Where(_)))], self.graph.shape(last));
        let (input, mut epilogue) =
            (self.value(first).broadcast(shape), self.epilogue(first, nodes));

        let others = epilogue.iter_mut().flat_map(PostOp::operands).map(|view| &*view);
        let is_whole =
            |view: &&View| view.strides.iter().zip(shape).all(|(&s, &n)| s != 0 || n == 1);
        let is_wide = shape.get(1).is_some_and(|&channels| channels >= least_channels);
        let whole = [&input].into_iter().chain(others).filter(is_whole);
        let model = whole.min_by_key(|view| !(is_wide && view.has(Layout::Nhwc)));
        let order = model.map_or_else(|| Layout::Nchw.order(shape.len()), View::order);
        let result = self.result(last, &order);
        self.builder.elementwise(&input, epilogue, &result);
        result
    }

    /// What `id` does to the result of `running`.
    fn post_ops(&mut self, id: NodeId, running: NodeId) -> Vec<PostOp> {
        let node = &self.graph[id];
        match &node.op {
            Op::Activation(activation) => vec![PostOp::Activation(*activation)],
            &Op::Binary(op) => {
                let swapped = node.inputs[0] != running;
                let operand = self.value(node.inputs[usize::from(!swapped)]);
                vec![PostOp::Binary { op, swapped, operand }]
            }
            Op::Where(_) => vec![PostOp::Select([0, 2].map(|i| self.value(node.inputs[i])))],
            Op::BatchNorm(_) => {
                let [factors, offsets] =
                    batch_norm_operands(self.graph, id).map(|own| self.builder.constant(own));
                vec![PostOp::binary(Binary::Mul, factors), PostOp::binary(Binary::Add, offsets)]
            }
            Op::Quantize(quantize) => {
                let (scale, zero_point) = self.quantization_parameters(id, quantize.granularity);
                let mut all =
                    vec![PostOp::binary(Binary::Div, scale), PostOp::Activation(Activation::Round)];
                all.extend(zero_point.map(|view| PostOp::binary(Binary::Add, view)));
                all.push(PostOp::Saturate(self.graph.ty(id).dtype.range().map(|end| end as f32)));
                all
            }
            Op::Dequantize(dequantize) => {
                let (scale, zero_point) = self.quantization_parameters(id, dequantize.0);
                let shift = zero_point.map(|view| PostOp::binary(Binary::Sub, view));
                shift.into_iter().chain([PostOp::binary(Binary::Mul, scale)]).collect()
            }
            op => unreachable!("{} is not element-wise", op.name()),
        }
    }

    /// The scale of a Quantize or a Dequantize, and its zero point if it has one, ready to broadcast.
    fn quantization_parameters(&mut self, id: NodeId, by: Granularity) -> (View, Option<View>) {
        let (graph, node) = (self.graph, &self.graph[id]);
        let mut parameter = |i: usize| {
            let shape = graph.with_operands(node, |inputs| by.parameter_shape(inputs, i));
            self.value_as(node.inputs[i], &shape.expect(CHECKED))
        };
        (parameter(1), (node.inputs.len() > 2).then(|| parameter(2)))
    }
}

/// The factors and the offsets of a batch norm with constant statistics, ready to broadcast.
fn batch_norm_operands(graph: &TypedGraph, id: NodeId) -> [Tensor; 2] {
    let Op::BatchNorm(norm) = &graph[id].op else { unreachable!("not a batch norm") };
    let get = |i: usize| graph.constant(graph[id].inputs[i]).and_then(|t| t.values().ok());
    let affine = norm.affine([1, 2, 3, 4].map(|i| get(i).expect(CHECKED)));
    let (factors, offsets) = affine.into_iter().map(|(a, b)| (a as f32, b as f32)).unzip();
    let mut per_channel = vec![1; graph.shape(id).len() - 1];
    per_channel[0] = graph.shape(id)[1];
    [factors, offsets].map(|values| Tensor::new::<f32>(&*per_channel, values).expect(CHECKED))
}
