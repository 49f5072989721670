//! Replaces the estimates of the promising candidates by measurements.
//!
//! A candidate is timed as a step of a whole plan, so its weights are as cold and its operands as warm as
//! they will be in use. Each trial plan holds as many untimed candidates as fit together. It takes turns
//! with the untuned plan, whose time shows how the machine's speed drifts.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use fewmul_ir::{Budget, Fault, Tensor, TensorView};

use super::{
    Lowered, fastest_that_fits, path,
    space::{Cover, Fusion, Scored, Space},
};
use crate::{Backend, Executable, Failure, Progress, StepEvent};

/// A candidate's other schedules are timed too if it is within this factor of the untuned plan.
const VARIED: f64 = 1.05;
/// Candidates that take a smaller share of the plan cannot be told from noise.
const LEAST_SHARE: f64 = 0.002;
const MOST_TRIALS: usize = 24;
/// A trial has at least this many runs, and goes on until this time has passed.
const RUNS: usize = 5;
const TRIAL_TIME: Duration = Duration::from_millis(250);
/// Makes an untimed candidate the last resort.
const PENALTY: f64 = 10.0;

pub(super) fn tune<B: Backend>(
    space: &mut Space<B>,
    budget: Budget,
    progress: &dyn Fn(Progress),
) -> Result<Lowered, Failure> {
    let untuned = fastest_that_fits(space, budget)?;
    let mut untimed = shortlist(space, &untuned.cover);
    let total = untimed.len();
    if total == 0 {
        return Ok(untuned);
    }
    // A trial is in memory together with the untuned plan and the inputs.
    let mut room = untuned.budget;
    let input_bytes = space.graph.inputs().map(|id| space.graph.ty(id).bytes()).sum();
    if room.spend(input_bytes).is_err() {
        return Ok(untuned);
    }
    let sample = |(id, seed)| Tensor::sample(space.graph.ty(id).dtype, space.graph.shape(id), seed);
    let inputs = space.graph.inputs().zip(0..).map(sample).collect::<Result<Vec<_>, _>>()?;
    let inputs: Vec<_> = inputs.iter().map(Tensor::view).collect();

    // As fractions of the untuned plan's time.
    let mut samples = vec![Vec::new(); space.candidates.len()];
    let mut unit = 0.0;
    for _ in 0..MOST_TRIALS {
        progress(Progress { done: total - untimed.len().max(1), total });
        let cover = path::cheapest(space, &|own| match untimed.contains(&own.index) {
            true => own.seconds / PENALTY,
            false => own.seconds,
        })?;
        if cover.iter().filter(|index| untimed.remove(index)).count() == 0 {
            break;
        }
        // Both plans are in memory at once.
        let trial = match space.lower(cover, room) {
            Err(Failure::Plan(Fault::Memory { .. })) => continue,
            outcome => outcome?,
        };
        let times = race([&untuned, &trial], &inputs, 1)?;
        unit = times[0].iter().sum();
        for (plan, times) in [&untuned, &trial].into_iter().zip(times) {
            for (&index, time) in plan.cover.iter().zip(times) {
                samples[index].push(time / unit);
            }
        }
    }

    let estimated: f64 = untuned.cover.iter().map(|&index| space.candidates[index].seconds).sum();
    let mut best = untuned;
    if unit > 0.0 {
        for (own, samples) in space.candidates.iter_mut().zip(samples) {
            own.is_measured = !samples.is_empty();
            own.seconds = unit
                * if own.is_measured { median(samples) } else { own.seconds / estimated * PENALTY };
        }
        // The fastest of many noisy measurements flatters itself, so the winner has to win again.
        match fastest_that_fits(space, room) {
            Ok(tuned) => {
                let totals =
                    race([&best, &tuned], &inputs, 3)?.map(|times| times.iter().sum::<f64>());
                if totals[1] < totals[0] {
                    // Lowering again finds the packed weights, and charges the budget for this plan alone.
                    drop(best);
                    best = space.lower(tuned.cover.clone(), budget)?;
                }
            }
            Err(Failure::Plan(Fault::Memory { .. })) => {}
            Err(failure) => return Err(failure),
        }
    }
    progress(Progress { done: total, total });
    Ok(best)
}

/// The candidates to time, besides those of `cover`.
fn shortlist<B: Backend>(space: &mut Space<B>, cover: &Cover) -> HashSet<usize> {
    let shares = space.shares(cover);
    let least = LEAST_SHARE * shares.iter().sum::<f64>();
    let (mut shortlist, alone) = (HashSet::new(), space.seconds_alone());
    for index in 0..space.candidates.len() {
        let instead: f64 = space.fusion_of(index).places.iter().map(|&place| shares[place]).sum();
        let ratio = space.candidates[index].seconds / instead;
        if instead > least && ratio <= B::SHORTLIST && !is_needlessly_small(space, index, &alone) {
            shortlist.insert(index);
            if ratio <= VARIED {
                shortlist.extend(space.add_neighbours(index));
            }
        }
    }
    cover.iter().for_each(|index| _ = shortlist.remove(index));
    shortlist
}

/// Whether the same algorithm can take in more nodes for less than they cost alone, as a convolution
/// does with its activation.
fn is_needlessly_small<B: Backend>(space: &Space<B>, index: usize, alone: &[f64]) -> bool {
    let (own, places) = (&space.candidates[index], &space.fusion_of(index).places);
    let is_larger = |fusion: &&Fusion| {
        fusion.places.len() > places.len()
            && places.iter().all(|place| fusion.places.contains(place))
    };
    space.starting_at(places[0]).iter().filter(is_larger).any(|fusion| {
        let others = fusion.places.iter().filter(|place| !places.contains(place));
        let added: f64 = others.map(|&place| alone[place]).sum();
        let is_alike = |other: &&Scored<_>| other.candidate.algorithm == own.candidate.algorithm;
        let mut alike = space.candidates_of(fusion).filter(is_alike);
        alike.any(|other| other.seconds < own.seconds + added)
    })
}

/// The median seconds of each step of two plans that take turns, for `length` times a trial's length.
fn race(
    plans: [&Lowered; 2],
    inputs: &[TensorView],
    length: u32,
) -> Result<[Vec<f64>; 2], Failure> {
    let mut times = plans.map(|plan| vec![Vec::new(); plan.cover.len()]);
    let (start, mut runs) = (Instant::now(), 0);
    while runs < RUNS * length as usize || start.elapsed() < TRIAL_TIME * length {
        for (plan, times) in plans.iter().zip(&mut times) {
            time_once(&*plan.executable, inputs, times)?;
        }
        runs += 1;
    }
    Ok(times.map(|steps| steps.into_iter().map(median).collect()))
}

fn time_once(
    executable: &dyn Executable,
    inputs: &[TensorView],
    times: &mut [Vec<f64>],
) -> Result<(), Failure> {
    // The first run brings back whatever the caches would hold if this plan were the only one.
    executable.run(inputs, None)?;
    let mut observer = |event: StepEvent| times[event.index].push(event.elapsed.as_secs_f64());
    executable.run(inputs, Some(&mut observer)).map(drop)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
