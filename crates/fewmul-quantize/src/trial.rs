//! Rounds a few values of the float model, to see what that alone does.
//!
//! Decisions, such as an ArgMax or a choice of boxes, turn the least error into a large one. A trial
//! therefore takes their results from the float model, and measures the error of their operands.

use std::collections::HashMap;

use fewmul_ir::{Graph, NodeId, Op, Rewriter, Tensor, ops};

use crate::{layers::Layer, scheme::Scheme};

fn is_decision(op: &Op) -> bool {
    match op {
        Op::Cast(ops::Cast::To(dtype)) => !dtype.is_float(),
        Op::Activation(activation) => activation.is_step(),
        Op::Binary(binary) => binary.is_comparison(),
        Op::ArgMax(_)
        | Op::If(_)
        | Op::Loop(_)
        | Op::Unique(_)
        | Op::MaxPoolIndices(_)
        | Op::TopK(_) => true,
        op => op.is_sized_by_data(),
    }
}

/// The tensors in which a trial shows: the outputs, and what decisions read from `layers`.
pub fn targets(graph: &Graph, layers: &[Layer]) -> Vec<NodeId> {
    let mut may_change = vec![false; graph.nodes().len()];
    layers.iter().flat_map(Layer::tensors).for_each(|id| may_change[id.index()] = true);
    let mut targets: Vec<_> = graph.outputs().iter().map(|output| output.node).collect();
    for (id, node) in graph.operations() {
        let changed = Vec::from_iter(node.read_operands().filter(|id| may_change[id.index()]));
        if is_decision(&node.op) {
            targets.extend(changed);
        } else if !changed.is_empty() {
            may_change[id.index()] = true;
        }
    }
    targets.sort_unstable();
    targets.dedup();
    targets
}

/// A graph that gives `targets`. What `masks` select of each tensor is rounded as `scheme` would.
pub fn graph(
    source: &Graph,
    scheme: &Scheme,
    masks: &HashMap<NodeId, Vec<Tensor>>,
    targets: &[NodeId],
) -> Graph {
    // The float model comes first and keeps its ids. What the rounding changes is copied after it.
    let mut graph = Rewriter::new(source);
    source.nodes().for_each(|(id, _)| _ = graph.copy(id));
    for (id, node) in source.nodes() {
        if node.inputs.iter().any(|&input| graph.new_id(input) != input) && !is_decision(&node.op) {
            graph.copy(id);
        }
        if let Some(masks) = masks.get(&id).filter(|masks| !masks.is_empty()) {
            let mut new = graph.new_id(id);
            let rounded = round(&mut graph, new, id, scheme);
            for mask in masks {
                let mask = graph.add_constant(mask.clone());
                new = graph.add(node.label(), ops::Where, &[mask, rounded, new]);
            }
            graph.redirect(id, new);
        }
    }
    graph.finish_with(targets).prune()
}

/// Rounds `x`, which stands for the tensor `id`. A channel's factor is as good as a finer scale.
fn round(graph: &mut Graph, x: NodeId, id: NodeId, scheme: &Scheme) -> NodeId {
    let params = scheme.quant_params[&id];
    let parameters = match scheme.factors.all_of(id) {
        Some(factors) => [
            Tensor::vector(factors.iter().map(|factor| params.scale / factor).collect()),
            Tensor::vector(vec![params.zero_point(); factors.len()]).cast(params.dtype),
        ],
        None => params.tensors(),
    };
    let [scale, zero] = parameters.map(|tensor| graph.add_constant(tensor));
    let name = graph[id].label().to_owned();
    params.add_rounding(graph, [&name; 2], [x, scale, zero])
}
