//! Lowers the steps that read or write bits. Any other step that needs such a tensor has it unpacked.

mod format;
mod layer;
mod totals;

use fewmul_compiler::{
    binary::{self, as_feature_map, on_products, pad_value},
    geometry::Geometry,
    lowering::{Bits, Emit, PostOp, Storage, Value},
    view::{Layout, View},
};
use fewmul_ir::{
    DType, NodeId, Op, Tensor,
    ops::{Activation, Axis, Threshold, ThresholdBounds},
};

use self::format::plane_words;
pub use self::{
    format::{decode, packed_bytes},
    layer::{Chain, bit_layer},
};
use super::{
    builder::{Builder, Lowering},
    layers::{in_groups, outputs_of},
};
use crate::{algorithm::ConvAxis, source::body};

fn threshold_of(op: &Op) -> Option<&Threshold> {
    if let Op::Threshold(threshold) = op { Some(threshold) } else { None }
}

/// Windows of one tap, so that each output is the input at its place.
fn unmoved(shape: &[usize]) -> Geometry {
    let axis = |&size: &usize| Axis { size, windows: size, ..Axis::UNIT };
    Geometry::new(shape, shape, shape[1], &Vec::from_iter(shape[2..].iter().map(axis)))
}

impl Builder<'_> {
    fn allocate_bits(&mut self, shape: &[usize], has_zeros: bool, magnitude: f32) -> Bits {
        // Kernels find the second plane right after the first.
        let (count, words) = (1 + usize::from(has_zeros), plane_words(shape));
        let buffer = self.code.add_buffer(Storage::Arena, DType::U32, count * words);
        let plane = |i| View { offset: i * words, ..View::dense(buffer, &[words], Layout::Nchw) };
        Bits { planes: (0..count).map(plane).collect(), shape: shape.to_vec(), magnitude }
    }

    fn per_channel(&mut self, values: impl Iterator<Item = f32>, shape: &[usize]) -> View {
        self.constant(Tensor::vector(values.collect())).broadcast(shape)
    }

    /// A threshold as a post-op. It gives -1, 0 and +1, whatever the magnitude.
    fn threshold_op(&mut self, all_bounds: &[ThresholdBounds], shape: &[usize]) -> PostOp {
        let parts: [fn(&ThresholdBounds) -> f32; 3] =
            [|own| own.low, |own| own.high, |bounds| if bounds.is_flipped { -1.0 } else { 1.0 }];
        PostOp::Threshold(parts.map(|part| self.per_channel(all_bounds.iter().map(part), shape)))
    }

    /// The post-op for a threshold on signs, which kernels read as ±1, and whether it may give a zero.
    fn threshold_on_signs(
        &mut self,
        threshold: &Threshold,
        input: &Bits,
        shape: &[usize],
    ) -> (PostOp, bool) {
        let parity = (!input.may_have_zeros()).then_some(1);
        let on_signs = |&bounds| on_products(bounds, [input.magnitude.into(), 0.0], 1, parity);
        let all_bounds = Vec::from_iter(threshold.bounds.iter().map(on_signs));
        (self.threshold_op(&all_bounds, shape), all_bounds.iter().any(|own| own.has_zero()))
    }

    /// `bit_glue.cu`: the largest input of each window goes through `epilogue`. The padding is `fill`.
    fn bit_window(
        &mut self,
        windows: &Geometry,
        [input, result]: [Value; 2],
        fill: f32,
        epilogue: &[PostOp],
    ) {
        let items = windows.output_pixels() * windows.groups.div_ceil(32) * 4;
        let kernel = (self.writer().conv_axes(&ConvAxis::all(windows)))
            .size("BATCH", windows.batch)
            .size("CHANNELS", windows.groups)
            .size("FILL", fill)
            .holds("input", &input, false)
            .epilogue(epilogue)
            .holds("result", &result, true)
            .streaming(body!("bit_glue"), items);
        self.emit(kernel);
    }

    /// Stores the values of `bits` in the feature map `output`.
    pub(super) fn unpack(&mut self, bits: Bits, output: &View) {
        let scale = PostOp::Activation(Activation::Affine { alpha: bits.magnitude, beta: 0.0 });
        let output = Value::Strided(in_groups(output, 1));
        self.bit_window(&unmoved(&bits.shape), [Value::Bits(bits), output], 0.0, &[scale]);
    }

    /// Takes a feature map through a threshold.
    pub(super) fn threshold(
        &mut self,
        input: &View,
        all_bounds: &[ThresholdBounds],
        magnitude: f32,
    ) -> Bits {
        let (shape, windows) = (&input.shape, unmoved(&input.shape));
        let result =
            self.allocate_bits(shape, all_bounds.iter().any(|own| own.has_zero()), magnitude);
        let epilogue = [self.threshold_op(all_bounds, &outputs_of(&windows, shape[1]))];
        let tensors = [Value::Strided(in_groups(input, 1)), Value::Bits(result.clone())];
        self.bit_window(&windows, tensors, 0.0, &epilogue);
        result
    }
}

/// Lowers a threshold, or windows on signs, or both.
pub fn bit_window(ctx: &mut Lowering, nodes: &[NodeId]) -> Bits {
    let (graph, last) = (ctx.graph, nodes[nodes.len() - 1]);
    let (operand, threshold) = (graph[nodes[0]].inputs[0], threshold_of(&graph[last].op));
    let shape = graph.shape(last);
    let shape = &threshold.map_or(shape.to_vec(), |own| as_feature_map(shape, own.axis));
    let (windows, input) =
        match (binary::windows(graph, nodes[0]), ctx.bits.get(&operand), threshold) {
            (Some(windows), ..) => (windows, ctx.signs(operand, graph.shape(operand))),
            (None, Some(bits), _) if bits.shape == *shape => (unmoved(shape), bits.clone()),
            (.., Some(own)) => {
                let input = ctx.value_as(operand, shape);
                return ctx.builder.threshold(&input, &own.bounds, own.magnitude);
            }
            _ => unreachable!("it was a candidate"),
        };
    let (builder, outputs) = (&mut ctx.builder, outputs_of(&windows, shape[1]));
    let (post_op, has_zeros) =
        threshold.map(|own| builder.threshold_on_signs(own, &input, &outputs)).unzip();
    let magnitude = threshold.map_or(input.magnitude, |own| own.magnitude);
    let result =
        builder.allocate_bits(shape, has_zeros.unwrap_or(input.may_have_zeros()), magnitude);
    let fill = pad_value(graph, nodes[0]).map_or(0.0, f32::signum);
    let tensors = [input, result.clone()].map(Value::Bits);
    builder.bit_window(&windows, tensors, fill, post_op.as_slice());
    result
}
