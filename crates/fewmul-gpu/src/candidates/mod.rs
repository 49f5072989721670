//! The candidates for a match.

mod bits;

use fewmul_compiler::{
    AlgorithmId, Algorithms, Alternative, Candidate, Candidates, Family, Request, Schedule,
    binary::{BinaryLayer, is_on_bits},
    geometry::{Geometry, geometry},
    lowering::support::{halves_by_maximum, is_one_pass},
};
use fewmul_ir::{
    Op,
    ops::{Axis, Edge},
};

use crate::{
    Format, Gpu,
    algorithm::{Algorithm, Blocks, Exchange, Sizes, Walk, WeightLayout, WinogradVariant, phases},
    choice::Choice,
    cost::{self, Constants, Demand, Roofline},
    source::STREAMING_THREADS,
    templates::{POST_OP, before_pooling},
};

/// Of an algorithm's block shapes, the search and tuning see this many.
const SHAPES_OFFERED: usize = 3;
const SPLITS: [usize; 6] = [1, 2, 4, 8, 16, 32];

/// Lists and prices the candidates for one match.
pub struct Pricing<'a> {
    pub gpu: &'a Gpu,
    pub request: Request<'a>,
    /// The only block shape to consider, whatever it costs.
    pub schedule: Option<Schedule>,
}

