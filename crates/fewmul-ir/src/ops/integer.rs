//! Layers on 8-bit integers, with 32-bit accumulators and fixed-point requantisation. Their evaluation
//! here defines every bit of their results.

use std::sync::Arc;

use super::{Axis, Operands, Operator, Signature, product::convolve, window};
use crate::{Fault, Scalar, Tensor, Type, index};

/// The integer that is nearest to `value / 2^shift`, with halves to even as in ONNX. `value` has at most 62 bits.
pub fn round_to_even(value: i64, shift: u32) -> i64 {
    let halves = (2 * value) >> shift;
    let is_tie = halves & 1 == 1 && halves << shift == 2 * value;
    ((halves + 1) >> 1) & !i64::from(is_tie)
}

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

    /// `value` times the factor, with halves to even.
    pub fn apply(self, value: i32) -> i64 {
        round_to_even(i64::from(value) * i64::from(self.multiplier), self.shift.into())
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
    /// The stage whose results are greater by `amount`.
    pub fn shifted(self, amount: i32) -> Self {
        Self { zero: self.zero + amount, low: self.low + amount, high: self.high + amount }
    }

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

/// The product of two tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IntegerProduct {
    /// Each operand's zero point.
    pub zeros: [i32; 2],
    /// The product of their scales over the result's. It has at most [`Self::BITS`] bits.
    pub multiplier: i32,
    /// The position in [`Self::FRACTIONS`] of how many of those lie after the point.
    pub finer: usize,
}

impl IntegerProduct {
    /// With this many bits, the multiplier times one operand still fits a DSP's wider input.
    pub const BITS: u32 = 18;
    /// The places that the point can have.
    pub const FRACTIONS: [u32; 4] =
        [Addend::FRACTION, Addend::FRACTION + 4, Addend::FRACTION + 8, Addend::FRACTION + 12];

    /// The product with the factor that is nearest to `ratio`, unless that is 1 or more.
    pub fn of(zeros: [i32; 2], ratio: f64) -> Option<Self> {
        let with = |(finer, fraction): (usize, u32)| {
            let multiplier = (ratio * f64::from(fraction).exp2()).round() as i32;
            (multiplier < 1 << Self::BITS).then_some(Self { zeros, multiplier, finer })
        };
        Self::FRACTIONS.into_iter().enumerate().rev().find_map(with)
    }

    fn apply(self, [a, b]: [i32; 2]) -> i64 {
        let product = i64::from((a - self.zeros[0]) * (b - self.zeros[1]));
        round_to_even(product * i64::from(self.multiplier), Self::FRACTIONS[self.finer])
    }
}

/// A function of one byte. Both its arguments and its entries are counted from their type's least value.
pub type Table = Arc<[u8; 256]>;

/// What an [`Integer`] does before its output stage.
#[derive(Clone, Debug, PartialEq)]
pub enum Arithmetic {
    /// Sums of products with weights.
    Filter(Arc<IntegerConv>),
    /// Average pooling.
    Mean(IntegerAvgPool),
    /// The sum of one or two tensors, with broadcasting.
    Sum(Vec<Addend>),
    /// The product of two tensors, with broadcasting.
    Product(IntegerProduct),
    /// The operand, counted from its type's least value. It is there for a table that no layer comes before.
    Identity,
}

/// A float operator with the dequantisation before it and the quantisation after it. Planning makes
/// it for operands of known types, so no file holds one.
#[derive(Clone, Debug, PartialEq)]
pub struct Integer {
    /// What it computes.
    pub arithmetic: Arithmetic,
    /// How the values of the arithmetic become the 8-bit result.
    pub output_stage: OutputStage,
    /// The activation, in which the values of the output stage are looked up.
    pub table: Option<Table>,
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
            Arithmetic::Product(_) => "IntegerMul",
            Arithmetic::Identity => "IntegerTable",
        };
        let count = match &self.arithmetic {
            Arithmetic::Sum(terms) => terms.len(),
            Arithmetic::Product(_) => 2,
            _ => 1,
        };
        Signature::new(name, count..=count)
    }

    fn infer(&self, _: Operands) -> Result<Type, Fault> {
        Ok(self.ty.clone())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let operand = |i| inputs.value(i)?.cast(crate::DType::I32).into_values::<i32>();
        let broadcast = |i| {
            let (values, offsets) =
                (operand(i)?, index::broadcast_offsets(inputs.shape(i), &ty.shape));
            Ok::<_, Fault>(offsets.map(move |at| values[at]))
        };
        let values: Vec<i64> = match &self.arithmetic {
            Arithmetic::Filter(layer) => {
                let sums = layer.sums(&operand(0)?, ty)?;
                let planes = sums.chunks(ty.shape[2..].iter().product());
                let scaled = planes.zip(layer.scalings.iter().cycle());
                scaled.flat_map(|(sums, by)| sums.iter().map(|&sum| by.apply(sum))).collect()
            }
            Arithmetic::Mean(pool) => pool.means(&operand(0)?),
            Arithmetic::Sum(terms) => {
                let mut sums = vec![0; ty.elements()];
                for (i, term) in terms.iter().enumerate() {
                    for (sum, x) in sums.iter_mut().zip(broadcast(i)?) {
                        *sum += i64::from(x - term.zero) * i64::from(term.multiplier);
                    }
                }
                sums.into_iter().map(|sum| round_to_even(sum, Addend::FRACTION)).collect()
            }
            Arithmetic::Product(product) => {
                broadcast(0)?.zip(broadcast(1)?).map(|pair| product.apply(pair.into())).collect()
            }
            Arithmetic::Identity => {
                let least = inputs.dtype(0).range()[0] as i64;
                operand(0)?.into_iter().map(|x| i64::from(x) - least).collect()
            }
        };
        let least = ty.dtype.range()[0] as i32;
        let activate = |value: i32| match &self.table {
            Some(table) => least + i32::from(table[(value - least) as usize]),
            None => value,
        };
        let results = values.into_iter().map(|value| activate(self.output_stage.apply(value)));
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
    }

    #[test]
    fn halves_go_to_the_even_number() {
        for shift in 0..64 {
            for value in
                (-70..70).map(|small: i64| small << (shift as u32).saturating_sub(3).min(40))
            {
                for value in [value - 1, value, value + 1] {
                    let expected = (value as f64 / f64::from(shift).exp2()).round_ties_even();
                    assert_eq!(
                        round_to_even(value, shift as u32),
                        expected as i64,
                        "{value} >> {shift}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_products_factor_moves_no_result_by_a_hundredth_of_a_step() {
        for exponent in -200..0 {
            let ratio = 1.1f64.powi(exponent);
            let product = IntegerProduct::of([0; 2], ratio).unwrap();
            let point = f64::from(IntegerProduct::FRACTIONS[product.finer]).exp2();
            let largest = (255.0 / ratio).min(255.0 * 255.0);
            assert!(
                (f64::from(product.multiplier) / point - ratio).abs() * largest < 0.01,
                "{ratio}"
            );
        }
        assert_eq!(IntegerProduct::of([0; 2], 1.0), None);
    }
}
