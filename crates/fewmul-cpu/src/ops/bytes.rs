//! Copies and element-wise operations on bytes, for views with any strides.

use fewmul_compiler::view::{View, simplify};
use fewmul_macros::simd;

use crate::{
    epilogue::{ByteOp, ByteRuns, RUN_BYTES, apply_to_bytes, copy_bytes},
    isa::{Isa, Simd, with_simd},
    runtime::{Address, Frame, Kernel, TASK_ELEMENTS, matrix_offset, share},
};

/// The most columns of a block whose source is not contiguous along them, so that its cache lines are used up.
const TRANSPOSED_COLUMNS: usize = 64;

/// Takes bytes through operations, of which at most one is binary. With none it is a copy.
pub struct ByteMap {
    isa: Isa,
    /// The output, the input and perhaps the binary operation's other operand, simplified together.
    views: Vec<View>,
    ops: Vec<ByteOp>,
}

impl ByteMap {
    /// All the views have the output's shape, and elements of one byte.
    pub fn new(isa: Isa, input: View, ops: Vec<ByteOp>, other: Option<View>, output: View) -> Self {
        let mut views = Vec::from_iter([output, input].into_iter().chain(other));
        assert!(views.iter().all(|view| view.shape == views[0].shape));
        simplify(&mut views);
        // The rows of a block run along the axis that the input is contiguous on, if that is another.
        let last = views[0].shape.len() - 1;
        if let Some(axis) = (0..last).find(|&axis| views[1].strides[axis] == 1) {
            let order =
                Vec::from_iter((0..last).filter(|&other| other != axis).chain([axis, last]));
            views.iter_mut().for_each(|view| *view = view.permute(&order));
        }
        Self { isa, views, ops }
    }
}

/// A block of a view's last two axes.
#[derive(Clone, Copy)]
struct Block {
    start: Address<u8>,
    strides: [isize; 2],
}

impl Kernel for ByteMap {
    fn views(&self) -> Vec<&View> {
        self.views.iter().collect()
    }

    fn scratch_bytes(&self) -> usize {
        size_of::<ByteRuns>()
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        Some([&self.views[1], &self.views[0]])
    }

    fn run(&self, frame: &Frame) {
        let mut starts = [frame.locate_writable(&self.views[0]).0; 3];
        for (start, view) in starts.iter_mut().zip(&self.views) {
            *start = frame.locate(view).0;
        }
        let (output, scratch) = (&self.views[0], frame.scratch(self));
        let last = output.shape.len() - 1;
        let (rows, columns) = (output.shape[last - 1], output.shape[last]);
        let is_transposed = self.views[1].strides[last].abs() > 1;
        let width = columns.min(if is_transposed {
            TRANSPOSED_COLUMNS.max(RUN_BYTES / rows)
        } else {
            RUN_BYTES
        });
        let height = RUN_BYTES / width;
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(width));
        let blocks = output.elements() / (rows * columns) * down * across;
        let tasks = output.elements().div_ceil(TASK_ELEMENTS).min(blocks);
        frame.team.run(tasks, |index, worker| {
            for block in share(blocks, tasks, index) {
                let (row, column) = (block / across % down * height, block % across * width);
                let of = |i: usize| {
                    let view = self.views.get(i)?;
                    let strides = [view.strides[last - 1], view.strides[last]];
                    let offset = matrix_offset(view, block / (across * down))
                        + row as isize * strides[0]
                        + column as isize * strides[1];
                    Some(Block { start: Address(starts[i].at_signed(offset)), strides })
                };
                let size = [height.min(rows - row), width.min(columns - column)];
                // SAFETY: the block lies within the shape that all the views have, and is this task's. The
                // scratch memory is this worker's, and any bytes make runs.
                with_simd!(self.isa, simd => unsafe {
                    map_block(simd, &self.ops, [0, 1, 2].map(of), size, &mut *scratch.of(worker).at(0))
                });
            }
        });
    }
}

