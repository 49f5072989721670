//! Plans the gradient of a convolution's filter, after WinRS.
//!
//! The gradient is a correlation too, in which the output's gradient plays the filter: a huge one, with
//! a tiny result. So each row of it is cut into short units, and a unit and a few taps make a Winograd
//! problem. Its products are summed over many units before they are transformed back.
//!
//! WinRS transforms only along the rows, and cuts each exactly between a main unit and a tail. Here
//! the columns can be transformed as well. Every part adds into the same taps, so the parts of an image
//! may have units of different sizes.

use std::{ops::Range, sync::OnceLock};

use crate::{Tiling, Transform, expected_error};

/// The expected error that a plan may have. It leaves a margin to the promised 2e-5.
const ERROR_BUDGET: f64 = 1.0e-5;
/// The most tiles with two transformed axes whose products a kernel may sum before it transforms them
/// back. The error budget counts on it.
pub const MOST_SUMMED: usize = 64;

/// One spatial axis of a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The size of the output.
    pub outputs: usize,
    /// The filter's taps.
    pub kernel: usize,
    /// The distance between windows.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// The most outputs that one unit may cover.
    pub longest_unit: usize,
}

/// F(`taps`, length) on one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unit {
    /// The products that it takes, which is also the inputs that it reads.
    pub points: usize,
    /// The taps of the filter that it gives. A longer filter is done in pieces.
    pub taps: usize,
}

impl Unit {
    /// One output and one tap, without a transform.
    pub const DIRECT: Self = Self { points: 1, taps: 1 };

    /// The outputs that it covers.
    pub fn length(self) -> usize {
        self.points + 1 - self.taps
    }

    /// The pieces of a filter. The last may reach past its end.
    pub fn pieces(self, kernel: usize) -> usize {
        kernel.div_ceil(self.taps)
    }

    /// The points that the first `taps` need. The last point, at infinity, serves only the last tap.
    pub fn points_for(self, taps: usize) -> usize {
        self.points - usize::from(taps < self.taps)
    }

    /// See [`Transform::growth`].
    pub fn growth(self) -> f64 {
        static KNOWN: [[OnceLock<f64>; 8]; 9] = [const { [const { OnceLock::new() }; 8] }; 9];
        *KNOWN[self.points][self.taps]
            .get_or_init(|| Transform::new(self.length(), self.taps).map_or(1.0, |t| t.growth()))
    }

    /// The units that suit an axis. Each cuts the filter into pieces as evenly as their number allows.
    fn all(extent: &Extent) -> Vec<Self> {
        let is_even = |unit: &Self| extent.kernel.div_ceil(unit.pieces(extent.kernel)) == unit.taps;
        let with_points = |points| (2..points).map(move |taps| Self { points, taps });
        let sizes = [4, 6, 8].into_iter().flat_map(with_points);
        let suited = sizes.filter(|unit| {
            extent.stride == 1 && is_even(unit) && unit.length() <= extent.longest_unit
        });
        [Self::DIRECT].into_iter().chain(suited).collect()
    }
}

/// Outputs of one axis that are covered by units of one size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stretch {
    /// The outputs. A unit that reaches past them takes zeros there.
    pub outputs: Range<usize>,
    /// The size of the units.
    pub unit: Unit,
    /// Where they lie, counted from the first output.
    pub tiling: Tiling,
    /// The pieces of the filter.
    pub pieces: usize,
    /// The products of one unit, for all the pieces.
    pub products: usize,
}

impl Stretch {
    fn new(extent: &Extent, outputs: Range<usize>, unit: Unit) -> Self {
        let dilation = if unit == Unit::DIRECT { 1 } else { extent.dilation };
        let tiling = Tiling { outputs: outputs.len(), dilation, tile: unit.length() };
        let pieces = unit.pieces(extent.kernel);
        let products =
            (pieces - 1) * unit.points + unit.points_for(extent.kernel - (pieces - 1) * unit.taps);
        Self { outputs, unit, tiling, pieces, products }
    }

    /// The first output of a unit.
    #[inline]
    pub fn origin(&self, index: usize) -> usize {
        let is_dense = self.tiling.dilation == 1;
        self.outputs.start
            + if is_dense { index * self.tiling.tile } else { self.tiling.origin(index) }
    }

    fn all_products(&self) -> usize {
        self.tiling.count() * self.products
    }

    /// Covers an axis exactly, with units of `main` and the cheapest tail.
    fn exact(extent: &Extent, main: Unit, tails: &[Unit]) -> Vec<Self> {
        let block =
            |unit: Unit| if unit == Unit::DIRECT { 1 } else { unit.length() * extent.dilation };
        let most = extent.outputs / block(main);
        // Giving up a unit or two can let a better tail fit.
        let ends = (most.saturating_sub(2)..=most).rev().map(|count| count * block(main));
        let splits = ends.flat_map(|end| {
            let fits = move |&&tail: &&Unit| (extent.outputs - end).is_multiple_of(block(tail));
            tails.iter().filter(fits).map(move |&tail| {
                [Self::new(extent, 0..end, main), Self::new(extent, end..extent.outputs, tail)]
            })
        });
        let best = splits.min_by_key(|split| split.iter().map(Self::all_products).sum::<usize>());
        let best = best.expect("the direct unit always fits");
        best.into_iter().filter(|part| !part.outputs.is_empty()).collect()
    }
}

