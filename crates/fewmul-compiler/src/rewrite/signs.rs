//! Tells binary weights, and restores those that an exporter has left a rounding away from it.

use fewmul_ir::{Node, Op, Tensor, index};

use super::{Context, Edit};

/// A filter with fewer weights may have one magnitude by chance.
const FEWEST_WEIGHTS: usize = 8;
/// How far a straight-through estimator leaves a weight from its sign, with room to spare. It is a fifth
/// of the error that a layer may have.
const ROUNDING: f32 = 4e-6;

/// Whether a convolution's weights are signs, times a magnitude for each filter.
pub(super) fn is_binary(weights: &Tensor) -> bool {
    weights.shape()[1..].iter().product::<usize>() >= FEWEST_WEIGHTS
        && weights.magnitudes(0).is_some()
        && weights.values::<f32>().is_ok_and(|values| values.iter().any(|&w| w < 0.0))
}

/// Gives a filter one magnitude if it has that but for rounding, as `(sign(w) - w) + w` leaves it.
pub(super) fn even_out_weights(context: &Context, node: &Node) -> Option<Edit> {
    let axis = match node.op {
        Op::Conv(_) => 0,
        Op::MatMul(product) => product.filter_axis(),
        _ => return None,
    };
    // Quantised weights are not a rounding away from anything.
    let weights = context.graph.constant(node.inputs[1]).filter(|own| own.quantized().is_none())?;
    let (shape, values) = (weights.shape(), weights.values::<f32>().ok()?);
    if shape.len() < 2 || values.is_empty() || values.len() / shape[axis] < FEWEST_WEIGHTS {
        return None;
    }
    let [_, filters, inner] = index::around(shape, axis..axis + 1);
    let median = |filter: usize| {
        let at = |i: usize| (i / inner * filters + filter) * inner + i % inner;
        let mut some: [f32; FEWEST_WEIGHTS] = std::array::from_fn(|i| values[at(i)].abs());
        some.sort_by(f32::total_cmp);
        some[FEWEST_WEIGHTS / 2]
    };
    let magnitudes: Vec<_> = (0..filters).map(median).collect();
    let runs = || values.chunks(inner).zip(magnitudes.iter().cycle());
    let paired = || runs().flat_map(|(run, &m)| run.iter().map(move |&w| (w, m)));
    let is_near = |(w, m): (f32, f32)| (w.abs() - m).abs() <= ROUNDING * m && m.is_finite();
    if weights.magnitudes(axis).is_some() || !paired().all(is_near) {
        return None;
    }
    let evened = paired().map(|(w, m)| m.copysign(w)).collect();
    let mut new_constants = vec![Tensor::new(shape, evened).ok()?];
    if let Some(&bias) = node.inputs.get(2) {
        new_constants.push(context.graph.constant(bias)?.clone());
    }
    Some(Edit { new_constants, ..Edit::new(node.op.clone(), &node.inputs[..1], &[]) })
}
