//! Schedules a direct layer.

use fewmul_compiler::geometry::Geometry;

use super::kernel::merges_taps;
use crate::{
    cost::{FLOAT, Machine, overlapped},
    gemm::{MAX_MR, Panels, Split, exchange_seconds, gemm_seconds},
};

/// Enough pixels to pay for fetching the weights, and few enough that their inputs stay in cache.
const GROUP_PIXELS: usize = 108;
/// A layer with a small K takes more, up to this many inputs, to pay for starting a task.
const GROUP_INPUTS: usize = 5 << 10;
/// Threads run at different speeds, so each needs several tasks for the others to help with.
const TASKS_PER_THREAD: usize = 4;

/// The fastest split, and its seconds. A horizontal fusion has several `branches`.
pub fn best_split(
    machine: &Machine,
    geometry: &Geometry,
    branches: &[Panels],
    skips_padding: bool,
) -> (Split, f64) {
    let phases = geometry.phases();
    let pixels = geometry.output_pixels().div_ceil(phases);
    let all_panels = geometry.groups * branches.iter().map(|panels| panels.count).sum::<usize>();
    // A block of rows skips a tap only if all of them can.
    let share = if skips_padding { geometry.share_inside().powf(0.8) } else { 1.0 };
    let k = (geometry.taps() * geometry.channels) as f64 * share;
    let filters = (geometry.groups * branches.iter().map(Panels::padded).sum::<usize>()) as f64;
    let weight_bytes = FLOAT * k * filters;

    let with_parts = |parts: usize| {
        let tasks = if machine.threads == 1 { 1 } else { machine.threads * TASKS_PER_THREAD };
        let wanted = tasks.div_ceil(phases * all_panels);
        let shallow_pixels = GROUP_INPUTS / (geometry.taps() * geometry.channels).max(16);
        let groups = pixels.div_ceil(GROUP_PIXELS.max(shallow_pixels)).max(wanted);
        let groups =
            groups.next_multiple_of(machine.threads.div_ceil(parts)).min(pixels.div_ceil(MAX_MR));

        let rows = (pixels * geometry.groups) as f64 * phases as f64;
        let (group_rows, phase_k) = (pixels.div_ceil(groups), k / phases as f64);
        let gemm = |&panels| gemm_seconds(machine, panels, rows, group_rows, phase_k);
        let products: f64 = branches.iter().map(gemm).sum();
        let runs =
            geometry.taps() / if merges_taps(geometry) { geometry.axes[2].kernel } else { 1 };
        let indirection = pixels as f64
            * (10.0 * phases as f64 + runs as f64 * (2.0 + all_panels as f64))
            * machine.cycle();
        let indirection = if geometry.is_pointwise() { 0.0 } else { indirection };
        let arithmetic =
            (products + indirection) * machine.busiest_share(phases * groups * all_panels);
        let exchange = exchange_seconds(machine, geometry, filters, parts);
        let work = overlapped(arithmetic, machine.first_read(weight_bytes, parts));
        (Split { groups, parts }, machine.join() + exchange + work)
    };
    let [whole, shared] = [1, machine.threads.min(all_panels)].map(with_parts);
    if shared.1 < whole.1 { shared } else { whole }
}
