//! Operators that make or repeat elements.

use super::{Binary, Operands, Operator, Signature};
use crate::{DType, Fault, Scalar, Tensor, Type, error::require, index};

/// An operand that lists sizes.
pub(super) fn sizes(inputs: Operands, i: usize) -> Result<Vec<usize>, Fault> {
    let negative = |size| Fault::Value(format!("the size {size} is negative"));
    inputs.integers(i)?.into_iter().map(|n| usize::try_from(n).map_err(|_| negative(n))).collect()
}

/// Broadcasts the first operand against the shape that the second gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expand;

impl Operator for Expand {
    fn signature(&self) -> Signature {
        Signature::new("Expand", 2..=2).shaped_by(&[1])
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let asked = Type::new(inputs.dtype(0), sizes(inputs, 1)?)?;
        Type::new(asked.dtype, index::broadcast(inputs.shape(0), &asked.shape)?)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        inputs.value(0)?.take(&ty.shape, &mut index::broadcast_offsets(inputs.shape(0), &ty.shape))
    }
}

/// The numbers from the first operand up to the second, in steps of the third.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range;

impl Operator for Range {
    fn signature(&self) -> Signature {
        Signature::new("Range", 3..=3).shaped_by(&[0, 1, 2])
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_all(inputs.dtype(0))?;
        let distance = Binary::Sub.apply(inputs.scalar(1)?, inputs.scalar(0)?);
        let step = inputs.scalar(2)?;
        require!(!step.is_zero(), Value, "the step is 0");
        Type::new(inputs.dtype(0), [(distance.float() / step.float()).ceil() as usize])
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let (start, step) = (inputs.scalar(0)?, inputs.scalar(2)?);
        let nth = |i| Binary::Add.apply(start, Binary::Mul.apply(Scalar::Integer(i as i128), step));
        ty.collect((0..ty.elements()).map(nth))
    }
}

/// The first operand, provided that the ratio and the training mode, which follow, drop nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout;

impl Operator for Dropout {
    fn signature(&self) -> Signature {
        Signature::new("Dropout", 3..=3)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect(2, DType::Bool).map(|()| inputs.0[0].ty.clone())
    }

    fn evaluate(&self, inputs: Operands, _: &Type) -> Result<Tensor, Fault> {
        let is_off = inputs.scalar(1)?.is_zero() || inputs.scalar(2)?.is_zero();
        require!(is_off, Value, "dropping at random in training mode is not supported");
        Ok(inputs.value(0)?.to_tensor())
    }
}
