//! A convolution or a matrix product on bits, with what is fused after it.

use std::sync::Arc;

use fewmul_compiler::{
    Failure, Family, Request,
    binary::{BinaryLayer, ChannelFunction, Function, on_products, parity},
    geometry::{Geometry, geometry},
    lowering::{Emit, PostOp, Value},
    view::Layout,
};
use fewmul_ir::{
    NodeId, Op,
    ops::{Binary, Threshold},
};

use super::{
    kernel::{BitLayer, BitPlan},
    output::{BinaryOutput, FusedOperand},
    weights::SignPanels,
};
use crate::{
    Cpu,
    bits::Comparisons,
    builder::Lowering,
    gemm::xnor::{WORD, counting_lanes, spread},
    runtime::{NhwcView, WeightLayout},
    step::{Candidate, StepPlan},
};

/// The cycles for one word of K and one vector of filters.
const STEP_CYCLES: f64 = 1.3;

#[derive(Debug)]
struct BinaryStep {
    layer: BinaryLayer,
    /// The element-wise nodes after it. A feature map that it adds is still a node here.
    epilogue: Vec<PostOp<FusedOperand<NodeId>>>,
    /// The threshold that the step ends with. If there is one, `epilogue` is empty.
    threshold: Option<Threshold>,
}

pub fn candidate(cpu: &Cpu, Request { graph, nodes, preferred }: Request) -> Option<Candidate> {
    let (head, machine) = (nodes[0], &cpu.machine);
    let (geometry, shape) = (geometry(graph, head)?, graph.shape(head));
    let axis = if let Op::Conv(_) = graph[head].op { 1 } else { shape.len().checked_sub(1)? };
    let layer = BinaryLayer::of(graph, head, &cpu.facts, preferred)?.ok()?;
    let post_op = |&[previous, id]: &[NodeId; 2]| {
        let function = ChannelFunction::of(graph, id, axis).filter(|own| own.source == previous);
        function.map(per_channel).or_else(|| {
            let other = *graph[id].inputs.iter().find(|input| !nodes.contains(input))?;
            let is_residual = graph[id].op == Op::Binary(Binary::Add)
                && graph[id].inputs.contains(&previous)
                && graph.shape(other) == shape;
            is_residual.then_some(PostOp::binary(Binary::Add, FusedOperand::FeatureMap(other)))
        })
    };
    let (epilogue, threshold) = match (&graph[nodes[nodes.len() - 1]].op, nodes.len()) {
        (Op::Threshold(own), 2) => (Vec::new(), Some((own.axis == axis).then(|| own.clone())?)),
        _ => (nodes.array_windows().map(post_op).collect::<Option<_>>()?, None),
    };

    let (plan, cycles) = plan(cpu, geometry);
    let (tasks, outputs) =
        (plan.split.groups * plan.split.parts, geometry.output_pixels() * geometry.filters);
    let post_ops = (epilogue.len() * outputs / machine.registers.lanes) as f64;
    let seconds =
        machine.join() + (cycles + 0.5 * post_ops) * machine.cycle() * machine.busiest_share(tasks);
    let step = Arc::new(BinaryStep { layer, epilogue, threshold });
    Some(Candidate {
        workspace_bytes: plan.scratch_bytes() * machine.threads,
        weight_bytes: SignPanels { spread: plan.spread }.bytes(&geometry),
        ..Candidate::new(Family::Binary, tasks, seconds, step)
    })
}

/// The kernel's plan for a geometry, and the cycles that one thread would take.
fn plan(cpu: &Cpu, geometry: Geometry) -> (BitPlan, f64) {
    let steps = (geometry.taps() * geometry.channels.div_ceil(WORD)) as f64;
    let vectors = geometry.filters.div_ceil(counting_lanes(cpu.isa())) as f64;
    let im2col = 2.0 * (geometry.taps() / geometry.axes[2].kernel) as f64 + steps / 8.0;
    let cycles = geometry.output_pixels() as f64 * (vectors * (steps * STEP_CYCLES + 2.0) + im2col);
    (BitPlan::new(geometry, spread(cpu.isa()), cpu.machine.threads, cycles), cycles)
}

