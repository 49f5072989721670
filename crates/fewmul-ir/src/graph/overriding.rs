//! Lets a run replace some of a model's weights.

use std::collections::BTreeSet;

use crate::{Graph, Node, Op, Rewriter};

/// The name that a caller may know a constant by.
fn weight_name(node: &Node) -> Option<&str> {
    node.names.first().filter(|_| matches!(node.op, Op::Constant(_))).map(String::as_str)
}

/// Those of `names` that constants in `graphs` have, in order.
fn held<'a>(graphs: &[Graph], names: &[&'a str]) -> Vec<&'a str> {
    let nodes = graphs.iter().flat_map(Graph::all_nodes);
    let held: BTreeSet<_> = nodes.filter_map(weight_name).collect();
    names.iter().copied().filter(|name| held.contains(name)).collect()
}

impl Graph {
    /// Turns the constants that have these names into inputs, which follow the graph's own in the order
    /// of their names. Each branch or loop has a copy of each weight that it uses, and is fed that too.
    pub fn with_inputs(&self, names: &[&str]) -> Self {
        let mut names = held(std::slice::from_ref(self), names);
        names.sort_unstable();
        names.dedup();
        self.fed_with(&names)
    }

    /// Adds an input for each of `names`, which are sorted, and reads it in place of that constant.
    fn fed_with(&self, names: &[&str]) -> Self {
        let mut new = Rewriter::new(self);
        self.inputs().for_each(|id| _ = new.copy(id));
        let added = Vec::from_iter(names.iter().map(|name| new.add_input(name)));
        let input = |name: &str| names.binary_search(&name).ok().map(|at| added[at]);
        for (id, node) in self.nodes().filter(|(_, node)| node.op != Op::Input) {
            if let Some(input) = weight_name(node).and_then(input) {
                new.redirect(id, input);
                continue;
            }
            let mut node = new.remap(node);
            let needed = held(node.op.inner_graphs(), names);
            node.op.inner_graphs_mut().iter_mut().for_each(|own| *own = own.fed_with(&needed));
            node.inputs.extend(needed.into_iter().filter_map(input));
            new.replace(id, node);
        }
        new.finish()
    }
}
