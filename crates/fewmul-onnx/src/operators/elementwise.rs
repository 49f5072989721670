//! Activations, arithmetic and conversion.

use fewmul_ir::{
    DType, Tensor,
    ops::{Activation, Binary, Cast, Dropout, Expand, Shape, Where},
};

use super::{Added, Translation, build::node};
use crate::{attributes, error::Refusal, tensor};

pub fn leaky_relu(a: &mut attributes::Attributes) -> Result<Activation, Refusal> {
    Ok(Activation::LeakyRelu(a.float("alpha")?.unwrap_or(0.01)))
}

pub fn hard_sigmoid(a: &mut attributes::Attributes) -> Result<Activation, Refusal> {
    let (alpha, beta) = (a.float("alpha")?.unwrap_or(0.2), a.float("beta")?.unwrap_or(0.5));
    Ok(Activation::HardSigmoid { alpha, beta })
}

pub fn gelu(a: &mut attributes::Attributes) -> Result<Activation, Refusal> {
    a.choice("approximate", &[("none", Activation::Gelu), ("tanh", Activation::GeluTanh)])
}

pub fn elu(t: &mut Translation) -> Added {
    let alpha = t.attributes.float("alpha")?.unwrap_or(1.0);
    t.plain(Activation::Elu { alpha, gain: 1.0, width: 1.0 })
}

pub fn selu(t: &mut Translation) -> Added {
    let alpha = t.attributes.float("alpha")?.unwrap_or(1.673_263_2);
    let gain = t.attributes.float("gamma")?.unwrap_or(1.050_701);
    t.plain(Activation::Elu { alpha, gain, width: 1.0 })
}

pub fn celu(t: &mut Translation) -> Added {
    let alpha = t.attributes.float("alpha")?.unwrap_or(1.0);
    t.plain(Activation::Elu { alpha, gain: 1.0, width: alpha })
}

/// Clip becomes a Max and a Min. A rewrite turns constant bounds back into one activation.
pub fn clip(t: &mut Translation) -> Added {
    let mut x = t.input(0)?;
    for (i, name, op) in [(1, "min", Binary::Max), (2, "max", Binary::Min)] {
        if let Some(bound) = t.attributes.float(name)? {
            let (low, high) =
                if i == 1 { (bound, f32::INFINITY) } else { (f32::NEG_INFINITY, bound) };
            if bound.is_nan() {
                return Err(Refusal::Invalid("a bound is NaN".to_owned()));
            }
            x = t.add(Activation::Clamp { low, high }, &[x]);
        } else if let Some(bound) = t.optional(i) {
            x = t.add(op, &[x, bound]);
        }
    }
    Ok(x)
}

pub fn variadic(t: &mut Translation, op: Binary) -> Added {
    (1..t.inputs.len()).try_fold(t.input(0)?, |a, i| Ok(t.add(op, &[a, t.input(i)?])))
}

pub fn mean(t: &mut Translation) -> Added {
    let sum = variadic(t, Binary::Add)?;
    Ok(t.with_number(Binary::Div, sum, t.inputs.len() as f32))
}

pub fn is_nan(t: &mut Translation) -> Added {
    let x = t.input(0)?;
    let is_number = t.add(Binary::Equal, &[x, x]);
    Ok(t.with_scalar(Binary::Xor, is_number, true))
}

pub fn is_infinite(t: &mut Translation) -> Added {
    let x = t.input(0)?;
    let mut tests = Vec::new();
    let ends = [("detect_negative", f32::NEG_INFINITY), ("detect_positive", f32::INFINITY)];
    for (name, end) in ends {
        // Nothing equals NaN.
        let sought = if t.attributes.int(name)? == Some(0) { f32::NAN } else { end };
        tests.push(t.with_number(Binary::Equal, x, sought));
    }
    Ok(t.add(Binary::Or, &tests))
}

