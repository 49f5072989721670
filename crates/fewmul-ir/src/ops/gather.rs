//! Reading and writing at positions that a tensor lists.

use super::{Binary, Operands, Operator, Signature, Statistic};
use crate::{Fault, Scalar, Tensor, Type, index, interrupt, with_element};

/// Picks the positions on this axis that the second operand lists.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gather(pub i64);

impl Gather {
    /// The axis, and the positions on it counted from its start.
    pub fn positions(&self, inputs: Operands) -> Result<(usize, Vec<usize>), Fault> {
        let axis = index::axis(self.0, inputs.shape(0).len())?;
        let positions =
            inputs.integers(1)?.into_iter().map(|at| index::position(at, inputs.shape(0)[axis]));
        Ok((axis, positions.collect::<Result<_, _>>()?))
    }
}

impl Operator for Gather {
    fn signature(&self) -> Signature {
        Signature::new("Gather", 2..=2)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let x = inputs.shape(0);
        let axis = index::axis(self.0, x.len())?;
        Type::new(inputs.dtype(0), [&x[..axis], inputs.shape(1), &x[axis + 1..]].concat())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let (axis, positions) = self.positions(inputs)?;
        let [outer, size, inner] = index::around(inputs.shape(0), axis..axis + 1);
        let runs = (0..outer).flat_map(|i| positions.iter().map(move |at| (i * size + at) * inner));
        with_element!(ty.dtype, T => {
            let (x, mut y) = (inputs.values::<T>(0)?, Vec::with_capacity(ty.elements()));
            interrupt::until_stopped(runs).for_each(|at| y.extend_from_slice(&x[at..][..inner]));
            interrupt::check()?;
            Tensor::new(&*ty.shape, y)
        })
    }
}

/// How the second operand addresses the first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Addressing {
    /// Each index replaces its own position on this axis.
    Elements(i64),
    /// The last axis holds positions on the axes that follow this many shared ones.
    Tuples(usize),
}

impl Addressing {
    /// The shape of what is addressed.
    fn shape(self, inputs: Operands) -> Result<Vec<usize>, Fault> {
        let (x, indices) = (inputs.shape(0), inputs.shape(1));
        let mismatch = || Fault::Shape(format!("indices of shape {indices:?} do not suit {x:?}"));
        match self {
            Self::Elements(axis) => {
                let axis = index::axis(axis, x.len())?;
                let fits = x.len() == indices.len()
                    && (0..x.len()).all(|a| a == axis || indices[a] <= x[a]);
                fits.then(|| indices.to_vec()).ok_or_else(mismatch)
            }
            Self::Tuples(shared) => {
                let (&length, leading) = indices.split_last().ok_or_else(mismatch)?;
                let rest = x.get(shared.saturating_add(length)..).ok_or_else(mismatch)?;
                let fits = leading.starts_with(&x[..shared]);
                fits.then(|| [leading, rest].concat()).ok_or_else(mismatch)
            }
        }
    }

    /// The offset of each element that is addressed.
    fn offsets(self, inputs: Operands) -> Result<Vec<usize>, Fault> {
        let (x, shape, indices) = (inputs.shape(0), inputs.shape(1), inputs.integers(1)?);
        let strides = index::strides(x);
        match self {
            Self::Elements(axis) => {
                let axis = index::axis(axis, x.len())?;
                let others = (0..x.len()).map(|a| if a == axis { 0 } else { strides[a] as isize });
                let offset = |(base, at)| Ok(base + index::position(at, x[axis])? * strides[axis]);
                index::walk(shape, others.collect(), 0).zip(indices).map(offset).collect()
            }
            Self::Tuples(shared) => {
                let [batches, tuples, length] = index::around(shape, shared..shape.len() - 1);
                let [_, addressed, run] = index::around(x, shared..shared + length);
                let mut offsets = Vec::new();
                for tuple in 0..batches * tuples {
                    let mut start = tuple / tuples * addressed * run;
                    for (axis, &at) in (shared..).zip(&indices[tuple * length..][..length]) {
                        start += index::position(at, x[axis])? * strides[axis];
                    }
                    offsets.extend(start..start + run);
                }
                Ok(offsets)
            }
        }
    }
}

/// Reads what is addressed: ONNX's GatherElements and GatherND.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pick(pub Addressing);

impl Operator for Pick {
    fn signature(&self) -> Signature {
        let name =
            if matches!(self.0, Addressing::Elements(_)) { "GatherElements" } else { "GatherND" };
        Signature::new(name, 2..=2)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        Type::new(inputs.dtype(0), self.0.shape(inputs)?)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        inputs.value(0)?.take(&ty.shape, &mut self.0.offsets(inputs)?.into_iter())
    }
}

/// Writes the third operand to what is addressed: ONNX's ScatterElements and ScatterND.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scatter {
    /// Where the updates go.
    pub addressing: Addressing,
    /// What is made of an element and its updates. With `None`, the last update replaces it.
    pub reduction: Option<Statistic>,
}

impl Operator for Scatter {
    fn signature(&self) -> Signature {
        let by_elements = matches!(self.addressing, Addressing::Elements(_));
        Signature::new(if by_elements { "ScatterElements" } else { "ScatterND" }, 3..=3)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect(2, inputs.dtype(0))?;
        inputs.expect_shape(2, &self.addressing.shape(inputs)?)?;
        Ok(inputs.0[0].ty.clone())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let mut y: Vec<_> = interrupt::until_stopped(inputs.value(0)?.scalars()).collect();
        interrupt::check()?;
        let mut counts = vec![1; if self.reduction == Some(Statistic::Mean) { y.len() } else { 0 }];
        let offsets = if inputs.given(2) { self.addressing.offsets(inputs)? } else { Vec::new() };
        let updates = inputs.value(2)?.scalars();
        for (at, update) in interrupt::until_stopped(offsets.into_iter()).zip(updates) {
            // With a count of 1, a mean stays a sum until the end.
            let both = [y[at], update].into_iter();
            y[at] = self.reduction.map_or(update, |statistic| statistic.of(ty.dtype, both, 1));
            counts.get_mut(at).into_iter().for_each(|count| *count += 1);
        }
        for (total, count) in y.iter_mut().zip(counts) {
            let (count, zero) = (Scalar::Integer(count), Scalar::Integer(0));
            // An integer mean rounds down.
            let rest = if ty.dtype.is_float() { zero } else { Binary::Mod.apply(*total, count) };
            *total = Binary::Div.apply(Binary::Sub.apply(*total, rest), count);
        }
        ty.collect(y.into_iter())
    }
}
