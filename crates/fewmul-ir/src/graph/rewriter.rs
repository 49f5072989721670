//! Builds a new graph from an old one. Every pass that changes a graph goes through this.

use std::{
    collections::HashMap,
    ops::{Deref, DerefMut},
};

use super::{Graph, Node, NodeId};
use crate::Names;

/// A graph under construction, and which of its nodes stands for each node of the source.
///
/// A pass visits the source's nodes in order, and [copies](Self::copy), [replaces](Self::replace) or
/// [redirects](Self::redirect) each. The rewriter dereferences to the new graph, so the pass can also
/// look at what it has built, and add nodes that stand for none of the source's.
pub struct Rewriter<'a> {
    source: &'a Graph,
    graph: Graph,
    /// A map and not a list, so that cutting a few nodes out of a large graph takes little time.
    new_ids: HashMap<NodeId, NodeId>,
    /// Made on first use, for the same reason.
    unused_names: Option<Names>,
}

impl<'a> Rewriter<'a> {
    /// Starts an empty graph.
    pub fn new(source: &'a Graph) -> Self {
        Self { source, graph: Graph::default(), new_ids: HashMap::new(), unused_names: None }
    }

    /// The new node that stands for `old`, which must have been visited.
    pub fn new_id(&self, old: NodeId) -> NodeId {
        self.new_ids[&old]
    }

    /// A copy of `node`, whose operands are the source's, with the new nodes that stand for those.
    pub fn remap(&self, node: &Node) -> Node {
        let inputs = node.inputs.iter().map(|&input| self.new_id(input)).collect();
        Node { names: node.names.clone(), op: node.op.clone(), inputs }
    }

    /// Appends `old` as it is, apart from its operands.
    pub fn copy(&mut self, old: NodeId) -> NodeId {
        self.replace(old, self.remap(&self.source[old]))
    }

    /// Appends `node`, whose operands are new nodes, to stand for `old`. It takes over the
    /// [result's name](Graph::result_name), since other stages know the result by that.
    pub fn replace(&mut self, old: NodeId, node: Node) -> NodeId {
        let new = self.graph.push(node);
        self.graph.rename(new, self.source.result_name(old));
        self.redirect(old, new);
        new
    }

    /// Makes the users of `old` that are visited from now on read the new node `new`.
    pub fn redirect(&mut self, old: NodeId, new: NodeId) {
        self.new_ids.insert(old, new);
    }

    /// Appends a node whose result the source does not have. That is called `name`, with a number
    /// after it if the name is taken.
    pub fn push_intermediate(&mut self, name: &str, node: Node) -> NodeId {
        let names = self.unused_names.get_or_insert_with(|| self.source.unused_result_names());
        let new = self.graph.push(node);
        self.graph.rename(new, &names.claim(name));
        new
    }

    /// The new graph, with the source's outputs. It is not pruned.
    pub fn finish(mut self) -> Graph {
        for output in self.source.outputs() {
            self.graph.add_output(&output.name, self.new_ids[&output.node]);
        }
        self.graph
    }

    /// The new graph, whose outputs stand for these nodes of the source. It is not pruned.
    pub fn finish_with(mut self, outputs: &[NodeId]) -> Graph {
        for &old in outputs {
            self.graph.add_output(self.source[old].label(), self.new_ids[&old]);
        }
        self.graph
    }
}

impl Deref for Rewriter<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl DerefMut for Rewriter<'_> {
    fn deref_mut(&mut self) -> &mut Graph {
        &mut self.graph
    }
}
