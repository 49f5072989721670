//! Schedules a direct layer.

use super::{CYCLE, FLOAT, JOIN, Machine, block_rows, multiply_seconds, overlapped};
use crate::{
    geometry::Geometry,
    kernels::{
        multiply::{Panels, ROWS},
        tasks::Split,
    },
};

/// Enough pixels to pay for fetching the weights, and few enough that their inputs stay in cache.
const GROUP_PIXELS: usize = 108;
/// Threads run at different speeds, so each needs several tasks for the others to help with.
const TASKS_PER_THREAD: usize = 4;

/// The split, and its seconds.
pub fn best(machine: &Machine, geometry: &Geometry, panels: Panels) -> (Split, f64) {
    let phases: usize = match geometry.transposed {
        true => geometry.axes.iter().map(|axis| axis.stride.min(axis.size)).product(),
        false => 1,
    };
    let pixels = geometry.output_pixels().div_ceil(phases);
    let all_panels = geometry.groups * panels.count;
    let depth = (geometry.taps() * geometry.channels) as f64;
    let weight_bytes = FLOAT * depth * (geometry.groups * panels.padded()) as f64;
    let input_bytes =
        FLOAT * (geometry.input_pixels() * geometry.groups * geometry.channels) as f64;

    // Cores pass inputs to each other slowly, so threads share out the panels only if that spares
    // them many more bytes of weights.
    let parts = if weight_bytes > 3.0 * input_bytes { machine.threads.min(all_panels) } else { 1 };
    let wanted = (machine.threads * TASKS_PER_THREAD).div_ceil(phases * all_panels);
    let groups = pixels.div_ceil(GROUP_PIXELS).max(wanted);
    let groups =
        groups.next_multiple_of(machine.threads.div_ceil(parts)).min(pixels.div_ceil(ROWS));
    let split = Split { groups, parts };

    let rows = (pixels * geometry.groups) as f64;
    let height = block_rows(pixels.div_ceil(groups));
    let products =
        multiply_seconds(machine, panels, rows * phases as f64, height, depth / phases as f64);
    let runs = geometry.taps() / if geometry.merges_taps() { geometry.axes[2].kernel } else { 1 };
    let tables =
        pixels as f64 * (10.0 * phases as f64 + runs as f64 * (2.0 + all_panels as f64)) * CYCLE;
    let arithmetic = (products + tables) * machine.busiest_share(phases * groups * all_panels);
    (split, JOIN + overlapped(arithmetic, machine.cold_read(weight_bytes)))
}
