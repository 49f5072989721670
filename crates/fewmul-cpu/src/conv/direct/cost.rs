//! Schedules a direct layer.

use fewmul_compiler::geometry::Geometry;

use super::kernel::merges_taps;
use crate::{
    cost::{FLOAT, Machine, overlapped},
    gemm::{MAX_MR, Panels, Split, exchange_seconds, gemm_seconds},
};

/// Enough pixels to pay for fetching the weights, and few enough that their inputs stay in cache.
const GROUP_PIXELS: usize = 108;
/// A shallow layer takes more, up to this many inputs, to pay for starting a task.
const GROUP_INPUTS: usize = 5 << 10;
/// Threads run at different speeds, so each needs several tasks for the others to help with.
const TASKS_PER_THREAD: usize = 4;

/// The fastest split, and its seconds. A horizontal fusion has several `heads`.
pub fn best_split(
    machine: &Machine,
    geometry: &Geometry,
    heads: &[Panels],
    skips_padding: bool,
) -> (Split, f64) {
    let phases = geometry.phases();
    let pixels = geometry.output_pixels().div_ceil(phases);
    let all_panels = geometry.groups * heads.iter().map(|panels| panels.count).sum::<usize>();
    // A block of rows skips a tap only if all of them can.
    let share = if skips_padding { geometry.share_inside().powf(0.8) } else { 1.0 };
    let depth = (geometry.taps() * geometry.channels) as f64 * share;
    let filters = (geometry.groups * heads.iter().map(Panels::padded).sum::<usize>()) as f64;
    let weight_bytes = FLOAT * depth * filters;

    let with_parts = |parts: usize| {
        let tasks = if machine.threads == 1 { 1 } else { machine.threads * TASKS_PER_THREAD };
        let wanted = tasks.div_ceil(phases * all_panels);
        let groups = pixels
            .div_ceil(
                GROUP_PIXELS.max(GROUP_INPUTS / (geometry.taps() * geometry.channels).max(16)),
            )
            .max(wanted);
        let groups =
            groups.next_multiple_of(machine.threads.div_ceil(parts)).min(pixels.div_ceil(MAX_MR));
        let split = Split { groups, parts };

        let rows = (pixels * geometry.groups) as f64;
        let multiply = |&panels| {
            gemm_seconds(
                machine,
                panels,
                rows * phases as f64,
                pixels.div_ceil(groups),
                depth / phases as f64,
            )
        };
        let products: f64 = heads.iter().map(multiply).sum();
        let runs =
            geometry.taps() / if merges_taps(geometry) { geometry.axes[2].kernel } else { 1 };
        let tables = pixels as f64
            * (10.0 * phases as f64 + runs as f64 * (2.0 + all_panels as f64))
            * machine.cycle();
        let tables = if geometry.is_pointwise() { 0.0 } else { tables };
        let arithmetic = (products + tables) * machine.busiest_share(phases * groups * all_panels);
        let exchange = exchange_seconds(machine, geometry, filters, parts);
        (
            split,
            machine.join()
                + exchange
                + overlapped(arithmetic, machine.first_read(weight_bytes, parts)),
        )
    };
    let [whole, shared] = [1, machine.threads.min(all_panels)].map(with_parts);
    if shared.1 < whole.1 { shared } else { whole }
}
