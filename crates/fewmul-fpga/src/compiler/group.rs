//! The layers of one step, and what each of their tensors has to keep on the chip.

use std::ops::Range;

use fewmul_ir::NodeId;

use super::{layer::Layer, layout::BlockedLayout, network::Network, sweep::reach};

/// A tensor that a step reads or makes.
pub struct Member<'a> {
    pub id: NodeId,
    pub layout: &'a BlockedLayout,
    /// The layer that computes it, or `None` if the step loads it from DDR.
    pub layer: Option<&'a Layer>,
    /// The positions of that layer's operands among the members.
    pub operands: Vec<usize>,
    /// Whether all its planes stay while a tile is worked on. Otherwise they pass through in chunks.
    pub is_held: bool,
    /// Whether the step saves it to DDR.
    pub is_result: bool,
}

pub struct Group<'a> {
    pub network: &'a Network,
    /// The step's tensors, in the graph's order.
    pub members: Vec<Member<'a>>,
    /// The rows and the columns of every result.
    pub sizes: [usize; 2],
}

impl<'a> Group<'a> {
    pub fn new(network: &'a Network, nodes: &[NodeId]) -> Result<Self, &'static str> {
        let layers = || nodes.iter().map(|&id| network.layer(id));
        let operands = layers().flat_map(|layer| &layer.operands);
        let mut ids = Vec::from_iter(operands.chain(nodes).copied());
        ids.sort_unstable();
        ids.dedup();
        let position = |id: &NodeId| ids.partition_point(|own| own < id);
        let member = |&id: &NodeId| {
            let layer = nodes.contains(&id).then(|| network.layer(id));
            let uses = layers().flat_map(|user| &user.operands).filter(|own| **own == id).count();
            let sums_all = |user: &Layer| {
                user.operands[0] == id && user.filter().is_some_and(|filter| !filter.is_grouped())
            };
            Member {
                id,
                layout: network.layout(id),
                layer,
                operands: layer.iter().flat_map(|own| &own.operands).map(position).collect(),
                is_held: uses > 1 || layers().any(sums_all),
                is_result: uses == 0,
            }
        };
        let members = Vec::from_iter(ids.iter().map(member));
        let sizes = members[members.len() - 1].layout.sizes;
        if members.iter().any(|own| own.is_result && own.layout.sizes != sizes) {
            return Err("the results' maps differ in size");
        }
        Ok(Self { network, members, sizes })
    }

    /// For each member, the positions on one axis that this part of the results needs, in a tile of so many `images`.
    pub fn needs(&self, axis: usize, results: Range<usize>, images: usize) -> Vec<Range<usize>> {
        if images > 1 {
            // A transfer has no loop to spare for the images, unless their rows follow each other.
            return self.members.iter().map(|own| 0..own.layout.sizes[axis]).collect();
        }
        let mut needs =
            Vec::from_iter(self.members.iter().map(|own| own.is_result.then(|| results.clone())));
        for (at, member) in self.members.iter().enumerate().rev() {
            let (Some(layer), Some(own)) = (member.layer, needs[at].clone()) else { continue };
            for &operand in &member.operands {
                let new = reach(&layer.runs[axis], &own, self.members[operand].layout.sizes[axis]);
                let old = needs[operand].take().unwrap_or(new.clone());
                needs[operand] = Some(old.start.min(new.start)..old.end.max(new.end));
            }
        }
        needs.into_iter().map(|own| own.expect("every member leads to a result")).collect()
    }

    /// The size of the constants of all the step's layers.
    pub fn constant_words(&self) -> usize {
        let computed = self.members.iter().filter(|own| own.layer.is_some());
        computed.map(|own| self.network.constant_words_of(own.id)).sum()
    }
}
