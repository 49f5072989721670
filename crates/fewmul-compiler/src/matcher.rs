//! Finds templates in a graph, by subgraph isomorphism.
//!
//! A search starts at the vertex that the fewest nodes can stand for, and grows along the edges in
//! both directions. Matches may overlap; choosing among them is the job of [`crate::search`].

use std::collections::HashSet;

use fewmul_ir::{Graph, NodeId};

use crate::template::{Template, Vertex};

/// Horizontal fusion merges siblings: users of one tensor. It takes them in runs of this many, since their
/// subsets grow exponentially.
const MOST_SIBLINGS: usize = 5;

/// Nodes that could run as one step.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Match {
    pub template: &'static str,
    /// In the graph's order.
    pub nodes: Vec<NodeId>,
    /// The last node of each chain, and any that is tapped, in the graph's order.
    pub results: Vec<NodeId>,
    pub chains: usize,
}

impl Match {
    pub fn single(node: NodeId) -> Self {
        Self { template: "", nodes: vec![node], results: vec![node], chains: 1 }
    }
}

/// Why a match cannot be a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum DeclineReason {
    /// This node's result would stay inside the step, and something else needs it.
    Loses(NodeId),
    /// This node would have to wait for a result of its own step.
    Cycle(NodeId),
}

/// Nodes that each take the result of the one before.
type Path = Vec<NodeId>;

pub(crate) struct Matcher<'a> {
    graph: &'a Graph,
    use_counts: Vec<usize>,
    /// The users of each node, in order and each once.
    users: Vec<Vec<NodeId>>,
}

impl<'a> Matcher<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut users = vec![Vec::new(); graph.nodes().len()];
        for (id, node) in graph.operations() {
            node.inputs.iter().for_each(|input| users[input.index()].push(id));
        }
        users.iter_mut().for_each(Vec::dedup);
        Self { graph, use_counts: graph.use_counts(), users }
    }

    /// Every match of several nodes, once, under the first template that has it.
    pub fn find(&self, templates: &[Template]) -> Vec<Match> {
        let mut seen = HashSet::new();
        let all = templates.iter().flat_map(|template| self.matches_of(template));
        all.filter(|found| found.nodes.len() > 1 && seen.insert(found.nodes.clone())).collect()
    }

    pub fn decline_reason(&self, found: &Match) -> Option<DeclineReason> {
        let Match { nodes, results, .. } = found;
        let operands = || nodes.iter().flat_map(|&id| &self.graph[id].inputs);
        let is_lost = |id: &&NodeId| {
            let inner_uses = operands().filter(|operand| operand == id).count();
            !results.contains(id) && inner_uses < self.use_counts[id.index()]
        };
        if let Some(&id) = nodes.iter().find(is_lost) {
            return Some(DeclineReason::Loses(id));
        }
        // Otherwise nothing leaves a single chain before its end.
        let waits = |&&id: &&NodeId| found.chains > 1 && self.depends_on(id, results);
        nodes.iter().find(waits).map(|&id| DeclineReason::Cycle(id))
    }

    fn depends_on(&self, id: NodeId, sources: &[NodeId]) -> bool {
        let (mut pending, mut seen) = (self.graph[id].inputs.clone(), HashSet::new());
        while let Some(id) = pending.pop() {
            if sources.contains(&id) {
                return true;
            }
            if id > sources[0] && seen.insert(id) {
                pending.extend(&self.graph[id].inputs);
            }
        }
        false
    }

    fn fits(&self, vertex: &Vertex, id: NodeId) -> bool {
        let op = &self.graph[id].op;
        op.operator().is_some() && (vertex.accepts)(op)
    }

    fn matches_of(&self, template: &Template) -> Vec<Match> {
        let chains = template.chains();
        let places = (0..chains.len()).flat_map(|c| (0..chains[c].len()).map(move |at| (c, at)));
        let with_nodes = |(chain, at): (usize, usize)| {
            let ids = self.graph.operations().map(|(id, _)| id);
            (chain, at, Vec::from_iter(ids.filter(|&id| self.fits(&chains[chain][at], id))))
        };
        let required = places.filter(|&(chain, at)| !chains[chain][at].is_optional);
        let rarest = required.map(with_nodes).min_by_key(|(_, _, nodes)| nodes.len());
        let (chain, at, anchors) = rarest.expect("a template has a head");

        let mut matches = Vec::new();
        let mut others = chains.clone();
        let (before, after) = others.remove(chain).split_at(at);
        for anchor in anchors {
            for start in self.grow_back(before, vec![anchor]) {
                for path in self.grow_on(&after[1..], start) {
                    let fusions = self.add_siblings(&others, vec![path]);
                    matches.extend(fusions.into_iter().map(|paths| {
                        let mut nodes = paths.concat();
                        let mut results = Vec::from_iter(paths.iter().map(|p| p[p.len() - 1]));
                        results.extend(template.is_tapped.then(|| nodes[nodes.len() - 2]));
                        nodes.sort_unstable();
                        results.sort_unstable();
                        Match { template: template.name(), nodes, results, chains: paths.len() }
                    }));
                }
            }
        }
        matches
    }

    /// Every way to put `vertices` in front of `path`.
    fn grow_back(&self, vertices: &[Vertex], path: Path) -> Vec<Path> {
        let Some((vertex, rest)) = vertices.split_last() else { return vec![path] };
        let producers = self.graph[path[0]].inputs.iter().filter(|&&id| self.fits(vertex, id));
        let longer = producers.map(|&id| [&[id], &path[..]].concat());
        let skipped = vertex.is_optional.then(|| path.clone());
        longer.chain(skipped).flat_map(|path| self.grow_back(rest, path)).collect()
    }

    /// Every way to put `vertices` after `path`.
    fn grow_on(&self, vertices: &[Vertex], path: Path) -> Vec<Path> {
        let Some((vertex, rest)) = vertices.split_first() else { return vec![path] };
        let users = self.users[path[path.len() - 1].index()].iter();
        let longer =
            users.filter(|&&id| self.fits(vertex, id)).map(|&id| [&path[..], &[id]].concat());
        let skipped = vertex.is_optional.then(|| path.clone());
        longer.chain(skipped).flat_map(|path| self.grow_on(rest, path)).collect()
    }

    /// Every way to add `chains` that start from the same operand as `paths`.
    fn add_siblings(&self, chains: &[&[Vertex]], paths: Vec<Path>) -> Vec<Vec<Path>> {
        let Some((chain, rest)) = chains.split_first() else { return vec![paths] };
        let first = paths[0][0];
        let Some(&shared) = self.graph[first].inputs.first() else { return Vec::new() };
        let users = &self.users[shared.index()];
        let at = users.partition_point(|&id| id < first);
        let run = users.chunks(MOST_SIBLINGS).nth(at / MOST_SIBLINGS).unwrap_or_default();
        let is_head =
            |&&id: &&NodeId| self.graph[id].inputs[0] == shared && self.fits(&chain[0], id);
        let heads = run.iter().filter(is_head);
        let is_new = |path: &Path| !paths.iter().flatten().any(|id| path.contains(id));
        let added = heads.flat_map(|&id| self.grow_on(&chain[1..], vec![id])).filter(is_new);
        added.flat_map(|path| self.add_siblings(rest, [&paths[..], &[path]].concat())).collect()
    }
}
