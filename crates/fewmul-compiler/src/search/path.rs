//! The cheapest cover, as a shortest path.
//!
//! A state is the first node that is not computed yet, together with the later ones that are. A candidate
//! that starts at that node leads to another state. Where no later node is computed, the state is a
//! barrier, at which all paths that reach it compete. Between barriers, the states enumerate the
//! choices that reach across: which branch absorbs an addition, and which layers fuse horizontally.

use std::collections::{BTreeMap, HashSet};

use fewmul_ir::{Fault, interrupt};

use super::{
    order,
    space::{Cover, Fusion, Scored, Space},
};
use crate::{Backend, Failure};

/// The states that are kept at one node. Real networks have far fewer, so their result is exact.
const MOST_STATES: usize = 256;
/// The most nodes that a state may have computed ahead.
const MOST_AHEAD: usize = 32;
/// The trade-offs between time and memory that are kept for one state.
const MOST_LABELS: usize = 96;
/// Very large graphs keep fewer of both, so that the work stays about linear.
const LABELS_IN_ALL: usize = 100_000;

type Cost<'a, B> = &'a dyn Fn(&Scored<<B as Backend>::Choice>) -> f64;

/// One path to a state, as in a label-setting search.
#[derive(Clone, Copy, Default)]
struct Label {
    cost: f64,
    weights: usize,
    peak: usize,
    /// The last candidate, and the place in the trail of the label that it was made from.
    last: Option<(usize, usize)>,
}

impl Label {
    fn bytes(&self) -> usize {
        self.weights.saturating_add(self.peak)
    }
}

/// The cover whose candidates have the least `cost` together.
pub fn cheapest<B: Backend>(space: &Space<B>, cost: Cost<B>) -> Result<Cover, Failure> {
    Ok(covers(space, cost, 1)?.swap_remove(0))
}

/// Covers from the fastest to the smallest, each slower and smaller than the one before.
pub fn trade_offs<B: Backend>(space: &Space<B>) -> Result<Vec<Cover>, Failure> {
    let labels = (LABELS_IN_ALL / space.order.len().max(1)).clamp(2, MOST_LABELS);
    covers(space, &|own| own.seconds, labels)
}

/// Gives the first node that is left its largest match, and that match its cheapest candidate.
pub fn greedy<B: Backend>(space: &Space<B>) -> Cover {
    let mut banned = HashSet::new();
    loop {
        let mut is_done = vec![false; space.order.len()];
        let mut candidates = Vec::new();
        for place in 0..is_done.len() {
            let is_free = |fusion: &&Fusion| !fusion.places.iter().any(|&place| is_done[place]);
            let free = space.starting_at(place).iter().filter(is_free);
            let allowed = free
                .filter_map(|fusion| space.best_of(fusion))
                .filter(|own| !banned.contains(&own.fusion));
            if let Some(own) = allowed.max_by_key(|own| space.fusions[own.fusion].places.len()) {
                space.fusions[own.fusion].places.iter().for_each(|&place| is_done[place] = true);
                candidates.push(own.index);
            }
        }
        match order::executable(space, &candidates) {
            Ok(cover) => return cover,
            Err(stuck) => ban(&mut banned, stuck),
        }
    }
}

/// Rules out horizontal fusions that wait for each other: the first few one by one, which spares those
/// that are only held up by them, and then all at once.
fn ban(banned: &mut HashSet<usize>, stuck: Vec<usize>) {
    let count = if banned.len() < 4 { 1 } else { stuck.len() };
    banned.extend(&stuck[..count]);
}

fn covers<B: Backend>(
    space: &Space<B>,
    cost: Cost<B>,
    most_labels: usize,
) -> Result<Vec<Cover>, Failure> {
    let mut banned = HashSet::new();
    loop {
        let paths = shortest_paths(space, cost, most_labels, &banned)?;
        match paths.iter().map(|candidates| order::executable(space, candidates)).collect() {
            Ok(covers) => return Ok(covers),
            Err(stuck) => ban(&mut banned, stuck),
        }
    }
}

