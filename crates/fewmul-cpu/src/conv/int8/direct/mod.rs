//! The int8 algorithm that takes any layer: 1×1, dense, strided, grouped, transposed, or a stem.
//!
//! A task gathers the windows of a few pixels into rows of its scratch memory, widening them if the ISA has no
//! dot products, and multiplies those rows by the filters. The copy gives whole lanes along K whatever the
//! number of channels, so three channels waste nothing.

#![allow(unsafe_code)]

mod gather;
mod kernel;
mod phase;

use std::sync::Arc;

use fewmul_compiler::{AlgorithmId, Family, geometry::Geometry};

use self::{
    kernel::{Gemms, KC_BYTES, Plan},
    phase::Phase,
};
use super::{
    Int8Conv,
    cost::{OUTPUT_CYCLES, TASK_CYCLES, exchange_seconds, fastest_split, gemm_cycles},
    kernel::{Int8Kernel, Int8Plan},
    weights::{Int8Layout, Order},
    with_merged_groups,
};
use crate::{
    conv::{Algorithm, Config, ConvAlgorithm, InputLayout, Operands, direct_products},
    cost::{Machine, overlapped},
    epilogue::BLOCK_FILTERS,
    gemm::{IntegerFormat, Panels, Split},
    runtime::{AnyLayout, Kernel},
};

pub const ID: AlgorithmId = AlgorithmId::variant(Family::Direct, "int8");

/// It leaves out the taps that lie in the padding, as most do where a dilation nears the size of the map.
const UNPADDED: AlgorithmId = AlgorithmId::variant(Family::Direct, "unpadded-int8");

/// The sizes of group to try, in rows.
const GROUP_ROWS: [usize; 5] = [12, 24, 54, 102, 204];

#[derive(Debug)]
struct Direct {
    format: IntegerFormat,
    merged: usize,
    /// If so, each tap has a matrix of its own, and otherwise each phase.
    skips_padding: bool,
    layout: Arc<Int8Layout>,
}

pub(super) fn candidates(conv: &Int8Conv) -> Vec<Algorithm> {
    /// With more taps, the outputs would fall into too many small sets.
    const MOST_SKIPPED_TAPS: usize = 49;
    let (format, merged, geometry) = (conv.format(), conv.merged_groups(), &conv.geometry);
    let registers = conv.isa.isa().registers();
    let direct = |skips_padding: bool| {
        let lists = match skips_padding {
            true => (0..geometry.taps()).map(|tap| vec![tap]).collect(),
            false => Phase::all(geometry, false).iter().map(|own| own.taps(geometry)).collect(),
        };
        let vectors = [BLOCK_FILTERS / registers.lanes, registers.max_nr];
        let layout =
            Int8Layout::new(format, conv.zero_points.clone(), Order::Taps(lists), merged, vectors);
        Arc::new(Direct { format, merged, skips_padding, layout: Arc::new(layout) }) as Algorithm
    };
    let may_skip = !geometry.transposed
        && (2..=MOST_SKIPPED_TAPS).contains(&geometry.taps())
        && (geometry.channels * merged).is_multiple_of(format.per_lane())
        && geometry.share_inside() < 0.75;
    [direct(false)].into_iter().chain(may_skip.then(|| direct(true))).collect()
}

impl Direct {
    fn gemms(&self, geometry: &Geometry) -> Gemms {
        let (matrices, weight_bytes) = self.layout.matrices(geometry.filter_shape());
        let with_matrices = |(index, phase): (usize, Phase)| {
            let own = if self.skips_padding { phase.taps(geometry) } else { vec![index] };
            (phase, own.into_iter().map(|index| matrices[index]).collect())
        };
        let phases = Phase::all(geometry, self.skips_padding).into_iter().enumerate();
        Gemms {
            phases: phases.map(with_matrices).collect(),
            blocks: matrices[0].blocks,
            lane_bytes: self.layout.lane_bytes,
            weight_bytes,
        }
    }

