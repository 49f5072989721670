//! A graph's stages, each with its cache of plans.

use std::{cell::Cell, sync::atomic::Ordering::Relaxed};

use fewmul_compiler::{Sequence, Stage};
use fewmul_ir::Graph;

use crate::cache::PlanCache;

pub type Stages = Sequence<Stage<PlanCache>>;

/// The stages of a session's own graph, with the numbers by which a compiled file knows them.
pub fn numbered(graph: Graph) -> Stages {
    let next = Cell::new(0);
    let cache = |stage| PlanCache::new(stage, Some(next.replace(next.get() + 1)));
    fewmul_compiler::stages(&graph.with_distinct_results(), &cache)
}

/// The stages of a graph that no saved choices are for.
pub fn unnumbered(graph: Graph) -> Stages {
    fewmul_compiler::stages(&graph.with_distinct_results(), &|stage| PlanCache::new(stage, None))
}

/// The static stages in order. Of an If, only the branch that ran last counts.
pub fn latest_path(stages: &Stages) -> Vec<&PlanCache> {
    caches(stages, |branch, latest| branch == latest)
}

/// The static stages in order, with both branches of each If.
pub fn all_caches(stages: &Stages) -> Vec<&PlanCache> {
    caches(stages, |_, _| true)
}

fn caches(stages: &Stages, counts: fn(branch: usize, latest: usize) -> bool) -> Vec<&PlanCache> {
    let mut found = Vec::new();
    for stage in stages.parts() {
        match stage {
            Stage::Static(cache) => found.push(cache),
            Stage::Branch { branches, latest, .. } => {
                let latest = latest.load(Relaxed);
                let wanted = (0..branches.len()).filter(|&branch| counts(branch, latest));
                found.extend(wanted.flat_map(|branch| caches(&branches[branch], counts)));
            }
            Stage::Loop { body, .. } => found.extend(caches(body, counts)),
            Stage::Collection(_) | Stage::Random(..) | Stage::Slice(_) => {}
        }
    }
    found
}
