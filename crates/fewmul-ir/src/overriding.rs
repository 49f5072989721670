//! Lets a run replace some of a model's weights.

use std::{collections::BTreeSet, sync::Arc};

use crate::{Graph, Node, NodeId, Op};

/// The name that a caller may know a constant by.
fn weight_name(node: &Node) -> Option<&str> {
    node.names.first().filter(|_| matches!(node.op, Op::Constant(_))).map(String::as_str)
}

/// Those of `names` that constants in `graphs` have, in order.
fn held<'a>(graphs: &[Graph], names: &[&'a str]) -> Vec<&'a str> {
    let nodes = graphs.iter().flat_map(Graph::nodes_with_arms);
    let held: BTreeSet<_> = nodes.filter_map(weight_name).collect();
    names.iter().copied().filter(|name| held.contains(name)).collect()
}

impl Graph {
    /// Turns the constants that have these names into inputs, which follow the graph's own in the order
    /// of their names. An arm has a copy of each weight that it uses, and is fed that too.
    pub fn with_inputs(&self, names: &[&str]) -> Self {
        let mut names = held(std::slice::from_ref(self), names);
        names.sort_unstable();
        names.dedup();
        self.fed_with(&names)
    }

    /// `names` are sorted.
    fn fed_with(&self, names: &[&str]) -> Self {
        let mut graph = Self::default();
        let mut own =
            Vec::from_iter(self.inputs().map(|id| graph.push(self[id].clone()))).into_iter();
        let added = Vec::from_iter(names.iter().map(|name| graph.add_input(name)));
        let input = |name: &str| names.binary_search(&name).ok().map(|at| added[at]);
        let mut places: Vec<NodeId> = Vec::new();
        for node in &self.nodes {
            let fed =
                if node.op == Op::Input { own.next() } else { weight_name(node).and_then(input) };
            places.push(fed.unwrap_or_else(|| {
                let mut node = node.clone();
                node.inputs.iter_mut().for_each(|operand| *operand = places[operand.index()]);
                if let Op::If(branch) = &mut node.op {
                    let needed = held(&*branch.arms, names);
                    branch.arms = Arc::new(branch.arms.each_ref().map(|arm| arm.fed_with(&needed)));
                    node.inputs.extend(needed.into_iter().filter_map(input));
                }
                graph.push(node)
            }));
        }
        for output in self.outputs() {
            graph.add_output(&output.name, places[output.node.index()]);
        }
        graph
    }
}
