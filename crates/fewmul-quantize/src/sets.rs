//! Groups the tensors that layers connect.

use std::collections::HashMap;

use fewmul_ir::NodeId;

use crate::layers::Layer;

/// Sets of tensors. Each tensor points to another of its set, unless it stands for the set.
#[derive(Default)]
pub struct Sets(HashMap<NodeId, NodeId>);

impl Sets {
    /// Joins the operands and the result of each of `layers`.
    pub fn joined_by<'a>(layers: impl Iterator<Item = &'a Layer>) -> Self {
        let mut sets = Self::default();
        layers.for_each(|layer| sets.join(layer));
        sets
    }

    pub fn join(&mut self, layer: &Layer) {
        for &operand in &layer.operands {
            let (a, b) = (self.root(operand), self.root(layer.result()));
            if a != b {
                self.0.insert(a.max(b), a.min(b));
            }
        }
    }

    pub fn root(&mut self, id: NodeId) -> NodeId {
        let path: Vec<_> = std::iter::successors(Some(id), |id| self.0.get(id).copied()).collect();
        let (&root, others) = path.split_last().expect("it starts at `id`");
        self.0.extend(others.iter().map(|&other| (other, root)));
        root
    }
}
