//! Leaves out of a branch's range the values that the ReLU after its addition erases.
//!
//! `relu(a + b)` is 0 for every `a` below `-b`, so clipping `a` there costs nothing. In a ResNet, such
//! values can take up most of the branch's range.

use std::collections::HashMap;

use fewmul_ir::{Graph, NodeId, Op, ops};

use crate::{layers::Layer, probe::Values};

/// For each tensor that only an addition and its ReLU read, the addition's other operand.
pub struct Residuals(HashMap<NodeId, NodeId>);

impl Residuals {
    pub fn find(graph: &Graph, layers: &[Layer]) -> Self {
        let is_residual = |layer: &&Layer| {
            graph[layer.nodes[0]].op == Op::Binary(ops::Binary::Add)
                && graph[layer.result()].op == Op::Activation(ops::Activation::RELU)
        };
        let both_ways = |layer: &Layer| [0, 1].map(|i| (layer.operands[i], layer.operands[1 - i]));
        let pairs = layers.iter().filter(is_residual).flat_map(both_ways);
        let uses = graph.use_counts();
        Self(pairs.filter(|(branch, _)| uses[branch.index()] == 1).collect())
    }

    /// For each element of `id`, the value below which all are as good as each other.
    pub fn floors(&self, id: NodeId, float: &Values) -> Option<impl Iterator<Item = f32>> {
        let other = &float.inner[self.0.get(&id)?];
        let values =
            other.values::<f32>().ok().filter(|_| other.shape() == float.inner[&id].shape())?;
        // Both operands may be raised, and their sum must not pass 0 then.
        Some(values.iter().map(|value| (-value).min(0.0)))
    }
}
