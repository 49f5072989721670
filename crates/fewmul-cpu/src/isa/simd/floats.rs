//! The arithmetic on a vector of floats that every ISA offers.

use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

/// A vector of floats, with no other bytes. Like an ISA value, it exists only where its instructions do.
///
/// Methods work lane by lane and mean what those of `f32` do, unless they say otherwise.
pub trait Floats:
    Copy
    + Neg<Output = Self>
    + AddAssign
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Add<f32, Output = Self>
    + Sub<f32, Output = Self>
    + Mul<f32, Output = Self>
    + Div<f32, Output = Self>
{
    const LEN: usize;
    type Mask: Mask<Self>;

    /// Another vector of this kind, with `value` in every lane.
    fn filled(self, value: f32) -> Self;
    fn as_slice(&self) -> &[f32];
    fn as_mut_slice(&mut self) -> &mut [f32];

    /// It rounds once only where the ISA has such an instruction.
    fn mul_add(self, factor: impl Operand<Self>, addend: impl Operand<Self>) -> Self;
    /// ISAs differ on NaN. See [`Simd::maximum`](super::Simd::maximum).
    fn max(self, other: Self) -> Self;
    /// ISAs differ on NaN here too.
    fn min(self, other: Self) -> Self;
    fn copysign(self, sign: Self) -> Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    fn ceil(self) -> Self;
    fn round_ties_even(self) -> Self;

    fn simd_eq(self, other: impl Operand<Self>) -> Self::Mask;
    fn simd_lt(self, other: impl Operand<Self>) -> Self::Mask;
    fn simd_le(self, other: impl Operand<Self>) -> Self::Mask;
    fn simd_gt(self, other: impl Operand<Self>) -> Self::Mask;
    fn simd_ge(self, other: impl Operand<Self>) -> Self::Mask;
    fn is_nan(self) -> Self::Mask;

    /// A lane of each in turn: the first halves, and then the second.
    fn interleave(self, other: Self) -> (Self, Self);
    fn reduce_sum(self) -> f32;
    /// No lane may be NaN.
    fn reduce_max(self) -> f32;
}

/// The lanes of a `V` in which a comparison holds.
pub trait Mask<V>: Copy {
    fn select(self, chosen: V, otherwise: V) -> V;
    fn any_true(self) -> bool;
    /// The first lane is the lowest bit.
    fn to_bitmask(self) -> u32;
}

/// A vector, or a number for all its lanes.
pub trait Operand<V> {
    fn like(self, vector: V) -> V;
}

impl<V: Floats> Operand<V> for V {
    #[inline(always)]
    fn like(self, _: V) -> V {
        self
    }
}

impl<V: Floats> Operand<V> for f32 {
    #[inline(always)]
    fn like(self, vector: V) -> V {
        vector.filled(self)
    }
}
