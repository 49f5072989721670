//! How a Winograd layer is cut into tiles, and how a worker's scratch memory is laid out.

use fewmul_compiler::geometry::Geometry;
use fewmul_winograd::Tiling;

use crate::{
    conv::{
        Config, Tile,
        winograd::{Coefficients, int16::Int16Products},
    },
    gemm::{Lane, Panels, Split},
    isa::LINE,
    runtime::{Address, TAG_BYTES},
};

/// A Winograd layer, apart from its operands.
#[derive(Clone, Debug)]
pub struct WinogradPlan {
    pub geometry: Geometry,
    pub panels: Panels,
    pub tile: Tile,
    /// Without this, the products are in fp32.
    pub int16: Option<Int16Products>,
    /// Where the panels end in the packed weights.
    pub panels_end: usize,
    pub split: Split,
    /// Whether each 2×2 block of outputs is stored as its maximum.
    pub pools: bool,
    /// This and the next two have an entry for the height and one for the width.
    pub coefficients: [&'static Coefficients; 2],
    pub tilings: [Tiling; 2],
    pub tile_counts: [usize; 2],
}

/// The position of an output, such as the first of a tile.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub image: usize,
    pub z: usize,
    pub y: usize,
    pub x: usize,
}

/// How many floats ahead the matrices are prefetched. There is a stream for each point, which is more
/// than the hardware follows.
pub const AHEAD: usize = 32;

/// One matrix of tiles by channels for each point.
#[derive(Clone, Copy)]
pub struct Matrices {
    pub start: Address,
    pub point_stride: usize,
    pub row_stride: usize,
}

impl Matrices {
    #[inline(always)]
    pub fn at(&self, point: usize, row: usize) -> *mut f32 {
        self.start.at(point * self.point_stride + row * self.row_stride)
    }

    /// The matrices that start at this row and column.
    #[inline(always)]
    pub fn skip(self, rows: usize, columns: usize) -> Self {
        Self { start: Address(self.at(0, rows).wrapping_add(columns)), ..self }
    }
}

/// The outputs of one tile and group that the guard wants recomputed. Each has a bit, row by row.
#[derive(Clone, Copy, Default)]
pub struct Flags {
    /// The outputs whose windows hold only zeros.
    pub zero: u64,
    /// The outputs whose windows hold a NaN.
    pub nan: u64,
    /// The outputs that have to be summed directly.
    pub direct: u64,
}

impl Flags {
    #[inline(always)]
    pub fn recomputed(&self) -> u64 {
        self.zero | self.nan | self.direct
    }
}

/// A worker's scratch memory. Each tile of the group that it holds is a row.
pub struct Workspace {
    pub products: Matrices,
    /// In 16 bits it holds one tile at a time, so its rows have a stride of 0.
    pub inputs: Matrices,
    /// The rows in 16 bits, and the lanes from one point to the next.
    pub quantized: (Address<Lane>, usize),
    /// The rows that there is room for.
    pub rows: usize,
    /// One tile's energy in each channel, in whole vectors.
    pub energies: Address,
    /// The guard's [`Flags`], as `[row][group]`.
    pub flags: Address,
    pub groups: usize,
    /// The recomputed outputs of one panel, with a matrix for each place in a tile.
    pub sums: Matrices,
    /// A slice of one panel, as a direct kernel reads it.
    pub weights: Address,
}

impl Workspace {
    #[inline(always)]
    pub fn flags(&self, row: usize, group: usize) -> *mut Flags {
        self.flags.at(0).cast::<Flags>().wrapping_add(row * self.groups + group)
    }

    #[inline(always)]
    pub fn sums(&self, row: usize, output: usize) -> *mut f32 {
        self.sums.at(output, row)
    }
}

impl WinogradPlan {
    pub fn new(
        &Config { geometry, panels, split, pools }: &Config,
        tile: Tile,
        int16: Option<Int16Products>,
    ) -> Self {
        assert!(!geometry.transposed && Tile::all(&geometry).contains(&tile));
        assert!(geometry.groups == 1 || tile.subfilters() == 1, "a group's inputs must be one run");
        assert!(!pools || Self::can_pool(&geometry, &tile));
        let tilings = tile.tilings(&geometry);
        let coefficients = [1, 2].map(|axis| tile.sides[axis].coefficients());
        let tile_counts = tilings.map(|tiling| tiling.count());
        let rows = tile.points() * tile.subfilters() * geometry.channels;
        let in_floats = geometry.groups * panels.padded() * rows;
        let panels_end =
            int16.as_ref().map_or(in_floats, |own| own.layout.panels_end(geometry.groups));
        assert!(int16.as_ref().is_none_or(|own| own.layout.panels == panels));
        let plan = Self {
            geometry,
            panels,
            tile,
            int16,
            panels_end,
            split,
            pools,
            coefficients,
            tilings,
            tile_counts,
        };
        assert!(split.groups <= plan.tiles(), "no group may be empty");
        plan
    }

