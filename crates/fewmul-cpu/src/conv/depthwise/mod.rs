//! Depthwise convolution, and pooling, which has the same kernel without weights.

mod kernel;

use std::sync::Arc;

use fewmul_compiler::{AlgorithmId, Alternative, Family, geometry::Geometry, view::View};
use fewmul_ir::{DType, ops::Statistic};

use self::kernel::{Combine, WindowKernel};
use super::{Algorithm, Config, Conv, ConvAlgorithm, Operands, case::Case};
use crate::{
    cost::Machine,
    gemm::{Panels, Split},
    ops::copy_kernel,
    runtime::{Kernel, NhwcView, WeightLayout},
};

#[derive(Debug)]
struct Depthwise;

#[derive(Debug)]
pub struct Pooling {
    pub statistic: Statistic,
    pub count_padding: bool,
}

/// Weights as `[tap][channel]`.
#[derive(Debug, PartialEq)]
pub struct TapMajor;

/// The kernel leaves out the padding, so weights that are known not to be finite go to the GEMM.
pub fn applies(conv: &Conv) -> bool {
    conv.geometry.is_depthwise() && (conv.is_finite)() != Some(false)
}

pub fn candidates(conv: &Conv, _: &mut Vec<Alternative>) -> Vec<Algorithm> {
    if applies(conv) { vec![Arc::new(Depthwise)] } else { Vec::new() }
}

/// 61 channels have a pair of the widest vectors, a single one and a partial one.
pub fn self_check_cases() -> Vec<Case> {
    let case = |weights: [usize; 4]| {
        Case::conv(&[Family::Depthwise.into()], [1, weights[0], 5, 7], weights, false)
    };
    vec![case([61, 1, 3, 3]), case([18, 1, 2, 2])]
}

impl WeightLayout for TapMajor {
    fn size(&self, [groups, _, _, taps]: [usize; 4]) -> (DType, usize) {
        (DType::F32, groups * taps)
    }

    fn packer(&self, source: &View, target: &View) -> Box<dyn Kernel> {
        let source = source.permute(&[3, 0, 1, 2]);
        copy_kernel(&source, &target.reshape(&source.shape).expect("it is flat"))
    }
}

/// The split and the seconds of a [`WindowKernel`]. One that `is_sum` has no faster form for rows.
fn estimate(machine: &Machine, geometry: &Geometry, is_filter: bool, is_sum: bool) -> (Split, f64) {
    let [in_rows, in_general, in_sums, to_store] = machine.constants.window_cycles;
    let per_tap = match WindowKernel::has_row_kernel(geometry, is_filter) {
        _ if is_sum => in_sums,
        true => in_rows,
        false => in_general,
    };
    let vectors = geometry.output_pixels() * geometry.groups.div_ceil(machine.registers.lanes);
    let cycles = vectors as f64 * (geometry.taps() as f64 * per_tap + to_store);
    let tasks = WindowKernel::tasks(geometry, machine.threads);
    let seconds = machine.join() + cycles * machine.cycle() * machine.busiest_share(tasks);
    (Split { groups: tasks, parts: 1 }, seconds)
}

impl ConvAlgorithm for Depthwise {
    fn id(&self, _: &Geometry) -> AlgorithmId {
        Family::Depthwise.into()
    }

    fn weight_layout(&self, _: Panels) -> Option<Arc<dyn WeightLayout>> {
        Some(Arc::new(TapMajor))
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        estimate(machine, geometry, true, false)
    }

    fn scratch_bytes(&self, config: &Config) -> usize {
        WindowKernel::scratch_for(&config.geometry)
    }

    fn build(&self, config: &Config, operands: Operands) -> Box<dyn Kernel> {
        let Operands { input, weights, output, .. } = operands;
        let combine = Combine::Filter(weights.expect("it has a layout"));
        Box::new(WindowKernel::new(config.geometry, NhwcView::new(input), combine, output.floats()))
    }
}

impl ConvAlgorithm for Pooling {
    fn id(&self, _: &Geometry) -> AlgorithmId {
        Family::Pool.into()
    }

    fn weight_layout(&self, _: Panels) -> Option<Arc<dyn WeightLayout>> {
        None
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        estimate(machine, geometry, false, self.statistic != Statistic::Max)
    }

    fn scratch_bytes(&self, config: &Config) -> usize {
        WindowKernel::scratch_for(&config.geometry)
    }

    fn build(&self, config: &Config, Operands { input, output, .. }: Operands) -> Box<dyn Kernel> {
        let combine = match self.statistic {
            Statistic::Max => Combine::Max,
            Statistic::Mean => Combine::Mean { count_padding: self.count_padding },
            _ => Combine::Sum,
        };
        Box::new(WindowKernel::new(config.geometry, NhwcView::new(input), combine, output.floats()))
    }

    fn products(&self, _: &Geometry) -> f64 {
        0.0
    }
}
