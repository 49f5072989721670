//! Makes the operands and the requantisation of a convolution or a matrix product.

use std::sync::Arc;

use fewmul_ir::{
    DType, NodeId, Op, Tensor, TypedGraph, WeightAxes,
    ops::{Product, QLinear, QLinearLayer},
};

use super::source;
use crate::{
    CHECKED,
    geometry::{Geometry, geometry},
    integer::{
        lifter::{Lifter, Translation, translated},
        params::QuantParams,
    },
    lowering::support,
};

/// A layer's weights, as operands of the new graph.
struct Weights {
    integers: NodeId,
    zero_points: NodeId,
    /// One for all the filters, or a list that repeats over them.
    scales: Vec<f32>,
}

/// The integer form of the float layer `id`, or of the product that `id` adds a bias to. Its result is
/// quantised by `params`, if there are any.
pub fn of_floats(
    lifter: &mut Lifter,
    id: NodeId,
    params: Option<QuantParams>,
    depth: usize,
) -> Translation {
    let (old, (head, bias)) = (lifter.old, lifter.layer_and_bias(id));
    let node = &old[head];
    if let Some(reason) = support::decline_reason(old, head) {
        return Err(reason.to_owned());
    }
    let product = node.op.product().expect("it is a layer");
    let filters = filter_count(old, head);
    let biases = match bias {
        Some(bias) => {
            let is_list = old.shape(bias).iter().rev().skip(1).all(|&size| size == 1)
                && [1, filters].contains(&old.ty(bias).elements());
            let constant = old.constant(bias).ok_or("its bias is not constant")?;
            constant
                .values::<f32>()
                .ok()
                .filter(|_| is_list)
                .ok_or("its bias differs from row to row")?
        }
        None => &[0.0],
    };
    let (x, input) = source(lifter, node.inputs[0], depth)
        .map_err(|_| "its first operand does not come from an 8-bit activation with one scale")?;
    let weights = weights(lifter, head, depth)?;
    let room =
        room_beside_sums(lifter, head, [weights.integers, weights.zero_points], input.zero())?;

    let output_stage = params.map(|own| own.output_stage);
    let (no_biases, scales, offsets) = Default::default();
    let mut layer = QLinearLayer { product, biases: no_biases, scales, offsets, output_stage };
    let result_scale = params.map_or(1.0, |own| own.scale);
    for (&scale, &bias) in weights.scales.iter().cycle().zip(biases.iter().cycle()).take(filters) {
        let unit = input.scale * scale;
        let (whole, rest) = split_bias(bias, unit, room);
        let (factor, offset) = (unit / result_scale, rest / result_scale);
        // A product of scales that underflows has lost its digits.
        if !(factor.is_finite() && offset.is_finite())
            || unit.is_subnormal() && factor.abs() > 1e-12
        {
            return Err("a scale or a bias is out of float32's range".to_owned());
        }
        layer.biases.push(whole);
        layer.scales.push(factor);
        layer.offsets.push(offset);
    }
    let zero = lifter.new.add_constant(Tensor::scalar(input.zero() as u8));
    translated(
        QLinear::Layer(Arc::new(layer)),
        vec![x, weights.integers, zero, weights.zero_points],
    )
}

/// The layer that gives the integer sums `id` as floats.
pub fn of_sums(lifter: &mut Lifter, id: NodeId) -> Translation {
    let (old, node) = (lifter.old, &lifter.old[id]);
    let [x, _, x_zero, w_zero] = [0, 1, 2, 3].map(|i| old.ty(node.inputs[i]));
    if let Some(reason) = support::decline_reason(old, id) {
        return Err(reason.to_owned());
    }
    if x.dtype != DType::U8
        || x_zero.elements() > 1
        || w_zero.shape.len() > 1 && w_zero.elements() > 1
    {
        return Err(
            "its input is a signed constant, or its zero points differ from row to row".to_owned()
        );
    }
    let (product, inputs) =
        (node.op.product().expect("it has sums"), lifter.new.remap(node).inputs);
    room_beside_sums(lifter, id, [inputs[1], inputs[3]], 0)?;
    let filters = filter_count(old, id);
    let (biases, scales, offsets) = (vec![0; filters], vec![1.0; filters], vec![0.0; filters]);
    let layer = QLinearLayer { product, biases, scales, offsets, output_stage: None };
    translated(QLinear::Layer(Arc::new(layer)), inputs)
}

/// The channels of a convolution's result, or the columns of a matrix product's.
fn filter_count(graph: &TypedGraph, id: NodeId) -> usize {
    let Geometry { groups, filters, .. } = geometry(graph, id).expect(CHECKED);
    if let Some(Product::MatMul(_)) = graph[id].op.product() { filters } else { groups * filters }
}

