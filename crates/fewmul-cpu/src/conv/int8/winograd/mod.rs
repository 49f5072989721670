//! Exact Winograd F(4×4, 3×3) on bytes, with 16-bit operands and wrapping 32-bit sums.
//!
//! It needs 36 products for 16 outputs, and a lane holds two of them. That is half the multiply instructions of
//! a direct layer with dot products, and a quarter of one without. [`transform`] has the arithmetic.

#![allow(unsafe_code)]

mod kernel;
mod transform;

use std::sync::Arc;

use fewmul_compiler::{AlgorithmId, Alternative, Family, geometry::Geometry, weights::ScanCache};
use fewmul_ir::{Tensor, ops::Axis};

use self::{
    kernel::{Plan, SLICE_CHANNELS, tile_count},
    transform::{EXACT_BELOW, POINTS, TILE},
};
use super::{
    Int8Conv,
    cost::{OUTPUT_CYCLES, TASK_CYCLES, exchange_seconds, fastest_split, gemm_cycles},
    kernel::{Int8Kernel, Int8Plan},
    weights::{Int8Layout, Order, ZeroPoints},
    with_merged_groups,
};
use crate::{
    conv::{Algorithm, Config, ConvAlgorithm, Declined, Operands},
    cost::{Machine, overlapped},
    gemm::{IntegerFormat, Panels, Split},
    runtime::{AnyLayout, Kernel},
};

pub const ID: AlgorithmId = AlgorithmId::variant(Family::Winograd, "int8").with_tile([TILE; 2]);

/// The sizes of group to try, in tiles. The largest bounds the scratch memory.
const GROUP_TILES: [usize; 7] = [6, 12, 18, 24, 36, 54, 78];
/// The channels whose sums are in range for any weights: 32 × 9 × 255 × 255 is below the limit.
const SAFE_CHANNELS: usize = 32;

#[derive(Debug)]
struct Winograd {
    format: IntegerFormat,
    merged: usize,
    /// See [`pass_length`].
    pass_channels: usize,
    layout: Arc<Int8Layout>,
}

pub(super) fn candidate(
    conv: &Int8Conv,
    known: &ScanCache<Arc<[i32]>, usize>,
    declined: &mut Declined,
) -> Option<Algorithm> {
    let Geometry { axes: [deep, down, across], transposed, .. } = conv.geometry;
    let suits = |axis: Axis| (axis.kernel, axis.stride) == (3, 1);
    if !(deep == Axis::UNIT && suits(down) && suits(across) && !transposed) {
        if conv.geometry.taps() > 1 {
            declined
                .push(Alternative::new(ID, "in int8 it takes only 3×3 filters with a stride of 1"));
        }
        return None;
    }
    let zero_points = conv.zero_points.clone();
    let pass_channels = conv.weights.map_or(SAFE_CHANNELS, |weights| {
        known.get(weights, Arc::clone(&zero_points.values), || pass_length(weights, &zero_points))
    });
    // Merging would move the channels that the passes were found for.
    let is_one_pass = pass_channels >= conv.geometry.channels;
    let merged = if is_one_pass { conv.merged_groups() } else { 1 };
    let (format, panel) = (IntegerFormat::pairs(conv.isa), conv.isa.isa().registers().max_nr);
    let layout =
        Arc::new(Int8Layout::new(format, zero_points, Order::Channels, merged, [panel; 2]));
    let pass_channels = if is_one_pass { usize::MAX } else { pass_channels };
    Some(Arc::new(Winograd { format, merged, pass_channels, layout }))
}

