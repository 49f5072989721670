//! Stem convolution: the input has only a few channels, and is read in whatever layout it has.
//!
//! A task copies the patch that it needs into planes with their padding. Neighbouring outputs then
//! read inputs at fixed distances from one address, so a block can have as many pixels as there are
//! registers for, and no edge needs care.
//!
//! A tall filter can take Winograd's transform down the columns. With so few channels that beats the
//! transform on both axes, because its vectors run along the rows and K stays long.
//! A block of pixels that the [`guard`] objects to is computed without it.

#![allow(unsafe_code)]

mod guard;
mod patch;

use std::ops::Range;

use fewmul_compiler::{geometry::Geometry, lowering::Bits, view::View};
use fewmul_ir::{index::map_indices, ops::Axis};

use crate::{
    bits::{Comparisons, Rows, compare, write_planes},
    conv::{
        Unpacked, UnpackedWeights,
        winograd::{MOST_POINTS, Tile},
    },
    epilogue::{OutputStage, OutputWriter},
    gemm::Panels,
    isa::{LINE, with_simd},
    runtime::{Address, Frame, Kernel, assert_flat, share},
};

/// The rows of outputs in a task, unless it has a tile's.
const PATCH_ROWS: usize = 4;
/// The most columns of outputs in a task.
const PATCH_COLUMNS: usize = 256;
/// The most pixels in a block. The last block of a row reads, and drops, that many past its end.
const MOST_PIXELS: usize = 16;

/// A stem layer, apart from its operands.
#[derive(Clone, Copy)]
pub struct StemPlan {
    geometry: Geometry,
    tile: Option<Tile>,
    /// The rows of outputs in a patch.
    rows: usize,
    /// The rows of one plane, and the floats in each.
    plane: [usize; 2],
}

/// A [`StemPlan`] with its operands.
pub struct StemKernel {
    plan: StemPlan,
    panels: Panels,
    input: View,
    /// `[panel][tap][channel][filter]`, or with a tile `[panel][point][subfilter][channel][filter]` and the
    /// guard's gains.
    weights: View,
    target: Target,
    /// With a tile, the weights of the blocks that are computed directly.
    unpacked: Option<Unpacked>,
    /// Where each tap and channel finds its input in the planes.
    offsets: Vec<usize>,
    /// With a tile, where each subfilter and channel finds its input in the rows of one point.
    point_offsets: Vec<usize>,
}

/// What the kernel stores: floats after an epilogue, or bits after a threshold.
pub enum Target {
    Floats(OutputStage),
    /// A binary network's first layer, whose floats exist only a row at a time.
    Bits {
        bias: Option<View>,
        comparisons: Comparisons,
        result: Bits,
    },
}

impl StemPlan {
    /// Whether a layer is a stem: it has few channels, and rows long enough to fill a block.
    pub fn suits(geometry: &Geometry) -> bool {
        let [deep, down, across] = geometry.axes;
        let is_compact = |axis: Axis| axis.dilation == 1 && axis.kernel <= 11 && axis.stride <= 2;
        !geometry.transposed
            && (geometry.groups, deep) == (1, Axis::UNIT)
            && geometry.channels <= 4
            && is_compact(down)
            && is_compact(across)
            && across.kernel > 1
            && across.windows >= MOST_PIXELS
    }

    pub fn new(geometry: Geometry, tile: Option<Tile>) -> Self {
        assert!(Self::suits(&geometry) && (tile.is_none() || tile == Tile::column(&geometry)));
        let [_, down, across] = geometry.axes;
        let (rows, height) = match tile.map(|tile| tile.sides[1]) {
            Some(side) => (side.outputs(), side.extent()),
            None => (PATCH_ROWS, (PATCH_ROWS - 1) * down.stride + down.kernel),
        };
        let width =
            (across.windows.min(PATCH_COLUMNS) + MOST_PIXELS) * across.stride + across.kernel;
        Self { geometry, tile, rows, plane: [height, width.next_multiple_of(LINE)] }
    }

    /// The floats of the planes. The transformed rows follow them.
    fn planes_size(&self) -> usize {
        self.geometry.channels * self.plane[0] * self.plane[1]
    }

    /// The floats of one point's transformed rows: one for each subfilter of rows and each channel.
    fn point_size(&self) -> usize {
        self.tile
            .map_or(0, |tile| tile.sides[1].subfilters * self.geometry.channels * self.plane[1])
    }

    /// Where the guard's rows start, after the transformed ones.
    fn guard_at(&self) -> usize {
        self.planes_size() + MOST_POINTS * self.point_size()
    }

