//! Which nodes can run on bits, whatever the device.

use std::{iter, sync::Arc};

use fewmul_ir::{NodeId, Op, TypedGraph, ops::Axis};

use super::{Signs, pad_value};
use crate::{
    AlgorithmId, Alternative, CHECKED, Family, Request,
    geometry::{Geometry, geometry},
    weights::WeightFacts,
};

/// Sums are held as fp32, and two of them are added.
const MOST_DEPTH: usize = 1 << 22;

/// What a binary layer multiplies.
#[derive(Clone, Debug)]
pub struct BinaryLayer {
    /// What its input holds.
    pub input: Signs,
    /// The one magnitude that each filter's weights have.
    pub magnitudes: Arc<[f32]>,
}

impl BinaryLayer {
    /// The layer `id` on bits, or why it cannot run so. `None` if neither its input nor its weights are
    /// signs, or if `id` is no layer.
    pub fn of(
        graph: &TypedGraph,
        id: NodeId,
        facts: &WeightFacts,
        preferred: Option<AlgorithmId>,
    ) -> Option<Result<Self, &'static str>> {
        let node = &graph[id];
        let is_finite = |id: &NodeId| {
            graph.constant(*id).is_some_and(|own| own.view().floats().all(f64::is_finite))
        };
        let (axis, decline_reason) = match &node.op {
            Op::Conv(conv) => (0, (conv.groups > 1).then_some("there is no bit kernel for groups")),
            Op::ConvTranspose(_) => {
                (1, Some("there is no bit kernel for a transposed convolution"))
            }
            Op::MatMul(product) => {
                let is_plain = !product.transposed[0] && graph.shape(node.inputs[1]).len() == 2;
                let reason = "bits need rows of inputs, and one matrix of weights";
                (product.filter_axis(), (!is_plain).then_some(reason))
            }
            _ => return None,
        };
        let weights = graph.constant(node.inputs[1]);
        let magnitudes = weights.and_then(|weights| facts.magnitudes(weights, axis));
        let depth = |all: &Arc<[f32]>| graph.ty(node.inputs[1]).elements() / all.len();
        let Some(input) = Signs::of(graph, node.inputs[0]) else {
            let reason = "its weights are signs, but its input is not";
            return (depth(&magnitudes?) > 1).then_some(Err(reason));
        };
        Some(match (magnitudes, decline_reason) {
            (_, Some(reason)) => Err(reason),
            (None, _) if weights.is_none() => Err("its weights are not constant"),
            (None, _) => {
                Err("its input is signs, but a filter's weights differ in magnitude, or some are 0")
            }
            (Some(all), _) if depth(&all) > MOST_DEPTH => Err("its sums are too long"),
            _ if !node.inputs[2..].iter().all(is_finite) => {
                Err("its bias is not a finite constant")
            }
            _ if preferred.is_some_and(|wanted| wanted.family != Family::Binary) => {
                Err("another algorithm was asked for")
            }
            (Some(magnitudes), _) => Ok(Self { input, magnitudes }),
        })
    }

    /// Why the layer `id` does not run on bits, if its input or its weights suggest that it might.
    pub fn declined(request: Request, id: NodeId, facts: &WeightFacts) -> Option<Alternative> {
        let reason = Self::of(request.graph, id, facts, request.preferred)?.err()?;
        Some(Alternative::new(Family::Binary, reason))
    }

    /// For each filter of the layer `id`, the factor and the bias that turn its integer sum into its output.
    pub fn affine(&self, graph: &TypedGraph, id: NodeId) -> Vec<[f64; 2]> {
        let bias = graph[id].inputs.get(2).map(|&id| graph.constant(id).expect(CHECKED).view());
        let biases = bias.into_iter().flat_map(|bias| bias.floats()).chain(iter::repeat(0.0));
        let factors =
            self.magnitudes.iter().map(|&m| f64::from(m) * f64::from(self.input.magnitude));
        factors.zip(biases).map(Into::into).collect()
    }
}

/// Whether a node of the match reads or writes bits. Floats are never faster there.
pub fn is_on_bits(Request { graph, nodes, preferred }: Request, facts: &WeightFacts) -> bool {
    let is_on_bits = |&id: &NodeId| {
        matches!(graph[id].op, Op::Threshold(_))
            || windows(graph, id).is_some()
            || BinaryLayer::of(graph, id, facts, preferred).is_some_and(|layer| layer.is_ok())
    };
    graph.has_thresholds() && nodes.iter().any(is_on_bits)
}

/// The geometry of a max pooling of signs, or of a padding of their map with a sign.
pub fn windows(graph: &TypedGraph, id: NodeId) -> Option<Geometry> {
    let node = &graph[id];
    let geometry = match &node.op {
        Op::Pool(_) => geometry(graph, id)?,
        Op::Pad(pad) if pad_value(graph, id)? != 0.0 => {
            let amounts = graph.with_operands(node, |inputs| pad.resolve(inputs)).expect(CHECKED);
            let input = graph.shape(node.inputs[0]);
            if !(3..=5).contains(&input.len()) || amounts[..2] != [[0; 2]; 2] {
                return None;
            }
            let axis = |i: usize| Axis {
                size: input[i],
                windows: graph.shape(id)[i],
                pads: amounts[i].map(|pad| pad as isize),
                ..Axis::UNIT
            };
            let axes = Vec::from_iter((2..input.len()).map(axis));
            Geometry::new(input, graph.shape(id), input[1], &axes)
        }
        _ => return None,
    };
    Signs::of(graph, id).map(|_| geometry)
}

/// Whether all the sums of a layer are odd (1) or all are even (0), if its input has no zeros.
pub fn parity(layer: &Geometry) -> Option<usize> {
    // Each tap in the padding takes all its channels out of a sum.
    let is_padded = layer.axes.iter().any(|axis| axis.pads != [0; 2]);
    (!is_padded || layer.channels.is_multiple_of(2)).then_some(layer.channels * layer.taps() % 2)
}

/// A shape `[N, C, ...]` for a tensor whose channels are on `axis`.
pub fn as_feature_map(shape: &[usize], axis: usize) -> Vec<usize> {
    match fewmul_ir::index::around(shape, axis..axis + 1) {
        _ if axis == 1 && shape.len() <= 5 => shape.to_vec(),
        [rows, channels, 1] => vec![rows, channels],
        sizes => sizes.to_vec(),
    }
}

/// A product with a flattened feature map of `channels` is a convolution with a filter of the map's
/// size, so the map's bits can stay where they are.
pub fn on_flattened(product: &Geometry, channels: usize) -> Geometry {
    let size = product.channels / channels;
    let axes = [Axis::UNIT, Axis::UNIT, Axis { size, kernel: size, ..Axis::UNIT }];
    Geometry { channels, axes, ..*product }
}
