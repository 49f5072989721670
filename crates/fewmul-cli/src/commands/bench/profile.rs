//! Each step's measured time, and how near that is to what the machine can do.

use fewmul::{Peak, Session, StepReport, TensorView};
use itertools::chain;
use serde::Serialize;

use crate::{Result, console, table, text};

const KEY: &str = "\
GFLOP/s    by the model's own count, at two for a multiply-add; Winograd can take it over the peak
compute    the multiply-adds really performed, as a share of the peak
bandwidth  the weights read, as a share of the peak; it can pass 100% if they stay in a cache";

#[derive(Serialize)]
pub struct Profile {
    /// The machine's limits, which are measured only for the CPU.
    pub peak: Option<Peak>,
    pub steps: Vec<StepTiming>,
}

#[derive(Serialize)]
pub struct StepTiming {
    #[serde(flatten)]
    pub step: StepReport,
    #[serde(flatten)]
    pub speed: Speed,
}

/// How fast steps ran. A rate is absent where there is no such work, or no peak to compare it with.
#[derive(Serialize)]
pub struct Speed {
    pub median_seconds: f64,
    /// The rate by the model's own count of work, so that algorithms and runtimes can be compared.
    pub gflops: Option<f64>,
    /// The multiply-adds really performed, as a share of the peak. It tells how good the kernel is.
    pub compute_share: Option<f64>,
    /// The weights read, as a share of the peak. Activations mostly stay in the caches.
    pub bandwidth_share: Option<f64>,
}

impl Speed {
    fn of(steps: &[&StepReport], seconds: f64, peak: Option<Peak>) -> Self {
        let rate = |work: fn(&StepReport) -> f64| {
            let total: f64 = steps.iter().copied().map(work).sum();
            Some(total / seconds).filter(|rate| rate.is_normal())
        };
        let share = |work, best: fn(Peak) -> f64| Some(rate(work)? / best(peak?));
        Self {
            median_seconds: seconds,
            gflops: rate(|step| step.macs as f64).map(gflops),
            compute_share: share(|step| step.multiplications as f64, |peak| peak.macs_per_second),
            bandwidth_share: share(|step| step.weight_bytes as f64, |peak| peak.bytes_per_second),
        }
    }

    fn cells(&self, total_seconds: f64) -> [String; 5] {
        let share = Some(self.median_seconds / total_seconds).filter(|share| share.is_finite());
        [
            text::duration(self.median_seconds),
            text::or_dash(share, text::percent),
            text::or_dash(self.gflops, |rate| format!("{rate:.1}")),
            text::or_dash(self.compute_share, text::percent),
            text::or_dash(self.bandwidth_share, text::percent),
        ]
    }
}

impl Profile {
    /// Takes each step's median over `runs` runs. The session should be warm.
    pub fn measure(session: &Session, inputs: &[(&str, TensorView)], runs: usize) -> Result<Self> {
        // The same inputs give the same steps, in the same order.
        let mut steps: Vec<(StepReport, Vec<f64>)> = Vec::new();
        for _ in 0..runs {
            let mut index = 0;
            session.profile(inputs, |step, elapsed| {
                if index == steps.len() {
                    steps.push((step.clone(), Vec::new()));
                }
                steps[index].1.push(elapsed.as_secs_f64());
                index += 1;
            })?;
        }
        // The peak comes last, because measuring it empties the caches. It is not essential.
        let peak = session.measure_peak().unwrap_or_else(|error| {
            console::note(format_args!("note: the machine's peak was not measured: {error}"));
            None
        });
        let timing = |(step, mut seconds): (_, Vec<_>)| StepTiming {
            speed: Speed::of(&[&step], quantile(&mut seconds, 0.5), peak),
            step,
        };
        Ok(Self { peak, steps: steps.into_iter().map(timing).collect() })
    }

    /// A row for each step and one for them all, and what the columns mean.
    pub fn render(&self) -> String {
        let steps = self.steps.iter().map(|timing| &timing.step);
        let total = self.steps.iter().fold(0.0, |sum, timing| sum + timing.speed.median_seconds);
        let titles =
            [">median", ">share", ">GFLOP/s", ">compute", ">bandwidth", ">estimate", "nodes"];
        let row = |head: [String; 4], speed: &Speed, estimate, nodes| {
            chain!(head, speed.cells(total), [text::or_dash(estimate, text::duration), nodes])
                .collect()
        };
        let rows = self.steps.iter().enumerate().map(|(at, StepTiming { step, speed })| {
            row(text::step_cells(at, step), speed, step.estimated_seconds, text::first_node(step))
        });
        let speed = Speed::of(&Vec::from_iter(steps.clone()), total, self.peak);
        let estimate = steps.filter_map(|step| step.estimated_seconds).reduce(|a, b| a + b);
        let rows = rows.chain([row(table::all_steps(), &speed, estimate, String::new())]);
        let peak = self.peak.map_or_else(|| "not measured".to_owned(), describe_peak);
        format!("{}\n\n{KEY}\npeak       {peak}", table::render_steps(&titles, rows))
    }
}

pub fn describe_peak(peak: Peak) -> String {
    let (compute, memory) = (gflops(peak.macs_per_second), peak.bytes_per_second / 1e9);
    format!("{compute:.1} GFLOP/s in registers, {memory:.1} GB/s from main memory")
}

fn gflops(macs_per_second: f64) -> f64 {
    2.0 * macs_per_second / 1e9
}

/// A quantile of one or more samples, interpolated between neighbours as NumPy does.
pub fn quantile(samples: &mut [f64], fraction: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    let position = fraction * (samples.len() - 1) as f64;
    let (below, above) = (samples[position.floor() as usize], samples[position.ceil() as usize]);
    below + (above - below) * position.fract()
}
