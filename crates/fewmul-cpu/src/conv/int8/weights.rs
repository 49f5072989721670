//! Packs 8-bit weights for the integer GEMM.
//!
//! Weights stay at one byte each, whatever the kernel multiplies in: a task widens or transforms a slice into
//! its scratch memory just before it uses it. That costs a few percent of the arithmetic. In return a layer
//! streams as little from memory as the file holds, where transformed weights would be eight times that.

#![allow(unsafe_code)]

use std::{slice, sync::Arc};

use fewmul_compiler::view::View;
use fewmul_ir::DType;

use crate::{
    gemm::{IntegerFormat, Lane, Panels},
    isa::{Ints, Registers, Simd},
    runtime::{Address, Frame, Kernel, WeightLayout, assert_flat},
};

/// The zero point of each filter's weights. The list repeats over the filters.
#[derive(Clone, Debug, PartialEq)]
pub struct ZeroPoints {
    pub values: Arc<[i32]>,
    /// Whether the weights are int8, and not uint8.
    pub is_signed: bool,
}

impl ZeroPoints {
    /// Whether a weight less its zero point may need nine bits.
    pub fn are_uneven(&self) -> bool {
        self.values.iter().any(|&zero| zero != if self.is_signed { 0 } else { 128 })
    }

    /// The weight of `filter` that is stored as `byte`, less its zero point.
    #[inline(always)]
    pub fn centring(&self, filter: usize) -> impl Fn(u8) -> i16 + Copy + use<> {
        let flip = if self.is_signed { 128 } else { 0 };
        let zero = self.values[filter % self.values.len()] as i16 + i16::from(flip);
        move |byte| i16::from(byte ^ flip) - zero
    }
}

/// The order of a filter's weights along K.
#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    /// A matrix for each list of taps: tap by tap, with the channels innermost.
    Taps(Arc<[Vec<usize>]>),
    /// For each lane of channels, its nine taps.
    Channels,
    /// For a depthwise layer, whose filters are all in one set: rows of this many taps, in whole lanes.
    Rows(usize),
}

/// Sets of filters that read the same channels, cut into blocks, which are cut into panels. A block starts with
/// the sum of each filter's weights.
#[derive(Clone, Debug, PartialEq)]
pub struct Int8Layout {
    order: Order,
    /// How many groups make one set. Each filter has zeros for the other groups' channels.
    merged: usize,
    zero_points: ZeroPoints,
    /// The weights in a lane.
    per_lane: usize,
    /// The bytes of a packed lane: 2 for a pair that fits int8, and 4 otherwise.
    pub lane_bytes: usize,
    /// The 32-bit lanes of a vector.
    lanes: usize,
    /// The most vectors of a block, and of a panel.
    vectors: [usize; 2],
}

/// One matrix of a layout, for weights of some shape.
#[derive(Clone, Copy, Debug)]
pub struct PackedMatrix {
    /// Where it starts, in bytes.
    offset: usize,
    pub blocks: Panels,
    /// The lanes along K.
    pub depth: usize,
    lane_bytes: usize,
}

/// One block of a [`PackedMatrix`], during a run.
#[derive(Clone, Copy)]
pub struct FilterBlock {
    /// Its first filter, counted over all the sets.
    pub channel: usize,
    pub filters: usize,
    /// Its filters, rounded up to whole vectors.
    pub width: usize,
    pub weight_sums: *const i32,
    /// Its first panel. Each is `depth` rows of its own width.
    pub panels: *const u8,
}

impl PackedMatrix {
    fn filter_bytes(&self) -> usize {
        size_of::<i32>() + self.depth * self.lane_bytes
    }

    /// Block `index` of a set, in the packed weights at `start`.
    #[inline(always)]
    pub fn block(&self, start: Address<u8>, set: usize, index: usize) -> FilterBlock {
        let own = self.blocks.get(index);
        let first =
            start.at(self.offset + (set * self.blocks.padded() + own.start) * self.filter_bytes());
        FilterBlock {
            channel: set * self.blocks.filters + own.start,
            filters: own.filters,
            width: own.width,
            weight_sums: first.cast(),
            panels: first.wrapping_add(own.width * size_of::<i32>()),
        }
    }
}

