//! Builds a Loop. Its body is first added to the outer graph, and then cut out of it.

use fewmul_ir::{Graph, Loop, NodeId, Outcome, Stack, Tensor, ops::Collection};

/// A body that is being added.
pub struct Body {
    /// What stands for the iteration's number, the condition and each carried value.
    pub parameters: Vec<NodeId>,
}

impl Body {
    /// Every node that is added from now on, and that the body needs, is computed in each iteration.
    pub fn start(graph: &mut Graph, name: &str, carried: usize) -> Self {
        // Any operator will do that no translation looks into. Nothing is left to read these nodes.
        let operand = graph.add_constant(Tensor::scalar(false));
        let parameter = |_| graph.add(name, Collection::Content, &[operand]);
        Self { parameters: (0..2 + carried).map(parameter).collect() }
    }

    /// Adds the loop, and gives its results. `operands` has one for each parameter, and `outputs` are
    /// the body's.
    pub fn finish(
        self,
        graph: &mut Graph,
        name: &str,
        operands: &[NodeId],
        outputs: &[NodeId],
        stacks: Vec<Stack>,
    ) -> Vec<NodeId> {
        let (body, captured) = Loop::enclose(graph, &self.parameters, outputs);
        let op = Loop { body, carried: self.parameters.len() - 2, stacks };
        let node = graph.add(name, op, &[operands, &captured].concat());
        (0..outputs.len() - 1).map(|i| graph.add(name, Outcome(i), &[node])).collect()
    }
}
