//! Puts chosen candidates into an order in which they can run.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
};

use super::space::{Cover, Fusion, Space};
use crate::{Backend, Decision};

/// The cover that `decisions` describe, if the back end can run each of them and they are one.
pub fn follow<B: Backend>(space: &mut Space<B>, decisions: &[Decision]) -> Option<Cover> {
    if decisions.is_empty() {
        return None;
    }
    let indices = |fusion: &Fusion| Vec::from_iter(fusion.found.nodes.iter().map(|id| id.index()));
    let fusions: HashMap<_, _> = space.fusions.iter().map(indices).zip(0..).collect();
    let find = |Decision { nodes, algorithm, schedule }: &Decision| {
        space.find_or_add(*fusions.get(nodes)?, algorithm, *schedule)
    };
    let cover = decisions.iter().map(find).collect::<Option<Vec<_>>>()?;
    let mut places = Vec::from_iter(cover.iter().flat_map(|&i| space.fusion_of(i).places.clone()));
    places.sort_unstable();
    places.into_iter().eq(0..space.order.len()).then(|| executable(space, &cover).ok())?
}

/// Sorts candidates that compute each node once so that they can run, as near to the graph's order as
/// that allows.
///
/// Two horizontal fusions can each wait for the other. The error then has the indices of the fusions that are
/// held up, the earliest first.
pub fn executable<B: Backend>(space: &Space<B>, chosen: &[usize]) -> Result<Cover, Vec<usize>> {
    let found = |step: usize| &space.fusion_of(chosen[step]).found;
    let mut step_of = vec![None; space.graph.nodes().len()];
    for step in 0..chosen.len() {
        found(step).nodes.iter().for_each(|id| step_of[id.index()] = Some(step));
    }
    let sources = |step: usize| {
        let operands = found(step).nodes.iter().flat_map(|&id| &space.graph[id].inputs);
        operands.filter_map(|id| step_of[id.index()]).filter(move |&source| source != step)
    };
    let mut followers = vec![Vec::new(); chosen.len()];
    let mut waits = vec![0; chosen.len()];
    for (step, count) in waits.iter_mut().enumerate() {
        *count = sources(step).inspect(|&source| followers[source].push(step)).count();
    }

    let entry = |step: usize| Reverse((found(step).results[0], step));
    let mut ready: BinaryHeap<_> =
        (0..chosen.len()).filter(|&s| waits[s] == 0).map(entry).collect();
    let mut cover = Vec::new();
    while let Some(Reverse((_, step))) = ready.pop() {
        cover.push(chosen[step]);
        for &follower in &followers[step] {
            waits[follower] -= 1;
            ready.extend((waits[follower] == 0).then(|| entry(follower)));
        }
    }
    let is_stuck = |&step: &usize| waits[step] > 0 && found(step).chains > 1;
    let mut stuck = Vec::from_iter((0..chosen.len()).filter(is_stuck));
    stuck.sort_by_key(|&step| found(step).results[0]);
    let fusions =
        Vec::from_iter(stuck.into_iter().map(|step| space.candidates[chosen[step]].fusion));
    if fusions.is_empty() { Ok(cover) } else { Err(fusions) }
}
