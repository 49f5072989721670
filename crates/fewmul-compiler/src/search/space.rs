//! Everything that the search can choose from.

use std::ops::Range;

use fewmul_ir::{Budget, Fault, NodeId, TypedGraph, interrupt};

use super::{Lowered, lifetimes::Lifetimes, traversal};
use crate::{
    AlgorithmId, Algorithms, Alternative, Backend, Candidate, Candidates, Failure, Goal, Grouping,
    Request, Schedule, Step,
    matcher::{Flaw, Match, Matcher},
};

/// Moves that compute each node once, in an order that can be executed.
pub type Cover = Vec<usize>;

/// A match, and what the back end has said about it.
pub struct Group {
    pub found: Match,
    pub declined: Vec<Alternative>,
    /// Its nodes' places in [`Space::order`], sorted.
    pub places: Vec<usize>,
    /// The tensors that are in memory while it runs.
    live_bytes: usize,
    pub moves: Vec<usize>,
}

/// One candidate of one match.
pub struct Move<C> {
    pub index: usize,
    pub group: usize,
    pub candidate: Candidate<C>,
    /// What the search counts: the estimate, until tuning replaces it.
    pub seconds: f64,
    pub is_measured: bool,
}

pub struct Space<'a, B: Backend> {
    pub backend: &'a B,
    pub graph: &'a TypedGraph,
    preferred: Option<AlgorithmId>,
    /// The operations, in the order that the search goes through them.
    pub order: Vec<NodeId>,
    /// Sorted by their first places. The first for each place has that node alone.
    pub groups: Vec<Group>,
    pub moves: Vec<Move<B::Choice>>,
    /// The matches that cannot be steps, by their templates.
    pub flawed: Vec<(&'static str, Flaw)>,
}

impl<'a, B: Backend> Space<'a, B> {
    pub fn new(backend: &'a B, graph: &'a TypedGraph, goal: &Goal) -> Result<Self, Failure> {
        let order = traversal::depth_first(graph);
        let mut place_of = vec![0; graph.nodes().len()];
        order.iter().enumerate().for_each(|(place, id)| place_of[id.index()] = place);
        let matcher = Matcher::new(graph);
        let templates =
            if goal.grouping == Grouping::Separate { &[] } else { backend.templates(graph) };
        let mut matches: Vec<_> = order.iter().map(|&id| Match::single(id)).collect();
        let mut flawed = Vec::new();
        for found in matcher.find(templates) {
            match matcher.flaw(&found) {
                Some(flaw) => flawed.push((found.template, flaw)),
                None => matches.push(found),
            }
        }
        matches.sort_by_cached_key(|found| found.nodes.iter().map(|id| place_of[id.index()]).min());

        let (lifetimes, preferred) = (Lifetimes::new(graph), goal.preferred);
        let mut space = Self {
            backend,
            graph,
            preferred,
            order,
            groups: Vec::new(),
            moves: Vec::new(),
            flawed,
        };
        for found in matches {
            if interrupt::requested() {
                return Err(Fault::Interrupted.into());
            }
            let Candidates { viable, declined } =
                backend.candidates(Request { graph, nodes: &found.nodes, preferred });
            assert!(found.nodes.len() > 1 || !viable.is_empty(), "no way to run a node");
            let mut places: Vec<_> = found.nodes.iter().map(|id| place_of[id.index()]).collect();
            places.sort_unstable();
            let (live_bytes, group) = (lifetimes.during(graph, &found), space.groups.len());
            space.groups.push(Group { found, declined, places, live_bytes, moves: Vec::new() });
            viable.into_iter().for_each(|candidate| _ = space.add(group, candidate));
        }
        Ok(space)
    }

    fn add(&mut self, group: usize, candidate: Candidate<B::Choice>) -> usize {
        let (index, seconds) = (self.moves.len(), candidate.seconds);
        self.groups[group].moves.push(index);
        self.moves.push(Move { index, group, candidate, seconds, is_measured: false });
        index
    }

