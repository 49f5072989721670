//! A stage compiled for one set of shapes.

use std::{collections::HashMap, time::Instant};

use fewmul_ir::{Budget, NodeId, Op, Subgraph, Tensor, TensorView, TypedGraph, reference};

use crate::{Alternative, Backend, Executable, Failure, Sequence, StepEvent, StepReport, search};

/// Static segments that run one after another, cut where the device changes.
pub struct Plan {
    /// The segments.
    pub segments: Sequence<Segment>,
}

/// A part of a plan that runs on one device.
pub struct Segment {
    /// What it computes.
    pub graph: TypedGraph,
    /// Each step's nodes, and the report on it.
    pub steps: Vec<(Vec<NodeId>, StepReport)>,
    /// The code that runs it.
    pub executable: Box<dyn Executable>,
}

impl Plan {
    /// Plans `graph` for `backend`, leaving what that declines to the reference interpreter.
    ///
    /// Where an algorithm whose name starts with `preferred` applies, no other is chosen.
    pub fn build<B: Backend>(
        backend: &B,
        graph: &TypedGraph,
        preferred: Option<&str>,
        mut budget: Budget,
    ) -> Result<Self, Failure> {
        let decline = |id| Some(Alternative::new(backend.device(), backend.declines(graph, id)?));
        let nodes: Vec<_> = graph.operations().map(|(id, _)| (id, decline(id))).collect();
        let use_counts = graph.use_counts();
        let mut segments = Vec::new();
        for group in nodes.chunk_by(|a, b| a.1.is_none() && b.1.is_none()) {
            let members: Vec<_> = group.iter().map(|(id, _)| *id).collect();
            let Subgraph { graph, inputs, outputs } = graph.extract(&members, &use_counts);
            let segment = match &group[0].1 {
                Some(declined) => Segment::interpreted(graph, vec![declined.clone()], budget)?,
                None => Segment::compiled(backend, graph, preferred, &mut budget)?,
            };
            segments.push(Subgraph { graph: segment, inputs, outputs });
        }
        Ok(Self { segments: Sequence::new(graph, segments) })
    }

    /// Plans every node for the reference interpreter.
    pub fn reference(graph: &TypedGraph, budget: Budget) -> Result<Self, Failure> {
        let use_counts = graph.use_counts();
        let segment = |(id, _)| {
            let Subgraph { graph, inputs, outputs } = graph.extract(&[id], &use_counts);
            Ok(Subgraph {
                graph: Segment::interpreted(graph, Vec::new(), budget)?,
                inputs,
                outputs,
            })
        };
        let segments = graph.operations().map(segment).collect::<Result<_, Failure>>()?;
        Ok(Self { segments: Sequence::new(graph, segments) })
    }

    /// Runs the plan, on inputs of the types that it was built for.
    pub fn run(&self, inputs: &[TensorView]) -> Result<Vec<Tensor>, Failure> {
        self.segments.run(inputs, |segment, inputs| segment.executable.run(inputs, None))
    }

    /// The reports on all the steps, in order.
    pub fn steps(&self) -> impl Iterator<Item = &StepReport> {
        self.segments.parts().flat_map(|segment| &segment.steps).map(|(_, report)| report)
    }
}

impl Segment {
    fn compiled<B: Backend>(
        backend: &B,
        graph: TypedGraph,
        preferred: Option<&str>,
        budget: &mut Budget,
    ) -> Result<Self, Failure> {
        let steps = search::cheapest_cover(backend, &graph, preferred);
        let executable = backend.lower(&graph, &steps, budget)?;
        let describe = |step: search::Step<_>| {
            let report = StepReport {
                schedule: step.candidate.schedule.clone(),
                tasks: step.candidate.tasks,
                multiplications: step.candidate.multiplications,
                workspace_bytes: step.candidate.workspace_bytes,
                weight_bytes: step.candidate.weight_bytes,
                estimated_seconds: Some(step.candidate.seconds),
                declined: step.declined,
                ..report(
                    &graph,
                    &step.nodes,
                    &step.results,
                    backend.device(),
                    &step.candidate.algorithm,
                )
            };
            (step.nodes, report)
        };
        Ok(Self { steps: steps.into_iter().map(describe).collect(), graph, executable })
    }

