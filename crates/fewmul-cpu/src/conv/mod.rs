//! The algorithms for convolutions, matrix products and pooling.
//!
//! Each folder has all of one algorithm: when it applies, what it costs, how its weights are packed, its
//! kernel and its self-check cases. Those on floats, and those in [`int8`], implement [`ConvAlgorithm`], which gives them fused
//! epilogues, depth-first tiling, tuning and training. [`binary`] reads bits, and so plans its own steps.

pub mod binary;
mod case;
pub mod int8;
mod layer;
mod select;
pub mod step;
mod unpacked;

use std::{fmt::Debug, sync::Arc};

use fewmul_compiler::{AlgorithmId, Alternative, geometry::Geometry, view::View};

pub use self::{
    case::Case,
    layer::Layer,
    select::{Viable, viable},
    stem::{Stem, StemKernel, StemPlan, Target as StemTarget},
    unpacked::{Unpacked, UnpackedWeights},
    winograd::Tile,
};
use crate::{
    cost::Machine,
    epilogue::LayerOutput,
    gemm::{Panels, Split, int16::Int16},
    runtime::{AnyLayout, Kernel},
};

/// Declares a module for each algorithm on floats, and asks them in this order. Each has the functions
/// `candidates` and `self_check_cases`. `cargo fmt` does not look into macros, so `scripts/test lint`
/// names these folders to rustfmt itself.
macro_rules! algorithms {
    ($($folder:ident,)*) => {
        $(pub mod $folder;)*

        /// The algorithms that apply to `conv`. Those that a user might expect, and that do not, are
        /// added to `declined`.
        pub fn candidates(conv: &Conv, declined: &mut Declined) -> Vec<Algorithm> {
            [$($folder::candidates(conv, declined)),*].concat()
        }

        /// Small problems that together reach every algorithm's kernels.
        pub fn self_check_cases() -> Vec<Case> {
            [$($folder::self_check_cases(),)* binary::self_check_cases()].into_iter().flatten().collect()
        }
    };
}

algorithms! {
    depthwise,
    direct,
    patch,
    stem,
    winograd,
}

/// As [`self_check_cases`], for the algorithms in 16-bit fixed point.
pub fn int16_self_check_cases() -> Vec<Case> {
    direct::int16::self_check_cases()
        .into_iter()
        .chain(winograd::int16_self_check_cases())
        .collect()
}

/// A convolution, a transposed one or a matrix product, for which algorithms are sought.
pub struct Conv<'a> {
    /// Its `axes` are always depth, height and width, so a 2-D layer's first is `Axis::UNIT`.
    pub geometry: Geometry,
    /// The axes of its output tensor: 4 for a 2-D convolution, or for a product with two batch axes.
    pub rank: usize,
    /// The floats in a vector.
    pub lanes: usize,
    /// Scans the weights for NaN and infinity, or gives `None` if they are not constant. A kernel that
    /// leaves out the padding would hide that its zeros, times such a weight, are NaN.
    pub is_finite: &'a dyn Fn() -> Option<bool>,
    /// What it needs to multiply in 16-bit fixed point, if the user has asked for that and the weights allow it.
    pub int16: Option<Int16>,
}

/// An algorithm that applies to a layer, with its parameters for that layer.
pub trait ConvAlgorithm: Debug + Send + Sync {
    /// What reports and compiled files know it by. No other algorithm for the layer may have the same.
    fn id(&self, geometry: &Geometry) -> AlgorithmId;

    /// How its weights are packed. Only pooling has none.
    fn weight_layout(&self, panels: Panels) -> Option<AnyLayout>;

