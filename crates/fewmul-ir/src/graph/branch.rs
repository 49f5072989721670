//! Conditional execution. These nodes are never evaluated: the compiler cuts the graph around them,
//! and runs one branch as a graph of its own.

use std::{collections::BTreeSet, sync::Arc};

use super::{Graph, NodeId};
use crate::{
    Fault, Tensor, Type,
    ops::{Operands, Operator, Signature},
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
        let branches = [0, 1].map(|i| {
            let members = Vec::from_iter(needed[i].union(&captured).copied());
            graph.copy(&members, is_captured).finish_with(outputs[i])
        });
        (Self { branches: Arc::new(branches) }, captured.into_iter().collect())
    }
}

/// This output of the [`If`] that is its operand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outcome(pub usize);

macro_rules! never_evaluated {
    ($name:ident, $arity:expr) => {
        impl Operator for $name {
            fn signature(&self) -> Signature {
                Signature::new("If", $arity)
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