    fn plan(&self, Config { geometry, split, .. }: &Config) -> Plan {
        Plan::new(
            self.format,
            with_merged_groups(geometry, self.merged),
            self.gemms(geometry),
            *split,
        )
    }

    /// The seconds under `split`, for phases of so many rows and lanes along K.
    fn seconds(
        &self,
        machine: &Machine,
        geometry: &Geometry,
        blocks: Panels,
        phases: &[[usize; 2]],
        split: Split,
    ) -> f64 {
        let (format, registers) = (self.format, self.format.isa().isa().registers());
        let (vectors, kc) = (
            blocks.padded() / registers.lanes,
            KC_BYTES / (4 * registers.lanes * registers.max_nr),
        );
        let phase_cycles = |&[all_rows, depth]: &[usize; 2]| {
            let groups = split.groups.min(all_rows);
            let rows = all_rows.div_ceil(groups);
            let widening = if format.is_quads() { 0.0 } else { (depth * vectors) as f64 };
            let misses = 1.0 + 0.1 * machine.spilled((8 * rows * depth) as f64);
            let products = gemm_cycles(format, [rows, vectors, depth], kc) * misses + widening;
            let runs = (depth * format.per_lane()).div_ceil(geometry.channels.max(8));
            let gathering =
                (rows * depth) as f64 / registers.lanes as f64 + ((2 * rows + 40) * runs) as f64;
            let outputs =
                (rows * vectors) as f64 * OUTPUT_CYCLES + blocks.count as f64 * TASK_CYCLES;
            (groups * geometry.groups) as f64
                * (products + gathering * split.parts as f64 + outputs)
        };
        let share =
            machine.busiest_share(split.groups * phases.len() * geometry.groups * blocks.count);
        let arithmetic = phases.iter().map(phase_cycles).sum::<f64>() * machine.cycle() * share;

        let depth: usize = phases.iter().map(|&[_, depth]| depth).sum();
        let bytes = (geometry.groups * blocks.padded() * depth * self.layout.lane_bytes) as f64;
        let rereads =
            (split.groups - 1) as f64 * bytes * machine.spilled(bytes / split.parts as f64);
        let traffic = machine.first_read(bytes, split.parts) + machine.warm_read(rereads, bytes);
        machine.join()
            + exchange_seconds(machine, geometry, split)
            + overlapped(arithmetic, traffic)
    }
}

impl ConvAlgorithm for Direct {
    fn id(&self, _: &Geometry) -> AlgorithmId {
        if self.skips_padding { UNPADDED } else { ID }
    }

    fn weight_layout(&self, _: Panels) -> Option<AnyLayout> {
        Some(self.layout.clone())
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        let gemms = self.gemms(geometry);
        let (phases, blocks) = (Vec::from_iter(gemms.sizes()), gemms.blocks);
        let geometry = &with_merged_groups(geometry, self.merged);
        let rows = phases.iter().map(|&[rows, _]| rows).max().unwrap_or(1);
        fastest_split(machine, [rows, blocks.count], &GROUP_ROWS, |split| {
            self.seconds(machine, geometry, blocks, &phases, split)
        })
    }

    fn scratch_bytes(&self, config: &Config) -> usize {
        self.plan(config).scratch_bytes()
    }

    fn build(&self, config: &Config, operands: Operands) -> Box<dyn Kernel> {
        Box::new(Int8Kernel::new(self.plan(config), operands))
    }

    fn gemm_rows(&self, geometry: &Geometry) -> Option<usize> {
        Some(geometry.output_pixels().div_ceil(geometry.phases()))
    }

    fn products(&self, geometry: &Geometry) -> f64 {
        direct_products(geometry) * if self.skips_padding { geometry.share_inside() } else { 1.0 }
    }

    fn input_layout(&self, geometry: &Geometry) -> InputLayout {
        // With few channels, a row of taps has to be one run.
        match geometry.groups * geometry.channels < 8 && geometry.taps() > 1 {
            true => InputLayout::DenseNhwc,
            false => InputLayout::Nhwc,
        }
    }
}
