//! Padding and cropping.

use super::{Operands, Operator, Signature};
use crate::{Fault, Scalar, Tensor, Type, error::require, index};

/// What lies beyond the end of an axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edge {
    /// A constant.
    Constant,
    /// The last element, again and again.
    Repeat,
    /// The mirror image.
    Reflect,
    /// The other end.
    Wrap,
}

impl Edge {
    /// The element that stands at `position` of an axis of `size`, unless it is the constant.
    #[inline]
    pub(super) fn source(self, position: i64, size: usize) -> Option<usize> {
        let last = size as i64 - 1;
        let source = match self {
            _ if size == 0 => return None,
            Self::Constant => Some(position).filter(|at| (0..=last).contains(at))?,
            Self::Repeat => position.clamp(0, last),
            Self::Reflect => last - (position.rem_euclid((2 * last).max(1)) - last).abs(),
            Self::Wrap => position.rem_euclid(last + 1),
        };
        Some(source as usize)
    }
}

/// Extends axes, or crops them where an amount is negative.
///
/// The operands are the data, the amounts (all those before, then all those after), and optionally
/// the constant and the axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pad(pub Edge);

impl Pad {
    /// The amounts before and after each of `rank` axes.
    pub fn amounts(rank: usize, pads: &[i64], axes: &[i64]) -> Result<Vec<[i64; 2]>, Fault> {
        let axes = if axes.is_empty() { (0..rank).collect() } else { index::axes(axes, rank)? };
        let fits = pads.len() == 2 * axes.len();
        require!(fits, Shape, "{} pads do not suit {} axes", pads.len(), axes.len());
        let fits = pads.iter().all(|pad| pad.unsigned_abs() <= Tensor::MAX_ELEMENTS as u64);
        require!(fits, Value, "the pads {pads:?} are too large");
        let mut amounts = vec![[0; 2]; rank];
        for (i, &axis) in axes.iter().enumerate() {
            amounts[axis] = [pads[i], pads[axes.len() + i]];
        }
        Ok(amounts)
    }

    /// The amounts before and after each axis of the operand.
    pub fn resolve(&self, inputs: Operands) -> Result<Vec<[i64; 2]>, Fault> {
        let axes = if inputs.given(3) { inputs.integers(3)? } else { Vec::new() };
        Self::amounts(inputs.shape(0).len(), &inputs.integers(1)?, &axes)
    }

    /// For each position of a padded axis, where it comes from. Cropping comes before extending.
    pub fn sources(&self, size: usize, [before, after]: [i64; 2]) -> Vec<Option<usize>> {
        let cut = (-before).max(0);
        let kept = (size as i64 - cut + after.min(0)).max(0) as usize;
        let source = |i: i64| Some(self.0.source(i - before.max(0), kept)? + cut as usize);
        (0..before + size as i64 + after).map(source).collect()
    }
}

impl Operator for Pad {
    fn signature(&self) -> Signature {
        Signature::new("Pad", 2..=4).shaped_by(&[1, 3])
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        if inputs.given(2) {
            require!(inputs.0[2].ty.elements() == 1, Shape, "the constant must be one value");
        }
        let (x, amounts) = (inputs.shape(0), self.resolve(inputs)?);
        let size = |(&size, &[before, after]): (&usize, &[i64; 2])| {
            let has_source = self.0 == Edge::Constant
                || before.max(after) <= 0
                || size as i64 + before.min(0) + after.min(0) > 0;
            usize::try_from(before + size as i64 + after).ok().filter(|_| has_source)
        };
        let shape: Option<Vec<_>> = x.iter().zip(&amounts).map(size).collect();
        let mismatch = || Fault::Shape(format!("pads {amounts:?} do not suit a shape of {x:?}"));
        Type::new(inputs.dtype(0), shape.ok_or_else(mismatch)?)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let x = inputs.value(0)?;
        let fill = if inputs.given(2) { inputs.scalar(2)? } else { Scalar::Integer(0) };
        let sources =
            x.shape().iter().zip(self.resolve(inputs)?).map(|(&n, pads)| self.sources(n, pads));
        let axes: Vec<_> = sources.zip(index::strides(x.shape())).collect();
        let element = |mut i: usize| {
            let offset = axes.iter().rev().try_fold(0, |offset, (sources, stride)| {
                let source = sources[i % sources.len()];
                i /= sources.len();
                Some(offset + source? * stride)
            });
            offset.map_or(fill, |at| x.get(at))
        };
        ty.collect((0..ty.elements()).map(element))
    }
}
