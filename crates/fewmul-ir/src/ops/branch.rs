//! Conditional execution. These nodes are never evaluated: the compiler cuts the graph around them,
//! and runs one arm as a graph of its own.

use std::{collections::BTreeSet, ops::RangeInclusive, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Operands, Operator};
use crate::{Fault, Graph, NodeId, Op, Tensor, Type, error::require};

/// Runs the first arm if the first operand is true, and otherwise the second. The other operands are
/// the inputs of both. [`Outcome`] nodes follow it directly, and stand for the arm's outputs.
#[derive(Clone, Debug, PartialEq)]
pub struct If {
    /// The two graphs.
    pub arms: Arc<[Graph; 2]>,
}

impl If {
    /// Makes arms of what `outputs` need among the nodes of `graph` from position `first` on. Also
    /// gives the earlier nodes that they use.
    pub fn enclose(graph: &Graph, first: usize, outputs: [&[NodeId]; 2]) -> (Self, Vec<NodeId>) {
        let is_captured = |id: NodeId| id.index() < first && graph.constant(id).is_none();
        let needed = outputs.map(|outputs| {
            let (mut needed, mut pending) = (BTreeSet::new(), outputs.to_vec());
            while let Some(id) = pending.pop() {
                if needed.insert(id) && id.index() >= first {
                    pending.extend(&graph[id].inputs);
                }
            }
            needed
        });
        let captured: BTreeSet<_> =
            needed.iter().flatten().copied().filter(|&id| is_captured(id)).collect();
        let arms = [0, 1].map(|i| {
            let (mut arm, places) =
                graph.copy(&Vec::from_iter(needed[i].union(&captured).copied()), is_captured);
            outputs[i].iter().for_each(|id| arm.add_output(graph[*id].label(), places[id]));
            arm
        });
        (Self { arms: Arc::new(arms) }, captured.into_iter().collect())
    }
}

/// This output of the [`If`] that is its operand.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome(pub usize);

/// Checks that a node, whose operands come before it, keeps the rules for [`If`] and [`Outcome`].
pub(crate) fn check_wiring(graph: &Graph, id: NodeId) -> Result<(), Fault> {
    let node = &graph[id];
    if let Op::Outcome(Outcome(output)) = node.op {
        let (source, previous) = (node.inputs[0], &graph.nodes[id.index() - 1]);
        let follows = source.index() + 1 == id.index()
            || matches!(previous.op, Op::Outcome(_)) && previous.inputs == [source];
        let exists = matches!(&graph[source].op, Op::If(If { arms })
            if arms.iter().all(|arm| output < arm.outputs().len()));
        require!(follows && exists, Structure, "no branch before it has an output {output}");
        return Ok(());
    }
    let reads_branch = node.inputs.iter().any(|&input| matches!(graph[input].op, Op::If(_)));
    require!(!reads_branch, Structure, "an operand is a branch, and not one of its outputs");
    if let Op::If(If { arms }) = &node.op {
        let fits = arms.iter().all(|arm| arm.inputs().count() + 1 == node.inputs.len());
        require!(fits, Structure, "its arms do not take its operands");
    }
    Ok(())
}

macro_rules! never_evaluated {
    ($name:ident, $arity:expr) => {
        impl Operator for $name {
            fn name(&self) -> &'static str {
                "If"
            }

            fn arity(&self) -> RangeInclusive<usize> {
                $arity
            }

            fn infer(&self, _: Operands) -> Result<Type, Fault> {
                Err(not_cut())
            }

            fn evaluate(&self, _: Operands, _: &Type) -> Result<Tensor, Fault> {
                Err(not_cut())
            }
        }
    };
}
never_evaluated!(If, 1..=usize::MAX);
never_evaluated!(Outcome, 1..=1);

fn not_cut() -> Fault {
    Fault::Structure("a branch has to be a stage of its own".to_owned())
}
