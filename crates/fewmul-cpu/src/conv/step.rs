//! A layer as a step of its own, and the lowering of a layer's operands, which fusions use too.

use std::sync::Arc;

use fewmul_compiler::{
    Failure, Request, Schedule,
    geometry::MatMulShape,
    lowering::{Emit, Value},
    view::{Layout, View},
};
use fewmul_ir::{NodeId, Op, ops::QLinear};

use super::{Algorithm, Config, InputLayout, Layer, Operands, Unpacked, Viable, viable};
use crate::{
    Cpu,
    builder::Lowering,
    cost::Machine,
    epilogue::{ByteOp, Epilogue, Int8Epilogue, LayerOutput, Requantization},
    gemm::{Panels, Split},
    step::{Candidate, Candidates, StepPlan},
};

/// A layer, its algorithm and its schedule.
#[derive(Debug)]
struct LayerStep {
    layer: Layer,
    algorithm: Algorithm,
    split: Split,
}

/// Adds a candidate for each algorithm that a lone layer may have.
pub fn add_candidates(cpu: &Cpu, request: Request, layer: &Layer, all: &mut Candidates) {
    let machine = &cpu.machine;
    let traffic = machine.map_traffic(layer.input_bytes() + layer.output_bytes());
    for Viable { algorithm, id, packing_seconds } in viable(cpu, request, layer, &mut all.declined)
    {
        let (split, seconds) = algorithm.estimate(machine, &layer.geometry);
        let candidate = layer_candidate(machine, layer, &algorithm, split);
        let seconds = seconds + traffic + packing_seconds;
        all.viable.push(Candidate { algorithm: id.into(), seconds, ..candidate });
    }
}

/// A layer's candidate under `split`, apart from its time.
pub fn layer_candidate(
    machine: &Machine,
    layer: &Layer,
    algorithm: &Algorithm,
    split: Split,
) -> Candidate {
    let (geometry, config) =
        (&layer.geometry, Config::new(machine, &layer.geometry, split, layer.fused.pools));
    let step = LayerStep { layer: layer.clone(), algorithm: Arc::clone(algorithm), split };
    Candidate {
        algorithm: algorithm.id(geometry).into(),
        schedule: algorithm.gemm_rows(geometry).map_or(Schedule::Fixed, |_| split.into()),
        tasks: algorithm.tasks(&config),
        multiplications: algorithm.multiplications(geometry) as u64,
        seconds: 0.0,
        workspace_bytes: algorithm.scratch_bytes(&config) * machine.threads,
        weight_bytes: algorithm.weight_bytes(machine, geometry),
        choice: Arc::new(step),
    }
}

impl LayerStep {
    /// The finest split of its GEMM, if it has one.
    fn finest(&self, machine: &Machine) -> Option<Split> {
        let geometry = &self.layer.geometry;
        let panels = geometry.groups * Panels::new(geometry.filters, machine.registers).count;
        Some(Split::finest(self.algorithm.gemm_rows(geometry)?, panels, machine.threads))
    }
}

impl StepPlan for LayerStep {
    fn lower(&self, ctx: &mut Lowering, _: &[NodeId]) -> Result<Vec<Value>, Failure> {
        let Self { layer, algorithm, split } = self;
        let (result, output) = output(ctx, layer);
        let input = input(ctx, layer, algorithm.input_layout(&layer.geometry));
        let (weights, unpacked) = weights(ctx, layer, algorithm)?;
        let config =
            Config::new(&ctx.builder.cpu.machine, &layer.geometry, *split, layer.fused.pools);
        ctx.builder.push(algorithm.build(&config, Operands { input, weights, unpacked, output }));
        Ok(vec![Value::Strided(result)])
    }

    /// Only a requantisation in fp32 could meet subnormals, and it is defined with them.
    fn keeps_subnormals(&self) -> bool {
        self.layer.is_int8()
    }

    fn neighbours(&self, machine: &Machine) -> Vec<Schedule> {
        let (Some(finest), Split { groups, parts }) = (self.finest(machine), self.split) else {
            return Vec::new();
        };
        let schedule = |(groups, parts): (usize, usize)| {
            let groups =
                groups.next_multiple_of(machine.threads.div_ceil(parts)).min(finest.groups);
            Split { groups, parts }.into()
        };
        let other_parts = if parts == 1 { finest.parts } else { 1 };
        let near = [(groups.div_ceil(2), parts), (groups * 2, parts), (groups, other_parts)];
        near.map(schedule).into()
    }

    fn reschedule(&self, machine: &Machine, schedule: Schedule) -> Option<Candidate> {
        let split = Split::within(schedule, self.finest(machine)?)?;
        Some(layer_candidate(machine, &self.layer, &self.algorithm, split))
    }
}

/// The bias of the layer that starts at `head`, if it has one.
pub fn bias(ctx: &mut Lowering, head: NodeId) -> Option<View> {
    ctx.graph[head].inputs.get(2).map(|&id| ctx.value_in(id, Layout::Nchw))
}

