//! Runs an int8 Winograd layer. A task is a group of tiles and a panel of filters.
//!
//! A worker transforms a group's inputs once. For each panel it goes through slices of the channels, and makes
//! the slice's transformed weights one row of points at a time, so that they stay in the first-level cache.

use std::{ops::Range, ptr, slice};

use fewmul_compiler::geometry::Geometry;
use fewmul_macros::simd;
use fewmul_winograd::Tiling;

use super::transform::{POINTS, SIDE, TILE, WeightSlice, input_tile, output_row, output_tile};
use crate::{
    conv::{
        Config,
        int8::{
            kernel::{Int8Kernel, Int8Plan},
            weights::{FilterBlock, PackedMatrix},
        },
    },
    epilogue::{ByteRuns, Int8Writer, NO_PIXEL, Pixels, SumBlock, store_sums},
    gemm::{IntegerFormat, IntegerGemm, Lane, MAX_MR, Split, WeightPrefetch},
    isa::{LINE, LINE_BYTES, Simd, with_simd},
    runtime::{ByteSource, Frame, ScratchParts, TAG_BYTES},
};

/// The most channels in a slice of K.
pub const SLICE_CHANNELS: usize = 128;
/// The outputs of a tile.
const OUTPUTS: usize = TILE * TILE;
/// The tiles that go through the output stage together.
const STORED_TILES: usize = 8;

fn tilings(geometry: &Geometry) -> [Tiling; 2] {
    [1, 2].map(|i| Tiling {
        outputs: geometry.axes[i].windows,
        dilation: geometry.axes[i].dilation,
        tile: TILE,
    })
}

/// The tiles of the whole batch.
pub fn tile_count(geometry: &Geometry) -> usize {
    geometry.batch * tilings(geometry).iter().map(Tiling::count).product::<usize>()
}

/// A Winograd layer, apart from its operands. Strides count lanes.
pub struct Plan {
    format: IntegerFormat,
    geometry: Geometry,
    pools: bool,
    matrix: PackedMatrix,
    lane_bytes: usize,
    weight_bytes: usize,
    split: Split,
    /// The channels of a pass, and of a slice, which divides it.
    pass_channels: usize,
    slice_channels: usize,
    /// From one tile to the next in the transformed inputs, which are by slice, point and tile.
    tile_stride: usize,
    /// From one point to the next: in the transformed inputs, the transformed weights and the products.
    point_strides: [usize; 3],
    /// The output stage's runs, the pixels, a pixel of padding, the outputs, a row of transformed weights, the
    /// products, and the transformed inputs.
    scratch: ScratchParts<7>,
}

impl Plan {
    pub fn new(
        format: IntegerFormat,
        config: &Config,
        matrix: PackedMatrix,
        [lane_bytes, weight_bytes]: [usize; 2],
        pass_channels: usize,
    ) -> Self {
        let Config { geometry, split, pools, .. } = *config;
        assert!(!pools || geometry.axes.iter().all(|axis| axis.dilation == 1));
        let (tiles, width) = (split.most_rows(tile_count(&geometry)), matrix.blocks.widest());
        let slice_channels = SLICE_CHANNELS.min(pass_channels);
        assert!(slice_channels.is_multiple_of(2 * LINE));
        let lanes = format.isa().isa().registers().lanes;
        let tile_stride = slice_channels.min(geometry.channels).div_ceil(2).next_multiple_of(lanes);
        // An odd number of cache lines spreads the points over the cache's sets.
        let spread = |lanes: usize| (lanes.div_ceil(LINE) | 1) * LINE;
        let point_strides = [tiles * tile_stride, tile_stride * width, tiles * width].map(spread);
        let held_tiles = if pass_channels < geometry.channels { tiles } else { STORED_TILES };
        let scratch = ScratchParts::new([
            size_of::<ByteRuns>(),
            tiles * OUTPUTS * size_of::<usize>(),
            geometry.channels + LINE_BYTES,
            held_tiles * OUTPUTS * width * size_of::<i32>(),
            SIDE * point_strides[1] * size_of::<Lane>(),
            POINTS * point_strides[2] * size_of::<i32>(),
            geometry.channels.div_ceil(slice_channels)
                * POINTS
                * point_strides[0]
                * size_of::<Lane>(),
        ]);
        Self {
            format,
            geometry,
            pools,
            matrix,
            lane_bytes,
            weight_bytes,
            split,
            pass_channels,
            slice_channels,
            tile_stride,
            point_strides,
            scratch,
        }
    }

    /// The rows and the columns of the stored feature map.
    fn stored_sizes(&self) -> [usize; 2] {
        [1, 2].map(|axis| self.geometry.axes[axis].windows >> u8::from(self.pools))
    }

