//! Puts chosen moves into an order in which they can run.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
};

use super::space::{Cover, Group, Space};
use crate::{Backend, Decision};

/// The cover that `decisions` describe, if the back end can run each of them and they are one.
pub fn follow<B: Backend>(space: &mut Space<B>, decisions: &[Decision]) -> Option<Cover> {
    if decisions.is_empty() {
        return None;
    }
    let indices = |group: &Group| Vec::from_iter(group.found.nodes.iter().map(|id| id.index()));
    let groups: HashMap<_, _> = space.groups.iter().map(indices).zip(0..).collect();
    let find = |Decision { nodes, algorithm, schedule }: &Decision| {
        space.find_or_add(*groups.get(nodes)?, algorithm, *schedule)
    };
    let cover = decisions.iter().map(find).collect::<Option<Vec<_>>>()?;
    let mut places = Vec::from_iter(cover.iter().flat_map(|&i| space.group_of(i).places.clone()));
    places.sort_unstable();
    places.into_iter().eq(0..space.order.len()).then(|| executable(space, &cover).ok())?
}

/// Sorts moves that compute each node once so that they can run, as near to the graph's order as
/// that allows.
///
/// Two horizontal fusions can each wait for the other. The error then has the groups of those that are
/// held up, the earliest first.
pub fn executable<B: Backend>(space: &Space<B>, moves: &[usize]) -> Result<Cover, Vec<usize>> {
    let found = |step: usize| &space.group_of(moves[step]).found;
    let mut step_of = vec![None; space.graph.nodes().len()];
    for step in 0..moves.len() {
        found(step).nodes.iter().for_each(|id| step_of[id.index()] = Some(step));
    }
    let sources = |step: usize| {
        let operands = found(step).nodes.iter().flat_map(|&id| &space.graph[id].inputs);
        operands.filter_map(|id| step_of[id.index()]).filter(move |&source| source != step)
    };
    let mut followers = vec![Vec::new(); moves.len()];
    let mut waits = vec![0; moves.len()];
    for (step, count) in waits.iter_mut().enumerate() {
        *count = sources(step).inspect(|&source| followers[source].push(step)).count();
    }

    let entry = |step: usize| Reverse((found(step).results[0], step));
    let mut ready: BinaryHeap<_> = (0..moves.len()).filter(|&s| waits[s] == 0).map(entry).collect();
    let mut cover = Vec::new();
    while let Some(Reverse((_, step))) = ready.pop() {
        cover.push(moves[step]);
        for &follower in &followers[step] {
            waits[follower] -= 1;
            ready.extend((waits[follower] == 0).then(|| entry(follower)));
        }
    }
    let stuck = (0..moves.len()).filter(|&step| waits[step] > 0 && found(step).results.len() > 1);
    let mut stuck: Vec<_> = stuck.collect();
    stuck.sort_by_key(|&step| found(step).results[0]);
    if stuck.is_empty() {
        Ok(cover)
    } else {
        Err(stuck.into_iter().map(|step| space.moves[moves[step]].group).collect())
    }
}
