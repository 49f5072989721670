//! The gradient of a convolution's filter.
//!
//! The sum over the batch and the map is cut into segments, each with a bucket of its own, so that the
//! result does not depend on which worker does what. [`AddBuckets`] then adds them in order.
//!
//! A task takes a few tiles at a time through the transforms, the products and the transform back, all
//! in its scratch memory. Strided layers are the same with tiles of one output and no transform.

mod buckets;
mod depthwise;
mod products;
mod transforms;

use std::ops::Range;

use fewmul_winograd::winrs::{self, MOST_SUMMED, Region};

pub use self::{buckets::AddBuckets, depthwise::DepthwiseGradient};
use super::{
    Address, Frame, Kernel,
    multiply::{Panels, ROWS},
    share,
    simd::Isa,
    winograd::MOST_POINTS,
};
use crate::{
    buffer::LINE,
    geometry::Geometry,
    level::with_simd,
    view::{Pixels, View},
};

const TILE_POINTS: usize = MOST_POINTS * MOST_POINTS;
/// The fewest tiles that pay for transforming their products back.
const FEWEST_SUMMED: usize = 24;

/// How the work is cut up and how much memory it has, whatever the regions, the batch and the map.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub geometry: Geometry,
    pub panels: Panels,
    pub segments: usize,
    /// Within a segment, the parts of the channels and those of the filters.
    pub parts: [usize; 2],
    /// The floats for one panel of transformed gradients, and for the transformed inputs.
    room: [usize; 2],
}

impl Layout {
    pub fn new(geometry: Geometry, panels: Panels, threads: usize, private_cache: usize) -> Self {
        let mut layout = Self { geometry, panels, segments: 1, parts: [1; 2], room: [0; 2] };
        layout.segments =
            winrs::segments(threads, layout.bucket_size() * size_of::<f32>(), private_cache / 2);
        // Each part transforms the whole of the other operand again, so there are as few as will do.
        let (wanted, chunks) =
            (threads.div_ceil(layout.segments * geometry.groups), layout.chunks());
        let by_filters = wanted.min(panels.count);
        layout.parts = [wanted.div_ceil(by_filters).min(chunks), by_filters];

        // The panel is read again for every few channels, so it has to stay in the private cache.
        let tiles = (private_cache / 10 / (TILE_POINTS * panels.widest().max(2 * LINE)))
            .clamp(FEWEST_SUMMED, MOST_SUMMED / 3);
        let held = chunks.div_ceil(layout.parts[0]).clamp(2, 32);
        layout.room =
            [panels.widest(), held * LINE].map(|width| TILE_POINTS * (tiles * width + LINE * held));
        layout
    }

    /// The floats of a bucket, which is `[group][channel][tap][filter]` with whole vectors of filters.
    pub fn bucket_size(&self) -> usize {
        let g = &self.geometry;
        g.groups * g.channels * g.taps() * self.panels.padded()
    }

    /// A group's channels are transformed in chunks of a cache line.
    fn chunks(&self) -> usize {
        self.geometry.channels.div_ceil(LINE)
    }

    /// The tiles of a region, in the whole batch.
    pub fn tiles(&self, region: &Region) -> usize {
        self.geometry.batch * self.geometry.axes[0].windows * region.tiles()
    }

    /// The pieces of the whole filter.
    pub fn pieces(&self, region: &Region) -> usize {
        self.geometry.axes[0].kernel * region.pieces()
    }

    /// The most tiles that go through together.
    pub fn most_summed(&self, region: &Region) -> usize {
        let fitting = |room: usize, width: usize| (room / region.points() - LINE) / width;
        let most = if region.points() > MOST_POINTS { MOST_SUMMED / 3 } else { MOST_SUMMED };
        fitting(self.room[0], self.panels.widest()).min(fitting(self.room[1], LINE)).min(most)
    }

    /// The floats that each worker needs.
    pub fn scratch(&self) -> usize {
        self.room[0] + self.room[1] + TILE_POINTS * ROWS * self.panels.widest()
    }
}

pub struct FilterGradient {
    layout: Layout,
    regions: Vec<Region>,
    input: Pixels,
    gradient: Pixels,
    buckets: View,
}

impl FilterGradient {
    pub fn new(
        layout: Layout,
        mut regions: Vec<Region>,
        input: Pixels,
        gradient: Pixels,
        buckets: View,
    ) -> Self {
        let g = &layout.geometry;
        input.assert_size(g.input_pixels(), g.groups * g.channels);
        gradient.assert_size(g.output_pixels(), g.groups * g.filters);
        assert!(!g.transposed && layout.panels.filters == g.filters);
        assert_eq!(buckets.shape, [layout.segments * layout.bucket_size()]);
        let is_inside = |region: &Region| {
            region
                .sides
                .iter()
                .zip(&g.axes[1..])
                .all(|(side, axis)| side.outputs.end <= axis.windows)
        };
        assert!(regions.iter().all(is_inside));
        // The first region starts every bucket that is used.
        regions.sort_by_key(|region| std::cmp::Reverse(region.tiles()));
        Self { layout, regions, input, gradient, buckets }
    }

    /// The buckets that get a sum. A small problem has too few tiles for them all.
    pub fn segments(&self) -> usize {
        self.layout.segments.min(self.layout.tiles(&self.regions[0]).div_ceil(FEWEST_SUMMED))
    }

