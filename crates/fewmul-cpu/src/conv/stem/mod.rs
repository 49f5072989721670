//! Stem convolutions: 2-D layers with up to four input channels, which are read in any layout.

mod kernel;

use std::sync::Arc;

use fewmul_compiler::{AlgorithmId, Alternative, Family, geometry::Geometry};

pub use self::kernel::{StemKernel, StemPlan, Target};
use super::{
    Algorithm, Case, Config, Conv, ConvAlgorithm, InputLayout, Operands, Tile, direct_products,
    winograd::TransformedPanels,
};
use crate::{
    cost::Machine,
    gemm::{Panels, Split, pack::PackedPanels},
    runtime::{Kernel, WeightLayout},
};

const DIRECT: AlgorithmId = AlgorithmId::variant(Family::Direct, "planar");
const WINOGRAD: AlgorithmId = AlgorithmId::variant(Family::Winograd, "planar");

#[derive(Debug)]
pub struct Stem {
    /// With a tile, Winograd's transform runs down the columns.
    pub tile: Option<Tile>,
}

pub fn applies(conv: &Conv) -> bool {
    conv.rank == 4 && StemPlan::suits(&conv.geometry)
}

pub fn candidates(conv: &Conv, _: &mut Vec<Alternative>) -> Vec<Algorithm> {
    let tiles = [None].into_iter().chain(Tile::column(&conv.geometry).map(Some));
    tiles.filter(|_| applies(conv)).map(|tile| Arc::new(Stem { tile }) as Algorithm).collect()
}

pub fn self_check_cases() -> Vec<Case> {
    vec![Case::conv(&[DIRECT, WINOGRAD], [1, 3, 10, 21], [20, 3, 3, 3], false)]
}

impl ConvAlgorithm for Stem {
    fn id(&self, _: &Geometry) -> AlgorithmId {
        if self.tile.is_some() { WINOGRAD } else { DIRECT }
    }

    fn weight_layout(&self, panels: Panels) -> Option<Arc<dyn WeightLayout>> {
        Some(match self.tile {
            Some(tile) => Arc::new(TransformedPanels { panels, tile }),
            None => Arc::new(PackedPanels(panels)),
        })
    }

    fn estimate(&self, machine: &Machine, geometry: &Geometry) -> (Split, f64) {
        let (panels, lanes) =
            (Panels::new(geometry.filters, machine.registers), machine.registers.lanes);
        let (sums, taps) = match self.tile {
            Some(tile) => (tile.count(geometry) * tile.points(), tile.subfilters()),
            None => (geometry.output_pixels(), geometry.taps()),
        };
        let vectors = (sums * panels.padded() / lanes) as f64;
        // With one vector of filters, each product waits for a load.
        let slowdown = if panels.widest() == lanes { 1.7 } else { 1.1 };
        let finishing =
            machine.constants.stem_cycles[usize::from(self.tile.is_some())] * machine.cycle();
        let each =
            slowdown * (taps * geometry.channels) as f64 * machine.multiply_add() + finishing;
        let tasks = StemPlan::new(*geometry, self.tile).tasks();
        let seconds = machine.join() + vectors * each * machine.busiest_share(tasks);
        (Split { groups: tasks, parts: 1 }, seconds)
    }

    fn scratch_bytes(&self, config: &Config) -> usize {
        StemPlan::new(config.geometry, self.tile).scratch_bytes(config.panels)
    }

    fn build(&self, config: &Config, operands: Operands) -> Box<dyn Kernel> {
        let Operands { input, weights, unpacked, output } = operands;
        let plan = StemPlan::new(config.geometry, self.tile);
        let weights = (weights.expect("it has a layout"), unpacked);
        Box::new(StemKernel::new(
            plan,
            config.panels,
            input,
            weights,
            Target::Floats(output.floats()),
        ))
    }

    fn products(&self, geometry: &Geometry) -> f64 {
        self.tile.map_or_else(|| direct_products(geometry), |tile| tile.products(geometry))
    }

    fn input_layout(&self, _: &Geometry) -> InputLayout {
        InputLayout::Strided
    }

    fn tile(&self) -> Option<Tile> {
        self.tile
    }
}
