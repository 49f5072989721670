//! The operators. Each has its attributes, its shape rule and its reference evaluation in one place.

mod conv;
mod elementwise;
mod matmul;
mod movement;
mod normalize;
mod pool;
mod shape;
mod window;

use std::ops::RangeInclusive;

pub use conv::{Conv, ConvTranspose};
pub use elementwise::{Activation, Binary, Cast};
pub use matmul::MatMul;
pub use movement::{Concat, Expand, Gather, Pad, Slice, Span, Transpose};
pub use normalize::{BatchNorm, Softmax};
pub use pool::{Pool, Reduce, ReduceAxes, Statistic};
pub use shape::{Reshape, Shape};
pub use window::{Axis, Padding, Window};

use crate::{DType, Element, Fault, Tensor, TensorView, Type};

/// What is known of an operand.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    /// Its type.
    pub ty: &'a Type,
    /// Its value, if that is known already.
    pub value: Option<TensorView<'a>>,
}

/// The operands of one node, whose number the verifier has checked.
#[derive(Clone, Copy, Debug)]
pub struct Operands<'a>(pub &'a [Operand<'a>]);

impl<'a> Operands<'a> {
    fn has(self, i: usize) -> bool {
        i < self.0.len()
    }

    fn dtype(self, i: usize) -> DType {
        self.0[i].ty.dtype
    }

    fn shape(self, i: usize) -> &'a [usize] {
        &self.0[i].ty.shape
    }

    fn value(self, i: usize) -> Result<TensorView<'a>, Fault> {
        let unknown = || Fault::Structure(format!("input {i} is needed before the model runs"));
        self.0[i].value.ok_or_else(unknown)
    }

    fn values<T: Element>(self, i: usize) -> Result<&'a [T], Fault> {
        self.value(i)?.values()
    }

    fn integers(self, i: usize) -> Result<Vec<i64>, Fault> {
        self.value(i)?.integers()
    }

    fn expect(self, i: usize, expected: DType) -> Result<(), Fault> {
        let found = self.dtype(i);
        if found == expected { Ok(()) } else { Err(Fault::ElementType { expected, found }) }
    }

    fn expect_all(self, expected: DType) -> Result<(), Fault> {
        (0..self.0.len()).try_for_each(|i| self.expect(i, expected))
    }
}

/// What every operator defines.
pub trait Operator {
    /// The name to use in messages.
    fn name(&self) -> &'static str;

    /// How many operands it takes.
    fn arity(&self) -> RangeInclusive<usize>;

    /// Whether the value of operand `i`, and not only its type, decides the result's shape.
    fn shape_depends_on(&self, _i: usize) -> bool {
        false
    }

    /// False if the operands' types alone give the result.
    fn reads_values(&self) -> bool {
        true
    }

    /// Checks the operands and gives the result's type.
    fn infer(&self, inputs: Operands) -> Result<Type, Fault>;

    /// The reference result, for operands that `infer` has accepted and found `shape` for.
    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault>;
}

macro_rules! operators {
    ($($name:ident),*) => {
        /// What a node does.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Op {
            /// A tensor that the caller feeds.
            Input,
            /// A tensor that is part of the model.
            Constant(Tensor),
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name)),*
        }

        impl Op {
            /// The operator, unless this is an input or a constant.
            pub fn operator(&self) -> Option<&dyn Operator> {
                match self {
                    Self::Input | Self::Constant(_) => None,
                    $(Self::$name(operator) => Some(operator)),*
                }
            }
        }

        $(impl From<$name> for Op {
            fn from(operator: $name) -> Self {
                Self::$name(operator)
            }
        })*
    };
}
operators! {
    Activation, BatchNorm, Binary, Cast, Concat, Conv, ConvTranspose, Expand, Gather, MatMul, Pad,
    Pool, Reduce, Reshape, Shape, Slice, Softmax, Transpose
}

impl Op {
    /// The name to use in messages.
    pub fn name(&self) -> &'static str {
        match self.operator() {
            Some(operator) => operator.name(),
            None if *self == Self::Input => "Input",
            None => "Constant",
        }
    }

    /// False if the operands' types alone give the result.
    pub fn reads_values(&self) -> bool {
        self.operator().is_some_and(Operator::reads_values)
    }

    pub(crate) fn arity(&self) -> RangeInclusive<usize> {
        self.operator().map_or(0..=0, Operator::arity)
    }
}
