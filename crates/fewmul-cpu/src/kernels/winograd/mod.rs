//! Fused Winograd convolution at any dilation, for the filters that a [`Tile`] describes.
//!
//! Tiles go through in groups: transform the inputs, then for each panel of filters multiply at every
//! point and transform back. Scratch memory depends on the group's size and not on the map's.
//!
//! The [`guard`] finds the outputs that a value outside their own window would spoil, and [`mend`]
//! computes those directly.

mod gather;
mod guard;
mod mend;
mod scatter;
mod tile;
mod transform;
mod window;

use std::ops::Range;

use fewmul_macros::simd;
use fewmul_winograd::Tiling;

use self::guard::{Guard, Verdict};
pub use self::{
    tile::Tile,
    transform::{Coefficients, MOST_POINTS},
};

use super::{
    Address, Frame, Kernel,
    epilogue::{Epilogue, Sink},
    multiply::{
        Lookahead, Panel, Panels, ROWS, accumulate, row_blocks, spaced_rows, with_block_size,
    },
    simd::Isa,
    tasks::{HEADER, Split},
    unpacked::{self, Unpacked},
};
use crate::{
    buffer::LINE,
    geometry::Geometry,
    level::with_simd,
    view::{Pixels, View, assert_flat},
};

/// A Winograd layer, apart from its operands.
#[derive(Clone, Debug)]
pub struct WinogradPlan {
    geometry: Geometry,
    panels: Panels,
    tile: Tile,
    split: Split,
    /// Whether each 2×2 block of outputs is stored as its maximum.
    pools: bool,
    /// Down and across.
    coefficients: [&'static Coefficients; 2],
    tilings: [Tiling; 2],
    tile_counts: [usize; 2],
    guard: Guard,
}

/// The position of an output, such as the first of a tile.
#[derive(Clone, Copy, Default)]
struct Origin {
    image: usize,
    z: usize,
    y: usize,
    x: usize,
}

/// How many floats ahead the matrices are prefetched. There is a stream for each point, which is more
/// than the hardware follows.
const AHEAD: usize = 32;

/// One matrix of tiles by channels for each point.
#[derive(Clone, Copy)]
struct Matrices {
    start: Address,
    point_stride: usize,
    row_stride: usize,
}

impl Matrices {
    #[inline(always)]
    fn at(&self, point: usize, row: usize) -> *mut f32 {
        self.start.at(point * self.point_stride + row * self.row_stride)
    }

    /// The matrices that start at this row and column.
    #[inline(always)]
    fn skip(self, rows: usize, columns: usize) -> Self {
        Self { start: Address(self.at(0, rows).wrapping_add(columns)), ..self }
    }
}

/// A worker's scratch memory. Each tile of the group that it holds is a row.
struct Workspace {
    products: Matrices,
    inputs: Matrices,
    /// One tile's energy in each channel, in whole vectors.
    energies: Address,
    /// `[row][group]`.
    verdicts: Address,
    groups: usize,
    /// The mended outputs of one panel, with a matrix for each place in a tile.
    sums: Matrices,
    /// A slice of one panel, as a direct kernel reads it.
    weights: Address,
}

impl Workspace {
    #[inline(always)]
    fn verdict(&self, row: usize, group: usize) -> *mut Verdict {
        self.verdicts.at(0).cast::<Verdict>().wrapping_add(row * self.groups + group)
    }

    #[inline(always)]
    fn sums(&self, row: usize, output: usize) -> *mut f32 {
        self.sums.at(output, row)
    }
}

impl WinogradPlan {
    pub fn new(geometry: Geometry, panels: Panels, tile: Tile, split: Split, pools: bool) -> Self {
        assert!(!geometry.transposed && Tile::all(&geometry).contains(&tile));
        assert!(geometry.groups == 1 || tile.slabs() == 1, "a group's inputs must be one run");
        assert!(!pools || Self::can_pool(&geometry, &tile));
        let tilings = tile.tilings(&geometry);
        let coefficients = [1, 2].map(|axis| tile.sides[axis].coefficients());
        let tile_counts = tilings.map(|tiling| tiling.count());
        let guard = Guard::new(&geometry, &tile);
        let plan = Self {
            geometry,
            panels,
            tile,
            split,
            pools,
            coefficients,
            tilings,
            tile_counts,
            guard,
        };
        assert!(split.groups <= plan.tiles().div_ceil(ROWS), "no group may be empty");
        plan
    }

