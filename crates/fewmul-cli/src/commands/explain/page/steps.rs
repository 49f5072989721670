//! The figures and the wording that the page has for each step and each family of algorithms.

use std::slice;

use fewmul::{Device, StepReport, internal::size};
use itertools::Itertools;

use crate::{
    commands::{
        bench::profile::{Profile, Speed},
        explain::{
            breakdown::{Breakdown, Family},
            facts::{self, Fact},
        },
    },
    text,
};

/// The style sheet has this many colours, as classes from `c0` on. Further families are grey.
const COLOURS: usize = 7;
const SLOWEST_STEPS: usize = 10;

/// The time of a step or of a family, as a bar with its labels.
pub struct Time {
    /// The family's class in the style sheet.
    pub colour: String,
    /// In percent of the chart's width.
    pub bar_length: f64,
    pub duration: String,
    pub share: String,
}

impl Time {
    /// `family` is a place in the breakdown, and `full` the seconds that would fill the chart.
    fn new(breakdown: &Breakdown, family: usize, seconds: Option<f64>, full: Option<f64>) -> Self {
        let [duration, share] = breakdown.cells(seconds);
        let colour = if family < COLOURS { format!("c{family}") } else { "grey".to_owned() };
        let bar_length = seconds.zip(full).map_or(0.0, |(own, full)| 100.0 * own / full);
        Self { colour, bar_length, duration, share }
    }
}

/// Where the time goes: by family of algorithms, and in the slowest steps.
pub struct Charts<'a> {
    pub total: String,
    pub longest: String,
    pub families: Vec<(&'a Family, Time)>,
    /// Indices of steps, the slowest first.
    pub slowest: Vec<usize>,
}

impl<'a> Charts<'a> {
    /// Returns `None` if no step takes time.
    pub fn of(breakdown: &'a Breakdown) -> Option<Self> {
        let (total, slowest) = (breakdown.total_seconds, breakdown.slowest(SLOWEST_STEPS));
        let families = breakdown.families.iter().enumerate();
        let families =
            families.map(|(at, own)| (own, Time::new(breakdown, at, own.seconds, total)));
        let longest = text::duration(breakdown.seconds[*slowest.first()?]?);
        Some(Self { total: text::duration(total?), longest, families: families.collect(), slowest })
    }
}

/// What a step's card, its box in the graph and its bars show.
pub struct Step<'a> {
    pub report: &'a StepReport,
    pub number: String,
    pub operators: String,
    pub shape: String,
    pub first_node: String,
    pub time: Time,
    /// The lines of its card that are plain text.
    pub facts: Vec<Fact>,
}

/// `profile` is present if the times in `breakdown` were measured.
pub fn describe<'a>(
    reports: &'a [StepReport],
    breakdown: &Breakdown,
    profile: Option<&Profile>,
) -> Vec<Step<'a>> {
    let longest = breakdown.slowest(1).first().and_then(|&index| breakdown.seconds[index]);
    let step = |(index, report): (usize, &'a StepReport)| {
        let family =
            breakdown.families.iter().position(|own| own.steps.binary_search(&index).is_ok());
        let time = Time::new(breakdown, family.unwrap_or(0), breakdown.seconds[index], longest);
        let speed = profile.map(|profile| &profile.steps[index].speed);
        let [weights, scratch, tensors] =
            [report.weight_bytes, report.workspace_bytes, report.tensor_bytes].map(size::format);
        let mut facts = vec![
            ("runs", facts::placement(report)),
            ("does", facts::work(slice::from_ref(report)).unwrap_or_default()),
            ("time", describe_time(report, &time, speed.is_some())),
            ("speed", speed.map(describe_speed).unwrap_or_default()),
            ("memory", format!("{weights} of weights, {scratch} of scratch, {tensors} of tensors")),
        ];
        facts.retain(|(_, fact)| !fact.is_empty());
        let [number, operators, _, shape] = text::step_cells(index, report);
        Step { report, number, operators, shape, first_node: text::first_node(report), time, facts }
    };
    reports.iter().enumerate().map(step).collect()
}

fn describe_time(step: &StepReport, Time { duration, share, .. }: &Time, has_run: bool) -> String {
    let how = if step.device.parse().is_ok_and(Device::is_fpga) { "simulated" } else { "measured" };
    match (has_run, step.estimated_seconds.map(text::duration)) {
        (true, Some(guess)) => format!("{duration} {how}, {share} of the run; {guess} estimated"),
        (true, None) => format!("{duration} {how}, {share} of the run"),
        (false, Some(_)) => format!("{duration} estimated, {share} of the run"),
        (false, None) => "no estimate".to_owned(),
    }
}

fn describe_speed(speed: &Speed) -> String {
    let of_peak = |share: Option<f64>, what| Some(format!("{} of {what}", text::percent(share?)));
    let parts = [
        speed.gflops.map(|rate| format!("{rate:.1} GFLOP/s by the model's count")),
        of_peak(speed.compute_share, "peak compute"),
        of_peak(speed.bandwidth_share, "peak bandwidth"),
    ];
    parts.iter().flatten().join(", ")
}