/// How many input channels can be summed before the output transform, so that no input takes a result out of
/// its range. It is a power of two. A layer with more channels adds up the results of several passes.
fn pass_length(weights: &Tensor, zero_points: &ZeroPoints) -> usize {
    let (channels, signed) = (weights.shape()[1], weights.values::<i8>().map(bytemuck::cast_slice));
    let bytes: &[u8] = signed.or_else(|_| weights.values()).expect("the weights have 8 bits");
    let mut length = channels.next_power_of_two().max(SAFE_CHANNELS);
    for (filter, own) in bytes.chunks(9 * channels).enumerate() {
        let centre = zero_points.centring(filter);
        // Inputs are not negative, so the extremes are the sums of the positive and of the negative weights.
        let is_in_range = |run: &[u8]| {
            // So many weights add up within 16 bits, in which the loop is quick.
            let of_chunk = |chunk: &[u8]| {
                let add = |[above, below]: [i16; 2], weight: i16| {
                    [above.wrapping_add(weight.max(0)), below.wrapping_sub(weight.min(0))]
                };
                chunk.iter().map(|&byte| centre(byte)).fold([0; 2], add).map(i64::from)
            };
            let [above, below] =
                run.chunks(128).map(of_chunk).fold([0; 2], |a, b| [a[0] + b[0], a[1] + b[1]]);
            255 * above.max(below) < EXACT_BELOW
        };
        while length > SAFE_CHANNELS && !own.chunks(9 * length).all(is_in_range) {
            length /= 2;
        }
    }
    length
}

impl Winograd {
    fn plan(&self, config: &Config) -> Plan {
        let (matrices, weight_bytes) = self.layout.matrices(config.geometry.filter_shape());
        let config =
            Config { geometry: with_merged_groups(&config.geometry, self.merged), ..*config };
        Plan::new(
            self.format,
            &config,
            matrices[0],
            [self.layout.lane_bytes, weight_bytes],
            self.pass_channels,
        )
    }

    fn seconds(&self, machine: &Machine, geometry: &Geometry, panels: Panels, split: Split) -> f64 {
        let lanes = self.format.isa().isa().registers().lanes;
        let (tiles, vectors) =
            (tile_count(geometry).div_ceil(split.groups), panels.padded() / lanes);
        let (depth, passes) =
            (geometry.channels.div_ceil(2), geometry.channels.div_ceil(self.pass_channels));
        let scratch_bytes = (4 * POINTS * tiles * (depth + panels.widest())) as f64;
        let misses = 1.0 + 0.06 * machine.spilled(1.5 * scratch_bytes);
        let products =
            POINTS as f64 * gemm_cycles(self.format, [tiles, vectors, depth], SLICE_CHANNELS / 2);
        let filters = 50.0 * (depth * vectors) as f64;
        let inputs = tiles as f64 * (60.0 + 100.0 * depth.div_ceil(lanes) as f64);
        let outputs =
            (tiles * vectors) as f64 * (60.0 * passes as f64 + 16.0 * (OUTPUT_CYCLES + 1.0));
        let groups = split.groups * geometry.groups;
        let each = (products + inputs * split.parts as f64) * misses
            + filters
            + outputs
            + panels.count as f64 * TASK_CYCLES;
        let arithmetic =
            groups as f64 * each * machine.cycle() * machine.busiest_share(groups * panels.count);
        let weight_bytes =
            (9 * geometry.groups * panels.padded() * depth * self.layout.lane_bytes) as f64;
        machine.join()
            + exchange_seconds(machine, geometry, split)
            + overlapped(arithmetic, machine.first_read(weight_bytes, split.parts))
    }
}

impl ConvAlgorithm for Winograd {
    fn id(&self, _: &Geometry) -> AlgorithmId {
        ID
    }

    fn weight_layout(&self, _: Panels) -> Option<AnyLayout> {
        Some(self.layout.clone())
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        let geometry = &with_merged_groups(geometry, self.merged);
        let panels = Panels::new(geometry.filters, self.format.isa().isa().registers());
        fastest_split(machine, [tile_count(geometry), panels.count], &GROUP_TILES, |split| {
            self.seconds(machine, geometry, panels, split)
        })
    }

    fn scratch_bytes(&self, config: &Config) -> usize {
        self.plan(config).scratch_bytes()
    }

    fn build(&self, config: &Config, operands: Operands) -> Box<dyn Kernel> {
        Box::new(Int8Kernel::new(self.plan(config), operands))
    }

    fn gemm_rows(&self, geometry: &Geometry) -> Option<usize> {
        Some(tile_count(geometry))
    }

    fn products(&self, geometry: &Geometry) -> f64 {
        (POINTS * tile_count(geometry)) as f64
    }

    fn block_rows(&self, geometry: &Geometry) -> usize {
        TILE * geometry.axes[1].dilation
    }

    fn can_pool(&self, geometry: &Geometry) -> bool {
        geometry.axes.iter().all(|axis| axis.dilation == 1)
    }
}
