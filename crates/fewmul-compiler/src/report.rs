//! What the compiler says about its choices.

use fewmul_ir::{
    NodeId, Op, TypedGraph,
    ops::{Arithmetic, Integer, Product},
};
use serde::Serialize;

/// An algorithm that was not used for a step.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Alternative {
    /// The algorithm, its family, or another device.
    pub algorithm: String,
    /// Why not.
    pub reason: String,
}

impl Alternative {
    /// Records why `algorithm` was not used.
    #[doc(hidden)]
    pub fn new(algorithm: impl ToString, reason: impl Into<String>) -> Self {
        Self { algorithm: algorithm.to_string(), reason: reason.into() }
    }
}

/// One step of a plan: nodes that run together.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    /// The model's nodes that the step computes.
    pub nodes: Vec<String>,
    /// Its operators, after rewriting.
    pub operators: Vec<String>,
    /// The names of the tensors that it reads, constants aside. Each is an input of the model, or
    /// among the `results` of an earlier step.
    pub operands: Vec<String>,
    /// The names of the tensors that it makes: each is its node's, with `#2`, `#3` and so on after
    /// it where that would repeat. A tensor that the model lacks has a suffix such as `:int`.
    pub results: Vec<String>,
    /// The shape of its last result.
    pub shape: Vec<usize>,
    /// Where it runs.
    pub device: String,
    /// How it runs. The name starts with the algorithm's family, such as `winograd` or `direct`.
    pub algorithm: String,
    /// How the work is cut up.
    pub schedule: String,
    /// The tasks that the threads share.
    pub tasks: usize,
    /// The multiply-adds of its convolutions and matrix products, as the model defines them.
    pub macs: u64,
    /// The multiply-adds that it performs for them, which Winograd makes fewer.
    pub multiplications: u64,
    /// The size of its operands and results, constants aside.
    pub tensor_bytes: usize,
    /// The scratch memory that it needs while it runs.
    pub workspace_bytes: usize,
    /// The size of its weights in the layout that it reads.
    pub weight_bytes: usize,
    /// The cost model's estimate, which is no measurement. The reference has none.
    pub estimated_seconds: Option<f64>,
    /// What else was considered.
    pub declined: Vec<Alternative>,
}

impl StepReport {
    /// Whether it runs in 8-bit integers on the CPU, and so gives exactly what the reference does.
    #[doc(hidden)]
    pub fn is_int8(&self) -> bool {
        self.algorithm.ends_with("int8")
    }

    /// Whether any of its layers multiplies in 16-bit fixed point.
    #[doc(hidden)]
    pub fn is_int16(&self) -> bool {
        self.algorithm.contains("int16")
    }

    /// The report that `nodes` would get on the reference interpreter.
    pub(crate) fn on_reference(graph: &TypedGraph, nodes: &[NodeId], results: &[NodeId]) -> Self {
        let mut names: Vec<_> = nodes.iter().flat_map(|&id| graph[id].names.clone()).collect();
        names.dedup();
        let inputs = nodes.iter().flat_map(|&id| graph[id].inputs.iter().copied());
        let mut operands: Vec<_> =
            inputs.filter(|id| !nodes.contains(id) && graph.constant(*id).is_none()).collect();
        operands.sort_unstable();
        operands.dedup();
        let name = |&id: &NodeId| graph.result_name(id).to_owned();
        let macs = nodes.iter().map(|&id| multiply_adds(graph, id)).sum();
        Self {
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
            device: "reference".to_owned(),
            algorithm: "reference".to_owned(),
            workspace_bytes: 0,
            weight_bytes: 0,
            estimated_seconds: None,
            declined: Vec::new(),
        }
    }
}

/// What a node takes by its definition, if it is a convolution or a matrix product.
fn multiply_adds(graph: &TypedGraph, id: NodeId) -> u64 {
    let node = &graph[id];
    let filter_size = || graph.shape(node.inputs[1])[1..].iter().product();
    if let Op::Integer(Integer { arithmetic: Arithmetic::Filter(layer), .. }) = &node.op {
        return layer.macs().saturating_mul(graph.shape(id)[0] as u64);
    }
    let (tensor, each): (_, usize) = match node.op.product() {
        Some(Product::Conv(_)) => (id, filter_size()),
        Some(Product::ConvTranspose(_)) => (node.inputs[0], filter_size()),
        Some(Product::MatMul(op)) => {
            let sizes = graph.with_operands(node, |inputs| op.sizes(inputs));
            (id, sizes.map_or(0, |(_, [_, k, _])| k))
        }
        None => return 0,
    };
    (graph.ty(tensor).elements() as u64).saturating_mul(each as u64)
}

/// The most that a device was measured to do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Peak {
    /// Multiply-adds on values in registers.
    pub macs_per_second: f64,
    /// Reading from main memory.
    pub bytes_per_second: f64,
}

impl Peak {
    #[doc(hidden)]
    pub fn new(macs_per_second: f64, bytes_per_second: f64) -> Self {
        Self { macs_per_second, bytes_per_second }
    }
}
