//! Picks a cover of a graph from a back end's candidates, and has it lowered.
//!
//! A cover, as in instruction selection, is a set of candidates that computes each node once. Fusion and
//! algorithm are one choice: [`space`] lists every candidate of every match, and [`path`] finds the cheapest.

mod lifetimes;
mod order;
mod path;
mod reasons;
mod space;
#[cfg(test)]
mod tests;
mod traversal;
mod tune;

use fewmul_ir::{Budget, Fault, TypedGraph};

use self::space::{Cover, Scored, Space};
use crate::{Backend, Decision, Executable, Failure, Goal, Grouping, Step};

/// How often a smaller cover is tried before the smallest.
const ATTEMPTS_TO_FIT: usize = 8;

/// A cover that is ready to run, and what is left of the budget beside it.
struct Lowered {
    cover: Cover,
    executable: Box<dyn Executable>,
    budget: Budget,
}

type Compiled<C> = (Vec<Step<C>>, Box<dyn Executable>);

/// The steps that `goal` asks for, in order, and their code.
pub(crate) fn compile<B: Backend>(
    backend: &B,
    graph: &TypedGraph,
    goal: &Goal,
    earlier: &[Decision],
    budget: &mut Budget,
) -> Result<Compiled<B::Choice>, Failure> {
    let mut space = Space::new(backend, graph, goal)?;
    let followed =
        order::follow(&mut space, earlier).and_then(|cover| space.lower(cover, *budget).ok());
    let lowered = match (followed, goal.tuning) {
        (Some(lowered), _) => lowered,
        (None, _) if goal.is_frugal => smallest(&space, path::trade_offs(&space)?.pop(), *budget)?,
        (None, Some(progress)) if goal.grouping != Grouping::Greedy => {
            tune::tune(&mut space, *budget, progress)?
        }
        (None, _) if goal.grouping == Grouping::Greedy => {
            match space.lower(path::greedy(&space), *budget) {
                Err(Failure::Plan(Fault::Memory { .. })) => fastest_that_fits(&space, *budget)?,
                outcome => outcome?,
            }
        }
        (None, _) => fastest_that_fits(&space, *budget)?,
    };
    *budget = lowered.budget;
    Ok((reasons::explained_steps(&space, &lowered.cover), lowered.executable))
}

/// The search only estimates a cover's memory, and lowering has the last word. Each refusal says by
/// how much the estimate has to come down.
fn fastest_that_fits<B: Backend>(space: &Space<B>, budget: Budget) -> Result<Lowered, Failure> {
    let mut cover = path::cheapest(space, &|own| own.seconds)?;
    let mut smaller: Option<Vec<Cover>> = None;
    for attempt in 1.. {
        let bytes = space.bytes(&cover);
        let (needed, limit) = match space.lower(cover, budget) {
            Err(Failure::Plan(Fault::Memory { needed, limit })) => (needed, limit),
            outcome => return outcome,
        };
        let covers = match &mut smaller {
            Some(covers) => covers,
            None => smaller.insert(path::trade_offs(space)?),
        };
        covers.retain(|cover| space.bytes(cover) < bytes);
        let room = if attempt < ATTEMPTS_TO_FIT { bytes.saturating_sub(needed - limit) } else { 0 };
        let next = covers.iter().find(|cover| space.bytes(cover) <= room).cloned();
        let Some(next) = next else {
            return smallest(space, covers.pop(), budget)
                .map_err(|failure| least_of(failure, needed));
        };
        cover = next;
    }
    unreachable!("each attempt leaves fewer covers")
}

/// Tries the cover with the least estimate. That knows nothing of views and of gaps in the arena, so
/// two simple ones follow: those with the least weights in the fewest steps, and in the most.
fn smallest<B: Backend>(
    space: &Space<B>,
    estimated: Option<Cover>,
    budget: Budget,
) -> Result<Lowered, Failure> {
    let mut covers = Vec::from_iter(estimated);
    for each_step in [1.0, -1.0] {
        let cost = |own: &Scored<B::Choice>| match space.fusions[own.fusion].found.chains {
            1 => own.candidate.weight_bytes as f64 + each_step,
            _ => f64::INFINITY,
        };
        covers.push(path::cheapest(space, &cost)?);
    }
    let mut outcome = space.lower(covers.remove(0), budget);
    for cover in covers {
        let Err(Failure::Plan(Fault::Memory { needed, .. })) = outcome else { break };
        outcome = space.lower(cover, budget).map_err(|failure| least_of(failure, needed));
    }
    outcome
}

/// A refusal should name the least memory that any attempt needed.
fn least_of(failure: Failure, other: usize) -> Failure {
    match failure {
        Failure::Plan(Fault::Memory { needed, limit }) => {
            Fault::Memory { needed: needed.min(other), limit }.into()
        }
        failure => failure,
    }
}
