//! The gradient of a convolution's filter.
//!
//! The sum over the batch and the feature map is cut into segments, each with a bucket of its own, so that the
//! result does not depend on which worker does what. [`AddBuckets`] then adds them in order.
//!
//! The GEMM's K counts tiles, and its N filters. A task takes a K block of tiles at a time through the
//! transforms, the GEMM and the transform back, all in its scratch memory. It holds the gradients of an N
//! block of filters, and passes the channels by them, a cache line at a time. The direct path is the same
//! with tiles of one output and no transform.

#![allow(unsafe_code)]

mod buckets;
mod depthwise;
mod depthwise_input;
mod plan;
mod products;
mod sources;
mod transforms;

use std::{mem, ops::Range};

use fewmul_compiler::view::View;
use fewmul_ir::interrupt;
use fewmul_winograd::winrs::Region;

pub use self::{
    buckets::AddBuckets, depthwise::DepthwiseGradient, depthwise_input::DepthwiseInputGradient,
    plan::GradientPlan,
};
use self::{products::Taps, sources::Sources, transforms::transform};
use crate::{
    gemm::Panel,
    isa::{LINE, Simd, with_simd},
    runtime::{Address, Frame, Kernel, NhwcView, assert_flat, share},
};

/// Adds the products of an input and a gradient to the buckets.
pub struct FilterGradient {
    plan: GradientPlan,
    /// Each region, with its number of K blocks.
    regions: Vec<(Region, usize)>,
    input: NhwcView,
    gradient: NhwcView,
    buckets: View,
    /// The buckets that have a sum already, which this one is added to.
    started: usize,
    zeros: Vec<f32>,
}

impl FilterGradient {
    pub fn new(
        plan: GradientPlan,
        regions: Vec<Region>,
        [input, gradient]: [NhwcView; 2],
        buckets: View,
        started: usize,
    ) -> Self {
        let g = &plan.geometry;
        input.assert_size(g.input_pixels(), g.groups * g.channels);
        gradient.assert_size(g.output_pixels(), g.groups * g.filters);
        assert!(!g.transposed && plan.n_blocks.filters == g.filters);
        assert_flat(&buckets, plan.segments * plan.bucket_size());
        for region in &regions {
            let mut sides = region.sides.iter().zip(&g.axes[1..]);
            assert!(sides.all(|(side, axis)| side.outputs.end <= axis.windows));
            assert!(region.points() == 1 || plan.n_blocks.widest() <= plan::N_BLOCK);
            assert!(!plan.merges_taps(region) || input.stride == g.channels);
        }
        let zeros = vec![0.0; g.filters.max(g.channels * g.axes[2].kernel)];
        let regions = regions.into_iter().map(|region| (plan.k_blocks(&region), region));
        let regions = regions.map(|(k_blocks, region)| (region, k_blocks)).collect();
        Self { plan, regions, input, gradient, buckets, started, zeros }
    }

    /// The buckets that get a sum. A small problem has too few K blocks for them all.
    pub fn segments(&self) -> usize {
        self.plan.segments.min(self.regions.iter().map(|(_, k_blocks)| k_blocks).sum())
    }

    /// The parts of the channels. Each transforms the gradients again, so there are as few as will do.
    fn parts(&self) -> usize {
        let GradientPlan { geometry, threads, n_blocks, .. } = self.plan;
        let others = self.segments() * geometry.groups * n_blocks.count;
        let most = geometry.channels.div_ceil(LINE);
        // With few tasks, a worker that has one more than the others keeps them waiting.
        let is_even =
            |parts: &usize| 5 * others * parts >= 4 * (others * parts).next_multiple_of(threads);
        (1..most).find(is_even).unwrap_or(most)
    }

    pub fn tasks(&self) -> usize {
        self.segments() * self.plan.geometry.groups * self.plan.n_blocks.count * self.parts()
    }

    /// The segments take turns, so that each gets its share of every region.
    fn k_blocks(&self, segment: usize) -> impl Iterator<Item = KBlock<'_>> {
        let all = self.regions.iter().flat_map(|own| (0..own.1).map(move |i| (own, i)));
        let taken = all.skip(segment).step_by(self.segments()).enumerate();
        taken.map(move |(number, ((region, count), i))| KBlock {
            region,
            tiles: share(self.plan.tiles(region), *count, i),
            is_first: number == 0 && segment >= self.started,
        })
    }
}

impl Kernel for FilterGradient {
    fn views(&self) -> Vec<&View> {
        vec![&self.input.view, &self.gradient.view, &self.buckets]
    }

    fn scratch_bytes(&self) -> usize {
        self.plan.scratch_bytes()
    }

    fn run(&self, frame: &Frame) {
        let (input, gradient) = (frame.read(&self.input.view), frame.read(&self.gradient.view));
        let (buckets, scratch, isa) = (frame.write(&self.buckets), frame.scratch(self), frame.isa);
        let (plan, g, parts) = (&self.plan, &self.plan.geometry, self.parts());
        frame.team.run(self.tasks(), |index, worker| {
            let (part, index) = (index % parts, index / parts);
            let (n_block, index) =
                (plan.n_blocks.get(index % plan.n_blocks.count), index / plan.n_blocks.count);
            let (segment, group) = (index / g.groups, index % g.groups);
            let mut free = scratch.of(worker);
            let task = Task {
                layer: self,
                input: Address(input.at(group * g.channels)),
                gradient: Address(gradient.at(group * g.filters + n_block.start)),
                bucket: Address(
                    buckets.at(index * (plan.bucket_size() / g.groups) + n_block.start),
                ),
                n_block,
                part: [part, parts],
                scratch: plan.scratch_sizes().map(|room| {
                    let rest = Address(free.at(room));
                    mem::replace(&mut free, rest)
                }),
            };
            // SAFETY: the scratch memory is this worker's, and tasks differ in bucket, channels or filters.
            with_simd!(isa, simd => unsafe { task.run(simd, segment) });
        });
    }
}

