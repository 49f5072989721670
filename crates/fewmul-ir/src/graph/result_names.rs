//! Tells results apart in reports. Nodes may share a name, and one of the model's may become several.

use crate::{Graph, Loop, Names, Node, NodeId, Op};

const SEPARATOR: char = '#';

impl Graph {
    /// What reports call a node's result: the last of its names, unless [`Self::with_distinct_results`]
    /// has changed that.
    pub fn result_name(&self, id: NodeId) -> &str {
        self.renamed.get(&id).or(self[id].names.last()).map_or("", String::as_str)
    }

    /// Puts `#2`, `#3` and so on after each [result's name](Self::result_name) that repeats, in each
    /// branch and loop too. The parts that are cut from the graph keep these names.
    pub fn with_distinct_results(mut self) -> Self {
        let own = self.all_nodes().into_iter().filter_map(|node| node.names.last());
        let mut taken = Names::new(SEPARATOR, own.map(String::as_str));
        let inputs = self.inputs().map(|id| taken.claim(self.result_name(id))).collect::<Vec<_>>();
        self.name_results(&inputs, &mut taken);
        self
    }

    fn name_results(&mut self, inputs: &[String], taken: &mut Names) {
        let ids: Vec<_> = self.inputs().collect();
        ids.into_iter().zip(inputs).for_each(|(id, name)| self.rename(id, name));
        for id in self.operations().map(|(id, _)| id).collect::<Vec<_>>() {
            let Node { op, inputs, .. } = &self[id];
            let fed: Vec<_> = match op {
                Op::If(_) => inputs[1..].iter().map(|&id| self.result_name(id).into()).collect(),
                Op::Loop(Loop { body, carried, .. }) => {
                    let own = body.inputs().take(2 + carried);
                    let captured =
                        inputs[2 + carried..].iter().map(|&id| self.result_name(id).into());
                    own.map(|id| taken.claim(body.result_name(id))).chain(captured).collect()
                }
                _ => {
                    let name = taken.claim(self.result_name(id));
                    self.rename(id, &name);
                    continue;
                }
            };
            for inner in self.nodes[id.index()].op.inner_graphs_mut() {
                inner.name_results(&fed, taken);
            }
        }
    }

    /// Where a pass gets names for the results that it adds to this graph.
    pub(super) fn unused_result_names(&self) -> Names {
        Names::new(SEPARATOR, []).without(self.nodes().map(|(id, _)| self.result_name(id)))
    }

    pub(super) fn rename(&mut self, id: NodeId, name: &str) {
        if self.result_name(id) != name {
            self.renamed.insert(id, name.to_owned());
        }
    }
}
