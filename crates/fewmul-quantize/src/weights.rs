//! Rounds a layer's weights to int8 and its bias to int32.

use fewmul_ir::{Op, Tensor, WeightAxes, reference::Distance};

const LARGEST_WEIGHT: f32 = 127.0;
/// Half of int32's range, which leaves the other half to the sum of the products.
const LARGEST_BIAS: f64 = (1 << 30) as f64;
/// A product with an activation's scale has to stay a normal float.
const LEAST_SCALE: f64 = 1e-20;

/// Weights or a bias as integers, whose zero point is 0.
pub struct Parameter {
    pub steps: Tensor,
    pub scales: Vec<f32>,
    /// The axis that the scales run along.
    pub axis: usize,
}

/// A layer's parameters as integers.
pub struct Rounded {
    pub weights: Parameter,
    pub bias: Parameter,
    /// The relative L2 error of the weights.
    pub error: f64,
}

/// A layer in float, and what surrounds it.
pub struct Float<'a> {
    pub op: &'a Op,
    /// Finite, and of a shape that the operator has accepted.
    pub weights: &'a Tensor,
    /// None, one for all the filters, or one for each.
    pub bias: &'a [f32],
    pub input_scale: f32,
    pub result_scale: f32,
    /// What each channel of the input and of the result is multiplied by.
    pub factors: [&'a dyn Fn(usize) -> f32; 2],
    /// The mean of each input channel, without its factor.
    pub mean: &'a dyn Fn(usize) -> f64,
}

/// Quantises the weights and the bias. `None` if a scale overflows.
pub fn round(layer: &Float) -> Option<Rounded> {
    let axes = WeightAxes::of(layer.op, layer.weights.shape()).expect("the layer has run");
    // The share of the taps that reach one result. In a strided transposed convolution, not all do.
    let density = match layer.op {
        Op::ConvTranspose(conv) => 1.0 / conv.window.strides.iter().product::<usize>() as f64,
        _ => 1.0,
    };
    let [before, after] = layer.factors;
    let mut values = Vec::new();
    for (taps, filter, channel) in axes.runs(layer.weights.values().ok()?) {
        let factor = after(filter) / before(channel);
        values.extend(taps.iter().map(|weight| weight * factor));
    }
    let bias = |filter: usize| {
        let own = layer.bias.get(filter).or(layer.bias.first());
        own.map_or(0.0, |&own| f64::from(own) * f64::from(after(filter)))
    };
    let mut bias: Vec<_> = (0..axes.filters()).map(bias).collect();
    let weight_scales = scales(layer, &axes, &values, &bias);

    let mut weights = Vec::with_capacity(values.len());
    // Only taps that reach the same result can cancel each other's errors.
    let together = if density == 1.0 { usize::MAX } else { 1 };
    let mut distance = Distance::default();
    for (taps, filter, channel) in axes.runs(&values) {
        let (scale, mut excess) = (weight_scales[filter % weight_scales.len()], 0.0);
        let start = weights.len();
        taps.chunks(together).for_each(|kernel| round_kernel(kernel, scale, &mut weights));
        for (&weight, &steps) in taps.iter().zip(&weights[start..]) {
            let rounded = f64::from(steps) * f64::from(scale);
            excess += rounded - f64::from(weight);
            distance.add(rounded, weight.into());
        }
        // Inputs are seldom centred, so the rounding shifts each result. The bias takes that back.
        bias[filter] -= excess * (layer.mean)(channel) * f64::from(before(channel)) * density;
    }

    let bias_scales: Vec<_> =
        weight_scales.iter().cycle().take(bias.len()).map(|s| s * layer.input_scale).collect();
    let steps = |(bias, &scale): (&f64, &f32)| {
        (bias / f64::from(scale)).round().clamp(-LARGEST_BIAS, LARGEST_BIAS) as i32
    };
    let bias = Tensor::vector(bias.iter().zip(&bias_scales).map(steps).collect());
    let steps = Tensor::new(layer.weights.shape(), weights).ok()?;
    bias_scales.iter().all(|scale| scale.is_finite()).then(|| Rounded {
        weights: Parameter { steps, scales: weight_scales, axis: axes.scale_axis() },
        bias: Parameter { steps: bias, scales: bias_scales, axis: 0 },
        error: distance.relative(),
    })
}

/// Appends the steps of the taps from one channel to one filter.
///
/// Neighbouring pixels are alike, so the sum of the errors matters more than each of them. The taps
/// that are nearest to a tie are rounded the other way, until that sum is within half a step.
fn round_kernel(taps: &[f32], scale: f32, weights: &mut Vec<i8>) {
    let exact = |at: usize| (taps[at] / scale).clamp(-LARGEST_WEIGHT, LARGEST_WEIGHT);
    let start = weights.len();
    weights.extend((0..taps.len()).map(|at| exact(at).round_ties_even() as i8));
    let steps = &mut weights[start..];
    let error = |steps: &[i8], at: usize| f32::from(steps[at]) - exact(at);
    let excess: f32 = (0..taps.len()).map(|at| error(steps, at)).sum();
    let (count, sign) = (excess.abs().round_ties_even() as usize, excess.signum());
    if count > 0 {
        let mut order: Vec<_> = (0..taps.len()).collect();
        order.sort_by(|&a, &b| (sign * error(steps, b)).total_cmp(&(sign * error(steps, a))));
        order[..count].iter().for_each(|&at| steps[at] -= sign as i8);
    }
}

/// The scales of the weights `values`, none so fine that its `bias` would overflow.
fn scales(layer: &Float, axes: &WeightAxes, values: &[f32], bias: &[f64]) -> Vec<f32> {
    /// How much finer than the result the bias of a filter of zeros is.
    const FINER: f64 = 256.0;
    /// Room for the rounding of the scales, and for the correction of the bias.
    const MARGIN: f64 = 1.01;
    let count = layer.weights.shape()[axes.scale_axis()];
    let mut peaks = vec![0f32; count];
    for (taps, filter, _) in axes.runs(values) {
        let peak = &mut peaks[filter % count];
        *peak = taps.iter().fold(*peak, |peak, weight| peak.max(weight.abs()));
    }
    let input_scale = f64::from(layer.input_scale);
    let scale = |(at, &peak): (usize, &f32)| {
        let own = match peak {
            0.0 => f64::from(layer.result_scale) / input_scale / FINER,
            _ => f64::from(peak) / f64::from(LARGEST_WEIGHT),
        };
        let bias = bias[at..].iter().step_by(count).fold(0.0, |peak, bias| bias.abs().max(peak));
        own.max(bias * MARGIN / LARGEST_BIAS / input_scale).max(LEAST_SCALE) as f32
    };
    peaks.iter().enumerate().map(scale).collect()
}
