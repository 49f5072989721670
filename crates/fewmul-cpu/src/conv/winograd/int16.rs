//! What a Winograd layer has of its own in 16-bit fixed point: its blocks, its error and its weights.
//!
//! The transforms stay in fp32, and only the products between them are in 16 bits. Each point has its own scales.

#![allow(unsafe_code)]

use std::sync::Arc;

use fewmul_compiler::{geometry::Geometry, view::View};
use fewmul_ir::DType;
use fewmul_winograd::guard::into_gains;

use super::{tile::Tile, weights::transform_filters};
use crate::{
    gemm::{
        Panels, Run,
        int16::{Block, Int16, Int16Panels, MAX_BLOCK, expected_error},
        pack::Strides,
    },
    isa::{IntegerIsa, LINE, with_simd},
    runtime::{Frame, Kernel, WeightLayout, assert_flat},
};

/// The expected error that a layer may have. It leaves a margin to the promised 1e-3.
const ERROR_BUDGET: f64 = 6.5e-4;

/// The limits on a block's length to try. Shorter blocks are more accurate, but below these they cost more to scale
/// than a larger tile saves.
const BLOCK_LIMITS: [usize; 3] = [MAX_BLOCK, MAX_BLOCK / 2, MAX_BLOCK / 4];

/// A layer's products in 16 bits.
#[derive(Clone, Debug)]
pub struct Int16Products {
    pub isa: IntegerIsa,
    pub layout: Arc<Int16Panels>,
    /// The layer's expected relative error.
    pub error: f64,
}

impl Int16Products {
    /// Takes the longest blocks that are accurate enough. If there are none, it gives the error of the shortest.
    pub fn new(
        Int16 { isa, balance }: Int16,
        geometry: &Geometry,
        tile: &Tile,
    ) -> Result<Self, f64> {
        let k = geometry.channels * tile.subfilters();
        let options = BLOCK_LIMITS.map(|limit| {
            // A block starts at a whole vector of pairs.
            let length = k.div_ceil(k.div_ceil(limit)).next_multiple_of(2 * LINE).min(k);
            (length, tile.growth().sqrt() * expected_error(length))
        });
        let [.., (_, least_error)] = options;
        let (length, error) =
            options.into_iter().find(|&(_, error)| error <= ERROR_BUDGET).ok_or(least_error)?;
        let registers = isa.isa().registers();
        let run = |start| Run { tap: 0, start, weight_row: start, kc: length.min(k - start) };
        let layout = Int16Panels {
            panels: Panels::new(geometry.filters, registers),
            matrices: tile.points(),
            blocks: (0..k)
                .step_by(length)
                .map(|start| Block::new(vec![run(start)], registers))
                .collect(),
            repeats: tile.subfilters(),
            balance,
        };
        Ok(Self { isa, layout: Arc::new(layout), error })
    }
}

/// The transformed filters in [`Int16Panels`]. The guard's gains follow as `[group][channel]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Int16Points {
    pub layout: Arc<Int16Panels>,
    pub tile: Tile,
}

impl WeightLayout for Int16Points {
    fn size(&self, shape @ [groups, _, channels, _]: [usize; 4]) -> (DType, usize) {
        (DType::F32, self.layout.lanes(shape) + groups * channels)
    }

    fn packer(&self, source: &View, target: &View) -> Box<dyn Kernel> {
        assert_eq!(source.shape[3], self.tile.sides.iter().map(|side| side.kernel).product());
        assert_flat(target, self.size(std::array::from_fn(|i| source.shape[i])).1);
        Box::new(Pack { points: self.clone(), views: [source.clone(), target.clone()] })
    }

    fn is_for_large_inputs(&self) -> bool {
        self.tile.is_large()
    }
}

struct Pack {
    points: Int16Points,
    /// The source and the target.
    views: [View; 2],
}

impl Kernel for Pack {
    fn views(&self) -> Vec<&View> {
        self.views.iter().collect()
    }

    fn run(&self, frame: &Frame) {
        let (Int16Points { layout, tile }, [source, target]) = (&self.points, &self.views);
        let (isa, strides, rows) =
            (frame.isa, Strides::of(source), tile.points() * tile.subfilters());
        layout.pack(frame, [source, target], rows, |task| {
            // SAFETY: the task lies within the source, and its target has a row for each point and subfilter.
            with_simd!(isa, simd => unsafe { transform_filters(simd, tile, strides, task, None) })
        });
        // The guard weighs the channels as the quantisation does.
        let mut gains = Vec::from_iter(layout.balance.iter().map(|factor| factor * factor));
        gains.chunks_mut(source.shape[2]).for_each(into_gains);
        let start = frame.write::<f32>(target).at(target.shape[0] - gains.len());
        // SAFETY: `packer` has asserted that the gains end the target, and no task is running.
        unsafe { start.copy_from(gains.as_ptr(), gains.len()) };
    }
}