impl Int8Layout {
    /// A block has at most `vectors[0]` vectors of filters, and a panel at most `vectors[1]`.
    pub fn new(
        format: IntegerFormat,
        zero_points: ZeroPoints,
        order: Order,
        merged: usize,
        vectors: [usize; 2],
    ) -> Self {
        let (per_lane, is_wide) = (format.per_lane(), zero_points.are_uneven());
        assert!(!(is_wide && format.is_quads()), "the weights need nine bits");
        let lane_bytes = if is_wide { 2 * per_lane } else { per_lane };
        let lanes = format.isa().isa().registers().lanes;
        Self { order, merged, zero_points, per_lane, lane_bytes, lanes, vectors }
    }

    /// The number of sets, and the filters of each.
    fn sets(&self, [groups, filters, ..]: [usize; 4]) -> [usize; 2] {
        match self.order {
            Order::Rows(_) => [1, groups * filters],
            _ => [groups / self.merged, filters * self.merged],
        }
    }

    /// The matrices for weights of this `[group, filter, channel, tap]`, and the bytes of all.
    pub fn matrices(&self, shape: [usize; 4]) -> (Vec<PackedMatrix>, usize) {
        let ([sets, filters], channels, mut end) = (self.sets(shape), shape[2] * self.merged, 0);
        let blocks = Panels::new(filters, Registers { lanes: self.lanes, max_nr: self.vectors[0] });
        let depths = match &self.order {
            Order::Taps(lists) => {
                lists.iter().map(|taps| (taps.len() * channels).div_ceil(self.per_lane)).collect()
            }
            Order::Channels => vec![channels.div_ceil(self.per_lane) * shape[3]],
            Order::Rows(taps) => vec![shape[3] / taps * taps.div_ceil(self.per_lane)],
        };
        let matrix = |depth| {
            let matrix = PackedMatrix { offset: end, blocks, depth, lane_bytes: self.lane_bytes };
            end += sets * blocks.padded() * matrix.filter_bytes();
            matrix
        };
        (depths.into_iter().map(matrix).collect(), end)
    }

    /// The channel of the set and the tap at position `k` of a matrix. Either may lie beyond the weights.
    fn element(
        &self,
        matrix: usize,
        k: usize,
        [.., channels, taps]: [usize; 4],
    ) -> Option<[usize; 2]> {
        let (channels, per_lane) = (channels * self.merged, self.per_lane);
        match self.order {
            Order::Taps(ref lists) => Some([k % channels, *lists[matrix].get(k / channels)?]),
            Order::Channels => {
                let channel = k / (per_lane * taps) * per_lane + k % per_lane;
                (channel < channels).then_some([channel, k / per_lane % taps])
            }
            Order::Rows(width) => {
                let padded = width.next_multiple_of(per_lane);
                (k % padded < width).then_some([0, k / padded * width + k % padded])
            }
        }
    }
}

impl WeightLayout for Int8Layout {
    fn size(&self, shape: [usize; 4]) -> (DType, usize) {
        (DType::U8, self.matrices(shape).1)
    }

    fn is_for_large_inputs(&self) -> bool {
        self.order == Order::Channels
    }

    fn packer(&self, source: &View, target: &View) -> Box<dyn Kernel> {
        let shape: [usize; 4] = source.shape[..].try_into().expect("weights have four axes");
        let (matrices, bytes) = self.matrices(shape);
        assert_flat(target, bytes);
        let with_elements = |(index, matrix): (usize, PackedMatrix)| {
            let elements = Vec::from_iter(
                (0..matrix.depth * self.per_lane).map(|k| self.element(index, k, shape)),
            );
            let of_group = |group: usize| {
                let distance = |element: &Option<[usize; 2]>| {
                    let [channel, tap] =
                        element.filter(|[channel, _]| channel / shape[2] == group)?;
                    assert!(tap < shape[3]);
                    Some(
                        (channel % shape[2]) as isize * source.strides[2]
                            + tap as isize * source.strides[3],
                    )
                };
                Stretch::all(&Vec::from_iter(elements.iter().map(distance)))
            };
            (matrix, (0..self.merged).map(of_group).collect())
        };
        let matrices = matrices.into_iter().enumerate().map(with_elements).collect();
        Box::new(Packer {
            layout: self.clone(),
            shape,
            matrices,
            source: source.clone(),
            target: target.clone(),
        })
    }
}

