//! Schedules a direct layer.

use fewmul_compiler::geometry::Geometry;

use super::kernel::merges_taps;
use crate::{
    cost::{FLOAT, Machine, overlapped},
    gemm::{
        MAX_MR, Panels, Split, exchange_seconds, gemm_seconds,
        int16::{self, Int16Panels},
        paired::PairedPanels,
        paired_seconds,
    },
    isa::IntegerIsa,
};

/// Enough pixels to pay for fetching the weights, and few enough that their inputs stay in cache.
const GROUP_PIXELS: usize = 108;
/// With fewer, the weights would be fetched too often.
const LEAST_GROUP_PIXELS: usize = 54;
/// A layer with a small K takes more, up to this many inputs, to pay for starting a task.
const GROUP_INPUTS: usize = 5 << 10;
/// Threads run at different speeds, so each needs several tasks for the others to help with.
const TASKS_PER_THREAD: usize = 4;

/// What a row costs in 16 bits however short it is, besides its quantisation. With less, layers of 32 filters
/// or channels would be taken from fp32 and run slower.
const ROW_CYCLES: f64 = 24.0;

/// The cycles that each pass of staging takes for a row, and for each vector of it.
const GATHERING: [f64; 2] = [20.0, 1.5];
const PROLOGUE: [f64; 2] = [10.0, 1.5];
const BALANCING: [f64; 2] = [50.0, 4.5];

/// What the number format decides of a layer's cost.
struct Format<G> {
    /// The most pixels in a group, unless K is small.
    group_pixels: usize,
    weight_bytes: f64,
    /// One core's seconds for all the products, from the rows in a group.
    products: G,
    /// Its seconds to get all the rows ready, which threads that share out the filters each spend.
    loading: f64,
}

/// The rows of the GEMMs of all the groups and phases.
fn all_rows(geometry: &Geometry) -> f64 {
    let phases = geometry.phases();
    (geometry.output_pixels().div_ceil(phases) * geometry.groups) as f64 * phases as f64
}

/// The share of K that is multiplied. A block of rows skips a tap only if all of them can.
fn multiplied_share(geometry: &Geometry, skips_padding: bool) -> f64 {
    if skips_padding { geometry.share_inside().powf(0.8) } else { 1.0 }
}

/// The fastest split, and its seconds. A horizontal fusion has several `branches`.
pub fn best_split(
    machine: &Machine,
    geometry: &Geometry,
    branches: &[Panels],
    skips_padding: bool,
) -> (Split, f64) {
    let k =
        (geometry.taps() * geometry.channels) as f64 * multiplied_share(geometry, skips_padding);
    let filters = (geometry.groups * branches.iter().map(Panels::padded).sum::<usize>()) as f64;
    let (rows, phase_k) = (all_rows(geometry), k / geometry.phases() as f64);
    let format = Format {
        group_pixels: GROUP_PIXELS,
        weight_bytes: FLOAT * k * filters,
        products: |group_rows| {
            branches.iter().map(|&own| gemm_seconds(machine, own, rows, group_rows, phase_k)).sum()
        },
        loading: 0.0,
    };
    fastest(machine, geometry, branches, format)
}

/// As [`best_split`], in 16 bits.
pub fn best_int16_split(
    core @ (machine, _): (&Machine, IntegerIsa),
    geometry: &Geometry,
    layout: &Int16Panels,
    skips_padding: bool,
) -> (Split, f64) {
    let (rows, panels) = (all_rows(geometry), layout.panels);
    let runs = layout.blocks.iter().map(|block| block.runs.len()).sum::<usize>();
    let [k, runs, blocks] = [geometry.taps() * geometry.channels, runs, layout.blocks.len()]
        .map(|count| count as f64 / geometry.phases() as f64);
    let multiplied = [k * multiplied_share(geometry, skips_padding), blocks];
    // Every panel passes over the quantised rows, so they have to stay in the core's cache.
    let fitting = (0.6 * machine.private_cache / (2.0 * k)) as usize;
    let format = Format {
        group_pixels: fitting.clamp(LEAST_GROUP_PIXELS, GROUP_PIXELS),
        weight_bytes: FLOAT * layout.panels_end(geometry.groups) as f64,
        products: |group_rows| int16::gemm_seconds(core, panels, (rows, group_rows), multiplied),
        loading: rows
            * (int16::quantizing_seconds(machine, [k, runs, blocks])
                + ROW_CYCLES * machine.cycle()),
    };
    fastest(machine, geometry, &[panels], format)
}

