//! Operators that take a part of each axis.

use super::{Operands, Operator, Signature};
use crate::{Fault, Tensor, TensorView, Type, error::require, index};

/// Takes evenly spaced elements. The operands are the data, starts, ends, axes and steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slice;

/// What a [`Slice`] takes from one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    /// The first position.
    pub start: usize,
    /// The distance from one position to the next.
    pub step: isize,
    /// The number of positions.
    pub count: usize,
}

impl Span {
    fn whole(shape: &[usize]) -> Vec<Self> {
        shape.iter().map(|&count| Self { start: 0, step: 1, count }).collect()
    }
}

impl Slice {
    /// What is taken from each axis.
    pub fn spans(&self, inputs: Operands) -> Result<Vec<Span>, Fault> {
        let (x, starts, ends) = (inputs.shape(0), inputs.integers(1)?, inputs.integers(2)?);
        let count = starts.len();
        let axes = if inputs.given(3) { inputs.integers(3)? } else { (0..count as i64).collect() };
        let steps = if inputs.given(4) { inputs.integers(4)? } else { vec![1; count] };
        let fits = [&ends, &axes, &steps].iter().all(|list| list.len() == count);
        require!(fits, Shape, "starts, ends, axes and steps differ in length");
        require!(!steps.contains(&0), Value, "a step is 0");

        let mut spans = Span::whole(x);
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
    fn signature(&self) -> Signature {
        Signature::new("Slice", 3..=5).shaped_by(&[1, 2, 3, 4])
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        spanned_type(inputs, &self.spans(inputs)?)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        take_spans(inputs.value(0)?, &self.spans(inputs)?, &ty.shape)
    }
}

/// One of the parts of an axis. A second operand may list their sizes; otherwise they are equal, but
/// for a smaller last one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Split {
    /// The axis that is split.
    pub axis: i64,
    /// Which of the parts this is, from 0.
    pub index: usize,
    /// How many parts there are.
    pub parts: usize,
}

impl Split {
    /// What is taken from each axis.
    pub fn spans(&self, inputs: Operands) -> Result<Vec<Span>, Fault> {
        let mut spans = Span::whole(inputs.shape(0));
        let span = &mut spans[index::axis(self.axis, inputs.shape(0).len())?];
        let (size, parts) = (span.count, self.parts);
        let (start, end) = if inputs.given(1) {
            let sizes = super::generate::sizes(inputs, 1)?;
            let total = sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size));
            let fits = sizes.len() == parts && total == Some(size);
            require!(
                fits,
                Shape,
                "an axis of {size} does not split into the {parts} parts {sizes:?}"
            );
            (sizes[..self.index].iter().sum(), sizes[..=self.index].iter().sum())
        } else {
            let each = size.div_ceil(self.parts);
            (size.min(each * self.index), size.min(each * (self.index + 1)))
        };
        (span.start, span.count) = (start, end - start);
        Ok(spans)
    }
}

impl Operator for Split {
    fn signature(&self) -> Signature {
        Signature::new("Split", 1..=2).shaped_by(&[1])
    }

    fn check_attributes(&self) -> Result<(), Fault> {
        let fits = self.index < self.parts && self.parts <= Tensor::MAX_ELEMENTS;
        require!(fits, Value, "there is no part {} of {}", self.index, self.parts);
        Ok(())
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        spanned_type(inputs, &self.spans(inputs)?)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        take_spans(inputs.value(0)?, &self.spans(inputs)?, &ty.shape)
    }
}

fn spanned_type(inputs: Operands, spans: &[Span]) -> Result<Type, Fault> {
    Type::new(inputs.dtype(0), Vec::from_iter(spans.iter().map(|span| span.count)))
}

/// Takes one span from each axis.
fn take_spans(x: TensorView, spans: &[Span], shape: &[usize]) -> Result<Tensor, Fault> {
    let axes = || spans.iter().zip(index::strides(x.shape()));
    let strides = axes().map(|(span, stride)| span.step * stride as isize).collect();
    let start = axes().map(|(span, stride)| span.start * stride).sum();
    x.take(shape, &mut index::walk(shape, strides, start))
}
