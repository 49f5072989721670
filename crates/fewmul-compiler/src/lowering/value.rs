//! How a tensor lies in buffers.

use std::slice;

use crate::view::View;

/// A node's result, as a step has stored it.
#[derive(Clone, Debug)]
pub enum Value {
    /// One element of its buffer for each of the tensor's.
    Strided(View),
    /// One or two bits for each element.
    Bits(Bits),
}

impl Value {
    /// The memory that it takes.
    pub fn views(&self) -> &[View] {
        match self {
            Self::Strided(view) => slice::from_ref(view),
            Self::Bits(bits) => &bits.planes,
        }
    }
}

/// A tensor of signs, packed into `u32` words. The order of the bits is the back end's own.
#[derive(Clone, Debug)]
pub struct Bits {
    /// Flat views. The first says whether each value is positive. If zeros may occur, a second says
    /// whether it is not negative.
    pub planes: Vec<View>,
    /// `[N, C, ...]`. The tensor may have another shape with the same elements in the same order.
    pub shape: Vec<usize>,
    /// What a positive value stands for.
    pub magnitude: f32,
}

impl Bits {
    /// The channels, which are the second axis.
    pub fn channels(&self) -> usize {
        self.shape[1]
    }

    /// The positions on all the other axes together.
    pub fn pixels(&self) -> usize {
        self.shape.iter().product::<usize>() / self.channels()
    }

    /// Whether it has a second plane, which tells zeros from negative values.
    pub fn may_have_zeros(&self) -> bool {
        self.planes.len() > 1
    }
}
