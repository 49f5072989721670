//! A part of a tensor in the feature buffer, and the fields of the instructions that use it.

use std::ops::Range;

use fewmul_ir::ops::{Addend, OutputStage};

use super::{layout::BlockedLayout, sweep::Run};
use crate::isa::{Block, Buffer, Core, Engine, Region, Sum, Target, Transfer, Window};

/// Some planes, rows and columns of a tensor, whose words lie side by side from `address` on.
#[derive(Clone, Debug, PartialEq)]
pub struct Patch {
    pub address: usize,
    pub planes: Range<usize>,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Patch {
    pub fn area(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    pub fn words(&self) -> usize {
        self.planes.len() * self.area()
    }

    pub fn contains(&self, [plane, row, column]: [usize; 3]) -> bool {
        self.planes.contains(&plane) && self.rows.contains(&row) && self.columns.contains(&column)
    }

    fn address_of(&self, plane: usize, row: usize, column: usize) -> usize {
        let pixel = (row - self.rows.start) * self.columns.len() + column - self.columns.start;
        self.address + (plane - self.planes.start) * self.area() + pixel
    }

    /// The patch that has only `planes` of this one.
    pub fn part(&self, planes: Range<usize>) -> Self {
        let address = self.address_of(planes.start, self.rows.start, self.columns.start);
        Self { address, planes, ..self.clone() }
    }

    /// The fields for loading or saving the patch, whose tensor starts at `base` in the activations.
    pub fn transfer(&self, layout: &BlockedLayout, base: usize) -> Transfer {
        let (pixels, width) = (layout.pixels(), layout.sizes[1]);
        let block = Block {
            start: base + self.planes.start * pixels + self.rows.start * width + self.columns.start,
            axes: [[self.planes.len(), pixels], [self.rows.len(), width]],
            length: self.columns.len(),
        };
        Transfer::new(Buffer::Features, self.address, Region::Activations, block)
    }

    /// The fields for computing the results of `runs`, which lie in the patch, from `source`'s first plane on.
    pub fn slide(
        &self,
        source: &Self,
        [down, across]: &[Run; 2],
        pad: i32,
        output_stage: OutputStage,
        (core, engine): (&Core, Engine),
    ) -> (Target, Window) {
        let mut target = Target {
            target: self.address_of(self.planes.start, down.first, across.first),
            rows: down.count,
            row_pitch: if down.count > 1 { down.pitch * self.columns.len() } else { 0 },
            columns: across.count,
            column_pitch: across.pitch,
            pixels: core.most_pixels(engine, &[across.pitch, across.stride]),
            ..self.target(output_stage, core)
        };
        let mut window = Window {
            source: source.address,
            source_pitch: source.area(),
            height: source.rows.len(),
            width: source.columns.len(),
            top: down.origin - source.rows.start as i64,
            left: across.origin - source.columns.start as i64,
            kernel_y: down.kernel(),
            kernel_x: across.kernel(),
            stride_y: down.stride,
            stride_x: across.stride,
            dilation_y: down.dilation,
            dilation_x: across.dilation,
            pad: pad.into(),
            zero: output_stage.zero.into(),
        };
        // A pointwise layer is one long row, whose lines are all full.
        let is_pointwise = window.taps() * down.stride * across.stride * across.pitch == 1;
        let is_aligned = window.left == 0 && (0..window.height as i64).contains(&window.top);
        if is_pointwise && is_aligned && [window.width, target.row_pitch] == [target.columns; 2] {
            (window.top, window.left) = (0, window.top * window.width as i64);
            (window.height, window.width) = (1, source.area());
            (target.rows, target.columns) = (1, target.rows * target.columns);
        }
        (target, window)
    }

    /// The fields for computing the whole patch from one or two terms.
    pub fn sum(&self, terms: &[(&Self, Addend)], stage: OutputStage, core: &Core) -> (Target, Sum) {
        let (a, a_term) = terms[0];
        let (b, b_term) = terms.get(1).copied().unwrap_or((a, Addend { zero: 0, multiplier: 0 }));
        let first =
            |own: &Self| own.address_of(self.planes.start, self.rows.start, self.columns.start);
        let zeros = [a_term, b_term].map(|term| i64::from(term.zero) * i64::from(term.multiplier));
        let zero_and_half = (2 * i64::from(stage.zero) + 1) << (Addend::FRACTION - 1);
        let sum = Sum {
            a: first(a),
            a_plane_pitch: a.area(),
            a_row_pitch: a.columns.len(),
            a_multiplier: a_term.multiplier as usize,
            b: first(b),
            b_plane_pitch: b.area(),
            b_row_pitch: b.columns.len(),
            b_multiplier: b_term.multiplier as usize,
            offset: zero_and_half - zeros[0] - zeros[1],
        };
        let mut target = self.target(stage, core);
        if a.columns == self.columns && b.columns == self.columns {
            (target.rows, target.columns) = (1, self.area());
        }
        (target, sum)
    }

    fn target(&self, output_stage: OutputStage, core: &Core) -> Target {
        Target {
            target: self.address,
            planes: self.planes.len(),
            plane_pitch: self.area(),
            rows: self.rows.len(),
            row_pitch: self.columns.len(),
            columns: self.columns.len(),
            column_pitch: 1,
            pixels: core.most_pixels(Engine::Eltwise, &[]),
            low: output_stage.low.into(),
            high: output_stage.high.into(),
        }
    }
}
