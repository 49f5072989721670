//! The order in which nodes are searched, and the one in which steps run.

use std::{cmp::Reverse, collections::BinaryHeap};

use fewmul_ir::{Graph, NodeId};

use super::space::{Cover, Space};
use crate::Backend;

/// The operations, each branch in one piece and the deepest first. A match that reaches across a
/// branch then stays open only for a short while, however the model's file has ordered its nodes.
pub fn depth_first(graph: &Graph) -> Vec<NodeId> {
    let mut depths = vec![0; graph.nodes().len()];
    for (id, node) in graph.operations() {
        depths[id.index()] = 1 + node.inputs.iter().map(|i| depths[i.index()]).max().unwrap_or(0);
    }
    let mut is_seen: Vec<_> = depths.iter().map(|&depth| depth == 0).collect();
    let mut pending: Vec<_> = graph.operations().map(|(id, _)| (id, false)).collect();
    let mut order = Vec::new();
    while let Some((id, is_ready)) = pending.pop() {
        if is_ready {
            order.push(id);
        } else if !std::mem::replace(&mut is_seen[id.index()], true) {
            pending.push((id, true));
            let first = pending.len();
            pending.extend(graph[id].inputs.iter().rev().map(|&input| (input, false)));
            pending[first..].sort_by_key(|(input, _)| depths[input.index()]);
        }
    }
    order
}

/// Sorts moves that compute each node once so that they can run, as near to the graph's order as
/// that allows.
///
/// Two sets of siblings can each wait for the other. The error then has the groups of siblings that are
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
