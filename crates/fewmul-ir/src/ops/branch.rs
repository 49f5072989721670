//! Conditional execution. These nodes are never evaluated: the compiler cuts the graph around them,
//! and runs one arm as a graph of its own.

use std::{collections::BTreeSet, ops::RangeInclusive, sync::Arc};

use super::{Operands, Operator};
use crate::{Fault, Graph, NodeId, Tensor, Type};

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
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outcome(pub usize);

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
