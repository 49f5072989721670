//! The discrete Fourier transform.

use std::f64::consts::TAU;

use super::{Operands, Operator, Signature};
use crate::{Fault, Scalar, Tensor, Type, error::require, index, interrupt};

/// Transforms along the axis that the third operand gives. The last axis has the real part, and may
/// have the imaginary one. The signal is cut or padded to the length that the second operand may give.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fourier {
    /// Whether it goes from the spectrum to the signal.
    pub inverse: bool,
    /// Whether the signal is real, and the spectrum has only its first half.
    pub onesided: bool,
}

impl Fourier {
    /// The axis, and the number of points of the transform.
    pub fn resolve(&self, inputs: Operands) -> Result<(usize, usize), Fault> {
        let x = inputs.shape(0);
        let axis = index::axis(inputs.scalar(2)?.integer() as i64, x.len())?;
        let parts = x[x.len() - 1];
        let fits = axis + 1 < x.len() && (parts == 1 || parts == 2);
        require!(fits, Shape, "{x:?} has no signal of real or complex numbers on axis {axis}");
        let is_real = parts == 1 || self.inverse || !self.onesided;
        require!(is_real, Shape, "a complex signal has no one-sided spectrum");
        let points = match inputs.given(1) {
            true => inputs.scalar(1)?.integer(),
            false if self.inverse && self.onesided => 2 * (x[axis] as i128 - 1),
            false => x[axis] as i128,
        };
        let fits = (1..=Tensor::MAX_ELEMENTS as i128).contains(&points);
        require!(fits, Value, "there is no transform of {points} points");
        Ok((axis, points as usize))
    }

    /// Where the transform's input at `point` is stored, and the sign of its imaginary part there.
    #[inline]
    pub fn source(&self, point: usize, points: usize) -> (usize, f32) {
        match self.inverse && self.onesided && 2 * point > points {
            true => (points - point, -1.0),
            false => (point, 1.0),
        }
    }
}

impl Operator for Fourier {
    fn signature(&self) -> Signature {
        Signature::new("DFT", 3..=3).shaped_by(&[1, 2])
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_float(0)?;
        let ((axis, points), mut shape) = (self.resolve(inputs)?, inputs.shape(0).to_vec());
        shape[axis] = if self.onesided && !self.inverse { points / 2 + 1 } else { points };
        shape.pop();
        shape.push(if self.onesided && self.inverse { 1 } else { 2 });
        Type::new(inputs.dtype(0), shape)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let ((axis, points), x) = (self.resolve(inputs)?, inputs.value(0)?);
        let last = ty.shape.len() - 1;
        let [_, stored, inner] = index::around(&x.shape()[..last], axis..axis + 1);
        let (results, parts, own_parts) = (ty.shape[axis], x.shape()[last], ty.shape[last]);
        let (turn, divisor) = if self.inverse { (TAU, points as f64) } else { (-TAU, 1.0) };
        ty.collect((0..ty.elements()).map(|at| {
            let (part, at) = (at % own_parts, at / own_parts);
            let (outer, k, lane) = (at / inner / results, at / inner % results, at % inner);
            let term = |point: usize| {
                let (source, sign) = self.source(point, points);
                let read = |part: usize| match source < stored && part < parts {
                    true => {
                        x.get(((outer * stored + source) * inner + lane) * parts + part).float()
                    }
                    false => 0.0,
                };
                let (real, imaginary) = (read(0), read(1) * f64::from(sign));
                let (sin, cos) = (turn * (k * point % points) as f64 / points as f64).sin_cos();
                if part == 0 { real * cos - imaginary * sin } else { real * sin + imaginary * cos }
            };
            Scalar::Float(interrupt::until_stopped(0..points).map(term).sum::<f64>() / divisor)
        }))
    }
}
