//! The candidates for each match, with their estimated times.

mod direct;
mod machine;
mod winograd;

use fewmul_compiler::{Alternative, Candidate, Offer};
use fewmul_ir::{NodeId, Op, TypedGraph};

pub use self::machine::Machine;
use self::machine::{CYCLE, JOIN, MULTIPLY, overlapped};
use crate::{
    backend::{Algorithm, Choice},
    geometry::Geometry,
    kernels::{
        direct::DirectPlan,
        multiply::Panels,
        sliding::Sliding,
        winograd::{Tile, WinogradPlan},
    },
    layer::Fused,
};

const FLOAT: f64 = size_of::<f32>() as f64;

/// The ways to run a convolution, a matrix product or a pooling, with `fused` after it.
pub fn layer(
    machine: &Machine,
    op: &Op,
    geometry: &Geometry,
    fused: Fused,
    is_depthwise: bool,
) -> Offer<Choice> {
    let panels = Panels::new(geometry.filters, machine.registers);
    let candidate = |name: &str, algorithm: Algorithm, seconds: f64, scratch: usize| Candidate {
        algorithm: name.to_owned(),
        schedule: String::new(),
        tasks: 1,
        multiplications: 0,
        seconds: seconds + activation_traffic(machine, geometry, fused),
        workspace_bytes: scratch * machine.threads * size_of::<f32>(),
        weight_bytes: algorithm
            .form()
            .map_or(0, |form| form.size(geometry, panels) * size_of::<f32>()),
        choice: Choice::Layer(algorithm),
    };
    let mut offer = Offer::default();

    if !fused.pools {
        let sliding = |name, algorithm| {
            candidate(
                name,
                algorithm,
                sliding_seconds(machine, geometry),
                Sliding::scratch_for(geometry),
            )
        };
        offer.candidates.push(if let Op::Pool(pool) = op {
            sliding(
                "pool",
                Algorithm::Pool { statistic: pool.statistic, count_padding: pool.count_padding },
            )
        } else if is_depthwise {
            sliding("depthwise", Algorithm::Depthwise)
        } else {
            let name = match op {
                Op::MatMul(_) => "dense",
                Op::ConvTranspose(_) => "direct-transposed",
                _ if geometry.taps() == 1 => "direct-1x1",
                _ => "direct",
            };
            let (split, seconds) = direct::best(machine, geometry, panels);
            candidate(
                name,
                Algorithm::Direct(split),
                seconds,
                DirectPlan::new(*geometry, panels, split).scratch(),
            )
        });
    }
    if !matches!(op, Op::Conv(_)) || geometry.taps() == 1 {
        return offer;
    }
    if let Some(reason) = winograd::obstacle(geometry, fused) {
        offer.declined.push(Alternative::new("winograd", reason));
        return offer;
    }
    for tile in Tile::ALL {
        let name = format!("winograd-f{}", tile.side());
        if let Some(reason) = winograd::inaccuracy(geometry, tile) {
            offer.declined.push(Alternative::new(name, reason));
            continue;
        }
        let (schedule, seconds) = winograd::best(machine, geometry, panels, tile);
        let scratch = WinogradPlan::new(*geometry, panels, schedule, fused.pools).scratch();
        offer.candidates.push(candidate(&name, Algorithm::Winograd(schedule), seconds, scratch));
    }
    offer
}

/// The one way to run any other match.
pub fn glue(
    machine: &Machine,
    graph: &TypedGraph,
    nodes: &[NodeId],
    choice: Choice,
) -> Offer<Choice> {
    let name = match (choice, &graph[nodes[0]].op) {
        (Choice::Arithmetic, _) => "elementwise",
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
    let seconds = if name == "view" { 0.0 } else { JOIN + machine.warm_read(bytes, bytes) };
    let algorithm = name.to_owned();
    let candidate = Candidate {
        algorithm,
        schedule: String::new(),
        tasks: 1,
        multiplications: 0,
        seconds,
        workspace_bytes: 0,
        weight_bytes: 0,
        choice,
    };
    Offer { candidates: vec![candidate], declined: Vec::new() }
}

/// Seconds to produce `bytes` of packed weights.
pub fn packing_seconds(machine: &Machine, bytes: usize) -> f64 {
    bytes as f64 / FLOAT * CYCLE * 2.0 / machine.threads as f64
}

/// The part of a layer's reading and writing of activations that its arithmetic does not hide.
fn activation_traffic(machine: &Machine, geometry: &Geometry, fused: Fused) -> f64 {
    let outputs = (geometry.output_pixels() * geometry.groups * geometry.filters) as f64;
    let passes = if fused.pools { 0.25 } else { 1.0 } + f64::from(fused.residual.is_some());
    let bytes = FLOAT
        * (outputs * passes
            + (geometry.input_pixels() * geometry.groups * geometry.channels) as f64);
    0.5 * machine.warm_read(bytes, bytes)
}

fn sliding_seconds(machine: &Machine, geometry: &Geometry) -> f64 {
    let vectors = geometry.output_pixels() * geometry.groups.div_ceil(machine.registers.lanes);
    JOIN + vectors as f64 * (geometry.taps() as f64 + 2.0) * CYCLE / machine.threads as f64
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
    rows as f64 / rows.div_ceil(crate::kernels::multiply::ROWS) as f64
}
