//! Direct convolution on staged rows: for the paired GEMM, or for a prologue.

use std::sync::Arc;

use fewmul_compiler::{AlgorithmId, Family, geometry::Geometry};
use fewmul_ir::ops::Axis;

use super::{
    Branch, Direct, cost,
    kernel::staged::{StagedKernel, StagedPlan},
};
use crate::{
    conv::{Case, Config, ConvAlgorithm, InputLayout, Operands},
    cost::Machine,
    gemm::{
        Panels, Split,
        paired::{PAIRED_ERROR, PairedPanels, QUAD},
    },
    ops::RowAffine,
    runtime::{AnyLayout, Kernel, NhwcView},
};

pub const PAIRED: AlgorithmId = AlgorithmId::variant(Family::Direct, "paired");

/// With fewer filters, or a shorter K, balancing the rows costs more than pairing saves.
const FEWEST_TO_PAIR: usize = 48;

const FLOATS: Direct = Direct { skips_padding: false };

#[derive(Clone, Copy, Debug)]
pub struct Staged {
    /// The K of a layer whose GEMM is the paired one.
    paired_k: Option<usize>,
    has_prologue: bool,
}

/// 61 filters have whole and partial vectors, and the widest panel. 270 channels make several slices.
pub fn self_check_cases() -> Vec<Case> {
    vec![Case::conv(&[PAIRED], [1, 270, 2, 3], [61, 270, 1, 1], false)]
}

impl Staged {
    /// The paired GEMM, for the layers that Winograd's tiles do not serve.
    pub fn paired(geometry: &Geometry) -> Option<Self> {
        let k = geometry.taps() * geometry.channels;
        let has_no_tile =
            |axis: &Axis| axis.kernel <= axis.stride || (axis.kernel, axis.stride) == (3, 2);
        let applies = geometry.groups == 1
            && !geometry.transposed
            && geometry.axes.iter().all(has_no_tile)
            && k.min(geometry.filters) >= FEWEST_TO_PAIR;
        applies.then_some(Self { paired_k: Some(k), has_prologue: false })
    }

    /// For a pointwise layer of one group.
    pub fn with_prologue(geometry: &Geometry, is_paired: bool) -> Self {
        Self { paired_k: is_paired.then_some(geometry.channels), has_prologue: true }
    }

    /// As [`ConvAlgorithm::build`], and each row of the input goes through `prologue` first.
    pub fn build_with(
        &self,
        config: &Config,
        operands: Operands,
        prologue: Option<RowAffine>,
    ) -> Box<dyn Kernel> {
        let Operands { input, weights, unpacked, output } = operands;
        let weights = weights.expect("it has a layout");
        let branch = Branch { panels: config.panels, weights, epilogue: output.floats() };
        let plan = StagedPlan::new(config, self.paired_k.is_some());
        Box::new(StagedKernel::new(plan, (NhwcView::new(input), prologue), branch, unpacked))
    }
}

impl ConvAlgorithm for Staged {
    fn id(&self, geometry: &Geometry) -> AlgorithmId {
        if self.paired_k.is_some() { PAIRED } else { FLOATS.id(geometry) }
    }

    fn weight_layout(&self, panels: Panels) -> Option<AnyLayout> {
        match self.paired_k {
            Some(k) => Some(Arc::new(PairedPanels::new(panels, k))),
            None => FLOATS.weight_layout(panels),
        }
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        cost::best_staged_split(machine, geometry, self.paired_k.is_some(), self.has_prologue)
    }

    fn scratch_bytes(&self, config: &Config) -> usize {
        StagedPlan::new(config, self.paired_k.is_some()).scratch_bytes()
    }

    fn build(&self, config: &Config, operands: Operands) -> Box<dyn Kernel> {
        self.build_with(config, operands, None)
    }

    fn gemm_rows(&self, geometry: &Geometry) -> Option<usize> {
        FLOATS.gemm_rows(geometry)
    }

    fn products(&self, geometry: &Geometry) -> f64 {
        // A pair takes one multiplication, and each filter's share of the row's own is a further one.
        let pairs = self.paired_k.map_or(0.0, |k| (k / QUAD) as f64 / k as f64);
        FLOATS.products(geometry) * (1.0 - pairs + pairs / geometry.filters as f64)
    }

    fn input_layout(&self, geometry: &Geometry) -> InputLayout {
        FLOATS.input_layout(geometry)
    }

    /// Balancing takes further passes.
    fn packing_cycles(&self) -> f64 {
        FLOATS.packing_cycles() * if self.paired_k.is_some() { 2.0 } else { 1.0 }
    }

    fn needs_unpacked(&self) -> bool {
        self.paired_k.is_some()
    }

    fn expected_error(&self, _: &Geometry) -> f64 {
        self.paired_k.map_or(0.0, |_| PAIRED_ERROR)
    }
}
