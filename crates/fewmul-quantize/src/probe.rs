//! Looks at the tensors inside a graph as it runs.

use std::collections::HashMap;

use fewmul_ir::{Graph, NodeId, Tensor, TensorView};

use crate::Runner;

/// A graph that returns some of its inner tensors too.
pub struct Probe<R: Runner> {
    program: R::Program,
    watched: Vec<NodeId>,
}

/// The tensors of one run.
pub struct Values {
    pub outputs: Vec<Tensor>,
    pub inner: HashMap<NodeId, Tensor>,
}

impl<R: Runner> Probe<R> {
    pub fn new(runner: &R, graph: &Graph, mut watched: Vec<NodeId>) -> Result<Self, R::Error> {
        let mut graph = graph.clone();
        watched.sort_unstable();
        watched.dedup();
        watched.iter().for_each(|&id| graph.add_output("", id));
        Ok(Self { program: runner.load(&graph)?, watched })
    }

    pub fn run(&self, runner: &R, inputs: &[TensorView]) -> Result<Values, R::Error> {
        let mut outputs = runner.run(&self.program, inputs)?;
        let inner = outputs.split_off(outputs.len() - self.watched.len());
        Ok(Values { outputs, inner: self.watched.iter().copied().zip(inner).collect() })
    }
}