/// As [`best_split`], on staged rows.
pub fn best_staged_split(
    machine: &Machine,
    geometry: &Geometry,
    is_paired: bool,
    has_prologue: bool,
) -> (Split, f64) {
    let (k, rows) = (geometry.taps() * geometry.channels, all_rows(geometry));
    let panels = Panels::new(geometry.filters, machine.registers);
    let passes =
        [(!geometry.is_pointwise(), GATHERING), (has_prologue, PROLOGUE), (is_paired, BALANCING)];
    let vectors = k.div_ceil(machine.registers.lanes) as f64;
    let cycles: f64 =
        passes.iter().filter(|pass| pass.0).map(|(_, [row, vector])| row + vectors * vector).sum();
    // Every panel passes over the staged rows, so they should stay in the core's cache.
    let fitting = (0.5 * machine.private_cache / (FLOAT * k as f64)) as usize;
    let format = Format {
        group_pixels: fitting.clamp(LEAST_GROUP_PIXELS, GROUP_PIXELS),
        weight_bytes: FLOAT * (k * panels.padded()) as f64,
        products: |group_rows| match is_paired {
            true => paired_seconds(machine, &PairedPanels::new(panels, k), rows, group_rows),
            false => gemm_seconds(machine, panels, rows, group_rows, k as f64),
        },
        loading: rows * cycles * machine.cycle(),
    };
    fastest(machine, geometry, &[panels], format)
}

fn fastest(
    machine: &Machine,
    geometry: &Geometry,
    branches: &[Panels],
    format: Format<impl Fn(usize) -> f64>,
) -> (Split, f64) {
    let phases = geometry.phases();
    let pixels = geometry.output_pixels().div_ceil(phases);
    let all_panels = geometry.groups * branches.iter().map(|panels| panels.count).sum::<usize>();
    let filters = (geometry.groups * branches.iter().map(Panels::padded).sum::<usize>()) as f64;
    let runs = geometry.taps() / if merges_taps(geometry) { geometry.axes[2].kernel } else { 1 };
    let indirection = pixels as f64
        * (10.0 * phases as f64 + runs as f64 * (2.0 + all_panels as f64))
        * machine.cycle();
    let indirection = if geometry.is_pointwise() { 0.0 } else { indirection };

    let with_parts = |parts: usize| {
        let tasks = if machine.threads == 1 { 1 } else { machine.threads * TASKS_PER_THREAD };
        let wanted = tasks.div_ceil(phases * all_panels);
        let shallow_pixels = GROUP_INPUTS / (geometry.taps() * geometry.channels).max(16);
        let groups = pixels.div_ceil(format.group_pixels.max(shallow_pixels)).max(wanted);
        // A group of less than a block would read all the weights for very few rows.
        let groups =
            groups.next_multiple_of(machine.threads.div_ceil(parts)).min(pixels.div_ceil(MAX_MR));

        let products = (format.products)(pixels.div_ceil(groups));
        // Threads that share a group of rows, and so each load it.
        let sharers = parts.max(machine.threads / (phases * groups)).div_ceil(geometry.groups);
        let arithmetic = (products + indirection + format.loading * sharers.min(all_panels) as f64)
            * machine.busiest_share(phases * groups * all_panels);
        let exchange = exchange_seconds(machine, geometry, filters, parts);
        let work = overlapped(arithmetic, machine.first_read(format.weight_bytes, parts));
        (Split { groups, parts }, machine.join() + exchange + work)
    };
    let [whole, shared] = [1, machine.threads.min(all_panels)].map(with_parts);
    if shared.1 < whole.1 { shared } else { whole }
}
