//! Takes tiles of the input, and of the output's gradient, into the Winograd domain.

use std::{mem::MaybeUninit, ops::Range};

use fearless_simd_macros::simd;
use fewmul_winograd::winrs::Region;

use super::{Batch, Task, with_points};
use crate::{
    buffer::LINE,
    kernels::{
        multiply::Panel,
        simd::{Isa, Vector, prefetch},
        winograd::{Coefficients, MOST_POINTS},
    },
};

/// Stands for the offset of a row or a column that counts as zeros. Any sum with it is negative.
const OUTSIDE: isize = isize::MIN / 2;

/// Where one tile's values lie.
struct Source {
    plane: *const f32,
    /// Of its rows and of its columns.
    offsets: [[isize; MOST_POINTS]; 2],
    /// The floats from it to the next tile along the row.
    ahead: usize,
}

/// Walks through a region's tiles without dividing.
struct Cursor<'a> {
    region: &'a Region,
    counts: [usize; 2],
    /// The plane of the output, and the tile's row and column among the region's.
    at: [usize; 3],
}

impl<'a> Cursor<'a> {
    fn new(batch: &Batch<'a>) -> Self {
        let (counts @ [rows, columns], tile) =
            (batch.region.sides.each_ref().map(|side| side.tiling.count()), batch.tiles.start);
        Self {
            region: batch.region,
            counts,
            at: [tile / columns / rows, tile / columns % rows, tile % columns],
        }
    }

    /// The next tile's plane and first output.
    #[inline(always)]
    fn next(&mut self) -> (usize, [usize; 2]) {
        let [plane, row, column] = self.at;
        self.at = match (row + 1 < self.counts[0], column + 1 < self.counts[1]) {
            (_, true) => [plane, row, column + 1],
            (true, false) => [plane, row + 1, 0],
            (false, false) => [plane + 1, 0, 0],
        };
        let origin = |side: usize, index: usize| {
            let stretch = &self.region.sides[side];
            stretch.outputs.start
                + if stretch.tiling.dilation == 1 {
                    index * stretch.tiling.tile
                } else {
                    stretch.tiling.origin(index)
                }
        };
        (plane, [origin(0, row), origin(1, column)])
    }
}

pub(super) fn coefficients(region: &Region) -> [&'static Coefficients; 2] {
    region.sides.each_ref().map(|side| Coefficients::of(side.unit.points, side.unit.taps))
}

/// Stores `[item][point][tile][channel]` in the task's scratch memory.
///
/// # Safety
/// It must have room for them.
#[simd]
#[inline(never)]
pub(super) unsafe fn inputs<S: Isa>(simd: S, task: &Task, batch: &Batch, items: Range<usize>) {
    let (region, stride, axes) =
        (batch.region, task.layer.input.stride, task.layer.layout.geometry.axes);
    let (points, tables) =
        (region.sides.each_ref().map(|side| side.unit.points), coefficients(region));
    let (steps, point_stride) = ([axes[2].size * stride, stride], batch.point_stride(LINE));
    let ahead =
        region.sides[1].tiling.tile * region.sides[1].tiling.dilation * axes[2].stride * stride;
    let mut item = items.start;
    while item < items.end {
        // The chunks of one piece lie side by side in a pixel.
        let (piece, first) = task.item(region, item);
        let chunks = (task.chunks.len() - item % task.chunks.len()).min(items.end - item);
        let channels =
            first.start..task.layer.layout.geometry.channels.min(first.start + chunks * LINE);
        let mut cursor = Cursor::new(batch);
        for tile in 0..batch.tiles.len() {
            let (plane, origin) = cursor.next();
            let (image, z) = if axes[0].windows == 1 {
                (plane, 0)
            } else {
                (plane / axes[0].windows, plane % axes[0].windows)
            };
            let mut source =
                Source { plane: task.input.at(0), offsets: [[OUTSIDE; MOST_POINTS]; 2], ahead };
            if let Some(z) = axes[0].inside(z, piece[0]) {
                source.plane = task.input.at((image * axes[0].size + z) * axes[1].size * steps[0]);
                for side in 0..2 {
                    let first_tap = piece[side + 1] * region.sides[side].unit.taps;
                    for (i, offset) in source.offsets[side][..points[side]].iter_mut().enumerate() {
                        *offset = axes[side + 1]
                            .inside(origin[side], first_tap + i)
                            .map_or(OUTSIDE, |at| (at * steps[side]) as isize);
                    }
                }
            }
            for channel in channels.clone().step_by(S::LANES) {
                let slot = item - items.start + (channel - channels.start) / LINE;
                let to = task.scratch[1]
                    .at(slot * region.points() * point_stride + tile * LINE + channel % LINE);
                // SAFETY: the source lists only pixels of the input; the caller vouches for the rest.
                unsafe {
                    transform::<S, false>(
                        simd,
                        tables,
                        points,
                        &source,
                        channel..channels.end,
                        to,
                        point_stride,
                    )
                };
            }
        }
        item += chunks;
    }
}

