//! Decides whether Winograd applies to a layer, and schedules it.

use fewmul_ir::ops::Axis;

use super::{CYCLE, FLOAT, JOIN, Machine, block_rows, multiply_seconds, overlapped};
use crate::{
    geometry::Geometry,
    kernels::{
        multiply::{Panels, ROWS},
        tasks::Split,
        winograd::{Tile, WinogradSchedule, tilings},
    },
    layer::Fused,
};

/// The expected error that a layer may have. It leaves a margin to the promised 2e-5.
const ERROR_BUDGET: f64 = 1.2e-5;

/// The sizes of group to try, in blocks of rows. The largest bounds the scratch memory.
const GROUP_BLOCKS: [usize; 8] = [1, 2, 3, 4, 6, 8, 11, 16];

/// Why no Winograd kernel applies.
pub fn obstacle(geometry: &Geometry, fused: Fused) -> Option<&'static str> {
    let [deep, down, across] = geometry.axes;
    let any = |test: fn(&Axis) -> bool| test(&down) || test(&across);
    let obstacles = [
        (deep != Axis::UNIT || any(|axis| axis.kernel != 3), "it needs a 3×3 filter"),
        (any(|axis| axis.stride != 1), "it needs a stride of 1"),
        (geometry.groups != 1, "it needs a single group"),
        (fused.pools && any(|axis| axis.dilation != 1), "a dilated tile holds no pooling window"),
    ];
    obstacles.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

/// Why this tile would lose too many digits.
pub fn inaccuracy(geometry: &Geometry, tile: Tile) -> Option<String> {
    let error = tile.transform().expected_error_2d(geometry.channels);
    (error > ERROR_BUDGET).then(|| format!("its rounding error would be about {error:.1e}"))
}

/// The fastest schedule for `tile`, and its seconds.
pub fn best(
    machine: &Machine,
    geometry: &Geometry,
    panels: Panels,
    tile: Tile,
) -> (WinogradSchedule, f64) {
    let tiles =
        geometry.batch * tilings(geometry, tile).iter().map(|t| t.count()).product::<usize>();
    let blocks = tiles.div_ceil(ROWS);
    let schedule = |size: usize, parts: usize| {
        // Together, the parts and the groups should go evenly into the threads.
        let groups = blocks.div_ceil(size).next_multiple_of(machine.threads.div_ceil(parts));
        WinogradSchedule { tile, split: Split { groups: groups.min(blocks), parts } }
    };
    let most_parts = machine.threads.min(panels.count);
    let parts = (1..most_parts).filter(|parts| parts.is_power_of_two()).chain([most_parts]);
    let schedules = parts.flat_map(|parts| GROUP_BLOCKS.map(|size| schedule(size, parts)));
    let timed = schedules.map(|s| (s, seconds(machine, geometry, panels, tiles, s)));
    timed.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are schedules")
}

fn seconds(
    machine: &Machine,
    geometry: &Geometry,
    panels: Panels,
    tiles: usize,
    schedule: WinogradSchedule,
) -> f64 {
    let WinogradSchedule { tile, split: Split { groups, parts } } = schedule;
    let lanes = machine.registers.lanes;
    let points = tile.points() as f64;
    let channels = geometry.channels.next_multiple_of(lanes) as f64;
    let rows = tiles.div_ceil(groups);
    let weight_bytes = FLOAT * points * (geometry.channels * panels.padded()) as f64;
    let scratch_bytes = FLOAT * points * rows as f64 * (channels + panels.widest() as f64);
    let spilled = machine.spilled(scratch_bytes + weight_bytes.min(machine.private_cache / 2.0));

    // Fitted to measurements: each vector of each point waits for whichever cache holds it.
    let all_scratch = scratch_bytes * machine.threads.min(8) as f64;
    let cycles =
        4.0 + 0.4 * tile.side() as f64 + 6.0 * spilled + 25.0 * machine.evicted(all_scratch);
    let vectors = points * tiles as f64 / lanes as f64;
    let transforms = vectors * cycles * CYCLE * (channels * parts as f64 + panels.padded() as f64);
    let depth = geometry.channels as f64;
    let products =
        multiply_seconds(machine, panels, tiles as f64 * points, block_rows(rows), depth);

    let share = machine.busiest_share(groups * panels.count);
    let rereads = (groups - 1) as f64
        * weight_bytes
        * machine.spilled(weight_bytes / parts as f64 + scratch_bytes);
    let traffic =
        machine.cold_read(weight_bytes) + machine.warm_read(rereads, weight_bytes + all_scratch);
    JOIN + transforms * share + overlapped(products * share, traffic)
}
