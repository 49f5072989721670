//! A part of a tensor in the feature buffer, and the fields of the instructions that use it.

use std::ops::Range;

use fewmul_ir::ops::{Addend, IntegerProduct, OutputStage};

use super::{layout::BlockedLayout, sweep::Run};
use crate::isa::{Block, Buffer, Core, Engine, Region, Target, Terms, Transfer, Window};

/// Some planes, images, rows and columns of a tensor, whose words lie side by side from `address` on, in that
/// order. With several images it has all their rows and columns.
#[derive(Clone, Debug, PartialEq)]
pub struct Patch {
    pub address: usize,
    pub planes: Range<usize>,
    pub images: Range<usize>,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Patch {
    /// The words of one image in one plane.
    fn area(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    pub fn plane_words(&self) -> usize {
        self.images.len() * self.area()
    }

    pub fn words(&self) -> usize {
        self.planes.len() * self.plane_words()
    }

    pub fn contains(&self, image: usize, [plane, row, column]: [usize; 3]) -> bool {
        let has_pixel = self.rows.contains(&row) && self.columns.contains(&column);
        self.planes.contains(&plane) && self.images.contains(&image) && has_pixel
    }

    /// That of a pixel in the first image.
    fn address_of(&self, plane: usize, row: usize, column: usize) -> usize {
        let pixel = (row - self.rows.start) * self.columns.len() + column - self.columns.start;
        self.address + (plane - self.planes.start) * self.plane_words() + pixel
    }

    /// The patch that has only `planes` of this one.
    pub fn part(&self, planes: Range<usize>) -> Self {
        let address = self.address_of(planes.start, self.rows.start, self.columns.start);
        Self { address, planes, ..self.clone() }
    }

    /// The fields for loading or saving the patch. In the first image's activations its first plane starts at
    /// `address`, and the images lie `image_pitch` words apart.
    pub fn transfer(&self, layout: &BlockedLayout, address: usize, image_pitch: usize) -> Transfer {
        let (pixels, width) = (layout.pixels(), layout.sizes[1]);
        let (rows, length) = match self.images.len() {
            1 => ([self.rows.len(), width], self.columns.len()),
            images => ([images, image_pitch], pixels),
        };
        let start = address
            + self.images.start * image_pitch
            + self.rows.start * width
            + self.columns.start;
        let block = Block { start, axes: [[self.planes.len(), pixels], rows], length };
        Transfer::new(Buffer::Features, self.address, Region::Activations, block)
    }

    /// The fields for computing the results of `runs`, which lie in the patch, from `source`'s first plane on.
    /// Each image takes an instruction, unless one can do for all.
    pub fn slide(
        &self,
        source: &Self,
        [down, across]: &[Run; 2],
        pad: i32,
        output_stage: OutputStage,
        (core, engine): (&Core, Engine),
    ) -> Vec<(Target, Window)> {
        let steps = across.steps();
        let mut target = Target {
            target: self.address_of(self.planes.start, down.first, across.first),
            rows: down.count,
            row_pitch: if down.count > 1 { down.pitch * self.columns.len() } else { 0 },
            columns: across.count,
            column_pitch: across.pitch,
            pixels: core.most_pixels(engine, [across.pitch, across.stride], steps.neighbours),
            ..self.target(output_stage, core)
        };
        let mut window = Window {
            source: source.address,
            source_pitch: source.plane_words(),
            height: source.rows.len(),
            width: source.columns.len(),
            top: down.origin - source.rows.start as i64,
            left: across.origin - source.columns.start as i64,
            kernel_y: down.kernel(),
            kernel_x: steps.count,
            stride_y: down.stride,
            stride_x: across.stride,
            dilation_y: down.dilation,
            dilation_x: steps.dilation,
            pad: pad.into(),
            zero: output_stage.zero.into(),
        };
        let mut images = self.images.len();
        // A pointwise layer is one long row, whose lines are all full.
        let is_pointwise =
            [down, across].iter().all(|run| run.kernel() * run.stride * run.pitch == 1);
        let is_aligned = window.left == 0 && (0..window.height as i64).contains(&window.top);
        if is_pointwise && is_aligned && [window.width, self.columns.len()] == [target.columns; 2] {
            let is_whole = window.top == 0 && [window.height, self.rows.len()] == [target.rows; 2];
            let together = if is_whole { std::mem::replace(&mut images, 1) } else { 1 };
            (window.top, window.left) = (0, window.top * window.width as i64);
            (window.height, window.width) = (1, together * source.area());
            (target.rows, target.columns) = (1, together * target.rows * target.columns);
        }
        if engine == Engine::Pool && images > 1 {
            // No plane has constants of its own, so each image of a plane can count as a plane.
            (target.planes, target.plane_pitch) = (target.planes * images, self.area());
            (window.source_pitch, images) = (source.area(), 1);
        }
        let of_image = |image: usize| {
            let target = Target { target: target.target + image * self.area(), ..target };
            (target, Window { source: window.source + image * source.area(), ..window })
        };
        (0..images).map(of_image).collect()
    }

    /// The fields for computing the whole patch as a sum of one or two operands.
    pub fn sum(
        &self,
        operands: &[Self],
        addends: &[Addend],
        stage: OutputStage,
        core: &Core,
    ) -> (Target, Terms) {
        let (a, b) =
            (addends[0], addends.get(1).copied().unwrap_or(Addend { zero: 0, multiplier: 0 }));
        let (target, terms) = self.combination(operands, [a.zero, b.zero], stage, core);
        (
            target,
            Terms {
                a_multiplier: a.multiplier as usize,
                b_multiplier: b.multiplier as usize,
                ..terms
            },
        )
    }

    /// The same for a product.
    pub fn product(
        &self,
        operands: &[Self],
        product: &IntegerProduct,
        stage: OutputStage,
        core: &Core,
    ) -> (Target, Terms) {
        let (target, terms) = self.combination(operands, product.zeros, stage, core);
        (
            target,
            Terms {
                multiplies: true,
                a_multiplier: product.multiplier as usize,
                finer: product.finer,
                ..terms
            },
        )
    }

    /// What the fields of a sum and of a product have in common. The last operand may be a gate.
    fn combination(
        &self,
        operands: &[Self],
        zeros: [i32; 2],
        stage: OutputStage,
        core: &Core,
    ) -> (Target, Terms) {
        let (a, b) = (&operands[0], &operands[operands.len() - 1]);
        // An operand with one pixel is a gate, or else all that so small a patch needs.
        let broadcasts = b.area() == 1;
        let first =
            |own: &Self| own.address_of(self.planes.start, self.rows.start, self.columns.start);
        let mut target = self.target(stage, core);
        // If no row has a gap after it, each image is one long row, whose lines are all full.
        let is_dense = a.columns == self.columns && (broadcasts || b.columns == self.columns);
        if is_dense {
            (target.rows, target.row_pitch, target.columns) =
                (self.images.len(), self.area(), self.area());
        }
        let row_pitch = |own: &Self| if is_dense { own.area() } else { own.columns.len() };
        let terms = Terms {
            a: first(a),
            a_plane_pitch: a.plane_words(),
            a_row_pitch: row_pitch(a),
            a_zero: zeros[0].into(),
            b: if broadcasts { b.part(self.planes.clone()).address } else { first(b) },
            b_plane_pitch: b.plane_words(),
            b_row_pitch: if broadcasts && !is_dense { 0 } else { row_pitch(b) },
            b_zero: zeros[1].into(),
            zero: stage.zero.into(),
            broadcasts,
            ..Terms::default()
        };
        (target, terms)
    }

    fn target(&self, output_stage: OutputStage, core: &Core) -> Target {
        Target {
            target: self.address,
            planes: self.planes.len(),
            plane_pitch: self.plane_words(),
            rows: self.rows.len(),
            row_pitch: self.columns.len(),
            columns: self.columns.len(),
            column_pitch: 1,
            pixels: core.most_pixels(Engine::Eltwise, [1, 1], 0),
            low: output_stage.low.into(),
            high: output_stage.high.into(),
        }
    }
}
