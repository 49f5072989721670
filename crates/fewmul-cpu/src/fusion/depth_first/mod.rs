//! Depth-first tiling: a chain of layers runs in strips of a few rows, so that the feature maps between
//! them stay in a core's cache and never exist whole.

mod cost;
mod kernel;
mod mean;
mod rows;

use std::sync::Arc;

use fewmul_compiler::{
    Algorithms, Alternative, Failure, Request, Schedule,
    geometry::Geometry,
    lowering::{Emit, Value},
    view::{Layout, View},
};
use fewmul_ir::{NodeId, TypedGraph, ops::Statistic};

use self::{
    cost::{Chain, Cut, weight_bytes},
    kernel::{DepthFirstKernel, INPUT, OUTPUT, RESIDUAL},
    mean::is_global_mean,
    rows::LayerRows,
};
use crate::{
    Cpu,
    builder::Lowering,
    conv::{Algorithm, Layer, Operands, Tile, Viable, step, viable},
    cost::Machine,
    epilogue::LayerOutput,
    ops::{Reduction, ReductionOp},
    runtime::Binding,
    step::{Candidate, Candidates, StepPlan},
};

/// The expected error that the layers may have together. A step is held to 2e-5, as a layer is.
const ERROR_BUDGET: f64 = 1.5e-5;
/// The same if a layer is in 16 bits, for which a step is held to 1e-3.
const INT16_ERROR_BUDGET: f64 = 7.5e-4;

#[derive(Debug)]
struct DepthFirst {
    chain: Vec<(Layer, Algorithm)>,
    /// The rows of the last layer's output in a strip.
    height: usize,
    /// Whether the step also gives the mean of each channel of that output.
    has_mean: bool,
}

/// Adds a candidate for each limit on Winograd's tiles, so that the search can trade their weights for speed.
pub fn add_candidates(cpu: &Cpu, request: Request, layers: &[Layer], all: &mut Candidates) {
    add_chains(cpu, request, (layers, false), all);
}

/// As [`add_candidates`], for a match of one layer or more that ends with a Reduce.
pub fn add_candidates_with_mean(cpu: &Cpu, request: Request, all: &mut Candidates) {
    let (&mean, nodes) = request.nodes.split_last().expect("a match has nodes");
    let is_mean = is_global_mean(request.graph, mean)
        && request.graph[mean].inputs[0] == nodes[nodes.len() - 1];
    if let Some(layers) = Layer::chain(request.graph, nodes, false).filter(|_| is_mean) {
        add_chains(cpu, request, (&layers, true), all);
    }
}

fn add_chains(
    cpu: &Cpu,
    request: Request,
    (layers, has_mean): (&[Layer], bool),
    all: &mut Candidates,
) {
    if let Some(reason) = decline_reason(request.graph, layers) {
        return all.declined.push(Alternative::new("strips", reason));
    }
    let machine = &cpu.machine;
    let rank = |layer: &Layer| {
        let mut own = viable(cpu, request, layer, &mut all.declined);
        let seconds =
            |own: &Viable| own.algorithm.estimate(machine, &layer.geometry).1 + own.packing_seconds;
        // The bits of positive floats are in the same order as the floats.
        own.sort_by_cached_key(|own| seconds(own).to_bits());
        own
    };
    let ranked = Vec::from_iter(layers.iter().map(rank));
    all.declined.dedup();
    // A layer that is fastest in 16 bits on its own need not be so in strips.
    let formats = [false].into_iter().chain(cpu.int16.map(|_| true));
    let limits = [0].into_iter().chain(Tile::POINTS);
    for (allows_int16, limit) in
        formats.flat_map(|own| limits.clone().map(move |limit| (own, limit)))
    {
        let is_allowed = |Viable { algorithm, .. }: &&Viable| {
            algorithm.tile().is_none_or(|tile| tile.width() <= limit)
                && (allows_int16 || !algorithm.is_int16())
        };
        let chosen = ranked.iter().map(|own| own.iter().find(is_allowed));
        let Some(chosen) = chosen.collect::<Option<Vec<_>>>() else { continue };
        let ids = Algorithms(chosen.iter().map(|own| own.id).collect());
        let algorithms = chosen.iter().map(|own| Arc::clone(&own.algorithm));
        let chain = Vec::from_iter(layers.iter().cloned().zip(algorithms));
        if is_accurate(&chain) && all.viable.iter().all(|known| known.algorithm != ids) {
            let (cut, seconds) = Cut::best(machine, &chain);
            let seconds = seconds + chosen.iter().map(|own| own.packing_seconds).sum::<f64>();
            let seconds = seconds + if has_mean { cut.mean_seconds() } else { 0.0 };
            all.viable.push(Candidate { seconds, ..candidate(&cut, has_mean) });
        }
    }
}

fn decline_reason(graph: &TypedGraph, layers: &[Layer]) -> Option<&'static str> {
    if graph.shape(layers[0].head).len() != 4 {
        return Some("strips need maps with two axes");
    }
    if layers[0].dtypes[0] != layers[layers.len() - 1].dtypes[1] {
        return Some("their feature maps have to have one type");
    }
    let has_inner_residual =
        layers.iter().rev().skip(1).any(|layer| layer.fused.residual.is_some());
    let of_a_layer = layers.iter().find_map(|layer| LayerRows::decline_reason(&layer.geometry));
    of_a_layer.or(has_inner_residual.then_some("only their last layer can add a residual"))
}

