//! Branches and loops. These nodes are never evaluated: the compiler cuts the graph around them, and
//! runs each inner graph on its own.

use std::{collections::BTreeSet, sync::Arc};

use super::{Graph, NodeId, Rewriter};
use crate::{
    Type,
    ops::{Signature, between_plans},
};

/// Runs the first branch if the first operand is true, and otherwise the second. The other operands are
/// the inputs of both. [`Outcome`] nodes follow it directly, and stand for the branch's outputs.
#[derive(Clone, Debug, PartialEq)]
pub struct If {
    /// The graph for true, and the one for false.
    pub branches: Arc<[Graph; 2]>,
}

impl If {
    /// Makes branches of what `outputs` need among the nodes of `graph` from position `first` on. Also
    /// gives the earlier nodes that they use.
    pub fn enclose(graph: &Graph, first: usize, outputs: [&[NodeId]; 2]) -> (Self, Vec<NodeId>) {
        let is_captured = |id: NodeId| id.index() < first && graph.constant(id).is_none();
        let needed = outputs.map(|outputs| needed_by(graph, first, outputs));
        let captured: BTreeSet<_> =
            needed.iter().flatten().copied().filter(|&id| is_captured(id)).collect();
        let branches = [0, 1].map(|i| {
            let members = Vec::from_iter(needed[i].union(&captured).copied());
            graph.copy(&members, is_captured).finish_with(outputs[i])
        });
        (Self { branches: Arc::new(branches) }, captured.into_iter().collect())
    }
}

/// Runs its body until a count is reached or a condition fails.
///
/// The operands are the count, the first condition, the first of each carried value, and whatever else
/// the body reads. The body takes the same, with the iteration's number in place of the count. It gives
/// the next condition, the next carried values, and an item for each stack. [`Outcome`] nodes follow
/// the loop directly, and stand for the last carried values and then the stacks.
#[derive(Clone, Debug, PartialEq)]
pub struct Loop {
    /// One iteration.
    pub body: Arc<Graph>,
    /// How many values go from each iteration to the next.
    pub carried: usize,
    /// What becomes of the body's other outputs.
    pub stacks: Vec<Stack>,
}

/// A result of a [`Loop`] that joins one tensor from each iteration along a new axis.
#[derive(Clone, Debug, PartialEq)]
pub struct Stack {
    /// The new axis.
    pub axis: i64,
    /// Whether the last iteration comes first.
    pub reverse: bool,
    /// The type that the model declares for one tensor, if it does, with 0 for a free size. Only a loop
    /// that never runs needs it.
    pub declared: Option<Type>,
}

impl Loop {
    /// Makes a body of what `outputs` need among the nodes of `graph` from the first of `parameters` on.
    /// Those become its first inputs. Also gives the earlier nodes that it uses, which are its others.
    pub fn enclose(
        graph: &Graph,
        parameters: &[NodeId],
        outputs: &[NodeId],
    ) -> (Arc<Graph>, Vec<NodeId>) {
        let first = parameters[0].index();
        let is_captured = |id: &NodeId| id.index() < first && graph.constant(*id).is_none();
        let mut needed = needed_by(graph, first, outputs);
        parameters.iter().for_each(|id| _ = needed.remove(id));
        let (captured, members): (Vec<_>, Vec<_>) = needed.into_iter().partition(is_captured);
        let mut body = Rewriter::new(graph);
        for &id in parameters.iter().chain(&captured) {
            body.replace(id, graph[id].as_input());
        }
        members.into_iter().for_each(|id| _ = body.copy(id));
        (Arc::new(body.finish_with(outputs)), captured)
    }
}

/// `outputs`, the nodes from position `first` on that they depend on, and the operands of those.
fn needed_by(graph: &Graph, first: usize, outputs: &[NodeId]) -> BTreeSet<NodeId> {
    let (mut needed, mut pending) = (BTreeSet::new(), outputs.to_vec());
    while let Some(id) = pending.pop() {
        if needed.insert(id) && id.index() >= first {
            pending.extend(&graph[id].inputs);
        }
    }
    needed
}

/// This result of the [`If`] or the [`Loop`] that is its operand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outcome(pub usize);

between_plans!(If, |_| Signature::new("If", 1..=usize::MAX));
between_plans!(Loop, |_| Signature::new("Loop", 2..=usize::MAX));
between_plans!(Outcome, |_| Signature::new("If", 1..=1));
