//! Functions of one element.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use strum::IntoStaticStr;

use super::{Binary, Operands, Operator, Signature};
use crate::{Fault, Scalar, Tensor, Type, error::require};

/// A function of one element.
#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr)]
pub enum Activation {
    /// `min(max(x, low), high)`, for bounds that are not NaN.
    #[strum(serialize = "Clip")]
    Clamp {
        /// The least result.
        low: f32,
        /// The greatest result.
        high: f32,
    },
    /// `x * this` below zero, and `x` elsewhere.
    LeakyRelu(f32),
    /// `x` above this threshold, and 0 elsewhere.
    ThresholdedRelu(f32),
    /// `gain * x` above zero, and `gain * alpha * (exp(x / width) - 1)` below: Elu, Selu and Celu.
    Elu {
        /// The depth below zero.
        alpha: f32,
        /// The factor on both sides.
        gain: f32,
        /// How slowly that depth is reached.
        width: f32,
    },
    /// `alpha * x + beta`, clamped to 0 and 1.
    HardSigmoid {
        /// The slope.
        alpha: f32,
        /// The offset.
        beta: f32,
    },
    /// `x * sigmoid(x * this)`.
    Swish(f32),
    /// `alpha * x + beta`, which only recurrent layers name.
    Affine {
        /// The slope.
        alpha: f32,
        /// The offset.
        beta: f32,
    },
    /// `alpha * tanh(beta * x)`, which only recurrent layers name.
    ScaledTanh {
        /// The factor on the result.
        alpha: f32,
        /// The factor on `x`.
        beta: f32,
    },
    /// `x * (1 + erf(x / √2)) / 2`.
    Gelu,
    /// Gelu's approximation by a tanh.
    #[strum(serialize = "Gelu")]
    GeluTanh,
    /// `x * x`.
    Square,
    /// The magnitude.
    Abs,
    /// The arccosine.
    Acos,
    /// The inverse hyperbolic cosine.
    Acosh,
    /// The arcsine.
    Asin,
    /// The inverse hyperbolic sine.
    Asinh,
    /// The arctangent.
    Atan,
    /// The inverse hyperbolic tangent.
    Atanh,
    /// Rounds up.
    Ceil,
    /// The cosine.
    Cos,
    /// The hyperbolic cosine.
    Cosh,
    /// The error function.
    Erf,
    /// The exponential.
    Exp,
    /// Rounds down.
    Floor,
    /// `x * clamp(x / 6 + 1 / 2, 0, 1)`.
    HardSwish,
    /// The natural logarithm.
    Log,
    /// `x * tanh(softplus(x))`.
    Mish,
    /// `-x`.
    Neg,
    /// `1 / x`.
    Reciprocal,
    /// Rounds to the nearest, and halves to even.
    Round,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// −1, 0 or +1.
    Sign,
    /// The sine.
    Sin,
    /// The hyperbolic sine.
    Sinh,
    /// `ln(1 + exp(x))`.
    Softplus,
    /// `x / (1 + |x|)`.
    Softsign,
    /// The square root.
    Sqrt,
    /// The tangent.
    Tan,
    /// The hyperbolic tangent.
    Tanh,
}

impl Activation {
    /// `max(x, 0)`.
    pub const RELU: Self = Self::Clamp { low: 0.0, high: f32::INFINITY };

    /// Whether it is constant between jumps: a rounding or a sign.
    pub fn is_step(self) -> bool {
        matches!(self, Self::Ceil | Self::Floor | Self::Round | Self::Sign)
    }

    /// The function's value. A NaN gives NaN, except where ONNX compares it with a threshold.
    pub fn apply(self, x: f64) -> f64 {
        let wide = f64::from;
        match self {
            Self::Clamp { .. } => self.on_scalar(Scalar::Float(x)).float(),
            Self::LeakyRelu(slope) if x < 0.0 => x * wide(slope),
            Self::LeakyRelu(_) => x,
            Self::ThresholdedRelu(threshold) if x > wide(threshold) => x,
            Self::ThresholdedRelu(_) => 0.0,
            Self::Elu { alpha, gain, width } => {
                wide(gain) * if x < 0.0 { wide(alpha) * (x / wide(width)).exp_m1() } else { x }
            }
            Self::HardSigmoid { alpha, beta } => (wide(alpha) * x + wide(beta)).clamp(0.0, 1.0),
            Self::HardSwish => x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
            Self::Swish(steepness) => x * Self::Sigmoid.apply(wide(steepness) * x),
            Self::Affine { alpha, beta } => wide(alpha) * x + wide(beta),
            Self::ScaledTanh { alpha, beta } => wide(alpha) * (wide(beta) * x).tanh(),
            Self::Gelu => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
            // (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel for negative z.
            Self::GeluTanh => {
                x * Self::Sigmoid.apply(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3)))
            }
            Self::Square => x * x,
            Self::Abs => x.abs(),
            Self::Acos => x.acos(),
            Self::Acosh => libm::acosh(x),
            Self::Asin => x.asin(),
            Self::Asinh => libm::asinh(x),
            Self::Atan => x.atan(),
            Self::Atanh => libm::atanh(x),
            Self::Ceil => x.ceil(),
            Self::Cos => x.cos(),
            Self::Cosh => x.cosh(),
            Self::Erf => libm::erf(x),
            Self::Exp => x.exp(),
            Self::Floor => x.floor(),
            Self::Log => x.ln(),
            Self::Mish => x * Self::Softplus.apply(x).tanh(),
            Self::Neg => -x,
            Self::Reciprocal => x.recip(),
            Self::Round => x.round_ties_even(),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Sign if x == 0.0 => 0.0,
            Self::Sign => x.signum(),
            Self::Sin => x.sin(),
            Self::Sinh => x.sinh(),
            Self::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
            Self::Softsign => x / (1.0 + x.abs()),
            Self::Sqrt => x.sqrt(),
            Self::Tan => x.tan(),
            Self::Tanh => x.tanh(),
        }
    }

    /// Large integers would lose digits on their way through a float.
    fn on_scalar(self, x: Scalar) -> Scalar {
        match (self, x) {
            (Self::Clamp { low, high }, _) => {
                let [low, high] = [low, high].map(|bound| Scalar::Float(bound.into()));
                Binary::Min.apply(Binary::Max.apply(x, low), high)
            }
            (Self::Abs, Scalar::Integer(i)) => Scalar::Integer(i.abs()),
            (Self::Neg, Scalar::Integer(i)) => Scalar::Integer(-i),
            (Self::Square, _) => Binary::Mul.apply(x, x),
            _ => Scalar::Float(self.apply(x.float())),
        }
    }
}

impl Operator for Activation {
    fn signature(&self) -> Signature {
        Signature::new(if *self == Self::RELU { "Relu" } else { self.into() }, 1..=1)
    }

    fn check_attributes(&self) -> Result<(), Fault> {
        if let Self::Clamp { low, high } = *self {
            let is_range = low <= high;
            require!(is_range, Value, "the bounds {low} and {high} are no range");
        }
        Ok(())
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        Ok(inputs.0[0].ty.clone())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        ty.collect(inputs.value(0)?.scalars().map(|x| self.on_scalar(x)))
    }
}
