//! Makes the int8 filters, the int32 biases and the fixed-point scales of an integer layer.
//!
//! Dequantised weights have [their integers](fewmul_ir::Quantized) with them. Others may be a scale times
//! integers all the same: QONNX's, those that were transposed after their dequantisation, or those of a
//! version 1 compiled file. Their integers are recovered from the floats.

use fewmul_ir::{NodeId, Op, Tensor, TypedGraph, WeightAxes, ops};

use crate::integer::params::QuantParams;

const NOT_INT8: &str = "is not a scale times signed 8-bit integers without a zero point";

/// How far from an integer a recovered weight may be. It allows for a few roundings in fp32.
const SLACK: f32 = 2e-4;

/// How far rounding a bias may move the result, in its steps.
const BIAS_SLACK: f64 = 0.125;

/// The integer form of the layer `id`, whose operand is quantised by `input` and whose result has `scale`.
pub(super) fn integer_conv(
    graph: &TypedGraph,
    id: NodeId,
    bias: Option<NodeId>,
    input: QuantParams,
    scale: f32,
) -> Result<ops::IntegerConv, String> {
    let node = &graph[id];
    let floats = |id: NodeId, what: &str| {
        let values = graph.constant(id).and_then(|tensor| tensor.values::<f32>().ok());
        values.ok_or_else(|| format!("its {what} not constant"))
    };
    let (values, shape) = (floats(node.inputs[1], "weights are")?, graph.shape(node.inputs[1]));
    let geometry = graph.with_operands(node, |inputs| match &node.op {
        Op::Conv(conv) => Some((conv.axes(inputs).ok()?, conv.groups)),
        Op::ConvTranspose(conv) => Some((conv.axes(inputs).ok()?, conv.groups)),
        Op::MatMul(product) => {
            let is_plain = inputs.0.iter().all(|operand| operand.ty.shape.len() == 2);
            (is_plain && !product.transposed[0]).then(|| (Vec::new(), 1))
        }
        _ => None,
    });
    let ((axes, groups), order) =
        geometry.zip(WeightAxes::of(&node.op, shape)).ok_or("it is not a plain dense layer")?;
    let biases = match bias {
        Some(bias) if graph.shape(bias).iter().rev().skip(1).any(|&size| size != 1) => {
            return Err("its bias differs from row to row".to_owned());
        }
        Some(bias) => floats(bias, "bias is")?,
        None => &[0.0],
    };

    let mut layer = ops::IntegerConv {
        is_transposed: matches!(node.op, Op::ConvTranspose(_)),
        axes,
        groups,
        weights: Vec::with_capacity(values.len()),
        biases: Vec::new(),
        scalings: Vec::new(),
        zero: input.output_stage.zero,
    };
    let form = graph.constant(node.inputs[1]).and_then(Tensor::quantized);
    let form = form.filter(|form| form.is_along(order.scale_axis()));
    let ratio = f64::from(input.scale) / f64::from(scale);
    for (k, &bias) in biases.iter().cycle().take(order.filters()).enumerate() {
        let filter = Vec::from_iter(order.offsets(k).map(|at| values[at]));
        let known = form.map(|form| {
            let (scale, zero) = form.parameters(k);
            let sign = if scale < 0.0 { -1 } else { 1 };
            order.offsets(k).map(|at| sign * (form.integer(at) - zero)).collect()
        });
        let found = integers(&filter, known, f64::from(bias) / f64::from(scale), ratio);
        let (weights, step, bias) = found.map_err(|problem| format!("filter {k} {problem}"))?;
        layer.weights.extend(weights);
        layer.biases.push(bias);
        layer.scalings.push(ops::FixedPointScale::of(f64::from(step) * ratio));
    }
    Ok(layer)
}

/// What the largest magnitude in an int8 filter can be. The finest come first, but for 128, which only
/// a negative weight can have.
fn peaks() -> impl Iterator<Item = u8> {
    [127, 128].into_iter().chain((1..127).rev())
}

/// Rounds a small number, without the call that `round` is on most targets.
fn nearest(value: f32) -> f32 {
    const COARSE: f32 = 12_582_912.0;
    (value + COARSE) - COARSE
}

/// The integers that `filter` is a multiple of, if the `largest` of its magnitudes is one of the [`peaks`].
fn recover(filter: &[f32], largest: f32) -> Option<Vec<i32>> {
    peaks().find_map(|peak| {
        let levels = filter.iter().map(|weight| weight / (largest / f32::from(peak)));
        let is_integer = |level: f32| (level - nearest(level)).abs() <= SLACK && level < 127.5;
        levels.clone().all(is_integer).then(|| levels.map(|level| nearest(level) as i32).collect())
    })
}

fn gcd(a: i32, b: i32) -> i32 {
    match a {
        0 => b.abs(),
        1 => 1,
        _ => gcd(b.abs() % a, a),
    }
}