    pub fn tasks(&self) -> usize {
        self.segments() * self.layout.geometry.groups * self.layout.parts[0] * self.layout.parts[1]
    }
}

impl Kernel for FilterGradient {
    fn views(&self) -> Vec<&View> {
        vec![&self.input.view, &self.gradient.view, &self.buckets]
    }

    fn scratch(&self) -> usize {
        self.layout.scratch()
    }

    fn run(&self, frame: &Frame) {
        let (input, gradient) = (frame.read(&self.input.view), frame.read(&self.gradient.view));
        let (buckets, scratch, level) =
            (frame.write(&self.buckets), frame.scratch(self), frame.level);
        let (layout, g, [by_channels, by_filters]) =
            (&self.layout, &self.layout.geometry, self.layout.parts);
        frame.team.run(self.tasks(), |index, worker| {
            let (part, index) =
                (index % (by_channels * by_filters), index / (by_channels * by_filters));
            let (segment, group, own) = (index / g.groups, index % g.groups, scratch.of(worker));
            let task = Task {
                layer: self,
                input: Address(input.at(group * g.channels)),
                gradient: Address(gradient.at(group * g.filters)),
                bucket: Address(
                    buckets.at((segment * g.groups + group) * (layout.bucket_size() / g.groups)),
                ),
                chunks: share(layout.chunks(), by_channels, part / by_filters),
                panels: share(layout.panels.count, by_filters, part % by_filters),
                scratch: [0, layout.room[0], layout.room[0] + layout.room[1]]
                    .map(|at| Address(own.at(at))),
            };
            // SAFETY: the scratch memory is this worker's, and tasks differ in bucket, channels or filters.
            with_simd!(level, simd => unsafe { task.run(simd, segment) });
        });
    }
}

/// Some channels and some filters of one group, in one segment.
struct Task<'a> {
    layer: &'a FilterGradient,
    /// These three start at the group.
    input: Address,
    gradient: Address,
    bucket: Address,
    chunks: Range<usize>,
    panels: Range<usize>,
    /// For the transformed gradients, the transformed inputs and their products.
    scratch: [Address; 3],
}

/// Tiles that go through together.
struct Batch<'a> {
    region: &'a Region,
    tiles: Range<usize>,
    /// Whether the bucket has no sum yet.
    is_first: bool,
}

impl Batch<'_> {
    /// The floats from one point's tiles to the next's. The extra line spreads them over the cache's sets.
    fn point_stride(&self, width: usize) -> usize {
        self.tiles.len() * width + LINE
    }
}

impl Task<'_> {
    /// # Safety
    /// The addresses must be those of the layer's views, and of scratch memory as the layout has it.
    unsafe fn run<S: Isa>(&self, simd: S, segment: usize) {
        let layout = &self.layer.layout;
        for (number, region) in self.layer.regions.iter().enumerate() {
            let own = share(layout.tiles(region), self.layer.segments(), segment);
            let batches = own.len().div_ceil(layout.most_summed(region));
            for (i, tiles) in (0..batches).map(|i| share(own.len(), batches, i)).enumerate() {
                if fewmul_ir::interrupt::requested() {
                    return;
                }
                let tiles = own.start + tiles.start..own.start + tiles.end;
                // SAFETY: the caller's promise.
                unsafe {
                    self.add_batch(simd, &Batch { region, tiles, is_first: (number, i) == (0, 0) })
                };
            }
        }
    }

    /// An item is one chunk of channels for one piece of the filter.
    unsafe fn add_batch<S: Isa>(&self, simd: S, batch: &Batch) {
        let layout = &self.layer.layout;
        let (items, size) = (
            layout.pieces(batch.region) * self.chunks.len(),
            batch.region.points() * batch.point_stride(LINE),
        );
        let rounds = items.div_ceil(layout.room[1] / size);
        for round in 0..rounds {
            let held = share(items, rounds, round);
            // SAFETY: the caller's promise, and the layout has room for these items and any panel.
            unsafe {
                transforms::inputs(simd, self, batch, held.clone());
                for panel in self.panels.clone().map(|panel| layout.panels.get(panel)) {
                    if round == 0 || self.panels.len() > 1 {
                        transforms::gradients(simd, self, batch, panel);
                    }
                    for (slot, item) in held.clone().enumerate() {
                        products::add(
                            simd,
                            self,
                            batch,
                            item,
                            self.scratch[1].at(slot * size),
                            panel,
                        );
                    }
                }
            }
        }
    }

    /// An item's piece on each axis, and its channels.
    #[inline(always)]
    fn item(&self, region: &Region, item: usize) -> ([usize; 3], Range<usize>) {
        let (piece, first) =
            (item / self.chunks.len(), (self.chunks.start + item % self.chunks.len()) * LINE);
        let [down, across] = region.sides.each_ref().map(|side| side.pieces);
        (
            [piece / across / down, piece / across % down, piece % across],
            first..self.layer.layout.geometry.channels.min(first + LINE),
        )
    }
}

/// Evaluates `$body` with the constant `$N` bound to a number of points.
macro_rules! with_points {
    ($points:expr, $N:ident => $body:expr) => {
        match $points {
            8 => {
                const $N: usize = 8;
                $body
            }
            6 => {
                const $N: usize = 6;
                $body
            }
            4 => {
                const $N: usize = 4;
                $body
            }
            _ => {
                const $N: usize = 1;
                $body
            }
        }
    };
}
use with_points;
