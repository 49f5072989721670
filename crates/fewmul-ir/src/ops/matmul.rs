use std::ops::RangeInclusive;

use super::{Operands, Operator};
use crate::{DType, Fault, Tensor, Type, error::require, index::map_indices};

/// The product of `[..., C]` and a matrix `[C, K]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatMul {
    /// Whether the matrix is stored as `[K, C]`.
    pub transposed: bool,
}

impl Operator for MatMul {
    fn name(&self) -> &'static str {
        "MatMul"
    }

    fn arity(&self) -> RangeInclusive<usize> {
        2..=2
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_all(DType::F32)?;
        let (a, b) = (inputs.shape(0), inputs.shape(1));
        require!(b.len() == 2, Shape, "only a matrix is supported as second operand, not {b:?}");
        let (depth, columns) = if self.transposed { (b[1], b[0]) } else { (b[0], b[1]) };
        let fits = a.last() == Some(&depth);
        require!(fits, Shape, "an input of shape {a:?} does not suit {depth} input features");
        Type::new(DType::F32, [&a[..a.len() - 1], &[columns]].concat())
    }

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        let (a, b) = (inputs.values::<f32>(0)?, inputs.values::<f32>(1)?);
        let last = shape.len() - 1;
        let (rows, columns) = (shape[..last].iter().product(), shape[last]);
        let depth = inputs.shape(0)[last];
        let [down, across] = if self.transposed { [1, depth] } else { [columns, 1] };
        let y = map_indices(&[rows, columns], |at| {
            let term =
                |i| f64::from(a[at[0] * depth + i]) * f64::from(b[i * down + at[1] * across]);
            (0..depth).map(term).sum::<f64>() as f32
        });
        Tensor::new(shape, y)
    }
}
