//! Prices a region of a filter's gradient.

use fewmul_winograd::winrs::Region;

use super::Machine;
use crate::{buffer::LINE, kernels::gradient::Layout};

/// The cycles of all the cores together.
pub fn cycles(machine: &Machine, layout: &Layout, region: &Region) -> f64 {
    let (geometry, lanes) = (&layout.geometry, machine.registers.lanes);
    let (tiles, points, pieces) =
        (layout.tiles(region), region.points() as f64, layout.pieces(region) as f64);
    let segments = layout.segments.min(tiles);
    let batches = (tiles.div_ceil(segments).div_ceil(layout.most_summed(region)) * segments) as f64;
    let (channels, filters) = (geometry.channels as f64, (layout.panels.padded() / lanes) as f64);
    let taps: usize = region.sides.iter().map(|side| side.unit.taps).product();

    let products = pieces * channels * filters * points * tiles as f64 * 0.55;
    let collecting = pieces * channels * filters * batches * (3.0 * points + 4.0 * taps as f64);
    let input_vectors =
        pieces * (geometry.channels.next_multiple_of(LINE) / lanes * layout.parts[1]) as f64;
    let vectors = input_vectors + filters * layout.parts[0] as f64;
    let transforms = tiles as f64 * (vectors * (7.0 * points + 10.0) + 30.0 * pieces);
    geometry.groups as f64 * (products + collecting + transforms)
}
