//! Layer normalisation, gates and other arithmetic on each channel, in the 1×1 or dense layer that reads them.
//!
//! Without such a layer, a layer normalisation with its factors and offsets is one pass of its own.

use std::sync::Arc;

use fewmul_compiler::{
    AlgorithmId, Failure, Family, Request, Schedule,
    geometry::MatMulShape,
    lowering::{Emit, PostOp, Value},
    view::{Layout, View},
};
use fewmul_ir::{
    DType, NodeId, Op, TypedGraph, index,
    ops::{Activation, Binary},
};

use crate::{
    Cpu,
    builder::Lowering,
    conv::{
        Algorithm, Config, ConvAlgorithm, Layer, Operands,
        direct::{Direct, ONE_BY_ONE, PAIRED, Staged},
        step, viable,
    },
    cost::Machine,
    gemm::{Panels, Split},
    ops::{AffineRows, RowAffine},
    runtime::NhwcView,
    step::{Candidate, Candidates, StepPlan, memory_bound},
};

const GATED: AlgorithmId = AlgorithmId::variant(Family::Direct, "1x1-gated");

/// Rows are summed in one level, whose rounding error would show in longer ones.
const MOST_STANDARDIZED: usize = 16 << 10;

/// Nodes that amount to a [`RowAffine`].
#[derive(Clone, Debug)]
struct Prologue {
    /// The tensor that they start from, which has their shape.
    source: NodeId,
    /// Its axis of channels.
    axis: usize,
    epsilon: Option<f32>,
    /// The element-wise nodes, and the one whose result the first of them takes.
    arithmetic: (NodeId, Vec<NodeId>),
}

impl Prologue {
    /// `None` unless `nodes` treat the channels on `axis` alike in every row of an image, in a [`RowAffine`]'s order.
    fn of(graph: &TypedGraph, nodes: &[NodeId], axis: usize) -> Option<Self> {
        let (first, shape) = (&graph[nodes[0]], graph.shape(nodes[nodes.len() - 1]));
        let source = *first.inputs.iter().find(|&&id| graph.shape(id) == shape)?;
        let (mut running, mut rest, mut epsilon) = (source, nodes, None);
        if let Op::Standardize(own) = first.op {
            let covers_rows = own.groups == 1 && index::axis(own.axis, shape.len()).ok()? == axis;
            (covers_rows && axis + 1 == shape.len() && shape[axis] <= MOST_STANDARDIZED)
                .then_some(())?;
            (running, rest, epsilon) = (nodes[0], &nodes[1..], Some(own.epsilon));
        }
        let arithmetic = (running, rest.to_vec());
        let is_per_channel = |id: NodeId| {
            let mut sizes = (shape.len() - graph.shape(id).len()..).zip(graph.shape(id));
            !nodes.contains(&id)
                && graph.ty(id).dtype == DType::F32
                && sizes.all(|(at, &size)| size == 1 || at == 0 || at == axis)
        };
        // The parts that are left: the factors, the offsets and the clamp.
        let mut next_part = 0;
        for &id in rest {
            let inputs = &graph[id].inputs;
            let other = || is_per_channel(inputs[usize::from(inputs[0] == running)]);
            let parts = match graph[id].op {
                _ if graph.shape(id) != shape || graph.shape(running) != shape => return None,
                Op::Binary(Binary::Mul) if other() => 0..1,
                Op::BatchNorm(_) if axis == 1 => 0..2,
                Op::Binary(Binary::Add) if other() => 1..2,
                Op::Activation(Activation::Clamp { .. }) => 2..3,
                _ => return None,
            };
            (parts.start >= next_part).then_some(())?;
            (running, next_part) = (id, parts.end);
        }
        let are_floats = nodes.iter().chain([&source]).all(|&id| graph.ty(id).dtype == DType::F32);
        are_floats.then_some(Self { source, axis, epsilon, arithmetic })
    }

    /// The axes with the channels last.
    fn order(&self, rank: usize) -> Vec<usize> {
        (0..rank).filter(|&own| own != self.axis).chain([self.axis]).collect()
    }

