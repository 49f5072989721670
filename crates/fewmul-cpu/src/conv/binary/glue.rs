//! The steps between binary layers: a threshold, max pooling of signs, and padding with a sign.

use fewmul_compiler::{
    AlgorithmId, CHECKED, Failure, Family, Request,
    binary::{as_feature_map, pad_value, windows},
    geometry::Geometry,
    lowering::{Bits, Value},
};
use fewmul_ir::{
    NodeId, Op,
    ops::{Rise, Threshold},
};

use crate::{
    bits::{BitPool, Comparisons},
    builder::{Builder, Lowering},
    cost::Machine,
    step::{Candidate, StepPlan, memory_bound},
};

#[derive(Debug)]
struct BitGlue;

/// None of these fuses with another node.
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
        let Op::Threshold(Threshold { axis, rises, magnitude }) = &graph[id].op else {
            let (geometry, input) =
                (windows(graph, id).expect(CHECKED), ctx.signs(operand, graph.shape(operand)));
            let pads_high = pad_value(graph, id).is_some_and(|fill| fill > 0.0);
            return Ok(vec![pool(
                &mut ctx.builder,
                geometry,
                input,
                graph.shape(id),
                pads_high,
                |_| false,
            )]);
        };
        let shape = as_feature_map(graph.shape(id), *axis);
        let only_flips = rises.iter().all(|&rise| Rise { is_flipped: false, ..rise } == Rise::SIGN);
        Ok(vec![match ctx.bits.get(&operand).filter(|bits| only_flips && bits.shape == shape) {
            Some(input) => {
                let sizes = [input.pixels(), input.channels()];
                let input = Bits { magnitude: *magnitude, ..input.clone() };
                let geometry = Geometry::new(&sizes, &sizes, 1, &[]);
                pool(&mut ctx.builder, geometry, input, &shape, false, |channel| {
                    rises[channel].is_flipped
                })
            }
            None => {
                let input = ctx.value_as(operand, &shape);
                Value::Bits(ctx.builder.threshold(
                    &input,
                    Comparisons::new(rises, true),
                    *magnitude,
                ))
            }
        }])
    }

    /// The bound of a sign is the least subnormal.
    fn keeps_subnormals(&self) -> bool {
        true
    }
}

/// Emits a [`BitPool`] whose result has `shape`.
fn pool(
    builder: &mut Builder,
    geometry: Geometry,
    input: Bits,
    shape: &[usize],
    pads_high: bool,
    is_flipped: impl Fn(usize) -> bool,
) -> Value {
    let result = builder.allocate_bits(shape, input.planes.len(), input.magnitude);
    builder.emit(BitPool::new(geometry, input, result.clone(), pads_high, is_flipped));
    Value::Bits(result)
}
