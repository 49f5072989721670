//! Checks that a graph is wired correctly.

use super::{Graph, If, Loop, Node, NodeId, Op, Outcome};
use crate::{Fault, GraphError, error::require, ops::Operator};

impl Graph {
    /// Checks what does not depend on shapes: order, operand counts, attributes and outputs.
    pub fn verify(&self) -> Result<(), GraphError> {
        for (id, node) in self.nodes() {
            let refuse = |message| Err(node.error(Fault::Structure(message)));
            let (arity, count) = (node.op.signature().arity, node.inputs.len());
            if count < *arity.start() {
                return refuse(format!("needs at least {} inputs, has {count}", arity.start()));
            }
            if count > *arity.end() {
                return refuse(format!("takes at most {} inputs, has {count}", arity.end()));
            }
            if node.inputs.iter().any(|&input| input >= id) {
                return refuse("uses a result that is computed after it".to_owned());
            }
            node.op.inner_graphs().iter().try_for_each(Self::verify)?;
            let attributes = node.op.operator().map_or(Ok(()), Operator::check_attributes);
            attributes.and_then(|()| check_wiring(self, id)).map_err(|fault| node.error(fault))?;
        }
        let is_tensor = |node: &Node| node.op.inner_graphs().is_empty();
        let is_produced = |id: NodeId| self.nodes.get(id.0).is_some_and(is_tensor);
        let Some(output) = self.outputs.iter().find(|out| !is_produced(out.node)) else {
            return Ok(());
        };
        let fault = Fault::Structure("no node produces it".to_owned());
        Err(GraphError { node: output.name.clone(), op: "output", fault })
    }
}

/// Checks that a node, whose operands come before it, keeps the rules for [`If`], [`Loop`] and [`Outcome`].
fn check_wiring(graph: &Graph, id: NodeId) -> Result<(), Fault> {
    let node = &graph[id];
    if let Op::Outcome(Outcome(output)) = node.op {
        let (source, previous) = (node.inputs[0], &graph.nodes[id.index() - 1]);
        let follows = source.index() + 1 == id.index()
            || matches!(previous.op, Op::Outcome(_)) && previous.inputs == [source];
        let exists = graph[source].op.outcome_count().is_some_and(|count| output < count);
        require!(follows && exists, Structure, "no branch before it has an output {output}");
        return Ok(());
    }
    let reads_branch = node.inputs.iter().any(|&input| graph[input].op.outcome_count().is_some());
    require!(!reads_branch, Structure, "an operand is a branch, and not one of its outputs");
    if let Op::If(If { branches }) = &node.op {
        let fits = branches.iter().all(|branch| branch.inputs().count() + 1 == node.inputs.len());
        require!(fits, Structure, "its branches do not take its operands");
    }
    if let Op::Loop(Loop { body, carried, stacks }) = &node.op {
        let takes = body.inputs().count() == node.inputs.len() && *carried <= node.inputs.len() - 2;
        require!(takes, Structure, "its body does not take its operands");
        let gives = body.outputs().len() == 1 + carried + stacks.len();
        require!(gives, Structure, "its body does not give its results");
    }
    Ok(())
}
