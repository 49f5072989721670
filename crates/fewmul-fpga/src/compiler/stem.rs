//! Fills the array for a stem convolution, which has few channels, by moving some taps into the channels.
//!
//! The host has to repack an input anyway, and writes the folded feature map while it does.

use fewmul_ir::ops::{Axis, IntegerConv};
use num_integer::gcd;

use super::{layout::BlockedLayout, sweep::both_axes};
use crate::{Architecture, isa::PASSES};

/// More taps than this on a side never pay, and would only make the choice slow.
const MOST_FOLDED: usize = 16;

/// One axis of a fold.
#[derive(Clone, Copy)]
struct Side {
    old: Axis,
    new: Axis,
    /// The neighbouring taps that become one.
    taps: usize,
    /// The old positions from one new one to the next.
    step: usize,
}

impl Side {
    fn new(old: Axis, taps: usize) -> Self {
        let kernel = old.kernel.div_ceil(taps);
        let distance = if kernel > 1 { taps * old.dilation } else { old.stride };
        let step = gcd(old.stride, distance);
        let (stride, dilation) = (old.stride / step, distance / step);
        let size = (old.windows - 1) * stride + (kernel - 1) * dilation + 1;
        let new = Axis { size, kernel, stride, dilation, pads: [0; 2], ..old };
        Self { old, new, taps, step }
    }

    /// The old position that a new one has for one of its taps, unless that is padding.
    fn source(&self, position: usize, tap: usize) -> Option<usize> {
        Axis { stride: self.step, ..self.old }.inside(position, tap)
    }
}

pub struct Fold {
    sides: [Side; 2],
    channels: usize,
}

impl Fold {
    /// The fold with which the layer takes the least time, if that is less than with none. Its load also
    /// hides behind the `later_macs` of layers that are likely to share its step.
    pub fn choose(
        layer: &IntegerConv,
        later_macs: u64,
        architecture: &Architecture,
    ) -> Option<Self> {
        let (core, axes) = (architecture.core(), both_axes(&layer.axes));
        let channels = layer.weights.len() / layer.biases.len() / layer.taps();
        if layer.is_transposed || layer.groups > 1 || channels >= core.channels {
            return None;
        }
        let lines_per_plane = axes[0].windows * axes[1].windows.div_ceil(core.pixels);
        let lines = lines_per_plane * layer.biases.len().div_ceil(core.channels);
        let later = (later_macs / (core.pixels * core.channels.pow(2)) as u64) as usize;
        let cycles = |channels: usize, [down, across]: [Axis; 2]| {
            let planes = channels.div_ceil(core.channels);
            let bytes = planes * down.size * across.size * core.channels;
            let loading = bytes / architecture.ddr_bytes_per_cycle().min(core.channels);
            // The bus has other work, so a load is not free even when it is hidden.
            (lines * (planes * down.kernel * across.kernel).max(PASSES) + later).max(loading)
                + loading / 4
        };
        let sides =
            |axis: Axis| (1..=axis.kernel.min(MOST_FOLDED)).map(move |n| Side::new(axis, n));
        let pairs =
            sides(axes[0]).flat_map(|down| sides(axes[1]).map(move |across| [down, across]));
        let cost = |fold: &Self| cycles(fold.new_channels(), fold.sides.map(|side| side.new));
        let best = pairs.map(|sides| Self { sides, channels }).min_by_key(cost)?;
        (cost(&best) < cycles(channels, axes)).then_some(best)
    }

    fn new_channels(&self) -> usize {
        self.channels * self.sides[0].taps * self.sides[1].taps
    }

    /// For each new channel, the old one and its tap down and across.
    fn origins(&self) -> impl Iterator<Item = [usize; 3]> {
        let [down, across] = self.sides.map(|side| side.taps);
        (0..self.new_channels()).map(move |i| [i / across / down, i / across % down, i % across])
    }

    pub fn layout(&self, word: usize) -> BlockedLayout {
        BlockedLayout::in_order(self.new_channels(), self.sides.map(|side| side.new.size), word)
    }

    /// The layer that computes the same from the folded feature map.
    pub fn layer(&self, old: &IntegerConv) -> IntegerConv {
        let ([down, across], mut weights) = (self.sides, Vec::new());
        for filter in old.weights.chunks(self.channels * old.taps()) {
            for [channel, first_y, first_x] in self.origins() {
                for y in (first_y..).step_by(down.taps).take(down.new.kernel) {
                    for x in (first_x..).step_by(across.taps).take(across.new.kernel) {
                        let at = (channel * down.old.kernel + y) * across.old.kernel + x;
                        let exists = y < down.old.kernel && x < across.old.kernel;
                        weights.push(if exists { filter[at] } else { 0 });
                    }
                }
            }
        }
        IntegerConv { axes: vec![down.new, across.new], weights, ..old.clone() }
    }

    /// Folds one image, whose zero point is `pad`.
    pub fn image(&self, values: &[i8], pad: i8) -> Vec<i8> {
        let ([down, across], mut folded) = (self.sides, Vec::new());
        for [channel, tap_y, tap_x] in self.origins() {
            for row in (0..down.new.size).map(|y| down.source(y, tap_y)) {
                let value = |x| {
                    let at = (channel * down.old.size + row?) * across.old.size;
                    Some(values[at + across.source(x, tap_x)?])
                };
                folded.extend((0..across.new.size).map(|x| value(x).unwrap_or(pad)));
            }
        }
        folded
    }
}
