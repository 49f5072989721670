//! Transposition and concatenation.

use super::{Operands, Operator, Signature};
use crate::{Fault, Tensor, Type, error::require, index, with_element};

/// The offsets of the elements of `shape`, in row-major order of its axes taken in `order`.
pub(super) fn permuted_offsets(
    shape: &[usize],
    order: &[usize],
) -> impl Iterator<Item = usize> + use<> {
    let strides = index::strides(shape);
    let sizes: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
    index::walk(&sizes, order.iter().map(|&axis| strides[axis] as isize).collect(), 0)
}

/// Reorders the axes. Without a list, it reverses them.
#[derive(Clone, Debug, PartialEq)]
pub struct Transpose(pub Option<Vec<i64>>);

impl Transpose {
    /// For each axis of the result, the axis of the operand that it comes from.
    pub fn order(&self, rank: usize) -> Result<Vec<usize>, Fault> {
        let Some(order) = &self.0 else { return Ok((0..rank).rev().collect()) };
        require!(order.len() == rank, Shape, "the order {order:?} does not suit {rank} axes");
        index::axes(order, rank)
    }
}

impl Operator for Transpose {
    fn signature(&self) -> Signature {
        Signature::new("Transpose", 1..=1)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let x = inputs.shape(0);
        Type::new(inputs.dtype(0), self.order(x.len())?.iter().map(|&a| x[a]).collect::<Vec<_>>())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let mut offsets = permuted_offsets(inputs.shape(0), &self.order(ty.shape.len())?);
        inputs.value(0)?.take(&ty.shape, &mut offsets)
    }
}

/// Joins its operands along this axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Concat(pub i64);

impl Operator for Concat {
    fn signature(&self) -> Signature {
        Signature::new("Concat", 1..=usize::MAX)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_all(inputs.dtype(0))?;
        let first = inputs.shape(0);
        let axis = index::axis(self.0, first.len())?;
        let mut shape = first.to_vec();
        for part in inputs.0[1..].iter().map(|input| &input.ty.shape) {
            let fits = part.len() == first.len()
                && (0..first.len()).all(|a| a == axis || part[a] == first[a]);
            require!(fits, Shape, "shapes {first:?} and {part:?} do not join on axis {axis}");
            shape[axis] += part[axis];
        }
        Type::new(inputs.dtype(0), shape)
    }

    fn evaluate(&self, inputs: Operands, Type { shape, .. }: &Type) -> Result<Tensor, Fault> {
        let axis = index::axis(self.0, shape.len())?;
        with_element!(inputs.dtype(0), T => {
            let mut y = Vec::with_capacity(shape.iter().product());
            for outer in 0..shape[..axis].iter().product() {
                for i in 0..inputs.0.len() {
                    let run: usize = inputs.shape(i)[axis..].iter().product();
                    y.extend_from_slice(&inputs.values::<T>(i)?[outer * run..][..run]);
                }
            }
            Tensor::new(&**shape, y)
        })
    }
}
