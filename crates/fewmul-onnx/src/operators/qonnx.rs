//! QONNX's quantisers, as Brevitas writes them. They give floats, so they become plain arithmetic.

use fewmul_ir::{
    NodeId,
    ops::{Activation, Binary, Where},
};

use super::{Added, Translation};
use crate::error::Refusal;

/// The names that the domain has had. The table lists the first.
pub const DOMAINS: [&str; 3] =
    ["qonnx.custom_op.general", "onnx.brevitas", "finn.custom_op.general"];

pub fn bipolar(t: &mut Translation) -> Added {
    let signs = signs(t, t.input(0)?);
    Ok(t.add(Binary::Mul, &[signs, t.input(1)?]))
}

/// +1 from zero up, and −1 below.
fn signs(t: &mut Translation, x: NodeId) -> NodeId {
    let operands =
        [t.with_scalar(Binary::GreaterOrEqual, x, 0f32), t.scalar(1f32), t.scalar(-1f32)];
    t.add(Where, &operands)
}

pub fn quant(t: &mut Translation) -> Added {
    let (x, scale, zero, bits) = (t.input(0)?, t.input(1)?, t.input(2)?, bit_width(t, 3)?);
    let is_signed = t.attributes.int("signed")? != Some(0);
    let is_narrow = t.attributes.int("narrow")? != Some(0);
    let rounding = rounding(t, "ROUND")?;
    let steps = in_steps(t, x, scale, zero);
    let steps = match is_signed && bits == 1.0 {
        true => signs(t, steps),
        false => {
            let clamped = t.add(range(bits, is_signed, is_narrow), &[steps]);
            round(t, clamped, &rounding)?
        }
    };
    Ok(from_steps(t, steps, scale, zero))
}

/// Drops low bits. Its second version has six inputs, among them the output's scale, and clamps.
pub fn truncate(t: &mut Translation) -> Added {
    let (x, scale, zero, rounding) = (t.input(0)?, t.input(1)?, t.input(2)?, rounding(t, "FLOOR")?);
    let steps = in_steps(t, x, scale, zero);
    let steps = t.add(Activation::Round, &[steps]);
    if t.optional(5).is_none() {
        let dropped_bits = bit_width(t, 3)? - bit_width(t, 4)?;
        let steps = t.with_scalar(Binary::Div, steps, dropped_bits.exp2());
        let steps = round(t, steps, &rounding)?;
        return Ok(from_steps(t, steps, scale, zero));
    }
    let is_signed = t.attributes.int("signed")? != Some(0);
    let is_narrow = t.attributes.flag("narrow")?;
    // The ratio of the scales, to the nearest power of two.
    let ratio = t.add(Binary::Div, &[t.input(4)?, scale]);
    let logarithm = t.add(Activation::Log, &[ratio]);
    let exponent = t.with_scalar(Binary::Div, logarithm, std::f32::consts::LN_2);
    let operands = [t.scalar(2f32), t.add(Activation::Round, &[exponent])];
    let divisor = t.add(Binary::Pow, &operands);
    let [steps, zero] = [steps, zero].map(|value| t.add(Binary::Div, &[value, divisor]));
    let bits = bit_width(t, 5)?;
    let clamped = t.add(range(bits, is_signed, is_narrow), &[steps]);
    let steps = round(t, clamped, &rounding)?;
    Ok(from_steps(t, steps, t.input(4)?, zero))
}

fn in_steps(t: &mut Translation, x: NodeId, scale: NodeId, zero: NodeId) -> NodeId {
    let scaled = t.add(Binary::Div, &[x, scale]);
    t.add(Binary::Add, &[scaled, zero])
}

fn from_steps(t: &mut Translation, steps: NodeId, scale: NodeId, zero: NodeId) -> NodeId {
    let centred = t.add(Binary::Sub, &[steps, zero]);
    t.add(Binary::Mul, &[centred, scale])
}

fn bit_width(t: &mut Translation, i: usize) -> Result<f32, Refusal> {
    let id = t.input(i)?;
    let widths = t.build_in(id).map(|tensor| Vec::from_iter(tensor.view().floats().take(2)));
    let Some(&[bits]) = widths.as_deref() else {
        return Err(Refusal::Unsupported("a bit width that is not one constant".to_owned()));
    };
    let invalid = || Refusal::Invalid(format!("a width of {bits} bits is not from 1 to 64"));
    if (1.0..=64.0).contains(&bits) { Ok(bits as f32) } else { Err(invalid()) }
}

fn range(bits: f32, is_signed: bool, is_narrow: bool) -> Activation {
    let (half, spared) = ((bits - 1.0).exp2(), f32::from(is_narrow));
    match is_signed {
        true => Activation::Clamp { low: spared - half, high: half - 1.0 },
        false => Activation::Clamp { low: 0.0, high: 2.0 * half - 1.0 - spared },
    }
}

fn rounding(t: &mut Translation, default: &str) -> Result<String, Refusal> {
    Ok(t.attributes.text("rounding_mode")?.unwrap_or(default.to_owned()).to_uppercase())
}

fn round(t: &mut Translation, x: NodeId, mode: &str) -> Added {
    // The other modes treat both signs alike: they round the magnitude, after a shift.
    let (activation, shift) = match mode {
        "ROUND" | "HALF_EVEN" => return Ok(t.add(Activation::Round, &[x])),
        "CEIL" => return Ok(t.add(Activation::Ceil, &[x])),
        "FLOOR" => return Ok(t.add(Activation::Floor, &[x])),
        "UP" => (Activation::Ceil, 0f32),
        "DOWN" => (Activation::Floor, 0.0),
        "HALF_UP" => (Activation::Floor, 0.5),
        "HALF_DOWN" => (Activation::Ceil, -0.5),
        _ => return Err(Refusal::Unsupported(format!("the rounding mode '{mode}'"))),
    };
    let magnitude = t.add(Activation::Abs, &[x]);
    let shifted = t.with_scalar(Binary::Add, magnitude, shift);
    let operands = [t.add(activation, &[shifted]), t.add(Activation::Sign, &[x])];
    Ok(t.add(Binary::Mul, &operands))
}
