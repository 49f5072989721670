//! What the GPU benchmarks ask of a device, beyond the public API.

use std::{ops::Range, time::Duration};

use fewmul_gpu::{
    Format, Gpu, Target,
    cost::{self, Constants, Demand, Sample},
    probe,
    replay::Replay,
};
use fewmul_ir::{Tensor, TensorView};
use serde::{Deserialize, Serialize};

use crate::{Error, Options, Session, device::gpu};

/// What came of [`replay`], besides the outputs.
#[derive(Serialize)]
pub struct Replays {
    /// For each replay, the time of one call.
    seconds: Vec<f64>,
    demands: Vec<Demand>,
}

/// Runs a model that is wholly on a GPU, and on the way times `steps` of it by the device's clock: a
/// graph of `calls` runs of them, `replays` times.
pub fn replay(
    session: &Session,
    inputs: &[(&str, TensorView)],
    steps: Range<usize>,
    [calls, replays]: [usize; 2],
) -> Result<(Vec<Tensor>, Replays), Error> {
    let (replay, mut timed) = (Replay { steps, calls, replays }, Vec::new());
    let outputs = session.run_segments(inputs, |segment, inputs| {
        let own = replay.run(&*segment.executable, inputs)?;
        let seconds = own.times.iter().map(Duration::as_secs_f64).collect();
        timed.push(Replays { seconds, demands: own.demands });
        Ok(own.outputs)
    })?;
    match <[_; 1]>::try_from(timed) {
        Ok([only]) => Ok((outputs, only)),
        Err(_) => Err(Error::Option("only a model that is one segment can be replayed".to_owned())),
    }
}

/// The one-bit products on one path, at one stride between their rows.
#[derive(Serialize)]
pub struct BitRate {
    algorithm: String,
    stride_bits: usize,
    products: u64,
    /// Half the products, if all were made.
    ones: u64,
    seconds: f64,
}

/// Runs the microbenchmark of the bit MMA, with `blocks` blocks of 128 bits for each wave.
pub fn bit_rates(options: &Options, blocks: usize) -> Result<Vec<BitRate>, Error> {
    let gpu = Gpu::new(gpu::open(options)?.0, Format::Fp32, false)?;
    let mut rates = Vec::new();
    for stride in probe::STRIDES {
        rates.extend(probe::bit_stride(&gpu, stride, blocks)?.into_iter().map(|own| BitRate {
            algorithm: own.path.to_string(),
            stride_bits: 128 * stride,
            products: own.products,
            ones: own.ones,
            seconds: own.time.as_secs_f64(),
        }));
    }
    Ok(rates)
}

/// Steps that have been timed on one model of GPU.
#[derive(Deserialize)]
pub struct Timings {
    target: String,
    samples: Vec<Sample>,
}

/// The cost model's constants, and its estimate for each sample.
#[derive(Serialize)]
pub struct Estimates {
    constants: Constants,
    seconds: Vec<f64>,
}

/// The cost model as it is, and with its constants fitted to `timings`.
pub fn fit_costs(Timings { target, samples }: &Timings) -> Result<[Estimates; 2], Error> {
    let unknown = || Error::Option(format!("there is no GPU target '{target}'"));
    let current = Constants::of(&Target::named(target).ok_or_else(unknown)?);
    let is_unusable = |own: &Sample| own.demands.is_empty() || own.seconds <= 0.0;
    if samples.is_empty() || samples.iter().any(is_unusable) {
        return Err(Error::Option("a fit needs samples, each with launches and a time".to_owned()));
    }
    Ok([current, cost::fit(current, samples)].map(|constants| Estimates {
        seconds: samples.iter().map(|own| constants.seconds(&own.demands)).collect(),
        constants,
    }))
}
