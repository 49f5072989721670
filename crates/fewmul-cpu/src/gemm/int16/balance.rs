//! Balances a layer's channels against their weights.
//!
//! The channels of a block share a scale, so one in large units would take the others' digits. Such a channel
//! has small weights to match. So each input is multiplied by the size of its channel's weights, and the weights
//! are divided by it. That leaves the products as they are, and needs no sample of the inputs.
//!
//! Filters differ in size too, and the largest must not decide alone. So the filters and the channels are
//! normalised in turn, as in Sinkhorn's algorithm.
//!
//! Weights that are still uneven then do not show their channels' units. A channel that most filters read faintly
//! may be large, or may matter only to the few others. Such a layer has to stay in fp32.

use std::sync::{Arc, OnceLock};

use fewmul_compiler::view::View;
use fewmul_ir::interrupt;
use fewmul_macros::simd;

use super::source::PanelSource;
use crate::{
    gemm::{MAX_PANEL_WIDTH, Panels, pack::copy_taps},
    isa::{Simd, with_simd},
    runtime::{Runtime, Subnormals},
};

/// The first round normalises the filters as they are, and the second with their channels balanced.
const ROUNDS: usize = 2;

/// Training leaves scraps in dead filters and channels. One whose energy is below this share of the largest is not
/// judged, and such a filter counts for the balance only in proportion.
const DEAD: f64 = 1e-12;

/// A balanced weight is faint if its energy is below this share of its filter's mean. One channel that is so much
/// larger than it seems doubles the variance of a full block's errors. Few trained layers have a filter or a channel
/// with half of its weights faint.
const FAINT: f64 = 1.0 / 256.0;

/// Among fewer weights, half could be faint by chance.
const FEWEST_JUDGED: usize = 12;

/// The factor for each input, as `[group][channel]`. It is at most 1, and 0 only if no filter reads the channel.
pub type Balance = Arc<[f32]>;

/// Finds the balance of `[group, filter, channel, tap]` weights, or why there is none. If `taps_have_own_inputs`,
/// as under a stride, those could differ in their units too. It gives `None` if it is interrupted.
pub fn find_balance(
    runtime: &Runtime,
    (values, view): (&[f32], &View),
    taps_have_own_inputs: bool,
) -> Option<Result<Balance, &'static str>> {
    let ([groups, filters, channels, _], isa) =
        (std::array::from_fn(|i| view.shape[i]), runtime.isa);
    let panels = Panels::new(filters, isa.registers());
    let (source, team) = (PanelSource::in_slice(values, view, panels), runtime.pool.team());
    team.set_subnormals(Subnormals::Kept);
    // Gives each group's tally. Those of its panels are joined in order, so that the threads do not matter.
    let pass = |known: &[Tally], is_judging: bool| {
        let mut tallies = vec![OnceLock::new(); groups * panels.count];
        team.run(tallies.len(), |index, _| {
            let ((group, panel), weights) = (
                source.panel(index),
                source.in_floats(index, view.shape[3], &copy_taps(isa, view)),
            );
            let (weights, known) = ((&weights[..], panel.width), &known[group]);
            tallies[index]
                .get_or_init(|| with_simd!(isa, simd => tally(simd, weights, known, is_judging)));
        });
        let join = |own: &mut [OnceLock<Tally>]| {
            own.iter_mut().filter_map(OnceLock::take).reduce(Tally::join)
        };
        tallies
            .chunks_mut(panels.count)
            .map(join)
            .collect::<Option<Vec<_>>>()
            .filter(|_| !interrupt::requested())
    };
    let mut known = vec![Tally { channels: vec![1.0; channels], ..Tally::default() }; groups];
    for _ in 0..ROUNDS {
        known = pass(&known, false)?;
    }
    let judged = pass(&known, true)?;
    Some(if judged.iter().any(Tally::is_uneven) {
        Err("its weights are too uneven to show its channels' sizes")
    } else if taps_have_own_inputs && judged.iter().any(Tally::has_faint_tap) {
        Err("the inputs of a faint tap could take the others' digits")
    } else {
        Ok(known.iter().flat_map(Tally::factors).collect())
    })
}

/// What one pass has found in some filters of a group.
#[derive(Clone, Default)]
struct Tally {
    /// For each channel, the sum of its shares of the filters' energies. When judging, the filters that read it
    /// faintly.
    channels: Vec<f64>,
    /// The energy of the largest filter.
    largest: f64,
    /// This and the rest are only for judging.
    live_filters: usize,
    has_uneven_filter: bool,
    /// For each tap, the sum of its shares of the filters' energies.
    taps: Vec<f64>,
}

impl Tally {
    fn join(mut self, other: Self) -> Self {
        for (own, other) in [(&mut self.channels, other.channels), (&mut self.taps, other.taps)] {
            own.iter_mut().zip(other).for_each(|(own, other)| *own += other);
        }
        self.live_filters += other.live_filters;
        self.has_uneven_filter |= other.has_uneven_filter;
        Self { largest: self.largest.max(other.largest), ..self }
    }

