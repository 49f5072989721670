//! Conversion between floats and the integers that stand for them.
//!
//! The operands are the data, the scale, and optionally the zero point.

use super::{Operands, Operator, Signature};
use crate::{DType, Fault, Quantized, Scalar, Tensor, Type, error::require, index};

/// Which elements share a scale and a zero point.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Granularity {
    /// The axis that a list of scales runs along.
    pub axis: i64,
    /// If not 0, the scales have the data's shape, except that this many neighbours on the axis share one.
    pub block: usize,
}

impl Granularity {
    /// For one scale and one zero point, which need no axis.
    pub const PER_TENSOR: Self = Self { axis: 0, block: 0 };

    /// The shape under which operand `i` broadcasts to the data, with a block as one position.
    pub fn parameter_shape(&self, inputs: Operands, i: usize) -> Result<Vec<usize>, Fault> {
        let (data, own) = (inputs.shape(0), inputs.shape(i));
        if inputs.0[i].ty.elements() == 1 {
            return Ok(Vec::new());
        }
        let axis = index::axis(self.axis, data.len())?;
        let (mut blocks, mut shape) = (data.to_vec(), own.to_vec());
        blocks[axis] = data[axis].div_ceil(self.block.max(1));
        if own.len() == 1 {
            shape.resize(data.len() - axis, 1);
        }
        let fits = index::broadcast(&blocks, &shape).is_ok_and(|both| both == blocks);
        require!(fits, Shape, "scales or zero points of shape {own:?} do not suit {data:?}");
        Ok(shape)
    }

    fn check(&self, inputs: Operands) -> Result<(), Fault> {
        inputs.expect(1, DType::F32)?;
        (1..inputs.0.len()).try_for_each(|i| self.parameter_shape(inputs, i).map(drop))
    }

    /// Calls `f` on each element with its scale and its zero point.
    fn map(
        &self,
        inputs: Operands,
        ty: &Type,
        f: impl Fn(f64, f32, f64) -> f64,
    ) -> Result<Tensor, Fault> {
        let parameter = |i: usize| -> Result<Box<dyn Iterator<Item = f64>>, Fault> {
            if !inputs.has(i) {
                return Ok(Box::new(std::iter::repeat(0.0)));
            }
            let (values, shape) = (inputs.value(i)?, self.parameter_shape(inputs, i)?);
            if self.block <= 1 || shape.is_empty() {
                let offsets = index::broadcast_offsets(&shape, &ty.shape);
                return Ok(Box::new(offsets.map(move |at| values.get(at).float())));
            }
            let axis = index::axis(self.axis, ty.shape.len())?;
            let ([_, size, inner], block) = (index::around(&ty.shape, axis..axis + 1), self.block);
            let mut blocks = ty.shape.clone();
            blocks[axis] = size.div_ceil(block);
            let offsets: Vec<_> = index::broadcast_offsets(&shape, &blocks).collect();
            let of = move |at: usize| {
                (at / (size * inner) * blocks[axis] + at / inner % size / block) * inner
                    + at % inner
            };
            Ok(Box::new((0..ty.elements()).map(move |at| values.get(offsets[of(at)]).float())))
        };
        let all = inputs.value(0)?.floats().zip(parameter(1)?.zip(parameter(2)?));
        ty.collect(all.map(|(x, (scale, zero))| Scalar::Float(f(x, scale as f32, zero))))
    }
}

/// `round(x / scale) + zero`, saturated. Halves round to even, and NaN gives the least value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantize {
    /// Which elements share parameters.
    pub granularity: Granularity,
    /// The result's type, unless a zero point gives another.
    pub dtype: DType,
}

impl Operator for Quantize {
    fn signature(&self) -> Signature {
        Signature::new("QuantizeLinear", 2..=3)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        self.granularity.check(inputs)?;
        let dtype = if inputs.has(2) { inputs.dtype(2) } else { self.dtype };
        require!(!dtype.is_float() && dtype != DType::Bool, Value, "{dtype} is no quantised type");
        Type::new(dtype, inputs.shape(0))
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let [low, high] = ty.dtype.range();
        // The quotient is in fp32 by definition: a wider one would round some halves differently.
        let quantize = |x: f64, scale: f32, zero: f64| {
            (f64::from((x as f32 / scale).round_ties_even()) + zero).max(low).min(high)
        };
        self.granularity.map(inputs, ty, quantize)
    }
}

/// `(x - zero) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dequantize(pub Granularity);

impl Dequantize {
    /// The constant `operands` as quantised weights, if they are 8-bit integers with at least one axis
    /// and their scales run along at most one.
    pub fn weights(&self, operands: &[&Tensor]) -> Option<Quantized> {
        let (integers, rank) = (operands[0].clone(), operands[0].shape().len());
        // With one scale for the whole tensor, the attribute need not be an axis at all.
        let axis = index::axis(self.0.axis, rank).unwrap_or(0);
        let zero_points = operands.get(2).map_or(Tensor::scalar(0i32), |&given| given.clone());
        let weights = Quantized::new(integers, axis, operands[1], &zero_points).ok();
        weights.filter(|_| self.0.block == 0)
    }
}

impl Operator for Dequantize {
    fn signature(&self) -> Signature {
        Signature::new("DequantizeLinear", 2..=3)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        self.0.check(inputs)?;
        Type::new(DType::F32, inputs.shape(0))
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        self.0.map(inputs, ty, |x, scale, zero| (x - zero) * f64::from(scale))
    }
}
