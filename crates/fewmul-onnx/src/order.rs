//! Puts nodes in an order that can be executed. ONNX asks for one, but graph editors forget.

use std::collections::{HashMap, HashSet};

use crate::{ImportError, proto};

/// The tensors that a node uses, with those that its subgraphs take from outside.
fn uses(node: &proto::Node) -> Vec<&str> {
    let graphs = node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref());
    node.inputs.iter().map(String::as_str).chain(graphs.flat_map(captures)).collect()
}

/// The tensors that a subgraph uses and does not define. Its own names hide those outside.
fn captures(graph: &proto::Graph) -> Vec<&str> {
    let inputs = graph.inputs.iter().map(|input| &input.name);
    let weights = graph.initializers.iter().map(|stored| &stored.name);
    let results = graph.nodes.iter().flat_map(|node| &node.outputs);
    let own: HashSet<_> = inputs.chain(weights).chain(results).map(String::as_str).collect();
    let outputs = graph.outputs.iter().map(|output| output.name.as_str());
    graph.nodes.iter().flat_map(uses).chain(outputs).filter(|name| !own.contains(name)).collect()
}

/// Keeps the given order where that is valid.
pub fn sorted(nodes: &[proto::Node]) -> Result<Vec<&proto::Node>, ImportError> {
    #[derive(Clone, Copy, PartialEq)]
    enum State {
        Waiting,
        Open,
        Done,
    }
    let mut producers = HashMap::new();
    for (i, node) in nodes.iter().enumerate() {
        let named = node.outputs.iter().filter(|name| !name.is_empty());
        producers.extend(named.map(|name| (name.as_str(), i)));
    }
    let (mut states, mut order) = (vec![State::Waiting; nodes.len()], Vec::new());
    // Each entry is a node, and whether its producers are done. There is no recursion to overflow.
    let mut stack: Vec<_> = (0..nodes.len()).rev().map(|i| (i, false)).collect();
    while let Some((i, is_ready)) = stack.pop() {
        match states[i] {
            State::Done => {}
            State::Open if is_ready => {
                states[i] = State::Done;
                order.push(&nodes[i]);
            }
            State::Open => {
                let problem = format!("node '{}' is part of a cycle", nodes[i].label());
                return Err(ImportError::Invalid(problem));
            }
            State::Waiting => {
                states[i] = State::Open;
                stack.push((i, true));
                let needed = uses(&nodes[i]).into_iter().filter_map(|name| producers.get(name));
                stack.extend(needed.map(|&producer| (producer, false)));
            }
        }
    }
    Ok(order)
}
