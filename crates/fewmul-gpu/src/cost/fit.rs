//! Fits the cost model's constants to measured times.

use fewmul_compiler::fit_factors;
use serde::Deserialize;

use super::{Constants, Demand};

const TRIALS: usize = 40_000;

/// A step whose time has been measured.
#[derive(Clone, Debug, Deserialize)]
pub struct Sample {
    /// What each of the step's launches asks of the device.
    pub demands: Vec<Demand>,
    /// The measured time of the whole step.
    pub seconds: f64,
}

impl Constants {
    fn scaled(self, factors: [f64; 8]) -> Self {
        Self {
            launch_seconds: self.launch_seconds * factors[0],
            streaming_share: self.streaming_share * factors[1],
            cache_rate: self.cache_rate * factors[2],
            shared_rate: self.shared_rate * factors[3],
            fp32_rate: self.fp32_rate * factors[4],
            fp16_rate: self.fp16_rate * factors[5],
            step_cycles: self.step_cycles * factors[6],
            overhead_steps: self.overhead_steps * factors[7],
        }
    }
}

/// The constants near `start` whose estimates are closest to the samples' times.
pub fn fit(start: Constants, samples: &[Sample]) -> Constants {
    start.scaled(fit_factors(TRIALS, |factors| {
        let constants = start.scaled(factors);
        samples.iter().map(|own| constants.seconds(&own.demands) / own.seconds).collect()
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Format, Hardware, Target,
        algorithm::{BlockShape, GemmSize},
        cost::Roofline,
    };

    /// GEMMs of many shapes, as a GPU with these constants would time them.
    fn samples(
        hardware: &Hardware,
        truth: &Constants,
        formats: &[Format],
        seed: u64,
    ) -> Vec<Sample> {
        let mut random = fastrand::Rng::with_seed(seed);
        let sample = |i: usize| {
            let format = formats[i % formats.len()];
            let [pixels, k, filters] = [6..19, 4..13, 5..10].map(|bits| 1 << random.usize(bits));
            let blocks = BlockShape::shapes(&hardware.target, format)[random.usize(..6)];
            let bytes = (pixels * (k / 9 + filters) + k * filters) * format.bytes();
            let roofline = Roofline { hardware, format };
            let mut demands =
                roofline.gemm(&GemmSize { groups: 1, pixels, k, filters }, blocks, bytes);
            demands.extend(i.is_multiple_of(3).then(|| roofline.stream(8 * bytes)));
            Sample { seconds: truth.seconds(&demands), demands }
        };
        (0..150).map(sample).collect()
    }

    #[test]
    fn fitted_constants_predict_layers_that_they_were_not_fitted_to() {
        let hardware = Hardware::typical(Target::named("sm_90").unwrap());
        let start = Constants::of(&hardware.target);
        let truth = start.scaled([-0.7, -0.3, 0.4, -0.2, -0.4, -0.9, 0.6, 0.8].map(f64::exp));
        let [seen, unseen] =
            [1, 2].map(|seed| samples(&hardware, &truth, &[Format::Fp32, Format::Fp16], seed));
        let worst = |constants: Constants| {
            let miss = |own: &Sample| (constants.seconds(&own.demands) / own.seconds).ln().abs();
            unseen.iter().map(miss).fold(0.0, f64::max)
        };
        assert!(worst(start) > 0.5);
        assert!(worst(fit(start, &seen)) < 0.03, "{:?}", fit(start, &seen));
    }

    #[test]
    fn a_constant_that_no_sample_depends_on_stays() {
        let hardware = Hardware::typical(Target::named("sm_90").unwrap());
        let start = Constants::of(&hardware.target);
        let truth = Constants { fp32_rate: 80.0, ..start };
        let fitted = fit(start, &samples(&hardware, &truth, &[Format::Fp32], 1));
        assert!((fitted.fp32_rate / 80.0 - 1.0).abs() < 0.01, "{fitted:?}");
        assert!((fitted.fp16_rate / start.fp16_rate - 1.0).abs() < 0.01, "{fitted:?}");
    }
}
