//! Normalisation.

use std::ops::RangeInclusive;

use super::{Operands, Operator, elementwise::maximum};
use crate::{DType, Fault, Tensor, Type, error::require, index};

/// Inference-time batch normalisation. The operands are the input, scale, bias, mean and variance.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchNorm {
    /// Added to the variance.
    pub epsilon: f32,
}

impl BatchNorm {
    /// Each channel's `(factor, offset)` in `x * factor + offset`.
    pub fn affine(&self, [scale, bias, mean, variance]: [&[f32]; 4]) -> Vec<(f64, f64)> {
        let channel = |c: usize| {
            let deviation = (f64::from(variance[c]) + f64::from(self.epsilon)).sqrt();
            let factor = f64::from(scale[c]) / deviation;
            (factor, f64::from(bias[c]) - f64::from(mean[c]) * factor)
        };
        (0..scale.len()).map(channel).collect()
    }
}

impl Operator for BatchNorm {
    fn name(&self) -> &'static str {
        "BatchNormalization"
    }

    fn arity(&self) -> RangeInclusive<usize> {
        5..=5
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_all(DType::F32)?;
        let x = inputs.shape(0);
        for statistic in (1..5).map(|i| inputs.shape(i)) {
            let fits = x.get(1..2) == Some(statistic);
            require!(
                fits,
                Shape,
                "statistics of shape {statistic:?} do not suit an input of {x:?}"
            );
        }
        Type::new(DType::F32, x)
    }

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        let get = |i| inputs.values::<f32>(i);
        let (x, affine) = (get(0)?, self.affine([get(1)?, get(2)?, get(3)?, get(4)?]));
        let y = index::map_indices(shape, |at| {
            let (factor, offset) = affine[at[1]];
            (f64::from(x[index::offset(shape, at)]) * factor + offset) as f32
        });
        Tensor::new(shape, y)
    }
}

/// `exp(x)` over its sum along an axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Softmax {
    /// The axis.
    pub axis: i64,
    /// Whether the sum also covers every later axis.
    pub through_last: bool,
}

impl Operator for Softmax {
    fn name(&self) -> &'static str {
        "Softmax"
    }

    fn arity(&self) -> RangeInclusive<usize> {
        1..=1
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_all(DType::F32)?;
        index::axis(self.axis, inputs.shape(0).len())?;
        Type::new(DType::F32, inputs.shape(0))
    }

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        let first = index::axis(self.axis, shape.len())?;
        let end = if self.through_last { shape.len() } else { first + 1 };
        let [outer, length, inner] = [&shape[..first], &shape[first..end], &shape[end..]]
            .map(|s| s.iter().product::<usize>());
        let x = inputs.values::<f32>(0)?;
        let mut y = vec![0.0; x.len()];
        for lane in 0..outer * inner {
            let places = (0..length).map(|i| (lane / inner * length + i) * inner + lane % inner);
            let peak = places.clone().map(|at| x[at].into()).fold(f64::NEG_INFINITY, maximum);
            let weight = |at: usize| (f64::from(x[at]) - peak).exp();
            let total: f64 = places.clone().map(weight).sum();
            places.for_each(|at| y[at] = (weight(at) / total) as f32);
        }
        Tensor::new(shape, y)
    }
}