    /// Whether each 2×2 block of outputs lies within one tile.
    pub fn can_pool(geometry: &Geometry, tile: &Tile) -> bool {
        tile.is_three_by_three() && geometry.axes.iter().all(|axis| axis.dilation == 1)
    }

    /// The length of the inner product at each point.
    fn depth(&self) -> usize {
        self.geometry.channels * self.tile.slabs()
    }

    /// A tile's first output.
    #[inline(always)]
    fn origin(&self, tile: usize) -> Origin {
        let [rows, columns] = self.tile_counts;
        let (row, column) = (tile / columns, tile % columns);
        let (plane, depth) = (row / rows, self.geometry.axes[0].windows);
        let (image, z) = if depth == 1 { (plane, 0) } else { (plane / depth, plane % depth) };
        Origin {
            image,
            z,
            y: self.tilings[0].origin(row % rows),
            x: self.tilings[1].origin(column),
        }
    }

    fn points(&self) -> usize {
        self.tile.points()
    }

    /// Where the guard's gains start in the packed weights.
    fn gains_at(&self) -> usize {
        self.geometry.groups * self.panels.padded() * self.points() * self.depth()
    }

    fn tiles(&self) -> usize {
        self.geometry.batch
            * self.geometry.axes[0].windows
            * self.tile_counts[0]
            * self.tile_counts[1]
    }

    /// The floats from one point's matrix to the next. An odd number of cache lines keeps a tile's
    /// points in different cache sets.
    fn point_stride(rows: usize, row_stride: usize) -> usize {
        ((rows * row_stride).div_ceil(LINE) | 1) * LINE
    }

    fn group_rows(&self) -> usize {
        self.split.most_rows(self.tiles())
    }

    fn inputs(&self, start: Address) -> Matrices {
        // Whole vectors are stored, from the start of the last slab on.
        let channels = self.geometry.groups * self.geometry.channels;
        let last_slab = (self.tile.slabs() - 1) * channels;
        let row_stride = (last_slab + channels.next_multiple_of(LINE)).next_multiple_of(LINE);
        Matrices {
            start,
            row_stride,
            point_stride: Self::point_stride(self.group_rows(), row_stride),
        }
    }

    fn products(&self, start: Address) -> Matrices {
        let row_stride = self.panels.widest();
        let point_stride = Self::point_stride(self.group_rows(), row_stride);
        Matrices { start, row_stride, point_stride }
    }

    /// Where each part of a [`Workspace`] starts, in the order of its fields, and where the last ends.
    fn starts(&self) -> [usize; 7] {
        let (nowhere, g) = (Address(std::ptr::null_mut()), &self.geometry);
        let (products, inputs) = (self.products(nowhere), self.inputs(nowhere));
        let mut end = 0;
        let sizes = [
            products.point_stride * self.points(),
            inputs.point_stride * self.points(),
            g.groups * g.channels,
            self.group_rows() * g.groups * size_of::<Verdict>() / size_of::<f32>(),
            products.point_stride * self.tilings[0].tile * self.tilings[1].tile,
            g.taps() * self.slice_channels() * self.panels.widest(),
            0,
        ];
        sizes.map(|size| {
            let next = end + size.next_multiple_of(LINE);
            std::mem::replace(&mut end, next)
        })
    }

    fn workspace(&self, scratch: Address, starts: [usize; 7]) -> Workspace {
        let [products, inputs, energies, verdicts, sums, weights, _] =
            starts.map(|start| Address(scratch.at(start)));
        let products = self.products(products);
        Workspace {
            products,
            inputs: self.inputs(inputs),
            energies,
            verdicts,
            groups: self.geometry.groups,
            sums: Matrices { start: sums, ..products },
            weights,
        }
    }

