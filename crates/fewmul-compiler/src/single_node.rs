//! Runs a segment of one operation by the operator's own evaluation.

use std::{collections::HashMap, time::Instant};

use fewmul_ir::{
    Budget, GraphError, Node, Tensor, TensorView, TypedGraph, ops::Operands, reference,
};

use crate::{Executable, Failure, Observer, StepEvent};

/// One node. The size of its result may depend on the data.
pub struct SingleNode {
    node: Node,
    operands: Vec<Source>,
    budget: Budget,
}

enum Source {
    Constant(Tensor),
    Input(usize),
}

impl SingleNode {
    /// Fails if the result is over `budget`, as far as its size is known.
    ///
    /// # Panics
    /// If `graph` has no operation.
    pub fn new(graph: &TypedGraph, budget: Budget) -> Result<Self, GraphError> {
        let (id, node) = graph.operations().next().expect("a segment has an operation");
        // All of this is given back when the node is done.
        { budget }.spend_on_reference(graph.ty(id)).map_err(|fault| node.error(fault))?;
        let inputs: HashMap<_, _> = graph.inputs().zip(0..).collect();
        let operand = |id| {
            graph.constant(id).cloned().map_or_else(|| Source::Input(inputs[&id]), Source::Constant)
        };
        let operands = node.inputs.iter().copied().map(operand).collect();
        Ok(Self { node: node.clone(), operands, budget })
    }
}

impl Executable for SingleNode {
    fn run(&self, inputs: &[TensorView], observer: Observer) -> Result<Vec<Tensor>, Failure> {
        let (start, node) = (Instant::now(), &self.node);
        let views = self.operands.iter().map(|own| match own {
            Source::Constant(tensor) => tensor.view(),
            &Source::Input(i) => inputs[i],
        });
        let result = Operands::with_values(&Vec::from_iter(views), |operands| {
            let ty = reference::infer(node, operands)?;
            self.budget.allow(ty.bytes()).map_err(|fault| node.error(fault))?;
            reference::compute(node, operands, &ty)
        });
        let outputs = vec![result?];
        if let Some(observer) = observer {
            let results = &|| outputs.clone();
            observer(StepEvent { index: 0, elapsed: start.elapsed(), results });
        }
        Ok(outputs)
    }

    fn arena_bytes(&self) -> usize {
        0
    }

    fn weights(&self) -> HashMap<usize, usize> {
        let block = |own: &Source| match own {
            Source::Constant(tensor) => Some((tensor.address(), tensor.bytes())),
            Source::Input(_) => None,
        };
        self.operands.iter().filter_map(block).collect()
    }
}