/// # Safety
/// The output and the input must be there. All the blocks must have `size`, which must fit a run.
#[simd]
unsafe fn map_block<S: Simd>(
    simd: S,
    ops: &[ByteOp],
    blocks: [Option<Block>; 3],
    size: [usize; 2],
    runs: &mut ByteRuns,
) {
    let ([Some(output), Some(input), operand], [run, other]) = (blocks, runs) else {
        unreachable!("both are there")
    };
    let dense = |start: *mut u8| Block { start: Address(start), strides: [size[1] as isize, 1] };
    // SAFETY: the blocks and the runs have `size`. The input is read before the output is written.
    unsafe {
        copy_block(simd, input, dense(run.0.as_mut_ptr()), size);
        if let Some(operand) = operand {
            copy_block(simd, operand, dense(other.0.as_mut_ptr()), size);
        }
        for op in ops {
            apply_to_bytes(simd, op, run, other, size[0] * size[1]);
        }
        copy_block(simd, dense(run.0.as_mut_ptr()), output, size);
    }
}

/// # Safety
/// Both blocks must have `rows` and `columns`, and must not overlap.
#[simd]
#[inline(never)]
unsafe fn copy_block<S: Simd>(_simd: S, from: Block, to: Block, [rows, columns]: [usize; 2]) {
    let at = |block: Block, row: usize, column: usize| {
        block.start.at_signed(row as isize * block.strides[0] + column as isize * block.strides[1])
    };
    let is_dense = |block: Block| block.strides == [columns as isize, 1];
    // SAFETY: every access is to a row and a column that both blocks have.
    unsafe {
        let one_by_one = |rows: std::ops::Range<usize>, columns: std::ops::Range<usize>| match rows
            .len()
            < columns.len()
        {
            true => {
                rows.for_each(|i| columns.clone().for_each(|j| *at(to, i, j) = *at(from, i, j)))
            }
            false => {
                columns.for_each(|j| rows.clone().for_each(|i| *at(to, i, j) = *at(from, i, j)))
            }
        };
        match (from.strides, to.strides[1]) {
            _ if is_dense(from) && is_dense(to) => {
                copy_bytes(to.start.0, from.start.0, rows * columns)
            }
            ([_, 1], 1) => {
                (0..rows).for_each(|row| copy_bytes(at(to, row, 0), at(from, row, 0), columns))
            }
            ([_, 0], 1) => {
                (0..rows).for_each(|row| at(to, row, 0).write_bytes(*at(from, row, 0), columns))
            }
            ([1, _], 1) => {
                let (whole_rows, whole_columns) = (rows / 8 * 8, columns / 8 * 8);
                for column in (0..whole_columns).step_by(8) {
                    for row in (0..whole_rows).step_by(8) {
                        let square = std::array::from_fn(|j| {
                            at(from, row, column + j).cast::<[u8; 8]>().read()
                        });
                        for (i, line) in transposed(square).into_iter().enumerate() {
                            at(to, row + i, column).cast::<[u8; 8]>().write(line);
                        }
                    }
                }
                one_by_one(whole_rows..rows, 0..columns);
                one_by_one(0..whole_rows, whole_columns..columns);
            }
            _ => one_by_one(0..rows, 0..columns),
        }
    }
}

/// Transposes a square in general registers, by swapping its quarters at each of three sizes.
#[inline(always)]
fn transposed(square: [[u8; 8]; 8]) -> [[u8; 8]; 8] {
    let mut lines = square.map(u64::from_le_bytes);
    for (side, mask) in
        [(1, 0x00ff_00ff_00ff_00ff), (2, 0x0000_ffff_0000_ffff), (4, 0x0000_0000_ffff_ffff)]
    {
        for i in 0..8 {
            if i & side == 0 {
                let difference = (lines[i] >> (8 * side) ^ lines[i + side]) & mask;
                lines[i] ^= difference << (8 * side);
                lines[i + side] ^= difference;
            }
        }
    }
    lines.map(u64::to_le_bytes)
}
