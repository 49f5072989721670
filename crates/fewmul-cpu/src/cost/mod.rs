//! The candidates for each match, with their estimated times.

pub mod binary;
mod direct;
pub mod gradient;
mod machine;
mod strips;
mod winograd;

use fewmul_compiler::{Candidate, Offer};
use fewmul_ir::{NodeId, Op, TypedGraph, ops::Statistic};

use self::machine::{CYCLE, MULTIPLY, overlapped};
pub use self::{
    machine::Machine,
    strips::{inside_strip, strips},
};
use crate::{
    backend::Choice,
    binary::BitChoice,
    blueprint::Blueprint,
    geometry::Geometry,
    kernels::{
        TASK_ELEMENTS,
        multiply::{Panels, ROWS},
        sliding::Sliding,
        tasks::Split,
    },
    layer::Layer,
    method::Method,
};

const FLOAT: f64 = size_of::<f32>() as f64;

/// A kernel that a layer may have.
#[derive(Clone, Debug)]
pub struct Way {
    pub method: Method,
    pub name: String,
    /// What a run is charged for packing the weights.
    pub packing: f64,
}

/// The best schedule of a kernel, and its seconds apart from moving the maps.
pub fn schedule(
    machine: &Machine,
    geometry: &Geometry,
    method: Method,
    pools: bool,
) -> (Blueprint, f64) {
    let panels = machine.panels(geometry);
    let (split, seconds) = match method {
        Method::Direct { skips_padding } => {
            direct::best(machine, geometry, &[panels], skips_padding)
        }
        Method::Winograd(tile) => winograd::best(machine, geometry, panels, &tile),
        Method::Planar(tile) => direct::planar(machine, geometry, panels, tile),
        Method::Depthwise | Method::Pool { .. } => {
            let split = Split { groups: Sliding::tasks(geometry, machine.threads), parts: 1 };
            (split, sliding_seconds(machine, geometry, method, split.groups))
        }
    };
    (Blueprint { method, geometry: *geometry, panels, split, pools }, seconds)
}

/// The candidate for a layer that is a step of its own.
pub fn layer(machine: &Machine, layer: &Layer, way: &Way) -> Candidate<Choice> {
    let (blueprint, seconds) = schedule(machine, &layer.geometry, way.method, layer.fused.pools);
    let traffic = machine.map_traffic(input_bytes(layer) + output_bytes(layer));
    describe(machine, layer, &blueprint, way.name.clone(), seconds + traffic + way.packing)
}

fn describe(
    machine: &Machine,
    layer: &Layer,
    blueprint: &Blueprint,
    algorithm: String,
    seconds: f64,
) -> Candidate<Choice> {
    let &Blueprint { method, ref geometry, panels, split, .. } = blueprint;
    let is_split = matches!(method, Method::Direct { .. } | Method::Winograd(_));
    Candidate {
        algorithm,
        schedule: if is_split { split.to_string() } else { String::new() },
        tasks: blueprint.tasks(),
        multiplications: method.multiplications(geometry) as u64,
        seconds,
        workspace_bytes: blueprint.scratch() * machine.threads * size_of::<f32>(),
        weight_bytes: method.weight_bytes(geometry, panels),
        choice: Choice::Layer(Box::new((*layer, method)), split),
    }
}

/// The candidate for 1×1 layers that differ only in their filters, with the way of each.
pub fn siblings(machine: &Machine, layers: Vec<Layer>, ways: &[Way]) -> Candidate<Choice> {
    let panels: Vec<_> = layers.iter().map(|layer| machine.panels(&layer.geometry)).collect();
    let (split, seconds) = direct::best(machine, &layers[0].geometry, &panels, false);
    let traffic =
        machine.map_traffic(input_bytes(&layers[0]) + layers.iter().map(output_bytes).sum::<f64>());
    let alone = |((layer, way), &panels): ((&Layer, &Way), &Panels)| {
        let blueprint =
            Blueprint { method: way.method, geometry: layer.geometry, panels, split, pools: false };
        describe(machine, layer, &blueprint, String::new(), way.packing)
    };
    let each: Vec<_> = layers.iter().zip(ways).zip(&panels).map(alone).collect();
    Candidate {
        algorithm: format!("{}-siblings", ways[0].name),
        schedule: split.to_string(),
        tasks: each.iter().map(|c| c.tasks).sum(),
        multiplications: each.iter().map(|c| c.multiplications).sum(),
        seconds: seconds + traffic + each.iter().map(|c| c.seconds).sum::<f64>(),
        workspace_bytes: each.iter().map(|c| c.workspace_bytes).max().unwrap_or(0),
        weight_bytes: each.iter().map(|c| c.weight_bytes).sum(),
        choice: Choice::Siblings(layers, split),
    }
}

