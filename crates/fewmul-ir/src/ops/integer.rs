//! Layers on 8-bit integers, with 32-bit accumulators and fixed-point requantisation. Their evaluation
//! here defines every bit of their results.

use std::sync::Arc;

use super::{Axis, Operands, Operator, Signature, product::convolve, window};
use crate::{Fault, Scalar, Tensor, Type};

/// A positive factor, as `multiplier / 2^shift`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FixedPointScale {
    /// The numerator.
    pub multiplier: u16,
    /// The exponent of the denominator. It is less than 64.
    pub shift: u8,
}

impl FixedPointScale {
    /// The factor 1.
    pub const ONE: Self = Self { multiplier: 1, shift: 0 };

    /// The factor that is nearest to `ratio`. Its error moves no 8-bit result by as much as 1/200 of a step.
    pub fn of(ratio: f64) -> Self {
        let shift = (15.0 - ratio.log2().floor()).clamp(0.0, 48.0);
        Self { multiplier: (ratio * shift.exp2()).round() as u16, shift: shift as u8 }
    }

    /// `value` times the factor, with halves rounded up.
    pub fn apply(self, value: i32) -> i64 {
        let doubled = 2 * i64::from(value) * i64::from(self.multiplier);
        ((doubled >> self.shift) + 1) >> 1
    }
}

/// The last step of every integer operation: it adds the zero point, and clamps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OutputStage {
    /// The result's zero point, which is added first.
    pub zero: i32,
    /// The least result. A ReLU is this bound.
    pub low: i32,
    /// The greatest result.
    pub high: i32,
}

impl OutputStage {
    /// Adds the zero point, and clamps.
    pub fn apply(self, value: i64) -> i32 {
        (value + i64::from(self.zero)).max(self.low.into()).min(self.high.into()) as i32
    }
}

/// A convolution, a transposed one or a dense layer, with its int8 weights.
#[derive(Clone, Debug, PartialEq)]
pub struct IntegerConv {
    /// The geometry of each spatial axis. A dense layer has none.
    pub axes: Vec<Axis>,
    /// Whether the input has the windows, as in [`ConvTranspose`](super::ConvTranspose).
    pub is_transposed: bool,
    /// How many independent parts the channels form.
    pub groups: usize,
    /// For each filter, each channel of its group and each tap, whether it is transposed or not.
    pub weights: Vec<i8>,
    /// One for each filter, in units of the products. No sum with it leaves 32 bits.
    pub biases: Vec<i32>,
    /// For each filter, what turns its accumulator into steps of the result.
    pub scalings: Vec<FixedPointScale>,
    /// The input's zero point.
    pub zero: i32,
}

impl IntegerConv {
    /// The number of taps for each input channel of a filter.
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.kernel).product()
    }

    /// The multiply-adds for one image, by the definition.
    pub fn macs(&self) -> u64 {
        self.axes.iter().fold(self.weights.len() as u64, |all, axis| all * axis.windows as u64)
    }

    fn sums(&self, x: &[i32], ty: &Type) -> Result<Vec<i32>, Fault> {
        let x = Vec::from_iter(x.iter().map(|x| (x - self.zero) as i16));
        let weights = Vec::from_iter(self.weights.iter().map(|&weight| i16::from(weight)));
        let sums =
            convolve(&self.axes, self.is_transposed, self.groups, [&x, &weights], &ty.shape)?;
        let planes = sums.chunks(ty.shape[2..].iter().product()).zip(self.biases.iter().cycle());
        Ok(planes
            .flat_map(|(sums, &bias)| sums.iter().map(move |&sum| bias.wrapping_add(sum as i32)))
            .collect())
    }
}

/// The mean of each window of each channel.
#[derive(Clone, Debug, PartialEq)]
pub struct IntegerAvgPool {
    /// The geometry of each spatial axis.
    pub axes: Vec<Axis>,
    /// Whether the declared padding counts.
    pub count_padding: bool,
    /// The input's zero point.
    pub zero: i32,
    /// The input's scale over the result's.
    pub ratio: f64,
}

impl IntegerAvgPool {
    /// What turns the sum of `count` taps into the result.
    pub fn scaling(&self, count: usize) -> FixedPointScale {
        FixedPointScale::of(self.ratio / count as f64)
    }

