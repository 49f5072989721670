//! How a narrow layer's channels lie in vectors, and how it is cut into tasks.

use std::ops::Range;

use fewmul_compiler::geometry::Geometry;
use fewmul_ir::ops::Axis;

use crate::{isa::LINE, runtime::share};

/// The neighbouring outputs that stay in registers. With seven weights and an input, they fill sixteen.
pub const RUN: usize = 8;
/// The floats of a patch, which stays in the first-level cache beside some weights.
const PATCH_FLOATS: usize = 6 << 10;
/// With fewer rows of outputs in a tile, most of its patch would be overlap.
const LEAST_ROWS: usize = 4;
/// Threads share out the rows if each gets this many pixels, as those of the layers around do. Otherwise they share
/// out the channels, and so the weights.
const LEAST_PIXELS: usize = 96;

/// What the lanes of a vector of outputs hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lanes {
    /// Whole groups of so many channels, which have as many filters. The patch has a plane for each channel of a
    /// group, in which that channel fills its group's lanes.
    Groups(usize),
    /// Filters of one group. Its inputs are broadcast.
    Filters,
}

impl Lanes {
    pub fn of(&Geometry { groups, channels, filters, .. }: &Geometry, width: usize) -> Self {
        let fits =
            groups > 1 && channels == filters && channels < width && channels.is_power_of_two();
        if fits { Self::Groups(channels) } else { Self::Filters }
    }

    /// The blocks of a layer, and the filters of each but the last. A block is a group, or else a cache line of
    /// channels.
    pub fn blocks(self, groups: usize, filters: usize) -> [usize; 2] {
        match self {
            Self::Groups(_) => [(groups * filters).div_ceil(LINE), LINE],
            Self::Filters => [groups, filters],
        }
    }
}

/// A task is one block of channels on one tile of pixels.
#[derive(Clone, Debug)]
pub struct PatchPlan {
    pub geometry: Geometry,
    pub lanes: Lanes,
    /// The floats in a vector.
    pub width: usize,
    pub blocks: usize,
    /// The filters of a block, and their vectors.
    pub block_filters: usize,
    pub block_vectors: usize,
    /// The vectors that a patch has for each pixel.
    pub planes: usize,
    /// The outputs that a run stores.
    pub run: usize,
    /// The tiles down an image, and across.
    tiles: [usize; 2],
    /// The rows and the columns of a patch.
    pub patch: [usize; 2],
}

/// The inputs that so many neighbouring windows read.
pub fn reach(axis: &Axis, windows: usize) -> usize {
    (windows - 1) * axis.stride + axis.kernel
}

impl PatchPlan {
    pub fn new(geometry: Geometry, lanes: Lanes, width: usize, threads: usize) -> Self {
        let [_, down, across] = &geometry.axes;
        let [blocks, block_filters] = lanes.blocks(geometry.groups, geometry.filters);
        let block_vectors = block_filters.div_ceil(width);
        let planes = match lanes {
            Lanes::Groups(size) => block_vectors * size,
            Lanes::Filters => geometry.channels.div_ceil(width),
        };
        let runs = across.windows.div_ceil(RUN);
        let run = across.windows.div_ceil(runs);
        // The last run of a tile reads as far as a whole one would.
        let columns = |runs: usize| reach(across, (runs - 1) * run + RUN);
        let pixels = PATCH_FLOATS / (planes * width);
        let side = (pixels.isqrt()).max(pixels / reach(down, down.windows));
        let most_runs =
            (1..=runs).take_while(|&runs| runs == 1 || columns(runs) <= side + RUN / 2).count();
        let tiles_across = runs.div_ceil(most_runs);
        let columns = columns(runs.div_ceil(tiles_across));
        let most_rows =
            ((pixels / columns).saturating_sub(down.kernel) / down.stride + 1).max(LEAST_ROWS);
        let mut tiles_down = down.windows.div_ceil(most_rows);
        if geometry.output_pixels() >= threads * LEAST_PIXELS || blocks < threads {
            tiles_down =
                tiles_down.next_multiple_of(threads.div_ceil(geometry.batch)).min(down.windows);
        }
        let (tiles, patch) =
            ([tiles_down, tiles_across], [reach(down, down.windows.div_ceil(tiles_down)), columns]);
        Self {
            geometry,
            lanes,
            width,
            blocks,
            block_filters,
            block_vectors,
            planes,
            run,
            tiles,
            patch,
        }
    }

    /// The tiles of the whole batch.
    pub fn tiles(&self) -> usize {
        self.geometry.batch * self.tiles[0] * self.tiles[1]
    }

    pub fn tasks(&self) -> usize {
        self.tiles() * self.blocks
    }

    /// A tile's image, and its rows and columns of outputs.
    pub fn tile(&self, index: usize) -> (usize, [Range<usize>; 2]) {
        let ([_, down, across], [tiles_down, tiles_across]) = (&self.geometry.axes, self.tiles);
        let (row, runs) =
            (index / tiles_across, share(self.runs_in_row(), tiles_across, index % tiles_across));
        let columns = runs.start * self.run..across.windows.min(runs.end * self.run);
        (row / tiles_down, [share(down.windows, tiles_down, row % tiles_down), columns])
    }

    pub fn runs_in_row(&self) -> usize {
        self.geometry.axes[2].windows.div_ceil(self.run)
    }

    /// The vectors of one pixel's outputs.
    pub fn vectors(&self) -> usize {
        match self.lanes {
            Lanes::Groups(size) => (self.geometry.groups * size).div_ceil(self.width),
            Lanes::Filters => self.blocks * self.block_vectors,
        }
    }

    /// The vectors that all the tasks put into their patches.
    pub fn staged_vectors(&self) -> usize {
        self.tasks() * self.planes * self.patch[0] * self.patch[1]
    }

    pub fn scratch_bytes(&self) -> usize {
        self.planes * self.patch[0] * self.patch[1] * self.width * size_of::<f32>()
    }
}
