//! Direct convolution in 16-bit fixed point, for every layer that the fp32 GEMM takes.

use std::sync::Arc;

use fewmul_compiler::{AlgorithmId, Family, geometry::Geometry, view::View};
use fewmul_ir::DType;

use super::{
    Branch, Direct, cost,
    kernel::int16::{Int16Kernel, Int16Plan, layout},
};
use crate::{
    conv::{Case, Config, ConvAlgorithm, InputLayout, Operands},
    cost::Machine,
    gemm::{
        Panels, Split,
        int16::{Int16, Int16Panels, MAX_BLOCK, expected_error},
    },
    isa::IntegerIsa,
    runtime::{AnyLayout, Frame, Kernel, NhwcView, WeightLayout},
};

const INDIRECT: AlgorithmId = AlgorithmId::variant(Family::Direct, "int16");
pub const ONE_BY_ONE: AlgorithmId = AlgorithmId::variant(Family::Direct, "1x1-int16");
const TRANSPOSED: AlgorithmId = AlgorithmId::variant(Family::Direct, "transposed-int16");

#[derive(Debug)]
pub struct Int16Direct {
    isa: IntegerIsa,
    /// The same layer in fp32, for what does not depend on the format.
    floats: Direct,
    layout: Arc<Int16Panels>,
}

impl Int16Direct {
    pub fn new(Int16 { isa, balance }: Int16, geometry: &Geometry) -> Self {
        // The micro-kernel leaves out a block that is zero in all its rows. A tap of many channels has blocks of its
        // own, so the costs can count on that for the padding.
        let skips_padding = !geometry.transposed && 2 * geometry.channels > MAX_BLOCK;
        Self {
            isa,
            floats: Direct { skips_padding },
            layout: Arc::new(layout(geometry, isa.isa().registers(), balance)),
        }
    }
}

/// 61 filters have whole and partial vectors, and the widest panel. 33 channels of 9 taps make two blocks.
pub fn self_check_cases() -> Vec<Case> {
    vec![
        Case::conv(&[INDIRECT], [1, 33, 3, 3], [20, 33, 3, 3], false),
        Case::conv(&[ONE_BY_ONE], [1, 18, 3, 7], [61, 18, 1, 1], false),
    ]
}

impl ConvAlgorithm for Int16Direct {
    fn id(&self, geometry: &Geometry) -> AlgorithmId {
        match geometry.taps() {
            _ if geometry.transposed => TRANSPOSED,
            1 => ONE_BY_ONE,
            _ => INDIRECT,
        }
    }

    fn weight_layout(&self, _: Panels) -> Option<AnyLayout> {
        Some(Arc::new(Int16Taps(Arc::clone(&self.layout))))
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        cost::best_int16_split(
            (machine, self.isa),
            geometry,
            &self.layout,
            self.floats.skips_padding,
        )
    }

    fn scratch_bytes(&self, config: &Config) -> usize {
        Int16Plan::new(config, &self.layout).scratch_bytes()
    }

    fn build(&self, config: &Config, operands: Operands) -> Box<dyn Kernel> {
        let Operands { input, weights, unpacked, output } = operands;
        let (weights, unpacked) = weights.zip(unpacked).expect("it has a layout, and is in int16");
        let branch = Branch { panels: config.panels, weights, epilogue: output.floats() };
        let plan = Int16Plan::new(config, &self.layout);
        Box::new(Int16Kernel::new(self.isa, plan, NhwcView::new(input), branch, unpacked))
    }

    fn gemm_rows(&self, geometry: &Geometry) -> Option<usize> {
        self.floats.gemm_rows(geometry)
    }

    fn products(&self, geometry: &Geometry) -> f64 {
        self.floats.products(geometry)
    }

    fn input_layout(&self, geometry: &Geometry) -> InputLayout {
        self.floats.input_layout(geometry)
    }

    fn is_int16(&self) -> bool {
        true
    }

    fn expected_error(&self, geometry: &Geometry) -> f64 {
        expected_error(MAX_BLOCK.min(geometry.taps() * geometry.channels))
    }
}

/// The taps as they are, in [`Int16Panels`].
#[derive(Debug, PartialEq)]
struct Int16Taps(Arc<Int16Panels>);

impl WeightLayout for Int16Taps {
    fn size(&self, shape: [usize; 4]) -> (DType, usize) {
        (DType::F32, self.0.lanes(shape))
    }

    fn packer(&self, source: &View, target: &View) -> Box<dyn Kernel> {
        Box::new(Pack { layout: Arc::clone(&self.0), views: [source.clone(), target.clone()] })
    }
}

struct Pack {
    layout: Arc<Int16Panels>,
    /// The source and the target.
    views: [View; 2],
}

impl Kernel for Pack {
    fn views(&self) -> Vec<&View> {
        self.views.iter().collect()
    }

    fn run(&self, frame: &Frame) {
        self.layout.pack_taps(frame, self.views.each_ref());
    }
}
