//! Fusion templates, and the matcher that finds them.

use fewmul_ir::{Graph, NodeId, Op};

/// Recognises one operator of a [`Template`].
pub type Link = fn(&Op) -> bool;

/// A chain of operators, each the only user of the one before it.
#[derive(Clone, Copy, Debug)]
pub struct Template {
    /// The first operator.
    pub head: Link,
    /// What may follow, in this order. Each is optional.
    pub tail: &'static [Link],
}

/// For each node, the node that uses it, if there is exactly one use and it is no graph output.
pub(crate) fn sole_users(graph: &Graph) -> Vec<Option<NodeId>> {
    let counts = graph.use_counts();
    let mut users = vec![None; counts.len()];
    for (id, node) in graph.nodes() {
        for input in node.inputs.iter().filter(|input| counts[input.index()] == 1) {
            users[input.index()] = Some(id);
        }
    }
    users
}

/// Every match that starts at `head`, overlapping ones too. The first is `head` alone.
pub(crate) fn matches_from(
    graph: &Graph,
    sole_users: &[Option<NodeId>],
    templates: &[Template],
    head: NodeId,
) -> Vec<Vec<NodeId>> {
    let mut found = vec![vec![head]];
    for template in templates.iter().filter(|template| (template.head)(&graph[head].op)) {
        let mut chain = vec![head];
        for accepts in template.tail {
            let user = sole_users[chain[chain.len() - 1].index()];
            if let Some(user) = user.filter(|&user| accepts(&graph[user].op)) {
                chain.push(user);
                if !found.contains(&chain) {
                    found.push(chain.clone());
                }
            }
        }
    }
    found
}
