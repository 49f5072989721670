//! The scale and the zero point of an 8-bit tensor.

use fewmul_ir::{
    DType, NodeId, Op, TypedGraph,
    ops::{Addend, OutputStage},
};

/// The quantisation parameters of a tensor: its type, scale and zero point, and the bounds that its
/// integers are kept in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuantParams {
    pub dtype: DType,
    pub scale: f32,
    pub output_stage: OutputStage,
}

impl QuantParams {
    /// Those of a Quantize or a Dequantize node, if it has 8 bits and one scale for the whole tensor.
    pub fn of(graph: &TypedGraph, id: NodeId) -> Option<Self> {
        let node = &graph[id];
        let dtype = match node.op {
            Op::Quantize(_) => graph.ty(id).dtype,
            Op::Dequantize(_) => graph.ty(node.inputs[0]).dtype,
            _ => return None,
        };
        let scalar = |&id| {
            let tensor = graph.constant(id).filter(|_| graph.ty(id).elements() == 1)?;
            tensor.view().floats().next()
        };
        let scale = scalar(&node.inputs[1])? as f32;
        let zero = node.inputs.get(2).map_or(Some(0.0), scalar)? as i32;
        let [low, high] = dtype.range().map(|end| end as i32);
        let is_usable = matches!(dtype, DType::I8 | DType::U8)
            && scale.is_normal()
            && scale > 0.0
            && (low..=high).contains(&zero)
            && graph.ty(id).elements() > 0;
        is_usable.then_some(Self { dtype, scale, output_stage: OutputStage { zero, low, high } })
    }

    /// The zero point.
    pub fn zero(self) -> i32 {
        self.output_stage.zero
    }

    /// The same floats' parameters in uint8, whose integers count from the least value of this type.
    pub fn unsigned(self) -> Self {
        let output_stage = self.output_stage.shifted(-self.dtype.range()[0] as i32);
        Self { dtype: DType::U8, output_stage, ..self }
    }

    /// What QuantizeLinear makes of a value, if the type is uint8. NaN gives the least byte.
    pub fn quantize(self, value: f32) -> u8 {
        match value.is_nan() {
            true => 0,
            false => self.output_stage.round(value / self.scale),
        }
    }

    /// Narrows the bounds to those of a clamp on the floats.
    pub fn clamped(self, bounds: [f32; 2]) -> Self {
        let steps = |bound: f32| (bound / self.scale).round_ties_even() as i32;
        let [low, high] = bounds.map(|bound| self.output_stage.apply(steps(bound).into()));
        Self { output_stage: OutputStage { low: low.min(high), high, ..self.output_stage }, ..self }
    }

    /// This tensor as an operand of a sum whose parameters are `result`.
    pub fn addend(self, result: Self) -> Result<Addend, String> {
        /// With its sign, a multiplier has to fit 27 bits.
        const LIMIT: i32 = 1 << 26;
        let ratio = f64::from(self.scale) / f64::from(result.scale);
        match (ratio * f64::from(1 << Addend::FRACTION)).round() as i32 {
            multiplier @ ..LIMIT => Ok(Addend { zero: self.output_stage.zero, multiplier }),
            _ => Err(format!("an operand's scale is {ratio:.0} times the result's")),
        }
    }
}
