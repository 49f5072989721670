//! Fits the constants of a cost model to measured times.
//!
//! The models take maxima of terms, so a constant has no gradient until its term is the largest. A
//! random search with steps of every size crosses such plateaus, and it is seeded so that it repeats.

/// The weight of the constants' distance from where they started. It only holds those in place that
/// the measurements say nothing about.
const ANCHORING: f64 = 1e-4;

/// The factor for each of `N` constants that gives the least squared logarithm of estimate over
/// measurement, so that a short layer counts as much as a long one. `ratios` gives those quotients.
pub fn fit_factors<const N: usize>(
    trials: usize,
    ratios: impl Fn([f64; N]) -> Vec<f64>,
) -> [f64; N] {
    let loss = |logarithms: [f64; N]| {
        let ratios = ratios(logarithms.map(f64::exp));
        ratios.iter().map(|ratio| ratio.ln().powi(2)).sum::<f64>() / ratios.len() as f64
            + ANCHORING * logarithms.iter().map(|by| by * by).sum::<f64>()
    };
    let (mut random, mut best) = (fastrand::Rng::with_seed(0), [0.0; N]);
    let mut least = loss(best);
    for _ in 0..trials {
        let reach = 3.0 * 1e-3f64.powf(random.f64());
        let trial = best.map(|by| match random.u8(..3) {
            0 => by + reach * (2.0 * random.f64() - 1.0),
            _ => by,
        });
        let own = loss(trial);
        if own < least {
            (best, least) = (trial, own);
        }
    }
    best.map(f64::exp)
}
