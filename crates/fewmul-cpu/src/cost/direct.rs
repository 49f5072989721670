//! Schedules a direct layer.

use super::{CYCLE, FLOAT, JOIN, Machine, block_rows, knob, multiply_seconds, overlapped};
use crate::{
    geometry::Geometry,
    kernels::{
        direct::DirectSchedule,
        multiply::{Panels, ROWS},
    },
};

/// The schedule, and its seconds.
pub fn best(machine: &Machine, geometry: &Geometry, panels: Panels) -> (DirectSchedule, f64) {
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

    // Threads share out whichever is larger, and each reads all of the other.
    let split_panels = all_panels >= machine.threads
        && weight_bytes > input_bytes * knob("FK_SPLIT").map_or(1.0, |v| v as f64 / 100.0);
    let parts = phases * if split_panels { all_panels } else { 1 };
    // A chunk is long enough to pay for fetching the weights, and its inputs stay in cache.
    let longest =
        if split_panels { knob("FK_CH2").unwrap_or(256) } else { knob("FK_CH").unwrap_or(48) };
    let blocks = pixels.div_ceil(ROWS);
    let fewest = pixels.div_ceil(longest).min(blocks);
    let uneven =
        |&chunks: &usize| machine.busiest_share(parts * chunks) * machine.threads as f64 > 1.06;
    let chunks = (fewest..blocks).find(|chunks| !uneven(chunks)).unwrap_or(blocks);
    let schedule =
        DirectSchedule { chunks, split_panels, slice_depth: knob("FK_SLICE").unwrap_or(256) };

    let rows = (pixels * geometry.groups) as f64;
    let height = block_rows(pixels.div_ceil(chunks));
    let products =
        multiply_seconds(machine, panels, rows * phases as f64, height, depth / phases as f64);
    let runs = geometry.taps() / if geometry.merges_taps() { geometry.axes[2].kernel } else { 1 };
    let tables =
        pixels as f64 * (10.0 * phases as f64 + runs as f64 * (2.0 + all_panels as f64)) * CYCLE;
    let arithmetic = (products + tables) * machine.busiest_share(parts * chunks);
    (schedule, JOIN + overlapped(arithmetic, machine.cold_read(weight_bytes)))
}
