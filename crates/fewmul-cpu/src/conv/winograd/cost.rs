//! Schedules a Winograd layer.

use fewmul_compiler::geometry::Geometry;

use super::Winograd;
use crate::{
    cost::{FLOAT, Machine, overlapped},
    gemm::{MAX_MR, Panels, Split, exchange_seconds, gemm_seconds, int16},
};

/// The sizes of group to try, in blocks of rows. The largest bounds the scratch memory.
const GROUP_BLOCKS: [usize; 8] = [1, 2, 3, 4, 6, 8, 11, 16];

/// The fastest split, and its seconds.
pub fn best_split(machine: &Machine, geometry: &Geometry, algorithm: &Winograd) -> (Split, f64) {
    let panels = Panels::new(geometry.filters, machine.registers);
    let tiles = algorithm.tile.count(geometry);
    let blocks = tiles.div_ceil(MAX_MR);
    let finest = Split::finest(tiles, geometry.groups * panels.count, machine.threads);
    let split = |size: usize, parts: usize| {
        // Together, the parts and the groups should go evenly into the threads.
        let groups = blocks.div_ceil(size).next_multiple_of(machine.threads.div_ceil(parts));
        Split { groups: groups.min(finest.groups), parts }
    };
    let parts = (1..finest.parts).filter(|parts| parts.is_power_of_two()).chain([finest.parts]);
    let useful = GROUP_BLOCKS.partition_point(|&size| size < blocks) + 1;
    let sizes = &GROUP_BLOCKS[..GROUP_BLOCKS.len().min(useful)];
    let splits = parts.flat_map(|parts| sizes.iter().map(move |&size| split(size, parts)));
    let timed = splits.map(|s| (s, seconds(machine, geometry, algorithm, tiles, s)));
    timed.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are splits")
}

fn seconds(
    machine: &Machine,
    geometry: &Geometry,
    Winograd { tile, int16 }: &Winograd,
    tiles: usize,
    split: Split,
) -> f64 {
    let (Split { groups, parts }, panels) =
        (split, Panels::new(geometry.filters, machine.registers));
    let lanes = machine.registers.lanes;
    let points = tile.points() as f64;
    let k = (geometry.channels * tile.subfilters()) as f64;
    let channels =
        ((geometry.groups * geometry.channels).next_multiple_of(lanes) * tile.subfilters()) as f64;
    let filters = (geometry.groups * panels.padded()) as f64;
    let rows = tiles.div_ceil(groups);
    let operand_bytes = if int16.is_some() { FLOAT / 2.0 } else { FLOAT };
    let weight_bytes = operand_bytes * points * k * filters;
    let row_bytes = operand_bytes * geometry.groups as f64 * k + FLOAT * panels.widest() as f64;
    let scratch_bytes = points * rows as f64 * row_bytes;
    let spilled = machine.spilled(scratch_bytes + weight_bytes.min(machine.private_cache / 2.0));

    // Fitted to measurements: each vector of each point waits for whichever cache holds it.
    let all_scratch = scratch_bytes * machine.threads.min(8) as f64;
    // Other filters take a transform that skips less, and subfilters are gathered from further apart.
    let unusual = if tile.is_three_by_three() && tile.subfilters() == 1 { 0.0 } else { 2.5 };
    let [base, per_point, per_spill, per_eviction] = machine.constants.transform_cycles;
    let cycles = base
        + per_point * tile.width() as f64
        + unusual
        + per_spill * spilled
        + per_eviction * machine.evicted(all_scratch);
    // A group that lies between two threads' shares is transformed by both, and they share out its filters.
    let straddled = if parts == 1 && groups % machine.threads != 0 {
        ((machine.threads - 1) as f64 / groups as f64).min(1.0)
    } else {
        0.0
    };
    let vectors = points * tiles as f64 / lanes as f64;
    let addresses = 4.0 * points * (tiles * tile.subfilters() * parts) as f64;
    let mut transforms = (vectors * cycles * (channels * (parts as f64 + straddled) + filters)
        + addresses)
        * machine.cycle();
    let all_rows = (tiles * geometry.groups) as f64 * points;
    let products = match int16 {
        None => gemm_seconds(machine, panels, all_rows, rows, k),
        Some(own) => {
            let blocks = own.layout.blocks.len() as f64;
            transforms +=
                all_rows * parts as f64 * int16::quantizing_seconds(machine, [k, blocks, blocks]);
            int16::gemm_seconds((machine, own.isa), panels, (all_rows, rows), [k, blocks])
        }
    };

    let share = machine.busiest_share(groups * geometry.groups * panels.count);
    let lost = machine.spilled(weight_bytes / parts as f64 + scratch_bytes);
    // One block of rows uses its weights faster than the shared cache sends them.
    let starved = if rows <= MAX_MR { 4.0 } else { 1.0 };
    let rereads = (groups - 1) as f64 * weight_bytes * lost * starved;
    let traffic = machine.first_read(weight_bytes, parts)
        + machine.warm_read(rereads, weight_bytes + all_scratch);
    let exchange = exchange_seconds(machine, geometry, filters, parts)
        + straddled * exchange_seconds(machine, geometry, filters, 2);
    machine.join() + exchange + transforms * share + overlapped(products * share, traffic)
}