/// Stores `[point][tile][filter]` for one panel in the task's scratch memory.
///
/// # Safety
/// It must have room for them.
#[simd]
#[inline(never)]
pub(super) unsafe fn gradients<S: Isa>(simd: S, task: &Task, batch: &Batch, panel: Panel) {
    let (region, stride, axes) =
        (batch.region, task.layer.gradient.stride, task.layer.layout.geometry.axes);
    let (points, tables) =
        (region.sides.each_ref().map(|side| side.unit.points), coefficients(region));
    let (steps, point_stride) =
        ([axes[2].windows * stride, stride], batch.point_stride(panel.width));
    let ahead = region.sides[1].tiling.tile * region.sides[1].tiling.dilation * stride;
    let mut cursor = Cursor::new(batch);
    for tile in 0..batch.tiles.len() {
        let (plane, origin) = cursor.next();
        let mut source = Source {
            plane: task.gradient.at(plane * axes[1].windows * steps[0]),
            offsets: [[OUTSIDE; MOST_POINTS]; 2],
            ahead,
        };
        for (side, stretch) in region.sides.iter().enumerate() {
            for (i, offset) in source.offsets[side][..stretch.tiling.tile].iter_mut().enumerate() {
                let at = origin[side] + i * stretch.tiling.dilation;
                *offset =
                    if at < stretch.outputs.end { (at * steps[side]) as isize } else { OUTSIDE };
            }
        }
        for at in (0..panel.width).step_by(S::LANES) {
            let (filters, to) = (
                panel.start + at..panel.start + panel.filters,
                task.scratch[0].at(tile * panel.width + at),
            );
            // SAFETY: the source lists only pixels of the gradient; the caller vouches for the rest.
            unsafe {
                transform::<S, true>(simd, tables, points, &source, filters, to, point_stride)
            };
        }
    }
}

/// Transforms the first vector of `channels` of one tile. The points are in column-major order.
#[inline(always)]
unsafe fn transform<S: Isa, const IS_GRADIENT: bool>(
    simd: S,
    tables: [&Coefficients; 2],
    [rows, columns]: [usize; 2],
    source: &Source,
    channels: Range<usize>,
    to: *mut f32,
    point_stride: usize,
) {
    let (plane, zero) = (source.plane.wrapping_add(channels.start), simd.splat(0.0));
    let mut half = MaybeUninit::<[[Vector<S>; MOST_POINTS]; MOST_POINTS]>::uninit();
    let half = half.as_mut_ptr().cast::<Vector<S>>();
    macro_rules! apply {
        ($side:literal, $N:ident, $line:expr) => {
            if IS_GRADIENT {
                tables[$side].spread::<S, $N>($line)
            } else {
                tables[$side].input::<S, $N>($line)
            }
        };
    }
    // SAFETY: the caller's promise. The first pass fills what the second reads of `half`.
    unsafe {
        with_points!(columns, N => for (i, &row) in source.offsets[0][..rows].iter().enumerate() {
            let mut line = [zero; N];
            if row >= 0 {
                for (value, &column) in line.iter_mut().zip(&source.offsets[1]) {
                    if column >= 0 {
                        *value = simd.load_up_to(plane.offset(row + column), channels.len());
                        prefetch(plane.wrapping_offset(row + column).wrapping_add(source.ahead));
                    }
                }
                line = apply!(1, N, line);
            }
            for (j, value) in line.into_iter().enumerate() {
                half.add(j * MOST_POINTS + i).write(value);
            }
        });
        with_points!(rows, M => for j in 0..columns {
            let line = half.add(j * MOST_POINTS).cast::<[Vector<S>; M]>().read();
            for (i, point) in apply!(0, M, line).into_iter().enumerate() {
                simd.store(to.add((j * M + i) * point_stride), point);
            }
        });
    }
}