    /// The pixels that one tile stores.
    fn stored_per_tile(&self) -> usize {
        if self.pools { OUTPUTS / 4 } else { OUTPUTS }
    }
}

impl Int8Plan for Plan {
    fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    fn pooled_pixels(&self) -> Option<usize> {
        self.pools.then(|| self.geometry.batch * self.stored_sizes().iter().product::<usize>())
    }

    fn scratch_bytes(&self) -> usize {
        TAG_BYTES + self.scratch.bytes()
    }

    fn run(kernel: &Int8Kernel<Self>, frame: &Frame) {
        let plan @ Plan { geometry, matrix, split, .. } = kernel.plan();
        let (source, weights, writer) = kernel.bind(frame);
        let count = tile_count(geometry);
        let all = Split {
            groups: split.groups * geometry.groups,
            parts: split.parts.min(matrix.blocks.count),
        };
        all.run(frame, kernel, matrix.blocks.count, |group, panel, scratch, is_loaded| {
            let (tiles, set) =
                (split.group(count, group / geometry.groups), group % geometry.groups);
            if tiles.is_empty() {
                return;
            }
            let task = Task {
                plan,
                tiles,
                first_channel: set * geometry.channels,
                block: matrix.block(weights.start, set, panel),
                weights_end: weights.end.at(0),
                scratch: plan.scratch.at(scratch.cast()),
            };
            // SAFETY: the operands have the plan's sizes, and each task has tiles and filters of its own.
            with_simd!(plan.format.isa().isa(), simd => unsafe {
                if !is_loaded {
                    transform_inputs(simd, &task, source, writer.input_zero_point);
                }
                run_panel(simd, &task, &writer);
            });
        });
    }
}

struct Task<'a> {
    plan: &'a Plan,
    tiles: Range<usize>,
    /// The first of the input's channels that its filters read.
    first_channel: usize,
    block: FilterBlock,
    weights_end: *const u8,
    scratch: [*mut u8; 7],
}

/// Transforms the task's tiles, and lists the pixels that they store.
///
/// # Safety
/// The task must be one of its plan's, with this worker's scratch memory, and `source` the plan's input.
#[simd]
unsafe fn transform_inputs<S: Simd>(simd: S, task: &Task, source: ByteSource, zero_point: u8) {
    let (plan, [_, pixels, padding, .., transformed]) = (task.plan, task.scratch);
    let (Geometry { channels, axes: [_, down, across], .. }, [height, width]) =
        (plan.geometry, plan.stored_sizes());
    let ([rows, columns], chunk) = (tilings(&plan.geometry), 2 * S::LANES);
    let mut spare = [[0; LINE_BYTES]; POINTS];
    // SAFETY: the scratch memory has a pixel of padding, and the list for the most tiles.
    let pixels = unsafe {
        padding.write_bytes(zero_point, channels + LINE_BYTES);
        slice::from_raw_parts_mut(pixels.cast::<usize>(), task.tiles.len() * plan.stored_per_tile())
    };
    for (i, (tile, stored)) in
        task.tiles.clone().zip(pixels.chunks_mut(plan.stored_per_tile())).enumerate()
    {
        let (line, left) = (tile / columns.count(), columns.origin(tile % columns.count()));
        let (image, top) = (line / rows.count(), rows.origin(line % rows.count()));
        let stored_at = |y: usize, x: usize| {
            if y < height && x < width { (image * height + y) * width + x } else { NO_PIXEL }
        };
        for y in 0..TILE {
            for x in 0..TILE {
                if !plan.pools {
                    stored[output_row(y, x)] =
                        stored_at(top + y * down.dilation, left + x * across.dilation);
                } else if y < 2 && x < 2 {
                    stored[2 * y + x] = stored_at(top / 2 + y, left / 2 + x);
                }
            }
        }

        let mut inputs = [ptr::null(); POINTS];
        let xs: [_; SIDE] = std::array::from_fn(|x| across.inside(left, x));
        for (y, row) in inputs.chunks_exact_mut(SIDE).enumerate() {
            let first = down.inside(top, y).map(|y| (image * down.size + y) * across.size);
            for (input, x) in row.iter_mut().zip(xs) {
                *input = first.zip(x).map_or(padding.cast_const(), |(first, x)| {
                    source.pixel(first + x).wrapping_add(task.first_channel)
                });
            }
        }
        let mut to = transformed.cast::<Lane>().wrapping_add(i * plan.tile_stride);
        for first in (0..channels).step_by(plan.slice_channels) {
            for at in (first..channels.min(first + plan.slice_channels)).step_by(chunk) {
                let to = to.wrapping_add((at - first) / 2);
                // SAFETY: each pixel has the channels, and the slice has room for the tile's whole vectors.
                unsafe {
                    if at + chunk <= channels {
                        input_tile(simd, &inputs, at, to, plan.point_strides[0]);
                        continue;
                    }
                    for (input, spare) in
                        inputs.iter_mut().zip(&mut spare).filter(|(own, _)| **own != padding)
                    {
                        *input = source.readable(input.add(at), channels - at, chunk, spare);
                    }
                    input_tile(simd, &inputs, 0, to, plan.point_strides[0]);
                }
            }
            to = to.wrapping_add(POINTS * plan.point_strides[0]);
        }
    }
}

