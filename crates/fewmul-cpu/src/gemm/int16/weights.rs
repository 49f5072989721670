//! Packs weights in 16-bit fixed point.

use fewmul_compiler::view::View;
use fewmul_macros::simd;

use super::{Balance, Block, SCALE_SHIFT, WEIGHT_NORM, source::PanelSource};
use crate::{
    gemm::{
        Lane, Panels,
        pack::{PackTask, copy_taps},
    },
    isa::{Floats, Simd, Vector, with_simd},
    runtime::Frame,
};

/// Weights as `[group][panel][matrix][block][lane][filter]`. The factors that balance the inputs follow as
/// `[group][repeat][channel]`. A scale or a pair of weights is as wide as a float, so they lie in a buffer of those.
#[derive(Clone, Debug, PartialEq)]
pub struct Int16Panels {
    pub panels: Panels,
    /// One, or one for each point of a Winograd tile.
    pub matrices: usize,
    /// The blocks of each matrix. A run's `weight_row` is its place in the matrix's floats.
    pub blocks: Vec<Block>,
    /// How many times a tap's inputs go through the channels.
    pub repeats: usize,
    pub balance: Balance,
}

impl Int16Panels {
    /// The lanes of one filter.
    pub fn filter_lanes(&self) -> usize {
        self.matrices * self.blocks.iter().map(Block::filter_lanes).sum::<usize>()
    }

    /// Where the panels of so many groups end, and the balance starts.
    pub fn panels_end(&self, groups: usize) -> usize {
        groups * self.panels.padded() * self.filter_lanes()
    }

    /// The lanes of the panels and the balance, for weights of this `[group, filter, channel, tap]`.
    pub fn lanes(&self, [groups, _, channels, _]: [usize; 4]) -> usize {
        self.panels_end(groups) + groups * self.repeats * channels
    }

    /// Packs `source`, which is `[group, filter, channel, tap]`, into the start of the flat `target`.
    /// `fill` has to write a task's part of a panel's matrices in floats. Together they have `rows`
    /// for each channel.
    pub fn pack(
        &self,
        frame: &Frame,
        [source, target]: [&View; 2],
        rows: usize,
        fill: impl Fn(PackTask) + Sync,
    ) {
        let shape @ [groups, filters, channels, _] = std::array::from_fn(|i| source.shape[i]);
        let k = rows * channels / self.matrices;
        assert!(filters == self.panels.filters && target.is_unit(0));
        assert!(target.shape[0] >= self.lanes(shape));
        assert!(
            self.blocks
                .iter()
                .flat_map(|block| &block.runs)
                .all(|run| run.weight_row + run.kc <= k)
        );
        assert_eq!(self.balance.len(), groups * channels);
        let (source, isa) = (PanelSource::in_frame(frame, source, self.panels), frame.isa);
        let inverse = |&factor: &f32| if factor > 0.0 { 1.0 / factor } else { 0.0 };
        let inverses = Vec::from_iter(self.balance.iter().map(inverse));

        let (packed, filter_lanes) = (frame.write::<f32>(target), self.filter_lanes());
        frame.team.run(groups * self.panels.count, |index, _| {
            let (group, panel) = source.panel(index);
            let floats = source.in_floats(index, rows, &fill);
            let mut to = packed.at((group * self.panels.padded() + panel.start) * filter_lanes);
            for matrix in floats.chunks_exact(k * panel.width) {
                for block in &self.blocks {
                    let (from, inverses) = ((matrix, panel.width), &inverses[group * channels..][..channels]);
                    // SAFETY: the runs lie within the matrix, and this task's panel has room for every block.
                    with_simd!(isa, simd => unsafe { quantize_block(simd, from, block, inverses, to.cast()) });
                    to = to.wrapping_add(block.filter_lanes() * panel.width);
                }
            }
        });
        let balance =
            Vec::from_iter(self.balance.chunks(channels).flat_map(|own| own.repeat(self.repeats)));
        // SAFETY: the target has room for the balance, and no task is running.
        unsafe { packed.at(self.panels_end(groups)).copy_from(balance.as_ptr(), balance.len()) };
    }

    /// [`Self::pack`] for one matrix, whose rows are the taps' channels.
    pub fn pack_taps(&self, frame: &Frame, views: [&View; 2]) {
        self.pack(frame, views, views[0].shape[3], copy_taps(frame.isa, views[0]));
    }
}

/// Writes a block of a matrix whose rows are `width` floats. Row `i` is multiplied by `inverses[i % len]` first.
///
/// # Safety
/// The block's runs must lie within the matrix, and `to` must have room for its lanes of each filter.
#[simd]
#[inline(never)]
unsafe fn quantize_block<S: Simd>(
    simd: S,
    (matrix, width): (&[f32], usize),
    block: &Block,
    inverses: &[f32],
    to: *mut Lane,
) {
    let zero = simd.splat(0.0);
    let mut column = Vec::<Vector<S>>::with_capacity(2 * block.pairs);
    for first in (0..width).step_by(S::LANES) {
        column.clear();
        let mut peak = simd.splat(f32::MIN_POSITIVE);
        for run in &block.runs {
            let inverses =
                inverses[run.weight_row % inverses.len()..].iter().chain(inverses.iter().cycle());
            for (row, &inverse) in (run.weight_row..run.weight_row + run.kc).zip(inverses) {
                // SAFETY: the matrix has this row.
                let weights =
                    unsafe { simd.load(matrix.as_ptr().add(row * width + first)) } * inverse;
                peak = peak.max(weights.abs());
                column.push(weights);
            }
        }
        column.resize(column.len().next_multiple_of(2), zero);
        // Relative to the peak, no square that matters underflows.
        let (inverse_peak, mut energy) = (simd.splat(1.0) / peak, zero);
        for weights in &mut column {
            *weights = *weights * inverse_peak;
            energy = weights.mul_add(*weights, energy);
        }
        let factor = (simd.splat(WEIGHT_NORM) / energy.sqrt()).min(simd.splat(f32::from(i16::MAX)));
        // SAFETY: `to` has a row for the scales, and one for each pair.
        unsafe {
            simd.store(to.add(first).cast(), peak * (simd.splat(SCALE_SHIFT) / factor));
            for (i, &[even, odd]) in column.as_chunks().0.iter().enumerate() {
                let pairs = simd.join_pairs(simd.round(even * factor), simd.round(odd * factor));
                simd.store_ints(to.add((i + 1) * width + first), simd.arrange_pairs(pairs));
            }
        }
    }
}
