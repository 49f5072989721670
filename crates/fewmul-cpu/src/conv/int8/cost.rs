//! The prices that the int8 algorithms share, in cycles of one core.

use fewmul_compiler::geometry::Geometry;

use crate::{
    cost::{FLOAT, Machine},
    gemm::{self, IntegerFormat, MAX_MR, Split, multiply_cycles},
};

/// Requantising and storing one vector of sums.
pub const OUTPUT_CYCLES: f64 = 3.0;
/// What a task and its output stage take before any work.
pub const TASK_CYCLES: f64 = 300.0;

/// The product of `rows` with `vectors` of filters, over `depth` lanes, in slices of `kc`.
pub fn gemm_cycles(format: IntegerFormat, [rows, vectors, depth]: [usize; 3], kc: usize) -> f64 {
    let panels = vectors.div_ceil(format.isa().isa().registers().max_nr);
    let (blocks, calls) = (rows.div_ceil(MAX_MR), depth.div_ceil(kc).max(1));
    // A small block waits for its loads, of which a core does two in a cycle.
    let loads = (rows * panels + blocks * vectors) as f64 / 2.0;
    let step = ((rows * vectors) as f64 * multiply_cycles(format)).max(loads);
    step * depth as f64 + (calls * (rows * vectors + 10 * blocks * panels + 20 * panels)) as f64
}

/// What it costs when threads share out a layer's filters. They then pass their shares of the feature maps to
/// each other, before the layer and after it.
pub fn exchange_seconds(machine: &Machine, geometry: &Geometry, split: Split) -> f64 {
    let filters = (geometry.groups * geometry.filters) as f64;
    gemm::exchange_seconds(machine, geometry, filters, split.parts) / FLOAT
}

/// The split of a GEMM that takes the fewest `seconds`, among those with groups of about one of `group_rows`.
pub fn fastest_split(
    machine: &Machine,
    [rows, panels]: [usize; 2],
    group_rows: &[usize],
    seconds: impl Fn(Split) -> f64,
) -> (Split, f64) {
    let finest = Split::finest(rows, panels, machine.threads);
    let splits = [1, finest.parts].into_iter().flat_map(|parts| {
        group_rows.iter().map(move |&size| {
            let groups = rows.div_ceil(size).next_multiple_of(machine.threads.div_ceil(parts));
            Split { groups: groups.min(finest.groups), parts }
        })
    });
    let timed = splits.map(|split| (split, seconds(split)));
    timed.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are splits")
}
