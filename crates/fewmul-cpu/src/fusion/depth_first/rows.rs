//! Which rows of each layer of a chain a strip needs.

use std::ops::Range;

use fewmul_compiler::geometry::Geometry;
use fewmul_ir::ops::Axis;

use crate::conv::ConvAlgorithm;

/// One layer of a chain, as far as its rows go.
#[derive(Clone, Copy, Debug)]
pub struct LayerRows {
    pub geometry: Geometry,
    /// Whether it stores each 2×2 block of outputs as one.
    pub pools: bool,
    /// Its outputs are computed in whole blocks of this many rows.
    block: usize,
    /// The taps that it reads downwards, which can be more than the filter has.
    taps: usize,
}

/// What one layer does for one strip.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    /// The rows that it stores. Even if there are none, they end where the rows so far do.
    pub stored: Range<usize>,
    /// The rows that it computes, before pooling.
    pub outputs: Range<usize>,
    pub inputs: Range<usize>,
}

impl LayerRows {
    /// Winograd's rounding depends on where a tile lies and on all that it reads. So strips take whole
    /// tiles, and the result is the same whichever worker starts where.
    pub fn new(geometry: Geometry, pools: bool, algorithm: &dyn ConvAlgorithm) -> Self {
        let exact = (algorithm.block_rows(&geometry), geometry.axes[1].kernel);
        let (block, taps) = algorithm.tile().map_or(exact, |tile| {
            let ([tiling, _], side) = (tile.tilings(&geometry), tile.sides[1]);
            (tiling.tile * tiling.dilation, side.tap(side.subfilters - 1, side.taps - 1) + 1)
        });
        Self { geometry, pools, block, taps }
    }

    /// The stored rows of one block.
    pub fn unit(&self) -> usize {
        self.block >> u8::from(self.pools)
    }

    /// Why the layer cannot run on a few rows at a time.
    pub fn decline_reason(geometry: &Geometry) -> Option<&'static str> {
        let [deep, down, _] = geometry.axes;
        let is_never_outside = down.position(0, down.kernel - 1) >= 0
            && down.position(down.windows - 1, 0) < down.size as isize;
        if geometry.transposed || deep != Axis::UNIT || down.size == 1 {
            return Some("strips need maps with two axes");
        }
        (!is_never_outside).then_some("some rows read nothing but padding")
    }

    /// The rows and the columns of the stored feature map.
    pub fn stored_sizes(&self) -> [usize; 2] {
        [1, 2].map(|axis| self.geometry.axes[axis].windows >> u8::from(self.pools))
    }

    /// The elements in a stored row without gaps.
    pub fn row_length(&self) -> usize {
        self.stored_sizes()[1] * self.geometry.groups * self.geometry.filters
    }

    /// What it takes to store these rows.
    pub fn part(&self, stored: Range<usize>) -> Part {
        let (down, scale) = (self.geometry.axes[1], 1 + usize::from(self.pools));
        let outputs = stored.start * scale..stored.end * scale;
        let inside = |row: isize| row.clamp(0, down.size as isize) as usize;
        let first = || inside(down.position(outputs.start, 0));
        let end = || inside(down.position(outputs.end - 1, self.taps - 1) + 1);
        let inputs = if outputs.is_empty() { 0..0 } else { first()..end() };
        Part { stored, outputs, inputs }
    }

    /// The layer that computes just `part`, from just its inputs.
    pub fn cut(&self, part: &Part) -> Geometry {
        let (mut geometry, down) = (Geometry { batch: 1, ..self.geometry }, self.geometry.axes[1]);
        let before = part.inputs.start as isize - down.position(part.outputs.start, 0);
        let after = if part.inputs.end == down.size { down.pads[1] } else { 0 };
        let (size, windows) = (part.inputs.len(), part.outputs.len());
        geometry.axes[1] = Axis { size, windows, pads: [before, after], ..down };
        geometry
    }
}

/// Each layer's part in making the last one's `rows`. If the rows before those were made last, what
/// they needed is still there, and each layer carries on from it.
pub fn parts(chain: &[LayerRows], rows: Range<usize>, carries_on: bool) -> Vec<Part> {
    let earlier = carries_on.then(|| parts(chain, 0..rows.start, false));
    let (mut parts, mut needed) = (Vec::new(), rows);
    for (i, layer) in chain.iter().enumerate().rev() {
        let done = earlier.as_ref().map_or(0, |earlier| earlier[i].stored.end);
        let end = needed.end.next_multiple_of(layer.unit()).min(layer.stored_sizes()[0]).max(done);
        let part = layer.part((needed.start / layer.unit() * layer.unit()).max(done)..end);
        needed = part.inputs.clone();
        parts.push(part);
    }
    parts.reverse();
    parts
}
