//! Operators that read or change a shape and leave the elements alone.

use super::{Operands, Operator, Signature};
use crate::{DType, Fault, Tensor, Type, error::require, index};

/// The sizes of a range of the operand's axes. The bounds may count from the end, and are clamped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    /// The first axis.
    pub start: i64,
    /// Just past the last axis.
    pub end: i64,
}

impl Shape {
    fn sizes(&self, shape: &[usize]) -> Vec<i64> {
        let rank = shape.len() as i64;
        let bound = |at: i64| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
        (bound(self.start)..bound(self.end)).map(|axis| shape[axis] as i64).collect()
    }
}

impl Operator for Shape {
    fn signature(&self) -> Signature {
        Signature::new("Shape", 1..=1).type_only(0)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        Type::new(DType::I64, [self.sizes(inputs.shape(0)).len()])
    }

    fn evaluate(&self, inputs: Operands, _: &Type) -> Result<Tensor, Fault> {
        Ok(Tensor::vector(self.sizes(inputs.shape(0))))
    }
}

/// The same elements, in the same order, under another shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reshape {
    /// The second operand gives the sizes. One may be -1, for whatever is left.
    To {
        /// Whether a size of 0 stands for the input's size on that axis.
        zero_copies: bool,
    },
    /// A matrix whose columns cover this axis and those after it.
    Flatten(i64),
    /// Drops the axes that the second operand lists, or else every axis of size 1.
    Squeeze,
    /// Inserts axes of size 1 where the second operand says.
    Unsqueeze,
}

impl Operator for Reshape {
    fn signature(&self) -> Signature {
        let (name, arity) = match self {
            Self::To { .. } => ("Reshape", 2..=2),
            Self::Flatten(_) => ("Flatten", 1..=1),
            Self::Squeeze => ("Squeeze", 1..=2),
            Self::Unsqueeze => ("Unsqueeze", 2..=2),
        };
        Signature::new(name, arity).shaped_by(&[1])
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let x = inputs.shape(0);
        let listed = inputs.0.get(1).map_or(0, |list| list.ty.elements());
        let limit = Tensor::MAX_RANK;
        require!(listed <= limit, Shape, "{listed} axes are over the limit of {limit}");
        let shape = match *self {
            Self::To { zero_copies } => requested_shape(x, &inputs.integers(1)?, zero_copies)?,
            Self::Flatten(axis) => {
                let at = if axis == x.len() as i64 { x.len() } else { index::axis(axis, x.len())? };
                vec![x[..at].iter().product(), x[at..].iter().product()]
            }
            Self::Squeeze if !inputs.has(1) => x.iter().copied().filter(|&n| n != 1).collect(),
            Self::Squeeze => {
                let axes = index::axes(&inputs.integers(1)?, x.len())?;
                let fits = axes.iter().all(|&axis| x[axis] == 1);
                require!(fits, Shape, "the axes {axes:?} of {x:?} are not all of size 1");
                (0..x.len()).filter(|axis| !axes.contains(axis)).map(|axis| x[axis]).collect()
            }
            Self::Unsqueeze => {
                let listed = inputs.integers(1)?;
                let mut axes = index::axes(&listed, x.len() + listed.len())?;
                axes.sort_unstable();
                let mut shape = x.to_vec();
                axes.into_iter().for_each(|axis| shape.insert(axis, 1));
                shape
            }
        };
        Type::new(inputs.dtype(0), shape)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        inputs.value(0)?.to_tensor().reshape(&*ty.shape)
    }
}

fn requested_shape(x: &[usize], request: &[i64], zero_copies: bool) -> Result<Vec<usize>, Fault> {
    let mismatch = || Fault::Shape(format!("a tensor of shape {x:?} cannot become {request:?}"));
    let free = request.iter().position(|&size| size == -1);
    let size = |(axis, &size): (usize, &i64)| match size {
        0 if zero_copies => x.get(axis).copied(),
        _ if free == Some(axis) => Some(1),
        _ => usize::try_from(size).ok(),
    };
    let mut shape: Vec<_> =
        request.iter().enumerate().map(size).collect::<Option<_>>().ok_or_else(mismatch)?;
    let (count, given) = (x.iter().product::<usize>(), Type::new(DType::F32, &*shape)?.elements());
    if let Some(axis) = free {
        shape[axis] = count.checked_div(given).ok_or_else(mismatch)?;
    }
    if shape.iter().product::<usize>() == count { Ok(shape) } else { Err(mismatch()) }
}
