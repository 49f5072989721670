//! Epilogues: the element-wise operations that a kernel applies to its values before it stores them.

use std::slice;

use fewmul_ir::ops::{Activation, Binary};

use crate::view::View;

/// A post-op: one operation of an epilogue, which replaces the running value. `T` is an operand: as a
/// rule a view with the shape of the values, in which strides of zero broadcast.
#[derive(Clone, Debug)]
pub enum PostOp<T = View> {
    /// A function of the value alone.
    Activation(Activation),
    /// A function of the value and an operand. True is 1 and false is 0.
    Binary {
        /// The function.
        op: Binary,
        /// Whether the running value is its second argument.
        swapped: bool,
        /// The other argument.
        operand: T,
    },
    /// Times the first operand plus the second, with one rounding.
    MulAdd([T; 2]),
    /// Keeps the value where the first operand is true, and takes the second elsewhere.
    Select([T; 2]),
    /// A clamp to these bounds that turns NaN into the lower, as an integer type needs.
    Saturate([f32; 2]),
    /// Gives -1, 0 or +1. The operands are the low and the high bound of a threshold, and the sign
    /// from the higher one on.
    Threshold([T; 3]),
}

impl<T> PostOp<T> {
    /// `op` of the running value and `operand`, in that order.
    pub fn binary(op: Binary, operand: T) -> Self {
        Self::Binary { op, swapped: false, operand }
    }

    /// Its operands, in order.
    pub fn operands(&mut self) -> &mut [T] {
        match self {
            Self::Activation(_) | Self::Saturate(_) => &mut [],
            Self::Binary { operand, .. } => slice::from_mut(operand),
            Self::MulAdd(operands) | Self::Select(operands) => operands,
            Self::Threshold(operands) => operands,
        }
    }

    /// The same operation, with `convert` applied to each operand in order.
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> PostOp<U> {
        match self {
            Self::Activation(activation) => PostOp::Activation(activation),
            Self::Binary { op, swapped, operand } => {
                PostOp::Binary { op, swapped, operand: convert(operand) }
            }
            Self::MulAdd(operands) => PostOp::MulAdd(operands.map(convert)),
            Self::Select(operands) => PostOp::Select(operands.map(convert)),
            Self::Saturate(bounds) => PostOp::Saturate(bounds),
            Self::Threshold(operands) => PostOp::Threshold(operands.map(convert)),
        }
    }
}

/// Replaces each operand of `epilogue` by what `change` makes of it, in order.
pub fn change_operands(epilogue: &mut [PostOp], mut change: impl FnMut(&View) -> View) {
    epilogue.iter_mut().flat_map(PostOp::operands).for_each(|view| *view = change(view));
}
