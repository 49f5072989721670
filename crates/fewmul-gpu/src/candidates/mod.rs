//! The candidates for a match.

mod bits;
mod unfused;

use fewmul_compiler::{
    AlgorithmId, Algorithms, Alternative, Candidate, Candidates, Family, Request, Schedule,
    binary::{BinaryLayer, is_on_bits},
    geometry::{Geometry, geometry},
    lowering::support::{halves_by_maximum, is_one_pass},
};
use fewmul_ir::{
    NodeId, Op, Tensor,
    ops::{Axis, Edge},
};

use crate::{
    Format, Gpu,
    algorithm::{
        Algorithm, BlockShape, Exchange, GemmSize, WeightLayout, WinogradVariant, phases,
        with_whole_vectors,
    },
    choice::Choice,
    cost::{self, Constants, Demand, Roofline},
    source::STREAMING_THREADS,
    templates::{POST_OP, before_pooling},
};

/// Of an algorithm's block shapes, the search and tuning see this many.
const SHAPES_KEPT: usize = 3;
const K_SPLITS: [usize; 6] = [1, 2, 4, 8, 16, 32];

/// Lists and prices the candidates for one match.
pub struct Pricing<'a> {
    pub gpu: &'a Gpu,
    pub request: Request<'a>,
    /// The only block shape to consider, whatever it costs.
    pub schedule: Option<Schedule>,
}

