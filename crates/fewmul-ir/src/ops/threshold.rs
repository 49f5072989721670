//! The activation of a binary network.

use std::sync::Arc;

use super::{Operands, Operator, Signature};
use crate::{DType, Fault, Tensor, Type, error::require, index};

/// The values at which one channel of a [`Threshold`] changes its result. Nothing reaches a bound that is NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThresholdBounds {
    /// The least value that does not give −1.
    pub low: f32,
    /// The least value that gives +1. Those between the two give 0.
    pub high: f32,
    /// Whether the result is then negated.
    pub is_flipped: bool,
}

impl ThresholdBounds {
    /// ONNX's Sign.
    pub const SIGN: Self = Self { low: 0.0, high: 0f32.next_up(), is_flipped: false };

    /// −1, 0 or +1.
    pub fn apply(self, x: f32) -> i8 {
        let level = i8::from(x >= self.low) + i8::from(x >= self.high) - 1;
        if self.is_flipped { -level } else { level }
    }

    /// Whether any value gives 0.
    pub fn has_zero(self) -> bool {
        !self.low.is_nan() && self.low != self.high
    }
}

/// A sign times `magnitude`, with bounds for each channel. Planning makes it from a model's own
/// operators, so no file holds one.
#[derive(Clone, Debug, PartialEq)]
pub struct Threshold {
    /// The axis of the channels.
    pub axis: usize,
    /// The bounds of each channel.
    pub bounds: Arc<[ThresholdBounds]>,
    /// The size of the results that are not 0. It is positive.
    pub magnitude: f32,
}

impl Operator for Threshold {
    fn signature(&self) -> Signature {
        Signature::new("Threshold", 1..=1)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect(0, DType::F32)?;
        let (shape, count) = (inputs.shape(0), self.bounds.len());
        let fits = shape.get(self.axis) == Some(&count);
        require!(fits, Shape, "{count} bounds do not suit {shape:?}");
        Type::new(DType::F32, shape)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let [_, _, inner] = index::around(&ty.shape, self.axis..self.axis + 1);
        let runs = inputs.values::<f32>(0)?.chunks(inner).zip(self.bounds.iter().cycle());
        let y = runs
            .flat_map(|(x, bounds)| x.iter().map(|&x| f32::from(bounds.apply(x)) * self.magnitude));
        Tensor::new(&*ty.shape, y.collect())
    }
}
