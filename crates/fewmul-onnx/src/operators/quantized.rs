//! Quantised operators. The QLinear ones become the float operator between dequantisation and
//! quantisation, so that both forms of a model give one graph.

use fewmul_ir::{
    DType, NodeId,
    ops::{
        Activation, Binary, Cast, Concat, Dequantize, Granularity, IntegerSums, MatMul, Product,
        Quantize, Reduce, ReduceAxes, Softmax, Statistic, Where,
    },
};

use super::{Added, Translation, layers};
use crate::{
    attributes::required,
    error::Refusal,
    tensor::{self, Packed},
};

fn granularity(t: &mut Translation) -> Result<Granularity, Refusal> {
    let axis = t.attributes.int("axis")?.unwrap_or(1);
    Ok(Granularity { axis, block: t.attributes.size("block_size")?.unwrap_or(0) })
}

pub fn quantize(t: &mut Translation) -> Added {
    let granularity = granularity(t.ignoring("saturate").ignoring("precision"))?;
    let code = t.attributes.int("output_dtype")?.filter(|&code| code != 0);
    let Some(packed) = t.packed(2).or(code.and_then(Packed::of)) else {
        let dtype = code.map_or(Ok(DType::U8), tensor::element_type)?;
        return t.plain(Quantize { granularity, dtype });
    };
    let (bytes, [low, high]) =
        (t.plain(Quantize { granularity, dtype: packed.dtype })?, packed.range());
    let y = t.add(Activation::Clamp { low, high }, &[bytes]);
    t.notes.packed.insert(y, packed);
    Ok(y)
}

pub fn dequantize(t: &mut Translation) -> Added {
    t.attributes
        .int("output_dtype")?
        .filter(|&code| code != 0)
        .map(tensor::held_type)
        .transpose()?;
    let granularity = granularity(t)?;
    t.plain(Dequantize(granularity))
}

/// DynamicQuantizeLinear: the data's own range, widened to hold 0, gives the scale and the zero point.
pub fn quantize_dynamically(t: &mut Translation) -> Added {
    let x = t.input(0)?;
    let ends = [(Statistic::Min, Binary::Min), (Statistic::Max, Binary::Max)];
    let [low, high] = ends.map(|(statistic, widen)| {
        let end =
            t.add(Reduce { statistic, keep_axes: false, default_axes: ReduceAxes::From(0) }, &[x]);
        t.with_scalar(widen, end, 0f32)
    });
    let range = t.add(Binary::Sub, &[high, low]);
    // Data that is all zeros gets the scale 1, as in ONNX Runtime.
    let is_flat = t.with_scalar(Binary::Equal, range, 0f32);
    let operands = [is_flat, t.scalar(1f32), t.with_scalar(Binary::Div, range, 255f32)];
    let scale = t.add(Where, &operands);
    let to_bytes = Quantize { granularity: Granularity::PER_TENSOR, dtype: DType::U8 };
    let depth = t.add(Activation::Neg, &[low]);
    let zero = t.add(to_bytes, &[depth, scale]);
    t.further_outputs.extend([scale, zero]);
    Ok(t.add(to_bytes, &[x, scale, zero]))
}

/// Adds exact sums of products. A zero point that is left out is 0.
fn integer_sums(t: &mut Translation, product: Product) -> Added {
    let mut operands = vec![t.input(0)?, t.input(1)?];
    for i in 0..2 {
        operands.push(t.optional(i + 2).unwrap_or_else(|| {
            let zero = t.scalar(0u8);
            t.add(Cast::Like, &[zero, operands[i]])
        }));
    }
    Ok(t.add(IntegerSums(product), &operands))
}

pub fn conv_integer(t: &mut Translation) -> Added {
    let conv = layers::conv(&mut t.attributes)?;
    integer_sums(t, Product::Conv(conv))
}

pub fn mat_mul_integer(t: &mut Translation) -> Added {
    integer_sums(t, Product::MatMul(MatMul { transposed: [false; 2] }))
}

/// Dequantises input `i` by the scale and any zero point after it. A list of scales runs along `axis`.
fn real(t: &mut Translation, i: usize, axis: i64) -> Added {
    let mut operands = vec![t.input(i)?, t.input(i + 1)?];
    operands.extend(t.optional(i + 2));
    Ok(t.add(Dequantize(Granularity { axis, block: 0 }), &operands))
}

