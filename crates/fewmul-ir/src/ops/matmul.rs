//! The matrix product.

use super::{Binary, Operands, Operator, Signature};
use crate::{Fault, Scalar, Tensor, Type, error::require, index, interrupt};

/// NumPy's matrix product: the leading axes broadcast, and a vector is a row or a column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatMul {
    /// Whether each operand is stored with its last two axes swapped.
    pub transposed: [bool; 2],
}

impl MatMul {
    /// The axis of a matrix of weights, the second operand, that has one index for each result column.
    pub fn filter_axis(&self) -> usize {
        usize::from(!self.transposed[1])
    }

    /// The leading axes of operand `i`, and the rows and columns of its matrices.
    fn matrices<'a>(
        &self,
        inputs: Operands<'a>,
        i: usize,
    ) -> Result<(&'a [usize], [usize; 2]), Fault> {
        match *inputs.shape(i) {
            [] => Err(Fault::Shape(format!("input {i} has no axes"))),
            [length] => Ok((&[], if i == 0 { [1, length] } else { [length, 1] })),
            [ref batch @ .., a, b] => Ok((batch, if self.transposed[i] { [b, a] } else { [a, b] })),
        }
    }

    /// The result's leading axes, and the rows, the inner dimension and the columns of each product.
    pub fn sizes(&self, inputs: Operands) -> Result<(Vec<usize>, [usize; 3]), Fault> {
        let (a, [rows, depth]) = self.matrices(inputs, 0)?;
        let (b, [other, columns]) = self.matrices(inputs, 1)?;
        let x = inputs.shape(0);
        require!(
            depth == other,
            Shape,
            "an input of shape {x:?} does not suit {other} input features"
        );
        Ok((index::broadcast(a, b)?, [rows, depth, columns]))
    }
}

impl Operator for MatMul {
    fn signature(&self) -> Signature {
        Signature::new("MatMul", 2..=2)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_all(inputs.dtype(0))?;
        let (mut shape, [rows, _, columns]) = self.sizes(inputs)?;
        shape.extend((inputs.shape(0).len() > 1).then_some(rows));
        shape.extend((inputs.shape(1).len() > 1).then_some(columns));
        Type::new(inputs.dtype(0), shape)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let (batch, [rows, depth, columns]) = self.sizes(inputs)?;
        let (a, b) = (inputs.value(0)?, inputs.value(1)?);
        let [a_down, a_across] = if self.transposed[0] { [1, rows] } else { [depth, 1] };
        let [b_down, b_across] = if self.transposed[1] { [1, depth] } else { [columns, 1] };
        let numbers =
            |i| Ok::<_, Fault>(index::broadcast_offsets(self.matrices(inputs, i)?.0, &batch));
        let products = numbers(0)?.zip(numbers(1)?).flat_map(|(first, second)| {
            (0..rows * columns).map(move |at| {
                let row = first * rows * depth + at / columns * a_down;
                let column = second * depth * columns + at % columns * b_across;
                let term =
                    |k| Binary::Mul.apply(a.get(row + k * a_across), b.get(column + k * b_down));
                let terms = interrupt::until_stopped(0..depth).map(term);
                terms.fold(Scalar::Integer(0), |sum, term| Binary::Add.apply(sum, term))
            })
        });
        ty.collect(products)
    }
}