    /// The floats that each worker needs.
    pub fn scratch(&self) -> usize {
        let [.., end] = self.starts();
        HEADER + end
    }
}

/// A [`WinogradPlan`] with its operands.
pub struct Winograd {
    plan: WinogradPlan,
    input: Pixels,
    /// `[group][panel][point][slab][channel][filter]`, which is the order that they are read in. The
    /// guard's gains follow.
    weights: View,
    unpacked: Unpacked,
    epilogue: Epilogue,
    zeros: Vec<f32>,
}

impl Winograd {
    pub fn new(
        plan: WinogradPlan,
        input: Pixels,
        weights: View,
        unpacked: Unpacked,
        epilogue: Epilogue,
    ) -> Self {
        let g = &plan.geometry;
        let pooled = g.batch * (g.axes[1].windows / 2) * (g.axes[2].windows / 2);
        let stored = if plan.pools { pooled } else { g.output_pixels() };
        input.assert_size(g.input_pixels(), g.groups * g.channels);
        epilogue.assert_size(g.output_pixels(), stored, g.groups * g.filters);
        assert!(!plan.pools || epilogue.costly_activation().is_none());
        assert_eq!(plan.panels.filters, g.filters);
        assert_flat(&weights, plan.gains_at() + g.groups * g.channels);
        unpacked.assert_size(g);
        Self { zeros: vec![0.0; g.groups * g.channels], plan, input, weights, unpacked, epilogue }
    }
}

/// A layer with addresses.
struct Job<'a> {
    layer: &'a Winograd,
    input: Address,
    weights: Address,
    unpacked: unpacked::Bound<'a>,
    sink: Sink,
}

impl Kernel for Winograd {
    fn views(&self) -> Vec<&View> {
        let own = [&self.input.view, &self.weights].into_iter().chain(self.unpacked.views());
        own.chain(self.epilogue.views()).collect()
    }

    fn scratch(&self) -> usize {
        self.plan.scratch()
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        self.epilogue.in_place()
    }

    fn run(&self, frame: &Frame) {
        let (plan, level, split) = (&self.plan, frame.level, self.plan.split);
        let (input, weights) = (frame.read(&self.input.view), frame.read(&self.weights));
        let (unpacked, sink) = (self.unpacked.bind(frame), self.epilogue.bind(frame));
        let (job, starts) = (&Job { layer: self, input, weights, unpacked, sink }, plan.starts());
        let panels = plan.geometry.groups * plan.panels.count;
        split.run(frame, self, panels, |group, panel, scratch, is_loaded| {
            let tiles = split.group(plan.tiles(), group);
            let workspace = &plan.workspace(scratch, starts);
            // SAFETY: the worker's memory holds a group, and tasks differ in tiles or in channels.
            with_simd!(level, simd => unsafe {
                if !is_loaded {
                    job.load(simd, tiles.clone(), workspace);
                }
                job.apply_panel(simd, tiles, panel, workspace);
            });
        });
    }
}

