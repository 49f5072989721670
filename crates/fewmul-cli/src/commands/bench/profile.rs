//! Each step's measured time, and how near that is to what the machine can do.

use fewmul::{Peak, Session, StepReport, TensorView};
use serde::Serialize;

use super::quantile::quantile;
use crate::{console, error::Result, table::Table, text};

const KEY: &str = "\
GFLOP/s    by the model's own count, at two for a multiply-add; Winograd can take it over the peak
compute    the multiply-adds really performed, as a share of the peak
bandwidth  the weights read, as a share of the peak; it can pass 100% if they stay in a cache";

#[derive(Serialize)]
pub struct Profile {
    /// Only the CPU has one.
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

/// A rate is absent where there is no such work, or no peak to compare it with.
#[derive(Serialize)]
pub struct Speed {
    pub median_seconds: f64,
    /// By the model's count, so that algorithms and engines can be compared.
    pub gflops: Option<f64>,
    /// Of the multiply-adds really performed, so that it tells how good the kernel is.
    pub compute_share: Option<f64>,
    /// Of the weights alone: activations mostly stay in the caches.
    pub bandwidth_share: Option<f64>,
}

impl Speed {
    fn of<'a>(
        steps: impl Iterator<Item = &'a StepReport> + Clone,
        seconds: f64,
        peak: Option<Peak>,
    ) -> Self {
        let rate = |work: fn(&StepReport) -> f64| {
            Some(steps.clone().map(work).sum::<f64>() / seconds).filter(|rate| rate.is_normal())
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
    /// The session should be warm.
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
        // Last, because it empties the caches. The times are worth having without it.
        let peak = session.measure_peak().unwrap_or_else(|error| {
            console::note(format_args!("note: the machine's peak was not measured: {error}"));
            None
        });
        let timing = |(step, mut seconds): (_, Vec<_>)| StepTiming {
            speed: Speed::of([&step].into_iter(), quantile(&mut seconds, 0.5), peak),
            step,
        };
        Ok(Self { peak, steps: steps.into_iter().map(timing).collect() })
    }

    /// A row for each step and one for them all, and what the columns mean.
    pub fn render(&self) -> String {
        let steps = self.steps.iter().map(|timing| &timing.step);
        let total = self.steps.iter().fold(0.0, |sum, timing| sum + timing.speed.median_seconds);
        let columns =
            [">median", ">share", ">GFLOP/s", ">compute", ">bandwidth", ">estimate", "nodes"];
        let mut table = Table::new(text::STEP_COLUMNS.into_iter().chain(columns));
        let mut add_row = |head: [String; 4], speed: &Speed, estimate, nodes| {
            let tail = [text::or_dash(estimate, text::duration), nodes];
            table.add_row(head.into_iter().chain(speed.cells(total)).chain(tail));
        };
        for (index, StepTiming { step, speed }) in self.steps.iter().enumerate() {
            let head = text::step_cells(index, step);
            add_row(head, speed, step.estimated_seconds, text::first_node(step));
        }
        add_row(
            ["", "all steps", "", ""].map(String::from),
            &Speed::of(steps.clone(), total, self.peak),
            steps.filter_map(|step| step.estimated_seconds).reduce(|a, b| a + b),
            String::new(),
        );
        let peak = self.peak.map_or_else(|| "not measured".to_owned(), describe_peak);
        format!("{}\n\n{KEY}\npeak       {peak}", table.render())
    }
}

pub fn describe_peak(peak: Peak) -> String {
    let (compute, memory) = (gflops(peak.macs_per_second), peak.bytes_per_second / 1e9);
    format!("{compute:.1} GFLOP/s in registers, {memory:.1} GB/s from main memory")
}

fn gflops(macs_per_second: f64) -> f64 {
    2.0 * macs_per_second / 1e9
}
