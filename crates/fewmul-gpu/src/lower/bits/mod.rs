//! Lowers the steps that read or write bits. Any other step that needs such a tensor has it unpacked.

mod format;
mod layer;

use fewmul_compiler::{
    binary::{self, Signs, on_products},
    geometry::Geometry,
    lowering::CHECKED,
    view::{Layout, View},
};
use fewmul_ir::{
    NodeId, Op, Tensor,
    ops::{Activation, Axis, Rise, Threshold},
};

pub use self::{
    format::{Bits, packed_bytes},
    layer::Chain,
};
use super::{Element, Held, Lowering, Storage, in_groups, layers::outputs_of};
use crate::{
    method::Walk,
    source::{Stage, body},
};

fn threshold_of(op: &Op) -> Option<&Threshold> {
    if let Op::Threshold(threshold) = op { Some(threshold) } else { None }
}

/// Each output is the input at its place.
fn unmoved(shape: &[usize]) -> Geometry {
    Geometry::new(
        shape,
        shape,
        shape[1],
        &Vec::from_iter(shape[2..].iter().map(|&size| Axis { size, windows: size, ..Axis::UNIT })),
    )
}

impl Lowering<'_> {
    fn allocate_bits(&mut self, shape: &[usize], has_zeros: bool, magnitude: f32) -> Bits {
        let planes = 1 + usize::from(has_zeros);
        let buffer = self.builder.add(Storage::Arena, Element::Word, planes * Bits::words(shape));
        Bits { buffer, shape: shape.to_vec(), planes, magnitude }
    }

    fn per_channel(&mut self, values: impl Iterator<Item = f32>, shape: &[usize]) -> View {
        self.builder.constant(Tensor::vector(values.collect())).broadcast(shape)
    }

    /// It gives -1, 0 and +1, whatever the magnitude.
    fn rising(&mut self, rises: &[Rise], shape: &[usize]) -> Stage {
        let parts: [fn(&Rise) -> f32; 3] =
            [|rise| rise.low, |rise| rise.high, |rise| if rise.is_flipped { -1.0 } else { 1.0 }];
        Stage::Rise(parts.map(|part| self.per_channel(rises.iter().map(part), shape)))
    }

    /// A threshold on signs of `magnitude`, which kernels read as ±1. And whether it may give a zero.
    fn rising_on_signs(
        &mut self,
        threshold: &Threshold,
        input: &Bits,
        shape: &[usize],
    ) -> (Stage, bool) {
        let parity = (input.planes == 1).then_some(1);
        let rises = Vec::from_iter(
            threshold
                .rises
                .iter()
                .map(|&rise| on_products(rise, [input.magnitude.into(), 0.0], 1, parity)),
        );
        (self.rising(&rises, shape), rises.iter().any(|rise| rise.has_zero()))
    }

    fn glue(
        &mut self,
        windows: &Geometry,
        input: &Held,
        fill: f32,
        stages: &[Stage],
        result: &Held,
    ) {
        let kernel = (self.builder.draft().walks(&windows.axes.map(Walk::of)))
            .size("BATCH", windows.batch)
            .size("CHANNELS", windows.groups)
            .size("FILL", fill)
            .holds("input", input, false)
            .epilogue(stages)
            .holds("result", result, true)
            .streaming(
                body!("bit_glue"),
                windows.output_pixels() * windows.groups.div_ceil(32) * 4,
            );
        self.builder.emit(kernel);
    }

    /// The floats of a tensor that exists as bits.
    pub(super) fn unpack(&mut self, id: NodeId, bits: Bits) -> View {
        let floats = self.builder.allocate(&bits.shape, Layout::ChannelsLast, Element::Float);
        let scale = Stage::Unary(Activation::Affine { alpha: bits.magnitude, beta: 0.0 });
        self.glue(
            &unmoved(&bits.shape),
            &bits.into(),
            0.0,
            &[scale],
            &Held::Floats(in_groups(&floats, 1)),
        );
        self.builder.reshape(&floats, self.graph.shape(id))
    }

    fn pack(&mut self, id: NodeId, shape: &[usize], rises: &[Rise], magnitude: f32) -> Bits {
        let (floats, windows) = (self.value(id), unmoved(shape));
        let input = Held::Floats(in_groups(&self.builder.reshape(&floats, shape), 1));
        let result = self.allocate_bits(shape, rises.iter().any(|rise| rise.has_zero()), magnitude);
        let stage = self.rising(rises, &outputs_of(&windows, shape[1]));
        self.glue(&windows, &input, 0.0, &[stage], &result.clone().into());
        result
    }

    /// A tensor of signs as a map of `shape`. It is packed if it has come through a step on floats.
    fn signs(&mut self, id: NodeId, shape: &[usize]) -> Bits {
        if let Some(bits) = self.bits.get(&id).filter(|bits| bits.shape == shape) {
            return bits.clone();
        }
        let Signs { magnitude, has_zeros } = Signs::of(self.graph, id).expect(CHECKED);
        let rise = if has_zeros { Rise::SIGN } else { Rise { high: 0.0, ..Rise::SIGN } };
        let bits = self.pack(id, shape, &vec![rise; shape[1]], magnitude);
        self.bits.insert(id, bits.clone());
        bits
    }

    /// A threshold, or windows on signs, or both.
    pub(super) fn bit_glue(&mut self, nodes: &[NodeId]) -> Bits {
        let (graph, last) = (self.graph, nodes[nodes.len() - 1]);
        let (operand, threshold) = (graph[nodes[0]].inputs[0], threshold_of(&graph[last].op));
        let shape = &threshold.map_or_else(
            || graph.shape(last).to_vec(),
            |own| binary::as_map(graph.shape(last), own.axis),
        );
        let (windows, input) =
            match (binary::windows(graph, nodes[0]), self.bits.get(&operand), threshold) {
                (Some(windows), ..) => (windows, self.signs(operand, graph.shape(operand))),
                (None, Some(bits), _) if bits.shape == *shape => (unmoved(shape), bits.clone()),
                (.., Some(own)) => return self.pack(operand, shape, &own.rises, own.magnitude),
                _ => unreachable!("it was offered"),
            };
        let (mut stages, mut has_zeros) = (Vec::new(), input.planes > 1);
        if let Some(threshold) = threshold {
            let stage;
            (stage, has_zeros) =
                self.rising_on_signs(threshold, &input, &outputs_of(&windows, shape[1]));
            stages.push(stage);
        }
        let result = self.allocate_bits(
            shape,
            has_zeros,
            threshold.map_or(input.magnitude, |own| own.magnitude),
        );
        let fill = binary::pad_value(graph, nodes[0]).map_or(0.0, f32::signum);
        self.glue(&windows, &input.into(), fill, &stages, &result.clone().into());
        result
    }
}
