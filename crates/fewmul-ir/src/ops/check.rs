//! The rules of an operator that the importer composes of others.

use super::{Operands, Operator, Signature};
use crate::{DType, Fault, Tensor, Type, error::require};

/// The first operand, provided that all of the second is true. Otherwise this text is the error.
#[derive(Clone, Debug, PartialEq)]
pub struct Check(pub String);

impl Operator for Check {
    fn signature(&self) -> Signature {
        Signature::new("Check", 2..=2)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect(1, DType::Bool).map(|()| inputs.0[0].ty.clone())
    }

    fn evaluate(&self, inputs: Operands, _: &Type) -> Result<Tensor, Fault> {
        require!(!inputs.values::<bool>(1)?.contains(&false), Value, "{}", self.0);
        Ok(inputs.value(0)?.to_tensor())
    }
}
