//! Buffer assignment: gives tensors their words in DDR.
//!
//! A view has no words of its own to fill: its operands are saved straight into their parts of it. So a tensor
//! may have several copies, each of all its words or of some.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use fewmul_compiler::arena::{Interval, place};
use fewmul_ir::{NodeId, TypedGraph};

use super::{Step, layer::Kind, network::Network};

/// Words stay taken for this many steps after their last use, since neighbouring steps overlap.
const GRACE: usize = 2;

/// Some of a tensor's words, which are whole planes, and where the first of them lies.
#[derive(Clone, Debug)]
pub struct Home {
    pub words: Range<usize>,
    pub address: usize,
}

pub struct BufferAssignment {
    homes: HashMap<NodeId, Vec<Home>>,
    /// The size of one image's activations, which hold them all. The next image's follow.
    pub words: usize,
}

impl BufferAssignment {
    /// If `keeps_all`, the tensors inside steps get words too, and no word is used twice.
    pub fn new(graph: &TypedGraph, network: &Network, steps: &[Step], keeps_all: bool) -> Self {
        // When each tensor that needs words is written, and when it is last read.
        let mut lives: HashMap<_, _> = graph.inputs().map(|id| (id, [0, 0])).collect();
        // The tensors that LOAD or the host reads, and that therefore need a whole copy.
        let mut read = HashSet::new();
        for (step, now) in steps.iter().zip(1..) {
            let saved = if keeps_all { &step.nodes } else { &step.results };
            lives.extend(saved.iter().map(|&id| (id, [now, now])));
            for &id in &step.nodes {
                for &operand in &network.layer(id).operands {
                    lives.entry(operand).and_modify(|life| life[1] = now);
                    read.extend((!network.is_view(id)).then_some(operand));
                }
            }
        }
        for (&id, life) in &mut lives {
            if keeps_all || graph.outputs().iter().any(|output| output.node == id) {
                life[1] = steps.len();
                read.insert(id);
            }
        }

        let mut requests: Vec<Interval> = Vec::new();
        // Each home with the request that it lies in, and its address counted from that one's start.
        let mut parts: HashMap<NodeId, Vec<(usize, Home)>> = HashMap::new();
        for (id, _) in graph.nodes().rev() {
            // Operands such as the shape of a Reshape hold no data.
            let Some(&[first, last]) = lives.get(&id).filter(|_| network.has(id)) else { continue };
            let (own, size) = (parts.entry(id).or_default(), network.layout(id).words());
            if read.contains(&id) && !own.iter().any(|(_, home)| home.words.len() == size) {
                own.push((requests.len(), Home { words: 0..size, address: 0 }));
                requests.push(Interval { size, live: first..=last });
            }
            // A whole copy comes first.
            own.sort_by_key(|(_, home)| size - home.words.len());
            for &(request, _) in own.iter() {
                let live = &mut requests[request].live;
                *live = first.min(*live.start())..=(last + GRACE).max(*live.end());
            }
            if network.is_view(id)
                && let Kind::View(taken) = &network.layer(id).kind
            {
                let (own, mut start) = (own.clone(), 0);
                for (&operand, taken) in network.layer(id).operands.iter().zip(taken) {
                    let within = own.iter().filter_map(|(request, home)| {
                        Some((*request, home.of_operand(start, taken)?))
                    });
                    parts.entry(operand).or_default().extend(within);
                    start += taken.len();
                }
            }
        }
        let placement = place(&requests);
        let placed = |(request, home): (usize, Home)| Home {
            address: placement.offsets[request] + home.address,
            ..home
        };
        let homes = parts.into_iter().map(|(id, own)| (id, own.into_iter().map(placed).collect()));
        Self { homes: homes.collect(), words: placement.size }
    }

    /// Each copy of a tensor in the first image. One that never leaves the chip has none.
    pub fn homes(&self, id: NodeId) -> &[Home] {
        self.homes.get(&id).map_or(&[], Vec::as_slice)
    }

    /// Where a tensor that LOAD or the host reads lies whole.
    pub fn address(&self, id: NodeId) -> usize {
        self.homes[&id][0].address
    }
}

impl Home {
    /// The part of a view's home that an operand fills, whose words `taken` the view has from `start` on.
    fn of_operand(&self, start: usize, taken: &Range<usize>) -> Option<Self> {
        let (first, end) = (self.words.start.max(start), self.words.end.min(start + taken.len()));
        (first < end).then(|| Self {
            words: taken.start + first - start..taken.start + end - start,
            address: self.address + first - self.words.start,
        })
    }
}