fn weights(lifter: &mut Lifter, id: NodeId, depth: usize) -> Result<Weights, String> {
    let (node, shape) = (&lifter.old[id], lifter.old.shape(lifter.old[id].inputs[1]));
    let Some(constant) = lifter.old.constant(node.inputs[1]) else {
        let (integers, own) = source(lifter, node.inputs[1], depth)
            .map_err(|_| "its weights are not quantised to 8 bits")?;
        let zero_points = lifter.new.add_constant(Tensor::scalar(own.zero() as u8));
        return Ok(Weights { integers, zero_points, scales: vec![own.scale] });
    };
    let form = constant.quantized().ok_or("its weights are not quantised to 8 bits")?;
    let filter_axis = match &node.op {
        Op::MatMul(product) => {
            (shape.len() + product.filter_axis()).checked_sub(2).filter(|_| shape.len() > 1)
        }
        op => WeightAxes::of(op, shape).map(|axes| axes.scale_axis()),
    };
    let is_uniform = |zeros: &[i32]| zeros.iter().all(|&zero| zero == zeros[0]);
    let is_per_tensor = form.scales.len() == 1 && form.zero_points.len() == 1;
    if !is_per_tensor && filter_axis != Some(form.axis) {
        return Err("its weights' scales do not run along the filters".to_owned());
    }
    let zero_points = match &form.zero_points[..] {
        zeros if is_uniform(zeros) => Tensor::scalar(zeros[0]),
        _ if matches!(node.op, Op::ConvTranspose(_)) && form.axis == 0 => {
            return Err("its groups have different zero points".to_owned());
        }
        zeros => Tensor::vector(zeros.to_vec()),
    };
    let zero_points = lifter.new.add_constant(zero_points.cast(form.integers.dtype()));
    let integers = lifter.new.add_constant(form.integers.clone());
    Ok(Weights { integers, zero_points, scales: form.scales.clone() })
}

/// How large a bias can be without any sum of the layer `id` leaving 32 bits. The weights and their zero
/// points are nodes of the new graph.
fn room_beside_sums(
    lifter: &Lifter,
    id: NodeId,
    [weights, zeros]: [NodeId; 2],
    input_zero: i32,
) -> Result<i64, String> {
    let zeros = lifter.new.constant(zeros).ok_or("its weights' zero point is not constant")?;
    let ([low, high], zeros) = (zeros.dtype().range(), zeros.view().integers().expect(CHECKED));
    let geometry = geometry(lifter.old, id).expect(CHECKED);
    let largest_input = i64::from(input_zero.max(255 - input_zero));
    let room =
        |norm: i64| Some(i64::from(i32::MAX) - norm * largest_input).filter(|&room| room >= 0);
    let largest_weight = zeros.iter().map(|zero| (zero - low as i64).max(high as i64 - zero)).max();
    let by_types = room(largest_weight.unwrap_or(0) * (geometry.channels * geometry.taps()) as i64);
    // Only the longest filters need a look at their weights.
    let by_weights = || {
        let weights = lifter.new.constant(weights)?;
        let op = match lifter.old[id].op.product()? {
            Product::Conv(conv) => Op::from(conv),
            Product::ConvTranspose(conv) => conv.into(),
            Product::MatMul(product) => product.into(),
        };
        let (axes, values) = (WeightAxes::of(&op, weights.shape())?, weights.cast(DType::I16));
        let values = values.values::<i16>().ok()?;
        let norm = |k: usize| {
            axes.offsets(k).map(|at| (i64::from(values[at]) - zeros[k % zeros.len()]).abs()).sum()
        };
        room((0..axes.filters()).map(norm).max()?)
    };
    by_types.or_else(by_weights).ok_or_else(|| "its sums could overflow 32 bits".to_owned())
}

/// Splits a bias into a whole number of `unit`s, of at most `room`, and the rest.
///
/// A quantiser's bias is such a number already. It has been rounded to fp32 since, which is not a rest.
fn split_bias(bias: f32, unit: f32, room: i64) -> (i32, f32) {
    let whole = (f64::from(bias) / f64::from(unit)).round_ties_even();
    if whole.is_nan() || whole.abs() > room as f64 {
        return (0, bias);
    }
    let rest = (f64::from(bias) - whole * f64::from(unit)) as f32;
    (whole as i32, if rest.abs() <= 2.0 * f32::EPSILON * bias.abs() { 0.0 } else { rest })
}