    fn factors(&self) -> impl Iterator<Item = f32> {
        let largest = largest(&self.channels);
        self.channels.iter().map(move |&energy| match energy > 0.0 {
            true => ((energy / largest).sqrt() as f32).max(f32::MIN_POSITIVE),
            false => 0.0,
        })
    }

    fn is_uneven(&self) -> bool {
        self.has_uneven_filter || is_half_faint(largest(&self.channels), self.live_filters)
    }

    fn has_faint_tap(&self) -> bool {
        let least = FAINT * largest(&self.taps);
        self.taps.iter().any(|&energy| energy < least)
    }
}

fn largest(values: &[f64]) -> f64 {
    values.iter().copied().fold(0.0, f64::max)
}

fn is_half_faint(faint: f64, all: usize) -> bool {
    all >= FEWEST_JUDGED && 2.0 * faint >= all as f64
}

/// One panel's part of the pass after `known`. Its weights are `[tap][channel][filter]`, in rows of `width`.
#[simd]
#[inline(never)]
fn tally<S: Simd>(
    _simd: S,
    (weights, width): (&[f32], usize),
    known: &Tally,
    is_judging: bool,
) -> Tally {
    let (channels, taps) = (known.channels.len(), weights.len() / known.channels.len() / width);
    let inverse = |energy: f64| if energy > 0.0 { 1.0 / energy } else { 0.0 };
    let inverses = Vec::from_iter(known.channels.iter().copied().map(inverse));
    let row = |tap: usize, channel: usize| &weights[(tap * channels + channel) * width..][..width];

    let [mut raw, mut balanced] = [[0.0; MAX_PANEL_WIDTH]; 2];
    for tap in 0..taps {
        for (channel, inverse) in inverses.iter().enumerate() {
            for ((raw, balanced), &weight) in
                raw.iter_mut().zip(&mut balanced).zip(row(tap, channel))
            {
                *raw += square(weight);
                *balanced += square(weight) * inverse;
            }
        }
    }
    let least = DEAD * known.largest;
    let say = std::array::from_fn(|i| raw[i] * inverse(raw[i] + least) * inverse(balanced[i]));
    let mut found =
        Tally { channels: vec![0.0; channels], largest: largest(&raw), ..Tally::default() };
    if !is_judging {
        for tap in 0..taps {
            for (channel, energy) in found.channels.iter_mut().enumerate() {
                *energy += weighted_energy(row(tap, channel), &say);
            }
        }
        return found;
    }

    let least_channel = DEAD * largest(&known.channels);
    let live =
        Vec::from_iter((0..channels).filter(|&channel| known.channels[channel] > least_channel));
    let limits: [f64; MAX_PANEL_WIDTH] = std::array::from_fn(|i| {
        if raw[i] > least { FAINT * balanced[i] / live.len() as f64 } else { 0.0 }
    });
    let mut faint = [0u32; MAX_PANEL_WIDTH];
    found.taps = vec![0.0; if taps > 1 { taps } else { 0 }];
    for &channel in &live {
        let energies = &mut [0.0; MAX_PANEL_WIDTH][..width];
        for tap in 0..taps {
            energies
                .iter_mut()
                .zip(row(tap, channel))
                .for_each(|(sum, &weight)| *sum += square(weight));
        }
        for (tap, sum) in found.taps.iter_mut().enumerate() {
            *sum += weighted_energy(row(tap, channel), &say) * inverses[channel];
        }
        let mut count = 0;
        for ((energy, limit), faint) in energies.iter().zip(&limits).zip(&mut faint) {
            let is_faint = u32::from(energy * inverses[channel] < *limit);
            (*faint, count) = (*faint + is_faint, count + is_faint);
        }
        found.channels[channel] = count.into();
    }
    found.live_filters = raw.iter().filter(|&&energy| energy > least).count();
    found.has_uneven_filter = faint.iter().any(|&faint| is_half_faint(faint.into(), live.len()));
    found
}

/// The square of any float fits a double.
#[inline(always)]
fn square(weight: f32) -> f64 {
    f64::from(weight) * f64::from(weight)
}

/// The sum of the squares of a panel's row, each times its factor.
#[inline(always)]
fn weighted_energy(row: &[f32], factors: &[f64; MAX_PANEL_WIDTH]) -> f64 {
    // Four sums side by side make a vector, and a panel's width is a multiple of four.
    let mut sums = [0.0; 4];
    for (weights, factors) in row.as_chunks::<4>().0.iter().zip(factors.as_chunks::<4>().0) {
        for i in 0..4 {
            sums[i] += square(weights[i]) * factors[i];
        }
    }
    sums.iter().sum()
}
