//! Direct convolution as a GEMM: indirect, or straight on the pixels for 1×1 and dense layers.

pub mod cost;
pub mod int16;
mod kernel;
mod staged;

use std::sync::Arc;

use fewmul_compiler::{AlgorithmId, Alternative, Family, geometry::Geometry};

use self::int16::Int16Direct;
pub use self::{
    kernel::{Branch, DirectKernel, DirectPlan, MOST_BRANCHES, merges_taps},
    staged::{PAIRED, Staged},
};
use super::{
    Algorithm, Config, Conv, ConvAlgorithm, InputLayout, Operands, case::Case, depthwise,
    direct_products, stem,
};
use crate::{
    cost::Machine,
    gemm::{Panels, Split, pack::PackedPanels},
    runtime::{Kernel, NhwcView, WeightLayout},
};

const INDIRECT: AlgorithmId = AlgorithmId::new(Family::Direct);
pub const ONE_BY_ONE: AlgorithmId = AlgorithmId::variant(Family::Direct, "1x1");
const TRANSPOSED: AlgorithmId = AlgorithmId::variant(Family::Direct, "transposed");

/// With fewer of its taps inside the feature map, a layer looks out for those in the padding.
const MOSTLY_INSIDE: f64 = 0.85;

#[derive(Debug)]
pub struct Direct {
    /// Whether a block leaves out the taps that lie in the padding for all its rows.
    pub skips_padding: bool,
}

/// It runs any layer, but is no candidate where a specialised direct kernel is always faster.
pub fn candidates(conv: &Conv, _: &mut Vec<Alternative>) -> Vec<Algorithm> {
    let geometry = &conv.geometry;
    if depthwise::applies(conv) || stem::applies(conv) {
        return Vec::new();
    }
    let skips_padding = !geometry.transposed
        && geometry.taps() > 1
        && !merges_taps(geometry)
        && geometry.share_inside() < MOSTLY_INSIDE
        && (conv.is_finite)() == Some(true);
    let in_int16 =
        conv.int16.clone().map(|own| Arc::new(Int16Direct::new(own, geometry)) as Algorithm);
    [Arc::new(Direct { skips_padding }) as Algorithm].into_iter().chain(in_int16).collect()
}

/// 61 filters have whole and partial vectors, and the widest panel.
pub fn self_check_cases() -> Vec<Case> {
    let case = |id, weights| Case::conv(&[id], [1, 18, 3, 7], weights, false);
    let own = [
        case(INDIRECT, [61, 18, 1, 3]),
        case(INDIRECT, [2, 18, 5, 5]),
        case(ONE_BY_ONE, [61, 18, 1, 1]),
    ];
    own.into_iter().chain(staged::self_check_cases()).collect()
}

impl Direct {
    fn plan(&self, config: &Config) -> DirectPlan {
        DirectPlan::new(config.geometry, config.panels.widest(), config.split, self.skips_padding)
    }
}

impl ConvAlgorithm for Direct {
    fn id(&self, geometry: &Geometry) -> AlgorithmId {
        match geometry.taps() {
            _ if geometry.transposed => TRANSPOSED,
            1 => ONE_BY_ONE,
            _ => INDIRECT,
        }
    }

    fn weight_layout(&self, panels: Panels) -> Option<Arc<dyn WeightLayout>> {
        Some(Arc::new(PackedPanels(panels)))
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        let panels = Panels::new(geometry.filters, machine.registers);
        cost::best_split(machine, geometry, &[panels], self.skips_padding)
    }

    fn scratch_bytes(&self, config: &Config) -> usize {
        self.plan(config).scratch_bytes
    }

    fn build(&self, config: &Config, operands: Operands) -> Box<dyn Kernel> {
        let Operands { input, weights, output, .. } = operands;
        let epilogue = output.floats();
        let branch =
            Branch { panels: config.panels, weights: weights.expect("it has a layout"), epilogue };
        Box::new(DirectKernel::new(self.plan(config), NhwcView::new(input), vec![branch]))
    }

    fn gemm_rows(&self, geometry: &Geometry) -> Option<usize> {
        Some(geometry.output_pixels().div_ceil(geometry.phases()))
    }

    fn products(&self, geometry: &Geometry) -> f64 {
        direct_products(geometry) * if self.skips_padding { geometry.share_inside() } else { 1.0 }
    }

    fn input_layout(&self, geometry: &Geometry) -> InputLayout {
        if merges_taps(geometry) { InputLayout::DenseNhwc } else { InputLayout::Nhwc }
    }
}
