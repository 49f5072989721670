//! Operators that move elements without changing them.

use std::ops::RangeInclusive;

use super::{Operands, Operator};
use crate::{Fault, Tensor, Type, error::require, index, tensor::with_element};

/// Fills `shape` from the first operand. `source` maps an index of the result to one of the operand.
fn rearrange(
    inputs: Operands,
    shape: &[usize],
    source: impl Fn(&[usize]) -> Vec<usize>,
) -> Result<Tensor, Fault> {
    with_element!(inputs.dtype(0), T => {
        let x = inputs.values::<T>(0)?;
        let pick = |at: &[usize]| x[index::offset(inputs.shape(0), &source(at))];
        Tensor::new(shape, index::map_indices(shape, pick))
    })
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
    fn name(&self) -> &'static str {
        "Transpose"
    }

    fn arity(&self) -> RangeInclusive<usize> {
        1..=1
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let x = inputs.shape(0);
        Type::new(inputs.dtype(0), self.order(x.len())?.iter().map(|&a| x[a]).collect::<Vec<_>>())
    }

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        let order = self.order(shape.len())?;
        rearrange(inputs, shape, |at| {
            let mut source = vec![0; at.len()];
            order.iter().zip(at).for_each(|(&axis, &i)| source[axis] = i);
            source
        })
    }
}

/// Joins its operands along this axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Concat(pub i64);

impl Operator for Concat {
    fn name(&self) -> &'static str {
        "Concat"
    }

    fn arity(&self) -> RangeInclusive<usize> {
        1..=usize::MAX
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

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        let axis = index::axis(self.0, shape.len())?;
        with_element!(inputs.dtype(0), T => {
            let mut y = Vec::new();
            for outer in 0..shape[..axis].iter().product() {
                for i in 0..inputs.0.len() {
                    let run: usize = inputs.shape(i)[axis..].iter().product();
                    y.extend_from_slice(&inputs.values::<T>(i)?[outer * run..][..run]);
                }
            }
            Tensor::new(shape, y)
        })
    }
}

/// Takes evenly spaced elements. The operands are the data, starts, ends, axes and steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slice {
    /// Whether the axes are among the operands. If not, they are the leading ones.
    pub has_axes: bool,
}

/// What a [`Slice`] takes from one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    /// The first position.
    pub start: usize,
    /// The distance to the next.
    pub step: isize,
    /// How many positions.
    pub count: usize,
}

impl Slice {
    /// What is taken from each axis.
    pub fn spans(&self, inputs: Operands) -> Result<Vec<Span>, Fault> {
        let (x, starts, ends) = (inputs.shape(0), inputs.integers(1)?, inputs.integers(2)?);
        let count = starts.len();
        let axes = if self.has_axes { inputs.integers(3)? } else { (0..count as i64).collect() };
        let last = 3 + usize::from(self.has_axes);
        let steps = if inputs.has(last) { inputs.integers(last)? } else { vec![1; count] };
        let fits = [&ends, &axes, &steps].iter().all(|list| list.len() == count);
        require!(fits, Shape, "starts, ends, axes and steps differ in length");
        require!(!steps.contains(&0), Value, "a step is 0");

        let mut spans: Vec<_> = x.iter().map(|&count| Span { start: 0, step: 1, count }).collect();
        for (i, axis) in index::axes(&axes, x.len())?.into_iter().enumerate() {
            let size = x[axis] as i64;
            if size == 0 {
                continue;
            }
            let step = steps[i].clamp(-size, size);
            let from_start = |at: i64| if at < 0 { at + size } else { at };
            let (start, end) = (from_start(starts[i]), from_start(ends[i]));
            let (start, end) = match step > 0 {
                true => (start.clamp(0, size), end.clamp(0, size)),
                false => (start.clamp(0, size - 1), end.clamp(-1, size - 1)),
            };
            let distance = ((end - start) * step.signum()).max(0) as usize;
            let count = distance.div_ceil(step.unsigned_abs() as usize);
            spans[axis] = Span { start: start as usize, step: step as isize, count };
        }
        Ok(spans)
    }
}

impl Operator for Slice {
    fn name(&self) -> &'static str {
        "Slice"
    }

    fn arity(&self) -> RangeInclusive<usize> {
        if self.has_axes { 4..=5 } else { 3..=4 }
    }

    fn shape_depends_on(&self, i: usize) -> bool {
        i > 0
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        Type::new(inputs.dtype(0), self.spans(inputs)?.iter().map(|s| s.count).collect::<Vec<_>>())
    }

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        let spans = self.spans(inputs)?;
        let place =
            |(span, &i): (&Span, &usize)| span.start.wrapping_add_signed(span.step * i as isize);
        rearrange(inputs, shape, |at| spans.iter().zip(at).map(place).collect())
    }
}

/// Picks the positions on this axis that the second operand lists.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gather(pub i64);