    /// The best way to share out its work, and the seconds that it then takes. The caller adds the time
    /// for reading and writing the feature maps. Without [`Self::gemm_rows`], the split is
    /// `Split { groups: tasks, parts: 1 }`, and the seconds are usually [`Machine::join`] plus one
    /// thread's time for all the work times [`Machine::busiest_share`].
    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64);

    /// What its kernel's [`Kernel::scratch_bytes`] will be. The search needs that before there is a kernel.
    fn scratch_bytes(&self, config: &Config) -> usize;

    /// Makes its kernel. A depth-first chain calls this for parts of the layer: a few rows of one image,
    /// with less padding above and below.
    fn build(&self, config: &Config, operands: Operands) -> Box<dyn Kernel>;

    /// The rows (M) of its GEMM, if its kernel follows any [`Split`] of them. Tuning then tries several.
    fn gemm_rows(&self, _geometry: &Geometry) -> Option<usize> {
        None
    }

    /// Its multiply-adds for each pair of an input channel and a filter.
    fn products(&self, geometry: &Geometry) -> f64 {
        direct_products(geometry)
    }

    /// How its kernel needs the input.
    fn input_layout(&self, _geometry: &Geometry) -> InputLayout {
        InputLayout::Nhwc
    }

    /// Its Winograd tile, if it has one that rounds.
    fn tile(&self) -> Option<Tile> {
        None
    }

    /// Whether it multiplies in 16-bit fixed point.
    fn is_int16(&self) -> bool {
        false
    }

    /// The cycles to pack one element of its weights.
    fn packing_cycles(&self) -> f64 {
        // An element in 16 bits has two weights, which are scaled too.
        if self.is_int16() { 8.0 } else { 2.0 }
    }

    /// Whether its kernel computes some outputs from the weights as the model has them.
    fn needs_unpacked(&self) -> bool {
        self.tile().is_some() || self.is_int16()
    }

    /// The relative L2 error that it adds to that of a direct sum in fp32.
    fn expected_error(&self, geometry: &Geometry) -> f64 {
        self.tile().map_or(0.0, |tile| tile.expected_error(geometry.channels))
    }

    /// Without a [tile](Self::tile), how many rows of outputs it computes together. Strips have multiples of that.
    fn block_rows(&self, _geometry: &Geometry) -> usize {
        1
    }

    /// Whether its kernel can store the maximum of each 2×2 block of outputs, if [`Config::pools`] says so.
    /// Otherwise a pooling is a layer of its own.
    fn can_pool(&self, _geometry: &Geometry) -> bool {
        false
    }
}

pub type Algorithm = Arc<dyn ConvAlgorithm>;
/// The algorithms that a layer does not get, each with the reason.
pub type Declined = Vec<Alternative>;

/// The windows of a layer times their taps, including those in the padding.
pub fn direct_products(geometry: &Geometry) -> f64 {
    let windows =
        if geometry.transposed { geometry.input_pixels() } else { geometry.output_pixels() };
    windows as f64 * geometry.taps() as f64
}

impl dyn ConvAlgorithm {
    /// The multiply-adds that it performs, not counting those in lanes that have no channel.
    pub fn multiplications(&self, geometry: &Geometry) -> f64 {
        self.products(geometry) * (geometry.groups * geometry.channels * geometry.filters) as f64
    }

    /// The layout of a layer's weights on this machine.
    pub fn layout_on(&self, machine: &Machine, geometry: &Geometry) -> Option<AnyLayout> {
        self.weight_layout(Panels::new(geometry.filters, machine.registers))
    }

    /// The size of a layer's packed weights.
    pub fn weight_bytes(&self, machine: &Machine, geometry: &Geometry) -> usize {
        self.layout_on(machine, geometry).map_or(0, |layout| layout.bytes(geometry))
    }

    /// Seconds to pack a layer's weights.
    pub fn packing_seconds(&self, machine: &Machine, geometry: &Geometry) -> f64 {
        let elements =
            self.layout_on(machine, geometry).map_or(0, |own| own.size(geometry.filter_shape()).1);
        elements as f64 * machine.cycle() * self.packing_cycles() / machine.threads as f64
    }

    /// The tasks that the threads share.
    pub fn tasks(&self, Config { geometry, panels, split, .. }: &Config) -> usize {
        let each = geometry.phases() * geometry.groups * panels.count;
        split.groups * self.gemm_rows(geometry).map_or(1, |_| each)
    }
}

/// A layer as its kernel is built, apart from the operands.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub geometry: Geometry,
    /// How the filters of one group are cut for the GEMM.
    pub panels: Panels,
    pub split: Split,
    /// Whether each 2×2 block of outputs is stored as its maximum.
    pub pools: bool,
}

impl Config {
    pub fn new(machine: &Machine, geometry: &Geometry, split: Split, pools: bool) -> Self {
        let panels = Panels::new(geometry.filters, machine.registers);
        Self { geometry: *geometry, panels, split, pools }
    }
}

/// What a kernel needs of its input. Lowering copies one that is otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputLayout {
    /// Any strides that are not negative.
    Strided,
    /// NHWC, with any distance from one pixel to the next. `NhwcView` has that stride.
    Nhwc,
    /// NHWC without gaps.
    DenseNhwc,
}

/// The tensors of a layer's kernel.
pub struct Operands {
    /// `[N, C, ...]`, in the algorithm's [`InputLayout`].
    pub input: View,
    /// Flat, in the algorithm's [`ConvAlgorithm::weight_layout`].
    pub weights: Option<View>,
    /// For an algorithm that [needs them](ConvAlgorithm::needs_unpacked), the weights as the model has them.
    pub unpacked: Option<Unpacked>,
    /// The epilogue and the result.
    pub output: LayerOutput,
}