/// The weights that are read from one filter before the next, whose bytes may share their cache lines.
const STRETCH: usize = 256;

/// Where [`STRETCH`] positions along K, or the last few, lie from a filter's first weight.
enum Stretch {
    /// So many neighbours, from this distance on.
    Run(isize, usize),
    /// A distance for each, and the positions that have no weight.
    Scattered(Vec<isize>, Vec<usize>),
}

impl Stretch {
    fn all(distances: &[Option<isize>]) -> Vec<Self> {
        let stretch = |own: &[Option<isize>]| match own[0] {
            Some(first) if own.iter().copied().eq((first..).take(own.len()).map(Some)) => {
                Self::Run(first, own.len())
            }
            _ => {
                let gaps = (0..own.len()).filter(|&k| own[k].is_none()).collect();
                Self::Scattered(own.iter().map(|distance| distance.unwrap_or(0)).collect(), gaps)
            }
        };
        distances.chunks(STRETCH).map(stretch).collect()
    }

    /// Gives its weights of one filter, less their zero point, in the start of `buffer`.
    ///
    /// # Safety
    /// `first` must be the first weight of a filter of the source that the distances are for.
    #[inline(always)]
    unsafe fn read<'a>(
        &self,
        first: *const u8,
        centre: impl Fn(u8) -> i16,
        buffer: &'a mut [i16; STRETCH],
    ) -> &'a [i16] {
        match *self {
            Self::Run(distance, len) => {
                // SAFETY: these are neighbouring weights of the filter.
                let bytes = unsafe { slice::from_raw_parts(first.offset(distance), len) };
                buffer.iter_mut().zip(bytes).for_each(|(weight, &byte)| *weight = centre(byte));
                &buffer[..len]
            }
            Self::Scattered(ref distances, ref gaps) => {
                for (weight, &distance) in buffer.iter_mut().zip(distances) {
                    // SAFETY: each distance leads to a weight of the filter.
                    *weight = centre(unsafe { *first.offset(distance) });
                }
                gaps.iter().for_each(|&k| buffer[k] = 0);
                &buffer[..distances.len()]
            }
        }
    }
}

struct Packer {
    layout: Int8Layout,
    shape: [usize; 4],
    /// Each matrix, with the stretches for each of a set's groups.
    matrices: Vec<(PackedMatrix, Vec<Vec<Stretch>>)>,
    source: View,
    target: View,
}

