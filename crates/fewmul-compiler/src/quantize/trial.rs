//! Rounds a few values of the float model, to see what that alone does.
//!
//! Decisions, such as an ArgMax or a choice of boxes, turn the least error into a large one. A trial
//! therefore takes their results from the float model, and measures the error of their operands.

use std::collections::HashMap;

use fewmul_ir::{
    Graph, Node, NodeId, Op, Tensor,
    ops::{Activation, Binary, Cast, Dequantize, Granularity, Quantize, Where},
};

use super::{layers::Layer, scheme::Scheme};

fn is_decision(op: &Op) -> bool {
    use Activation::{Ceil, Floor, Round, Sign};
    use Binary::{Equal, Greater, GreaterOrEqual, Less, LessOrEqual};
    match op {
        Op::Cast(Cast::To(dtype)) => !dtype.is_float(),
        Op::Activation(Ceil | Floor | Round | Sign)
        | Op::Binary(Equal | Greater | GreaterOrEqual | Less | LessOrEqual) => true,
        Op::ArgMax(_) | Op::If(_) | Op::MaxPoolIndices(_) | Op::TopK(_) => true,
        op => op.is_sized_by_data(),
    }
}

/// The tensors in which a trial shows: the outputs, and what decisions read from `layers`.
pub fn targets(graph: &Graph, layers: &[Layer]) -> Vec<NodeId> {
    let mut may_change = vec![false; graph.nodes().len()];
    layers.iter().flat_map(Layer::tensors).for_each(|id| may_change[id.index()] = true);
    let mut targets: Vec<_> = graph.outputs().iter().map(|output| output.node).collect();
    for (id, node) in graph.operations() {
        let mut changed = node.read_operands().filter(|operand| may_change[operand.index()]);
        if is_decision(&node.op) {
            targets.extend(changed);
        } else if changed.next().is_some() {
            drop(changed);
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
    let mut graph = Graph::default();
    source.nodes().for_each(|(_, node)| _ = graph.push(node.clone()));
    let mut places: Vec<NodeId> = Vec::new();
    for (id, node) in source.nodes() {
        let inputs: Vec<_> = node.inputs.iter().map(|input| places[input.index()]).collect();
        let mut place = match inputs == node.inputs || is_decision(&node.op) {
            true => id,
            false => graph.push(Node { inputs, ..node.clone() }),
        };
        if let Some(masks) = masks.get(&id).filter(|masks| !masks.is_empty()) {
            let rounded = round(&mut graph, place, id, scheme);
            for mask in masks {
                let mask = graph.add_constant(mask.clone());
                place = graph.add(node.label(), Where, &[mask, rounded, place]);
            }
        }
        places.push(place);
    }
    targets.iter().for_each(|target| graph.add_output("", places[target.index()]));
    graph.prune()
}

/// Rounds `x`, which stands for the tensor `id`. A channel's factor is as good as a finer scale.
fn round(graph: &mut Graph, x: NodeId, id: NodeId, scheme: &Scheme) -> NodeId {
    let grid = scheme.grids[&id];
    let parameters = match scheme.factors.all_of(id) {
        Some(factors) => [
            Tensor::vector(factors.iter().map(|factor| grid.scale / factor).collect()),
            Tensor::vector(vec![grid.zero_point(); factors.len()]).cast(grid.dtype),
        ],
        None => grid.tensors(),
    };
    let [scale, zero] = parameters.map(|tensor| graph.add_constant(tensor));
    let (name, granularity) = (graph[id].label().to_owned(), Granularity { axis: 1, block: 0 });
    let steps = graph.add(&name, Quantize { granularity, dtype: grid.dtype }, &[x, scale, zero]);
    graph.add(&name, Dequantize(granularity), &[steps, scale, zero])
}
