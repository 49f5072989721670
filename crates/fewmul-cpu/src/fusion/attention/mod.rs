//! Attention in blocks: `softmax(queries · keys * scale + mask) · values`, a few queries at a time, so that the
//! scores stay in a core's cache and never exist whole.

mod kernel;

use std::{ops::RangeInclusive, sync::Arc};

use fewmul_compiler::{
    AlgorithmId, Failure, Family, Request,
    lowering::{Emit, Value},
    view::View,
};
use fewmul_ir::{DType, NodeId, Op, TypedGraph, ops::Binary};

use self::kernel::{AttentionKernel, AttentionPlan, Operands};
use crate::{
    builder::Lowering,
    cost::{FLOAT, Machine},
    gemm::gemm_seconds,
    step::{Candidate, StepPlan},
};

const ATTENTION: AlgorithmId = AlgorithmId::variant(Family::Dense, "attention");

/// A factor within this moves from an operand to the scores without changing what overflows, but for extremes.
const SCALES: RangeInclusive<f32> = 1.0 / 65536.0..=65536.0;
/// The cycles for a vector of the softmax, and for packing one.
const SOFTMAX_CYCLES: f64 = 8.0;
const PACKING_CYCLES: f64 = 4.0;

#[derive(Debug)]
struct Attention {
    /// The queries, the keys and the values, each with whether its last two axes are swapped.
    operands: [(NodeId, bool); 3],
    scale: f32,
    mask: Option<NodeId>,
    plan: AttentionPlan,
}

/// The candidate for a match that has a Softmax between two products, if it is attention.
pub fn candidate(machine: &Machine, request: Request) -> Option<Candidate> {
    let attention = read(machine, request.graph, request.nodes)?;
    let plan @ &AttentionPlan { matrices, queries, keys, values, depth, rows, .. } =
        &attention.plan;
    let (all_rows, lanes) = ((matrices * queries) as f64, machine.registers.lanes);
    let products = gemm_seconds(machine, keys, all_rows, rows, depth as f64)
        + gemm_seconds(machine, values, all_rows, rows, keys.filters as f64);
    let packed =
        (depth * keys.padded() + keys.filters * values.padded()) * matrices.max(machine.threads);
    let cycles = (all_rows * keys.padded() as f64 * SOFTMAX_CYCLES
        + packed as f64 * PACKING_CYCLES)
        / lanes as f64;
    let traffic =
        machine.map_traffic(FLOAT * (packed as f64 + all_rows * (depth + values.filters) as f64));
    let seconds = machine.join()
        + traffic
        + (products + cycles * machine.cycle()) * machine.busiest_share(plan.tasks());
    Some(Candidate {
        multiplications: (all_rows * (keys.filters * (depth + values.filters)) as f64) as u64,
        workspace_bytes: plan.scratch_bytes().saturating_mul(machine.threads),
        ..Candidate::new(ATTENTION, plan.tasks(), seconds, Arc::new(attention))
    })
}

/// What `id` multiplies by a constant number, and that number.
fn scaling(graph: &TypedGraph, id: NodeId) -> Option<(NodeId, f32)> {
    let inputs = &graph[id].inputs;
    let number = |side: usize| match *graph.constant(inputs[side])?.values::<f32>().ok()? {
        [number] => Some((inputs[1 - side], number)),
        _ => None,
    };
    let (operand, factor) = match graph[id].op {
        Op::Binary(Binary::Mul) => number(1).or_else(|| number(0))?,
        Op::Binary(Binary::Div) => {
            number(1).map(|(operand, divisor)| (operand, divisor.recip()))?
        }
        _ => return None,
    };
    (SCALES.contains(&factor) && graph.shape(operand) == graph.shape(id))
        .then_some((operand, factor))
}

