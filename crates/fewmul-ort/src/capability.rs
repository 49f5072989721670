//! Decides which nodes of a graph we run: all if we can, and otherwise the groups that hold convolutions.

use std::collections::{HashMap, HashSet};

use crate::{
    error::Result,
    ort::{Graph, Node, Value},
    partition::{self, Role, Vertex},
    translate::{Operands, Translator},
    trial,
};

/// The convolutions, and which input has their weights.
const CONVOLUTIONS: [(&str, usize); 6] = [
    ("Conv", 1),
    ("ConvInteger", 1),
    ("ConvTranspose", 1),
    ("DeformConv", 1),
    ("FusedConv", 1),
    ("QLinearConv", 3),
];

/// The nodes that we take, and those that we cannot.
pub struct Capability<'g> {
    pub groups: Vec<Vec<Node<'g>>>,
    pub refusals: Vec<(Node<'g>, String)>,
}

impl<'g> Capability<'g> {
    pub fn of(graph: Graph<'g>) -> Result<Self> {
        let (nodes, translator) = (graph.nodes()?, Translator::new(graph)?);
        let refusal = |&node: &Node| match node.provider()? {
            taker if !taker.is_empty() => Ok(Some(format!("{taker} has taken it"))),
            // What cannot be read of one node is no reason to give up the others.
            _ => trial::refusal(&translator, node).or_else(|error| Ok(Some(error.to_string()))),
        };
        let mut reasons = nodes.iter().map(refusal).collect::<Result<Vec<_>>>()?;
        if !nodes.is_empty()
            && reasons.iter().all(Option::is_none)
            && can_take_whole(graph, &nodes)?
        {
            return Ok(Self { groups: vec![nodes], refusals: Vec::new() });
        }
        for (&node, reason) in nodes.iter().zip(&mut reasons).filter(|(_, reason)| reason.is_none())
        {
            *reason = refusal_in_part(node)?.map(str::to_owned);
        }
        let groups = partition::groups(&vertices(&nodes, &reasons)?);
        let groups = groups
            .into_iter()
            .map(|group| group.into_iter().map(|at| nodes[at]).collect())
            .collect();
        let refusals = nodes
            .into_iter()
            .zip(reasons)
            .filter_map(|(node, reason)| Some((node, reason?)))
            .collect();
        Ok(Self { groups, refusals })
    }
}

/// Whether a graph whose nodes are all supported can be one group.
fn can_take_whole(graph: Graph, nodes: &[Node]) -> Result<bool> {
    let Operands { fed, constant } = Operands::of(nodes)?;
    // A branch or a body is offered before the graph around it. Unless it holds convolutions we leave it as it is,
    // so that it can be taken as a part of that graph.
    let mut is_nested = graph.parent()?.is_some();
    for value in fed.iter().chain(&constant) {
        is_nested |= value.is_from_outer_scope()?;
    }
    if is_nested || !are_tensors(fed.iter().copied().chain(graph.outputs()?))? {
        return Ok(false);
    }
    // Version 1.23 does not feed a fused node the values that only branches and bodies read.
    let mut read = HashSet::new();
    for node in nodes {
        for value in node.inputs()?.into_iter().flatten() {
            read.insert(value.name()?);
        }
    }
    let fed = fed.into_iter().map(Value::name).collect::<Result<HashSet<_>>>()?;
    Ok(fed.is_subset(&read))
}

/// Why a supported node cannot be in a group, where any of its values may have to pass to ONNX Runtime.
fn refusal_in_part(node: Node) -> Result<Option<&'static str>> {
    let passed =
        Operands::of(&[node])?.fed.into_iter().chain(node.outputs()?.into_iter().flatten());
    Ok(if !node.subgraphs()?.is_empty() {
        Some("a branch or a loop is taken only with the whole graph")
    } else if !are_tensors(passed)? {
        Some("only tensors can pass between providers")
    } else {
        None
    })
}

/// Whether all are tensors of our element types. The C interface lets a kernel make no other outputs.
fn are_tensors<'g>(values: impl Iterator<Item = Value<'g>>) -> Result<bool> {
    let dtypes = values.map(|value| Ok(value.tensor_type()?.and_then(|ty| ty.dtype())));
    Ok(dtypes.collect::<Result<Option<Vec<_>>>>()?.is_some())
}

fn vertices(nodes: &[Node], reasons: &[Option<String>]) -> Result<Vec<Vertex>> {
    let (mut producer_of, mut vertices) = (HashMap::new(), Vec::new());
    for (at, (&node, reason)) in nodes.iter().zip(reasons).enumerate() {
        let (mut producers, mut is_fed) = (Vec::new(), false);
        for value in node.operands()? {
            match producer_of.get(&value.name()?) {
                Some(&producer) => producers.push(producer),
                None => is_fed |= !value.is_constant()?,
            }
        }
        for value in node.outputs()?.into_iter().flatten() {
            producer_of.insert(value.name()?, at);
        }
        let role = match &*node.op_type()? {
            "DequantizeLinear" => Role::Dequantize,
            "Relu" | "Clip" => Role::Clamp,
            "QuantizeLinear" => Role::Quantize,
            _ => Role::Other,
        };
        vertices.push(Vertex {
            producers,
            is_fed,
            role,
            is_supported: reason.is_none(),
            weights: weights(node)?,
        });
    }
    Ok(vertices)
}

/// The number of a convolution's weights, or 0 for another node. Weights of an unknown shape count as many.
fn weights(node: Node) -> Result<usize> {
    let op_type = node.op_type()?;
    let Some(&(_, at)) = CONVOLUTIONS.iter().find(|(name, _)| *name == op_type) else {
        return Ok(0);
    };
    let Some(&Some(weights)) = node.inputs()?.get(at) else { return Ok(0) };
    let shape = weights.tensor_type()?.and_then(|ty| ty.shape()).filter(|shape| !shape.is_empty());
    Ok(shape.map_or(usize::MAX, |shape| shape.into_iter().fold(1, usize::saturating_mul)))
}