fn per_channel<T>(ChannelFunction { functions, .. }: ChannelFunction) -> PostOp<FusedOperand<T>> {
    let list = |which: usize| {
        FusedOperand::per_channel(functions.iter().map(|&function| match function {
            Function::Affine(factor, offset) => [factor, offset][which] as f32,
            Function::Divide(value) | Function::PRelu(value) => value,
            Function::Activation(_) => unreachable!("the functions are of one kind"),
        }))
    };
    match functions[0] {
        Function::Affine(..) => PostOp::MulAdd([0, 1].map(list)),
        Function::Divide(_) => PostOp::binary(Binary::Div, list(0)),
        Function::PRelu(_) => PostOp::binary(Binary::PRelu, list(0)),
        Function::Activation(activation) => PostOp::Activation(activation),
    }
}

impl StepPlan for BinaryStep {
    fn lower(&self, ctx: &mut Lowering, nodes: &[NodeId]) -> Result<Vec<Value>, Failure> {
        let (graph, head, last) = (ctx.graph, nodes[0], nodes[nodes.len() - 1]);
        let ((input, geometry), affine) =
            (ctx.binary_input(head, WORD / 2), self.layer.affine(graph, head));
        let ((plan, _), filters) = (plan(ctx.builder.cpu, geometry), ctx.filters(head, &geometry));
        let weights = ctx.builder.pack(&filters, Arc::new(SignPanels { spread: plan.spread }))?;
        let (shape, layout) = match graph[head].op {
            Op::Conv(_) => (graph.shape(last).to_vec(), Layout::Nhwc),
            _ => (vec![geometry.batch, geometry.filters], Layout::Nchw),
        };

        let (output, result) = if let Some(threshold) = &self.threshold {
            // The threshold compares the integer sums.
            let parity = parity(&geometry).filter(|_| !input.may_have_zeros());
            let k = geometry.channels * geometry.taps();
            let on_sums = |(&bounds, affine)| on_products(bounds, affine, k, parity);
            let all_bounds = Vec::from_iter(threshold.bounds.iter().zip(affine).map(on_sums));
            let comparisons = Comparisons::new(&all_bounds, true);
            let bits = ctx.builder.allocate_bits(&shape, comparisons.planes(), threshold.magnitude);
            (BinaryOutput::Bits(comparisons, bits.clone()), Value::Bits(bits))
        } else {
            let list =
                |i: usize| FusedOperand::per_channel(affine.iter().map(|pair| pair[i] as f32));
            let scales = affine.iter().any(|&pair| pair != [1.0, 0.0]);
            let scaling = scales.then(|| PostOp::MulAdd([0, 1].map(list)));
            let mut bind = |operand| match operand {
                FusedOperand::PerChannel(values) => FusedOperand::PerChannel(values),
                FusedOperand::FeatureMap(id) => {
                    let view = ctx.value_as(id, &shape);
                    let view = ctx.builder.in_layout(&view, Layout::Nhwc);
                    FusedOperand::FeatureMap(NhwcView::new(view))
                }
            };
            let epilogue = scaling.into_iter().chain(self.epilogue.clone());
            let epilogue = epilogue.map(|own| own.map(&mut bind)).collect();
            let result = ctx.result_in(last, layout);
            let output = NhwcView::new(result.reshape(&shape).expect("it is NHWC or NCHW"));
            (BinaryOutput::Floats(epilogue, output), Value::Strided(result))
        };
        ctx.builder.emit(BitLayer::new(plan, input, weights, output));
        Ok(vec![result])
    }

    /// The bound of a sign is the least subnormal, and bit counts cannot underflow.
    fn keeps_subnormals(&self) -> bool {
        true
    }
}