/// Multiplies the transformed tiles by the task's panel, and stores the outputs.
///
/// # Safety
/// The task must be one of its plan's, and this worker must have transformed its inputs last.
#[simd]
unsafe fn run_panel<S: Simd>(simd: S, task: &Task, writer: &Int8Writer) {
    let (&Task { plan, block, .. }, tiles) = (task, task.tiles.len());
    let [runs, pixels, _, outputs, transformed_weights, products, transformed] = task.scratch;
    let ([input_stride, weight_stride, product_stride], channels) =
        (plan.point_strides, plan.geometry.channels);
    let (vectors, per_tile) = (block.width / S::LANES, plan.stored_per_tile());
    let (mut packed, mut inputs) = (block.panels, transformed.cast::<Lane>().cast_const());
    // SAFETY: the scratch memory has each part for the most tiles and the widest panel, and the block has nine
    // taps for each lane of channels.
    unsafe {
        let pixels = slice::from_raw_parts(pixels.cast::<usize>(), tiles * per_tile);
        for pass in (0..channels).step_by(plan.pass_channels) {
            let end = channels.min(pass.saturating_add(plan.pass_channels));
            for first in (pass..end).step_by(plan.slice_channels) {
                let kc = plan.slice_channels.min(end - first).div_ceil(2);
                let target = transformed_weights.cast::<Lane>();
                let weights = WeightSlice {
                    packed,
                    lane_bytes: plan.lane_bytes,
                    kc,
                    vectors,
                    target,
                    stride: weight_stride,
                };
                let bytes = 9 * kc * block.width * plan.lane_bytes;
                packed = packed.add(bytes);
                let mut ahead = WeightPrefetch::new(
                    packed..task.weights_end,
                    bytes + LINE_BYTES,
                    POINTS * tiles.div_ceil(MAX_MR),
                );
                for point in 0..POINTS {
                    if point % SIDE == 0 {
                        weights.transform_row(simd, point / SIDE);
                    }
                    let gemm = IntegerGemm {
                        inputs,
                        input_stride: plan.tile_stride,
                        rows: tiles,
                        weights: target.add(point % SIDE * weight_stride),
                        kc,
                        vectors,
                        sums: products.cast::<i32>().add(point * product_stride),
                        sum_stride: block.width,
                        accumulates: first > pass,
                    };
                    gemm.run(simd, plan.format, &mut ahead);
                    inputs = inputs.wrapping_add(input_stride);
                }
            }

            for first in (0..tiles).step_by(STORED_TILES) {
                let count = STORED_TILES.min(tiles - first);
                // The results of several passes have to be kept apart until the last.
                let held = if plan.pass_channels < channels { first } else { 0 };
                let sums = outputs.cast::<i32>().add(held * OUTPUTS * block.width);
                let own = &pixels[first * per_tile..][..count * per_tile];
                writer.prefetch(Pixels::Listed(own), own.len(), block.channel);
                for tile in 0..count {
                    for column in (0..block.width).step_by(S::LANES) {
                        let from =
                            products.cast::<i32>().add((first + tile) * block.width + column);
                        let to = sums.add(tile * OUTPUTS * block.width + column);
                        match pass {
                            0 => {
                                output_tile::<S, false>(simd, from, product_stride, to, block.width)
                            }
                            _ => {
                                output_tile::<S, true>(simd, from, product_stride, to, block.width)
                            }
                        }
                    }
                }
                if end == channels {
                    let FilterBlock { channel, filters, weight_sums, .. } = block;
                    let pixels = if plan.pools { Pixels::Pooled(own) } else { Pixels::Listed(own) };
                    let block = SumBlock {
                        sums,
                        rows: count * OUTPUTS,
                        pixels,
                        channel,
                        filters,
                        weight_sums,
                        input_shift: 0,
                    };
                    store_sums(simd, writer, &block, &mut *runs.cast());
                }
            }
        }
    }
}
