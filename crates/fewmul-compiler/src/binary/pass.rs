//! Puts thresholds in the place of a graph's signs.

use std::collections::{HashMap, HashSet};

use fewmul_ir::{Budget, GraphError, Node, NodeId, Op, Rewriter, TypedGraph, ops};

use super::{absorb, carried, pattern};
use crate::inference::infer_changed;

/// The graph with thresholds for the signs that reach its layers, if there are any.
pub fn recognise(graph: &TypedGraph, budget: Budget) -> Result<Option<TypedGraph>, GraphError> {
    let may_start = |op: &Op| match op {
        Op::Binary(op) => op.is_comparison() && *op != ops::Binary::Equal,
        op => *op == Op::Activation(ops::Activation::Sign),
    };
    if !graph.operations().any(|(_, node)| may_start(&node.op)) {
        return Ok(None);
    }
    let (mut found, mut seen) = (HashMap::new(), HashSet::new());
    let is_layer = |node: &Node| matches!(node.op, Op::Conv(_) | Op::MatMul(_));
    for (_, layer) in graph.operations().filter(|(_, node)| is_layer(node)) {
        let mut pending = vec![layer.inputs[0]];
        while let Some(id) = pending.pop() {
            if !seen.insert(id) {
                continue;
            }
            // A product reads its operand's last axis, unless that has been flattened.
            let is_rows = matches!(layer.op, Op::MatMul(_)) && id == layer.inputs[0];
            let last = graph.shape(id).len().saturating_sub(1);
            let axis = if is_rows { last } else { last.min(1) };
            if let Some(operands) = carried(graph, id) {
                pending.extend(operands);
            } else if let Some(threshold) = pattern::threshold(graph, id, axis) {
                found.insert(id, vec![threshold]);
            }
        }
    }
    if found.is_empty() {
        return Ok(None);
    }
    // Only once the patterns are gone is it known what else needs the nodes before a threshold.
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
    let mut new = Rewriter::new(graph);
    for (id, node) in graph.nodes() {
        let chain = chains.remove(&id).unwrap_or_else(|| vec![node.clone()]);
        let mut node = new.remap(&chain[0]);
        for next in &chain[1..] {
            let part = new.push_intermediate(&format!("{}:part", graph.result_name(id)), node);
            node = Node { inputs: vec![part], ..next.clone() };
        }
        new.replace(id, node);
    }
    infer_changed(graph, &new.finish().prune(), budget)
}