    /// Where one panel is packed for the blocks that are computed directly, after the guard's rows.
    fn panel_at(&self) -> usize {
        self.guard_at() + guard::ROWS * self.plane[1]
    }

    /// The scratch memory that each worker needs.
    pub fn scratch_bytes(&self, panels: Panels) -> usize {
        let panel = self.geometry.taps() * self.geometry.channels * panels.widest();
        let floats = if self.tile.is_some() { self.panel_at() + panel } else { self.planes_size() };
        floats * size_of::<f32>()
    }

    /// The scratch memory of a layer that makes bits. A row of sums follows the planes.
    pub fn scratch_bytes_for_bits(&self) -> usize {
        let columns = self.geometry.axes[2].windows.min(PATCH_COLUMNS);
        (self.planes_size() + columns * self.geometry.filters) * size_of::<f32>()
    }

    fn patches(&self) -> [usize; 2] {
        let [_, down, across] = self.geometry.axes;
        [down.windows.div_ceil(self.rows), across.windows.div_ceil(PATCH_COLUMNS)]
    }

    pub fn tasks(&self) -> usize {
        self.geometry.batch * self.patches().iter().product::<usize>()
    }
}

impl StemKernel {
    /// `input` is `[N, C, H, W]`. The unpacked weights go with a tile.
    pub fn new(
        plan: StemPlan,
        panels: Panels,
        input: View,
        (weights, unpacked): (View, Option<Unpacked>),
        target: Target,
    ) -> Self {
        let (geometry, [height, width]) = (plan.geometry, plan.plane);
        let Geometry { batch, channels, filters, axes: [_, down, across], .. } = geometry;
        let offsets = map_indices(&[down.kernel, across.kernel, channels], |at| {
            (at[2] * height + at[0]) * width + at[1]
        });
        let point_offsets = plan.tile.map_or(Vec::new(), |tile| {
            map_indices(&[tile.sides[1].subfilters, across.kernel, channels], |at| {
                (at[0] * channels + at[2]) * width + at[1]
            })
        });
        assert_eq!(plan.tile.is_some(), unpacked.is_some());
        unpacked.iter().for_each(|unpacked| unpacked.assert_size(&geometry));
        assert_eq!(panels.filters, filters);
        assert_eq!(input.shape, [batch, channels, down.size, across.size]);
        let rows = plan.tile.map_or(offsets.len(), |tile| tile.points() * point_offsets.len());
        assert_flat(&weights, panels.padded() * rows + plan.tile.map_or(0, |_| channels));
        let pixels = geometry.output_pixels();
        match &target {
            Target::Floats(epilogue) => epilogue.assert_size(pixels, pixels, filters),
            Target::Bits { bias, comparisons, result } => {
                assert!(plan.tile.is_none());
                bias.iter().for_each(|bias| assert_flat(bias, filters));
                comparisons.assert_size(result, pixels, filters);
            }
        }
        Self { plan, panels, input, weights, unpacked, target, offsets, point_offsets }
    }

    /// Calls `work` on each patch, once it is staged at the start of a worker's scratch memory.
    fn for_patches(&self, frame: &Frame, work: impl Fn(&Patch, Address) + Sync) {
        let (input, scratch) = (frame.read(&self.input), frame.scratch(self));
        let ([_, down, across], [tall, wide]) = (self.plan.geometry.axes, self.plan.patches());
        frame.team.run(self.plan.tasks(), |index, worker| {
            let top = index / wide % tall * self.plan.rows;
            let patch = Patch {
                image: index / wide / tall,
                rows: top..down.windows.min(top + self.plan.rows),
                columns: share(across.windows, wide, index % wide),
            };
            // SAFETY: the planes are this worker's.
            unsafe { self.stage(input, &patch, scratch.of(worker)) };
            work(&patch, scratch.of(worker));
        });
    }

