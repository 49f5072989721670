//! Says why each step is not something else.

use std::collections::HashMap;

use super::space::{Cover, Fusion, Scored, Space};
use crate::{Alternative, Backend, Step, matcher::DeclineReason};

/// The steps of `cover`, each with the candidates and the fusions that were passed over.
pub fn explained_steps<B: Backend>(space: &Space<B>, cover: &Cover) -> Vec<Step<B::Choice>> {
    let shares = space.shares(cover);
    let mut by_node: HashMap<_, Vec<_>> = HashMap::new();
    for &(template, cause) in &space.declined {
        let (DeclineReason::Loses(id) | DeclineReason::Cycle(id)) = cause;
        let label = space.graph[id].label();
        let reason = match cause {
            DeclineReason::Loses(_) => format!("the result of '{label}' is needed elsewhere"),
            DeclineReason::Cycle(_) => format!("it would form a cycle through '{label}'"),
        };
        by_node.entry(id).or_default().push(Alternative::new(fusion_name(template), reason));
    }
    let explain = |&index: &usize| {
        let (chosen, fusion) = (&space.candidates[index], space.fusion_of(index));
        let mut declined = fusion.declined.clone();
        let mut others: Vec<_> =
            space.candidates_of(fusion).filter(|own| own.index != index).collect();
        others.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        for other in others {
            // Of an algorithm's schedules, the best speaks for all.
            let name = other.candidate.algorithm.to_string();
            if other.candidate.algorithm != chosen.candidate.algorithm
                && declined.iter().all(|d| d.algorithm != name)
            {
                let seconds =
                    if other.is_measured { chosen.seconds } else { chosen.candidate.seconds };
                declined.push(Alternative::new(name, comparison(other, seconds)));
            }
        }
        declined.extend(larger_fusions(space, fusion, &shares, chosen.is_measured));
        for alternative in fusion.found.nodes.iter().filter_map(|id| by_node.get(id)).flatten() {
            if !declined.contains(alternative) {
                declined.push(alternative.clone());
            }
        }
        Step { declined, ..space.step(index) }
    };
    cover.iter().map(explain).collect()
}

fn fusion_name(template: &str) -> String {
    format!("fusion: {template}")
}

/// Compares a candidate with what the plan takes in its place, in seconds of the same kind.
fn comparison<C>(other: &Scored<C>, seconds: f64) -> String {
    let (how, own) = match other.is_measured {
        true => ("measured", other.seconds),
        false => ("estimated", other.candidate.seconds),
    };
    match own / seconds {
        ratio if ratio >= 1.0 => format!("{how} {ratio:.2} times as slow"),
        ratio => {
            format!("{how} {ratio:.2} of the time, but the whole plan or its memory would lose")
        }
    }
}

/// For each template, the best match that starts where `fusion` does and takes in other nodes.
fn larger_fusions<B: Backend>(
    space: &Space<B>,
    fusion: &Fusion,
    shares: &[f64],
    is_tuned: bool,
) -> Vec<Alternative> {
    let reaches_out =
        |other: &&Fusion| other.places.iter().any(|place| !fusion.places.contains(place));
    let compare = |other: &Fusion| {
        let instead: f64 = other.places.iter().map(|&place| shares[place]).sum();
        let (rank, reason) = match space.best_of(other) {
            Some(best) if is_tuned && !best.is_measured => {
                (f64::MAX, "not on the shortlist for timing".to_owned())
            }
            Some(best) => (best.seconds / instead, comparison(best, instead)),
            None => (f64::INFINITY, other.declined.first()?.reason.clone()),
        };
        Some((rank, Alternative::new(fusion_name(other.found.template), reason)))
    };
    let larger = space.starting_at(fusion.places[0]).iter().filter(reaches_out);
    let mut all: Vec<_> = larger.filter_map(compare).collect();
    all.sort_by(|a, b| a.1.algorithm.cmp(&b.1.algorithm).then(a.0.total_cmp(&b.0)));
    all.dedup_by(|a, b| a.1.algorithm == b.1.algorithm);
    all.into_iter().map(|(_, alternative)| alternative).collect()
}
