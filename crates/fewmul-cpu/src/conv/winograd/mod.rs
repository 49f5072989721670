//! Winograd convolution on one or two axes, at any dilation.

mod cost;
mod int16;
mod kernel;
mod padding;
mod tile;
mod transform;
mod weights;

use std::sync::Arc;

use fewmul_compiler::{AlgorithmId, Alternative, Family, geometry::Geometry};

use self::{
    int16::{Int16Points, Int16Products},
    kernel::{WinogradKernel, WinogradPlan},
};
pub use self::{
    padding::{OUTSIDE, pixel_or_zeros},
    tile::Tile,
    transform::{Coefficients, MOST_POINTS},
    weights::TransformedPanels,
};
use super::{Algorithm, Config, Conv, ConvAlgorithm, Operands, case::Case, depthwise};
use crate::{
    cost::Machine,
    gemm::{Panels, Split},
    runtime::{Kernel, NhwcView, WeightLayout},
};

/// The expected error that a layer may have in fp32. It leaves a margin to the promised 2e-5.
const ERROR_BUDGET: f64 = 1.2e-5;

const INT16: AlgorithmId = AlgorithmId::variant(Family::Winograd, "int16");

#[derive(Debug)]
struct Winograd {
    tile: Tile,
    /// Without this, the products are in fp32.
    int16: Option<Int16Products>,
}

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
        let mut add = |is_int16: bool, products: Result<_, f64>| match products {
            Ok(int16) => all.push(Arc::new(Winograd { tile, int16 })),
            Err(error) => {
                let reason = format!("its rounding error would be about {error:.1e}");
                declined.push(Alternative::new(id_of(&tile, is_int16), reason));
            }
        };
        let error = tile.expected_error(geometry.channels);
        add(false, if error > ERROR_BUDGET { Err(error) } else { Ok(None) });
        if let Some(int16) = conv.int16.clone() {
            add(true, Int16Products::new(int16, geometry, &tile).map(Some));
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

/// As [`self_check_cases`], in 16 bits. F(4,3) cuts 161 channels into two blocks.
pub fn int16_self_check_cases() -> Vec<Case> {
    let [f2, f4] = [2, 4].map(|side| INT16.with_tile([side; 2]));
    vec![
        Case::conv(&[f2, f4], [1, 18, 5, 7], [61, 18, 3, 3], true),
        Case::conv(&[f4], [1, 161, 4, 4], [2, 161, 3, 3], false),
    ]
}

fn id_of(tile: &Tile, is_int16: bool) -> AlgorithmId {
    let outputs = match [1, 2].map(|axis| tile.sides[axis].outputs()) {
        // A tile on one axis is named after that alone.
        [1, outputs] | [outputs, 1] => [outputs; 2],
        outputs => outputs,
    };
    if is_int16 { INT16 } else { Family::Winograd.into() }.with_tile(outputs)
}

impl Winograd {
    fn plan(&self, config: &Config) -> WinogradPlan {
        WinogradPlan::new(config, self.tile, self.int16.clone())
    }
}

impl ConvAlgorithm for Winograd {
    fn id(&self, _: &Geometry) -> AlgorithmId {
        id_of(&self.tile, self.is_int16())
    }

    fn weight_layout(&self, panels: Panels) -> Option<Arc<dyn WeightLayout>> {
        Some(match &self.int16 {
            Some(int16) => {
                Arc::new(Int16Points { layout: Arc::clone(&int16.layout), tile: self.tile })
            }
            None => Arc::new(TransformedPanels { panels, tile: self.tile }),
        })
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        cost::best_split(machine, geometry, self)
    }

    fn scratch_bytes(&self, config: &Config) -> usize {
        self.plan(config).scratch_bytes()
    }

    fn build(&self, config: &Config, operands: Operands) -> Box<dyn Kernel> {
        let Operands { input, weights, unpacked, output } = operands;
        let (weights, unpacked) = weights.zip(unpacked).expect("it has a layout and a tile");
        let plan = self.plan(config);
        Box::new(WinogradKernel::new(
            plan,
            NhwcView::new(input),
            weights,
            unpacked,
            output.floats(),
        ))
    }

    fn gemm_rows(&self, geometry: &Geometry) -> Option<usize> {
        Some(self.tile.count(geometry))
    }

    fn products(&self, geometry: &Geometry) -> f64 {
        self.tile.products(geometry)
    }

    fn tile(&self) -> Option<Tile> {
        Some(self.tile)
    }

    fn is_int16(&self) -> bool {
        self.int16.is_some()
    }

    fn expected_error(&self, geometry: &Geometry) -> f64 {
        self.int16
            .as_ref()
            .map_or_else(|| self.tile.expected_error(geometry.channels), |own| own.error)
    }

    fn can_pool(&self, geometry: &Geometry) -> bool {
        WinogradPlan::can_pool(geometry, &self.tile)
    }
}
