//! Cuts a layer into slices, so that feature maps in another layout pass through a copy of bounded size.

use fewmul_compiler::view::View;
use fewmul_ir::ops::{Axis, Span};

/// A slice that is a multiple of this on a spatial axis needs no tail of small tiles for three taps.
const WHOLE_TILES: usize = 6;

/// Some of the output, and the input that it reads.
pub struct Slice {
    /// The input and the output's gradient.
    pub maps: [View; 2],
    pub axes: Vec<Axis>,
}

impl Slice {
    /// Slices that cover the output once. Both feature maps of each fit in `floats`, unless one window does
    /// not.
    pub fn cut(self, floats: usize) -> Vec<Self> {
        let spatial = 2..2 + self.axes.len();
        [0].into_iter().chain(spatial).fold(vec![self], |slices, axis| {
            slices.iter().flat_map(|slice| slice.cut_along(axis, floats)).collect()
        })
    }

    fn cut_along(&self, axis: usize, floats: usize) -> impl Iterator<Item = Self> {
        let outputs = self.maps[1].shape[axis];
        let [per_input, per_output] =
            self.maps.each_ref().map(|map| map.elements() / map.shape[axis]);
        let window = if axis == 0 { Axis::UNIT } else { self.axes[axis - 2] };
        let overlap = window.span().saturating_sub(window.stride) * per_input;
        let fitting = floats.saturating_sub(overlap) / (window.stride * per_input + per_output);
        let tile = if axis == 0 { 1 } else { WHOLE_TILES * window.dilation };
        let count = match self.maps.iter().map(View::elements).sum::<usize>() <= floats {
            true => outputs,
            // The next axis is cut too, rather than the tiles. The last has none after it.
            false if fitting < tile && axis + 1 < self.maps[0].shape.len() => tile.min(WHOLE_TILES),
            false if fitting < tile => fitting.max(window.kernel),
            false => fitting / tile * tile,
        };
        let firsts = (0..outputs).step_by(count);
        firsts.map(move |first| self.part(axis, first, count.min(outputs - first)))
    }

    fn part(&self, axis: usize, first: usize, windows: usize) -> Self {
        let (mut axes, outputs) =
            (self.axes.clone(), Span { start: first, step: 1, count: windows });
        let mut inputs = outputs;
        if let Some(own) = axis.checked_sub(2).map(|i| &mut axes[i]) {
            let (low, high) =
                (own.position(first, 0), own.position(first + windows - 1, own.kernel - 1) + 1);
            // Windows that lie wholly in the padding still get an input, which they do not read.
            let start = low.clamp(0, own.size as isize - 1);
            let end = high.clamp(start + 1, own.size as isize);
            inputs = Span { start: start as usize, step: 1, count: (end - start) as usize };
            *own = Axis { size: inputs.count, windows, pads: [start - low, high - end], ..*own };
        }
        Self { maps: [self.maps[0].slice(axis, inputs), self.maps[1].slice(axis, outputs)], axes }
    }
}
