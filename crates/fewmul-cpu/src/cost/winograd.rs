//! Decides whether Winograd applies to a layer, and schedules it.

use fewmul_ir::ops::Axis;
use fewmul_winograd::Transform;

use super::{CYCLE, FLOAT, JOIN, Machine, block_rows, knob, multiply_seconds, overlapped};
use crate::{
    geometry::Geometry,
    kernels::{
        multiply::{Panels, ROWS},
        winograd::{WinogradSchedule, tilings},
    },
    layer::Fused,
};

/// The expected error that a layer may have. It leaves a margin to the promised 2e-5.
const ERROR_BUDGET: f64 = 1.2e-5;

/// The sizes of group to try, in blocks of rows. The largest bounds the scratch memory.
const GROUP_BLOCKS: [usize; 10] = [1, 2, 3, 4, 6, 8, 11, 16, 22, 32];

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
pub fn inaccuracy(geometry: &Geometry, tile: usize) -> Option<String> {
    let error = Transform::new(tile, 3)?.expected_error_2d(geometry.channels);
    (error > ERROR_BUDGET).then(|| format!("its rounding error would be about {error:.1e}"))
}

/// The fastest schedule for `tile`, and its seconds.
pub fn best(
    machine: &Machine,
    geometry: &Geometry,
    panels: Panels,
    tile: usize,
) -> (WinogradSchedule, f64) {
    let tiles =
        geometry.batch * tilings(geometry, tile).iter().map(|t| t.count()).product::<usize>();
    let blocks = tiles.div_ceil(ROWS);
    if let Some(t) = knob("FK_T") {
        let mut groups = blocks.div_ceil(t);
        let shared = knob("FK_SHARED").unwrap_or(0) > 0;
        if !shared {
            groups = groups.next_multiple_of(machine.threads).min(blocks);
        }
        let s = WinogradSchedule {
            tile,
            groups,
            tasks_per_panel: shared.then_some(if panels.count % machine.threads == 0 {
                1
            } else {
                machine.threads
            }),
        };
        return (s, seconds(machine, geometry, panels, tiles, s));
    }
    let schedules = GROUP_BLOCKS.into_iter().flat_map(|size| {
        let groups = blocks.div_ceil(size);
        let apart = WinogradSchedule {
            tile,
            groups: groups.next_multiple_of(machine.threads).min(blocks),
            tasks_per_panel: None,
        };
        let cuts = [1, machine.threads.div_ceil(panels.count), machine.threads];
        let together = cuts.map(|cut| WinogradSchedule {
            tile,
            groups,
            tasks_per_panel: Some(cut.min(blocks.div_ceil(groups))),
        });
        together.into_iter().chain([apart])
    });
    let timed =
        schedules.map(|schedule| (schedule, seconds(machine, geometry, panels, tiles, schedule)));
    timed.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are schedules")
}

fn seconds(
    machine: &Machine,
    geometry: &Geometry,
    panels: Panels,
    tiles: usize,
    schedule: WinogradSchedule,
) -> f64 {
    let WinogradSchedule { tile, groups, tasks_per_panel } = schedule;
    let lanes = machine.registers.lanes;
    let (points, channels) =
        ((tile + 2).pow(2) as f64, geometry.channels.next_multiple_of(lanes) as f64);
    let cuts = tasks_per_panel.unwrap_or(1);
    let (group_rows, task_rows) = (tiles.div_ceil(groups), tiles.div_ceil(groups * cuts));
    let weight_bytes = FLOAT * points * (geometry.channels * panels.padded()) as f64;
    let input_bytes = FLOAT * points * group_rows as f64 * channels;
    let product_bytes = FLOAT * points * (task_rows * panels.widest()) as f64;
    let spilled = machine
        .spilled(input_bytes + product_bytes + weight_bytes.min(machine.private_cache / 2.0));

    let vector = |spilled: f64| {
        (3.0 + 0.25 * tile as f64 + 3.0 * spilled) * CYCLE * points * tiles as f64 / lanes as f64
    };
    let gather = vector(if tasks_per_panel.is_some() { 1.0 } else { spilled }) * channels;
    let scatter = vector(spilled) * panels.padded() as f64;
    let products = multiply_seconds(
        machine,
        panels,
        tiles as f64 * points,
        block_rows(task_rows),
        geometry.channels as f64,
    );

    let (share, joins) = match tasks_per_panel {
        Some(cuts) => (machine.busiest_share(panels.count * cuts), 2 * groups),
        None => (machine.busiest_share(groups), 1),
    };
    let rereads = (groups * cuts - 1) as f64
        * weight_bytes
        * machine.spilled(weight_bytes + input_bytes + product_bytes);
    let traffic = machine.cold_read(weight_bytes) + machine.warm_read(rereads, weight_bytes);
    let gather_share =
        if tasks_per_panel.is_some() { machine.busiest_share(group_rows) } else { share };
    joins as f64 * JOIN
        + gather * gather_share
        + scatter * share
        + overlapped(products * share, traffic)
}