    /// `graph` has one operation, so that an observer sees each on its own.
    fn interpreted(
        graph: TypedGraph,
        declined: Vec<Alternative>,
        mut budget: Budget,
    ) -> Result<Self, Failure> {
        let nodes: Vec<_> = graph.operations().map(|(id, _)| id).collect();
        // Its operands are copied, and all of this is given back when the node is done.
        let copies = graph.inputs().map(|id| graph.ty(id).bytes()).sum();
        let room =
            budget.spend(copies).and_then(|()| budget.spend_on_reference(graph.ty(nodes[0])));
        room.map_err(|fault| graph[nodes[0]].error(fault))?;
        let executable = Box::new(Interpreter(graph.clone()));
        let report = StepReport {
            weight_bytes: executable.weights().values().sum(),
            declined,
            ..report(&graph, &nodes, &nodes, "reference", "reference")
        };
        Ok(Self { graph, steps: vec![(nodes, report)], executable })
    }
}

fn report(
    graph: &TypedGraph,
    nodes: &[NodeId],
    results: &[NodeId],
    device: &str,
    algorithm: &str,
) -> StepReport {
    let mut names: Vec<_> = nodes.iter().flat_map(|&id| graph[id].names.clone()).collect();
    names.dedup();
    let inputs = nodes.iter().flat_map(|&id| graph[id].inputs.iter().copied());
    let mut operands: Vec<_> =
        inputs.filter(|id| !nodes.contains(id) && graph.constant(*id).is_none()).collect();
    operands.sort_unstable();
    operands.dedup();
    let name = |&id: &NodeId| graph[id].names.last().cloned().unwrap_or_default();
    let macs = nodes.iter().map(|&id| multiply_adds(graph, id)).sum();
    StepReport {
        nodes: names,
        operands: operands.iter().map(name).collect(),
        results: results.iter().map(name).collect(),
        schedule: String::new(),
        tasks: 1,
        macs,
        multiplications: macs,
        tensor_bytes: operands.iter().chain(results).map(|&id| graph.ty(id).bytes()).sum(),
        operators: nodes.iter().map(|&id| graph[id].op.name().to_owned()).collect(),
        shape: graph.shape(nodes[nodes.len() - 1]).to_vec(),
        device: device.to_owned(),
        algorithm: algorithm.to_owned(),
        workspace_bytes: 0,
        weight_bytes: 0,
        estimated_seconds: None,
        declined: Vec::new(),
    }
}

/// What a node takes by its definition, if it is a convolution or a matrix product.
fn multiply_adds(graph: &TypedGraph, id: NodeId) -> u64 {
    let node = &graph[id];
    let filter_size = || graph.shape(node.inputs[1])[1..].iter().product();
    let (tensor, each): (_, usize) = match node.op {
        Op::Conv(_) => (id, filter_size()),
        Op::ConvTranspose(_) => (node.inputs[0], filter_size()),
        Op::MatMul(op) => (
            id,
            graph.with_operands(node, |inputs| op.sizes(inputs)).map_or(0, |(_, sizes)| sizes[1]),
        ),
        _ => return 0,
    };
    (graph.ty(tensor).elements() as u64).saturating_mul(each as u64)
}

struct Interpreter(TypedGraph);

impl Executable for Interpreter {
    fn run(
        &self,
        inputs: &[TensorView],
        observer: Option<&mut dyn FnMut(StepEvent)>,
    ) -> Result<Vec<Tensor>, Failure> {
        let start = Instant::now();
        let outputs = reference::run(&self.0, inputs)?;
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
        let constants = self.0.nodes().filter_map(|(id, _)| self.0.constant(id));
        constants.map(|tensor| (tensor.address(), tensor.bytes())).collect()
    }
}