    /// The move of a group with this algorithm and schedule. It is added if the group has the
    /// algorithm under another schedule, and the back end can run it under this one.
    pub fn find_or_add(
        &mut self,
        group: usize,
        algorithm: &Algorithms,
        schedule: Schedule,
    ) -> Option<usize> {
        let Group { moves, found, .. } = &self.groups[group];
        let moves = moves.iter().map(|&index| &self.moves[index]);
        let mut alike = moves.filter(|own| own.candidate.algorithm == *algorithm);
        if let Some(known) = alike.clone().find(|own| own.candidate.schedule == schedule) {
            return Some(known.index);
        }
        let request = Request { graph: self.graph, nodes: &found.nodes, preferred: self.preferred };
        let candidate = self.backend.reschedule(request, &alike.next()?.candidate, schedule)?;
        Some(self.add(group, candidate))
    }

    /// Adds the neighbouring schedules of a move, and returns the moves that are new.
    pub fn add_neighbours(&mut self, index: usize) -> Range<usize> {
        let (&Move { group, ref candidate, .. }, first) = (&self.moves[index], self.moves.len());
        let algorithm = candidate.algorithm.clone();
        for schedule in self.backend.neighbours(candidate) {
            self.find_or_add(group, &algorithm, schedule);
        }
        first..self.moves.len()
    }

    pub fn group_of(&self, index: usize) -> &Group {
        &self.groups[self.moves[index].group]
    }

    /// The groups whose first node is at `place`.
    pub fn starting_at(&self, place: usize) -> &[Group] {
        let before = |place| self.groups.partition_point(|group| group.places[0] < place);
        &self.groups[before(place)..before(place + 1)]
    }

    /// A group's cheapest move, if it has any.
    pub fn best_of(&self, group: &Group) -> Option<&Move<B::Choice>> {
        group
            .moves
            .iter()
            .map(|&index| &self.moves[index])
            .min_by(|a, b| a.seconds.total_cmp(&b.seconds))
    }

    /// The estimate for each place's node as a step of its own.
    pub fn seconds_alone(&self) -> Vec<f64> {
        let singles = self.groups.iter().filter(|group| group.places.len() == 1);
        let estimates = |group: &Group| {
            group.moves.iter().map(|&i| self.moves[i].candidate.seconds).fold(f64::MAX, f64::min)
        };
        singles.map(estimates).collect()
    }

    /// Each place's part of the seconds of `cover`, in proportion to what it would take alone.
    pub fn shares(&self, cover: &Cover) -> Vec<f64> {
        let mut shares: Vec<_> = self.seconds_alone().iter().map(|s| s.max(f64::EPSILON)).collect();
        for &index in cover {
            let places = &self.group_of(index).places;
            let scale = self.moves[index].seconds / places.iter().map(|&p| shares[p]).sum::<f64>();
            places.iter().for_each(|&place| shares[place] *= scale);
        }
        shares
    }

    /// The memory that is in use while a move runs, besides all the weights.
    pub fn peak_bytes(&self, index: usize) -> usize {
        self.group_of(index).live_bytes.saturating_add(self.moves[index].candidate.workspace_bytes)
    }

    /// An estimate of a cover's memory.
    pub fn bytes(&self, cover: &Cover) -> usize {
        let weights = cover.iter().map(|&index| self.moves[index].candidate.weight_bytes);
        let peak = cover.iter().map(|&index| self.peak_bytes(index)).max().unwrap_or(0);
        weights.fold(peak, usize::saturating_add)
    }

    pub fn step(&self, index: usize) -> Step<B::Choice> {
        let Match { nodes, results, .. } = self.group_of(index).found.clone();
        Step {
            nodes,
            results,
            candidate: self.moves[index].candidate.clone(),
            declined: Vec::new(),
        }
    }

    pub(super) fn lower(&self, cover: Cover, mut budget: Budget) -> Result<Lowered, Failure> {
        let steps: Vec<_> = cover.iter().map(|&index| self.step(index)).collect();
        let executable = self.backend.lower(self.graph, &steps, &mut budget)?;
        Ok(Lowered { cover, executable, budget })
    }
}
