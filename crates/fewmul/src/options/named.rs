//! The options that are chosen by name.

use fewmul_compiler::AlgorithmId;
use strum::{Display, EnumString, IntoStaticStr, VariantNames};

use crate::Error;

/// Gives an enum the public side of its `strum` names, so that no caller needs that crate's traits.
macro_rules! named {
    ($name:ident, $what:literal) => {
        impl $name {
            /// Every name that [`FromStr`](std::str::FromStr) accepts.
            pub const NAMES: &[&str] = Self::VARIANTS;

            /// The name that the command and the Python package use.
            pub fn name(self) -> &'static str {
                self.into()
            }

            fn unknown(text: &str) -> Error {
                let names = Self::NAMES.join(", ");
                Error::Option(format!("unknown {} '{text}'; choose from {names}", $what))
            }
        }
    };
}

named!(Precision, "precision");
named!(Algorithm, "algorithm");
named!(Fusion, "fusion");

/// The number format that kernels compute in.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, IntoStaticStr, VariantNames,
)]
#[strum(serialize_all = "kebab-case", parse_err_ty = Error, parse_err_fn = Precision::unknown)]
#[non_exhaustive]
pub enum Precision {
    /// Single precision.
    #[default]
    Fp32,
    /// A GPU's matrix units multiply half precision. Transforms and sums stay in single precision.
    Fp16,
    /// The CPU multiplies in 16-bit fixed point wherever that is faster, with a scale for each block of a row or
    /// a filter. Tensors, transforms and the sums of blocks stay in single precision.
    Int16,
    /// NVIDIA's tensor cores multiply TF32, which has single precision's range and half precision's digits.
    /// Tensors and sums stay in single precision.
    Tf32,
}

/// The convolution algorithm. A layer that the choice does not apply to picks its own.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, IntoStaticStr, VariantNames,
)]
#[strum(serialize_all = "kebab-case", parse_err_ty = Error, parse_err_fn = Algorithm::unknown)]
#[non_exhaustive]
pub enum Algorithm {
    /// Whatever the cost model finds fastest, layer by layer.
    #[default]
    Auto,
    /// Never Winograd.
    Direct,
    /// Winograd, with the tile that the cost model finds fastest.
    Winograd,
    /// Winograd with two outputs on a side of a tile, as in F(2×2, 3×3).
    WinogradF2,
    /// Winograd with four outputs on a side of a tile.
    WinogradF4,
    /// Winograd with six outputs on a side of a tile.
    WinogradF6,
    /// On a GPU in fp16 or tf32: one kernel, which stores no transformed activations.
    WinogradFused,
    /// Fused Winograd with two outputs on a side.
    WinogradF2Fused,
    /// Fused Winograd with four outputs on a side.
    WinogradF4Fused,
    /// On a GPU: a kernel for each transform, and a batched GEMM between them.
    WinogradUnfused,
    /// Unfused Winograd with two outputs on a side.
    WinogradF2Unfused,
    /// Unfused Winograd with four outputs on a side.
    WinogradF4Unfused,
    /// On a GPU in fp32: one kernel, whose transforms trade values across lanes.
    WinogradF2Lanes,
    /// The kernel of `WinogradF2Lanes`, trading through shared memory.
    WinogradF2Shared,
    /// The kernel of `WinogradF2Lanes`, without trading.
    WinogradF2Private,
    /// On a GPU: binary layers count with the ordinary units, although there are bit MMAs.
    BinaryPopcount,
}

impl Algorithm {
    /// What the compiler is to prefer. Each flag but `auto` is the name of an algorithm or of its family.
    pub(crate) fn id(self) -> Option<AlgorithmId> {
        (self != Self::Auto)
            .then(|| self.name().parse().expect("the flags are names of algorithms"))
    }
}

impl Precision {
    /// The relative L2 error that one step may have against the reference.
    pub fn layer_tolerance(self) -> f64 {
        match self {
            Self::Fp32 => 2e-5,
            Self::Fp16 | Self::Tf32 => 5e-3,
            Self::Int16 => 1e-3,
        }
    }

    /// The relative L2 error that a network's output may have against the reference.
    pub fn network_tolerance(self) -> f64 {
        match self {
            Self::Fp32 => 1e-4,
            Self::Fp16 | Self::Int16 | Self::Tf32 => 1e-2,
        }
    }
}

/// How nodes are grouped into steps. Those other than the search are there to show what the search gains.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, IntoStaticStr, VariantNames,
)]
#[strum(serialize_all = "kebab-case", parse_err_ty = Error, parse_err_fn = Fusion::unknown)]
#[non_exhaustive]
pub enum Fusion {
    /// Fusions and algorithms are chosen together, for the least time of the whole graph.
    #[default]
    Search,
    /// The first node that is left takes its largest match, whatever that costs.
    Greedy,
    /// Each node is a step.
    None,
}
