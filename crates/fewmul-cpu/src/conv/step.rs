//! A layer as a step of its own, and the lowering of a layer's operands, which fusions use too.

use std::sync::Arc;

use fewmul_compiler::{
    Failure, Request, Schedule,
    geometry::MatMulShape,
    lowering::{Emit, PostOp, Value, change_operands},
    view::{Layout, View},
};
use fewmul_ir::{DType, NodeId};

use super::{Algorithm, Config, InputLayout, Layer, Operands, Unpacked, Viable, viable};
use crate::{
    Cpu,
    builder::Lowering,
    cost::Machine,
    epilogue::OutputStage,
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
        let (result, output) = output_stage(ctx, layer);
        let input = input(ctx, layer, algorithm.input_layout(&layer.geometry));
        let (weights, unpacked) = weights(ctx, layer, algorithm)?;
        let config =
            Config::new(&ctx.builder.cpu.machine, &layer.geometry, *split, layer.fused.pools);
        ctx.builder.push(algorithm.build(&config, Operands { input, weights, unpacked, output }));
        Ok(vec![Value::Strided(result)])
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

/// Gives a layer's result its memory. Returns that, and the output stage that writes it.
pub fn output_stage(ctx: &mut Lowering, layer: &Layer) -> (View, OutputStage) {
    let (result, bias, epilogue, output) = epilogue_and_result(ctx, layer);
    (result, OutputStage::new(bias, epilogue, output))
}

/// A layer's result in new or assigned memory, its bias, its epilogue, and the result as its kernel sees it.
pub fn epilogue_and_result(
    ctx: &mut Lowering,
    layer: &Layer,
) -> (View, Option<View>, Vec<PostOp>, View) {
    let (graph, &Layer { head, last, .. }) = (ctx.graph, layer);
    let result = match MatMulShape::of(graph, head) {
        Some(product) if !product.batch.is_empty() => {
            let shape = [&product.batch[..], &[product.sizes[0], product.sizes[2]]].concat();
            let result = ctx.builder.allocate_in_order(&shape, &product.pixel_order(), DType::F32);
            ctx.builder.reshape(&result, graph.shape(last))
        }
        Some(_) => ctx.result_in(last, Layout::Nchw),
        None => ctx.result_in(last, Layout::Nhwc),
    };
    let (mut epilogue, bias) = (ctx.epilogue(head, &layer.fused.nodes), bias(ctx, head));
    change_operands(&mut epilogue, |view| as_nhwc(ctx, layer, view.clone()));
    let output = as_nhwc(ctx, layer, result.clone());
    (result, bias, epilogue, output)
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

/// A layer's weights as `algorithm` needs them: packed and, if it has a tile, unpacked too.
pub fn weights(
    ctx: &mut Lowering,
    layer: &Layer,
    algorithm: &Algorithm,
) -> Result<(Option<View>, Option<Unpacked>), Failure> {
    let Some(layout) = algorithm.layout_on(&ctx.builder.cpu.machine, &layer.geometry) else {
        return Ok((None, None));
    };
    let source = ctx.filters(layer.head, &layer.geometry);
    let packed = ctx.builder.pack(&source, layout)?;
    Ok((Some(packed), algorithm.tile().map(|_| Unpacked::new(&mut ctx.builder, source))))
}