/// The schedules next to a candidate's own. They keep its estimate, since they exist to be timed.
pub fn variations(machine: &Machine, candidate: &Candidate<Choice>) -> Vec<Candidate<Choice>> {
    let (layer, method, Split { groups, parts }) = match &candidate.choice {
        Choice::Layer(chosen, split) => (&chosen.0, chosen.1, *split),
        Choice::Strips(chain, height) => {
            return strips::variations(machine, candidate, chain, *height);
        }
        _ => return Vec::new(),
    };
    let geometry = layer.geometry;
    let rows = match method {
        Method::Direct { .. } => geometry.output_pixels() / geometry.phases(),
        Method::Winograd(tile) => tile.count(&geometry),
        _ => return Vec::new(),
    };
    let panels = machine.panels(&geometry);
    let other_parts =
        if parts == 1 { machine.threads.min(geometry.groups * panels.count) } else { 1 };
    let vary = |(groups, parts): (usize, usize)| {
        let groups = groups
            .next_multiple_of(machine.threads.div_ceil(parts))
            .min(rows.div_ceil(ROWS))
            .max(1);
        let blueprint = Blueprint {
            method,
            geometry,
            panels,
            split: Split { groups, parts },
            pools: layer.fused.pools,
        };
        describe(machine, layer, &blueprint, candidate.algorithm.clone(), candidate.seconds)
    };
    [(groups.div_ceil(2), parts), (groups * 2, parts), (groups, other_parts)].map(vary).into()
}

/// The one way to run any other match.
pub fn glue(
    machine: &Machine,
    graph: &TypedGraph,
    nodes: &[NodeId],
    choice: Choice,
) -> Offer<Choice> {
    let name = match (&choice, &graph[nodes[0]].op) {
        (Choice::Arithmetic, _) => "elementwise",
        (Choice::Bits(BitChoice::Threshold), _) => "threshold",
        (Choice::Bits(_), Op::Pool(_)) => "binary-pool",
        (Choice::Bits(_), _) => "binary-pad",
        (Choice::Recurrent, _) => "recurrent",
        (Choice::Resize, _) => "resample",
        (_, Op::Reduce(_)) => "reduce",
        (Choice::Lanes, _) => "normalize",
        (_, Op::Pad(_) | Op::Shuffle(_)) => "copy",
        // These copy only where their operands' producers or their users need another layout.
        _ => "view",
    };
    let operands = nodes.iter().flat_map(|&id| &graph[id].inputs).filter(|id| !nodes.contains(id));
    let bytes =
        operands.chain(nodes.last()).map(|&id| FLOAT * graph.ty(id).elements() as f64).sum();
    let seconds =
        if name == "view" { 0.0 } else { machine.join() + machine.warm_read(bytes, bytes) };
    let algorithm = name.to_owned();
    let tasks = if name == "view" {
        1
    } else {
        graph
            .ty(nodes[0])
            .elements()
            .max(graph.ty(graph[nodes[0]].inputs[0]).elements())
            .div_ceil(TASK_ELEMENTS)
    };
    let candidate = Candidate {
        algorithm,
        schedule: String::new(),
        tasks,
        multiplications: 0,
        seconds,
        workspace_bytes: 0,
        weight_bytes: 0,
        choice,
    };
    Offer { candidates: vec![candidate], declined: Vec::new() }
}

/// Seconds to bring a layer's weights into the form that `method` reads.
pub fn packing_seconds(machine: &Machine, geometry: &Geometry, method: Method) -> f64 {
    let bytes = method.weight_bytes(geometry, machine.panels(geometry));
    bytes as f64 / FLOAT * CYCLE * 2.0 / machine.threads as f64
}

/// The size of the input that a layer reads, and of its output with this many channels.
fn map_bytes(geometry: &Geometry, filters: f64) -> f64 {
    let read =
        geometry.input_pixels().min(geometry.output_pixels().saturating_mul(geometry.taps()));
    let inputs = read * geometry.groups * geometry.channels;
    FLOAT * (inputs as f64 + geometry.output_pixels() as f64 * filters)
}

fn input_bytes(Layer { geometry, .. }: &Layer) -> f64 {
    FLOAT * (geometry.input_pixels() * geometry.groups * geometry.channels) as f64
}

/// What a layer stores, and its residual.
fn output_bytes(Layer { geometry, fused, .. }: &Layer) -> f64 {
    let passes = if fused.pools { 0.25 } else { 1.0 } + f64::from(fused.residual.is_some());
    FLOAT * passes * (geometry.output_pixels() * geometry.groups * geometry.filters) as f64
}

fn sliding_seconds(machine: &Machine, geometry: &Geometry, method: Method, tasks: usize) -> f64 {
    let vectors = geometry.output_pixels() * geometry.groups.div_ceil(machine.registers.lanes);
    let is_filter = method == Method::Depthwise;
    let per_tap = match method {
        Method::Pool { statistic, .. } if statistic != Statistic::Max => 1.5,
        _ if Sliding::has_row_kernel(geometry, is_filter) => 0.9,
        _ => 2.0,
    };
    let cycles = vectors as f64 * (geometry.taps() as f64 * per_tap + 3.0);
    machine.join() + cycles * CYCLE * machine.busiest_share(tasks)
}

/// Seconds for one core to multiply `rows` by `depth` rows of every panel, in calls of that depth.
fn multiply_seconds(
    machine: &Machine,
    panels: Panels,
    rows: f64,
    block_rows: f64,
    depth: f64,
) -> f64 {
    let vectors = (panels.padded() / machine.registers.lanes) as f64;
    let width = vectors / panels.count as f64;
    // With fewer than about ten sums in flight, each waits for its previous addition.
    let slowdown = (10.0 / (block_rows * width)).max(1.0);
    let call = (30.0 + block_rows * width) * CYCLE;
    rows * vectors * depth * MULTIPLY * slowdown + rows / block_rows * panels.count as f64 * call
}

/// The mean height of the blocks that `rows` are cut into.
fn block_rows(rows: usize) -> f64 {
    rows as f64 / rows.div_ceil(ROWS) as f64
}
