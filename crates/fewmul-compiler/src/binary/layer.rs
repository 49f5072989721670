//! Which nodes can run on bits, whatever the device.

use std::{collections::HashMap, sync::Arc};

use fewmul_ir::{NodeId, Op, Tensor, TypedGraph, ops::Axis};

use super::{Signs, pad_value};
use crate::{
    CacheLock,
    geometry::{Geometry, geometry},
    lowering::CHECKED,
};

/// Sums are held as fp32, and two of them are added.
const MOST_DEPTH: usize = 1 << 22;
/// Constants up to this size may belong to one plan alone, and must not outlive it.
const SMALL_BYTES: usize = 4096;

/// One for each filter of a binary layer.
pub type Magnitudes = Arc<[f32]>;

/// Tells binary layers, and remembers what it has found out about their weights.
#[derive(Default)]
pub struct Judge {
    /// By the address and the axis. Holding a tensor keeps its address from being reused.
    magnitudes: CacheLock<HashMap<(usize, usize), (Tensor, Magnitudes)>>,
}

impl Judge {
    /// [`Tensor::magnitudes`], which only has to go through the whole of a constant that is binary.
    fn magnitudes(&self, tensor: &Tensor, axis: usize) -> Option<Magnitudes> {
        let mut known = self.magnitudes.lock();
        let key = (tensor.address(), axis);
        if let Some((_, magnitudes)) =
            known.get(&key).filter(|(own, _)| own.shape() == tensor.shape())
        {
            return Some(Arc::clone(magnitudes));
        }
        let magnitudes: Magnitudes = tensor.magnitudes(axis)?.into();
        if tensor.bytes() > SMALL_BYTES {
            known.insert(key, (tensor.clone(), Arc::clone(&magnitudes)));
        }
        Some(magnitudes)
    }

    /// What a binary layer multiplies, or why it is not one. `None` if neither the operand nor the weights are signs, or if
    /// `id` is no layer.
    pub fn layer(
        &self,
        graph: &TypedGraph,
        id: NodeId,
        preferred: Option<&str>,
    ) -> Option<Result<(Signs, Magnitudes), &'static str>> {
        let node = &graph[id];
        let is_finite = |id: &NodeId| {
            graph.constant(*id).is_some_and(|own| own.view().floats().all(f64::is_finite))
        };
        let (axis, obstacle) = match &node.op {
            Op::Conv(conv) => (0, (conv.groups > 1).then_some("there is no bit kernel for groups")),
            Op::ConvTranspose(_) => {
                (1, Some("there is no bit kernel for a transposed convolution"))
            }
            Op::MatMul(product) => {
                let is_plain = !product.transposed[0] && graph.shape(node.inputs[1]).len() == 2;
                (
                    product.filter_axis(),
                    (!is_plain).then_some("bits need rows of inputs, and one matrix of weights"),
                )
            }
            _ => return None,
        };
        let weights = graph.constant(node.inputs[1]);
        let magnitudes = weights.and_then(|weights| self.magnitudes(weights, axis));
        let depth =
            |magnitudes: &Magnitudes| graph.ty(node.inputs[1]).elements() / magnitudes.len();
        Some(match (Signs::of(graph, node.inputs[0]), magnitudes, obstacle) {
            (None, magnitudes, _) => {
                return magnitudes
                    .filter(|m| depth(m) > 1)
                    .map(|_| Err("its weights are signs, but its input is not"));
            }
            (_, _, Some(reason)) => Err(reason),
            (_, None, _) if weights.is_none() => Err("its weights are not constant"),
            (_, None, _) => {
                Err("its input is signs, but a filter's weights differ in magnitude, or some are 0")
            }
            (_, Some(magnitudes), _) if depth(&magnitudes) > MOST_DEPTH => {
                Err("its sums are too long")
            }
            _ if !node.inputs[2..].iter().all(is_finite) => {
                Err("its bias is not a finite constant")
            }
            _ if preferred.is_some_and(|name| !name.starts_with("binary")) => {
                Err("another algorithm was asked for")
            }
            (Some(signs), Some(magnitudes), _) => Ok((signs, magnitudes)),
        })
    }
}

/// The geometry of a max pooling of signs, or of a padding of their map with a sign.
pub fn windows(graph: &TypedGraph, id: NodeId) -> Option<Geometry> {
    let node = &graph[id];
    let geometry = match &node.op {
        Op::Pool(_) => geometry(graph, id)?,
        Op::Pad(pad) if pad_value(graph, id)? != 0.0 => {
            let (amounts, input) = (
                graph.with_operands(node, |inputs| pad.resolve(inputs)).expect(CHECKED),
                graph.shape(node.inputs[0]),
            );
            if !(3..=5).contains(&input.len()) || amounts[..2] != [[0; 2]; 2] {
                return None;
            }
            let axis = |i: usize| Axis {
                size: input[i],
                windows: graph.shape(id)[i],
                pads: amounts[i].map(|pad| pad as isize),
                ..Axis::UNIT
            };
            Geometry::new(
                input,
                graph.shape(id),
                input[1],
                &Vec::from_iter((2..input.len()).map(axis)),
            )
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
pub fn as_map(shape: &[usize], axis: usize) -> Vec<usize> {
    match fewmul_ir::index::around(shape, axis..axis + 1) {
        _ if axis == 1 && shape.len() <= 5 => shape.to_vec(),
        [rows, channels, 1] => vec![rows, channels],
        sizes => sizes.to_vec(),
    }
}

/// A product with a flattened map of `channels` is a convolution with a filter of the map's size, so
/// the map's bits can stay where they are.
pub fn on_flattened(product: &Geometry, channels: usize) -> Geometry {
    let size = product.channels / channels;
    Geometry {
        channels,
        axes: [Axis::UNIT, Axis::UNIT, Axis { size, kernel: size, ..Axis::UNIT }],
        ..*product
    }
}