/// Quantises what `compute` makes of `operands`, by the parameters from input `first` on. Without a
/// zero point, the result has the type of input `like`.
fn requantized(
    t: &mut Translation,
    operands: Vec<NodeId>,
    [first, like]: [usize; 2],
    compute: impl FnOnce(&mut Translation) -> Added,
) -> Added {
    let scale = t.input(first)?;
    let zero = match t.optional(first + 1) {
        Some(zero) => zero,
        None => {
            let operands = [t.scalar(0u8), t.input(like)?];
            t.add(Cast::Like, &operands)
        }
    };
    t.inputs = operands.into_iter().map(Some).collect();
    let y = compute(t)?;
    let granularity = Granularity { axis: -2, block: 0 };
    Ok(t.add(Quantize { granularity, dtype: DType::U8 }, &[y, scale, zero]))
}

/// The bias at input `i`, whose scale is the product of the two operands' scales.
fn bias(t: &mut Translation, i: usize) -> Result<Option<NodeId>, Refusal> {
    let Some(bias) = t.optional(i) else { return Ok(None) };
    let scale = t.add(Binary::Mul, &[t.input(1)?, t.input(4)?]);
    Ok(Some(t.add(Dequantize(Granularity { axis: -1, block: 0 }), &[bias, scale])))
}

pub fn conv(t: &mut Translation) -> Added {
    let operands = [real(t, 0, 1)?, real(t, 3, 0)?].into_iter().chain(bias(t, 8)?).collect();
    requantized(t, operands, [6, 0], |t| t.with(layers::conv))
}

pub fn mat_mul(t: &mut Translation) -> Added {
    let operands = vec![real(t, 0, -2)?, real(t, 3, -1)?];
    requantized(t, operands, [6, 0], |t| t.plain(MatMul { transposed: [false; 2] }))
}

pub fn gemm(t: &mut Translation) -> Added {
    let transposed = [t.attributes.flag("transA")?, t.attributes.flag("transB")?];
    let operands = [real(t, 0, 0)?, real(t, 3, if transposed[1] { 0 } else { 1 })?];
    let mut y = t.add(MatMul { transposed }, &operands);
    if let Some(bias) = bias(t, 6)? {
        y = t.add(Binary::Add, &[y, bias]);
    }
    // Here the factor covers the bias too.
    if let Some(alpha) = t.attributes.float("alpha")?.filter(|&alpha| alpha != 1.0) {
        y = t.with_scalar(Binary::Mul, y, alpha);
    }
    if t.optional(7).is_none() { Ok(y) } else { requantized(t, Vec::new(), [7, 0], |_| Ok(y)) }
}

pub fn binary(t: &mut Translation, op: Binary) -> Added {
    let operands = vec![real(t, 0, 1)?, real(t, 3, 1)?];
    requantized(t, operands, [6, 0], |t| t.plain(op))
}

pub fn unary(t: &mut Translation, compute: impl FnOnce(&mut Translation) -> Added) -> Added {
    let operands = vec![real(t, 0, 1)?];
    requantized(t, operands, [3, 0], compute)
}

pub fn pool(t: &mut Translation, compute: fn(&mut Translation) -> Added) -> Added {
    if t.attributes.flag("channels_last")? {
        return Err(Refusal::Unsupported("attribute 'channels_last' = 1".to_owned()));
    }
    unary(t, compute)
}

pub fn softmax(t: &mut Translation) -> Added {
    let through_last = required("opset", t.attributes.int("opset")?)? < 13;
    unary(t, |t| {
        t.with(|a| Ok(Softmax { axis: a.int("axis")?.unwrap_or(-1), through_last, log: false }))
    })
}

pub fn concat(t: &mut Translation) -> Added {
    let operands =
        (2..t.inputs.len()).step_by(3).map(|i| real(t, i, 1)).collect::<Result<_, _>>()?;
    requantized(t, operands, [0, 2], |t| t.with(|a| Ok(Concat(required("axis", a.int("axis")?)?))))
}

pub fn choose(t: &mut Translation) -> Added {
    let operands = vec![t.input(0)?, real(t, 1, 1)?, real(t, 4, 1)?];
    requantized(t, operands, [7, 1], |t| t.plain(Where))
}
