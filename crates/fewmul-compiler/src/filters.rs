//! Finds the filters whose results Winograd's algorithm or 16-bit fixed point would spoil, whatever the input.
//!
//! Training asks on every call. The tests of a filter or a channel end as soon as it is known to be an
//! ordinary one, which takes a few weights, so only the search for the largest reads them all.

use std::{cell::LazyCell, ops::RangeInclusive};

use fewmul_ir::{Tensor, index};
use fewmul_winograd::guard::{LARGEST_WEIGHT, LEAST_WEIGHT};

use crate::view::{BufferId, Layout, View};

/// A filter is ignored if it is this much smaller than the layer's largest weight. Training has driven it to
/// zero, and the scraps that are left often have one sign or have underflowed.
pub const DEAD: f32 = 1.0 / (1 << 20) as f32;

/// What a convolution's weights mean for the algorithms that round more than a direct sum in fp32.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FilterTraits {
    /// Whether some weight is not finite, or is over [`LARGEST_WEIGHT`].
    is_huge: bool,
    /// Whether all are under [`LEAST_WEIGHT`], and not all are zero.
    is_tiny: bool,
    has_masked_taps: bool,
    has_masked_channels: bool,
    /// Whether some filter gives exact sums on integers, as a kernel of ones or a Sobel filter does.
    pub counts: bool,
    /// Whether some filter has no two weights of opposite signs.
    has_one_sign: bool,
    /// Whether zeros are so common that nearly every channel has one, as after pruning or quantisation.
    is_sparse: bool,
}

impl FilterTraits {
    /// Scans the weights. `view` lays `values` out as `[group, filter, channel, taps...]`.
    ///
    /// # Panics
    /// If it reaches outside them.
    pub fn of(values: &[f32], view: &View) -> Self {
        let taps =
            index::map_indices(&view.shape[3..], |at| view.distance(&[&[0; 3], at].concat()));
        let weights = Weights { values, view, taps };
        let largest = weights.largest();
        let mut traits = Self {
            is_huge: largest.is_nan() || largest > LARGEST_WEIGHT,
            // As bits, since this thread may take subnormal numbers for zero.
            is_tiny: (1..LEAST_WEIGHT.to_bits()).contains(&largest.to_bits()),
            ..Self::default()
        };
        for group in 0..view.shape[0] {
            let live_channels = LazyCell::new(|| weights.live_channels(group));
            for filter in 0..view.shape[1] {
                if !weights.of_filter(group, filter).any(|w| w.abs() > largest * DEAD) {
                    continue;
                }
                let has = |sign: f32| weights.of_filter(group, filter).any(|w| w * sign > 0.0);
                traits.has_one_sign |= !(has(1.0) && has(-1.0));
                traits.has_masked_taps |= weights.masks_filter(group, filter);
                traits.has_masked_channels |=
                    weights.skips_channels(group, filter, || *live_channels);
                traits.counts |= are_integers(weights.of_filter(group, filter));
            }
            traits.has_masked_taps |=
                (0..view.shape[2]).any(|channel| weights.masks_channel(group, channel));
        }
        Self { is_sparse: weights.is_sparse(largest), ..traits }
    }

    /// The traits of a convolution's weights `[K, C / groups, taps...]`, which must be fp32.
    pub fn of_tensor(weights: &Tensor, groups: usize) -> Self {
        Self::of(weights.values().expect("the weights are fp32"), &in_groups(weights, groups))
    }

    /// Why the layer has to be computed directly. It does not matter what reads the result, since a
    /// comparison or a root may come any number of nodes later, or in the caller's own code.
    pub fn decline_reason(&self) -> Option<&'static str> {
        Some(match self {
            _ if self.is_huge => "its weights are not finite, or their transform could overflow",
            _ if self.is_tiny => "its transform of such tiny weights would underflow",
            _ if self.has_masked_taps => {
                "its filters have masked taps, whose inputs a tile would mix in"
            }
            _ if self.has_masked_channels => {
                "a filter leaves out most channels, whose values would hide its errors"
            }
            _ if self.counts => {
                "its weights are small integers, whose sums a direct kernel gets exactly"
            }
            _ if self.has_one_sign => "a filter's weights have one sign, which its sums could lose",
            _ => return None,
        })
    }

    /// Why the layer's products cannot be paired. An input is then added to a weight, and is not multiplied by 0
    /// where a filter leaves it out.
    pub fn pairing_decline_reason(&self) -> Option<&'static str> {
        let has_zeros = self.is_sparse || self.has_masked_taps || self.has_masked_channels;
        match has_zeros {
            true => Some("its filters leave out inputs, whose values pairing would mix in"),
            false => self.decline_reason(),
        }
    }

    /// Why the layer has to stay in fp32. In 16 bits, inputs share a scale whether a filter reads them or not.
    pub fn int16_decline_reason(&self) -> Option<&'static str> {
        Some(match self {
            _ if self.is_huge => "its weights are not finite, or their scales could overflow",
            _ if self.is_tiny => "the scales of such tiny weights would underflow",
            _ if self.has_masked_taps => {
                "its filters have masked taps, whose inputs would take the others' digits"
            }
            _ if self.has_masked_channels => {
                "a filter leaves out most channels, whose values would take its digits"
            }
            _ if self.counts => "its weights are small integers, whose sums fp32 gets exactly",
            _ => return None,
        })
    }
}