fn shortest_paths<B: Backend>(
    space: &Space<B>,
    cost: Cost<B>,
    most_labels: usize,
    banned: &HashSet<usize>,
) -> Result<Vec<Vec<usize>>, Failure> {
    let (alone, most_states) =
        (space.seconds_alone(), (LABELS_IN_ALL / space.order.len().max(1)).clamp(16, MOST_STATES));
    let start = Label { peak: least_peak(space), ..Label::default() };
    // By the first place that is left, and then by the later places that are done.
    let mut pending = BTreeMap::from([(0, BTreeMap::from([(Vec::new(), vec![start])]))]);
    let mut trail = Vec::new();
    loop {
        if interrupt::requested() {
            return Err(Fault::Interrupted.into());
        }
        let (place, states) = pending.pop_first().expect("any node can be a step of its own");
        let mut states: Vec<(Vec<usize>, _)> = states.into_iter().collect();
        states.iter_mut().for_each(|(_, labels)| keep_best(labels, most_labels));
        if place == space.order.len() {
            return Ok(paths_to(&states[0].1, &trail));
        }
        if states.len() > most_states {
            let behind = |(done, labels): &(Vec<usize>, Vec<Label>)| {
                labels[0].cost - done.iter().map(|&place| alone[place]).sum::<f64>()
            };
            states.sort_by(|a, b| behind(a).total_cmp(&behind(b)));
            states.truncate(most_states);
        }

        for (done, labels) in states {
            let first = trail.len();
            trail.extend(labels.iter().map(|label| label.last));
            for fusion in space.starting_at(place) {
                let is_open = space.candidates_of(fusion).any(|own| !banned.contains(&own.fusion));
                if !is_open || fusion.places.iter().any(|place| done.contains(place)) {
                    continue;
                }
                let (next, later) = advance(place, &done, &fusion.places);
                if later.len() > MOST_AHEAD {
                    continue;
                }
                let reached = pending.entry(next).or_default().entry(later).or_default();
                for own in space.candidates_of(fusion) {
                    reached.extend(labels.iter().zip(first..).map(|(label, from)| Label {
                        cost: label.cost + cost(own),
                        weights: label.weights.saturating_add(own.candidate.weight_bytes),
                        peak: label.peak.max(space.peak_bytes(own.index)),
                        last: Some((own.index, from)),
                    }));
                }
            }
        }
    }
}

/// The state after `added` is computed too.
fn advance(place: usize, done: &[usize], added: &[usize]) -> (usize, Vec<usize>) {
    let mut later = [done, added].concat();
    later.sort_unstable();
    let run = later.iter().zip(place..).take_while(|&(&done, next)| done == next).count();
    later.drain(..run);
    (place + run, later)
}

/// A peak that no cover stays under. Differences below it do not matter, and would only add labels.
fn least_peak<B: Backend>(space: &Space<B>) -> usize {
    let mut least = vec![usize::MAX; space.order.len()];
    for index in 0..space.candidates.len() {
        for &place in &space.fusion_of(index).places {
            least[place] = least[place].min(space.peak_bytes(index));
        }
    }
    least.into_iter().max().unwrap_or(0)
}

/// Sorts by cost, and drops each label that another beats in every way. If there are still too many,
/// an even selection stays, with the cheapest and the smallest.
fn keep_best(labels: &mut Vec<Label>, most: usize) {
    labels.sort_by(|a, b| a.cost.total_cmp(&b.cost).then(a.bytes().cmp(&b.bytes())));
    if most == 1 {
        return labels.truncate(1);
    }
    let mut kept: Vec<Label> = Vec::new();
    for label in labels.drain(..) {
        let beats = |other: &Label| other.weights <= label.weights && other.peak <= label.peak;
        if !kept.iter().rev().any(beats) {
            kept.push(label);
        }
    }
    if kept.len() > most {
        let smallest = (0..kept.len()).min_by_key(|&i| kept[i].bytes());
        let mut chosen: Vec<_> =
            (0..most).map(|i| i * (kept.len() - 1) / (most - 1)).chain(smallest).collect();
        chosen.sort_unstable();
        chosen.dedup();
        kept = chosen.into_iter().map(|i| kept[i]).collect();
    }
    *labels = kept;
}

/// The candidates of each final label that is smaller than all the cheaper ones.
fn paths_to(labels: &[Label], trail: &[Option<(usize, usize)>]) -> Vec<Vec<usize>> {
    let mut least = None;
    let is_smaller = |label: &&Label| {
        let is_smaller = least.is_none_or(|least| label.bytes() < least);
        least = if is_smaller { Some(label.bytes()) } else { least };
        is_smaller
    };
    let path = |label: &Label| {
        let backwards = std::iter::successors(label.last, |&(_, from)| trail[from]);
        backwards.map(|(index, _)| index).collect()
    };
    labels.iter().filter(is_smaller).map(path).collect()
}
