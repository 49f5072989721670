//! A layer's weights and biases, as CONV reads them.
//!
//! Each phase has its rows of weights, by plane of results, plane of the source and tap, and then its
//! biases. A group that is narrower than a word shares it with its neighbours, and has zeros for them.
//! A depthwise layer has a few bytes of each word for each step instead, so that several steps share a row.

use std::{ops::Range, sync::Arc};

use fewmul_ir::ops::{FixedPointScale, IntegerConv};

use super::{layout::BlockedLayout, sweep};
use crate::isa::{Core, Filters, STEP_BYTES};

pub struct Filter {
    layer: Arc<IntegerConv>,
    /// The operand's zero point.
    pub zero: i32,
    /// The planes of the operand that each plane of results sums.
    pub depth: usize,
    /// For each plane of results, the first plane of the operand that it sums.
    pub starts: Vec<usize>,
    /// Whether each filter reads only the channel in its own place.
    pub is_depthwise: bool,
    /// Where the operand has each of its channels.
    slots: Vec<usize>,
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
        let is_depthwise =
            layer.groups > 1 && [per_group, channels] == [1; 2] && source.is_in_order();
        Self { layer, zero, depth, starts, is_depthwise, slots: source.slots.clone(), word }
    }

    /// The depthwise filter that gives each byte of so many planes, counted from the least value.
    pub fn identity(planes: usize, word: usize) -> Self {
        let (groups, zero) = (planes * word, i8::MIN.into());
        let (weights, biases, scalings) =
            (vec![1; groups], vec![0; groups], vec![FixedPointScale::ONE; groups]);
        let layer = IntegerConv {
            axes: Vec::new(),
            is_transposed: false,
            groups,
            weights,
            biases,
            scalings,
            zero,
        };
        Self::new(zero, Arc::new(layer), &BlockedLayout::in_order(groups, [1, 1], word), word)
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
        let steps = across.steps();
        (self.depth * down.kernel() * steps.count)
            .div_ceil(Filters::steps_in_row(steps.neighbours, self.word))
    }

    /// The size of a phase's weights, and of its biases.
    pub fn words(&self, phase: [&sweep::Run; 2]) -> [usize; 2] {
        [self.rows(phase) * self.word, Core::BIAS_WORDS].map(|words| words * self.starts.len())
    }

    /// Fills `bytes`, which are zeros, with a phase's weights and biases.
    pub fn pack(&self, phase: [&sweep::Run; 2], bytes: &mut [u8]) {
        let ([down, across], layer, word) = (phase, &*self.layer, self.word);
        let (weights, biases) = bytes.split_at_mut(self.words(phase)[0] * word);
        let (filters, steps, rows) = (layer.biases.len(), across.steps(), self.rows(phase));
        let (per_group, channels) = (filters / layer.groups, self.slots.len() / layer.groups);
        let (side, in_row) = (
            sweep::both_axes(&layer.axes)[1].kernel,
            Filters::steps_in_row(steps.neighbours, word),
        );
        // Each tap's position in a filter's channel, its row of weights, and its byte there if it is depthwise.
        let mut taps = Vec::new();
        for (y, tap_y) in down.taps.iter().enumerate() {
            for (x, tap_x) in across.taps.iter().enumerate() {
                let place = steps.place(x * across.dilation, across.stride);
                let [step, neighbour] = place.expect("the steps reach every tap");
                let step = y * steps.count + step;
                taps.push((
                    tap_y * side + tap_x,
                    step / in_row,
                    step % in_row * STEP_BYTES + neighbour,
                ));
            }
        }
        for (k, filter) in layer.weights.chunks(layer.weights.len() / filters).enumerate() {
            let (plane, mut total) = (k / word, 0i32);
            for (channel, slot) in
                filter.chunks(layer.taps()).zip(&self.slots[k / per_group * channels..])
            {
                let first_row =
                    plane * rows + (slot / word - self.starts[plane]) * (rows / self.depth);
                let first_byte = if self.is_depthwise { 0 } else { slot % word };
                for &(tap, row, byte) in &taps {
                    weights[((first_row + row) * word + k % word) * word + first_byte + byte] =
                        channel[tap] as u8;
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
