//! Balances and packs the weights of the paired GEMM.

use std::slice;

use fewmul_compiler::{filters::DEAD, view::View};
use fewmul_ir::DType;
use fewmul_macros::simd;

use super::{QUAD, Slices, power_below, root_and_reciprocal};
use crate::{
    gemm::{
        Panel, Panels,
        pack::{PanelRows, Strides, rearrange},
    },
    isa::{Floats, LINE, Mask, Simd, Vector, with_simd},
    runtime::{Address, Frame, Kernel, WeightLayout, assert_flat},
};

/// No filter's size counts as less, so that its reciprocal is finite.
const LEAST_SIZE: f32 = f32::MIN_POSITIVE * (1 << 26) as f32;
/// No gain is less, unless it is 0. A quieter channel has weights that are all negligible.
const LEAST_GAIN: f32 = 1.0 / (1u64 << 60) as f32;
/// A filter leaves out a channel if its balanced weight there is below this.
const NEGLIGIBLE: f32 = 1.0 / (1 << 22) as f32;

/// The weights of one group. A panel has a row of its filters' scales and then, for each slice, a row that its sums
/// start from and the balanced weights. Two lists for the inputs follow the panels: each one's gain, and 1 or 0
/// for whether every filter reads it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PairedPanels {
    pub panels: Panels,
    pub slices: Slices,
}

impl PairedPanels {
    pub fn new(panels: Panels, k: usize) -> Self {
        Self { panels, slices: Slices::new(k, panels.widest()) }
    }

    pub fn panel_rows(&self) -> usize {
        1 + self.slices.count + self.slices.k.next_multiple_of(QUAD)
    }

    /// Where the two lists start, and where they end.
    pub fn lists(&self) -> [usize; 3] {
        let list = self.slices.k.next_multiple_of(LINE);
        [0, 1, 2].map(|i| self.panels.padded() * self.panel_rows() + i * list)
    }
}

impl WeightLayout for PairedPanels {
    fn size(&self, _: [usize; 4]) -> (DType, usize) {
        (DType::F32, self.lists()[2])
    }

    fn packer(&self, source: &View, target: &View) -> Box<dyn Kernel> {
        let &[groups, filters, channels, taps] = &source.shape[..] else { unreachable!() };
        assert_eq!([groups, filters, channels * taps], [1, self.panels.filters, self.slices.k]);
        assert_flat(target, self.lists()[2]);
        Box::new(Balance { layout: *self, views: [source.clone(), target.clone()] })
    }

    fn is_for_large_inputs(&self) -> bool {
        true
    }
}

struct Balance {
    layout: PairedPanels,
    /// The source and the target.
    views: [View; 2],
}

impl Kernel for Balance {
    fn views(&self) -> Vec<&View> {
        self.views.iter().collect()
    }

    fn run(&self, frame: &Frame) {
        let (layout @ PairedPanels { panels, slices }, view) = (&self.layout, &self.views[0]);
        let (source, target, isa) = (frame.read(view), frame.write(&self.views[1]), frame.isa);
        let (k, channels) = (slices.k, view.shape[2]);
        let place = |index: usize| {
            let panel = panels.get(index);
            let start = Address(target.at(panel.start * layout.panel_rows()));
            Place { panel, start, raw: Address(start.at((1 + slices.count) * panel.width)) }
        };
        // What each panel finds out about each input, and the size of each filter.
        let (mut findings, mut sizes) = (vec![0.0; panels.count * k], vec![0.0; panels.padded()]);
        let (of_inputs, of_filters) = (Address(findings.as_mut_ptr()), Address(sizes.as_mut_ptr()));
        frame.team.run(panels.count, |index, _| {
            let place @ Place { panel, raw, .. } = place(index);
            let from = Address(source.at_signed(view.distance(&[0, panel.start])));
            let to = PanelRows { start: raw, stride: channels * panel.width };
            // SAFETY: `packer` has asserted the sizes, and the panel and its parts of both lists are this task's.
            with_simd!(isa, simd => unsafe {
                rearrange(simd, Strides::of(view), panel, channels, from, to);
                let shares = slice::from_raw_parts_mut(of_inputs.at(index * k), k);
                measure(simd, place, of_filters.at(panel.start), shares);
            });
        });

        let [first, second, end] = layout.lists();
        // SAFETY: `packer` has asserted that the lists end the target. No task touches them.
        let lists = unsafe { slice::from_raw_parts_mut(target.at(first), end - first) };
        lists.fill(0.0);
        let (gains, are_read) = lists.split_at_mut(second - first);
        for shares in findings.chunks(k) {
            gains.iter_mut().zip(shares).for_each(|(sum, share)| *sum += share);
        }
        let largest = |values: &[f32]| values.iter().fold(LEAST_SIZE, |most, own| own.max(most));
        let (loudest, least_live) = (largest(gains), largest(&sizes) * DEAD);
        for gain in gains.iter_mut().filter(|gain| **gain > 0.0) {
            *gain = power_below((*gain / loudest).max(LEAST_GAIN));
        }
        let inverse = |&gain: &f32| if gain > 0.0 { gain.recip() } else { 0.0 };
        let inverses = Vec::from_iter(gains[..k].iter().map(inverse));

        findings.fill(1.0);
        let of_inputs = Address(findings.as_mut_ptr());
        frame.team.run(panels.count, |index, _| {
            let place = place(index);
            let filters = (&sizes[place.panel.start..][..place.panel.width], least_live);
            // SAFETY: the panel and its part of the findings are this task's.
            with_simd!(isa, simd => unsafe {
                let are_read = slice::from_raw_parts_mut(of_inputs.at(index * k), k);
                balance(simd, place, slices, filters, &inverses, are_read);
            });
        });
        are_read[..k].fill(1.0);
        for own in findings.chunks(k) {
            are_read.iter_mut().zip(own).for_each(|(all, own)| *all *= own);
        }
    }
}

