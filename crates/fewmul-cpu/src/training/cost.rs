//! Prices a region of a filter's gradient.

use fewmul_compiler::geometry::Geometry;
use fewmul_winograd::winrs::Region;

use super::kernels::GradientPlan;

/// The cycles of all the cores together.
pub fn cycles(plan: &GradientPlan, region: &Region) -> f64 {
    let (lanes, depth) = (plan.registers.lanes, plan.depth(region));
    let (tiles, points) = (plan.tiles(region) as f64, region.points() as f64);
    let pieces = plan.pieces(region).iter().product::<usize>() as f64;
    let (bands, filters) = (plan.bands.count as f64, (plan.bands.padded() / lanes) as f64);
    let [tall, wide] = region.sides.each_ref().map(|side| side.unit);
    let axes = [tall, wide].iter().filter(|unit| unit.points > 1).count() as f64;

    let Geometry { groups, channels, axes: [deep, ..], .. } = plan.geometry;
    // One vector of filters is too little to keep both multipliers busy.
    let products = (region.products() * deep.kernel * channels) as f64
        * filters
        * tiles
        * if filters > bands { 0.58 } else { 1.0 };
    let sums = pieces * depth as f64 * filters;
    let collected = 3.0 * (tall.taps * wide.points + tall.taps * wide.taps) as f64;
    let collecting = sums * plan.bundles(region) as f64 * ((2.0 + axes) * points + collected);
    let vectors = pieces * bands * depth.div_ceil(lanes) as f64 + filters;
    let transforms = tiles * points * vectors * (4.0 + 2.0 * axes);
    let addresses = tiles * bands * (pieces + 1.0) * (2.0 * points + 4.0 + 10.0 * axes);
    groups as f64 * (products + collecting + transforms + addresses)
}
