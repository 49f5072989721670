//! Depthwise layers on bytes.
//!
//! A dot product adds neighbours within a lane, and in NHWC those are different channels. So each input row is
//! first spread out: a lane gets one channel of two or four neighbouring taps. A 3×3 window then takes six
//! multiply instructions, or three with dot products, in place of nine.

#![allow(unsafe_code)]

mod kernel;

use std::sync::Arc;

use fewmul_compiler::{AlgorithmId, Family, geometry::Geometry};

use self::kernel::{BLOCK_VECTORS, Plan};
use super::{
    Int8Conv,
    cost::{OUTPUT_CYCLES, TASK_CYCLES},
    kernel::{Int8Kernel, Int8Plan},
    weights::{Int8Layout, Order},
};
use crate::{
    conv::{Algorithm, Config, ConvAlgorithm, Operands},
    cost::Machine,
    gemm::{IntegerFormat, Panels, Split, multiply_cycles},
    runtime::{AnyLayout, Kernel},
};

pub const ID: AlgorithmId = AlgorithmId::variant(Family::Depthwise, "int8");

/// The widest window, the longest stride and the most rows of taps, which bound the scratch memory.
const MOST_SPAN: usize = 128;
/// The output rows that a task should have, to pay for the rows that it shares with its neighbours.
const BAND_ROWS: usize = 16;

#[derive(Debug)]
struct Depthwise {
    format: IntegerFormat,
    layout: Arc<Int8Layout>,
}

pub(super) fn candidate(conv: &Int8Conv) -> Option<Algorithm> {
    let [deep, down, across] = conv.geometry.axes;
    let is_small = [down, across].iter().all(|axis| axis.span().max(axis.stride) <= MOST_SPAN);
    (conv.geometry.is_depthwise() && deep.kernel * down.kernel <= MOST_SPAN && is_small).then(
        || {
            let (format, order) = (conv.format(), Order::Rows(across.kernel));
            let layout =
                Int8Layout::new(format, conv.zero_points.clone(), order, 1, [BLOCK_VECTORS; 2]);
            Arc::new(Depthwise { format, layout: Arc::new(layout) }) as Algorithm
        },
    )
}

impl Depthwise {
    fn plan(&self, geometry: &Geometry, threads: usize) -> Plan {
        let (matrices, weight_bytes) = self.layout.matrices(geometry.filter_shape());
        let rows = geometry.axes[1].windows;
        // Threads share the rows where they can, as they do in the layers before and after.
        let planes = geometry.batch * geometry.axes[0].windows;
        let is_shared =
            planes * matrices[0].blocks.count < threads || rows >= BAND_ROWS / 2 * threads;
        let bands = rows
            .div_ceil(BAND_ROWS)
            .next_multiple_of(if is_shared { threads } else { 1 })
            .min(rows);
        Plan::new(
            self.format,
            *geometry,
            matrices[0],
            [self.layout.lane_bytes, weight_bytes],
            bands,
        )
    }
}

impl ConvAlgorithm for Depthwise {
    fn id(&self, _: &Geometry) -> AlgorithmId {
        ID
    }

    fn weight_layout(&self, _: Panels) -> Option<AnyLayout> {
        Some(self.layout.clone())
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        let plan = self.plan(geometry, machine.threads);
        let ([deep, down, across], lanes) =
            (geometry.axes, self.format.isa().isa().registers().lanes);
        let (vectors, tasks) = (geometry.groups.div_ceil(lanes), plan.tasks());
        let spread_rows =
            down.windows * down.stride + plan.bands * down.span().saturating_sub(down.stride);
        let spreading = (plan.planes() * deep.kernel * spread_rows) as f64
            * (8.0 + 0.8 * (across.windows * self.format.per_lane()) as f64);
        let each_output =
            plan.depth() as f64 * multiply_cycles(self.format).max(0.6) + OUTPUT_CYCLES + 1.0;
        let cycles = vectors as f64 * (spreading + geometry.output_pixels() as f64 * each_output)
            + tasks as f64 * TASK_CYCLES;
        (
            Split { groups: tasks, parts: 1 },
            machine.join() + cycles * machine.cycle() * machine.busiest_share(tasks),
        )
    }

    fn scratch_bytes(&self, config: &Config) -> usize {
        self.plan(&config.geometry, 1).scratch_bytes()
    }

    fn build(&self, config: &Config, operands: Operands) -> Box<dyn Kernel> {
        let plan = self.plan(&config.geometry, 1).with_tasks(config.split.groups);
        Box::new(Int8Kernel::new(plan, operands))
    }
}
