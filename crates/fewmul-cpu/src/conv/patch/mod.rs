//! Narrow layers: depthwise ones, those in small groups, and those with few filters.
//!
//! A GEMM would leave lanes empty there, or have a K too short to pay for its pointers. This algorithm copies a patch
//! of the input into scratch memory with its padding, so that every distance is a constant, and then slides a row of
//! taps along it. Each input that is loaded serves all the taps of the row.

mod kernel;
mod plan;
mod weights;

use std::sync::Arc;

use fewmul_compiler::{AlgorithmId, Alternative, Family, geometry::Geometry};
use fewmul_ir::ops::Axis;

use self::{
    kernel::PatchKernel,
    plan::{Lanes, PatchPlan, RUN},
    weights::TapRows,
};
use super::{Algorithm, Case, Config, Conv, ConvAlgorithm, Operands, stem};
use crate::{
    cost::{FLOAT, Machine, overlapped},
    gemm::{Panels, Split},
    runtime::{AnyLayout, Kernel, NhwcView},
};

const DIRECT: AlgorithmId = AlgorithmId::variant(Family::Direct, "patch");
const DEPTHWISE: AlgorithmId = AlgorithmId::variant(Family::Depthwise, "patch");

/// A patch of more channels would not stay in the first-level cache.
const MOST_CHANNELS: usize = 64;
/// The filters of a taller window would not.
const MOST_ROWS: usize = 11;

#[derive(Debug)]
struct Patch {
    /// The floats in a vector.
    width: usize,
    lanes: Lanes,
    /// Whether the rows in the padding are left out.
    skips_padding: bool,
}

pub fn candidates(conv: &Conv, _: &mut Vec<Alternative>) -> Vec<Algorithm> {
    let Geometry { groups, channels, filters, axes: [deep, down, across], transposed, .. } =
        conv.geometry;
    let slides = !transposed
        && deep == Axis::UNIT
        && down.dilation == 1
        && down.kernel <= MOST_ROWS
        && down.stride <= 2
        && matches!((across.kernel, across.stride, across.dilation), (3 | 5 | 7, 1 | 2, 1));
    let is_narrow = channels <= MOST_CHANNELS
        && filters <= if groups > 1 { MOST_CHANNELS } else { 2 * conv.lanes };
    if !slides || !is_narrow || stem::applies(conv) {
        return Vec::new();
    }
    let is_finite = (conv.is_finite)();
    let skips_padding = is_finite == Some(true);
    vec![Arc::new(Patch {
        width: conv.lanes,
        lanes: Lanes::of(&conv.geometry, conv.lanes),
        skips_padding,
    })]
}

/// Several groups in a vector, a group in several vectors, and a channel in each lane.
pub fn self_check_cases() -> Vec<Case> {
    let case = |id, channels, weights| Case::conv(&[id], [1, channels, 3, 9], weights, false);
    vec![
        case(DIRECT, 20, [20, 4, 3, 3]),
        case(DIRECT, 38, [38, 19, 1, 3]),
        case(DEPTHWISE, 21, [21, 1, 5, 5]),
    ]
}

impl ConvAlgorithm for Patch {
    fn id(&self, geometry: &Geometry) -> AlgorithmId {
        if geometry.is_depthwise() { DEPTHWISE } else { DIRECT }
    }

    fn weight_layout(&self, _: Panels) -> Option<AnyLayout> {
        Some(Arc::new(TapRows { width: self.width, lanes: self.lanes }))
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        let plan = PatchPlan::new(*geometry, self.lanes, self.width, machine.threads);
        let [to_stage, to_spread, per_row, per_run] = machine.constants.patch_cycles;
        let [_, down, across] = geometry.axes;
        let inside = if self.skips_padding {
            Geometry { axes: [Axis::UNIT, down, Axis::UNIT], ..*geometry }.share_inside()
        } else {
            1.0
        };
        let rows = (down.kernel * geometry.channels) as f64 * inside;
        let runs = (geometry.batch * down.windows * plan.runs_in_row() * plan.vectors()) as f64;
        let each = if let Lanes::Groups(2..) = self.lanes { to_spread } else { to_stage };
        let cycles = runs * (rows * ((RUN * across.kernel) as f64 / 2.0 + per_row) + per_run)
            + plan.staged_vectors() as f64 * each;
        let tasks = plan.tasks();
        let weights =
            FLOAT * (plan.vectors() * self.width * geometry.taps() * geometry.channels) as f64;
        let weights =
            machine.first_read(weights, if plan.tiles() == 1 { machine.threads } else { 1 });
        let seconds = overlapped(cycles * machine.cycle() * machine.busiest_share(tasks), weights);
        // The split says how many threads the tiles were cut for.
        (Split { groups: tasks, parts: machine.threads }, machine.join() + seconds)
    }

    fn scratch_bytes(&self, config: &Config) -> usize {
        PatchPlan::new(config.geometry, self.lanes, self.width, config.split.parts).scratch_bytes()
    }

    fn build(
        &self,
        config: &Config,
        Operands { input, weights, output, .. }: Operands,
    ) -> Box<dyn Kernel> {
        let plan = PatchPlan::new(config.geometry, self.lanes, self.width, config.split.parts);
        let weights = weights.expect("it has a layout");
        Box::new(PatchKernel::new(
            plan,
            self.skips_padding,
            NhwcView::new(input),
            weights,
            output.floats(),
        ))
    }
}