    fn means(&self, x: &[i32]) -> Vec<i64> {
        let windows: usize = self.axes.iter().map(|axis| axis.windows).product();
        let mean = |plane: &[i32], window: usize| {
            let count = window::counted_taps_of(&self.axes, window, self.count_padding);
            let taps = window::taps_of(&self.axes, window).into_iter();
            self.scaling(count).apply(taps.map(|(_, at)| plane[at] - self.zero).sum())
        };
        let planes = x.chunks(self.axes.iter().map(|axis| axis.size).product());
        planes.flat_map(|plane| (0..windows).map(move |window| mean(plane, window))).collect()
    }
}

/// One operand of a sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Addend {
    /// Its zero point.
    pub zero: i32,
    /// Its scale over the result's, with [`Self::FRACTION`] bits after the point.
    pub multiplier: i32,
}

impl Addend {
    /// The bits of [`Self::multiplier`] that lie after the point.
    pub const FRACTION: u32 = 18;
}

/// What an [`Integer`] does before its output stage.
#[derive(Clone, Debug, PartialEq)]
pub enum Arithmetic {
    /// Sums of products with weights.
    Filter(Arc<IntegerConv>),
    /// Average pooling.
    Mean(IntegerAvgPool),
    /// The sum of one or two tensors of one shape, with halves rounded up.
    Sum(Vec<Addend>),
}

/// A float operator with the dequantisation before it and the quantisation after it. Planning makes
/// it for operands of known types, so no file holds one.
#[derive(Clone, Debug, PartialEq)]
pub struct Integer {
    /// What it computes.
    pub arithmetic: Arithmetic,
    /// How the values of the arithmetic become the 8-bit result.
    pub output_stage: OutputStage,
    /// The result's type, which is int8 or uint8.
    pub ty: Type,
}

impl Operator for Integer {
    fn signature(&self) -> Signature {
        let name = match &self.arithmetic {
            Arithmetic::Filter(layer) if layer.axes.is_empty() => "IntegerDense",
            Arithmetic::Filter(layer) if layer.is_transposed => "IntegerConvTranspose",
            Arithmetic::Filter(_) => "IntegerConv",
            Arithmetic::Mean(_) => "IntegerMean",
            Arithmetic::Sum(terms) if terms.len() == 1 => "IntegerRescale",
            Arithmetic::Sum(_) => "IntegerAdd",
        };
        let count = if let Arithmetic::Sum(terms) = &self.arithmetic { terms.len() } else { 1 };
        Signature::new(name, count..=count)
    }

    fn infer(&self, _: Operands) -> Result<Type, Fault> {
        Ok(self.ty.clone())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let operand = |i| inputs.value(i)?.cast(crate::DType::I32).into_values::<i32>();
        let values: Vec<i64> = match &self.arithmetic {
            Arithmetic::Filter(layer) => {
                let sums = layer.sums(&operand(0)?, ty)?;
                let planes = sums.chunks(ty.shape[2..].iter().product());
                let scaled = planes.zip(layer.scalings.iter().cycle());
                scaled.flat_map(|(sums, by)| sums.iter().map(|&sum| by.apply(sum))).collect()
            }
            Arithmetic::Mean(pool) => pool.means(&operand(0)?),
            Arithmetic::Sum(terms) => {
                let mut sums = vec![1i64 << (Addend::FRACTION - 1); ty.elements()];
                for (i, term) in terms.iter().enumerate() {
                    for (sum, x) in sums.iter_mut().zip(operand(i)?) {
                        *sum += i64::from(x - term.zero) * i64::from(term.multiplier);
                    }
                }
                sums.into_iter().map(|sum| sum >> Addend::FRACTION).collect()
            }
        };
        let results = values.into_iter().map(|value| self.output_stage.apply(value));
        ty.collect(results.map(|result| Scalar::Integer(result.into())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scaling_is_within_a_hundredth_of_a_step_before_it_rounds() {
        for exponent in -230..20 {
            let ratio = 1.1f64.powi(exponent);
            for steps in [-255.0, -3.3, 0.7, 128.2, 255.0] {
                let value = (steps / ratio) as i32;
                let error =
                    FixedPointScale::of(ratio).apply(value) as f64 - f64::from(value) * ratio;
                assert!(error.abs() <= 0.51, "{value} × {ratio:e} is off by {error}");
            }
        }
        assert_eq!([-3, -1, 1, 3].map(|x| FixedPointScale::of(0.5).apply(x)), [-1, 0, 1, 2]);
    }
}
