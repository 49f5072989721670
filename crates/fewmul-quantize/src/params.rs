//! The quantisation parameters of an activation: the scale and the zero point of its 256 values.

use fewmul_ir::{DType, Graph, NodeId, Tensor, ops};

/// The steps from the least value to the greatest.
pub const STEPS: f64 = 255.0;

/// A product with a weight's scale has to stay a normal float.
const LEAST_SCALE: f64 = 1e-15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuantParams {
    pub scale: f32,
    /// The steps below zero.
    below: f32,
    pub dtype: DType,
}

impl QuantParams {
    /// Spans a range that has 0 in it, and moves by up to half a step so that 0 is exact.
    pub fn spanning([low, high]: [f64; 2], dtype: DType) -> Self {
        // A tensor that was always 0 gives no hint.
        let length = if low == high { 1.0 } else { high - low };
        let scale = (length / STEPS).max(LEAST_SCALE);
        Self { scale: scale as f32, below: (-low / scale).round() as f32, dtype }
    }

    pub fn zero_point(&self) -> i32 {
        self.below as i32 + self.dtype.range()[0] as i32
    }

    /// The scale and the zero point, as operands.
    pub fn tensors(&self) -> [Tensor; 2] {
        [Tensor::scalar(self.scale), Tensor::scalar(self.zero_point()).cast(self.dtype)]
    }

    /// Adds a Quantize and a Dequantize with these `names`. Lists of scales run along the channels.
    pub fn add_rounding(&self, graph: &mut Graph, names: [&str; 2], inputs: [NodeId; 3]) -> NodeId {
        let (granularity, [_, scale, zero]) = (ops::Granularity { axis: 1, block: 0 }, inputs);
        let steps = graph.add(names[0], ops::Quantize { granularity, dtype: self.dtype }, &inputs);
        graph.add(names[1], ops::Dequantize(granularity), &[steps, scale, zero])
    }

    /// The nearest to `x` of the 256 values.
    pub fn round(&self, x: f32) -> f32 {
        let steps = (x / self.scale).round_ties_even();
        steps.clamp(-self.below, STEPS as f32 - self.below) * self.scale
    }
}
