//! The first layer of a binary network: a stem convolution on floats, with the threshold after it.

use std::sync::Arc;

use fewmul_compiler::{
    AlgorithmId, Failure, Family, Request,
    geometry::{Geometry, geometry},
    lowering::{Emit, Value},
    view::Layout,
};
use fewmul_ir::{NodeId, Op, ops::Threshold};

use crate::{
    bits::Comparisons,
    builder::Lowering,
    conv::{ConvAlgorithm, Stem, StemKernel, StemPlan, StemTarget, step::bias},
    cost::Machine,
    gemm::{Panels, pack::PackedPanels},
    step::{Candidate, StepPlan},
};

#[derive(Debug)]
struct ThresholdedStem(Geometry, Threshold);

/// The candidate for a match of a stem convolution and a threshold.
pub fn candidate(machine: &Machine, request: Request) -> Option<Candidate> {
    let Request { graph, nodes, preferred } = request;
    let &[head, last] = nodes else { return None };
    let (Op::Conv(_), Op::Threshold(threshold), None) =
        (&graph[head].op, &graph[last].op, preferred)
    else {
        return None;
    };
    let is_2d = graph.shape(head).len() == 4 && threshold.axis == 1;
    let geometry = geometry(graph, head).filter(|own| is_2d && StemPlan::suits(own))?;
    let stem: &dyn ConvAlgorithm = &Stem { tile: None };
    // Comparing the sums takes about as long as storing them would.
    let (split, seconds) = stem.estimate(machine, &geometry);
    let id = AlgorithmId::variant(Family::Direct, "threshold");
    let plan = ThresholdedStem(geometry, threshold.clone());
    Some(Candidate {
        multiplications: stem.multiplications(&geometry) as u64,
        workspace_bytes: StemPlan::new(geometry, None).scratch_bytes_for_bits() * machine.threads,
        weight_bytes: stem.weight_bytes(machine, &geometry),
        ..Candidate::new(id, split.groups, seconds, Arc::new(plan))
    })
}

impl StepPlan for ThresholdedStem {
    fn lower(&self, ctx: &mut Lowering, nodes: &[NodeId]) -> Result<Vec<Value>, Failure> {
        let (Self(geometry, threshold), head) = (self, nodes[0]);
        let mut input = ctx.value(ctx.graph[head].inputs[0]);
        if input.strides.iter().any(|&stride| stride < 0) {
            input = ctx.builder.compact(&input, &Layout::Nchw.order(4));
        }
        let (bias, filters) = (bias(ctx, head), ctx.filters(head, geometry));
        let panels = Panels::new(geometry.filters, ctx.builder.cpu.machine.registers);
        let weights = ctx.builder.pack(&filters, Arc::new(PackedPanels(panels)))?;
        let comparisons = Comparisons::new(&threshold.bounds, true);
        let (shape, plan) = (ctx.graph.shape(head), StemPlan::new(*geometry, None));
        let result = ctx.builder.allocate_bits(shape, comparisons.planes(), threshold.magnitude);
        let target = StemTarget::Bits { bias, comparisons, result: result.clone() };
        ctx.builder.emit(StemKernel::new(plan, panels, input, (weights, None), target));
        Ok(vec![Value::Bits(result)])
    }

    /// The bound of a sign is the least subnormal.
    fn keeps_subnormals(&self) -> bool {
        true
    }
}
