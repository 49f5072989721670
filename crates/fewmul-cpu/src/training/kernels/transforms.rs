//! Takes tiles of the input, and of the output's gradient, into the Winograd domain.

use std::{mem::MaybeUninit, ops::Range};

use fewmul_macros::simd;
use fewmul_winograd::winrs::{Region, Unit};

use super::{
    Points,
    sources::{Edge, Sources},
};
use crate::{
    conv::winograd::{Coefficients, MOST_POINTS},
    isa::{Simd, Vector},
};

/// The tiles that each pass takes in one call. They stay in the first-level cache between the passes.
const TOGETHER: usize = 4;
const LINES_TOGETHER: usize = TOGETHER * MOST_POINTS;
/// The vectors from one column of half-transformed tiles to the next.
const HALF_STRIDE: usize = LINES_TOGETHER + 1;

/// Evaluates to `$pass` for lines of `$length` values that give `$points`.
macro_rules! pass_for {
    ($pass:ident, $S:ident, $points:expr, $length:expr) => {
        pass_for!(@ $pass, $S, ($points, $length), 1: 1; 4: 2 3 4; 6: 2 3 4 5 6; 8: 2 3 4 5 6 7 8)
    };
    (@ $pass:ident, $S:ident, $sizes:expr, $($n:literal: $($l:literal)*);*) => {
        match $sizes {
            $($(($n, $l) => $pass::<$S, $n, $l>,)*)*
            _ => unreachable!("there is no such unit"),
        }
    };
}

/// Stores the `channels` of `sources` in `to`, in whole vectors. The points are in column-major order.
///
/// # Safety
/// The pixels must have those channels, and `to` must have room for the region's points and the tiles.
pub unsafe fn transform<S: Simd>(
    simd: S,
    region: &Region,
    sources: &Sources,
    channels: Range<usize>,
    to: Points,
) {
    let (units, [rows, columns]) = (region.sides.each_ref().map(|side| side.unit), sources.sides);
    let tables = units.map(|unit| Coefficients::of(unit.points, unit.taps));
    let vectors = channels
        .clone()
        .step_by(S::LANES)
        .map(|at| (at..channels.end.min(at + S::LANES), to.start.at(at - channels.start)));
    if let Some(side) = units.iter().position(|&unit| unit == Unit::DIRECT).map(|side| 1 - side) {
        let pass = pass_for!(read_lines, S, units[side].points, sources.sides[side]);
        for (i, pixels) in sources.pixels.chunks(LINES_TOGETHER * rows * columns).enumerate() {
            for (lanes, at) in vectors.clone() {
                let at = at.wrapping_add(i * LINES_TOGETHER * to.tile_stride);
                // SAFETY: the pixels have `channels`, and `to` has room for these tiles at every point.
                unsafe {
                    pass(simd, tables[side], pixels, lanes, at, [to.tile_stride, to.point_stride])
                };
            }
        }
        for Edge { tile, start, inside } in &sources.edges {
            let inside = inside.start.max(channels.start)..inside.end.min(channels.end);
            let to = to.start.at(tile * to.tile_stride + inside.start - channels.start);
            if !inside.is_empty() {
                // SAFETY: these floats exist, and go where the pass has stored zeros.
                unsafe {
                    to.copy_from_nonoverlapping(start.wrapping_add(inside.start), inside.len())
                };
            }
        }
        return;
    }
    let (across, down) = (
        pass_for!(read_lines, S, units[1].points, columns),
        pass_for!(finish_columns, S, units[0].points, rows),
    );
    let mut half = MaybeUninit::<[Vector<S>; MOST_POINTS * HALF_STRIDE]>::uninit();
    let half = half.as_mut_ptr().cast::<f32>();
    for (i, pixels) in sources.pixels.chunks(TOGETHER * rows * columns).enumerate() {
        for (lanes, at) in vectors.clone() {
            let counts = [pixels.len() / (rows * columns), units[1].points];
            // SAFETY: the pixels have `channels`, `to` has room for these tiles, and the first pass fills
            // what the second reads.
            unsafe {
                across(simd, tables[1], pixels, lanes, half, [S::LANES, HALF_STRIDE * S::LANES]);
                down(simd, tables[0], half, counts, at.add(i * TOGETHER * to.tile_stride), to);
            }
        }
    }
}

/// `N` inputs have `N` points, and so have `L` gradients if they are fewer.
#[inline(always)]
fn points<S: Simd, const N: usize, const L: usize>(
    table: &Coefficients,
    line: [Vector<S>; N],
) -> [Vector<S>; N] {
    if L == N { table.input::<S, N>(line) } else { table.spread::<S, N, L>(line) }
}

/// Transforms lines of `L` pixels, and stores them with these strides for a line and a point.
///
/// # Safety
/// The pixels must have the channels `lanes`, and `to` must have room.
#[simd]
#[inline(never)]
unsafe fn read_lines<S: Simd, const N: usize, const L: usize>(
    simd: S,
    table: &Coefficients,
    pixels: &[*const f32],
    lanes: Range<usize>,
    to: *mut f32,
    strides: [usize; 2],
) {
    let (table, mut line) = (*table, [simd.splat(0.0); N]);
    for (i, pixels) in pixels.as_chunks::<L>().0.iter().enumerate() {
        // SAFETY: each pixel has the channels `lanes`, and `to` has a vector for each line and point.
        unsafe {
            for (value, pixel) in line.iter_mut().zip(pixels) {
                *value = simd.load_up_to(pixel.add(lanes.start), lanes.len());
            }
            for (j, point) in points::<S, N, L>(&table, line).into_iter().enumerate() {
                simd.store(to.add(i * strides[0] + j * strides[1]), point);
            }
        }
    }
}

/// Transforms the columns of tiles that have `L` rows in `half`. `start` is the first tile's place in `to`.
///
/// # Safety
/// `half` must hold them, and `to` must have room.
#[simd]
#[inline(never)]
unsafe fn finish_columns<S: Simd, const N: usize, const L: usize>(
    simd: S,
    table: &Coefficients,
    half: *const f32,
    [tiles, columns]: [usize; 2],
    start: *mut f32,
    to: Points,
) {
    let (table, mut line) = (*table, [simd.splat(0.0); N]);
    for j in 0..columns {
        for tile in 0..tiles {
            // SAFETY: `half` holds `L` rows of this tile, and `to` has a vector for each of its points.
            unsafe {
                for (i, value) in line[..L].iter_mut().enumerate() {
                    *value = simd.load(half.add((j * HALF_STRIDE + tile * L + i) * S::LANES));
                }
                let start = start.add(j * N * to.point_stride + tile * to.tile_stride);
                for (i, point) in points::<S, N, L>(&table, line).into_iter().enumerate() {
                    simd.store(start.add(i * to.point_stride), point);
                }
            }
        }
    }
}
