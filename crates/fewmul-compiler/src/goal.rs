//! What a caller asks of the search.

use fewmul_ir::NodeId;

use crate::{AlgorithmId, Algorithms, Schedule};

/// How nodes are grouped into steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Grouping {
    /// Each node is a step.
    Separate,
    /// The first node that is left takes its largest match, whatever that costs.
    Greedy,
    /// The cheapest cover: the set of steps that computes each node once, at the least cost.
    #[default]
    Cheapest,
}

/// How far the timing of a segment's candidates has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The candidates that are dealt with. In the last report it equals `total`.
    pub done: usize,
    /// The candidates on the shortlist.
    pub total: usize,
}

/// A step's nodes and candidate, in a form that can be stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// The nodes' positions in their segment's graph.
    pub nodes: Vec<usize>,
    /// The candidate's algorithms.
    pub algorithm: Algorithms,
    /// The candidate's schedule.
    pub schedule: Schedule,
}

impl Decision {
    pub(crate) fn new(nodes: &[NodeId], algorithm: Algorithms, schedule: Schedule) -> Self {
        Self { nodes: nodes.iter().map(|id| id.index()).collect(), algorithm, schedule }
    }
}

/// How a plan is chosen.
#[derive(Clone, Copy, Default)]
pub struct Goal<'a> {
    /// Where an algorithm that [satisfies](AlgorithmId::satisfies) this applies, no other is chosen.
    pub preferred: Option<AlgorithmId>,
    /// How nodes are grouped.
    pub grouping: Grouping,
    /// Whether the least memory counts, rather than the least time.
    pub is_frugal: bool,
    /// With this callback, candidates are timed, and it is told the progress.
    pub tuning: Option<&'a dyn Fn(Progress)>,
    /// [`Plan::decisions`](crate::Plan::decisions) of an earlier plan. A segment follows its own if
    /// they all still apply and fit the memory, and is planned afresh otherwise.
    pub earlier: &'a [Vec<Decision>],
}
