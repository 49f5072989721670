//! Folds a per-channel scale and offset into the convolution before it.

use fewmul_ir::{Graph, Node, NodeId, Op, Tensor, WeightAxes, ops::Binary};

use super::{Context, Edit, with_form};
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
    if !matches!(conv.op, Op::Conv(_) | Op::ConvTranspose(_)) {
        return None;
    }
    let weights = context.graph.constant(conv.inputs[1])?;
    let (shape, values) = (weights.shape(), weights.values::<f32>().ok()?);
    let axes = WeightAxes::of(&conv.op, shape)?;
    // After binary weights, a threshold takes the factors in later, without rounding them.
    if matches!(conv.op, Op::Conv(_)) && super::signs::is_binary(weights) {
        return None;
    }
    let filters = axes.filters();
    let affine = channel_affine(context, node, side, shape.len(), filters)?;
    // A count that is scaled afterwards is rounded once. A sum of scaled weights is no longer a count.
    let scales = affine.iter().any(|&(factor, _)| factor != 1.0);
    if scales && FilterTraits::of_tensor(weights, 1).counts {
        return None;
    }
    let bias = match conv.inputs.get(2) {
        Some(&id) => channel_list(&context.graph, id, filters)?.to_vec(),
        None => vec![0.0; filters],
    };

    let mut scaled = Vec::with_capacity(values.len());
    for (kernel, filter, _) in axes.runs(values) {
        scaled.extend(kernel.iter().map(|&w| (f64::from(w) * affine[filter].0) as f32));
    }
    let shift =
        |(&bias, (factor, offset)): (&f32, &(f64, f64))| (f64::from(bias) * factor + offset) as f32;
    let bias: Vec<_> = bias.iter().zip(&affine).map(shift).collect();
    is_faithful(values, &scaled, &bias).then_some(())?;
    // The integers of quantised weights stay as they are, and their scales take the factors.
    let factors = Vec::from_iter(affine.iter().map(|&(factor, _)| factor));
    let form = weights.quantized().and_then(|form| match scales {
        true => form.scaled(axes.scale_axis(), &factors),
        false => Some(form.clone()),
    });
    let weights = with_form(Tensor::new(shape, scaled).ok()?, form);
    let edit = Edit::new(conv.op.clone(), &conv.inputs[..1], &[node.inputs[side]]);
    Some(Edit { new_constants: vec![weights, Tensor::vector(bias)], ..edit })
}

/// Whether weights that were `values`, and a bias, can stand for the layer and its factors.
pub(super) fn is_faithful(values: &[f32], scaled: &[f32], bias: &[f32]) -> bool {
    // Folded values may overflow where the results would not, or put NaN where there was none.
    let are_finite =
        [scaled, bias].iter().all(|own| own.iter().fold(true, |all, x| all & x.is_finite()));
    // Subnormal weights have few digits, which is harmless only in the dead channels of a live layer.
    are_finite && (scaled.iter().any(|w| w.abs() >= LEAST_LIVE) || scaled == values)
}

/// The values of a constant that is a list of one float for each channel.
fn channel_list(graph: &Graph, id: NodeId, channels: usize) -> Option<&[f32]> {
    graph.constant(id).filter(|tensor| tensor.shape() == [channels])?.values().ok()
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
        let get = |i: usize| channel_list(&context.graph, node.inputs[i], channels);
        return Some(norm.affine([get(1)?, get(2)?, get(3)?, get(4)?]));
    }
    let values = context.graph.constant(node.inputs[1 - side])?.per_channel(rank, 1, channels)?;
    let multiplies = node.op == Op::Binary(Binary::Mul);
    let affine = |value: f32| if multiplies { (value.into(), 0.0) } else { (1.0, value.into()) };
    Some(values.into_iter().map(affine).collect())
}
