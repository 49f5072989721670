//! Everything that the search can choose from.

use std::ops::Range;

use fewmul_ir::{Budget, Fault, NodeId, TypedGraph, interrupt};

use super::{Lowered, lifetimes::Lifetimes, traversal};
use crate::{
    AlgorithmId, Algorithms, Alternative, Backend, Candidate, Candidates, Failure, Goal, Grouping,
    Request, Schedule, Step,
    matcher::{DeclineReason, Match, Matcher},
};

/// The indices of candidates that compute each node once, in an order that can be executed.
pub type Cover = Vec<usize>;

/// A match of one node or more, and what the back end has said about it.
pub struct Fusion {
    pub found: Match,
    pub declined: Vec<Alternative>,
    /// Its nodes' places in [`Space::order`], sorted.
    pub places: Vec<usize>,
    /// The tensors that are in memory while it runs.
    live_bytes: usize,
    /// Indices into [`Space::candidates`].
    pub candidates: Vec<usize>,
}

/// One candidate of one fusion, with the time that the search gives it.
pub struct Scored<C> {
    pub index: usize,
    pub fusion: usize,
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
    /// The fusions, sorted by their first places. The first for each place has that node alone.
    pub fusions: Vec<Fusion>,
    pub candidates: Vec<Scored<B::Choice>>,
    /// The matches that cannot be steps, by their templates.
    pub declined: Vec<(&'static str, DeclineReason)>,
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
        let mut declined = Vec::new();
        for found in matcher.find(templates) {
            match matcher.decline_reason(&found) {
                Some(reason) => declined.push((found.template, reason)),
                None => matches.push(found),
            }
        }
        matches.sort_by_cached_key(|found| found.nodes.iter().map(|id| place_of[id.index()]).min());

        let (lifetimes, preferred) = (Lifetimes::new(graph), goal.preferred);
        let (fusions, candidates) = Default::default();
        let mut space = Self { backend, graph, preferred, order, fusions, candidates, declined };
        for found in matches {
            if interrupt::requested() {
                return Err(Fault::Interrupted.into());
            }
            let Candidates { viable, declined } =
                backend.candidates(Request { graph, nodes: &found.nodes, preferred });
            assert!(found.nodes.len() > 1 || !viable.is_empty(), "no way to run a node");
            let mut places: Vec<_> = found.nodes.iter().map(|id| place_of[id.index()]).collect();
            places.sort_unstable();
            let (live_bytes, fusion) = (lifetimes.during(graph, &found), space.fusions.len());
            let candidates = Vec::new();
            space.fusions.push(Fusion { found, declined, places, live_bytes, candidates });
            viable.into_iter().for_each(|candidate| _ = space.add(fusion, candidate));
        }
        Ok(space)
    }

    fn add(&mut self, fusion: usize, candidate: Candidate<B::Choice>) -> usize {
        let (index, seconds) = (self.candidates.len(), candidate.seconds);
        self.fusions[fusion].candidates.push(index);
        self.candidates.push(Scored { index, fusion, candidate, seconds, is_measured: false });
        index
    }

    /// The candidate of a fusion with this algorithm and schedule. It is added if the fusion has the
    /// algorithm under another schedule, and the back end can run it under this one.
    pub fn find_or_add(
        &mut self,
        fusion: usize,
        algorithm: &Algorithms,
        schedule: Schedule,
    ) -> Option<usize> {
        let Fusion { candidates, found, .. } = &self.fusions[fusion];
        let candidates = candidates.iter().map(|&index| &self.candidates[index]);
        let mut alike = candidates.filter(|own| own.candidate.algorithm == *algorithm);
        if let Some(known) = alike.clone().find(|own| own.candidate.schedule == schedule) {
            return Some(known.index);
        }
        let request = Request { graph: self.graph, nodes: &found.nodes, preferred: self.preferred };
        let candidate = self.backend.reschedule(request, &alike.next()?.candidate, schedule)?;
        Some(self.add(fusion, candidate))
    }

    /// Adds the neighbouring schedules of a candidate, and returns the candidates that are new.
    pub fn add_neighbours(&mut self, index: usize) -> Range<usize> {
        let (&Scored { fusion, ref candidate, .. }, first) =
            (&self.candidates[index], self.candidates.len());
        let algorithm = candidate.algorithm.clone();
        for schedule in self.backend.neighbours(candidate) {
            self.find_or_add(fusion, &algorithm, schedule);
        }
        first..self.candidates.len()
    }

    pub fn fusion_of(&self, index: usize) -> &Fusion {
        &self.fusions[self.candidates[index].fusion]
    }

    /// The fusions whose first node is at `place`.
    pub fn starting_at(&self, place: usize) -> &[Fusion] {
        let before = |place| self.fusions.partition_point(|fusion| fusion.places[0] < place);
        &self.fusions[before(place)..before(place + 1)]
    }

    pub fn candidates_of(&self, fusion: &Fusion) -> impl Iterator<Item = &Scored<B::Choice>> {
        fusion.candidates.iter().map(|&index| &self.candidates[index])
    }

    /// A fusion's cheapest candidate, if it has any.
    pub fn best_of(&self, fusion: &Fusion) -> Option<&Scored<B::Choice>> {
        self.candidates_of(fusion).min_by(|a, b| a.seconds.total_cmp(&b.seconds))
    }

    /// The estimate for each place's node as a step of its own.
    pub fn seconds_alone(&self) -> Vec<f64> {
        let singles = self.fusions.iter().filter(|fusion| fusion.places.len() == 1);
        let estimates = |fusion: &Fusion| {
            self.candidates_of(fusion).map(|own| own.candidate.seconds).fold(f64::MAX, f64::min)
        };
        singles.map(estimates).collect()
    }

    /// Each place's part of the seconds of `cover`, in proportion to what it would take alone.
    pub fn shares(&self, cover: &Cover) -> Vec<f64> {
        let mut shares: Vec<_> = self.seconds_alone().iter().map(|s| s.max(f64::EPSILON)).collect();
        for &index in cover {
            let places = &self.fusion_of(index).places;
            let scale =
                self.candidates[index].seconds / places.iter().map(|&p| shares[p]).sum::<f64>();
            places.iter().for_each(|&place| shares[place] *= scale);
        }
        shares
    }

    /// The memory that is in use while a candidate runs, besides all the weights.
    pub fn peak_bytes(&self, index: usize) -> usize {
        let workspace = self.candidates[index].candidate.workspace_bytes;
        self.fusion_of(index).live_bytes.saturating_add(workspace)
    }

    /// An estimate of a cover's memory.
    pub fn bytes(&self, cover: &Cover) -> usize {
        let weights = cover.iter().map(|&index| self.candidates[index].candidate.weight_bytes);
        let peak = cover.iter().map(|&index| self.peak_bytes(index)).max().unwrap_or(0);
        weights.fold(peak, usize::saturating_add)
    }

    pub fn step(&self, index: usize) -> Step<B::Choice> {
        let Match { nodes, results, .. } = self.fusion_of(index).found.clone();
        let candidate = self.candidates[index].candidate.clone();
        Step { nodes, results, candidate, declined: Vec::new() }
    }

    pub(super) fn lower(&self, cover: Cover, mut budget: Budget) -> Result<Lowered, Failure> {
        let steps: Vec<_> = cover.iter().map(|&index| self.step(index)).collect();
        let executable = self.backend.lower(self.graph, &steps, &mut budget)?;
        Ok(Lowered { cover, executable, budget })
    }
}
