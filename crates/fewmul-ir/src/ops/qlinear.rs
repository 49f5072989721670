//! Operators on uint8 tensors, with exact sums and requantisation in fp32, as ONNX Runtime has it. Their
//! evaluation here defines every bit of their results.

use std::sync::Arc;

use super::{
    Axis, Operands, Operator, OutputStage, Product, Resize, Signature, Table, resize, window,
};
use crate::{DType, Fault, Scalar, Tensor, Type, index};

impl OutputStage {
    /// Rounds a number of steps, with halves to even, then adds the zero point and clamps.
    pub fn round(self, steps: f32) -> u8 {
        self.apply((steps.round_ties_even() as i32).into()) as u8
    }
}

/// A convolution, a transposed one or a matrix product. Its operands are the input, the weights, and the
/// zero point of each.
///
/// A filter's value is `(sum + bias) * scale + offset`. The sum with the bias is exact and fits 32 bits, and
/// each further operation rounds to fp32.
#[derive(Clone, Debug, PartialEq)]
pub struct QLinearLayer {
    /// How the products are summed.
    pub product: Product,
    /// One for each filter, in units of the products.
    pub biases: Vec<i32>,
    /// One for each filter.
    pub scales: Vec<f32>,
    /// For each filter, what is left of a bias that is no whole number of products.
    pub offsets: Vec<f32>,
    /// How a value becomes a byte. Without it, the result is the fp32 value.
    pub output_stage: Option<OutputStage>,
}

/// How two bytes give a number of steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Combination {
    /// `a * factors[0] + (b * factors[1] + constant)`, in two fused multiply-adds.
    Sum {
        /// Each operand's scale over the result's.
        factors: [f32; 2],
        /// What the zero points add.
        constant: f32,
    },
    /// `(a - zeros[0]) * (b - zeros[1]) * factor`.
    Product {
        /// Each operand's zero point.
        zeros: [i32; 2],
        /// The product of the operands' scales, over the result's.
        factor: f32,
    },
}

impl Combination {
    fn apply(self, a: u8, b: u8) -> f32 {
        match self {
            Self::Sum { factors, constant } => {
                f32::from(a).mul_add(factors[0], f32::from(b).mul_add(factors[1], constant))
            }
            Self::Product { zeros, factor } => {
                ((i32::from(a) - zeros[0]) * (i32::from(b) - zeros[1])) as f32 * factor
            }
        }
    }
}

/// What takes a weighted mean of bytes to the result's scale and zero point.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rescaling {
    /// The input's zero point.
    pub zero: i32,
    /// The input's scale over the result's.
    pub ratio: f32,
    /// How the steps become a byte.
    pub output_stage: OutputStage,
}

/// The mean of each window of each channel: the exact sum, times the ratio, over the count.
#[derive(Clone, Debug, PartialEq)]
pub struct QLinearMean {
    /// The geometry of each spatial axis.
    pub axes: Vec<Axis>,
    /// Whether the declared padding counts.
    pub count_padding: bool,
    /// Whether the result has the spatial axes. A global mean may drop them.
    pub keeps_axes: bool,
    /// The scales and zero points.
    pub rescaling: Rescaling,
}

/// A float operator with the dequantisation before it and the quantisation after it. Planning makes it for
/// operands of known types, so no file holds one.
#[derive(Clone, Debug, PartialEq)]
pub enum QLinear {
    /// Sums of products with weights.
    Layer(Arc<QLinearLayer>),
    /// Any function of one byte, as a table of 256.
    Table(Table),
    /// Addition, subtraction or multiplication, with broadcasting.
    Binary(Combination, OutputStage),
    /// Average pooling.
    Mean(QLinearMean),
    /// Interpolation on the spatial axes: first on the outer ones together, and then on the last. The weights
    /// are rounded to fp32, and the products are added in fp32, in order.
    Resize(Resize, Rescaling),
}

