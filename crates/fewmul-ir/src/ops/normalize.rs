//! Normalisation.

use super::{Operands, Operator, Signature, reduce::lanes};
use crate::{DType, Fault, Scalar, Tensor, Type, error::require, index, interrupt::until_stopped};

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
    fn signature(&self) -> Signature {
        Signature::new("BatchNormalization", 5..=5)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_all(DType::F32)?;
        let x = inputs.shape(0);
        for shape in (1..5).map(|i| inputs.shape(i)) {
            let fits = x.get(1..2) == Some(shape);
            require!(fits, Shape, "statistics of shape {shape:?} do not suit an input of {x:?}");
        }
        Type::new(DType::F32, x)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let get = |i| inputs.values::<f32>(i);
        let affine = self.affine([get(1)?, get(2)?, get(3)?, get(4)?]);
        let planes = get(0)?.chunks(ty.shape[2..].iter().product()).zip(affine.iter().cycle());
        let y = planes.flat_map(|(x, &(factor, offset))| {
            x.iter().map(move |&x| (f64::from(x) * factor + offset) as f32)
        });
        Tensor::new(&*ty.shape, until_stopped(y).collect())
    }
}

/// Replaces each lane along `axes` of the first operand with what `f` makes of it.
fn map_lanes(
    inputs: Operands,
    shape: &[usize],
    axes: std::ops::Range<usize>,
    f: impl Fn(&[f64]) -> Vec<f64>,
) -> Result<Tensor, Fault> {
    let x = inputs.value(0)?;
    let mut y = vec![0.0; shape.iter().product()];
    for lane in lanes(shape, axes) {
        let values: Vec<_> = until_stopped(lane.clone()).map(|at| x.get(at).float()).collect();
        until_stopped(lane).zip(f(&values)).for_each(|(at, value)| y[at] = value);
    }
    Type::from(x).collect(y.into_iter().map(Scalar::Float))
}

/// `exp(x)` over its sum along an axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Softmax {
    /// The axis that the sum runs along.
    pub axis: i64,
    /// Whether the sum also covers every later axis.
    pub through_last: bool,
    /// Whether the result is the logarithm.
    pub log: bool,
}

impl Softmax {
    /// The axes that the sum covers.
    pub fn axes(&self, rank: usize) -> Result<std::ops::Range<usize>, Fault> {
        let first = index::axis(self.axis, rank)?;
        Ok(first..if self.through_last { rank } else { first + 1 })
    }
}

impl Operator for Softmax {
    fn signature(&self) -> Signature {
        let name = if self.log { "LogSoftmax" } else { "Softmax" };
        Signature::new(name, 1..=1)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_float(0)?;
        self.axes(inputs.shape(0).len()).map(|_| inputs.0[0].ty.clone())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        map_lanes(inputs, &ty.shape, self.axes(ty.shape.len())?, |x| {
            let peak = until_stopped(x.iter()).copied().fold(f64::NEG_INFINITY, f64::max);
            // The peak's own 1 is left out of the sum, where it would swamp tiny terms.
            let (peaks, others): (Vec<f64>, Vec<f64>) =
                until_stopped(x.iter()).map(|x| x - peak).partition(|&x| x == 0.0);
            let of_others: f64 = until_stopped(others.iter()).map(|x| x.exp()).sum();
            let log_total = (of_others + (peaks.len() as f64 - 1.0)).ln_1p();
            let logs = until_stopped(x.iter()).map(|x| x - peak - log_total);
            logs.map(|log| if self.log { log } else { log.exp() }).collect()
        })
    }
}

/// Gives the elements from one axis on a mean of 0 and a variance of 1: the first half of instance,
/// group and layer normalisation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Standardize {
    /// The first axis that the statistics cover.
    pub axis: i64,
    /// The parts of that axis that have statistics of their own.
    pub groups: usize,
    /// Added to the variance.
    pub epsilon: f32,
}

impl Standardize {
    /// The input's shape with the groups as an axis of their own, and the axes that are covered.
    pub fn grouped(&self, shape: &[usize]) -> Result<(Vec<usize>, std::ops::Range<usize>), Fault> {
        let axis = index::axis(self.axis, shape.len())?;
        let (channels, groups) = (shape[axis], self.groups);
        let even = groups > 0 && channels.is_multiple_of(groups);
        require!(even, Shape, "{channels} channels cannot be split into {groups} groups");
        let grouped = [&shape[..axis], &[groups, channels / groups], &shape[axis + 1..]].concat();
        Ok((grouped, axis + 1..shape.len() + 1))
    }
}

impl Operator for Standardize {
    fn signature(&self) -> Signature {
        Signature::new("Standardize", 1..=1)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_float(0)?;
        self.grouped(inputs.shape(0)).map(|_| inputs.0[0].ty.clone())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let (shape, axes) = self.grouped(&ty.shape)?;
        map_lanes(inputs, &shape, axes, |x| {
            let mean = until_stopped(x.iter()).sum::<f64>() / x.len() as f64;
            let squares: f64 = until_stopped(x.iter()).map(|x| (x - mean).powi(2)).sum();
            let deviation = (squares / x.len() as f64 + f64::from(self.epsilon)).sqrt();
            until_stopped(x.iter()).map(|x| (x - mean) / deviation).collect()
        })
    }
}

/// ONNX's LRN: `x / (bias + alpha * mean of the squares of neighbouring channels) ^ beta`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LocalResponse {
    /// The channels in a neighbourhood.
    pub size: usize,
    /// The factor on the mean.
    pub alpha: f32,
    /// The exponent.
    pub beta: f32,
    /// Added before the power is taken.
    pub bias: f32,
}

impl Operator for LocalResponse {
    fn signature(&self) -> Signature {
        Signature::new("LRN", 1..=1)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_float(0)?;
        require!(self.size > 0, Value, "the size is 0");
        index::axis(1, inputs.shape(0).len()).map(|_| inputs.0[0].ty.clone())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let [alpha, beta, bias] = [self.alpha, self.beta, self.bias].map(f64::from);
        map_lanes(inputs, &ty.shape, 1..2, |x| {
            let normalise = |c: usize| {
                let near =
                    c.saturating_sub((self.size - 1) / 2)..x.len().min(c + self.size / 2 + 1);
                let energy = x[near].iter().map(|x| x * x).sum::<f64>() / self.size as f64;
                x[c] / (bias + alpha * energy).powf(beta)
            };
            (0..x.len()).map(normalise).collect()
        })
    }
}