impl Pricing<'_> {
    /// The match's first node, which is its layer if it has one.
    fn head(&self) -> NodeId {
        self.request.nodes[0]
    }

    fn op(&self) -> &Op {
        &self.request.graph[self.head()].op
    }

    fn constant_weights(&self) -> Option<&Tensor> {
        self.request.graph.constant(self.request.graph[self.head()].inputs[1])
    }

    fn candidate(
        &self,
        id: impl Into<Algorithms>,
        algorithm: Algorithm,
        demands: Vec<Demand>,
        tasks: usize,
    ) -> Candidate<Choice> {
        let seconds = Constants::of(self.gpu.target()).seconds(&demands);
        Candidate::new(id, tasks, seconds, Choice { algorithm, demands })
    }

    pub fn candidates(&self) -> Candidates<Choice> {
        let (request, facts) = (self.request, &self.gpu.facts);
        let is_binary = is_on_bits(request, facts);
        let mut all = if is_binary { self.on_bits().unwrap_or_default() } else { self.on_floats() };
        all.declined.splice(..0, BinaryLayer::declined(request, request.nodes[0], facts));
        all
    }

    fn on_floats(&self) -> Candidates<Choice> {
        let (graph, head) = (self.request.graph, self.head());
        let (chain, pools) = before_pooling(graph, self.request.nodes);
        if !is_one_pass(graph, chain) || pools && !halves_by_maximum(graph, self.request.last()) {
            return Candidates::default();
        }
        let only = |candidate| Candidates::from_iter([candidate]);
        match (geometry(graph, head), &graph[head].op) {
            (None, _) | (_, Op::Pool(_)) => only(self.memory_bound()),
            (Some(layer), Op::Conv(_)) if layer.is_depthwise() => match pools {
                true => Candidates::default(),
                false => only(self.depthwise(&layer)),
            },
            (Some(layer), _) => self.layer(&layer, pools),
        }
    }

    fn format(&self) -> Format {
        self.gpu.format_of(self.request.graph, self.head())
    }

    fn roofline(&self) -> Roofline<'_> {
        Roofline { hardware: &self.gpu.device.hardware, format: self.format() }
    }

    /// The size of the tensors that the step reads and writes, constants aside.
    fn traffic(&self) -> usize {
        let graph = self.request.graph;
        let operands = self.request.operands().filter(|&id| graph.constant(id).is_none());
        let elements = operands.chain([self.request.last()]).map(|id| graph.ty(id).elements());
        elements.sum::<usize>() * self.format().bytes()
    }

    /// The one candidate of a match without weights, which is bound by memory.
    fn memory_bound(&self) -> Candidate<Choice> {
        let (id, algorithm) = match self.op() {
            op if POST_OP(op) => (Family::Elementwise, Algorithm::Arithmetic),
            Op::Pool(_) => (Family::Pool, Algorithm::Window),
            Op::Resize(_) => (Family::Resample, Algorithm::Resample),
            Op::Pad(pad) if pad.0 != Edge::Constant => (Family::Resample, Algorithm::Resample),
            Op::Reduce(_) => (Family::Reduce, Algorithm::Reduce),
            Op::Softmax(_) | Op::Standardize(_) => (Family::Normalize, Algorithm::Reduce),
            Op::Concat(_) => {
                return self.candidate(Family::Concat, Algorithm::Movement, Vec::new(), 1);
            }
            Op::Pad(_) | Op::Shuffle(_) => (Family::Copy, Algorithm::Movement),
            _ => return self.candidate(Family::View, Algorithm::Movement, Vec::new(), 1),
        };
        let elements = self.request.graph.ty(self.request.last()).elements();
        let blocks = elements.div_ceil(STREAMING_THREADS * self.format().vector_width());
        self.candidate(id, algorithm, vec![self.roofline().stream(self.traffic())], blocks)
    }

    fn depthwise(&self, layer: &Geometry) -> Candidate<Choice> {
        let gemm = GemmSize::direct(layer);
        let blocks = (gemm.pixels * gemm.groups).div_ceil(STREAMING_THREADS * 16);
        let demands = vec![self.roofline().stream(self.traffic())];
        Candidate {
            multiplications: gemm.multiplications(),
            weight_bytes: WeightLayout::Depthwise.bytes(&gemm, Format::Fp32),
            ..self.candidate(Family::Depthwise, Algorithm::Window, demands, blocks)
        }
    }

    fn layer(&self, layer: &Geometry, pools: bool) -> Candidates<Choice> {
        let mut all = Candidates::from_iter(self.direct(layer));
        match self.winograd_decline_reason(layer) {
            Some(reason) if matches!(self.op(), Op::Conv(_)) && layer.taps() > 1 => {
                all.declined.push(Alternative::new(Family::Winograd, reason));
            }
            Some(_) => {}
            None => all.viable.extend(self.winograd(layer)),
        }

        if !self.keep_preferred(&mut all)
            && let Some(held) = self.transformed_already()
        {
            let is_other = |own: &Candidate<Choice>| match own.choice.algorithm {
                Algorithm::Winograd(tile, variant) => WeightLayout::of(tile, variant) != held,
                _ => false,
            };
            decline(&mut all, "its weights are on the device for another tile", is_other);
        }
        if pools {
            let is_dilated = layer.axes.iter().any(|axis| axis.dilation > 1);
            all.declined.clear();
            let cannot = |own: &Candidate<Choice>| {
                is_dilated || matches!(own.choice.algorithm, Algorithm::Direct(_))
            };
            decline(&mut all, "only the tiles of undilated Winograd hold whole 2x2 blocks", cannot);
        }
        all
    }

    /// Declines all but the algorithm that was asked for, and says whether that has a candidate.
    fn keep_preferred(&self, all: &mut Candidates<Choice>) -> bool {
        let Some(wanted) = self.request.preferred else { return false };
        let is_wanted = |own: &Candidate<_>| own.algorithm.0[0].satisfies(wanted);
        let is_there = all.viable.iter().any(is_wanted);
        if is_there {
            decline(all, &format!("{wanted} was asked for"), |own| !is_wanted(own));
        }
        is_there
    }

    /// A layer keeps at most one transformed layout of its weights, which later shapes share.
    fn transformed_already(&self) -> Option<WeightLayout> {
        let copies = self.gpu.weights.copies(self.constant_weights()?);
        let mut layouts = copies.iter().filter_map(|own| Some(own.layout.as_ref()?.0));
        layouts.find(|layout| layout.tile().is_some())
    }

    fn winograd_decline_reason(&self, layer: &Geometry) -> Option<&'static str> {
        let (Request { graph, preferred, .. }, [deep, down, across]) = (self.request, layer.axes);
        let is_3x3 = deep == Axis::UNIT && [down.kernel, across.kernel] == [3; 2];
        let flushes = self.format() == Format::Fp16 && self.gpu.target().flushes_subnormals();
        Some(match self.constant_weights() {
            _ if layer.transposed || !is_3x3 => "the GPU has it only for 3x3 filters",
            _ if [down.stride, across.stride] != [1; 2] => "it has a stride",
            _ if layer.groups > 1 => "it has groups",
            _ if graph.is_rounded_later(self.head()) && preferred.is_none() => {
                "its error could change the signs or the rounding that follow"
            }
            _ if flushes && preferred.is_none() => {
                "this GPU would flush small transformed inputs to zero"
            }
            None => "its weights are not constant",
            Some(_) => self.gpu.facts.winograd_decline_reason(graph, self.head(), layer.groups)?,
        })
    }

    /// The best few block shapes, and the best that needs no workspace.
    fn schedules(
        &self,
        with: impl Fn(BlockShape) -> Candidate<Choice>,
        splits: &[usize],
    ) -> Vec<Candidate<Choice>> {
        let shapes = BlockShape::shapes(self.gpu.target(), self.format());
        if let Some(number) = self.gpu.overrides.blocks {
            let splits = if number % 2 == 1 && splits.len() > 1 { 3 } else { 1 };
            return vec![with(BlockShape { splits, ..shapes[number % shapes.len()] })];
        }
        if let Some(wanted) = self.schedule {
            let each = |shape| splits.iter().map(move |&splits| BlockShape { splits, ..shape });
            let mut all = shapes.into_iter().flat_map(each).map(with);
            return Vec::from_iter(all.find(|own| own.schedule == wanted));
        }
        let by_time = |a: &Candidate<_>, b: &Candidate<_>| a.seconds.total_cmp(&b.seconds);
        let best_split = |shape| {
            splits.iter().map(|&splits| with(BlockShape { splits, ..shape })).min_by(by_time)
        };
        let mut best = Vec::from_iter(shapes.iter().copied().filter_map(best_split));
        best.sort_by(by_time);
        best.truncate(SHAPES_KEPT);
        let whole = shapes.into_iter().map(&with).min_by(by_time);
        let is_new = |whole: &Candidate<_>| best.iter().all(|own| own.schedule != whole.schedule);
        best.extend(whole.filter(is_new));
        best
    }

    fn direct(&self, layer: &Geometry) -> Vec<Candidate<Choice>> {
        let format = self.format();
        let id = match self.op() {
            Op::MatMul(_) => Family::Dense.into(),
            Op::ConvTranspose(_) => AlgorithmId::variant(Family::Direct, "transposed"),
            _ => Family::Direct.into(),
        };
        let phases = phases(layer);
        let of_phases = |layer| phases.iter().map(move |axes| GemmSize::of_phase(layer, axes));
        let padded = with_whole_vectors(layer, format);
        let gemms = Vec::from_iter(of_phases(&padded));
        let multiplications =
            of_phases(layer).map(|gemm| gemm.multiplications()).fold(0, u64::saturating_add);
        let traffic = self.traffic() / gemms.len();
        let with = |blocks: BlockShape| {
            let (mut demands, mut tasks, mut splits) = (Vec::new(), 0, 1);
            let (mut workspace_bytes, mut weight_bytes) = (0, 0);
            for gemm in &gemms {
                let fitted = blocks.fitted(gemm, format);
                let weights = WeightLayout::Direct.bytes(gemm, format);
                demands.extend(self.roofline().gemm(gemm, fitted, traffic + weights));
                tasks += fitted.count(gemm);
                splits = fitted.splits.max(splits);
                workspace_bytes = cost::partial_bytes(gemm, fitted).max(workspace_bytes);
                weight_bytes += weights;
            }
            let schedule = BlockShape { splits, ..blocks }.schedule();
            let base = self.candidate(id, Algorithm::Direct(blocks), demands, tasks);
            Candidate { schedule, multiplications, workspace_bytes, weight_bytes, ..base }
        };
        self.schedules(with, &K_SPLITS)
    }

    fn winograd(&self, layer: &Geometry) -> Vec<Candidate<Choice>> {
        let quads = |exchange| (2, WinogradVariant::Quads(exchange));
        let fused = match self.format() {
            Format::Tf32 | Format::Fp16 => {
                vec![(2, WinogradVariant::Fused), (4, WinogradVariant::Fused)]
            }
            Format::Fp32 => {
                [Exchange::Lanes, Exchange::Shared, Exchange::Private].map(quads).to_vec()
            }
        };
        let fused = fused.into_iter().map(|(tile, variant)| self.tiled(layer, tile, variant));
        fused.chain([2, 4].into_iter().flat_map(|tile| self.unfused(layer, tile))).collect()
    }

    fn tiled(&self, layer: &Geometry, tile: usize, variant: WinogradVariant) -> Candidate<Choice> {
        let (format, roofline, gemm) =
            (self.format(), self.roofline(), GemmSize::winograd(layer, tile));
        let weight_bytes = WeightLayout::of(tile, variant).bytes(&gemm, format);
        let bytes = self.traffic() + weight_bytes;
        let (mut demands, tasks, workspace_bytes, schedule) = match variant {
            WinogradVariant::Fused => {
                let blocks = BlockShape::fused(tile);
                let tasks = blocks.count(&gemm) / gemm.groups;
                (vec![roofline.fused(&gemm, tile, bytes)], tasks, 0, blocks.schedule())
            }
            WinogradVariant::Quads(exchange) => {
                let tasks = cost::quad_blocks(&gemm);
                (vec![roofline.quads(&gemm, exchange, bytes)], tasks, 0, Schedule::Fixed)
            }
            WinogradVariant::Unfused(cut) => {
                let (demands, workspace_bytes) = self.chunk_demands(&gemm, cut);
                let tasks = cut.count(&gemm) * cut.blocks.count(&cut.gemm(&gemm));
                (demands, tasks, workspace_bytes, cut.schedule(&gemm))
            }
        };
        // Recomputing spoiled outputs reads the input again, and keeps the direct layout of the weights too.
        let energies = layer.input_pixels() * size_of::<f32>();
        let input = layer.input_pixels() * layer.channels * format.bytes();
        demands.extend([input + energies, energies].map(|bytes| roofline.stream(bytes)));
        Candidate {
            schedule,
            multiplications: gemm.multiplications(),
            workspace_bytes: workspace_bytes.max(energies),
            weight_bytes: weight_bytes
                + WeightLayout::Direct
                    .bytes(&GemmSize::direct(&with_whole_vectors(layer, format)), format),
            ..self.candidate(variant.id(tile), Algorithm::Winograd(tile, variant), demands, tasks)
        }
    }
}

/// Takes candidates out, and notes the reason once for each algorithm.
fn decline(all: &mut Candidates<Choice>, reason: &str, goes: impl Fn(&Candidate<Choice>) -> bool) {
    for gone in all.viable.extract_if(.., |own| goes(own)) {
        let alternative = Alternative::new(gone.algorithm, reason);
        if !all.declined.contains(&alternative) {
            all.declined.push(alternative);
        }
    }
}
