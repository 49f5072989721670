//! The scale and the zero point of an 8-bit tensor.

use fewmul_ir::{
    DType, NodeId, Op, TypedGraph,
    ops::{Outlet, Term},
};

/// The integers that stand for a tensor, and the bounds that they are kept in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    pub dtype: DType,
    pub scale: f32,
    pub outlet: Outlet,
}

impl Grid {
    /// That of a quantisation or a dequantisation, if it is one for the whole tensor and has 8 bits.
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
        is_usable.then_some(Self { dtype, scale, outlet: Outlet { zero, low, high } })
    }

    pub fn clamped(self, bounds: [f32; 2]) -> Self {
        let steps = |bound: f32| (bound / self.scale).round_ties_even() as i32;
        let [low, high] = bounds.map(|bound| self.outlet.apply(steps(bound).into()));
        Self { outlet: Outlet { low: low.min(high), high, ..self.outlet }, ..self }
    }

    pub fn term(self, result: Self) -> Result<Term, String> {
        let ratio = f64::from(self.scale) / f64::from(result.scale);
        match (ratio * f64::from(1 << Term::FRACTION)).round() as i32 {
            multiplier @ ..Term::LIMIT => Ok(Term { zero: self.outlet.zero, multiplier }),
            _ => Err(format!("an operand's scale is {ratio:.0} times the result's")),
        }
    }
}