/// A convolution's weights `[K, C / groups, taps...]` as `[group, filter, channel, tap]`.
pub(crate) fn in_groups(weights: &Tensor, groups: usize) -> View {
    let (shape, taps) = weights.shape().split_at(2);
    let shape = [groups, shape[0] / groups, shape[1], taps.iter().product()];
    View::dense(BufferId(0), &shape, Layout::Nchw)
}

struct Weights<'a> {
    values: &'a [f32],
    view: &'a View,
    /// The offset of each tap.
    taps: Vec<isize>,
}

impl Weights<'_> {
    fn at(&self, kernel: [usize; 3], tap: isize) -> f32 {
        self.values[self.view.position(&kernel).wrapping_add_signed(tap)]
    }

    fn of_filter(&self, group: usize, filter: usize) -> impl Iterator<Item = f32> {
        (0..self.view.shape[2]).flat_map(move |channel| {
            self.taps.iter().map(move |&tap| self.at([group, filter, channel], tap))
        })
    }

    /// The largest magnitude, which is NaN if any weight is.
    fn largest(&self) -> f32 {
        // Magnitudes are ordered as their bits are, with NaN last, and a maximum of integers is vectorised.
        let (extent, bits) = (self.view.extent(), |w: f32| w.abs().to_bits() as i32);
        let (groups, filters) = (self.view.shape[0], self.view.shape[1]);
        f32::from_bits(if extent.len() == self.view.elements() {
            let all = &self.values[extent.start as usize..extent.end as usize];
            all.iter().copied().map(bits).fold(0, i32::max) as u32
        } else {
            let all = (0..groups * filters).flat_map(|i| self.of_filter(i / filters, i % filters));
            all.map(bits).fold(0, i32::max) as u32
        })
    }

    /// Whether a filter leaves some tap out on every channel.
    fn masks_filter(&self, group: usize, filter: usize) -> bool {
        let channels = self.view.shape[2];
        let is_masked = |&tap| (0..channels).all(|c| self.at([group, filter, c], tap) == 0.0);
        self.taps.iter().any(is_masked)
    }

    /// Whether a sample of the first group's live filters has two zeros for each input that some filter reads.
    fn is_sparse(&self, largest: f32) -> bool {
        const FILTERS: usize = 16;
        const CHANNELS: usize = 128;
        let (filters, all) = (self.view.shape[1], self.view.shape[2]);
        // Odd strides do not fall into step with patterns such as 2:4 pruning.
        let channels = (0..all).step_by(all.div_ceil(CHANNELS) | 1);
        let is_live = |&filter: &usize| self.of_filter(0, filter).any(|w| w.abs() > largest * DEAD);
        let live = Vec::from_iter((0..filters).filter(is_live));
        let sample = Vec::from_iter(live.iter().copied().step_by(live.len().div_ceil(FILTERS) | 1));
        let zeros = |channel: usize| {
            let is_zero = |&&filter: &&usize| self.at([0, filter, channel], 0) == 0.0;
            Some(sample.iter().filter(is_zero).count()).filter(|&count| count < sample.len())
        };
        let sampled = sample.len() * channels.len();
        channels.filter_map(zeros).sum::<usize>() * filters > 2 * sampled
    }

    fn reads(&self, group: usize, filter: usize, channel: usize) -> bool {
        self.taps.iter().any(|&tap| self.at([group, filter, channel], tap) != 0.0)
    }

    /// How many of a group's channels some filter reads.
    fn live_channels(&self, group: usize) -> usize {
        let is_live =
            |&channel: &usize| (0..self.view.shape[1]).any(|f| self.reads(group, f, channel));
        (0..self.view.shape[2]).filter(is_live).count()
    }

    /// Whether a filter reads at most half of the `live` channels, as in a block-diagonal layer.
    fn skips_channels(&self, group: usize, filter: usize, live: impl Fn() -> usize) -> bool {
        // Pairs, so that neither blocks of channels nor interleaved ones slip through.
        const PAIRS: usize = 4;
        let (channels, reads) = (self.view.shape[2], |&c: &usize| self.reads(group, filter, c));
        let mut samples = (0..2 * PAIRS).map(|i| (i / 2 * channels / PAIRS + i % 2) % channels);
        !samples.all(|channel| reads(&channel)) && 2 * (0..channels).filter(reads).count() <= live()
    }

    /// Whether every filter leaves some tap out on a channel, and most of them use another. A channel
    /// that quantising has rounded to zero, but for a few weights, does not count.
    fn masks_channel(&self, group: usize, channel: usize) -> bool {
        let filters = self.view.shape[1];
        let users = |tap| (0..filters).filter(move |&f| self.at([group, f, channel], tap) != 0.0);
        self.taps.iter().any(|&tap| users(tap).next().is_none())
            && self.taps.iter().any(|&tap| users(tap).count() > filters / 2)
    }
}