impl Operator for QLinear {
    fn signature(&self) -> Signature {
        let (name, arity) = match self {
            Self::Layer(layer) => match layer.product {
                Product::Conv(_) => ("QLinearConv", 4..=4),
                Product::ConvTranspose(_) => ("QLinearConvTranspose", 4..=4),
                Product::MatMul(_) => ("QLinearMatMul", 4..=4),
            },
            Self::Table(_) => ("QLinearTable", 1..=1),
            Self::Binary(Combination::Sum { .. }, _) => ("QLinearAdd", 2..=2),
            Self::Binary(Combination::Product { .. }, _) => ("QLinearMul", 2..=2),
            Self::Mean(_) => ("QLinearAveragePool", 1..=1),
            Self::Resize(resize, _) => {
                return Signature { name: "QLinearResize", ..resize.signature() };
            }
        };
        Signature::new(name, arity)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect(0, DType::U8)?;
        let x = inputs.shape(0);
        match self {
            Self::Layer(layer) => {
                let dtype = if layer.output_stage.is_some() { DType::U8 } else { DType::F32 };
                Type::new(dtype, layer.product.integer_shape(inputs)?)
            }
            Self::Table(_) => Type::new(DType::U8, x),
            Self::Binary(..) => Type::new(DType::U8, index::broadcast(x, inputs.shape(1))?),
            Self::Mean(mean) => {
                let sizes = mean.axes.iter().map(|axis| axis.windows).filter(|_| mean.keeps_axes);
                Type::new(DType::U8, Vec::from_iter(x[..2].iter().copied().chain(sizes)))
            }
            Self::Resize(resize, _) => resize.infer(inputs),
        }
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let x = inputs.values::<u8>(0)?;
        let byte = |value: u8| Scalar::Integer(value.into());
        match self {
            Self::Layer(layer) => {
                let sums = layer.product.integer_sums(inputs, &ty.shape)?;
                let is_dense = matches!(layer.product, Product::MatMul(_));
                let plane = if is_dense { 1 } else { ty.shape[2..].iter().product() };
                ty.collect(sums.into_iter().enumerate().map(|(at, sum)| {
                    let k = at / plane % layer.scales.len();
                    let sum = (sum + i64::from(layer.biases[k])) as f32;
                    let value = sum * layer.scales[k] + layer.offsets[k];
                    layer
                        .output_stage
                        .map_or(Scalar::Float(value.into()), |own| byte(own.round(value)))
                }))
            }
            Self::Table(table) => ty.collect(x.iter().map(|&x| byte(table[usize::from(x)]))),
            Self::Binary(combination, output_stage) => {
                let y = inputs.values::<u8>(1)?;
                let [first, second] =
                    [0, 1].map(|i| index::broadcast_offsets(inputs.shape(i), &ty.shape));
                let steps = first.zip(second).map(|(i, j)| combination.apply(x[i], y[j]));
                ty.collect(steps.map(|steps| byte(output_stage.round(steps))))
            }
            Self::Mean(QLinearMean { axes, count_padding, rescaling, .. }) => {
                let windows: usize = axes.iter().map(|axis| axis.windows).product();
                let mean = |plane: &[u8], window: usize| {
                    let count = window::counted_taps_of(axes, window, *count_padding);
                    let taps = window::taps_of(axes, window).into_iter();
                    let sum: i32 = taps.map(|(_, at)| i32::from(plane[at]) - rescaling.zero).sum();
                    byte(rescaling.output_stage.round(sum as f32 * rescaling.ratio / count as f32))
                };
                let planes = x.chunks(axes.iter().map(|axis| axis.size).product());
                ty.collect(planes.flat_map(|plane| (0..windows).map(move |at| mean(plane, at))))
            }
            Self::Resize(resize, Rescaling { zero, ratio, output_stage }) => {
                let mut samplings = resize.samplings(inputs)?;
                let (across, shape) = (samplings.pop().flatten(), inputs.shape(0));
                let (last, width) = (shape.len() - 1, ty.shape[shape.len() - 1]);
                let weighted = |terms: &mut dyn Iterator<Item = (f32, f64)>| {
                    terms.fold(0f32, |sum, (value, weight)| sum + value * weight as f32)
                };
                let rows = resize::taps_of_results(samplings, &shape[..last], &ty.shape[..last]);
                ty.collect(rows.flat_map(|taps| {
                    let column = |i: usize| {
                        weighted(
                            &mut taps.iter().map(|&(row, w)| (x[row * shape[last] + i].into(), w)),
                        )
                    };
                    let row = Vec::from_iter((0..shape[last]).map(column));
                    Vec::from_iter((0..width).map(|i| {
                        let same = [(i, 1.0)];
                        let taps = across.as_ref().map_or(&same[..], |own| own.taps(i));
                        let sum = weighted(&mut taps.iter().map(|&(at, weight)| (row[at], weight)));
                        byte(output_stage.round((sum - *zero as f32) * ratio))
                    }))
                }))
            }
        }
    }
}
