//! The steps between binary layers: a threshold, max pooling of signs, and padding with a sign.

use fewmul_compiler::{
    AlgorithmId, CHECKED, Failure, Family, Request,
    binary::{as_feature_map, pad_value, windows},
    geometry::Geometry,
    lowering::{Bits, Value},
};
use fewmul_ir::{
    NodeId, Op,
    ops::{Threshold, ThresholdBounds},
};

use crate::{
    bits::{BitPool, Comparisons},
    builder::Lowering,
    cost::Machine,
    step::{Candidate, StepPlan, memory_bound},
};

#[derive(Debug)]
struct BitGlue;

/// The candidate for a threshold, a pooling or a padding of bits. None fuses with another node.
pub fn candidate(machine: &Machine, request: Request) -> Option<Candidate> {
    let &[id] = request.nodes else { return None };
    let algorithm = match request.graph[id].op {
        Op::Threshold(_) => Family::Threshold.into(),
        Op::Pool(_) => AlgorithmId::variant(Family::Binary, "pool"),
        Op::Pad(_) => AlgorithmId::variant(Family::Binary, "pad"),
        _ => return None,
    };
    Some(memory_bound(machine, request, algorithm, BitGlue))
}

impl StepPlan for BitGlue {
    fn lower(&self, ctx: &mut Lowering, nodes: &[NodeId]) -> Result<Vec<Value>, Failure> {
        let (graph, id) = (ctx.graph, nodes[0]);
        let operand = graph[id].inputs[0];
        let (geometry, input, shape, bounds) = match &graph[id].op {
            Op::Threshold(Threshold { axis, bounds, magnitude }) => {
                let shape = as_feature_map(graph.shape(id), *axis);
                let is_sign = |&bounds: &ThresholdBounds| {
                    ThresholdBounds { is_flipped: false, ..bounds } == ThresholdBounds::SIGN
                };
                let only_flips = |bits: &&Bits| bounds.iter().all(is_sign) && bits.shape == shape;
                let Some(input) = ctx.bits.get(&operand).filter(only_flips) else {
                    let (input, comparisons) =
                        (ctx.value_as(operand, &shape), Comparisons::new(bounds, true));
                    let result = ctx.builder.threshold(&input, comparisons, *magnitude);
                    return Ok(vec![Value::Bits(result)]);
                };
                // Windows of one tap, which only negate some channels.
                let sizes = [input.pixels(), input.channels()];
                let input = Bits { magnitude: *magnitude, ..input.clone() };
                (Geometry::new(&sizes, &sizes, 1, &[]), input, shape.to_vec(), Some(bounds))
            }
            _ => {
                let input = ctx.signs(operand, graph.shape(operand));
                (windows(graph, id).expect(CHECKED), input, graph.shape(id).to_vec(), None)
            }
        };
        let pads_high = bounds.is_none() && pad_value(graph, id).is_some_and(|fill| fill > 0.0);
        let is_flipped = |channel: usize| bounds.is_some_and(|bounds| bounds[channel].is_flipped);
        let result = ctx.builder.allocate_bits(&shape, input.planes.len(), input.magnitude);
        ctx.builder.emit(BitPool::new(geometry, input, result.clone(), pads_high, is_flipped));
        Ok(vec![Value::Bits(result)])
    }

    /// The bound of a sign is the least subnormal.
    fn keeps_subnormals(&self) -> bool {
        true
    }
}