impl Pricing<'_> {
    fn candidate(
        &self,
        id: impl Into<Algorithms>,
        algorithm: Algorithm,
        demands: Vec<Demand>,
        tasks: usize,
    ) -> Candidate<Choice> {
        let seconds = Constants::of(&self.gpu.device.hardware.target).seconds(&demands);
        Candidate::new(id, tasks, seconds, Choice { algorithm, demands })
    }

    pub fn candidates(&self) -> Candidates<Choice> {
        let (request, facts) = (self.request, &self.gpu.facts);
        let mut all = if is_on_bits(request, facts) {
            self.on_bits().unwrap_or_default()
        } else {
            self.on_floats()
        };
        all.declined.splice(..0, BinaryLayer::declined(request, request.nodes[0], facts));
        all
    }

    fn on_floats(&self) -> Candidates<Choice> {
        let (graph, head) = (self.request.graph, self.request.nodes[0]);
        let (chain, pools) = before_pooling(graph, self.request.nodes);
        if !is_one_pass(graph, chain) || pools && !halves_by_maximum(graph, self.request.last()) {
            return Candidates::default();
        }
        let only = |candidate| Candidates::from_iter([candidate]);
        match (geometry(graph, head), &graph[head].op) {
            (None, _) | (_, Op::Pool(_)) => only(self.glue()),
            (Some(layer), Op::Conv(_)) if layer.is_depthwise() => match pools {
                true => Candidates::default(),
                false => only(self.depthwise(&layer)),
            },
            (Some(layer), _) => self.layer(&layer, pools),
        }
    }

    fn format(&self) -> Format {
        self.gpu.format_of(self.request.graph, self.request.nodes[0])
    }

    fn roofline(&self) -> Roofline<'_> {
        Roofline { hardware: &self.gpu.device.hardware, format: self.format() }
    }

    /// The size of the tensors that the step reads and writes, constants aside.
    fn traffic(&self) -> usize {
        let outer = self.request.operands().filter(|&id| self.request.graph.constant(id).is_none());
        outer
            .chain([self.request.last()])
            .map(|id| self.request.graph.ty(id).elements())
            .sum::<usize>()
            * self.format().bytes()
    }

    fn glue(&self) -> Candidate<Choice> {
        let (id, algorithm) = match &self.request.graph[self.request.nodes[0]].op {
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
        let blocks = self
            .request
            .graph
            .ty(self.request.last())
            .elements()
            .div_ceil(STREAMING_THREADS * self.format().per_chunk());
        self.candidate(id, algorithm, vec![self.roofline().stream(self.traffic())], blocks)
    }

    fn depthwise(&self, layer: &Geometry) -> Candidate<Choice> {
        let product = Sizes::direct(layer, &layer.axes.map(Walk::of));
        let blocks = (product.pixels * product.groups).div_ceil(STREAMING_THREADS * 16);
        let demands = vec![self.roofline().stream(self.traffic())];
        Candidate {
            multiplications: product.multiplications(),
            weight_bytes: WeightLayout::Depthwise.elements(&product, Format::Fp32)
                * size_of::<f32>(),
            ..self.candidate(Family::Depthwise, Algorithm::Window, demands, blocks)
        }
    }

    fn layer(&self, layer: &Geometry, pools: bool) -> Candidates<Choice> {
        let mut all = Candidates::from_iter(self.direct(layer));
        match self.winograd_decline_reason(layer) {
            Some(reason)
                if matches!(self.request.graph[self.request.nodes[0]].op, Op::Conv(_))
                    && layer.taps() > 1 =>
            {
                all.declined.push(Alternative::new(Family::Winograd, reason));
            }
            Some(_) => {}
            None => all.viable.extend(self.winograd(layer)),
        }

        if !self.keep_preferred(&mut all)
            && let Some(held) = self.transformed_already()
        {
            let is_other = |own: &Candidate<Choice>| matches!(own.choice.algorithm, Algorithm::Winograd(tile, variant) if WeightLayout::of(tile, variant) != held);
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

    /// Declines all but the algorithm that was asked for, and says whether that is on offer.
    fn keep_preferred(&self, all: &mut Candidates<Choice>) -> bool {
        let Some(wanted) = self.request.preferred else { return false };
        let is_wanted = |own: &Candidate<_>| own.algorithm.0[0].satisfies(wanted);
        let is_offered = all.viable.iter().any(is_wanted);
        if is_offered {
            decline(all, &format!("{wanted} was asked for"), |own| !is_wanted(own));
        }
        is_offered
    }

    /// A layer keeps at most one transformed form of its weights, which later shapes share.
    fn transformed_already(&self) -> Option<WeightLayout> {
        let weights =
            self.request.graph.constant(self.request.graph[self.request.nodes[0]].inputs[1])?;
        let copies = self.gpu.weights.copies(weights);
        copies
            .iter()
            .filter_map(|own| Some(own.layout.as_ref()?.0))
            .find(|own| own.tile().is_some())
    }

    fn winograd_decline_reason(&self, layer: &Geometry) -> Option<&'static str> {
        let (head, [deep, down, across]) = (self.request.nodes[0], layer.axes);
        let weights = self.request.graph.constant(self.request.graph[head].inputs[1]);
        Some(match weights {
            _ if layer.transposed
                || deep != Axis::UNIT
                || [down.kernel, across.kernel] != [3; 2] =>
            {
                "the GPU has it only for 3x3 filters"
            }
            _ if [down.stride, across.stride] != [1; 2] => "it has a stride",
            _ if layer.groups > 1 => "it has groups",
            _ if self.request.graph.is_rounded_later(head) && self.request.preferred.is_none() => {
                "its error could change the signs or the rounding that follow"
            }
            _ if self.format() == Format::Fp16
                && self.gpu.device.hardware.target.flushes_subnormals()
                && self.request.preferred.is_none() =>
            {
                "this GPU would flush small transformed inputs to zero"
            }
            None => "its weights are not constant",
            Some(_) => {
                self.gpu.facts.winograd_decline_reason(self.request.graph, head, layer.groups)?
            }
        })
    }

    /// The best few block shapes, and the best that needs no workspace.
    fn schedules(
        &self,
        with: impl Fn(Blocks) -> Candidate<Choice>,
        splits: &[usize],
    ) -> Vec<Candidate<Choice>> {
        let shapes = Blocks::shapes(&self.gpu.device.hardware.target, self.format());
        if let Some(number) = self.gpu.overrides.blocks {
            let splits = if number % 2 == 1 && splits.len() > 1 { 3 } else { 1 };
            return vec![with(Blocks { splits, ..shapes[number % shapes.len()] })];
        }
        if let Some(wanted) = self.schedule {
            let each = |shape| splits.iter().map(move |&splits| Blocks { splits, ..shape });
            let mut all = shapes.into_iter().flat_map(each).map(with);
            return Vec::from_iter(all.find(|own| own.schedule == wanted));
        }
        let by_time = |a: &Candidate<_>, b: &Candidate<_>| a.seconds.total_cmp(&b.seconds);
        let best_split =
            |shape| splits.iter().map(|&splits| with(Blocks { splits, ..shape })).min_by(by_time);
        let mut best = Vec::from_iter(shapes.into_iter().filter_map(best_split));
        best.sort_by(by_time);
        best.truncate(SHAPES_OFFERED);
        let whole = shapes.into_iter().map(&with).min_by(by_time);
        let is_new = |whole: &Candidate<_>| best.iter().all(|own| own.schedule != whole.schedule);
        best.extend(whole.filter(is_new));
        best
    }

    fn direct(&self, layer: &Geometry) -> Vec<Candidate<Choice>> {
        let format = self.format();
        let id = match self.request.graph[self.request.nodes[0]].op {
            Op::MatMul(_) => Family::Dense.into(),
            Op::ConvTranspose(_) => AlgorithmId::variant(Family::Direct, "transposed"),
            _ => Family::Direct.into(),
        };
        let products =
            Vec::from_iter(phases(layer).iter().map(|walks| Sizes::direct(layer, walks)));
        let weight_bytes =
            |product| WeightLayout::Direct.elements(product, format) * format.bytes();
        let traffic = self.traffic() / products.len();
        let with = |blocks: Blocks| {
            let fitted =
                || products.iter().map(move |product| (product, blocks.fitted(product, format)));
            let demands = fitted().flat_map(|(product, blocks)| {
                self.roofline().product(product, blocks, traffic + weight_bytes(product))
            });
            let splits = fitted().map(|(_, blocks)| blocks.splits).max().unwrap_or(1);
            Candidate {
                schedule: Blocks { splits, ..blocks }.schedule(),
                multiplications: products
                    .iter()
                    .map(Sizes::multiplications)
                    .fold(0, u64::saturating_add),
                workspace_bytes: fitted()
                    .map(|(product, blocks)| cost::partial_bytes(product, blocks))
                    .max()
                    .unwrap_or(0),
                weight_bytes: products.iter().map(weight_bytes).sum(),
                ..self.candidate(
                    id,
                    Algorithm::Direct(blocks),
                    demands.collect(),
                    fitted().map(|(product, blocks)| blocks.count(product)).sum(),
                )
            }
        };
        self.schedules(with, &SPLITS)
    }

    fn winograd(&self, layer: &Geometry) -> Vec<Candidate<Choice>> {
        let fused = match self.format() {
            Format::Fp16 => vec![(2, WinogradVariant::Fused), (4, WinogradVariant::Fused)],
            Format::Fp32 => [Exchange::Lanes, Exchange::Shared, Exchange::Private]
                .map(|by| (2, WinogradVariant::Quads(by)))
                .to_vec(),
        };
        let unfused = |tile| {
            self.schedules(|blocks| self.tiled(layer, tile, WinogradVariant::Unfused(blocks)), &[1])
        };
        let fused = fused.into_iter().map(|(tile, variant)| self.tiled(layer, tile, variant));
        fused.chain([2, 4].into_iter().flat_map(unfused)).collect()
    }

    fn tiled(&self, layer: &Geometry, tile: usize, variant: WinogradVariant) -> Candidate<Choice> {
        let (format, roofline, product) =
            (self.format(), self.roofline(), Sizes::winograd(layer, tile));
        let weight_bytes =
            WeightLayout::of(tile, variant).elements(&product, format) * format.bytes();
        let bytes = self.traffic() + weight_bytes;
        let (mut demands, tasks, workspace_bytes, schedule) = match variant {
            WinogradVariant::Fused => {
                let blocks = Blocks::fused(tile, &roofline.hardware.target);
                (
                    vec![roofline.fused(&product, tile, bytes)],
                    blocks.count(&product) / product.groups,
                    0,
                    blocks.schedule(),
                )
            }
            WinogradVariant::Quads(exchange) => (
                vec![roofline.quads(&product, exchange, bytes)],
                cost::quad_blocks(&product),
                0,
                Schedule::Fixed,
            ),
            WinogradVariant::Unfused(blocks) => {
                let rows = product.groups * product.pixels;
                let inputs =
                    rows * product.depth.next_multiple_of(format.per_chunk()) * format.bytes();
                let sums = rows * product.filters.next_multiple_of(4) * size_of::<f32>();
                let mut demands = roofline.product(&product, blocks, inputs + weight_bytes + sums);
                demands.extend([inputs + self.traffic(), sums].map(|bytes| roofline.stream(bytes)));
                (demands, blocks.count(&product), inputs + sums, blocks.schedule())
            }
        };
        // Mending reads the input again, and keeps the weights of a direct product too.
        let direct = Sizes::direct(layer, &layer.axes.map(Walk::of));
        let energies = layer.input_pixels() * size_of::<f32>();
        let input = layer.input_pixels() * layer.channels * format.bytes();
        demands.extend([input + energies, energies].map(|bytes| roofline.stream(bytes)));
        Candidate {
            schedule,
            multiplications: product.multiplications(),
            workspace_bytes: workspace_bytes.max(energies),
            weight_bytes: weight_bytes
                + WeightLayout::Direct.elements(&direct, format) * format.bytes(),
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
