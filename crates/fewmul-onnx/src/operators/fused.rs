//! The fused operators that ONNX Runtime's optimisers write. They are taken apart, and the search
//! fuses them again in its own way.

use fewmul_ir::{
    DType, NodeId, Tensor,
    ops::{
        Activation, Binary, Cast, Dequantize, Expand, Gather, Granularity, IntegerSums, MatMul,
        Product, Slice, Standardize, Statistic,
    },
};

use super::{
    Added, Translation,
    build::{END, node, reshape},
    layers, quantized,
};
use crate::{attributes::required, error::Refusal, tensor::unpack};

/// Applies the activation that the attribute names, if it names one.
fn activate(t: &mut Translation, x: NodeId, parameters: &[f32]) -> Added {
    let Some(name) = t.attributes.text("activation")? else { return Ok(x) };
    let parameter = |i: usize, default| parameters.get(i).copied().unwrap_or(default);
    let activation = match (&*name, parameters) {
        ("Relu", _) => Activation::RELU,
        ("Tanh", _) => Activation::Tanh,
        ("Sigmoid", _) => Activation::Sigmoid,
        ("Softplus", _) => Activation::Softplus,
        ("Softsign", _) => Activation::Softsign,
        ("Silu", _) => Activation::Swish(1.0),
        ("HardSwish", _) => Activation::HardSwish,
        ("LeakyRelu", _) => Activation::LeakyRelu(parameter(0, 0.01)),
        ("ThresholdedRelu", _) => Activation::ThresholdedRelu(parameter(0, 1.0)),
        ("Elu", _) => Activation::Elu { alpha: parameter(0, 1.0), gain: 1.0, width: 1.0 },
        ("Selu", &[alpha, gain]) => Activation::Elu { alpha, gain, width: 1.0 },
        ("HardSigmoid", &[alpha, beta]) => Activation::HardSigmoid { alpha, beta },
        ("Clip", &[low, high]) => Activation::Clamp { low, high },
        _ => {
            return Err(Refusal::Unsupported(format!("the activation {name} with {parameters:?}")));
        }
    };
    Ok(node!(t, activation, x))
}

pub fn conv(t: &mut Translation) -> Added {
    let mut operands = vec![t.input(0)?, t.input(1)?];
    operands.extend(t.optional(2));
    let conv = layers::conv(&mut t.attributes)?;
    let y = t.add(conv, &operands);
    let (y, parameters) = (t.plus_input(y, 3), t.attributes.floats("activation_params")?);
    activate(t, y, &parameters.unwrap_or_default())
}

pub fn gemm(t: &mut Translation) -> Added {
    let (y, mut parameters) = (layers::gemm(t)?, Vec::new());
    for name in ["activation_alpha", "activation_beta", "activation_gamma"] {
        parameters.extend(t.attributes.float(name)?);
    }
    activate(t, y, &parameters)
}

pub fn mat_mul(t: &mut Translation) -> Added {
    for (i, name) in ["transBatchA", "transBatchB"].into_iter().enumerate() {
        if t.attributes.flag(name)? {
            // The first axis becomes the last but one.
            let x = t.input(i)?;
            let (first, last) = (t.size(x, 0), t.size(x, -1));
            let merged = reshape!(t, x, first, t.elements(x, 1, -1), last);
            let moved = t.transpose(merged, &[1, 0, 2]);
            t.inputs[i] = Some(reshape!(t, moved, t.sizes(x, 1, -1), first, last));
        }
    }
    layers::gemm(t)
}

/// An activation of the first input plus an optional bias.
pub fn biased(t: &mut Translation, activation: Activation) -> Added {
    Ok(node!(t, activation, t.plus_input(t.input(0)?, 1)))
}

/// Layer normalisation over the last axis, with the scale at input `first` and an optional bias after it.
fn normalize(t: &mut Translation, x: NodeId, first: usize) -> Added {
    let epsilon = t.attributes.float("epsilon")?.unwrap_or(1e-12);
    let standard = node!(t, Standardize { axis: -1, groups: 1, epsilon }, x);
    let scaled = node!(t, Binary::Mul, standard, t.input(first)?);
    Ok(t.plus_input(scaled, first + 1))
}

pub fn skip_layer_norm(t: &mut Translation) -> Added {
    let sum = node!(t, Binary::Add, t.plus_input(t.input(0)?, 4), t.input(1)?);
    // ONNX Runtime leaves the two statistics unwritten, and only the sum is ever read.
    let unwritten = t.integers(&[]);
    t.further_outputs = vec![unwritten, unwritten, sum];
    normalize(t, sum, 2)
}

