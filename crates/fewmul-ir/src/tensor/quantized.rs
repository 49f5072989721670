//! The integers and scales that a tensor of float weights came from.

use std::sync::{Arc, OnceLock};

use crate::{DType, Fault, Tensor, element::storage, error::require, index};

/// 8-bit weights, each of which stands for `(integer - zero_point) * scale`.
///
/// That is the float weight exactly, unless a rewrite has multiplied both the floats and the scales by
/// a factor. Then the two differ by a few roundings, and a scale may be negative or 0.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Quantized {
    /// int8 or uint8, in the shape of the floats, and not empty.
    pub integers: Tensor,
    /// The axis that lists of scales and zero points run along.
    pub axis: usize,
    /// One for the whole tensor, or one for each index of `axis`.
    pub scales: Vec<f32>,
    /// One for the whole tensor, or one for each index of `axis`. They are in the integers' range.
    pub zero_points: Vec<i32>,
}

impl Quantized {
    /// Fails unless the parts are as the fields describe them.
    pub fn new(
        integers: Tensor,
        axis: usize,
        scales: &Tensor,
        zero_points: &Tensor,
    ) -> Result<Self, Fault> {
        let (dtype, shape) = (integers.dtype(), integers.shape());
        let has_8_bits = matches!(dtype, DType::I8 | DType::U8);
        require!(has_8_bits, Value, "{dtype} weights do not have 8 bits");
        let suits =
            |list: &Tensor| matches!(*list.shape(), [] | [1]) || list.shape() == [shape[axis]];
        let fits = axis < shape.len() && !shape.contains(&0) && suits(scales) && suits(zero_points);
        require!(fits, Shape, "the scales or zero points do not suit axis {axis} of {shape:?}");
        let ([low, high], zero_points) = (dtype.range(), zero_points.view().integers()?);
        let fits = zero_points.iter().all(|&zero| (low..=high).contains(&(zero as f64)));
        require!(fits, Value, "a zero point is outside the range of {dtype}");
        let zero_points = zero_points.into_iter().map(|zero| zero as i32).collect();
        Ok(Self { integers, axis, scales: scales.values()?.to_vec(), zero_points })
    }

    /// Whether the scale and the zero point change along no other axis than `axis`.
    pub fn is_along(&self, axis: usize) -> bool {
        self.axis == axis || self.scales.len() == 1 && self.zero_points.len() == 1
    }

    /// The scale and the zero point at an index of the axis. The index wraps around.
    pub fn parameters(&self, index: usize) -> (f32, i32) {
        (self.scales[index % self.scales.len()], self.zero_points[index % self.zero_points.len()])
    }

    /// The integer at a row-major offset.
    #[inline]
    pub fn integer(&self, offset: usize) -> i32 {
        self.integers.view().get(offset).integer() as i32
    }

    /// Whether the values at some index of `axis` differ in magnitude. It looks at the first index only.
    pub(super) fn is_uneven(&self, axis: usize) -> bool {
        let shape = self.integers.shape();
        let [outer, size, inner] = index::around(shape, axis..axis + 1);
        let run: usize = shape[self.axis + 1..].iter().product();
        let magnitude = |at: usize| {
            let (scale, zero) = self.parameters(at / run);
            ((self.integer(at) - zero) as f32 * scale).abs()
        };
        (0..outer * inner).any(|i| magnitude(i / inner * size * inner + i % inner) != magnitude(0))
    }

    /// The values that the integers stand for, in row-major order.
    pub fn dequantize(&self) -> impl Iterator<Item = f32> {
        let [outer, size, inner] = index::around(self.integers.shape(), self.axis..self.axis + 1);
        let parameters = self.scales.iter().cycle().zip(self.zero_points.iter().cycle());
        (0..outer * size).zip(parameters).flat_map(move |(run, (&scale, &zero))| {
            (run * inner..(run + 1) * inner).map(move |at| (self.integer(at) - zero) as f32 * scale)
        })
    }

    /// The form of these weights times a factor for each index of `axis`. `None` if the scales run
    /// along another axis, or the number of factors is not the size of this one.
    pub fn scaled(&self, axis: usize, factors: &[f64]) -> Option<Self> {
        let fits = self.is_along(axis) && self.integers.shape().get(axis) == Some(&factors.len());
        let scale = |(i, factor)| (f64::from(self.parameters(i).0) * factor) as f32;
        let scales = factors.iter().enumerate().map(scale).collect();
        fits.then(|| Self { axis, scales, ..self.clone() })
    }

    /// Fails unless it can stand for weights of this `shape`.
    pub fn check_shape(&self, shape: &[usize]) -> Result<(), Fault> {
        let own = self.integers.shape();
        require!(own == shape, Shape, "integers of shape {own:?} do not suit weights of {shape:?}");
        Ok(())
    }
}

impl Tensor {
    /// The floats that `form` stands for. They take no memory until something reads them, which a layer
    /// that runs in integers never does.
    #[doc(hidden)]
    pub fn dequantized(form: Quantized) -> Self {
        let (shape, form) = (form.integers.shape().to_vec(), Arc::new(form));
        let source = Arc::clone(&form);
        let compute = Arc::new(move || {
            let mut floats = Vec::with_capacity(source.integers.shape().iter().product());
            source.dequantize().for_each(|weight| floats.push(weight));
            floats
        });
        let data = storage::Owned::Deferred(storage::Deferred { compute, floats: OnceLock::new() });
        Self { quantized: Some(form), ..Self::from_storage(shape, data) }
    }

    /// The form of a tensor from [`Self::dequantized`], which gives its floats bit for bit.
    #[doc(hidden)]
    pub fn exact_form(&self) -> Option<&Quantized> {
        self.quantized().filter(|_| matches!(*self.data, storage::Owned::Deferred(_)))
    }

    /// The integers and scales that these floats came from, if they are known. Clones keep them, and
    /// every operation on the tensor drops them.
    #[doc(hidden)]
    pub fn quantized(&self) -> Option<&Quantized> {
        self.quantized.as_deref()
    }

    /// Records that these floats came from `form`. Fails unless they are float32 of its shape.
    #[doc(hidden)]
    pub fn with_quantized(self, form: Quantized) -> Result<Self, Fault> {
        form.check_shape(self.shape())?;
        self.values::<f32>()?;
        Ok(Self { quantized: Some(Arc::new(form)), ..self })
    }
}
