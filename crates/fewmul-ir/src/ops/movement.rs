//! Operators that move elements without changing them.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{Operands, Operator};
use crate::{Fault, Tensor, TensorView, Type, error::require, index, with_element};

/// The offsets of the elements of `shape`, in row-major order of its axes taken in `order`.
pub(super) fn permuted_offsets(
    shape: &[usize],
    order: &[usize],
) -> impl Iterator<Item = usize> + use<> {
    let strides = index::strides(shape);
    let sizes: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
    index::walk(&sizes, order.iter().map(|&axis| strides[axis] as isize).collect(), 0)
}

/// Takes one span from each axis.
fn take_spans(x: TensorView, spans: &[Span], shape: &[usize]) -> Result<Tensor, Fault> {
    let axes = || spans.iter().zip(index::strides(x.shape()));
    let strides = axes().map(|(span, stride)| span.step * stride as isize).collect();
    x.take(
        shape,
        &mut index::walk(shape, strides, axes().map(|(span, stride)| span.start * stride).sum()),
    )
}

/// Reorders the axes. Without a list, it reverses them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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

    fn evaluate(&self, inputs: Operands, Type { shape, .. }: &Type) -> Result<Tensor, Fault> {
        let axis = index::axis(self.0, shape.len())?;
        with_element!(inputs.dtype(0), T => {
            let mut y = Vec::new();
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

/// Takes evenly spaced elements. The operands are the data, starts, ends, axes and steps.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice;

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
    fn name(&self) -> &'static str {
        "Slice"
    }

    fn arity(&self) -> RangeInclusive<usize> {
        3..=5
    }

    fn shape_depends_on(&self, i: usize) -> bool {
        i > 0
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        Type::new(inputs.dtype(0), self.spans(inputs)?.iter().map(|s| s.count).collect::<Vec<_>>())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        take_spans(inputs.value(0)?, &self.spans(inputs)?, &ty.shape)
    }
}

/// One of the parts of an axis. A second operand may list their sizes; otherwise they are equal, but
/// for a smaller last one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Split {
    /// The axis.
    pub axis: i64,
    /// Which part.
    pub index: usize,
    /// How many parts there are.
    pub parts: usize,
}

impl Split {
    /// What is taken from each axis.
    pub fn spans(&self, inputs: Operands) -> Result<Vec<Span>, Fault> {
        let mut spans = Span::whole(inputs.shape(0));
        let span = &mut spans[index::axis(self.axis, inputs.shape(0).len())?];
        let size = span.count;
        let (start, end) = if inputs.given(1) {
            let sizes = super::generate::sizes(inputs, 1)?;
            let total = sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size));
            let fits = sizes.len() == self.parts && total == Some(size);
            require!(
                fits,
                Shape,
                "an axis of {size} does not split into the {} parts {sizes:?}",
                self.parts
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
    fn name(&self) -> &'static str {
        "Split"
    }

    fn arity(&self) -> RangeInclusive<usize> {
        1..=2
    }

    fn shape_depends_on(&self, i: usize) -> bool {
        i == 1
    }

    fn check_attributes(&self) -> Result<(), Fault> {
        let fits = self.index < self.parts && self.parts <= Tensor::MAX_ELEMENTS;
        require!(fits, Value, "there is no part {} of {}", self.index, self.parts);
        Ok(())
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        Type::new(inputs.dtype(0), self.spans(inputs)?.iter().map(|s| s.count).collect::<Vec<_>>())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        take_spans(inputs.value(0)?, &self.spans(inputs)?, &ty.shape)
    }
}

/// Operators that split axes, reorder or repeat them, and join them again.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Shuffle {
    /// Spreads channels over blocks of pixels, or gathers them from there.
    Blocks {
        /// A block's side.
        side: usize,
        /// Whether this is DepthToSpace rather than SpaceToDepth.
        to_space: bool,
        /// Whether a block's values are in neighbouring channels: ONNX's CRD.
        adjacent: bool,
    },
    /// Repeats each axis as often as the second operand says.
    Tile,
}

/// What a [`Shuffle`] does: reshape to `split`, transpose by `order`, broadcast to `spread`, and
/// reshape to `joined`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Pattern {
    pub split: Vec<usize>,
    pub order: Vec<usize>,
    pub spread: Vec<usize>,
    pub joined: Vec<usize>,
}

impl Shuffle {
    /// The steps for these operands.
    pub fn pattern(&self, inputs: Operands) -> Result<Pattern, Fault> {
        let Self::Blocks { side, to_space, adjacent } = *self else {
            let (x, repeats) = (inputs.shape(0), super::generate::sizes(inputs, 1)?);
            require!(repeats.len() == x.len(), Shape, "the repeats {repeats:?} do not suit {x:?}");
            return Ok(Pattern {
                split: x.iter().flat_map(|&size| [1, size]).collect(),
                order: (0..2 * x.len()).collect(),
                spread: repeats
                    .iter()
                    .zip(x)
                    .flat_map(|(&repeats, &size)| [repeats, size])
                    .collect(),
                joined: repeats
                    .iter()
                    .zip(x)
                    .map(|(repeats, &size)| repeats.saturating_mul(size))
                    .collect(),
            });
        };
        let [n, c, h, w] = inputs.sizes(0)?;
        let area = side.saturating_mul(side);
        let divides = if to_space {
            c.is_multiple_of(area)
        } else {
            h.is_multiple_of(side) && w.is_multiple_of(side)
        };
        let fits = (1..1 << 16).contains(&side) && divides;
        require!(fits, Shape, "blocks of {side} do not suit a shape of {:?}", inputs.shape(0));
        let (split, order, joined) = match (to_space, adjacent) {
            (true, true) => (
                [n, c / area, side, side, h, w],
                [0, 1, 4, 2, 5, 3],
                [n, c / area, h * side, w * side],
            ),
            (true, false) => (
                [n, side, side, c / area, h, w],
                [0, 3, 4, 1, 5, 2],
                [n, c / area, h * side, w * side],
            ),
            (false, _) => {
                let order = if adjacent { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
                ([n, c, h / side, side, w / side, side], order, [n, c * area, h / side, w / side])
            }
        };
        let spread = order.map(|axis| split[axis]).to_vec();
        Ok(Pattern {
            split: split.to_vec(),
            order: order.to_vec(),
            spread,
            joined: joined.to_vec(),
        })
    }
}

impl Operator for Shuffle {
    fn name(&self) -> &'static str {
        match self {
            Self::Blocks { to_space: true, .. } => "DepthToSpace",
            Self::Blocks { .. } => "SpaceToDepth",
            Self::Tile => "Tile",
        }
    }

    fn arity(&self) -> RangeInclusive<usize> {
        if *self == Self::Tile { 2..=2 } else { 1..=1 }
    }

    fn shape_depends_on(&self, i: usize) -> bool {
        i == 1
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        Type::new(inputs.dtype(0), self.pattern(inputs)?.joined)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let Pattern { split, order, spread, .. } = self.pattern(inputs)?;
        let strides = index::strides(&split);
        let strides =
            order.iter().map(|&axis| if split[axis] == 1 { 0 } else { strides[axis] as isize });
        inputs.value(0)?.take(&ty.shape, &mut index::walk(&spread, strides.collect(), 0))
    }
}
