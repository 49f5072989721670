//! Balances a layer's channels against their weights.
//!
//! The channels of a block share a scale, so one in large units would take the others' digits. Such a channel
//! has small weights to match. So each input is multiplied by the size of its channel's weights, and the weights
//! are divided by it. That leaves the products as they are, and needs no sample of the inputs.
//!
//! Filters differ in size too, and the largest must not decide alone. So the filters and the channels are
//! normalised in turn, as in Sinkhorn's algorithm.

use fewmul_macros::simd;

use crate::isa::{LINE, Simd};

/// The first round normalises the filters as they are, and the second with their channels balanced.
pub const ROUNDS: usize = 2;

/// Training leaves scraps in a dead filter, which say nothing about the channels. So one whose energy is below
/// this share of the largest counts only in proportion.
const DEAD: f64 = 1e-12;

/// What is known of one group's weights after a round.
#[derive(Clone)]
pub struct Balance {
    /// For each channel, the sum of its shares of the filters' energies.
    energies: Vec<f64>,
    /// The energy of the largest filter.
    largest: f64,
}

impl Balance {
    /// Where the first round starts.
    pub fn even(channels: usize) -> Self {
        Self { energies: vec![1.0; channels], largest: 0.0 }
    }

    /// Joins the [votes](vote) of two panels.
    pub fn join(mut self, other: Self) -> Self {
        self.energies.iter_mut().zip(other.energies).for_each(|(own, other)| *own += other);
        Self { largest: self.largest.max(other.largest), ..self }
    }

    /// The factor for each channel's inputs. It is at most 1, and 0 only if no filter reads the channel.
    pub fn factors(&self) -> Vec<f32> {
        let largest = self.energies.iter().copied().fold(0.0, f64::max);
        let factor = |&energy: &f64| match energy > 0.0 {
            true => ((energy / largest).sqrt() as f32).max(f32::MIN_POSITIVE),
            false => 0.0,
        };
        self.energies.iter().map(factor).collect()
    }
}

/// One panel's part of the round after `last`. Its weights are `[tap][channel][filter]`, in rows of `width`.
#[simd]
#[inline(never)]
pub fn vote<S: Simd>(_simd: S, last: &Balance, weights: &[f32], width: usize) -> Balance {
    // The square of any float fits a double.
    let square = |weight: f32| f64::from(weight).powi(2);
    let (channels, mut raw, mut balanced) = (last.energies.len(), [0.0; 4 * LINE], [0.0; 4 * LINE]);
    let inverse = |&energy: &f64| if energy > 0.0 { 1.0 / energy } else { 0.0 };
    let inverses = Vec::from_iter(last.energies.iter().map(inverse));
    for tap in weights.chunks_exact(channels * width) {
        for (row, inverse) in tap.chunks_exact(width).zip(&inverses) {
            for ((raw, balanced), &weight) in raw.iter_mut().zip(&mut balanced).zip(row) {
                *raw += square(weight);
                *balanced += square(weight) * inverse;
            }
        }
    }

    let say: [f64; 4 * LINE] = std::array::from_fn(|filter| match balanced[filter] > 0.0 {
        true => raw[filter] / (raw[filter] + DEAD * last.largest) / balanced[filter],
        false => 0.0,
    });
    let mut energies = vec![0.0; channels];
    for tap in weights.chunks_exact(channels * width) {
        for (row, energy) in tap.chunks_exact(width).zip(&mut energies) {
            // Four sums side by side make a vector, and a panel's width is a multiple of four.
            let mut sums = [0.0; 4];
            for (weights, say) in row.as_chunks::<4>().0.iter().zip(say.as_chunks::<4>().0) {
                for i in 0..4 {
                    sums[i] += square(weights[i]) * say[i];
                }
            }
            *energy += sums.iter().sum::<f64>();
        }
    }
    Balance { energies, largest: raw.into_iter().fold(0.0, f64::max) }
}
