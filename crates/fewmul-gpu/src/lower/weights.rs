//! Has a layer's weights packed on the device: once if they are constant, and else on every run.

use fewmul_compiler::{
    geometry::{Geometry, filter_view},
    view::BufferId,
};
use fewmul_ir::{NodeId, Tensor, ops::Binary};

use super::{Lowering, Storage};
use crate::{
    Format,
    method::{Packing, Sizes, Walk},
    source::{Scaled, Stage, body},
};

/// The weights that a thread packs.
const RUN: usize = 8;

impl Lowering<'_> {
    /// The power of two that brings constant weights to the top of fp16's range, where the small
    /// ones keep their digits.
    fn scale(&self, head: NodeId, packing: Packing) -> f32 {
        let weights = self.graph.constant(self.graph[head].inputs[1]);
        let Some(weights) =
            weights.filter(|_| self.format == Format::Fp16 && packing != Packing::Depthwise)
        else {
            return 1.0;
        };
        let growth =
            packing.tile().map_or(1.0, |tile| Scaled::new(tile, Format::Fp16).growth_of_weights());
        let largest = f64::from(self.gpu.residents.largest(weights)) * growth;
        (15.0 - largest.log2().ceil()).clamp(-120.0, 120.0).exp2() as f32
    }

    /// The stage that takes the scale out of sums of this shape again. It is an operand rather than a
    /// constant of the kernel, so that layers of one shape share their code.
    pub(super) fn unscaling(
        &mut self,
        head: NodeId,
        packing: Packing,
        shape: &[usize],
    ) -> Option<Stage> {
        let factor = Some(self.scale(head, packing).recip()).filter(|&factor| factor != 1.0)?;
        let operand = self.builder.constant(Tensor::scalar(factor)).broadcast(shape);
        Some(Stage::Binary { op: Binary::Mul, swapped: false, operand })
    }

    /// The taps that `walks` take of a layer's weights, in the order `packing`.
    pub(super) fn packed(
        &mut self,
        head: NodeId,
        layer: &Geometry,
        walks: &[Walk; 3],
        packing: Packing,
    ) -> BufferId {
        let (graph, whole) = (self.graph, self.value(self.graph[head].inputs[1]));
        let view = filter_view(graph, head, layer, &whole, |view, shape| {
            Some(self.builder.reshape(view, shape))
        });
        let view = view.expect("it may copy");
        let view = self
            .builder
            .reshape(&view, &[&view.shape[..3], &layer.axes.map(|axis| axis.kernel)].concat());
        let view =
            walks.iter().zip(3..).fold(view, |view, (walk, axis)| view.slice(axis, walk.taps));

        let format = if packing == Packing::Depthwise { Format::Fp32 } else { self.format };
        let product = packing
            .tile()
            .map_or_else(|| Sizes::direct(layer, walks), |tile| Sizes::winograd(layer, tile));
        let ([rows, depth], elements) =
            (packing.padded(&product, format), packing.elements(&product, format));
        // `Sizes` in `pack.cu`.
        let sizes = view.shape.iter().chain([&rows, &depth, &view.offset]).map(|&size| size as i64);
        let strides = view.strides.iter().map(|&stride| stride as i64);
        let table = Vec::from_iter(
            sizes.chain(strides).chain([self.scale(head, packing).to_bits().into()]),
        );

        let (packed, is_constant) = match &self.builder.buffers[view.buffer.0].storage {
            Storage::Arena | Storage::Lent(_) => {
                (self.builder.add(Storage::Arena, format.into(), elements), false)
            }
            Storage::Resident(tensor, _) => {
                match self.builder.resident(
                    tensor.clone(),
                    Some((packing, format, table.clone())),
                    format.into(),
                    elements,
                ) {
                    (packed, true) => (packed, true),
                    (packed, false) => return packed,
                }
            }
        };
        let words = table.iter().flat_map(|&field| [field as u32, (field >> 32) as u32]);
        let sizes = self.builder.constant(Tensor::vector(words.collect())).buffer;
        let form: usize = match packing {
            Packing::Direct => 0,
            Packing::Winograd(_) => 1,
            Packing::Quads => 2,
            Packing::Depthwise => 3,
        };
        let kernel = (self.builder.draft().matrix(format))
            .filter_transform(packing.tile().unwrap_or(2), format)
            .number("FORM_NUMBER", form)
            .number("RUN", RUN)
            .element("Source", self.builder.element(&view))
            .flat("sizes", sizes, false)
            .flat("source", view.buffer, false)
            .flat("packed", packed, true)
            .streaming(body!("pack"), layer.groups * rows * depth.div_ceil(RUN));
        if is_constant {
            self.builder.packers.push(kernel)
        } else {
            self.builder.emit(kernel)
        }
        packed
    }
}
