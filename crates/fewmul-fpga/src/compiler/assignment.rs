//! Buffer assignment: gives tensors their words in DDR.
//!
//! A view has no words of its own to fill: its operands are saved straight into their parts of it. A
//! tensor that is part of several views has several addresses.

use std::collections::HashMap;

use fewmul_compiler::arena::{Interval, place};
use fewmul_ir::{NodeId, TypedGraph};

use super::{Step, network::Network};

/// Words stay taken for this many steps after their last use, since neighbouring steps overlap.
const GRACE: usize = 2;

pub struct BufferAssignment {
    starts: HashMap<NodeId, Vec<usize>>,
    /// The size of the region of activations, which holds them all.
    pub words: usize,
}

impl BufferAssignment {
    /// If `keeps_all`, the tensors inside steps get words too, and no word is used twice.
    pub fn new(graph: &TypedGraph, network: &Network, steps: &[Step], keeps_all: bool) -> Self {
        // When each tensor that needs words is written, and when it is last read.
        let mut lives: HashMap<_, _> = graph.inputs().map(|id| (id, [0, 0])).collect();
        for (step, now) in steps.iter().zip(1..) {
            let saved = if keeps_all { &step.nodes } else { &step.results };
            lives.extend(saved.iter().map(|&id| (id, [now, now])));
            for operand in step.nodes.iter().flat_map(|&id| &network.layer(id).operands) {
                lives.entry(*operand).and_modify(|life| life[1] = now);
            }
        }
        for (id, life) in &mut lives {
            if keeps_all || graph.outputs().iter().any(|output| output.node == *id) {
                life[1] = steps.len();
            }
        }

        let mut requests: Vec<Interval> = Vec::new();
        let mut parts: HashMap<NodeId, Vec<(usize, usize)>> = HashMap::new();
        for (id, _) in graph.nodes().rev() {
            // The shape of a Reshape is the only operand that holds no data.
            let Some(&[first, last]) = lives.get(&id).filter(|_| network.has(id)) else { continue };
            let own = parts.entry(id).or_insert_with(|| {
                requests.push(Interval { size: network.layout(id).words(), live: first..=last });
                vec![(requests.len() - 1, 0)]
            });
            for &(request, _) in own.iter() {
                let live = &mut requests[request].live;
                *live = first.min(*live.start())..=(last + GRACE).max(*live.end());
            }
            if network.is_view(id) {
                let mut own = own.clone();
                for &operand in &network.layer(id).operands {
                    parts.entry(operand).or_default().extend(&own);
                    own.iter_mut()
                        .for_each(|(_, offset)| *offset += network.layout(operand).words());
                }
            }
        }
        let placement = place(&requests);
        let start = |(request, offset): (usize, usize)| placement.offsets[request] + offset;
        let starts = parts.into_iter().map(|(id, own)| (id, own.into_iter().map(start).collect()));
        Self { starts: starts.collect(), words: placement.size }
    }

    /// The first word of each copy of a tensor. One that never leaves the chip has none.
    pub fn addresses(&self, id: NodeId) -> &[usize] {
        self.starts.get(&id).map_or(&[], Vec::as_slice)
    }
}