    /// The source as `[row, channel]`, and what is done to it.
    fn operands(&self, ctx: &mut Lowering) -> (View, RowAffine) {
        let shape = ctx.graph.shape(self.source);
        let (channels, order) = (shape[self.axis], self.order(shape.len()));
        let (images, rows) = (
            if self.axis == 0 { 1 } else { shape[0] },
            ctx.graph.ty(self.source).elements() / channels,
        );
        let bounds = [f32::NEG_INFINITY, f32::INFINITY];
        let mut affine = RowAffine {
            epsilon: self.epsilon,
            operands: [None, None],
            bounds,
            image_rows: rows / images,
        };
        for post_op in ctx.epilogue(self.arithmetic.0, &self.arithmetic.1) {
            match post_op {
                PostOp::Binary { op, operand, .. } => {
                    let by_image = if self.axis == 0 { 0 } else { operand.strides[0] };
                    let strides = vec![by_image, operand.strides[self.axis]];
                    let mut matrix = View { shape: vec![images, channels], strides, ..operand };
                    if !matrix.is_unit(1) {
                        matrix.shape[0] = if by_image == 0 { 1 } else { images };
                        matrix =
                            ctx.builder.compact(&matrix, &[0, 1]).broadcast(&[images, channels]);
                    }
                    affine.operands[usize::from(op == Binary::Add)] = Some(matrix);
                }
                PostOp::Activation(Activation::Clamp { low, high }) => affine.bounds = [low, high],
                other => unreachable!("a prologue has no {other:?}"),
            }
        }
        let source = ctx.value(self.source).permute(&order);
        let matrix = ctx.builder.reshape(&source, &[rows, channels]);
        (ctx.builder.in_layout(&matrix, Layout::Nhwc), affine)
    }
}

/// The candidate for a layer normalisation over the last axis, if that is what the match is.
pub fn normalization(machine: &Machine, request: Request) -> Option<Candidate> {
    let axis = request.graph.shape(request.last()).len().checked_sub(1)?;
    let prologue = Prologue::of(request.graph, request.nodes, axis)?;
    Some(memory_bound(machine, request, Family::Normalize, prologue))
}

impl StepPlan for Prologue {
    fn lower(&self, ctx: &mut Lowering, nodes: &[NodeId]) -> Result<Vec<Value>, Failure> {
        let (input, affine) = self.operands(ctx);
        let result = ctx.result_in(nodes[nodes.len() - 1], Layout::Nchw);
        let output = result.reshape(&input.shape).expect("an NCHW view takes any shape");
        ctx.builder.emit(AffineRows::new(affine, NhwcView::new(input), NhwcView::new(output)));
        Ok(vec![Value::Strided(result)])
    }
}

/// A layer with a prologue.
#[derive(Clone, Debug)]
struct WithPrologue {
    prologue: Prologue,
    layer: Layer,
    id: AlgorithmId,
    algorithm: Staged,
    split: Split,
}

/// Adds the candidates for a match whose node at `head` is a layer, if those before it can be its prologue.
pub fn add_candidates(cpu: &Cpu, request: Request, head: usize, all: &mut Candidates) {
    let Some((prologue, layer)) = read(request, head) else { return };
    let (machine, geometry) = (&cpu.machine, layer.geometry);
    let traffic = machine.map_traffic(layer.input_bytes() + layer.output_bytes());
    if matches!(request.graph[layer.head].op, Op::Conv(_)) && request.preferred != Some(PAIRED) {
        all.viable.extend(GatedWeights::candidate(
            cpu,
            request.graph,
            prologue.clone(),
            layer.clone(),
        ));
    }
    for own in viable(cpu, request, &layer, &mut all.declined) {
        let is_paired = match own.algorithm.id(&geometry) {
            PAIRED => true,
            ONE_BY_ONE => false,
            _ => continue,
        };
        let algorithm = Staged::with_prologue(&geometry, is_paired);
        let (split, seconds) = algorithm.estimate(machine, &geometry);
        let plan = WithPrologue {
            prologue: prologue.clone(),
            layer: layer.clone(),
            id: own.id,
            algorithm,
            split,
        };
        all.viable.push(Candidate {
            seconds: seconds + traffic + own.packing_seconds,
            ..plan.candidate(machine)
        });
    }
}

fn read(Request { graph, nodes, .. }: Request, head: usize) -> Option<(Prologue, Layer)> {
    let (before, layer) = (&nodes[..head], Layer::of(graph, &nodes[head..])?);
    let (input, geometry) = (nodes[head - 1], &layer.geometry);
    (geometry.groups == 1 && geometry.is_pointwise() && layer.takes_only(graph, input, nodes))
        .then_some(())?;
    let rank = graph.shape(input).len();
    let axis = match &graph[layer.head].op {
        Op::Conv(_) => 1,
        Op::MatMul(own)
            if !own.transposed[0] && MatMulShape::of(graph, layer.head)?.batch.is_empty() =>
        {
            rank - 1
        }
        _ => return None,
    };
    let Op::Transpose(transpose) = &graph[input].op else {
        return Some((Prologue::of(graph, before, axis)?, layer));
    };
    // Only the channels may move, so that the rows keep their order.
    let mut order = transpose.order(rank).ok()?;
    let axis = order.remove(axis);
    Some((Prologue::of(graph, &before[..head - 1], axis).filter(|_| order.is_sorted())?, layer))
}

impl WithPrologue {
    /// Its candidate, apart from the time.
    fn candidate(self, machine: &Machine) -> Candidate {
        let alone = step::layer_candidate(
            machine,
            &self.layer,
            &(Arc::new(self.algorithm) as Algorithm),
            self.split,
        );
        Candidate { algorithm: self.id.into(), choice: Arc::new(self), ..alone }
    }
}

