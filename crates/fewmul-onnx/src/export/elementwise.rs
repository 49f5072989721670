//! Activations and arithmetic.

use fewmul_ir::{
    DType,
    ops::{Activation, Binary, Operator},
};

use super::{
    attribute::{float, int, text},
    writer::{Value, Writer},
};

pub fn activation(w: &mut Writer, activation: Activation, x: &Value) -> Value {
    use Activation::*;
    let name = activation.name();
    match activation {
        Activation::RELU => w.op(name, &[x], []),
        Clamp { low, high } => {
            let mut bound = |value: f32, none: f32| {
                let bound = w.number(value, x);
                if value == none { Value { name: String::new(), ..bound } } else { bound }
            };
            let bounds = [bound(low, f32::NEG_INFINITY), bound(high, f32::INFINITY)];
            w.op(name, &[x, &bounds[0], &bounds[1]], [])
        }
        LeakyRelu(alpha) | ThresholdedRelu(alpha) | Elu { alpha, gain: 1.0, width: 1.0 } => {
            w.op(name, &[x], [float("alpha", alpha)])
        }
        Elu { alpha, gain: 1.0, width } if width == alpha => {
            w.op("Celu", &[x], [float("alpha", alpha)])
        }
        Elu { alpha, gain, width } => {
            let x = scaled(w, x, width.recip());
            w.op("Selu", &[&x], [float("alpha", alpha / width), float("gamma", gain * width)])
        }
        HardSigmoid { alpha, beta } => {
            w.op(name, &[x], [float("alpha", alpha), float("beta", beta)])
        }
        Swish(steepness) => {
            let steep = scaled(w, x, steepness);
            let gate = w.op("Sigmoid", &[&steep], []);
            w.op("Mul", &[x, &gate], [])
        }
        Affine { alpha, beta } => {
            let y = scaled(w, x, alpha);
            w.with_number("Add", &y, beta)
        }
        ScaledTanh { alpha, beta } => {
            let x = scaled(w, x, beta);
            let y = w.op("Tanh", &[&x], []);
            scaled(w, &y, alpha)
        }
        GeluTanh => w.op(name, &[x], [text("approximate", "tanh")]),
        Square => w.op("Mul", &[x, x], []),
        Acos | Acosh | Asin | Asinh | Atanh | Cosh | Sinh | Gelu | Abs | Atan | Ceil | Cos
        | Erf | Exp | Floor | HardSwish | Log | Mish | Neg | Reciprocal | Round | Sigmoid
        | Sign | Sin | Softplus | Softsign | Sqrt | Tan | Tanh => w.op(name, &[x], []),
    }
}

fn scaled(w: &mut Writer, x: &Value, factor: f32) -> Value {
    if factor == 1.0 { x.clone() } else { w.with_number("Mul", x, factor) }
}

pub fn binary(w: &mut Writer, binary: Binary, a: &Value, b: &Value) -> Value {
    use Binary::*;
    match binary {
        Rem => w.op("Mod", &[a, b], [int("fmod", 1)]),
        Mod if a.dtype.is_float() => float_modulo(w, a, b),
        And | Or | Xor if a.dtype != DType::Bool => {
            w.op(&format!("Bitwise{}", binary.name()), &[a, b], [])
        }
        ShiftLeft => w.op("BitShift", &[a, b], [text("direction", "LEFT")]),
        ShiftRight => w.op("BitShift", &[a, b], [text("direction", "RIGHT")]),
        Equal | Less | LessOrEqual | Greater | GreaterOrEqual => {
            w.op(binary.name(), &[a, b], []).of_type(DType::Bool)
        }
        Add | Sub | Mul | Div | Mod | Pow | Max | Min | PRelu | And | Or | Xor => {
            w.op(binary.name(), &[a, b], [])
        }
    }
}

/// At this opset, the remainder of floats always has the dividend's sign.
fn float_modulo(w: &mut Writer, a: &Value, b: &Value) -> Value {
    let rest = binary(w, Binary::Rem, a, b);
    let sign = w.op("Sign", &[b], []);
    let agreement = w.op("Mul", &[&rest, &sign], []);
    let differs = w.with_number("Less", &agreement, 0.0);
    let moved = w.op("Add", &[&rest, b], []);
    w.op("Where", &[&differs, &moved, &rest], []).of_type(a.dtype)
}
