//! Tensors in memory that the caller owns.

use fewmul_cpu::training::Placement;
use fewmul_ir::{DType, Fault, Type, index};

use crate::Error;

/// An order of the axes `[N, C, ...]` in memory, without gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// The last axis innermost.
    RowMajor,
    /// The second axis innermost. The kernels work in this layout, and copy feature maps that have another.
    ChannelsLast,
}

impl Layout {
    /// The floats from one index to the next, on each axis.
    pub fn strides(self, shape: &[usize]) -> Vec<isize> {
        let is_turned = self == Self::ChannelsLast && shape.len() > 2;
        let mut stored = shape.to_vec();
        if is_turned {
            stored[1..].rotate_left(1);
        }
        let mut strides = Vec::from_iter(index::strides(&stored).into_iter().map(|s| s as isize));
        if is_turned {
            strides[1..].rotate_right(1);
        }
        strides
    }
}

/// An fp32 tensor to read, with any strides.
#[derive(Clone, Debug)]
pub struct Array<'a> {
    pub(crate) values: &'a [f32],
    pub(crate) placement: Placement,
}

impl<'a> Array<'a> {
    /// A tensor that fills `values`.
    pub fn new(values: &'a [f32], shape: &[usize], layout: Layout) -> Result<Self, Error> {
        check_length(values.len(), shape)?;
        Self::strided(values, shape, &layout.strides(shape), 0)
    }

    /// A tensor whose first element is `values[offset]`. The strides count floats, and may be negative or 0.
    pub fn strided(
        values: &'a [f32],
        shape: &[usize],
        strides: &[isize],
        offset: usize,
    ) -> Result<Self, Error> {
        let (ty, count) = (Type::new(DType::F32, shape)?, values.len());
        let axes = || shape.iter().zip(strides);
        let reaches = || axes().map(|(&size, &stride)| (size as i128 - 1) * stride as i128);
        let lowest = offset as i128 + reaches().map(|reach| reach.min(0)).sum::<i128>();
        let highest = offset as i128 + reaches().map(|reach| reach.max(0)).sum::<i128>();
        let is_outside = ty.elements() > 0 && (lowest < 0 || highest >= count as i128);
        if strides.len() != shape.len() || is_outside {
            let problem = format!(
                "{ty} with strides {strides:?} from {offset} does not lie within {count} values"
            );
            return Err(Fault::Shape(problem).into());
        }
        // The stride of an axis of one element is arbitrary, and should not make another plan.
        let strides = axes().map(|(&size, &stride)| if size > 1 { stride } else { 0 }).collect();
        Ok(Self { values, placement: Placement { shape: shape.to_vec(), strides, offset } })
    }

    /// The sizes of its axes.
    pub fn shape(&self) -> &[usize] {
        &self.placement.shape
    }
}

/// The memory for a result. What it holds beforehand does not matter.
#[derive(Debug)]
pub struct Target<'a> {
    pub(crate) values: &'a mut [f32],
    pub(crate) shape: Vec<usize>,
    pub(crate) layout: Layout,
}

impl<'a> Target<'a> {
    /// A tensor that fills `values`.
    pub fn new(values: &'a mut [f32], shape: &[usize], layout: Layout) -> Result<Self, Error> {
        check_length(values.len(), shape)?;
        Ok(Self { values, shape: shape.to_vec(), layout })
    }
}

fn check_length(length: usize, shape: &[usize]) -> Result<(), Fault> {
    let ty = Type::new(DType::F32, shape)?;
    let mismatch = || Fault::Shape(format!("{ty} does not have {length} values"));
    if ty.elements() == length { Ok(()) } else { Err(mismatch()) }
}