impl StepPlan for WithPrologue {
    fn lower(&self, ctx: &mut Lowering, _: &[NodeId]) -> Result<Vec<Value>, Failure> {
        let Self { prologue, layer, algorithm, split, .. } = self;
        let (result, output) = step::output(ctx, layer);
        let (input, affine) = prologue.operands(ctx);
        let (weights, unpacked) = step::weights(ctx, layer, &(Arc::new(*algorithm) as Algorithm))?;
        let config = Config::new(&ctx.builder.cpu.machine, &layer.geometry, *split, false);
        let operands = Operands { input, weights, unpacked, output };
        ctx.builder.push(algorithm.build_with(&config, operands, Some(affine)));
        Ok(vec![Value::Strided(result)])
    }

    fn reschedule(&self, machine: &Machine, schedule: Schedule) -> Option<Candidate> {
        let geometry = &self.layer.geometry;
        let panels = Panels::new(geometry.filters, machine.registers).count;
        let split = Split::within(
            schedule,
            Split::finest(geometry.output_pixels(), panels, machine.threads),
        )?;
        Some(Self { split, ..self.clone() }.candidate(machine))
    }
}

/// A layer on one image whose prologue is a gate. That goes into its weights, which are then packed on every run.
#[derive(Debug)]
struct GatedWeights {
    prologue: Prologue,
    layer: Layer,
}

impl GatedWeights {
    /// It pays only if there are many more pixels than filters.
    fn candidate(
        cpu: &Cpu,
        graph: &TypedGraph,
        prologue: Prologue,
        layer: Layer,
    ) -> Option<Candidate> {
        let (machine, geometry, &[gate]) =
            (&cpu.machine, layer.geometry, &prologue.arithmetic.1[..])
        else {
            return None;
        };
        // A gated weight could overflow, or be 0 where the gated input was not. Neither happens with a sigmoid's.
        let is_sigmoid = |&id: &NodeId| {
            id != prologue.source
                && matches!(
                    graph[id].op,
                    Op::Activation(Activation::Sigmoid | Activation::HardSigmoid { .. })
                )
        };
        let applies = graph[gate].op == Op::Binary(Binary::Mul)
            && graph[gate].inputs.iter().any(is_sigmoid)
            && prologue.epsilon.is_none()
            && graph.shape(gate)[0] == 1
            && !graph.is_rounded_later(layer.head);
        applies.then_some(())?;
        let algorithm = Self::algorithm();
        let (split, seconds) = algorithm.estimate(machine, &geometry);
        // Each weight is gated, is packed, and then goes to the other cores.
        let packing = 2.0 * (machine.join() + algorithm.packing_seconds(machine, &geometry));
        let traffic = machine.map_traffic(layer.input_bytes() + layer.output_bytes());
        let alone = step::layer_candidate(machine, &layer, &algorithm, split);
        let (seconds, schedule) = (seconds + packing + traffic, Schedule::Fixed);
        Some(Candidate {
            algorithm: GATED.into(),
            seconds,
            schedule,
            workspace_bytes: alone.workspace_bytes + 2 * alone.weight_bytes,
            choice: Arc::new(Self { prologue, layer }),
            ..alone
        })
    }

    fn algorithm() -> Algorithm {
        Arc::new(Direct { skips_padding: false })
    }
}

impl StepPlan for GatedWeights {
    fn lower(&self, ctx: &mut Lowering, _: &[NodeId]) -> Result<Vec<Value>, Failure> {
        let (Self { prologue, layer }, algorithm, machine) =
            (self, Self::algorithm(), &ctx.builder.cpu.machine);
        let (result, output) = step::output(ctx, layer);
        let (input, RowAffine { operands: [gate, _], .. }) = prologue.operands(ctx);
        let (filters, gate) =
            (ctx.filters(layer.head, &layer.geometry), gate.expect("it has factors"));
        let gate = View { shape: filters.shape.clone(), strides: vec![0, 0, 1, 0], ..gate };
        let gated = ctx.builder.allocate(&filters.shape, Layout::Nchw, DType::F32);
        ctx.builder.elementwise(&filters, vec![PostOp::binary(Binary::Mul, gate)], &gated);
        let layout = algorithm.layout_on(machine, &layer.geometry).expect("a layer has weights");
        let weights = Some(ctx.builder.pack_each_run(&gated, &*layout));
        let config = Config::new(
            machine,
            &layer.geometry,
            algorithm.estimate(machine, &layer.geometry).0,
            false,
        );
        ctx.builder
            .push(algorithm.build(&config, Operands { input, weights, unpacked: None, output }));
        Ok(vec![Value::Strided(result)])
    }
}
