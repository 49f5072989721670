//! Decides which nodes of a graph we run: all if we can, and otherwise the groups that hold convolutions.

use std::collections::{HashMap, HashSet};

use crate::{
    error::{Error, Result},
    ort::{Graph, Node, Value},
    partition::{self, Role, Vertex},
    release::Release,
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
    pub fn of(graph: Graph<'g>, release: Release) -> Result<Self> {
        let (nodes, translator) = (graph.nodes()?, Translator::new(graph)?);
        let refusal = |&node: &Node| match node.provider()? {
            taker if !taker.is_empty() => Ok(Some(format!("{taker} has taken it"))),
            // What cannot be read of one node is no reason to give up the others.
            _ => trial::refusal(&translator, node).or_else(|error| Ok(Some(error.to_string()))),
        };
        let mut reasons = nodes.iter().map(refusal).collect::<Result<Vec<_>>>()?;
        let is_fed =
            |group: &[Node]| Ok::<_, Error>(release.feeds_captures() || !needs_captures(group)?);
        let outputs =
            graph.outputs()?.into_iter().map(Value::name).collect::<Result<HashSet<_>>>()?;
        let mut has_output = false;
        for &node in &nodes {
            has_output |= gives_any(node, &outputs)?;
        }
        if has_output && reasons.iter().all(Option::is_none) {
            let ends = Operands::of(&nodes)?.fed.into_iter().chain(graph.outputs()?);
            if are_tensors(ends)? && is_fed(&nodes)? {
                return Ok(Self { groups: vec![nodes], refusals: Vec::new() });
            }
        }
        // In a split graph, any of a node's values may have to pass to ONNX Runtime.
        refuse(&nodes, &mut reasons, "only tensors can pass between providers", |node| {
            let passed =
                Operands::of(&[node])?.fed.into_iter().chain(node.outputs()?.into_iter().flatten());
            Ok(!are_tensors(passed)?)
        })?;
        let mut groups = groups_of(&nodes, &reasons, &outputs)?;
        if groups.iter().map(|group| is_fed(group)).collect::<Result<Vec<_>>>()?.contains(&false) {
            let reason = "this release of ONNX Runtime may not feed its branches or its body";
            refuse(&nodes, &mut reasons, reason, |node| needs_captures(&[node]))?;
            groups = groups_of(&nodes, &reasons, &outputs)?;
        }
        let refusals = nodes
            .into_iter()
            .zip(reasons)
            .filter_map(|(node, reason)| Some((node, reason?)))
            .collect();
        Ok(Self { groups, refusals })
    }
}

/// Gives `reason` to the nodes that have none yet, and that it `applies` to.
fn refuse(
    nodes: &[Node],
    reasons: &mut [Option<String>],
    reason: &str,
    applies: impl Fn(Node) -> Result<bool>,
) -> Result<()> {
    for (&node, own) in nodes.iter().zip(reasons).filter(|(_, own)| own.is_none()) {
        *own = applies(node)?.then(|| reason.to_owned());
    }
    Ok(())
}

fn groups_of<'g>(
    nodes: &[Node<'g>],
    reasons: &[Option<String>],
    outputs: &HashSet<String>,
) -> Result<Vec<Vec<Node<'g>>>> {
    let groups = partition::groups(&vertices(nodes, reasons, outputs)?);
    Ok(groups.into_iter().map(|group| group.into_iter().map(|at| nodes[at]).collect()).collect())
}

/// Whether one of a node's results has one of these names.
fn gives_any(node: Node, names: &HashSet<String>) -> Result<bool> {
    let results =
        node.outputs()?.into_iter().flatten().map(Value::name).collect::<Result<Vec<_>>>()?;
    Ok(results.iter().any(|name| names.contains(name)))
}

/// Whether a group has to be fed a value that only its branches and bodies read.
fn needs_captures(group: &[Node]) -> Result<bool> {
    let mut read = HashSet::new();
    for node in group {
        for value in node.inputs()?.into_iter().flatten() {
            read.insert(value.name()?);
        }
    }
    let fed =
        Operands::of(group)?.fed.into_iter().map(Value::name).collect::<Result<HashSet<_>>>()?;
    Ok(!fed.is_subset(&read))
}

/// Whether all are tensors of our element types. The C interface lets a kernel make no other outputs.
fn are_tensors<'g>(values: impl Iterator<Item = Value<'g>>) -> Result<bool> {
    let dtypes = values.map(|value| Ok(value.tensor_type()?.and_then(|ty| ty.dtype())));
    Ok(dtypes.collect::<Result<Option<Vec<_>>>>()?.is_some())
}

fn vertices(
    nodes: &[Node],
    reasons: &[Option<String>],
    outputs: &HashSet<String>,
) -> Result<Vec<Vertex>> {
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
            is_output: gives_any(node, outputs)?,
            role,
            is_supported: reason.is_none(),
            convolutions: convolutions(node)?,
        });
    }
    Ok(vertices)
}

/// How many convolutions a node counts for, with those in its graphs. One with a window over many channels is worth a
/// group by itself, since Winograd's algorithm saves more than the group costs.
fn convolutions(node: Node) -> Result<usize> {
    const MANY_CHANNELS: i64 = 32;
    let op_type = node.op_type()?;
    let Some(&(_, at)) = CONVOLUTIONS.iter().find(|(name, _)| *name == op_type) else {
        let inner = node
            .subgraphs()?
            .into_iter()
            .map(|(_, graph)| graph.nodes())
            .collect::<Result<Vec<_>>>()?;
        return inner.concat().into_iter().map(convolutions).sum();
    };
    let weights = node.inputs()?.get(at).copied().flatten();
    let dims = weights
        .map(Value::tensor_type)
        .transpose()?
        .flatten()
        .map(|ty| ty.dims)
        .unwrap_or_default();
    let is_heavy = dims.split_at_checked(2).is_some_and(|(channels, window)| {
        channels.iter().all(|&count| count >= MANY_CHANNELS) && window.iter().any(|&taps| taps > 1)
    });
    Ok(if is_heavy { partition::FEWEST_CONVOLUTIONS } else { 1 })
}