impl Packer {
    /// Packs one block of `depth` lanes, each of which holds `N` weights of type `T`.
    ///
    /// # Safety
    /// `source` must be the address of the kernel's source. The block must lie in its target, and be this task's.
    unsafe fn pack<T, const N: usize>(
        &self,
        source: Address<u8>,
        (block, depth): (FilterBlock, usize),
        stretches: &[Vec<Stretch>],
        narrow: impl Fn(i16) -> T,
    ) {
        let (layout, mut buffer) = (&self.layout, [0; STRETCH]);
        let panel_width = layout.vectors[1] * layout.lanes;
        let describe = |column: usize| {
            let (filter, panel) = (block.channel + column, column / panel_width * panel_width);
            let group = filter / self.shape[1];
            let first = source.at_signed(self.source.distance(&[group, filter % self.shape[1]]));
            let target = block
                .panels
                .cast_mut()
                .cast::<[T; N]>()
                .wrapping_add(panel * depth + column - panel);
            let width = panel_width.min(block.width - panel);
            (
                first,
                layout.zero_points.centring(filter),
                &stretches[group % layout.merged],
                target,
                width,
            )
        };
        let (filters, mut sums) =
            (Vec::from_iter((0..block.filters).map(describe)), vec![0i32; block.width]);
        for stretch in 0..stretches[0].len() {
            for (&(first, centre, own, target, width), sum) in filters.iter().zip(&mut sums) {
                // SAFETY: `first` starts a filter of the source.
                let weights = unsafe { own[stretch].read(first, centre, &mut buffer) };
                *sum = weights.iter().fold(*sum, |sum, &weight| sum.wrapping_add(weight.into()));
                for (lane, k) in weights.as_chunks::<N>().0.iter().zip(stretch * STRETCH / N..) {
                    // SAFETY: the filter's panel has `depth` rows of `width` lanes.
                    unsafe { target.add(k * width).write_unaligned(lane.map(&narrow)) };
                }
            }
        }
        // SAFETY: the block starts with `width` sums.
        unsafe {
            block.weight_sums.cast_mut().copy_from_nonoverlapping(sums.as_ptr(), block.width)
        };
    }
}

impl Kernel for Packer {
    fn views(&self) -> Vec<&View> {
        vec![&self.source, &self.target]
    }

    fn run(&self, frame: &Frame) {
        let source = match self.layout.zero_points.is_signed {
            true => frame.read::<i8>(&self.source).cast(),
            false => frame.read::<u8>(&self.source),
        };
        let (target, [sets, _]) = (frame.write(&self.target), self.layout.sets(self.shape));
        let blocks = self.matrices[0].0.blocks.count;
        frame.team.run(self.matrices.len() * sets * blocks, |index, _| {
            let (matrix, stretches) = &self.matrices[index / (sets * blocks)];
            let block = (matrix.block(target, index / blocks % sets, index % blocks), matrix.depth);
            // SAFETY: the target has the layout's size, and each task has a block of its own.
            unsafe {
                match (self.layout.per_lane, self.layout.lane_bytes) {
                    (2, 2) => self.pack::<_, 2>(source, block, stretches, |weight| weight as i8),
                    (2, _) => self.pack::<_, 2>(source, block, stretches, |weight| weight),
                    _ => self.pack::<_, 4>(source, block, stretches, |weight| weight as i8),
                }
            }
        });
    }
}

/// Loads vector `index` of packed pairs, whose lanes take `LANE_BYTES`.
///
/// # Safety
/// The weights must have that vector.
#[inline(always)]
pub unsafe fn load_pairs<S: Simd, const LANE_BYTES: usize>(
    simd: S,
    weights: *const u8,
    index: usize,
) -> Ints<S> {
    // SAFETY: the weights have that vector.
    unsafe {
        let from = weights.add(index * S::LANES * LANE_BYTES);
        if LANE_BYTES == 2 { simd.load_i8_as_16(from) } else { simd.load_ints(from) }
    }
}

/// So many `vectors` of packed weights as the micro-kernel takes them: where they lie, or else widened into
/// `spare`.
///
/// # Safety
/// `weights` must be readable, and `spare` writable, for that many vectors.
#[inline(always)]
pub unsafe fn operand<S: Simd>(
    simd: S,
    format: IntegerFormat,
    lane_bytes: usize,
    (weights, vectors): (*const u8, usize),
    spare: *mut Lane,
) -> *const Lane {
    if format.is_quads() {
        return weights.cast();
    }
    // SAFETY: both have `vectors`.
    unsafe {
        let store =
            |i: usize, pairs| simd.store_ints(spare.add(i * S::LANES), simd.arrange_pairs(pairs));
        if lane_bytes == 2 {
            for i in 0..vectors {
                store(i, load_pairs::<S, 2>(simd, weights, i));
            }
        } else {
            for i in 0..vectors {
                store(i, load_pairs::<S, 4>(simd, weights, i));
            }
        }
    }
    spare
}
