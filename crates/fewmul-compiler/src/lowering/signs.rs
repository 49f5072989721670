//! Finds the bits that binary layers read.

use fewmul_ir::{NodeId, Op};

use super::{Bits, Emit, Lowering};
use crate::{
    CHECKED,
    binary::{Signs, on_flattened},
    geometry::{Geometry, geometry},
};

impl<B: Emit> Lowering<'_, B> {
    /// A tensor of signs as a feature map of `shape`. It is packed if it has come through a step on floats.
    pub fn signs(&mut self, id: NodeId, shape: &[usize]) -> Bits {
        if let Some(bits) = self.bits.get(&id).filter(|bits| bits.shape == shape) {
            return bits.clone();
        }
        let floats = self.value_as(id, shape);
        let bits = self.builder.pack_signs(&floats, Signs::of(self.graph, id).expect(CHECKED));
        self.bits.insert(id, bits.clone());
        bits
    }

    /// The input of the binary layer `id`, and the layer's geometry on it. A dense layer reads the bits
    /// of a flattened feature map where they lie, if that has at least `least_channels`.
    pub fn binary_input(&mut self, id: NodeId, least_channels: usize) -> (Bits, Geometry) {
        let (input, layer) = (self.graph[id].inputs[0], geometry(self.graph, id).expect(CHECKED));
        if let Op::Conv(_) = self.graph[id].op {
            return (self.signs(input, self.graph.shape(input)), layer);
        }
        let suits =
            |bits: &&Bits| bits.shape[0] == layer.batch && bits.channels() >= least_channels;
        let flattened = self.bits.get(&input).filter(suits);
        let shape = flattened.map_or(vec![layer.batch, layer.channels], |bits| bits.shape.clone());
        (self.signs(input, &shape), on_flattened(&layer, shape[1]))
    }
}
