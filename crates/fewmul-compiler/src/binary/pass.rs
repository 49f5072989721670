//! Puts thresholds in the place of a graph's signs.

use std::collections::{HashMap, HashSet};

use fewmul_ir::{
    Budget, Graph, GraphError, Node, NodeId, Op, TypedGraph,
    ops::{Activation, Binary},
};

use super::{absorb, carried, spelling};

/// The graph with thresholds for the signs that reach its layers, if there are any.
pub(crate) fn recognise(
    graph: &TypedGraph,
    budget: Budget,
) -> Result<Option<TypedGraph>, GraphError> {
    let may_start = |op: &Op| match op {
        Op::Binary(op) => matches!(
            op,
            Binary::Less | Binary::LessOrEqual | Binary::Greater | Binary::GreaterOrEqual
        ),
        op => *op == Op::Activation(Activation::Sign),
    };
    if !graph.operations().any(|(_, node)| may_start(&node.op)) {
        return Ok(None);
    }
    let (mut found, mut seen) = (HashMap::new(), HashSet::new());
    for (_, layer) in
        graph.operations().filter(|(_, node)| matches!(node.op, Op::Conv(_) | Op::MatMul(_)))
    {
        let mut pending = vec![layer.inputs[0]];
        while let Some(id) = pending.pop() {
            if !seen.insert(id) {
                continue;
            }
            // A product reads its operand's last axis, unless that has been flattened.
            let is_rows = matches!(layer.op, Op::MatMul(_)) && id == layer.inputs[0];
            let axis = if is_rows {
                graph.shape(id).len() - 1
            } else {
                graph.shape(id).len().saturating_sub(1).min(1)
            };
            match carried(graph, id) {
                Some(operands) => pending.extend(operands),
                None => {
                    found.extend(spelling::threshold(graph, id, axis).map(|node| (id, vec![node])))
                }
            }
        }
    }
    if found.is_empty() {
        return Ok(None);
    }
    // Only once the spellings are gone is it known what else needs the nodes before a threshold.
    let graph = replace(graph, found, budget)?;
    replace(&graph, absorb::all(&graph), budget).map(Some)
}

/// Puts chains in the place of nodes. Each node of a chain but the first works on the one before, and
/// the last takes over the result's name.
fn replace(
    graph: &TypedGraph,
    mut chains: HashMap<NodeId, Vec<Node>>,
    budget: Budget,
) -> Result<TypedGraph, GraphError> {
    let (mut new, mut places) = (Graph::default(), Vec::<NodeId>::new());
    let mut unused = graph.unused_result_names();
    for (id, node) in graph.nodes() {
        let chain = chains.remove(&id).unwrap_or_else(|| vec![node.clone()]);
        let own = graph.result_name(id);
        let parts = (1..chain.len()).map(|_| unused.claim(&format!("{own}:part")));
        let mut last = None;
        for (mut node, name) in chain.into_iter().zip(parts.chain([own.to_owned()])) {
            node.inputs.iter_mut().for_each(|input| *input = last.unwrap_or(places[input.index()]));
            last = Some(new.push_named(&name, node));
        }
        places.extend(last);
    }
    for output in graph.outputs() {
        new.add_output(&output.name, places[output.node.index()]);
    }
    graph.infer_changed(&new.prune(), budget)
}