    /// Whether each 2×2 block of outputs lies within one tile.
    pub fn can_pool(geometry: &Geometry, tile: &Tile) -> bool {
        tile.is_three_by_three() && geometry.axes.iter().all(|axis| axis.dilation == 1)
    }

    /// The K of the GEMM at each point.
    pub fn k(&self) -> usize {
        self.geometry.channels * self.tile.subfilters()
    }

    /// A tile's first output.
    #[inline(always)]
    pub fn origin(&self, tile: usize) -> Origin {
        let [rows, columns] = self.tile_counts;
        let (row, column) = (tile / columns, tile % columns);
        let (plane, depth) = (row / rows, self.geometry.axes[0].windows);
        let (image, z) = if depth == 1 { (plane, 0) } else { (plane / depth, plane % depth) };
        let [down, across] = &self.tilings;
        Origin { image, z, y: down.origin(row % rows), x: across.origin(column) }
    }

    pub fn points(&self) -> usize {
        self.tile.points()
    }

    /// Where the guard's gains start in the packed weights. In 16 bits, the balance comes before them.
    pub fn gains_at(&self) -> usize {
        self.panels_end + if self.int16.is_some() { self.geometry.groups * self.k() } else { 0 }
    }

    pub fn tiles(&self) -> usize {
        let [rows, columns] = self.tile_counts;
        self.geometry.batch * self.geometry.axes[0].windows * rows * columns
    }

    /// Matrices with room for any group's rows. An odd number of cache lines from one to the next keeps a
    /// tile's points in different cache sets.
    fn matrices(&self, start: Address, row_stride: usize) -> Matrices {
        let point_stride = ((self.group_rows() * row_stride).div_ceil(LINE) | 1) * LINE;
        Matrices { start, point_stride, row_stride }
    }

    pub fn group_rows(&self) -> usize {
        self.split.most_rows(self.tiles())
    }

    pub fn inputs(&self, start: Address) -> Matrices {
        // Whole vectors are stored, from the start of the last subfilter on.
        let channels = self.geometry.groups * self.geometry.channels;
        let last_subfilter = (self.tile.subfilters() - 1) * channels;
        let row_stride = (last_subfilter + channels.next_multiple_of(LINE)).next_multiple_of(LINE);
        match self.int16 {
            Some(_) => Matrices { start, point_stride: row_stride | LINE, row_stride: 0 },
            None => self.matrices(start, row_stride),
        }
    }

    /// Where each part of a [`Workspace`] starts, in the order of its fields, and where the last ends.
    pub fn starts(&self) -> [usize; 8] {
        let (nowhere, g) = (Address(std::ptr::null_mut()), &self.geometry);
        let (products, inputs) =
            (self.matrices(nowhere, self.panels.widest()), self.inputs(nowhere));
        let mut end = 0;
        let sizes = [
            products.point_stride * self.points(),
            inputs.point_stride * self.points(),
            self.quantized_point_lanes() * self.points() * g.groups,
            g.groups * g.channels,
            self.group_rows() * g.groups * size_of::<Flags>() / size_of::<f32>(),
            products.point_stride * self.tilings[0].tile * self.tilings[1].tile,
            g.taps() * self.slice_channels() * self.panels.widest(),
            0,
        ];
        sizes.map(|size| {
            let next = end + size.next_multiple_of(LINE);
            std::mem::replace(&mut end, next)
        })
    }

    pub fn workspace(&self, scratch: Address, starts: [usize; 8]) -> Workspace {
        let [products, inputs, quantized, energies, flags, sums, weights, _] =
            starts.map(|start| Address(scratch.at(start)));
        let products = self.matrices(products, self.panels.widest());
        let (inputs, sums) = (self.inputs(inputs), Matrices { start: sums, ..products });
        let (quantized, rows) =
            ((quantized.cast(), self.quantized_point_lanes()), self.group_rows());
        Workspace {
            products,
            inputs,
            quantized,
            rows,
            energies,
            flags,
            groups: self.geometry.groups,
            sums,
            weights,
        }
    }

    /// The scratch memory that each worker needs.
    pub fn scratch_bytes(&self) -> usize {
        let [.., end] = self.starts();
        TAG_BYTES + end * size_of::<f32>()
    }
}