/// Some channels and an N block of filters of one group, in one segment.
struct Task<'a> {
    layer: &'a FilterGradient,
    /// These three start at the group, and the last two at the N block.
    input: Address,
    gradient: Address,
    bucket: Address,
    n_block: Panel,
    /// Which part of the channels it has, of how many.
    part: [usize; 2],
    /// The four parts of the scratch memory that [`GradientPlan::scratch_sizes`] lists.
    scratch: [Address; 4],
}

/// A block of the GEMM's K: the tiles whose products are summed before they are transformed back.
#[derive(Clone)]
struct KBlock<'a> {
    region: &'a Region,
    tiles: Range<usize>,
    /// Whether the bucket has no sum yet.
    is_first: bool,
}

/// A cache line of channels, for one K block and one piece of the filter.
struct Item<'a> {
    k_block: KBlock<'a>,
    piece: [usize; 3],
    channels: Range<usize>,
}

/// A matrix of tiles by channels for each point.
#[derive(Clone, Copy)]
struct Points {
    start: Address,
    point_stride: usize,
    tile_stride: usize,
}

impl Points {
    /// The extra line spreads a tile's points over the cache's sets.
    fn new(start: Address, k_block: &KBlock, width: usize) -> Self {
        let tile_stride = plan::tile_stride(width);
        Self { start, point_stride: k_block.tiles.len() * tile_stride + LINE, tile_stride }
    }
}

impl Task<'_> {
    fn gradients(&self, k_block: &KBlock) -> Points {
        Points::new(self.scratch[0], k_block, self.n_block.width)
    }

    fn inputs(&self, k_block: &KBlock) -> Points {
        Points::new(self.scratch[1], k_block, LINE)
    }

    fn channels(&self, k_block: &KBlock) -> Range<usize> {
        let length = self.layer.plan.read_length(k_block.region);
        let lines = share(length.div_ceil(LINE), self.part[1], self.part[0]);
        lines.start * LINE..length.min(lines.end * LINE)
    }

    /// Everything is located one step early, so that it can be fetched during the products before it.
    ///
    /// # Safety
    /// The addresses must be those of the layer's views, and of scratch memory as the plan has it.
    unsafe fn run<S: Simd>(&self, simd: S, segment: usize) {
        let mut k_blocks = self.layer.k_blocks(segment).peekable();
        let [mut runs, mut next_runs] = [Vec::new(), Vec::new()];
        let ([mut gradients, mut inputs], mut wanted) = (<[Sources; 2]>::default(), Vec::new());
        if let Some(first) = k_blocks.peek() {
            sources::find_runs(self, first, &mut next_runs);
            gradients.find_gradients(self, first, &next_runs);
            inputs.find_inputs(self, first, &next_runs, [0; 3]);
        }
        while let Some(k_block) = k_blocks.next().filter(|_| !interrupt::requested()) {
            mem::swap(&mut runs, &mut next_runs);
            let (region, filters) = (k_block.region, 0..self.n_block.filters);
            // SAFETY: `gradients` lists this K block's pixels, and the scratch memory has room for them.
            unsafe { transform(simd, region, &gradients, filters, self.gradients(&k_block)) };
            let next = k_blocks.peek();
            if let Some(next) = next {
                sources::find_runs(self, next, &mut next_runs);
                gradients.find_gradients(self, next, &next_runs);
            }
            let (channels, [deep, down, across]) =
                (self.channels(&k_block), self.layer.plan.pieces(region));
            let lines = channels.len().div_ceil(LINE);
            let piece = |i: usize| [i / across / down, i / across % down, i % across];
            let items = deep * down * across * lines;
            for number in 0..items {
                let first = channels.start + number % lines * LINE;
                let line = first..channels.end.min(first + LINE);
                let item = Item {
                    k_block: k_block.clone(),
                    piece: piece(number / lines),
                    channels: line.clone(),
                };
                // SAFETY: `inputs` lists this piece's pixels, and the scratch memory has room for them.
                unsafe { transform(simd, region, &inputs, line, self.inputs(&k_block)) };
                let mut following = item.channels.end;
                if following == channels.end {
                    following = channels.start;
                    match next {
                        _ if number + 1 < items => {
                            inputs.find_inputs(self, &k_block, &runs, piece(number / lines + 1))
                        }
                        Some(next) => inputs.find_inputs(self, next, &next_runs, [0; 3]),
                        None => {}
                    }
                }
                let taps = Taps::new(self, &item);
                wanted.clear();

                if k_block.is_first || !self.layer.plan.is_bucket_cached {
                    taps.list(&mut wanted);
                }
                let ahead = following + LINE - 1;
                wanted.extend(inputs.distinct().iter().map(|pixel| pixel.wrapping_add(ahead)));
                // The next gradients come with the last few items, lest they crowd the cache.
                let (last, left) =
                    (items.min(self.n_block.width.div_ceil(LINE)), items - 1 - number);
                if left < last {
                    let own = share(gradients.pixels.len(), last, last - 1 - left);
                    for at in (0..self.n_block.width).step_by(LINE) {
                        let pixels = gradients.pixels[own.clone()].iter();
                        wanted.extend(pixels.map(|pixel| pixel.wrapping_add(at)));
                    }
                }
                // SAFETY: both operands are transformed now.
                unsafe { products::add(simd, self, &item, &taps, &wanted) };
            }
        }
    }
}