fn read(machine: &Machine, graph: &TypedGraph, nodes: &[NodeId]) -> Option<Attention> {
    let start = nodes.iter().position(|&id| matches!(graph[id].op, Op::MatMul(_)))?;
    let &[first, ref between @ .., softmax, last] = &nodes[start..] else { return None };
    let (Op::MatMul(scores), Op::Softmax(own), Op::MatMul(sums)) =
        (&graph[first].op, &graph[softmax].op, &graph[last].op)
    else {
        return None;
    };
    let mut operands = [
        (graph[first].inputs[0], scores.transposed[0]),
        (graph[first].inputs[1], scores.transposed[1]),
        (graph[last].inputs[1], sums.transposed[1]),
    ];
    let (mut scale, mut mask, shape) = (1.0, None, graph.shape(first));
    if start > 0 {
        let scaled = operands[..2].iter_mut().find(|operand| operand.0 == nodes[0])?;
        (scaled.0, scale) = scaling(graph, nodes[0])?;
    }
    for &id in between {
        match graph[id].op {
            Op::Binary(Binary::Add) => {
                mask = Some(*graph[id].inputs.iter().find(|own| !nodes.contains(own))?)
            }
            _ => scale *= scaling(graph, id)?.1,
        }
    }
    let (batch, &[queries, keys]) = shape.split_last_chunk()?;
    let is_outside = |&id: &NodeId| !nodes.contains(&id) && graph.ty(id).dtype == DType::F32;
    let is_attention = operands.iter().all(|(id, _)| is_outside(id) && graph.shape(*id).len() >= 2)
        && mask.iter().all(is_outside)
        && graph.shape(softmax) == shape
        && !own.log
        && own.axes(shape.len()).ok()? == (shape.len() - 1..shape.len())
        && !sums.transposed[0]
        && graph.shape(last).split_last()?.1 == &shape[..shape.len() - 1]
        && !graph.is_rounded_later(last);
    is_attention.then_some(())?;
    let depth = graph.shape(operands[0].0).iter().rev().nth(operands[0].1.into())?;
    let sizes = [batch.iter().product(), queries, keys, *depth, *graph.shape(last).last()?];
    Some(Attention { operands, scale, mask, plan: AttentionPlan::new(sizes, machine) })
}

impl StepPlan for Attention {
    fn lower(&self, ctx: &mut Lowering, nodes: &[NodeId]) -> Result<Vec<Value>, Failure> {
        let last = nodes[nodes.len() - 1];
        let (shape, rank) = (ctx.graph.shape(last), ctx.graph.shape(last).len());
        let [queries, keys, values] = self.operands.map(|(id, is_swapped)| {
            let (mut view, own) = (ctx.value(id), ctx.graph.shape(id).len());
            if is_swapped {
                view.shape.swap(own - 2, own - 1);
                view.strides.swap(own - 2, own - 1);
            }
            view.broadcast(&[&shape[..rank - 2], &view.shape[own - 2..]].concat())
        });
        let scores = [&shape[..rank - 1], &[self.plan.keys.filters]].concat();
        let mask = self.mask.map(|id| ctx.value(id).broadcast(&scores));
        let mut in_rows = |view: View| {
            if view.is_unit(rank - 1) {
                return view;
            }
            let mut once = view.without_repeats();
            once.shape[rank - 1] = view.shape[rank - 1];
            ctx.builder.compact(&once, &Vec::from_iter(0..rank)).broadcast(&view.shape)
        };
        let (queries, mask) = (in_rows(queries), mask.map(in_rows));
        // A query's heads lie side by side, which is how the next layer reads them.
        let mut order = Vec::from_iter(0..rank);
        if rank > 3 {
            order.swap(rank - 3, rank - 2);
        }
        let output = ctx.result(last, &order);
        let operands = Operands { queries, keys, values, mask, output: output.clone() };
        ctx.builder.emit(AttentionKernel::new(self.plan.clone(), self.scale, operands));
        Ok(vec![Value::Strided(output)])
    }
}
