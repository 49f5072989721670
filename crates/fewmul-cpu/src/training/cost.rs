//! Prices a region of a filter's gradient.

use fewmul_compiler::geometry::Geometry;
use fewmul_winograd::winrs::Region;

use super::kernels::GradientPlan;

/// The cycles of all the cores together.
pub fn cycles(plan: &GradientPlan, region: &Region) -> f64 {
    let (lanes, length) = (plan.registers.lanes, plan.read_length(region));
    let (tiles, points) = (plan.tiles(region) as f64, region.points() as f64);
    let pieces = plan.pieces(region).iter().product::<usize>() as f64;
    let (n_blocks, filters) = (plan.n_blocks.count as f64, (plan.n_blocks.padded() / lanes) as f64);
    let [tall, wide] = region.sides.each_ref().map(|side| side.unit);
    let axes = [tall, wide].iter().filter(|unit| unit.points > 1).count() as f64;

    let Geometry { groups, channels, axes: [deep, ..], .. } = plan.geometry;
    // One vector of filters is too little to keep both multipliers busy.
    let rate = if filters > n_blocks { 0.58 } else { 1.0 };
    let products = (region.products() * deep.kernel * channels) as f64 * filters * tiles * rate;
    let sums = pieces * length as f64 * filters;
    let collected = 3.0 * (tall.taps * wide.points + tall.taps * wide.taps) as f64;
    let collecting = sums * plan.k_blocks(region) as f64 * ((2.0 + axes) * points + collected);
    let vectors = pieces * n_blocks * length.div_ceil(lanes) as f64 + filters;
    let transforms = tiles * points * vectors * (4.0 + 2.0 * axes);
    let addresses = tiles * n_blocks * (pieces + 1.0) * (2.0 * points + 4.0 + 10.0 * axes);
    groups as f64 * (products + collecting + transforms + addresses)
}