    /// Copies the inputs of a patch of outputs, with zeros for the padding.
    ///
    /// # Safety
    /// `input` must be the input's address, and `planes` must have room for them.
    unsafe fn stage(&self, input: Address, patch: &Patch, planes: Address) {
        let ([_, down, across], strides) = (self.plan.geometry.axes, &self.input.strides);
        let [height, width] = self.plan.plane;
        let (top, left) =
            (down.position(patch.rows.start, 0), across.position(patch.columns.start, 0));
        // A transform reads all the rows, however few of its outputs are wanted.
        let needed = (patch.rows.len() - 1) * down.stride + down.kernel;
        let rows = if self.plan.tile.is_some() { height } else { needed };
        let within = |x: isize| x.clamp(0, width as isize) as usize;
        let inside = within(-left)..within(across.size as isize - left);
        for channel in 0..self.plan.geometry.channels {
            for row in 0..rows {
                let (y, to) = (top + row as isize, planes.at((channel * height + row) * width));
                let copied =
                    if (0..down.size as isize).contains(&y) { inside.clone() } else { 0..0 };
                let position =
                    [patch.image as isize, channel as isize, y, left + copied.start as isize];
                let terms = position.iter().zip(strides).map(|(at, step)| at.wrapping_mul(*step));
                let from = input.at_signed(terms.fold(0, isize::wrapping_add));
                // SAFETY: `planes` has room for `width` floats in each row, and only inputs that are inside
                // are read.
                unsafe {
                    to.write_bytes(0, copied.start);
                    let (first, stride) = (to.add(copied.start), strides[3]);
                    match stride {
                        1 => first.copy_from_nonoverlapping(from, copied.len()),
                        _ => (0..copied.len())
                            .for_each(|i| *first.add(i) = *from.offset(i as isize * stride)),
                    }
                    to.add(copied.end).write_bytes(0, width - copied.end);
                }
            }
        }
    }
}

/// A staged patch, and the addresses that computing it takes.
struct Job<'a> {
    layer: &'a StemKernel,
    patch: &'a Patch,
    planes: Address,
    weights: Address,
    unpacked: Option<UnpackedWeights<'a>>,
    writer: OutputWriter,
    /// The pixel that the writer starts with.
    origin: usize,
}

/// The outputs of one task.
#[derive(Clone)]
struct Patch {
    image: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Patch {
    #[inline(always)]
    fn first_pixel(&self, geometry: &Geometry, y: usize) -> usize {
        let [_, down, across] = &geometry.axes;
        (self.image * down.windows + y) * across.windows + self.columns.start
    }
}

impl Kernel for StemKernel {
    fn views(&self) -> Vec<&View> {
        let own: Vec<_> = match &self.target {
            Target::Floats(epilogue) => epilogue.views().collect(),
            Target::Bits { bias, result, .. } => result.planes.iter().chain(bias).collect(),
        };
        let unpacked = self.unpacked.iter().flat_map(Unpacked::views);
        [&self.input, &self.weights].into_iter().chain(unpacked).chain(own).collect()
    }

    fn scratch_bytes(&self) -> usize {
        match self.target {
            Target::Floats(_) => self.plan.scratch_bytes(self.panels),
            Target::Bits { .. } => self.plan.scratch_bytes_for_bits(),
        }
    }

    fn run(&self, frame: &Frame) {
        let (weights, isa, geometry) = (frame.read(&self.weights), frame.isa, &self.plan.geometry);
        match &self.target {
            Target::Floats(epilogue) => {
                let writer = epilogue.bind(frame);
                let unpacked = self.unpacked.as_ref().map(|unpacked| unpacked.bind(frame));
                self.for_patches(frame, |patch, planes| {
                    let job =
                        Job { layer: self, patch, planes, weights, unpacked, writer, origin: 0 };
                    // SAFETY: the patch is staged, and its outputs are this task's.
                    with_simd!(isa, simd => unsafe { job.run(simd) });
                });
            }
            Target::Bits { bias, comparisons, result } => {
                let bias = bias.as_ref().map(|bias| frame.read(bias));
                let result = write_planes(frame, result);
                self.for_patches(frame, |patch, planes| {
                    let (sums, stride) = (planes.at(self.plan.planes_size()), geometry.filters);
                    let writer = OutputWriter::in_scratch(bias, Address(sums), stride);
                    for (row, y) in patch.rows.clone().enumerate() {
                        let patch = &Patch { rows: y..y + 1, ..patch.clone() };
                        let planes =
                            Address(planes.at(row * geometry.axes[1].stride * self.plan.plane[1]));
                        let origin = patch.first_pixel(geometry, y);
                        let pixels = origin..origin + patch.columns.len();
                        let rows = Rows { start: sums, stride, pixels, channels: 0..stride };
                        // SAFETY: the patch is staged, this row's bits are this task's, and the scratch
                        // memory has room for a row of sums.
                        with_simd!(isa, simd => unsafe {
                            Job { layer: self, patch, planes, weights, unpacked: None, writer, origin }
                                .run(simd);
                            compare(simd, comparisons, &rows, result);
                        });
                    }
                });
            }
        }
    }
}
