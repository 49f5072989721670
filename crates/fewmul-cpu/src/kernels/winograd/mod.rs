//! Fused Winograd convolution for 3×3 filters at any dilation.
//!
//! Tiles go through in groups: transform the inputs, then for each panel of filters multiply at every
//! point and transform back. Scratch memory depends on the group's size and not on the map's.

mod tiles;
mod transform;

use std::ops::Range;

use fearless_simd_macros::simd;
use fewmul_winograd::Tiling;

pub use self::transform::Tile;

use self::{tiles::Matrices, transform::Coefficients};
use super::{
    Address, Frame, Kernel,
    epilogue::{Epilogue, Sink},
    multiply::{Lookahead, Panel, Panels, ROWS, accumulate, row_blocks, with_block_size},
    simd::Isa,
    tasks::{HEADER, Split},
};
use crate::{
    buffer::LINE,
    geometry::Geometry,
    level::with_simd,
    view::{Pixels, View},
};

/// How a Winograd layer is cut into tasks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WinogradSchedule {
    pub tile: Tile,
    /// How the tiles and the panels are cut.
    pub split: Split,
}

/// A Winograd layer, apart from its operands.
#[derive(Clone, Debug)]
pub struct WinogradPlan {
    geometry: Geometry,
    panels: Panels,
    schedule: WinogradSchedule,
    /// Whether each 2×2 block of outputs is stored as its maximum.
    pools: bool,
    coefficients: Coefficients,
    tilings: [Tiling; 2],
    tile_counts: [usize; 2],
}

/// How `geometry`'s rows and columns are cut into tiles.
pub fn tilings(geometry: &Geometry, tile: Tile) -> [Tiling; 2] {
    let tile = tile.side();
    [1, 2].map(|i| geometry.axes[i]).map(|a| Tiling {
        outputs: a.windows,
        dilation: a.dilation,
        tile,
    })
}

impl WinogradPlan {
    pub fn new(
        geometry: Geometry,
        panels: Panels,
        schedule: WinogradSchedule,
        pools: bool,
    ) -> Self {
        let [depth, down, across] = geometry.axes;
        assert!(
            geometry.groups == 1 && !geometry.transposed && depth == fewmul_ir::ops::Axis::UNIT
        );
        assert!(
            [down, across]
                .iter()
                .all(|a| a.kernel == 3 && a.stride == 1 && (!pools || a.dilation == 1))
        );

        let tilings = tilings(&geometry, schedule.tile);
        let (coefficients, tile_counts) =
            (Coefficients::new(schedule.tile.transform()), tilings.map(|t| t.count()));
        let plan = Self { geometry, panels, schedule, pools, coefficients, tilings, tile_counts };
        assert!(schedule.split.groups <= plan.tiles().div_ceil(ROWS), "no group may be empty");
        plan
    }

    fn points(&self) -> usize {
        self.schedule.tile.points()
    }

    fn tiles(&self) -> usize {
        self.geometry.batch * self.tile_counts[0] * self.tile_counts[1]
    }

    /// The floats from one point's matrix to the next. An odd number of cache lines keeps a tile's
    /// points in different cache sets.
    fn point_stride(rows: usize, row_stride: usize) -> usize {
        ((rows * row_stride).div_ceil(LINE) | 1) * LINE
    }

    fn group_rows(&self) -> usize {
        self.schedule.split.most_rows(self.tiles())
    }

    fn inputs(&self, start: Address) -> Matrices {
        let row_stride = self.geometry.channels.next_multiple_of(LINE);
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

    /// The floats that the transformed inputs and the products take.
    fn sizes(&self) -> [usize; 2] {
        let nowhere = Address(std::ptr::null_mut());
        [self.inputs(nowhere), self.products(nowhere)].map(|m| m.point_stride * self.points())
    }

    pub fn scratch(&self) -> usize {
        HEADER + self.sizes().iter().sum::<usize>()
    }
}

pub struct Winograd {
    plan: WinogradPlan,
    input: Pixels,
    /// `[panel][point][channel][filter]`, which is the order that they are read in.
    weights: View,
    epilogue: Epilogue,
    zeros: Vec<f32>,
}

impl Winograd {
    pub fn new(plan: WinogradPlan, input: Pixels, weights: View, epilogue: Epilogue) -> Self {
        let g = &plan.geometry;
        let pooled = g.batch * (g.axes[1].windows / 2) * (g.axes[2].windows / 2);
        let stored = if plan.pools { pooled } else { g.output_pixels() };
        input.assert_size(g.input_pixels(), g.channels);
        epilogue.assert_size(g.output_pixels(), stored, g.filters);
        assert!(!plan.pools || epilogue.costly_activation().is_none());
        assert_eq!(plan.panels.filters, g.filters);
        assert_eq!(weights.shape, [plan.panels.padded() * plan.points() * g.channels]);
        Self { zeros: vec![0.0; g.channels], plan, input, weights, epilogue }
    }
}

/// A layer with addresses.
struct Job<'a> {
    layer: &'a Winograd,
    input: Address,
    weights: Address,
    sink: Sink,
}