/// Gives a layer's result its memory. Returns that, and how the layer's kernel writes it.
pub fn output(ctx: &mut Lowering, layer: &Layer) -> (View, LayerOutput) {
    let (graph, &Layer { head, last, .. }) = (ctx.graph, layer);
    if let Some(order) = &layer.fused.transposition {
        let stored = ctx.builder.allocate(graph.shape(head), Layout::Nchw, layer.dtypes[1]);
        let output = LayerOutput {
            epilogue: epilogue(ctx, layer),
            result: as_nhwc(ctx, layer, stored.clone()),
        };
        return (stored.permute(order), output);
    }
    let result = match MatMulShape::of(graph, head) {
        Some(product) if !product.batch.is_empty() => {
            let shape = [&product.batch[..], &[product.sizes[0], product.sizes[2]]].concat();
            let result =
                ctx.builder.allocate_in_order(&shape, &product.pixel_order(), layer.dtypes[1]);
            ctx.builder.reshape(&result, graph.shape(last))
        }
        Some(_) => ctx.result_in(last, Layout::Nchw),
        None => ctx.result_in(last, Layout::Nhwc),
    };
    let output =
        LayerOutput { epilogue: epilogue(ctx, layer), result: as_nhwc(ctx, layer, result.clone()) };
    (result, output)
}

/// What a layer does after its sums, with any residual in NHWC.
pub fn epilogue(ctx: &mut Lowering, layer: &Layer) -> Epilogue {
    let (graph, Layer { head, geometry, fused, .. }) = (ctx.graph, layer);
    let mut epilogue = match &graph[*head].op {
        Op::QLinear(QLinear::Layer(own)) => {
            let requantization =
                Arc::new(Requantization::new(own, geometry.groups * geometry.filters));
            let (ops, residual) = byte_ops(ctx, *head, &fused.nodes);
            let input_zero_point = ctx.value(graph[*head].inputs[2]);
            Epilogue::Int8(Int8Epilogue { requantization, input_zero_point, ops, residual })
        }
        _ if layer.is_int8() => Epilogue::Bytes,
        _ => {
            let added = fused.bias.map(|id| ctx.value_as(id, &[geometry.filters]));
            let bias =
                added.map(|view| ctx.builder.in_layout(&view, Layout::Nchw)).or(bias(ctx, *head));
            Epilogue::Floats { post_ops: ctx.epilogue(fused.start, &fused.nodes), bias }
        }
    };
    if let Some(residual) = epilogue.residual() {
        if let Some(order) = &fused.transposition {
            let mut back = Vec::from_iter(0..order.len());
            back.sort_by_key(|&axis| order[axis]);
            *residual = residual.permute(&back);
        }
        *residual = as_nhwc(ctx, layer, residual.clone());
    }
    epilogue
}

/// What element-wise `nodes` do to the bytes of `running`, one after another, and the other operand of the one
/// that is binary.
pub fn byte_ops(
    ctx: &mut Lowering,
    mut running: NodeId,
    nodes: &[NodeId],
) -> (Vec<ByteOp>, Option<View>) {
    let (graph, mut ops, mut other) = (ctx.graph, Vec::new(), None);
    for &id in nodes {
        let (Op::QLinear(op), inputs) = (&graph[id].op, &graph[id].inputs) else {
            unreachable!("it is on bytes")
        };
        let swapped = inputs[0] != running;
        if let QLinear::Binary(..) = op {
            other = Some(ctx.value(inputs[usize::from(!swapped)]).broadcast(graph.shape(id)));
        }
        ops.push(ByteOp::new(op, swapped));
        running = id;
    }
    (ops, other)
}

/// A layer's input in `layout`, copied if it has to be.
pub fn input(ctx: &mut Lowering, layer: &Layer, layout: InputLayout) -> View {
    let view = ctx.value(ctx.graph[layer.head].inputs[0]);
    let product = MatMulShape::of(ctx.graph, layer.head);
    if layout == InputLayout::Strided && product.is_none() && view.strides.iter().all(|&s| s >= 0) {
        return view;
    }
    let view =
        as_nhwc(ctx, layer, product.map_or(view.clone(), |product| product.operand(0, &view)));
    match layout == InputLayout::DenseNhwc && view.pixel_stride() != Some(view.shape[1]) {
        true => ctx.builder.compact(&view, &Layout::Nhwc.order(view.shape.len())),
        false => view,
    }
}

/// An operand or the result of a layer as an NHWC feature map, copied if it has to be.
fn as_nhwc(ctx: &mut Lowering, layer: &Layer, mut view: View) -> View {
    if let Some(product @ MatMulShape { batch, sizes: [rows, ..], .. }) =
        &MatMulShape::of(ctx.graph, layer.head)
    {
        let channels = view.elements() / rows;
        let shape = [&batch[..], &[*rows, channels / layer.geometry.groups]].concat();
        view = ctx.builder.reshape(&view, &shape).permute(&product.pixel_order());
        view = ctx.builder.reshape(&view, &[*rows, channels]);
    }
    ctx.builder.in_layout(&view, Layout::Nhwc)
}

/// A layer's weights as `algorithm` needs them: packed and, if it may recompute outputs from them, unpacked too.
pub fn weights(
    ctx: &mut Lowering,
    layer: &Layer,
    algorithm: &Algorithm,
) -> Result<(Option<View>, Option<Unpacked>), Failure> {
    let Some(layout) = algorithm.layout_on(&ctx.builder.cpu.machine, &layer.geometry) else {
        return Ok((None, None));
    };
    let source = match ctx.graph.constant(ctx.graph[layer.head].inputs[1]) {
        // They are packed from their own bytes. As an ordinary operand, int8 would become floats.
        Some(integers) if layer.is_int8() => {
            let integers = ctx.builder.constant(integers.clone());
            ctx.filters_in(layer.head, &layer.geometry, &integers)
        }
        _ => ctx.filters(layer.head, &layer.geometry),
    };
    let packed = ctx.builder.pack(&source, layout)?;
    Ok((Some(packed), algorithm.needs_unpacked().then(|| Unpacked::new(&mut ctx.builder, source))))
}
