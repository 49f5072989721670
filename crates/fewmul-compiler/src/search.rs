//! Picks the cheapest cover of a graph from a back end's candidates.
//!
//! A match follows edges from a node to its only user. Those edges form a forest, and a cover cuts
//! each tree into paths, so one pass from the leaves finds the exact optimum. That also settles
//! which branch absorbs an addition.

use fewmul_ir::{NodeId, TypedGraph};

use crate::{Alternative, Backend, Candidate, template};

/// A match and the way that it runs.
#[derive(Clone, Debug)]
pub struct Step<C> {
    /// Its nodes, in the graph's order.
    pub nodes: Vec<NodeId>,
    /// Those of them whose results leave the step.
    pub results: Vec<NodeId>,
    /// The chosen candidate.
    pub candidate: Candidate<C>,
    /// What else was considered for the same nodes.
    pub declined: Vec<Alternative>,
}

impl<C> Step<C> {
    /// The node whose result the step produces.
    fn last(&self) -> NodeId {
        self.nodes[self.nodes.len() - 1]
    }
}

/// The steps of the cheapest cover, in an order that can be executed.
///
/// A node that can run with an algorithm whose name starts with `preferred` runs with no other.
pub(crate) fn cheapest_cover<B: Backend>(
    backend: &B,
    graph: &TypedGraph,
    preferred: Option<&str>,
) -> Vec<Step<B::Choice>> {
    let sole_users = template::sole_users(graph);
    let mut ending_at = vec![Vec::new(); sole_users.len()];
    for (head, _) in graph.operations() {
        let matches = template::matches_from(graph, &sole_users, backend.templates(), head);
        for step in best_of_each(backend, graph, matches, preferred) {
            ending_at[step.last().index()].push(step);
        }
    }

    // The cheapest way to compute a node together with all that only it needs.
    let mut subtree_seconds = vec![0.0; sole_users.len()];
    let mut chosen = Vec::new();
    for (id, _) in graph.operations() {
        let total = |step: &Step<_>| {
            let inputs = step.nodes.iter().flat_map(|&node| &graph[node].inputs);
            let owned =
                inputs.filter(|i| sole_users[i.index()].is_some() && !step.nodes.contains(i));
            step.candidate.seconds + owned.map(|i| subtree_seconds[i.index()]).sum::<f64>()
        };
        let steps = std::mem::take(&mut ending_at[id.index()]).into_iter();
        let best = steps.map(|step| (total(&step), step)).min_by(|a, b| a.0.total_cmp(&b.0));
        let (seconds, step) =
            best.expect("a back end has a candidate for every node that it takes");
        subtree_seconds[id.index()] = seconds;
        chosen.push(step);
    }

    let mut covered = vec![false; sole_users.len()];
    let mut cover = Vec::new();
    for step in chosen.into_iter().rev() {
        if !covered[step.last().index()] {
            step.nodes.iter().for_each(|node| covered[node.index()] = true);
            cover.push(step);
        }
    }
    cover.reverse();
    cover
}

/// The cheapest candidate of each of one node's matches.
fn best_of_each<B: Backend>(
    backend: &B,
    graph: &TypedGraph,
    matches: Vec<Vec<NodeId>>,
    preferred: Option<&str>,
) -> Vec<Step<B::Choice>> {
    let offers: Vec<_> = matches.iter().map(|nodes| backend.offer(graph, nodes)).collect();
    let available =
        |name: &&str| offers[0].candidates.iter().any(|c| c.algorithm.starts_with(name));
    let demanded = preferred.filter(available).unwrap_or_default();

    let mut steps = Vec::new();
    for (nodes, mut offer) in matches.into_iter().zip(offers) {
        offer.candidates.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let allowed = |candidate: &Candidate<_>| candidate.algorithm.starts_with(demanded);
        let Some(best) = offer.candidates.iter().position(allowed) else { continue };
        let candidate = offer.candidates.remove(best);
        for other in &offer.candidates {
            let reason = match allowed(other) {
                true => format!("estimated {:.2} times as slow", other.seconds / candidate.seconds),
                false => format!("{demanded} was asked for"),
            };
            offer.declined.push(Alternative::new(&other.algorithm, reason));
        }
        steps.push(Step {
            results: vec![nodes[nodes.len() - 1]],
            nodes,
            candidate,
            declined: offer.declined,
        });
    }
    steps
}