impl Kernel for Winograd {
    fn views(&self) -> Vec<&View> {
        [&self.input.view, &self.weights].into_iter().chain(self.epilogue.views()).collect()
    }

    fn scratch(&self) -> usize {
        self.plan.scratch()
    }

    fn run(&self, frame: &Frame) {
        let (plan, level, split) = (&self.plan, frame.level, self.plan.schedule.split);
        let (input, weights) = (frame.read(&self.input.view), frame.read(&self.weights));
        let job = &Job { layer: self, input, weights, sink: self.epilogue.bind(frame) };
        let [_, products_size] = plan.sizes();
        split.run(frame, self, plan.panels.count, |group, panel, scratch, is_loaded| {
            let tiles = split.group(plan.tiles(), group);
            let products = plan.products(scratch);
            let inputs = plan.inputs(Address(scratch.at(products_size)));
            // SAFETY: the worker's memory holds a group, and tasks differ in tiles or in channels.
            with_simd!(level, simd => unsafe {
                if !is_loaded {
                    job.gather(simd, tiles.clone(), inputs);
                }
                job.apply_panel(simd, tiles, panel, inputs, products);
            });
        });
    }
}

impl Job<'_> {
    /// # Safety
    /// `inputs` must have a row for each of `tiles`.
    unsafe fn gather<S: Isa>(&self, simd: S, tiles: Range<usize>, inputs: Matrices) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.layer.plan.schedule.tile {
                Tile::F2 => tiles::gather::<S, 4>(simd, self, tiles, inputs),
                Tile::F4 => tiles::gather::<S, 6>(simd, self, tiles, inputs),
                Tile::F6 => tiles::gather::<S, 8>(simd, self, tiles, inputs),
            }
        }
    }

    /// Computes and stores one panel's channels of `tiles`.
    ///
    /// # Safety
    /// `inputs` must hold the transformed tiles, and `products` must have a row for each.
    unsafe fn apply_panel<S: Isa>(
        &self,
        simd: S,
        tiles: Range<usize>,
        panel: usize,
        inputs: Matrices,
        products: Matrices,
    ) {
        let plan = &self.layer.plan;
        let (panel, depth) = (plan.panels.get(panel), plan.geometry.channels);
        let Panel { start, width, .. } = panel;
        let blocks = row_blocks(tiles.len());
        let mut block = Block {
            inputs: inputs.at(0, 0),
            next_inputs: inputs.at(0, 0),
            input_stride: inputs.row_stride,
            weights: self.weights.at(start * plan.points() * depth),
            depth,
            products: products.at(0, 0),
            product_stride: products.row_stride,
            lookahead: Lookahead::new(self.weights.at(0), width, blocks.len()),
        };
        for point in 0..plan.points() {
            block.lookahead.weights = block.weights.wrapping_add(width * depth);
            for rows in blocks.clone() {
                block.next_inputs = match rows.end < tiles.len() {
                    true => inputs.at(point, rows.end),
                    false => inputs.at(point + 1, 0),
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
            block.weights = block.weights.wrapping_add(width * depth);
        }
        // SAFETY: the products are complete now.
        unsafe {
            match plan.schedule.tile {
                Tile::F2 => tiles::scatter::<S, 4>(simd, self, tiles, panel, products),
                Tile::F4 => tiles::scatter::<S, 6>(simd, self, tiles, panel, products),
                Tile::F6 => tiles::scatter::<S, 8>(simd, self, tiles, panel, products),
            }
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
    let rows = std::array::from_fn(|row| block.inputs.wrapping_add(row * block.input_stride));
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