impl Job<'_> {
    /// Transforms the inputs of `tiles`, and judges them.
    ///
    /// # Safety
    /// `workspace` must be this worker's, and `tiles` one of the plan's groups.
    unsafe fn load<S: Isa>(&self, simd: S, tiles: Range<usize>, workspace: &Workspace) {
        let plan = &self.layer.plan;
        if !self.unpacked.is_declined {
            // SAFETY: the workspace has a row for each tile of a group.
            return unsafe { gather::gather(simd, self, tiles, workspace) };
        }
        for (row, tile) in tiles.enumerate() {
            let direct = plan.outputs_inside(plan.origin(tile));
            for group in 0..workspace.groups {
                // SAFETY: the workspace has a verdict for each row and group.
                unsafe {
                    *workspace.verdict(row, group) = Verdict { direct, ..Verdict::default() }
                };
            }
        }
    }

    /// Computes and stores one panel's channels of `tiles`.
    ///
    /// # Safety
    /// `workspace` must be this worker's, with `tiles` loaded, and the layer must have that panel.
    unsafe fn apply_panel<S: Isa>(
        &self,
        simd: S,
        tiles: Range<usize>,
        panel: usize,
        workspace: &Workspace,
    ) {
        let plan = &self.layer.plan;
        let (group, panel) =
            (panel / plan.panels.count, plan.panels.get(panel % plan.panels.count));
        let first = group * plan.geometry.filters + panel.start;
        // SAFETY: loading has left the inputs and a verdict for each row. Every output then has either its
        // products or its mended sum before it is scattered.
        unsafe {
            let mended = |row: usize| (*workspace.verdict(row, group)).mended();
            let mut idle_blocks = 0;
            if (0..tiles.len()).any(|row| mended(row) != 0) {
                mend::mend(simd, self, tiles.clone(), (group, panel), workspace);
                let is_wholly_mended =
                    |row| mended(row) == plan.outputs_inside(plan.origin(tiles.start + row));
                for (mut rows, bit) in row_blocks(tiles.len()).zip(0..u64::BITS) {
                    idle_blocks |= u64::from(rows.all(is_wholly_mended)) << bit;
                }
            }
            self.multiply(simd, tiles.len(), idle_blocks, (group, panel), workspace);
            scatter::scatter(simd, self, tiles, (group, first..first + panel.filters), workspace);
        }
    }

    /// Multiplies the first `tiles` rows of the transformed inputs by one panel, at every point.
    /// `idle_blocks` has a bit for each of the first blocks of rows, which is set if none needs its products.
    ///
    /// # Safety
    /// `workspace` must be this worker's and hold those rows, and the layer must have that panel.
    unsafe fn multiply<S: Isa>(
        &self,
        simd: S,
        tiles: usize,
        idle_blocks: u64,
        (group, Panel { start, width, .. }): (usize, Panel),
        workspace: &Workspace,
    ) {
        let (plan, depth) = (&self.layer.plan, self.layer.plan.depth());
        let (inputs, products) = (workspace.inputs.skip(0, group * depth), workspace.products);
        let blocks = row_blocks(tiles);
        let filter_at =
            |filter: usize| self.weights.at(filter * plan.points() * depth).cast_const();
        let mut weights = filter_at(group * plan.panels.padded() + start);
        let end = filter_at(plan.geometry.groups * plan.panels.padded());
        for point in 0..plan.points() {
            let next_weights = weights.wrapping_add(width * depth);
            let mut block = Block {
                inputs: inputs.at(0, 0),
                next_inputs: inputs.at(0, 0),
                input_stride: inputs.row_stride,
                weights,
                depth,
                products: products.at(0, 0),
                product_stride: products.row_stride,
                lookahead: Lookahead::new(next_weights..end, depth, width, blocks.len()),
            };
            for (number, rows) in blocks.clone().enumerate() {
                if idle_blocks.unbounded_shr(number as u32) & 1 == 1 {
                    continue;
                }
                block.next_inputs = match rows.end < tiles {
                    true => inputs.at(point, rows.end),
                    false if point + 1 < plan.points() => inputs.at(point + 1, 0),
                    false => inputs.at(0, 0),
                };
                (block.inputs, block.products) =
                    (inputs.at(point, rows.start), products.at(point, rows.start));
                // SAFETY: the caller's promise, and the size that `Winograd::new` has asserted.
                unsafe {
                    with_block_size!(
                        S,
                        rows.len(),
                        width / S::LANES,
                        multiply_block(simd, &mut block)
                    )
                };
            }
            weights = next_weights;
        }
    }
}

/// A few tiles times one panel, at one point.
struct Block {
    inputs: *const f32,
    next_inputs: *const f32,
    input_stride: usize,
    weights: *const f32,
    depth: usize,
    products: *mut f32,
    product_stride: usize,
    lookahead: Lookahead,
}

/// # Safety
/// The block must have `R` rows, and a panel that is `V` vectors wide.
#[simd]
#[inline(never)]
unsafe fn multiply_block<S: Isa, const R: usize, const V: usize>(simd: S, block: &mut Block) {
    let rows = spaced_rows(simd, block.inputs, block.input_stride);
    let mut sums = [[simd.splat(0.0); V]; R];
    let mut lookahead = block.lookahead;
    // SAFETY: the caller's promise.
    unsafe {
        accumulate(
            simd,
            &mut sums,
            rows,
            block.weights,
            block.depth,
            &mut lookahead,
            Some(block.next_inputs),
        );
    }
    block.lookahead = lookahead;
    let (products, stride) = (block.products, block.product_stride);
    for (row, sums) in sums.iter().enumerate() {
        for (v, &sum) in sums.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { simd.store(products.add(row * stride + v * S::LANES), sum) };
        }
    }
}
