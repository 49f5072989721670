//! Winograd convolution on one or two axes, at any dilation.

mod cost;
mod kernel;
mod padding;
mod tile;
mod transform;
mod unpacked;
mod weights;

use std::sync::Arc;

use fewmul_compiler::{AlgorithmId, Alternative, Family, geometry::Geometry};

use self::kernel::{WinogradKernel, WinogradPlan};
pub use self::{
    padding::{OUTSIDE, pixel_or_zeros},
    tile::Tile,
    transform::{Coefficients, MOST_POINTS},
    unpacked::{Unpacked, UnpackedWeights},
    weights::TransformedPanels,
};
use super::{Algorithm, Config, Conv, ConvAlgorithm, Operands, case::Case, depthwise};
use crate::{
    cost::Machine,
    gemm::{Panels, Split},
    runtime::{Kernel, NhwcView, WeightLayout},
};

/// The expected error that a layer may have. It leaves a margin to the promised 2e-5.
const ERROR_BUDGET: f64 = 1.2e-5;

#[derive(Debug)]
struct Winograd(Tile);

/// One for each tile that applies and is accurate enough.
pub fn candidates(conv: &Conv, declined: &mut Vec<Alternative>) -> Vec<Algorithm> {
    let (geometry, mut all) = (&conv.geometry, Vec::<Algorithm>::new());
    if geometry.transposed || geometry.taps() == 1 || depthwise::applies(conv) {
        return all;
    }
    let tiles = Tile::all(geometry);
    if let Some(reason) = decline_reason(geometry, &tiles) {
        declined.push(Alternative::new(Family::Winograd, reason));
        return all;
    }
    for tile in tiles {
        match tile.expected_error(geometry.channels) {
            error if error > ERROR_BUDGET => {
                let reason = format!("its rounding error would be about {error:.1e}");
                declined.push(Alternative::new(Winograd(tile).id(geometry), reason));
            }
            _ => all.push(Arc::new(Winograd(tile))),
        }
    }
    all
}

/// Why no Winograd kernel applies to a layer that has these tiles.
fn decline_reason(geometry: &Geometry, tiles: &[Tile]) -> Option<&'static str> {
    let Some(tile) = tiles.first() else {
        return Some("neighbouring outputs share no inputs along the last two axes");
    };
    if geometry.groups > 1 && tile.subfilters() > 1 {
        return Some("with groups, it needs a stride of 1 and a short filter on two axes at most");
    }
    let mut sides = tile.sides.iter().zip(&geometry.axes);
    let has_short_phases = sides.any(|(side, axis)| side.taps == 2 && axis.stride > 1);
    has_short_phases.then_some("the phases of its stride have two taps, which is too few to gain")
}

/// 61 filters have whole and partial vectors, and the widest panel.
pub fn self_check_cases() -> Vec<Case> {
    let tiles = [2, 4, 6].map(|side| AlgorithmId::new(Family::Winograd).with_tile([side; 2]));
    let case = |tiles, weights, pools| Case::conv(tiles, [1, 18, 5, 7], weights, pools);
    vec![
        case(&tiles, [61, 18, 3, 3], true),
        case(&tiles, [2, 18, 1, 3], false),
        case(&tiles[..2], [2, 18, 5, 5], false),
    ]
}

impl ConvAlgorithm for Winograd {
    fn id(&self, _: &Geometry) -> AlgorithmId {
        let tile = match [1, 2].map(|axis| self.0.sides[axis].outputs()) {
            // A tile on one axis is named after that alone.
            [1, outputs] | [outputs, 1] => [outputs; 2],
            outputs => outputs,
        };
        AlgorithmId::new(Family::Winograd).with_tile(tile)
    }

    fn weight_layout(&self, panels: Panels) -> Option<Arc<dyn WeightLayout>> {
        Some(Arc::new(TransformedPanels { panels, tile: self.0 }))
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        cost::best_split(machine, geometry, &self.0)
    }

    fn scratch_bytes(&self, config: &Config) -> usize {
        WinogradPlan::new(config, self.0).scratch_bytes()
    }

    fn build(&self, config: &Config, operands: Operands) -> Box<dyn Kernel> {
        let Operands { input, weights, unpacked, output } = operands;
        let (weights, unpacked) = weights.zip(unpacked).expect("it has a layout and a tile");
        let plan = WinogradPlan::new(config, self.0);
        Box::new(WinogradKernel::new(
            plan,
            NhwcView::new(input),
            weights,
            unpacked,
            output.floats(),
        ))
    }

    fn gemm_rows(&self, geometry: &Geometry) -> Option<usize> {
        Some(self.0.count(geometry))
    }

    fn products(&self, geometry: &Geometry) -> f64 {
        self.0.products(geometry)
    }

    fn tile(&self) -> Option<Tile> {
        Some(self.0)
    }

    fn can_pool(&self, geometry: &Geometry) -> bool {
        WinogradPlan::can_pool(geometry, &self.0)
    }
}
