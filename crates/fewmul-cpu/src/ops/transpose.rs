//! Copies between views whose innermost axes differ, such as into and out of NHWC.

use std::slice;

use fewmul_compiler::view::{View, simplify};
use fewmul_macros::simd;

use crate::{
    isa::{Floats, LINE, Simd, prefetch, with_simd},
    runtime::{Address, Frame, Kernel, TASK_ELEMENTS, matrix_offset, share},
};

/// A task works on squares of this side, so that both views are touched in runs of several lines.
const SIDE: usize = 64;

/// Turns the last two axes, a square at a time.
pub struct Transpose {
    /// The source is contiguous along the second-to-last axis, and the target along the last.
    source: View,
    target: View,
}

impl Transpose {
    /// `None` unless the views are contiguous along different axes.
    pub fn new(source: &View, target: &View) -> Option<Self> {
        assert_eq!(source.shape, target.shape);
        let mut views = [target.clone(), source.clone()];
        simplify(&mut views);
        let [target, source] = views;
        let last = target.shape.len() - 1;
        let axis = (0..last).find(|&axis| source.strides[axis] == 1 && source.shape[axis] > 1)?;
        let order: Vec<_> = (0..last).filter(|&other| other != axis).chain([axis, last]).collect();
        let crosses = target.strides[last] == 1 && source.strides[last].abs() > 1;
        crosses.then(|| Self { source: source.permute(&order), target: target.permute(&order) })
    }
}

impl Kernel for Transpose {
    fn views(&self) -> Vec<&View> {
        vec![&self.source, &self.target]
    }

    fn run(&self, frame: &Frame) {
        let (source, target, isa) =
            (frame.read(&self.source), frame.write(&self.target), frame.isa);
        let (shape, last) = (&self.target.shape, self.target.shape.len() - 1);
        let (rows, columns) = (shape[last - 1], shape[last]);
        let strides = [self.source.strides[last], self.target.strides[last - 1]];
        // The next square lies further along the target's rows.
        let ahead = SIDE as isize * strides[0];
        let (down, across) = (rows.div_ceil(SIDE), columns.div_ceil(SIDE));
        let squares = self.target.elements() / (rows * columns) * down * across;
        let tasks = self.target.elements().div_ceil(TASK_ELEMENTS).min(squares);
        frame.team.run(tasks, |index, _| {
            for square in share(squares, tasks, index) {
                let (matrix, square) = (square / (down * across), square % (down * across));
                let (row, column) = (square / across * SIDE, square % across * SIDE);
                let (y, x) = (row as isize, column as isize);
                let from = matrix_offset(&self.source, matrix) + y + x * strides[0];
                let to = matrix_offset(&self.target, matrix) + y * strides[1] + x;
                let ends = [Address(source.at_signed(from)), Address(target.at_signed(to))];
                let size = [SIDE.min(rows - row), SIDE.min(columns - column)];
                // SAFETY: the square lies within the shape that both views have, and is this task's.
                with_simd!(isa, simd => unsafe { transpose(simd, ends, strides, size, ahead) });
            }
        });
    }
}

/// Transposes a matrix from the first of `ends` to the second. It prefetches what lies `ahead` of each part
/// of the source.
///
/// # Safety
/// The source must have `columns` runs of `rows` floats, and the target `rows` runs of `columns`.
#[simd]
pub unsafe fn transpose<S: Simd>(
    simd: S,
    ends: [Address; 2],
    strides: [isize; 2],
    size: [usize; 2],
    ahead: isize,
) {
    let ([source, target], [source_stride, target_stride], [rows, columns]) = (ends, strides, size);
    // The three channels of an RGB image would leave the vectors mostly empty.
    if (columns, target_stride) == (3, 3) {
        // SAFETY: the source has three runs of `rows`, and the target's rows are one run, which no other task touches.
        let (planes, pixels) = unsafe {
            let plane = |i: isize| slice::from_raw_parts(source.at_signed(i * source_stride), rows);
            (
                [plane(0), plane(1), plane(2)],
                slice::from_raw_parts_mut(target.at(0).cast::<[f32; 3]>(), rows),
            )
        };
        return pixels
            .iter_mut()
            .enumerate()
            .for_each(|(i, pixel)| *pixel = [planes[0][i], planes[1][i], planes[2][i]]);
    }
    if rows.min(columns) <= S::LANES / 4 {
        // SAFETY: `copy` gets only rows and columns within `size`, which both ends have.
        let copy = |row: usize, column: usize| unsafe {
            let from = source.at_signed(column as isize * source_stride + row as isize);
            *target.at_signed(row as isize * target_stride + column as isize) = *from;
        };
        match rows < columns {
            true => (0..rows).for_each(|row| (0..columns).for_each(|column| copy(row, column))),
            false => (0..columns).for_each(|column| (0..rows).for_each(|row| copy(row, column))),
        }
        return;
    }
    for row in (0..rows).step_by(S::LANES) {
        for column in (0..columns).step_by(S::LANES) {
            let mut vectors = [simd.splat(0.0); LINE];
            for (i, vector) in vectors.iter_mut().enumerate().take(S::LANES) {
                if column + i < columns {
                    let from =
                        source.at_signed((column + i) as isize * source_stride + row as isize);
                    prefetch(from.wrapping_offset(ahead));
                    // SAFETY: the source has this column, and the load ends with its rows.
                    *vector = unsafe { simd.load_up_to(from, rows - row) };
                }
            }
            // A perfect shuffle, repeated once for each bit of a lane's index, swaps the two indices.
            for _ in 0..S::LANES.ilog2() {
                let before = vectors;
                for i in 0..S::LANES / 2 {
                    (vectors[2 * i], vectors[2 * i + 1]) =
                        before[i].interleave(before[i + S::LANES / 2]);
                }
            }
            for (i, &vector) in vectors.iter().enumerate().take(S::LANES) {
                if row + i < rows {
                    let to = target.at_signed((row + i) as isize * target_stride + column as isize);
                    prefetch(to.wrapping_add(SIDE));
                    // SAFETY: the target has this row, and the store ends with its columns.
                    unsafe { simd.store_up_to(to, columns - column, vector) };
                }
            }
        }
    }
}
