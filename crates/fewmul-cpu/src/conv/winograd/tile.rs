//! How a filter of any size and stride becomes a Winograd problem.
//!
//! On each axis the taps are cut into subfilters, each of which is a short filter with a stride of 1 on its
//! own selection of the input. The subfilters then count as further input channels:
//!
//! - A stride of `s` gives `s` subfilters, one for each phase of the input.
//! - A filter that is too long for a transform is cut into stretches.
//! - An axis that is not transformed, as the first of three never is, has a subfilter for each tap.

use fewmul_compiler::geometry::Geometry;
use fewmul_ir::ops::Axis;
use fewmul_winograd::{Tiling, expected_error};

use super::transform::{Coefficients, MOST_POINTS};

/// The length of the stretches of a long filter. It balances their number against their gain.
const STRETCH: usize = 5;

/// One axis of a [`Tile`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Side {
    pub points: usize,
    /// The taps of one subfilter. The last may lie past the filter's end, and count as zero.
    pub taps: usize,
    pub subfilters: usize,
    pub kernel: usize,
    /// The distance between a subfilter's taps in the filter.
    step: usize,
}

impl Side {
    fn untransformed(axis: &Axis) -> Self {
        Self { points: 1, taps: 1, subfilters: axis.kernel, kernel: axis.kernel, step: 1 }
    }

    /// `None` if the filter is too long for `points`.
    fn new(axis: &Axis, points: usize) -> Option<Self> {
        let length = axis.kernel.div_ceil(axis.stride);
        if length == 1 || axis.stride > 1 && axis.dilation > 1 {
            return Some(Self::untransformed(axis));
        }
        let stretches = if length < MOST_POINTS { 1 } else { length.div_ceil(STRETCH) };
        let (taps, subfilters) = (length.div_ceil(stretches), stretches * axis.stride);
        let (kernel, step) = (axis.kernel, axis.stride);
        (taps < points).then_some(Self { points, taps, subfilters, kernel, step })
    }

    /// The outputs of one tile on this axis.
    pub fn outputs(&self) -> usize {
        self.points + 1 - self.taps
    }

    /// Where element `i` of a subfilter lies in the filter. The same goes for the inputs of a tile.
    #[inline(always)]
    pub fn tap(&self, subfilter: usize, i: usize) -> usize {
        let (stretch, phase) = if subfilter < self.step {
            (0, subfilter)
        } else {
            (subfilter / self.step, subfilter % self.step)
        };
        (stretch * self.taps + i) * self.step + phase
    }

    /// The inputs that a tile reads, over all its subfilters.
    pub fn extent(&self) -> usize {
        self.tap(self.subfilters - 1, self.points - 1) + 1
    }

    pub fn coefficients(&self) -> &'static Coefficients {
        Coefficients::of(self.points, self.taps)
    }
}

/// The shape of a layer's tiles, which also decides the form of its weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tile {
    pub sides: [Side; 3],
}

impl Tile {
    /// The points on a transformed axis that there are kernels for.
    pub const POINTS: [usize; 3] = [4, 6, 8];

    /// The tiles that there are kernels for, on each of the last two axes that can be transformed.
    pub fn all(geometry: &Geometry) -> Vec<Self> {
        let [deep, down, across] = &geometry.axes;
        let tile = |points| {
            let sides =
                [Side::untransformed(deep), Side::new(down, points)?, Side::new(across, points)?];
            Some(Self { sides }).filter(|tile| tile.points() > 1)
        };
        Self::POINTS.into_iter().filter_map(tile).collect()
    }

    /// The tallest tile that is one column wide, for the stem kernel.
    pub fn column(geometry: &Geometry) -> Option<Self> {
        let [deep, down, across] = &geometry.axes;
        let sides =
            [Side::untransformed(deep), Side::new(down, MOST_POINTS)?, Side::untransformed(across)];
        Some(Self { sides }).filter(|tile| tile.points() > 1)
    }

    /// The products for one tile, filter, subfilter and channel.
    pub fn points(&self) -> usize {
        self.sides[1].points * self.sides[2].points
    }

    /// The points on a transformed axis.
    pub fn width(&self) -> usize {
        self.sides[1].points.max(self.sides[2].points)
    }

    /// The subfilters of the whole filter: the product of each axis's.
    pub fn subfilters(&self) -> usize {
        self.sides.iter().map(|side| side.subfilters).product()
    }

    /// The subfilter on each axis, for a row-major index.
    #[inline(always)]
    pub fn subfilter(&self, index: usize) -> [usize; 3] {
        let [_, down, across] = self.sides.map(|side| side.subfilters);
        [index / across / down, index / across % down, index % across]
    }

    /// Whether both axes have three taps, as in F(m×m, 3×3).
    pub fn is_three_by_three(&self) -> bool {
        self.sides[1].taps == 3 && self.sides[2].taps == 3
    }

    /// Whether it has more than the fewest points.
    pub fn is_large(&self) -> bool {
        self.width() > Self::POINTS[0]
    }

    /// How much the transforms magnify the variance of the products' errors.
    pub fn growth(&self) -> f64 {
        self.sides.iter().map(|side| side.coefficients().growth).product()
    }

    /// The relative error in fp32 of a layer with this many channels in a group.
    pub fn expected_error(&self, channels: usize) -> f64 {
        expected_error(self.growth(), channels * self.subfilters())
    }

    /// How the rows and the columns of `geometry` are cut.
    pub fn tilings(&self, geometry: &Geometry) -> [Tiling; 2] {
        [1, 2].map(|i| {
            let (side, axis) = (self.sides[i], geometry.axes[i]);
            let dilation = if side.points == 1 { 1 } else { axis.dilation };
            Tiling { outputs: axis.windows, dilation, tile: side.outputs() }
        })
    }

    /// The multiply-adds of the whole batch, for each pair of an input channel and a filter.
    pub fn products(&self, geometry: &Geometry) -> f64 {
        self.count(geometry) as f64 * (self.points() * self.subfilters()) as f64
    }

    /// The tiles of the whole batch.
    pub fn count(&self, geometry: &Geometry) -> usize {
        let [down, across] = self.tilings(geometry).map(|tiling| tiling.count());
        geometry.batch * geometry.axes[0].windows * down * across
    }
}
