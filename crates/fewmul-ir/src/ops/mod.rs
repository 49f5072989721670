//! The operators. Each has its attributes, its shape rule and its reference evaluation in one place.

mod activation;
mod arithmetic;
mod boxes;
mod check;
mod collection;
mod conv;
mod fourier;
mod gather;
mod generate;
mod integer;
mod matmul;
mod movement;
mod normalize;
mod pad;
mod pool;
mod product;
mod qlinear;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod sample;
mod search;
mod shape;
mod shuffle;
mod slice;
mod threshold;
mod window;

use std::ops::RangeInclusive;

pub use activation::Activation;
pub use arithmetic::{Binary, Cast, Where};
pub use boxes::NonMaxSuppression;
pub use check::Check;
pub use collection::{Collection, join};
pub use conv::{Conv, ConvTranspose};
pub use fourier::Fourier;
pub use gather::{Addressing, Gather, Pick, Scatter};
pub use generate::{Dropout, Expand, Range};
pub use integer::{
    Addend, Arithmetic, FixedPointScale, Integer, IntegerAvgPool, IntegerConv, IntegerProduct,
    OutputStage, Table, round_to_even,
};
pub use matmul::MatMul;
pub use movement::{Concat, Transpose};
pub use normalize::{BatchNorm, LocalResponse, Softmax, Standardize};
pub use pad::{Edge, Pad};
pub use pool::{MaxPoolIndices, MaxUnpool, Pool};
pub use product::{IntegerSums, Product};
pub use qlinear::{Combination, QLinear, QLinearLayer, QLinearMean, Rescaling};
pub use quantize::{Dequantize, Granularity, Quantize};
pub use random::{Distribution, Generator, Random};
pub use recurrent::{Cell, Recurrent};
pub use reduce::{CumSum, Reduce, ReduceAxes, Statistic};
pub use resize::{Aspect, Coordinates, Interpolation, Resize, Rounding, Sampling};
pub use sample::{GridSample, Neighbours, RoiAlign};
pub use search::{ArgMax, NonZero, TopK, Unique};
pub use shape::{Reshape, Shape};
pub use shuffle::{Pattern, Shuffle};
pub use slice::{Slice, Span, Split};
pub use threshold::{Threshold, ThresholdBounds};
pub use window::{Axis, Padding, Window};

use crate::{DType, Element, Fault, Scalar, Tensor, TensorView, Type, error::require};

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
    /// Calls `f` on operands whose values are all known.
    pub fn with_values<T>(values: &[TensorView], f: impl FnOnce(Operands) -> T) -> T {
        let types = Vec::from_iter(values.iter().map(|&value| Type::from(value)));
        let known = types.iter().zip(values).map(|(ty, &value)| Operand { ty, value: Some(value) });
        f(Operands(&Vec::from_iter(known)))
    }

    fn has(self, i: usize) -> bool {
        i < self.0.len()
    }

    /// Whether an optional operand is there. An empty tensor stands for one that is left out.
    pub fn given(self, i: usize) -> bool {
        self.has(i) && self.0[i].ty.elements() > 0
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

    /// An operand that has one element.
    fn scalar(self, i: usize) -> Result<Scalar, Fault> {
        let ty = self.0[i].ty;
        require!(ty.elements() == 1, Shape, "input {i} must be one value, not {ty}");
        Ok(self.value(i)?.get(0))
    }

    /// The sizes of an operand that has `N` axes.
    fn sizes<const N: usize>(self, i: usize) -> Result<[usize; N], Fault> {
        let ty = self.0[i].ty;
        let wrong_rank = |_| Fault::Shape(format!("input {i} must have {N} axes, but is {ty}"));
        self.shape(i).try_into().map_err(wrong_rank)
    }

    fn expect_shape(self, i: usize, shape: &[usize]) -> Result<(), Fault> {
        let found = self.shape(i);
        require!(found == shape, Shape, "input {i} must have shape {shape:?}, not {found:?}");
        Ok(())
    }

    fn expect_float(self, i: usize) -> Result<(), Fault> {
        if self.dtype(i).is_float() { Ok(()) } else { self.expect(i, DType::F32) }
    }

    fn expect(self, i: usize, expected: DType) -> Result<(), Fault> {
        let found = self.dtype(i);
        if found == expected { Ok(()) } else { Err(Fault::ElementType { expected, found }) }
    }

    fn expect_all(self, expected: DType) -> Result<(), Fault> {
        (0..self.0.len()).try_for_each(|i| self.expect(i, expected))
    }
}

/// What is known of an operator before any of its operands is.
pub struct Signature {
    /// The name to use in messages.
    pub name: &'static str,
    /// How many operands it takes.
    pub arity: RangeInclusive<usize>,
    /// The operands whose values, and not only their types, decide the result's shape.
    pub shape_operands: &'static [usize],
    /// An operand whose value is never read, since only its type matters.
    pub type_operand: Option<usize>,
    /// Whether the result's size is found by going through the data, and so changes with each run.
    /// Its inferred type then has 0 for a size that is not known, and `evaluate` has the last word.
    pub is_sized_by_data: bool,
    /// Whether it is no function from tensors to a tensor, so that no plan can hold it.
    pub runs_between_plans: bool,
}

impl Signature {
    pub(crate) fn new(name: &'static str, arity: RangeInclusive<usize>) -> Self {
        Self {
            name,
            arity,
            shape_operands: &[],
            type_operand: None,
            is_sized_by_data: false,
            runs_between_plans: false,
        }
    }

    fn shaped_by(self, shape_operands: &'static [usize]) -> Self {
        Self { shape_operands, ..self }
    }

    fn type_only(self, operand: usize) -> Self {
        Self { type_operand: Some(operand), ..self }
    }

    fn sized_by_data(self) -> Self {
        Self { is_sized_by_data: true, ..self }
    }
}

/// What every operator defines.
pub trait Operator {
    /// Its name, and the roles of its operands.
    fn signature(&self) -> Signature;

    /// The name to use in messages.
    fn name(&self) -> &'static str {
        self.signature().name
    }

    /// Refuses attributes that no operands could make valid, and that `infer` relies on.
    fn check_attributes(&self) -> Result<(), Fault> {
        Ok(())
    }

    /// Checks the operands and gives the result's type.
    fn infer(&self, inputs: Operands) -> Result<Type, Fault>;

    /// The reference result, for operands that `infer` has accepted and found `ty` for. It is not empty.
    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault>;
}

/// Implements [`Operator`] for one that [runs between plans](Signature::runs_between_plans), given a
/// function from it to its signature.
macro_rules! between_plans {
    ($name:ident, $signature:expr) => {
        impl $crate::ops::Operator for $name {
            fn signature(&self) -> Signature {
                let signature: fn(&Self) -> Signature = $signature;
                Signature { runs_between_plans: true, ..signature(self) }
            }

            fn infer(&self, _: $crate::ops::Operands) -> Result<$crate::Type, $crate::Fault> {
                Err($crate::Fault::Structure("it has to be a stage of its own".to_owned()))
            }

            fn evaluate(
                &self,
                inputs: $crate::ops::Operands,
                _: &$crate::Type,
            ) -> Result<$crate::Tensor, $crate::Fault> {
                self.infer(inputs).map(|ty| unreachable!("it has no type, but gave {ty}"))
            }
        }
    };
}
pub(crate) use between_plans;