/// Whether the weights are integers, times a power of two, that leave room in fp32 for an exact sum.
fn are_integers(weights: impl Iterator<Item = f32>) -> bool {
    const FRACTION: u32 = f32::MANTISSA_DIGITS - 1;
    const MOST_BITS: u32 = 20;
    // Trained weights that were stored in 16 bits can fit that too, but they span more than this.
    const SURE_BITS: u32 = 12;
    const DIGITS_OF_16_BITS: RangeInclusive<u32> = 5..=11;
    let (mut lowest, mut end, mut digits) = (u32::MAX, 0, 0);
    for bits in weights.filter(|&w| w != 0.0).map(|w| w.abs().to_bits()) {
        let (exponent, zeros) = (bits >> FRACTION, bits.trailing_zeros().min(FRACTION));
        (lowest, end) = (lowest.min(exponent + zeros), end.max(exponent + f32::MANTISSA_DIGITS));
        digits = digits.max(f32::MANTISSA_DIGITS - zeros);
        if end - lowest > MOST_BITS {
            return false;
        }
    }
    end.saturating_sub(lowest) <= SURE_BITS || !DIGITS_OF_16_BITS.contains(&digits)
}

#[cfg(test)]
mod tests {
    use fewmul_ir::DType;

    use super::*;

    /// The reason for `[8, 32, 3, 3]` random weights, after `change(filter, channel, tap, weight)`.
    fn reason(change: impl Fn(usize, usize, usize, f32) -> f32) -> &'static str {
        let random = Tensor::sample(DType::F32, &[8, 32, 3, 3], 1).unwrap();
        let values = random.values::<f32>().unwrap().iter().enumerate();
        let changed = values.map(|(i, &w)| change(i / 288, i / 9 % 32, i % 9, w / 3.0)).collect();
        let weights = Tensor::new(random.shape(), changed).unwrap();
        FilterTraits::of_tensor(&weights, 1).decline_reason().unwrap_or("none")
    }

    fn unless(is_zero: bool, weight: f32) -> f32 {
        if is_zero { 0.0 } else { weight }
    }

    #[test]
    fn trained_weights_are_not_declined() {
        assert_eq!(reason(|_, _, _, w| w), "none");
        assert_eq!(reason(|f, _, _, w| if f == 2 { w.abs() * 1e-8 } else { w }), "none", "dying");
        assert_eq!(reason(|f, c, _, w| unless(f == 2 || c == 5, w)), "none", "dead ones");
        assert_eq!(reason(|f, _, t, w| if f == 2 { unless(t > 0, 1e-42) } else { w }), "none");
        assert_eq!(reason(|_, _, _, w| (w * 20.0).round() * 0.0123), "none", "int8");
        assert_eq!(reason(|_, _, _, w| f32::from_bits(w.to_bits() >> 16 << 16)), "none");
        assert_eq!(reason(|f, c, t, w| unless(c == 5 && (f, t) != (1, 4), w)), "none");
    }

    #[test]
    fn masks_are_found_on_one_filter_or_one_channel() {
        assert!(reason(|_, _, t, w| unless(t > 4, w)).contains("masked"));
        assert!(reason(|f, _, t, w| unless((f, t) == (7, 4), w)).contains("masked"));
        assert!(reason(|_, c, t, w| unless((c, t) == (31, 8), w)).contains("masked"));
    }

    #[test]
    fn one_counting_filter_is_enough() {
        assert!(reason(|f, _, _, w| if f == 3 { 1.0 } else { w }).contains("integers"));
        assert!(reason(|_, _, t, _| (1 << t) as f32 / -512.0).contains("integers"));
    }

    #[test]
    fn wide_integers_and_one_sign_are_declined() {
        assert!(reason(|_, _, _, w| (w * 1e5).round()).contains("integers"));
        assert!(
            reason(|_, c, t, w| ((1 << (c % 2 * 9 + t)) as f32).copysign(w)).contains("integers")
        );
        assert!(reason(|f, _, _, w| if f == 5 { -w.abs() } else { w }).contains("one sign"));
    }

    #[test]
    fn block_diagonal_layers_are_declined() {
        assert!(reason(|f, c, _, w| unless(f / 4 != c / 16, w)).contains("most channels"));
        assert!(reason(|f, c, _, w| unless(f % 2 != c % 2, w)).contains("most channels"));
        assert_eq!(reason(|_, c, _, w| unless(c > 7, w)), "none", "dead channels are not masked");
    }

    #[test]
    fn weights_that_would_overflow_or_underflow_are_declined() {
        assert!(reason(|_, _, _, w| w * 1e-38).contains("tiny"));
        for wild in [f32::NAN, f32::NEG_INFINITY, 1e30] {
            let reason = reason(|f, c, t, w| if (f, c, t) == (7, 31, 8) { wild } else { w });
            assert!(reason.contains("not finite"));
        }
    }
}