pub fn embed_layer_norm(t: &mut Translation) -> Added {
    let tokens = t.ignoring("mask_index_type").input(0)?;
    let positions = t.optional(8).unwrap_or_else(|| t.positions(tokens, 1));
    let words = node!(t, Gather(0), t.input(2)?, tokens);
    let mut sum = node!(t, Binary::Add, words, node!(t, Gather(0), t.input(3)?, positions));
    if let Some(segments) = t.optional(1) {
        sum = node!(t, Binary::Add, sum, node!(t, Gather(0), t.input(4)?, segments));
    }
    let mask = t.optional(7).unwrap_or_else(|| node!(t, Binary::Mul, tokens, 0.0));
    let is_valid = node!(t, Binary::Equal, mask, 1.0);
    let is_valid = t.cast(is_valid, DType::I32);
    let lengths = reshape!(t, t.along(Statistic::Sum, is_valid, 1), -1);
    t.further_outputs = vec![lengths, sum];
    normalize(t, sum, 5)
}

/// The float product of two integer matrices, each with its scale and optional zero point, plus the
/// bias at input `bias`.
fn scaled_product(
    t: &mut Translation,
    sides: [(NodeId, NodeId, Option<NodeId>); 2],
    bias: usize,
) -> NodeId {
    let [a_zero, b_zero] = sides.map(|(x, _, zero)| zero.unwrap_or_else(|| t.number(0.0, x)));
    let product = IntegerSums(Product::MatMul(MatMul { transposed: [false; 2] }));
    let sums =
        node!(t, Cast::To(DType::F32), node!(t, product, sides[0].0, sides[1].0, a_zero, b_zero));
    let y = node!(t, Binary::Mul, sums, node!(t, Binary::Mul, sides[0].1, sides[1].1));
    t.plus_input(y, bias)
}

pub fn integer_mat_mul(t: &mut Translation) -> Added {
    let sides =
        [(t.input(0)?, t.input(2)?, t.optional(4)), (t.input(1)?, t.input(3)?, t.optional(5))];
    Ok(scaled_product(t, sides, 6))
}

pub fn dynamic_mat_mul(t: &mut Translation) -> Added {
    let bytes = quantized::quantize_dynamically(t)?;
    let [scale, zero] = std::mem::take(&mut t.further_outputs)[..] else {
        unreachable!("it has three outputs")
    };
    Ok(scaled_product(
        t,
        [(bytes, scale, Some(zero)), (t.input(1)?, t.input(2)?, t.optional(3))],
        4,
    ))
}

/// MatMulNBits, whose weights are packed into bytes, with a scale for each block of a column.
pub fn packed_mat_mul(t: &mut Translation) -> Added {
    let a = &mut t.ignoring("accuracy_level").attributes;
    let [depth, columns, block] = [
        required("K", a.size("K")?)?,
        required("N", a.size("N")?)?,
        required("block_size", a.size("block_size")?)?,
    ];
    let bits = a.size("bits")?.unwrap_or(4);
    if ![2, 4, 8].contains(&bits) || t.optional(4).is_some() {
        return Err(Refusal::Unsupported(format!("this packing of {bits} bits")));
    }
    let mut unpacked = |i: usize, length: usize| {
        let packed = t.input(i).map(|id| t.build_in(id))?.and_then(|own| own.values::<u8>().ok());
        let packed = packed
            .ok_or_else(|| Refusal::Unsupported(format!("input {i} other than constant bytes")))?;
        let values = Tensor::vector(Vec::from_iter(unpack(packed.iter().copied(), bits)));
        let rows = reshape!(t, t.graph.add_constant(values), columns as i64, -1);
        Ok(node!(t, Slice, rows, [0], [length as i64], [1]))
    };
    let blocks = depth.div_ceil(block.max(1));
    let (weights, zeros) = (unpacked(1, depth)?, unpacked(3, blocks));
    let scales = reshape!(t, t.input(2)?, columns as i64, blocks as i64);
    let zeros = match t.optional(3) {
        Some(_) => zeros?,
        None => node!(t, Expand, t.scalar(1u8 << (bits - 1)), t.sizes(scales, 0, END)),
    };
    let weights = node!(t, Dequantize(Granularity { axis: 1, block }), weights, scales, zeros);
    let y = node!(t, MatMul { transposed: [false, true] }, t.input(0)?, weights);
    Ok(t.plus_input(y, 5))
}