pub fn cast(t: &mut Translation) -> Added {
    let code = attributes::required("to", t.attributes.int("to")?)?;
    if tensor::is_bfloat16(code) {
        return round_to_bfloat16(t);
    }
    let dtype = tensor::element_type(code)?;
    let y = cast_with(t, Cast::To(dtype))?;
    Ok(if dtype == DType::F16 { t.add(Cast::To(DType::F32), &[y]) } else { y })
}

pub fn cast_with(t: &mut Translation, cast: Cast) -> Added {
    if t.packed(1).is_some() {
        return Err(Refusal::Unsupported("a cast to fewer than 8 bits".to_owned()));
    }
    // Both attributes concern only 8-bit floats.
    t.ignoring("saturate").ignoring("round_mode").plain(cast)
}

pub fn dropout(t: &mut Translation) -> Added {
    let x = t.ignoring("ratio").ignoring("seed").input(0)?;
    if t.output_count > 1 {
        let operands = [t.scalar(true), t.add(Shape { start: 0, end: i64::MAX }, &[x])];
        let mut mask = t.add(Expand, &operands);
        if t.opset < 10 {
            mask = t.add(Cast::Like, &[mask, x]);
        }
        t.further_outputs.push(mask);
    }
    let is_off = |mode: &Tensor| mode.values() == Ok(&[false]);
    if t.optional(2).is_none_or(|mode| t.build_in(mode).is_some_and(is_off)) {
        return Ok(x);
    }
    if t.optional(1).is_none() {
        t.set_input(1, Some(Tensor::scalar(0.5f32)));
    }
    t.plain(Dropout)
}

pub fn shrink(t: &mut Translation) -> Added {
    let bound = f64::from(t.attributes.float("lambd")?.unwrap_or(0.5));
    let (x, bias) = (t.input(0)?, f64::from(t.attributes.float("bias")?.unwrap_or(0.0)));
    // The attributes are floats, whatever the data is.
    let wide = t.cast(x, DType::F64);
    let above = node!(
        t,
        Where,
        node!(t, Binary::Greater, wide, bound),
        node!(t, Binary::Sub, wide, bias),
        0.0
    );
    let y = node!(
        t,
        Where,
        node!(t, Binary::Less, wide, -bound),
        node!(t, Binary::Add, wide, bias),
        above
    );
    Ok(node!(t, Cast::Like, y, x))
}

pub fn shift(a: &mut attributes::Attributes) -> Result<Binary, Refusal> {
    let directions =
        [("", None), ("LEFT", Some(Binary::ShiftLeft)), ("RIGHT", Some(Binary::ShiftRight))];
    attributes::required("direction", a.choice("direction", &directions)?)
}

pub fn bit_cast(t: &mut Translation) -> Added {
    let dtype = tensor::element_type(attributes::required("to", t.attributes.int("to")?)?)?;
    if t.notes.has_bfloat16 && dtype.bytes() == 2 {
        return Err(Refusal::Unsupported("a cast of 16 bits in a model with bfloat16".to_owned()));
    }
    let y = t.plain(Cast::Bits(dtype))?;
    Ok(if dtype == DType::F16 { t.cast(y, DType::F32) } else { y })
}

/// Rounds to bfloat16, which is the upper half of a float32, with halves to even.
fn round_to_bfloat16(t: &mut Translation) -> Added {
    t.notes.has_bfloat16 = true;
    let x = cast_with(t, Cast::To(DType::F32))?;
    let bits = node!(t, Cast::Bits(DType::I32), x);
    let is_odd = node!(t, Binary::And, node!(t, Binary::ShiftRight, bits, 16.0), 1.0);
    let raised = node!(t, Binary::Add, node!(t, Binary::Add, bits, 32767.0), is_odd);
    let rounded = node!(t, Cast::Bits(DType::F32), node!(t, Binary::And, raised, -65536.0));
    Ok(node!(t, Where, node!(t, Binary::Equal, x, x), rounded, x))
}
