//! Tells results apart in reports. Nodes may share a name, and one of the model's may become several.

use std::sync::Arc;

use crate::{Graph, If, Names, NodeId, Op};

const SEPARATOR: char = '#';

impl Graph {
    /// What reports call a node's result: the last of its names, unless [`Self::with_distinct_results`]
    /// has changed that.
    pub fn result_name(&self, id: NodeId) -> &str {
        self.renamed.get(&id).or(self[id].names.last()).map_or("", String::as_str)
    }

    /// Puts `#2`, `#3` and so on after each [result's name](Self::result_name) that repeats, in the
    /// branches of each If too. The parts that are cut from the graph keep these names.
    pub fn with_distinct_results(mut self) -> Self {
        let own = self.nodes_with_branches().into_iter().filter_map(|node| node.names.last());
        let mut taken = Names::new(SEPARATOR, own.map(String::as_str));
        let inputs = self.inputs().map(|id| taken.claim(self.result_name(id))).collect::<Vec<_>>();
        self.name_results(&inputs, &mut taken);
        self
    }

    fn name_results(&mut self, inputs: &[String], taken: &mut Names) {
        let ids: Vec<_> = self.inputs().collect();
        ids.into_iter().zip(inputs).for_each(|(id, name)| self.rename(id, name));
        for id in self.operations().map(|(id, _)| id).collect::<Vec<_>>() {
            let Op::If(If { mut branches }) = self[id].op.clone() else {
                let name = taken.claim(self.result_name(id));
                self.rename(id, &name);
                continue;
            };
            let operands = self[id].inputs.iter().skip(1);
            let captured: Vec<_> = operands.map(|&id| self.result_name(id).to_owned()).collect();
            for branch in Arc::make_mut(&mut branches) {
                branch.name_results(&captured, taken);
            }
            self.nodes[id.index()].op = If { branches }.into();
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
