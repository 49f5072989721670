//! Folds a per-channel scale and offset into the convolution before it.

use fewmul_ir::{Node, NodeId, Op, Tensor, ops::Binary};

use super::{Context, Edit};
use crate::filters::FilterTraits;

/// Weights that are 2²⁴ times smaller than this one, and so below its rounding, are still normal.
const LEAST_LIVE: f32 = f32::MIN_POSITIVE * (1 << 24) as f32;

/// Absorbs batch normalisation, and multiplication by or addition of per-channel constants.
pub(super) fn fold_into_weights(context: &Context, node: &Node) -> Option<Edit> {
    match node.op {
        Op::BatchNorm(_) => fold(context, node, 0),
        Op::Binary(Binary::Add | Binary::Mul) => (0..2).find_map(|side| fold(context, node, side)),
        _ => None,
    }
}

/// Folds `node` into its operand `side`.
fn fold(context: &Context, node: &Node, side: usize) -> Option<Edit> {
    let conv = context.private(node.inputs[side])?;
    let transposed_groups = match &conv.op {
        Op::Conv(_) => None,
        Op::ConvTranspose(transposed) => Some(transposed.groups),
        _ => return None,
    };
    let weights = context.graph.constant(conv.inputs[1])?;
    let (shape, values) = (weights.shape(), weights.values::<f32>().ok()?);
    let groups = transposed_groups.unwrap_or(1);
    if shape.len() < 3 || values.is_empty() || !shape[0].is_multiple_of(groups) {
        return None;
    }
    // A threshold takes these in later, without rounding them.
    if transposed_groups.is_none() && super::signs::is_binary(weights) {
        return None;
    }
    let filters = transposed_groups.map_or(shape[0], |groups| shape[1] * groups);
    let affine = channel_affine(context, node, side, shape.len(), filters)?;
    // A count that is scaled afterwards is rounded once. A sum of scaled weights is no longer a count.
    let scales = affine.iter().any(|&(factor, _)| factor != 1.0);
    if scales && FilterTraits::of_tensor(weights, 1).counts {
        return None;
    }
    let bias = match conv.inputs.get(2) {
        Some(&id) => per_channel(context, id, filters)?.to_vec(),
        None => vec![0.0; filters],
    };

    let taps: usize = shape[2..].iter().product();
    let mut scaled = Vec::with_capacity(values.len());
    for (i, kernel) in values.chunks(taps).enumerate() {
        let (outer, inner) = (i / shape[1], i % shape[1]);
        let filter = transposed_groups.map_or(outer, |g| outer / (shape[0] / g) * shape[1] + inner);
        scaled.extend(kernel.iter().map(|&w| (f64::from(w) * affine[filter].0) as f32));
    }
    let shift =
        |(&bias, (factor, offset)): (&f32, &(f64, f64))| (f64::from(bias) * factor + offset) as f32;
    let bias: Vec<_> = bias.iter().zip(&affine).map(shift).collect();
    // Folded values may overflow where the results would not, or put NaN where there was none.
    if !scaled.iter().chain(&bias).all(|value| value.is_finite()) {
        return None;
    }
    // Subnormal weights have few digits, which is harmless only in the dead channels of a live layer.
    if scaled.iter().all(|w| w.abs() < LEAST_LIVE) && scaled != values {
        return None;
    }
    Some(Edit {
        op: conv.op.clone(),
        inputs: vec![conv.inputs[0]],
        new_constants: vec![Tensor::new(shape, scaled).ok()?, Tensor::vector(bias)],
        absorbs: vec![node.inputs[side]],
    })
}

fn per_channel(context: &Context, id: NodeId, channels: usize) -> Option<&[f32]> {
    context
        .floats(id)
        .filter(|_| context.graph.constant(id).is_some_and(|t| t.shape() == [channels]))
}

/// The `(factor, offset)` that `node` applies to each channel of its operand `side`.
fn channel_affine(
    context: &Context,
    node: &Node,
    side: usize,
    rank: usize,
    channels: usize,
) -> Option<Vec<(f64, f64)>> {
    if let Op::BatchNorm(norm) = &node.op {
        let get = |i: usize| per_channel(context, node.inputs[i], channels);
        return Some(norm.affine([get(1)?, get(2)?, get(3)?, get(4)?]));
    }
    let constant = context.graph.constant(node.inputs[1 - side])?;
    let first_axis = rank.checked_sub(constant.shape().len())?;
    let mut axes = (first_axis..).zip(constant.shape());
    if !axes.all(|(axis, &size)| size == 1 || (axis, size) == (1, channels)) {
        return None;
    }
    let values = constant.values::<f32>().ok()?.iter().cycle().take(channels);
    let multiplies = node.op == Op::Binary(Binary::Mul);
    Some(values.map(|&v| if multiplies { (v.into(), 0.0) } else { (1.0, v.into()) }).collect())
}
