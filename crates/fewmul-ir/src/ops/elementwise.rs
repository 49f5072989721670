//! Operators that work on each element alone.

use std::ops::RangeInclusive;

use super::{Operands, Operator};
use crate::{DType, Element, Fault, Tensor, Type, error::require, index};

/// The larger of two numbers, or NaN if either is.
pub(super) fn maximum(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}

fn minimum(a: f64, b: f64) -> f64 {
    -maximum(-a, -b)
}

/// A function of one float, which a back end can apply inside the kernel that produces it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `min(max(x, low), high)`, for bounds that are not NaN.
    Clamp {
        /// The lower bound.
        low: f32,
        /// The upper bound.
        high: f32,
    },
    /// `x` where it is not negative, and this slope times `x` elsewhere.
    LeakyRelu(f32),
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
}

impl Activation {
    /// `max(x, 0)`.
    pub const RELU: Self = Self::Clamp { low: 0.0, high: f32::INFINITY };

    fn apply(self, x: f64) -> f64 {
        match self {
            Self::Clamp { low, high } => minimum(maximum(x, low.into()), high.into()),
            Self::LeakyRelu(slope) if x < 0.0 => x * f64::from(slope),
            Self::LeakyRelu(_) => x,
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        }
    }
}

impl Operator for Activation {
    fn name(&self) -> &'static str {
        match *self {
            Self::RELU => "Relu",
            Self::Clamp { .. } => "Clip",
            Self::LeakyRelu(_) => "LeakyRelu",
            Self::Sigmoid => "Sigmoid",
        }
    }

    fn arity(&self) -> RangeInclusive<usize> {
        1..=1
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_all(DType::F32)?;
        Type::new(DType::F32, inputs.shape(0))
    }

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        Tensor::new(shape, inputs.value(0)?.floats().map(|x| self.apply(x) as f32).collect())
    }
}

/// Arithmetic on two operands of one type, with NumPy's broadcasting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Binary {
    /// `a + b`.
    Add,
    /// `a - b`.
    Sub,
    /// `a * b`.
    Mul,
    /// `a / b`. Integers round towards zero.
    Div,
    /// The larger, or NaN if either is.
    Max,
    /// The smaller, or NaN if either is.
    Min,
}

impl Binary {
    fn on_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Max => maximum(a, b),
            Self::Min => minimum(a, b),
        }
    }

    fn on_integers(self, a: i64, b: i64) -> i64 {
        match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div => a.wrapping_div(b),
            Self::Max => a.max(b),
            Self::Min => a.min(b),
        }
    }
}

impl Operator for Binary {
    fn name(&self) -> &'static str {
        match self {
            Self::Add => "Add",
            Self::Sub => "Sub",
            Self::Mul => "Mul",
            Self::Div => "Div",
            Self::Max => "Max",
            Self::Min => "Min",
        }
    }

    fn arity(&self) -> RangeInclusive<usize> {
        2..=2
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_all(inputs.dtype(0))?;
        require!(inputs.dtype(0) != DType::Bool, Value, "arithmetic is not defined on bool");
        Type::new(inputs.dtype(0), index::broadcast(inputs.shape(0), inputs.shape(1))?)
    }

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        fn combine<A: Copy, T: Element>(
            inputs: Operands,
            shape: &[usize],
            [a, b]: [&[A]; 2],
            f: impl Fn(A, A) -> T,
        ) -> Result<Tensor, Fault> {
            let place = |i, at: &[usize]| index::offset(inputs.shape(i), at);
            Tensor::new(shape, index::map_indices(shape, |at| f(a[place(0, at)], b[place(1, at)])))
        }
        if inputs.dtype(0) == DType::F32 {
            let f = |a: f32, b: f32| self.on_floats(a.into(), b.into()) as f32;
            return combine(inputs, shape, [inputs.values(0)?, inputs.values(1)?], f);
        }
        let (a, b) = (inputs.integers(0)?, inputs.integers(1)?);
        require!(*self != Self::Div || !b.contains(&0), Value, "integer division by zero");
        match inputs.dtype(0) {
            DType::I32 => combine(inputs, shape, [&a, &b], |a, b| self.on_integers(a, b) as i32),
            _ => combine(inputs, shape, [&a, &b], |a, b| self.on_integers(a, b)),
        }
    }
}

/// Conversion to another element type. Floats round towards zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cast(pub DType);

impl Operator for Cast {
    fn name(&self) -> &'static str {
        "Cast"
    }

    fn arity(&self) -> RangeInclusive<usize> {
        1..=1
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        Type::new(self.0, inputs.shape(0))
    }

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        let x = inputs.value(0)?;
        // Large integers would lose digits on their way through a float.
        let integers = || x.integers().unwrap_or_else(|_| x.floats().map(|x| x as i64).collect());
        match self.0 {
            DType::F32 => Tensor::new(shape, x.floats().map(|x| x as f32).collect()),
            DType::I32 => Tensor::new(shape, integers().into_iter().map(|x| x as i32).collect()),
            DType::I64 => Tensor::new(shape, integers()),
            DType::Bool => Tensor::new(shape, x.floats().map(|x| x != 0.0).collect()),
        }
    }
}
