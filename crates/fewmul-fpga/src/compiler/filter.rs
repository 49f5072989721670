//! A layer's weights and biases, as CONV reads them.
//!
//! Each phase has its rows of weights, by plane of results, plane of the source and tap, and then its
//! biases. A group that is narrower than a word shares it with its neighbours, and has zeros for them.

use std::{ops::Range, sync::Arc};

use fewmul_ir::ops::IntegerConv;

use super::{layout::BlockedLayout, sweep};
use crate::isa::Core;

pub struct Filter {
    layer: Arc<IntegerConv>,
    /// The operand's zero point.
    pub zero: i32,
    /// The planes of the operand that each plane of results sums.
    pub depth: usize,
    /// For each plane of results, the first plane of the operand that it sums.
    pub starts: Vec<usize>,
    word: usize,
}

impl Filter {
    pub fn new(zero: i32, layer: Arc<IntegerConv>, source: &BlockedLayout, word: usize) -> Self {
        let filters = layer.biases.len();
        let (per_group, channels) = (filters / layer.groups, source.slots.len() / layer.groups);
        let needed = |first: usize| {
            let last = (first + word).min(filters) - 1;
            let own = first / per_group * channels..(last / per_group + 1) * channels;
            let planes = || source.slots[own.clone()].iter().map(|slot| slot / word);
            planes().min().unwrap_or(0)..planes().max().unwrap_or(0) + 1
        };
        let all = Vec::from_iter((0..filters).step_by(word).map(needed));
        let depth = all.iter().map(Range::len).max().unwrap_or(1);
        let starts = all.iter().map(|planes| planes.start.min(source.planes - depth)).collect();
        Self { layer, zero, depth, starts, word }
    }

    pub fn sources(&self, planes: Range<usize>) -> Range<usize> {
        let starts = || self.starts[planes.clone()].iter().copied();
        starts().min().unwrap_or(0)..starts().max().unwrap_or(0) + self.depth
    }

    pub fn is_grouped(&self) -> bool {
        self.layer.groups > 1
    }

    /// The rows of weights for one plane of results.
    pub fn rows(&self, [down, across]: [&sweep::Run; 2]) -> usize {
        self.depth * down.kernel() * across.kernel()
    }

    /// The size of a phase's weights, and of its biases.
    pub fn words(&self, phase: [&sweep::Run; 2]) -> [usize; 2] {
        [self.rows(phase) * self.word, Core::BIAS_WORDS].map(|words| words * self.starts.len())
    }

    /// Fills `bytes`, which are zeros, with a phase's weights and biases.
    pub fn pack(&self, phase: [&sweep::Run; 2], source: &BlockedLayout, bytes: &mut [u8]) {
        let ([down, across], layer, word) = (phase, &*self.layer, self.word);
        let (weights, biases) = bytes.split_at_mut(self.words(phase)[0] * word);
        let (filters, row) = (layer.biases.len(), word * word);
        let (per_group, channels) = (filters / layer.groups, source.slots.len() / layer.groups);
        let side = sweep::both_axes(&layer.axes)[1].kernel;
        let taps = down.taps.iter().flat_map(|y| across.taps.iter().map(move |x| y * side + x));
        let (taps, kernel) = (Vec::from_iter(taps), down.kernel() * across.kernel());
        for (k, filter) in layer.weights.chunks(layer.weights.len() / filters).enumerate() {
            let (plane, mut total) = (k / word, 0i32);
            let slots = &source.slots[k / per_group * channels..];
            for (channel, slot) in filter.chunks(layer.taps()).zip(slots) {
                let first = (plane * self.depth + slot / word - self.starts[plane]) * kernel;
                for (at, &tap) in (first..).zip(&taps) {
                    weights[at * row + k % word * word + slot % word] = channel[tap] as u8;
                    total += i32::from(channel[tap]);
                }
            }
            // The array multiplies the values as they are, so the bias takes their zero point off.
            let [b0, b1, b2, b3] = (layer.biases[k] - self.zero * total).to_le_bytes();
            let [m0, m1] = layer.scalings[k].multiplier.to_le_bytes();
            biases.as_chunks_mut().0[k] = [b0, b1, b2, b3, m0, m1, layer.scalings[k].shift, 0];
        }
    }
}