impl Gather {
    /// The axis, and the positions on it counted from its start.
    pub fn positions(&self, inputs: Operands) -> Result<(usize, Vec<usize>), Fault> {
        let axis = index::axis(self.0, inputs.shape(0).len())?;
        let size = inputs.shape(0)[axis] as i64;
        let resolve = |at: i64| {
            require!((-size..size).contains(&at), Value, "index {at} is outside an axis of {size}");
            Ok(at.rem_euclid(size) as usize)
        };
        Ok((axis, inputs.integers(1)?.into_iter().map(resolve).collect::<Result<_, _>>()?))
    }
}

impl Operator for Gather {
    fn name(&self) -> &'static str {
        "Gather"
    }

    fn arity(&self) -> RangeInclusive<usize> {
        2..=2
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let x = inputs.shape(0);
        let axis = index::axis(self.0, x.len())?;
        Type::new(inputs.dtype(0), [&x[..axis], inputs.shape(1), &x[axis + 1..]].concat())
    }

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        let (axis, positions) = self.positions(inputs)?;
        let end = axis + inputs.shape(1).len();
        rearrange(inputs, shape, |at| {
            let position = positions[index::offset(inputs.shape(1), &at[axis..end])];
            [&at[..axis], &[position], &at[end..]].concat()
        })
    }
}

/// Broadcasts the first operand against the shape that the second gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expand;

impl Operator for Expand {
    fn name(&self) -> &'static str {
        "Expand"
    }

    fn arity(&self) -> RangeInclusive<usize> {
        2..=2
    }

    fn shape_depends_on(&self, i: usize) -> bool {
        i == 1
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let sizes = inputs.integers(1)?;
        require!(sizes.iter().all(|&size| size >= 0), Value, "the shape {sizes:?} is negative");
        let sizes: Vec<_> = sizes.into_iter().map(|size| size as usize).collect();
        Type::new(inputs.dtype(0), index::broadcast(inputs.shape(0), &sizes)?)
    }

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        rearrange(inputs, shape, <[_]>::to_vec)
    }
}

/// Extends axes with a constant, or crops them where an amount is negative.
///
/// The operands are the data, the amounts (all those before, then all those after), and optionally
/// the constant and the axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pad {
    /// Whether the constant is among the operands. If not, it is zero.
    pub has_value: bool,
}

impl Pad {
    /// The amounts before and after each of `rank` axes.
    pub fn amounts(
        rank: usize,
        pads: &[i64],
        axes: Option<&[i64]>,
    ) -> Result<Vec<[i64; 2]>, Fault> {
        let axes = axes.map_or_else(|| Ok((0..rank).collect()), |axes| index::axes(axes, rank))?;
        require!(
            pads.len() == 2 * axes.len(),
            Shape,
            "pads {pads:?} do not suit {} axes",
            axes.len()
        );
        let mut amounts = vec![[0; 2]; rank];
        for (i, &axis) in axes.iter().enumerate() {
            amounts[axis] = [pads[i], pads[axes.len() + i]];
        }
        Ok(amounts)
    }

    /// The place of the axes among the operands.
    pub fn axes_operand(&self) -> usize {
        2 + usize::from(self.has_value)
    }

    /// The amounts before and after each axis of the operand.
    pub fn resolve(&self, inputs: Operands) -> Result<Vec<[i64; 2]>, Fault> {
        let at = self.axes_operand();
        let axes = inputs.has(at).then(|| inputs.integers(at)).transpose()?;
        Self::amounts(inputs.shape(0).len(), &inputs.integers(1)?, axes.as_deref())
    }
}

impl Operator for Pad {
    fn name(&self) -> &'static str {
        "Pad"
    }

    fn arity(&self) -> RangeInclusive<usize> {
        self.axes_operand()..=self.axes_operand() + 1
    }

    fn shape_depends_on(&self, i: usize) -> bool {
        i == 1 || i == self.axes_operand()
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        if self.has_value {
            inputs.expect(2, inputs.dtype(0))?;
            require!(inputs.0[2].ty.elements() == 1, Shape, "the constant must be one value");
        }
        let (x, amounts) = (inputs.shape(0), self.resolve(inputs)?);
        let size = |(&size, &[before, after]): (&usize, &[i64; 2])| {
            usize::try_from(i128::from(before) + size as i128 + i128::from(after)).ok()
        };
        let shape: Option<Vec<_>> = x.iter().zip(&amounts).map(size).collect();
        let misfit = || Fault::Shape(format!("pads {amounts:?} do not suit a shape of {x:?}"));
        Type::new(inputs.dtype(0), shape.ok_or_else(misfit)?)
    }

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        let amounts = self.resolve(inputs)?;
        let source = |at: &[usize]| {
            let mut axes = inputs.shape(0).iter().zip(&amounts).zip(at);
            axes.try_fold(0, |offset, ((&size, amounts), &i)| {
                let i = usize::try_from((i as i64).checked_sub(amounts[0])?).ok()?;
                (i < size).then(|| offset * size + i)
            })
        };
        with_element!(inputs.dtype(0), T => {
            let x = inputs.values::<T>(0)?;
            let fill = if self.has_value { inputs.values::<T>(2)?[0] } else { T::default() };
            Tensor::new(shape, index::map_indices(shape, |at| source(at).map_or(fill, |i| x[i])))
        })
    }
}