/// A panel in the target.
#[derive(Clone, Copy)]
struct Place {
    panel: Panel,
    start: Address,
    /// Where its weights lie until they are balanced. That is no earlier than any row's final place.
    raw: Address,
}

impl Place {
    /// # Safety
    /// The panel must have that row of raw weights, and a vector from `lane`.
    #[inline(always)]
    unsafe fn load<S: Simd>(&self, simd: S, row: usize, lane: usize) -> Vector<S> {
        // SAFETY: the panel has that vector.
        unsafe { simd.load(self.raw.at(row * self.panel.width + lane)) }
    }
}

/// Writes the sum of each filter's magnitudes to `sizes`, and adds each input's share of them to `shares`.
///
/// # Safety
/// The panel must have a raw row for each share, and `sizes` a float for each of its lanes.
#[simd]
unsafe fn measure<S: Simd>(simd: S, place: Place, sizes: *mut f32, shares: &mut [f32]) {
    for lane in (0..place.panel.width).step_by(S::LANES) {
        // SAFETY: the panel has these rows and lanes, and `sizes` these lanes.
        unsafe {
            let mut size = simd.splat(0.0);
            for row in 0..shares.len() {
                size += place.load(simd, row, lane).abs();
            }
            simd.store(sizes.add(lane), size);
            let inverse = simd.splat(1.0) / size.max(simd.splat(LEAST_SIZE));
            for (row, share) in shares.iter_mut().enumerate() {
                *share += (place.load(simd, row, lane).abs() * inverse).reduce_sum();
            }
        }
    }
}

/// Turns a panel's raw weights into its final rows. It clears `are_read` where a filter of at least the size
/// `least_live` leaves an input out.
///
/// # Safety
/// The panel must have a raw row for each of `inverses`, which are those of the gains, and be cut into `slices`.
#[simd]
unsafe fn balance<S: Simd>(
    simd: S,
    place: Place,
    slices: &Slices,
    (sizes, least_live): (&[f32], f32),
    inverses: &[f32],
    are_read: &mut [f32],
) {
    let (width, zero) = (place.panel.width, simd.splat(0.0));
    for (lane, sizes) in (0..width).step_by(S::LANES).zip(sizes.chunks_exact(S::LANES)) {
        // A rough scale first, so that no square leaves fp32's range.
        let rough = simd.each_lane(|i| power_below(sizes[i].max(LEAST_SIZE)));
        let limit = simd.each_lane(|i| if sizes[i] >= least_live { NEGLIGIBLE } else { 0.0 });
        let (factor, mut squares) = (simd.splat(1.0) / rough, zero);
        // SAFETY: the panel has these raw rows and final ones. Each is read before anything is stored over it.
        unsafe {
            for (row, &inverse) in inverses.iter().enumerate() {
                let weight = place.load(simd, row, lane) * factor * inverse;
                squares = weight.mul_add(weight, squares);
            }
            let squares = squares / inverses.len() as f32;
            let squares = squares.as_slice();
            // A filter of zeros gets the scale 0, and so gives exactly its bias.
            let root = |i: usize, end: usize| match squares[i].is_normal() {
                true => root_and_reciprocal(squares[i])[end],
                false => 0.0,
            };
            let (scale, fine) = (simd.each_lane(|i| root(i, 0)), simd.each_lane(|i| root(i, 1)));
            simd.store(place.start.at(lane), rough * scale);
            for index in 0..slices.count {
                let final_row = |row: usize| place.start.at((2 + index + row) * width + lane);
                let (mut start, mut previous) = (zero, zero);
                for row in slices.get(index) {
                    let mut weight = zero;
                    if let Some(&inverse) = inverses.get(row) {
                        weight = place.load(simd, row, lane) * factor * inverse * fine;
                        if weight.abs().simd_lt(limit).any_true() {
                            are_read[row] = 0.0;
                        }
                    }
                    if row % QUAD == 1 {
                        start = weight.mul_add(-previous, start);
                    }
                    simd.store(final_row(row), weight);
                    previous = weight;
                }
                simd.store(final_row(slices.get(index).start).sub(width), start);
            }
        }
    }
}
