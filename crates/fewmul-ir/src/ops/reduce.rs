//! Statistics over whole axes.

use super::{Binary, Operands, Operator, Signature};
use crate::{
    DType, Fault, Scalar, Tensor, Type, index,
    interrupt::{self, Throttle},
};

/// What a group of values is reduced to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Statistic {
    /// The largest, or NaN if there is one.
    Max,
    /// The smallest, or NaN if there is one.
    Min,
    /// The sum.
    Sum,
    /// The mean.
    Mean,
    /// The product.
    Product,
    /// The logarithm of the sum of the exponentials.
    LogSumExp,
}

impl Statistic {
    pub(super) fn of(
        self,
        dtype: DType,
        values: impl Iterator<Item = Scalar>,
        count: usize,
    ) -> Scalar {
        let values = interrupt::until_stopped(values);
        let [least, greatest] = match dtype.range() {
            // The nearest floats to the ends of the 64-bit types lie outside them.
            _ if dtype == DType::I64 => [i64::MIN, i64::MAX].map(|end| Scalar::Integer(end.into())),
            _ if dtype == DType::U64 => [0, u64::MAX].map(|end| Scalar::Integer(end.into())),
            range => range.map(Scalar::Float),
        };
        let (start, operation) = match self {
            Self::Max => (least, Binary::Max),
            Self::Min => (greatest, Binary::Min),
            Self::Product => (Scalar::Integer(1), Binary::Mul),
            Self::Sum | Self::Mean => (Scalar::Integer(0), Binary::Add),
            Self::LogSumExp => {
                return Scalar::Float(values.map(Scalar::float).fold(f64::NEG_INFINITY, log_add));
            }
        };
        let total = values.fold(start, |total, value| operation.apply(total, value));
        match self {
            Self::Mean if dtype.is_float() => Binary::Div.apply(total, Scalar::Float(count as f64)),
            Self::Mean => Binary::Div.apply(total, Scalar::Integer(count as i128)),
            _ => total,
        }
    }
}

/// `ln(exp(a) + exp(b))`, without overflow.
fn log_add(a: f64, b: f64) -> f64 {
    if a == b { a + std::f64::consts::LN_2 } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
}

/// The axes that a [`Reduce`] covers when its second operand lists none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReduceAxes {
    /// No axis.
    None,
    /// This axis, which may count from the end, and all that follow.
    From(i64),
    /// Every axis but the channels.
    AllButChannels,
}

/// A statistic over the axes that an optional second operand lists.
#[derive(Clone, Debug, PartialEq)]
pub struct Reduce {
    /// What the values along those axes are reduced to.
    pub statistic: Statistic,
    /// Whether reduced axes stay, with size 1.
    pub keep_axes: bool,
    /// What to reduce when no axes are listed.
    pub default_axes: ReduceAxes,
}

impl Reduce {
    /// For each axis of the input, whether it is reduced.
    pub fn reduced(&self, inputs: Operands) -> Result<Vec<bool>, Fault> {
        let rank = inputs.shape(0).len();
        let listed =
            if inputs.given(1) { index::axes(&inputs.integers(1)?, rank)? } else { vec![] };
        let is_reduced = |axis: usize| match self.default_axes {
            _ if !listed.is_empty() => listed.contains(&axis),
            ReduceAxes::None => false,
            ReduceAxes::From(first @ ..0) => axis as i64 >= first + rank as i64,
            ReduceAxes::From(first) => axis as i64 >= first,
            ReduceAxes::AllButChannels => axis != 1,
        };
        Ok((0..rank).map(is_reduced).collect())
    }

    /// Whether it is a global pooling: one over all the spatial axes of `[N, C, ...]`, and no others.
    pub fn is_global(&self, inputs: Operands) -> bool {
        let spatial = (0..inputs.shape(0).len()).map(|axis| axis >= 2);
        spatial.len() > 2 && self.reduced(inputs).is_ok_and(|reduced| spatial.eq(reduced))
    }
}

impl Operator for Reduce {
    fn signature(&self) -> Signature {
        let name = match self.statistic {
            Statistic::Max => "ReduceMax",
            Statistic::Min => "ReduceMin",
            Statistic::Sum => "ReduceSum",
            Statistic::Mean => "ReduceMean",
            Statistic::Product => "ReduceProd",
            Statistic::LogSumExp => "ReduceLogSumExp",
        };
        Signature::new(name, 1..=2).shaped_by(&[1])
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let size = |(&size, gone): (&usize, bool)| {
            if gone { self.keep_axes.then_some(1) } else { Some(size) }
        };
        let sizes = inputs.shape(0).iter().zip(self.reduced(inputs)?).filter_map(size);
        Type::new(inputs.dtype(0), Vec::from_iter(sizes))
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let (x, reduced) = (inputs.value(0)?, self.reduced(inputs)?);
        // With the reduced axes last, each result's values follow one another.
        let mut order: Vec<_> = (0..reduced.len()).collect();
        order.sort_by_key(|&axis| reduced[axis]);
        let mut values = super::movement::permuted_offsets(x.shape(), &order).map(|at| x.get(at));
        let count = inputs.0[0].ty.elements() / ty.elements();
        let result = || self.statistic.of(ty.dtype, values.by_ref().take(count), count);
        ty.collect(std::iter::repeat_with(result).take(ty.elements()))
    }
}

/// Running sums or products along the axis that the second operand gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CumSum {
    /// Whether an element is left out of its own sum.
    pub exclusive: bool,
    /// Whether the sums run from the end.
    pub reverse: bool,
    /// Whether it multiplies.
    pub product: bool,
}

impl Operator for CumSum {
    fn signature(&self) -> Signature {
        Signature::new(if self.product { "CumProd" } else { "CumSum" }, 2..=2)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        Ok(inputs.0[0].ty.clone())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let axis = index::axis(inputs.scalar(1)?.integer() as i64, ty.shape.len())?;
        let zeros = std::iter::repeat_n(Scalar::Integer(0), ty.elements());
        let (x, mut y) = (inputs.value(0)?, Vec::from_iter(interrupt::until_stopped(zeros)));
        interrupt::check()?;
        for lane in lanes(&ty.shape, axis..axis + 1) {
            let mut lane = Vec::from_iter(interrupt::until_stopped(lane));
            let mut total = Scalar::Integer(self.product.into());
            if self.reverse {
                lane.reverse();
            }
            for at in interrupt::until_stopped(lane.into_iter()) {
                let next =
                    if self.product { Binary::Mul } else { Binary::Add }.apply(total, x.get(at));
                (y[at], total) = (if self.exclusive { total } else { next }, next);
            }
        }
        ty.collect(y.into_iter())
    }
}

/// The offsets along a range of axes, for each position on the other axes in row-major order. An
/// interrupt ends the list early.
pub(super) fn lanes(
    shape: &[usize],
    axes: std::ops::Range<usize>,
) -> impl Iterator<Item = impl Iterator<Item = usize> + Clone + use<>> + use<> {
    let [outer, length, inner] = index::around(shape, axes);
    let mut throttle = Throttle::default();
    (0..outer * inner).take_while(move |_| throttle.count(length).is_ok()).map(move |lane| {
        (0..length).map(move |i| (lane / inner * length + i) * inner + lane % inner)
    })
}