/// `filter` as int8, the step of those integers, and the bias in units of the products.
///
/// `known` are integers that the filter is a positive multiple of. They get the coarsest step in which the
/// bias is whole, as a quantiser's is, so that halves stay exact. Failing that, they are spread over as much of
/// int8's range as they can be, because a finer step rounds the bias less. `bias` is in steps of the result, and
/// `ratio` is the operand's scale over the result's.
fn integers(
    filter: &[f32],
    known: Option<Vec<i32>>,
    bias: f64,
    ratio: f64,
) -> Result<(Vec<i8>, f32, i32), &'static str> {
    let largest = filter.iter().fold(0f32, |most, weight| most.max(weight.abs()));
    if !bias.is_finite() || !filter.iter().all(|weight| weight.is_finite()) {
        return Err("has a value that is not finite");
    }
    if largest == 0.0 {
        // Any step will do, and beyond 256 steps every bias saturates.
        let step = ((1.0 / 256.0 / ratio) as f32).clamp(f32::MIN_POSITIVE, f32::MAX);
        let bias = (bias.clamp(-512.0, 512.0) / f64::from(step) / ratio).round() as i32;
        return Ok((vec![0; filter.len()], step, bias));
    }
    // Subnormal floats have lost the digits that tie them to their integers.
    let known = known.filter(|_| (largest / 128.0).is_normal());
    let known = known.or_else(|| recover(filter, largest)).ok_or(NOT_INT8)?;
    let divisor = known.iter().copied().fold(0, gcd).max(1);
    let least_peak = known.iter().fold(1, |most, integer| most.max(integer.abs() / divisor));
    let mut problem = NOT_INT8;
    // The bias and the step have been through a few roundings in fp32.
    let is_whole = |&peak: &u8| {
        let products = bias / (f64::from(largest) / f64::from(peak) * ratio);
        (products - products.round()).abs() <= 4.0 * f64::from(f32::EPSILON) * products.abs()
    };
    let is_multiple = |&peak: &u8| i32::from(peak) % least_peak == 0;
    for peak in (1..=128).filter(is_multiple).filter(is_whole).chain(peaks().filter(is_multiple)) {
        let (factor, step) = (i32::from(peak) / least_peak, largest / f32::from(peak));
        let spread = known.iter().map(|integer| i8::try_from(integer / divisor * factor));
        let Ok(weights) = spread.collect::<Result<Vec<_>, _>>() else { continue };
        let product = f64::from(step) * ratio;
        let rounded = (bias / product).round();
        let norm: f64 = weights.iter().map(|&weight| f64::from(weight).abs()).sum();
        if rounded.abs() + 255.0 * norm >= f64::from(i32::MAX) {
            problem = "could overflow a 32-bit sum";
        } else if (rounded * product - bias).abs() > BIAS_SLACK {
            problem = "has a bias that falls between its products' steps";
        } else {
            return Ok((weights, step, rounded as i32));
        }
    }
    Err(problem)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_gives_its_integers_back_whatever_its_largest_is() {
        for levels in [[127, -5, 0], [-128, 127, 1], [37, -36, 2], [0, 0, 0]] {
            let filter = levels.map(|level| level as f32 * 0.0123);
            let (weights, step, bias) = integers(&filter, None, 3.0, 0.5).unwrap();
            let found = weights.iter().map(|&weight| f32::from(weight) * step);
            assert!(found.zip(filter).all(|(a, b)| (a - b).abs() < 1e-6), "{levels:?}");
            let from_known = integers(&filter, Some(levels.to_vec()), 3.0, 0.5);
            assert_eq!(from_known, Ok((weights, step, bias)));
        }
        assert!(integers(&[128.0, 1.0], None, 0.0, 1.0).is_err());
        assert!(integers(&[1.0, 0.123_456_7, 0.5], None, 0.0, 1.0).is_err());
        assert_eq!(integers(&[1.0], None, 1e12, 1.0), Err("could overflow a 32-bit sum"));
    }

    #[test]
    fn a_quantisers_step_is_kept() {
        assert_eq!(integers(&[1.5, -3.0], None, 0.0, 1.0), Ok((vec![1, -2], 1.5, 0)));
        assert_eq!(integers(&[1.5, -3.0], None, 2.5, 1.0), Ok((vec![3, -6], 0.5, 5)));
    }

    #[test]
    fn a_bias_is_rounded_by_far_less_than_a_step_of_the_result() {
        // A product is worth 20 steps.
        assert!(integers(&[127.0, 1.0], None, 8.0, 20.0).is_err());
        let (_, step, bias) = integers(&[100.0], None, 40.0, 20.0).unwrap();
        assert!((f64::from(step) * 20.0 * f64::from(bias) - 40.0).abs() <= BIAS_SLACK);
    }
}
