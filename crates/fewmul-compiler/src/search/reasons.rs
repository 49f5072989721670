//! Says why each step is not something else.

use std::collections::HashMap;

use super::space::{Cover, Group, Move, Space};
use crate::{Alternative, Backend, Step, matcher::Flaw};

/// The steps of `cover`, each with the candidates and the fusions that were passed over.
pub fn explained_steps<B: Backend>(space: &Space<B>, cover: &Cover) -> Vec<Step<B::Choice>> {
    let shares = space.shares(cover);
    let mut flaws: HashMap<_, Vec<_>> = HashMap::new();
    for &(template, flaw @ (Flaw::Loses(id) | Flaw::Cycle(id))) in &space.flawed {
        flaws.entry(id).or_default().push((template, flaw));
    }
    let explain = |&index: &usize| {
        let (chosen, group) = (&space.moves[index], space.group_of(index));
        let mut declined = group.declined.clone();
        let mut others: Vec<_> =
            group.moves.iter().map(|&i| &space.moves[i]).filter(|own| own.index != index).collect();
        others.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        for other in others {
            // Of an algorithm's schedules, the best speaks for all.
            let name = other.candidate.algorithm.to_string();
            if other.candidate.algorithm != chosen.candidate.algorithm
                && declined.iter().all(|d| d.algorithm != name)
            {
                let reason = match other.is_measured {
                    true => comparison(other, chosen.seconds),
                    false => comparison(other, chosen.candidate.seconds),
                };
                declined.push(Alternative::new(name, reason));
            }
        }
        declined.extend(larger_fusions(space, group, &shares, chosen.is_measured));
        for &(template, flaw) in group.found.nodes.iter().filter_map(|id| flaws.get(id)).flatten() {
            let reason = match flaw {
                Flaw::Loses(id) => {
                    format!("the result of '{}' is needed elsewhere", space.graph[id].label())
                }
                Flaw::Cycle(id) => {
                    format!("it would form a cycle through '{}'", space.graph[id].label())
                }
            };
            let alternative = Alternative::new(fusion_name(template), reason);
            if !declined.contains(&alternative) {
                declined.push(alternative);
            }
        }
        Step { declined, ..space.step(index) }
    };
    cover.iter().map(explain).collect()
}

fn fusion_name(template: &str) -> String {
    format!("fusion: {template}")
}

/// Compares a move with what the plan takes in its place, in seconds of the same kind.
fn comparison<C>(other: &Move<C>, seconds: f64) -> String {
    let (how, own) = if other.is_measured {
        ("measured", other.seconds)
    } else {
        ("estimated", other.candidate.seconds)
    };
    match own / seconds {
        ratio if ratio >= 1.0 => format!("{how} {ratio:.2} times as slow"),
        ratio => {
            format!("{how} {ratio:.2} of the time, but the whole plan or its memory would lose")
        }
    }
}

/// For each template, the best match that starts where `group` does and takes in other nodes.
fn larger_fusions<B: Backend>(
    space: &Space<B>,
    group: &Group,
    shares: &[f64],
    is_tuned: bool,
) -> Vec<Alternative> {
    let reaches_out =
        |other: &&Group| other.places.iter().any(|place| !group.places.contains(place));
    let judge = |other: &Group| {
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
    let mut all: Vec<_> =
        space.starting_at(group.places[0]).iter().filter(reaches_out).filter_map(judge).collect();
    all.sort_by(|a, b| a.1.algorithm.cmp(&b.1.algorithm).then(a.0.total_cmp(&b.0)));
    all.dedup_by(|a, b| a.1.algorithm == b.1.algorithm);
    all.into_iter().map(|(_, alternative)| alternative).collect()
}
