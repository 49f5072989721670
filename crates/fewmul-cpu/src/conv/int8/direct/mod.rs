//! The int8 algorithm that takes any layer: 1×1, dense, strided, grouped, transposed, or a stem.
//!
//! A task gathers the windows of a few pixels into rows of its scratch memory, widening them if the ISA has no
//! dot products, and multiplies those rows by the filters. The copy gives whole lanes along K whatever the
//! number of channels, so three channels waste nothing.

#![allow(unsafe_code)]

mod gather;
mod kernel;

use std::sync::Arc;

use fewmul_compiler::{
    AlgorithmId, Family,
    geometry::{Geometry, windows_with},
};

use self::{
    gather::Phase,
    kernel::{DirectKernel, KC_BYTES, Plan},
};
use super::{
    Int8Conv,
    cost::{OUTPUT_CYCLES, TASK_CYCLES, exchange_seconds, gemm_cycles},
    weights::{Int8Layout, Order},
    with_merged_groups,
};
use crate::{
    conv::{Algorithm, Config, ConvAlgorithm, InputLayout, Operands},
    cost::{Machine, overlapped},
    epilogue::BLOCK_FILTERS,
    gemm::{IntegerFormat, MAX_MR, Panels, Split},
    runtime::{AnyLayout, Kernel, NhwcView},
};

pub const ID: AlgorithmId = AlgorithmId::variant(Family::Direct, "int8");

/// The sizes of group to try, in rows.
const GROUP_ROWS: [usize; 5] = [12, 24, 54, 102, 204];

#[derive(Debug)]
struct Direct {
    format: IntegerFormat,
    merged: usize,
    /// On each axis, the taps that some window of the whole layer has outside the padding.
    live_taps: [Vec<usize>; 3],
    layout: Arc<Int8Layout>,
}

pub(super) fn candidate(conv: &Int8Conv) -> Algorithm {
    let (format, merged) = (conv.format(), conv.merged_groups());
    let live_taps = conv
        .geometry
        .axes
        .map(|axis| (0..axis.kernel).filter(|&tap| !windows_with(&axis, tap).is_empty()).collect());
    let lists =
        Phase::all(&conv.geometry, &live_taps).iter().map(|own| own.taps(&conv.geometry)).collect();
    let registers = conv.isa.isa().registers();
    let vectors = [BLOCK_FILTERS / registers.lanes, registers.max_nr];
    let layout =
        Int8Layout::new(format, conv.zero_points.clone(), Order::Taps(lists), merged, vectors);
    Arc::new(Direct { format, merged, live_taps, layout: Arc::new(layout) })
}

impl Direct {
    fn plan(&self, config: &Config) -> Plan {
        let (matrices, weight_bytes) = self.layout.matrices(config.geometry.filter_shape());
        let geometry = with_merged_groups(&config.geometry, self.merged);
        let phases = Phase::all(&geometry, &self.live_taps).into_iter().zip(matrices).collect();
        Plan::new(
            self.format,
            geometry,
            phases,
            [self.layout.lane_bytes, weight_bytes],
            config.split,
        )
    }

    /// The seconds under `split`, for a layer whose phases each have about this `depth`.
    fn seconds(
        &self,
        machine: &Machine,
        geometry: &Geometry,
        blocks: Panels,
        depth: usize,
        split: Split,
    ) -> f64 {
        let (format, lanes) = (self.format, self.format.isa().isa().registers().lanes);
        let rows = geometry.output_pixels().div_ceil(geometry.phases()).div_ceil(split.groups);
        let (vectors, groups) =
            (blocks.padded() / lanes, split.groups * geometry.phases() * geometry.groups);
        let kc = KC_BYTES / (4 * lanes * format.isa().isa().registers().max_nr);
        let widening = if format.is_quads() { 0.0 } else { (depth * vectors) as f64 };
        let staged_bytes = (4 * rows * depth) as f64;
        let misses = 1.0 + 0.1 * machine.spilled(2.0 * staged_bytes);
        let products = gemm_cycles(format, [rows, vectors, depth], kc) * misses + widening;
        let runs = (depth * format.per_lane()).div_ceil(geometry.channels.max(8));
        let gathering =
            rows as f64 * (depth as f64 / lanes as f64 + 2.0 * runs as f64) + 40.0 * runs as f64;
        let outputs = (rows * vectors) as f64 * OUTPUT_CYCLES + blocks.count as f64 * TASK_CYCLES;
        let cycles = groups as f64 * (products + gathering * split.parts as f64 + outputs);
        let arithmetic = cycles * machine.cycle() * machine.busiest_share(groups * blocks.count);

        let weight_bytes = (geometry.phases()
            * geometry.groups
            * blocks.padded()
            * depth
            * self.layout.lane_bytes) as f64;
        let rereads = (split.groups - 1) as f64
            * weight_bytes
            * machine.spilled(weight_bytes / split.parts as f64);
        let traffic = machine.first_read(weight_bytes, split.parts)
            + machine.warm_read(rereads, weight_bytes);
        machine.join()
            + exchange_seconds(machine, geometry, split)
            + overlapped(arithmetic, traffic)
    }
}

impl ConvAlgorithm for Direct {
    fn id(&self, _: &Geometry) -> AlgorithmId {
        ID
    }

    fn weight_layout(&self, _: Panels) -> Option<AnyLayout> {
        Some(self.layout.clone())
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        let (matrices, _) = self.layout.matrices(geometry.filter_shape());
        let depth =
            matrices.iter().map(|matrix| matrix.depth).sum::<usize>().div_ceil(matrices.len());
        let (blocks, geometry) = (matrices[0].blocks, &with_merged_groups(geometry, self.merged));
        let rows = geometry.output_pixels().div_ceil(geometry.phases());
        let splits = [1, machine.threads.min(blocks.count)].into_iter().flat_map(|parts| {
            GROUP_ROWS.map(|size| {
                let groups = rows.div_ceil(size).next_multiple_of(machine.threads.div_ceil(parts));
                Split { groups: groups.min(rows.div_ceil(MAX_MR)), parts }
            })
        });
        let timed =
            splits.map(|split| (split, self.seconds(machine, geometry, blocks, depth, split)));
        timed.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are splits")
    }

    fn scratch_bytes(&self, config: &Config) -> usize {
        self.plan(config).scratch_bytes()
    }

    fn build(&self, config: &Config, operands: Operands) -> Box<dyn Kernel> {
        let Operands { input, weights, output, .. } = operands;
        let weights = weights.expect("it has a layout");
        Box::new(DirectKernel::new(self.plan(config), NhwcView::new(input), weights, output.int8()))
    }

    fn gemm_rows(&self, geometry: &Geometry) -> Option<usize> {
        Some(geometry.output_pixels().div_ceil(geometry.phases()))
    }

    fn input_layout(&self, geometry: &Geometry) -> InputLayout {
        // With few channels, a row of taps has to be one run.
        match geometry.groups * geometry.channels < 8 && geometry.taps() > 1 {
            true => InputLayout::DenseNhwc,
            false => InputLayout::Nhwc,
        }
    }
}