fn is_accurate(chain: &Chain) -> bool {
    let variances = chain.iter().map(|(layer, own)| own.expected_error(&layer.geometry).powi(2));
    let has_int16 = chain.iter().any(|(_, own)| own.is_int16());
    variances.sum::<f64>().sqrt() <= if has_int16 { INT16_ERROR_BUDGET } else { ERROR_BUDGET }
}

/// The candidate for a chain that is cut so, apart from its time.
fn candidate(cut: &Cut, has_mean: bool) -> Candidate {
    let &Cut { machine, chain, height, .. } = cut;
    let multiplications = chain.iter().map(|(layer, own)| own.multiplications(&layer.geometry));
    Candidate {
        algorithm: Algorithms(chain.iter().map(|(layer, own)| own.id(&layer.geometry)).collect()),
        schedule: Schedule::DepthFirst { height },
        tasks: cut.count,
        multiplications: multiplications.sum::<f64>() as u64,
        seconds: 0.0,
        workspace_bytes: cut.scratch_bytes().saturating_mul(machine.threads),
        weight_bytes: weight_bytes(machine, chain),
        choice: Arc::new(DepthFirst { chain: chain.to_vec(), height, has_mean }),
    }
}

impl StepPlan for DepthFirst {
    fn lower(&self, ctx: &mut Lowering, nodes: &[NodeId]) -> Result<Vec<Value>, Failure> {
        let (chain, (first, first_algorithm)) = (&self.chain[..], &self.chain[0]);
        let (result, LayerOutput { epilogue: mut end, result: output }) =
            step::output(ctx, &chain[chain.len() - 1].0);
        let input = step::input(ctx, first, first_algorithm.input_layout(&first.geometry));
        let residual = end.residual().cloned();
        let mut operands = Vec::new();
        for (i, (layer, algorithm)) in chain.iter().enumerate() {
            let epilogue =
                if i + 1 < chain.len() { step::epilogue(ctx, layer) } else { end.clone() };
            operands.push((step::weights(ctx, layer, algorithm)?, epilogue));
        }
        let dtype = ctx.builder.code.buffer(&output).dtype;
        let windows = [INPUT, OUTPUT, RESIDUAL]
            .map(|i| ctx.builder.external(Binding::Window(i), &[], dtype).buffer);
        // A window has the strides of the feature map that it looks at. Those between the layers have no gaps.
        let window = |index: usize, channels, sizes: [usize; 3], outer: Option<&View>| {
            let shape = [1, channels, sizes[1], sizes[2]];
            let dense = View::dense(windows[index], &shape, Layout::Nhwc);
            View { strides: outer.unwrap_or(&dense).strides.clone(), ..dense }
        };
        let cut = Cut::new(&ctx.builder.cpu.machine, chain, self.height);
        let build = |i: usize, part: Geometry| {
            let ((weights, unpacked), mut epilogue) = operands[i].clone();
            let (config, filters, sizes) =
                (cut.config(i, &part), part.groups * part.filters, part.output_sizes());
            if let Some(whole) = epilogue.residual() {
                *whole = window(RESIDUAL, filters, sizes, Some(whole));
            }
            let stored = sizes.map(|size| size >> u8::from(config.pools));
            let output = window(OUTPUT, filters, stored, (i + 1 == chain.len()).then_some(&output));
            let channels = part.groups * part.channels;
            let input = window(INPUT, channels, part.input_sizes(), (i == 0).then_some(&input));
            let output = LayerOutput { epilogue, result: output };
            chain[i].1.build(&config, Operands { input, weights, unpacked, output })
        };
        let maps = (input.clone(), residual, output.clone());
        let kernel = DepthFirstKernel::new(cut.rows.clone(), self.height, dtype, maps, build);
        if !self.has_mean {
            ctx.builder.emit(kernel);
            return Ok(vec![Value::Strided(result)]);
        }
        // Each strip stores its share of the mean, so that the order of the sum does not depend on the threads.
        let (images, channels) = (output.shape[0], output.shape[1]);
        let [shares, mean] = [cut.count / images, 1]
            .map(|strips| ctx.builder.allocate(&[images, strips, channels], Layout::Nchw, dtype));
        ctx.builder.emit(kernel.with_mean(shares.clone()));
        let [from, to] = [&shares, &mean].map(|view| view.permute(&[0, 2, 1]));
        ctx.builder.emit(Reduction::new(ReductionOp::Reduce(Statistic::Sum), from, to));
        let mean = ctx.builder.reshape(&mean, ctx.graph.shape(nodes[nodes.len() - 1]));
        Ok(vec![Value::Strided(result), Value::Strided(mean)])
    }

    fn neighbours(&self, machine: &Machine) -> Vec<Schedule> {
        let schedule =
            |height| Schedule::DepthFirst { height: Cut::new(machine, &self.chain, height).height };
        [self.height.div_ceil(2), self.height * 2].map(schedule).into()
    }

    fn reschedule(&self, machine: &Machine, schedule: Schedule) -> Option<Candidate> {
        let Schedule::DepthFirst { height: height @ 1.. } = schedule else { return None };
        let cut = Cut::new(machine, &self.chain, height);
        (cut.height == height && cut.is_bounded()).then(|| candidate(&cut, self.has_mean))
    }
}
