//! Fusion templates, and the matcher that finds them.

use fewmul_ir::{Graph, NodeId, Op};

/// Recognises one operator of a [`Template`].
pub type Link = fn(&Op) -> bool;

/// A pattern of operators that a back end may run as one step.
#[derive(Clone, Debug)]
pub struct Template {
    name: &'static str,
    vertices: Vec<Vertex>,
}

#[derive(Clone, Copy, Debug)]
struct Vertex {
    accepts: Link,
    starts_chain: bool,
    is_optional: bool,
}

impl Template {
    /// A pattern of one operator. `name` appears in reports.
    pub fn new(name: &'static str, head: Link) -> Self {
        Self { name, vertices: Vec::new() }.beside(head)
    }

    /// Adds an operator that takes the previous one's result, which then stays inside the step.
    pub fn then(self, accepts: Link) -> Self {
        self.with(Vertex { accepts, starts_chain: false, is_optional: false })
    }

    /// As [`Self::then`], but a match may leave it out.
    pub fn maybe(self, accepts: Link) -> Self {
        self.with(Vertex { accepts, starts_chain: false, is_optional: true })
    }

    /// Starts another chain, with an operator that has the same first operand as the head.
    pub fn beside(self, accepts: Link) -> Self {
        self.with(Vertex { accepts, starts_chain: true, is_optional: false })
    }

    /// What reports call it.
    pub fn name(&self) -> &'static str {
        self.name
    }

    fn with(mut self, vertex: Vertex) -> Self {
        self.vertices.push(vertex);
        self
    }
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
    for Template { vertices, .. } in templates {
        let is_chain = !vertices[1..].iter().any(|vertex| vertex.starts_chain);
        let mut chains = Vec::from_iter(
            (is_chain && (vertices[0].accepts)(&graph[head].op)).then(|| vec![head]),
        );
        for vertex in &vertices[1..] {
            let extend = |chain: &Vec<NodeId>| {
                let user = sole_users[chain[chain.len() - 1].index()]?;
                (vertex.accepts)(&graph[user].op).then(|| [&chain[..], &[user]].concat())
            };
            let longer: Vec<_> = chains.iter().filter_map(extend).collect();
            chains.retain(|_| vertex.is_optional);
            chains.extend(longer);
        }
        for chain in chains {
            if !found.contains(&chain) {
                found.push(chain);
            }
        }
    }
    found
}