/// A rectangle of the output with one kind of tile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// Its rows and its columns.
    pub sides: [Stretch; 2],
}

impl Region {
    /// The tiles in one plane of the output.
    pub fn tiles(&self) -> usize {
        self.sides.iter().map(|side| side.tiling.count()).product()
    }

    /// The points of a tile.
    pub fn points(&self) -> usize {
        self.sides.iter().map(|side| side.unit.points).product()
    }

    /// The products of one tile, channel and filter, for one plane of the filter.
    pub fn products(&self) -> usize {
        self.sides.iter().map(|side| side.products).product()
    }

    fn is_accurate(&self) -> bool {
        expected_error(self.sides.iter().map(|side| side.unit.growth()).product(), MOST_SUMMED)
            <= ERROR_BUDGET
    }
}

/// Which axes may be transformed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Nesting {
    /// Neither.
    Direct,
    /// The last one, exactly, as in the paper.
    Rows,
    /// The last two.
    Planes,
}

/// The regions that cover the last two axes at the least `cost`. Any axis before them is one more sum.
pub fn regions(
    [down, across]: [Extent; 2],
    nesting: Nesting,
    cost: impl Fn(&Region) -> f64,
) -> Vec<Region> {
    let splits = |extent: &Extent, is_transformed: bool| {
        let units = if is_transformed { Unit::all(extent) } else { vec![Unit::DIRECT] };
        let mut splits: Vec<_> =
            units.iter().map(|&main| Stretch::exact(extent, main, &units)).collect();
        if nesting == Nesting::Planes {
            // On a small feature map, a tail costs more than the products that it spares.
            let whole = |&unit: &Unit| vec![Stretch::new(extent, 0..extent.outputs, unit)];
            splits.extend(units.iter().map(whole));
        }
        splits
    };
    let (rows, columns) =
        (splits(&down, nesting == Nesting::Planes), splits(&across, nesting != Nesting::Direct));
    let grid = |rows: &[Stretch], columns: &[Stretch]| -> Vec<_> {
        let pairs = rows.iter().flat_map(|row| columns.iter().map(move |column| [row, column]));
        pairs.map(|sides| Region { sides: sides.map(Stretch::clone) }).collect()
    };
    let plans = rows.iter().flat_map(|rows| columns.iter().map(|columns| grid(rows, columns)));
    let priced = plans
        .filter(|plan| plan.iter().all(Region::is_accurate))
        .map(|plan| (plan.iter().map(&cost).sum::<f64>(), plan));
    priced.min_by(|a, b| a.0.total_cmp(&b.0)).expect("the direct plan is accurate").1
}

/// Into how many segments the sum is cut, each with a bucket of its own.
///
/// A small filter gives too few `tasks` by itself, so its segments have to fill the workers. The buckets
/// together get `bytes_per_worker`, and a large filter has only one. Nothing here depends on the batch
/// or on the feature map.
pub fn segments(
    workers: usize,
    tasks: usize,
    bucket_bytes: usize,
    bytes_per_worker: usize,
) -> usize {
    // Workers run at different speeds, so each should have a second for the others to help with. More buckets
    // cost more than they even out.
    const TASKS_EACH: usize = 2;
    let wanted = if workers == 1 { 1 } else { (TASKS_EACH * workers).div_ceil(tasks) };
    match wanted.min(workers * bytes_per_worker / bucket_bytes.max(1)) {
        count if count >= workers => count / workers * workers,
        count => count.max(1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn products(region: &Region) -> f64 {
        (region.tiles() * region.products()) as f64
    }

    #[test]
    fn rows_are_split_exactly_between_two_units() {
        for (outputs, kernel) in
            (1..70).flat_map(|outputs| (1..14).map(move |kernel| (outputs, kernel)))
        {
            for dilation in [1, 2, 5] {
                let extent =
                    Extent { outputs, kernel, stride: 1, dilation, longest_unit: usize::MAX };
                let plan = regions([extent; 2], Nesting::Rows, products);
                let covered =
                    |Region { sides: [_, row] }: &Region| row.tiling.count() * row.unit.length();
                assert!(
                    plan.len() <= 2
                        && plan.iter().all(|region| region.sides[0].unit == Unit::DIRECT)
                );
                assert_eq!(plan.iter().map(covered).sum::<usize>(), outputs, "{plan:?}");
            }
        }
    }

    #[test]
    fn nesting_multiplies_the_gain() {
        let extent =
            Extent { outputs: 24, kernel: 3, stride: 1, dilation: 1, longest_unit: usize::MAX };
        let total =
            |nesting| regions([extent; 2], nesting, products).iter().map(products).sum::<f64>();
        assert_eq!(total(Nesting::Direct) / total(Nesting::Rows), 2.25);
        assert_eq!(total(Nesting::Direct) / total(Nesting::Planes), 2.25 * 2.25);
    }

    #[test]
    fn a_small_filter_fills_the_workers_and_a_large_one_has_one_bucket() {
        assert!(segments(64, 1, 16 * 16 * 9 * 4, 1 << 19) >= 64);
        assert_eq!(segments(2, 1, 512 * 512 * 9 * 4, 1 << 19), 1);
    }
}
