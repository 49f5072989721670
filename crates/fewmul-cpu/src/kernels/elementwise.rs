//! Copies and element-wise arithmetic, on views with any strides.
//!
//! A task takes a block that fits the first-level cache through every operation in turn.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use fewmul_ir::ops::{Activation, Binary};

use super::{
    Address, Frame, Kernel, TASK_ELEMENTS,
    activation::activate,
    matrix_offset, share,
    simd::{Isa, Vector},
};
use crate::{
    level::with_simd,
    view::{View, simplify},
};

const BLOCK_ELEMENTS: usize = 2048;
const MOST_OPERATIONS: usize = 2;

/// `output = activation((source op₁ operand₁) op₂ operand₂)`, with all but the copy optional.
pub struct Elementwise {
    /// The output, the source and then the operands, simplified together.
    views: Vec<View>,
    operations: Vec<Binary>,
    activation: Option<Activation>,
}

impl Elementwise {
    /// All the views have the output's shape. It is fast where each has a stride of 0 or 1 along
    /// the output's innermost axis.
    pub fn new(
        source: View,
        operations: Vec<(Binary, View)>,
        activation: Option<Activation>,
        output: View,
    ) -> Self {
        let (operations, operands): (Vec<_>, Vec<_>) = operations.into_iter().unzip();
        let mut views = [vec![output, source], operands].concat();
        assert!(
            operations.len() <= MOST_OPERATIONS && views.iter().all(|v| v.shape == views[0].shape)
        );
        simplify(&mut views);
        // The output's rows have to be contiguous, if need be by having one element.
        if !views[0].is_unit(views[0].shape.len() - 1) {
            for view in &mut views {
                view.shape.push(1);
                view.strides.push(1);
            }
        }
        Self { views, operations, activation }
    }
}

/// Part of a view's last two axes.
#[derive(Clone, Copy)]
struct Matrix {
    start: Address,
    row_stride: isize,
    stride: isize,
}

impl Matrix {
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> *mut f32 {
        self.start.at_signed(row as isize * self.row_stride + column as isize * self.stride)
    }

    /// # Safety
    /// The row must have `available` elements from `column` on.
    #[inline(always)]
    unsafe fn load<S: Isa>(
        self,
        simd: S,
        row: usize,
        column: usize,
        available: usize,
    ) -> Vector<S> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.stride {
                1 => simd.load_up_to(self.at(row, column), available),
                0 => simd.splat(*self.at(row, column)),
                _ => S::f32s::from_fn(simd, |i| {
                    if i < available { *self.at(row, column + i) } else { 0.0 }
                }),
            }
        }
    }
}

impl Kernel for Elementwise {
    fn views(&self) -> Vec<&View> {
        self.views.iter().collect()
    }

    fn run(&self, frame: &Frame) {
        let mut addresses = [frame.write(&self.views[0]); 2 + MOST_OPERATIONS];
        addresses
            .iter_mut()
            .zip(&self.views)
            .for_each(|(address, view)| *address = frame.read(view));
        let (output, level) = (&self.views[0], frame.level);
        let last = output.shape.len() - 1;
        let (rows, columns) = (output.shape[last - 1], output.shape[last]);
        let height = (BLOCK_ELEMENTS / columns).max(1);
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(BLOCK_ELEMENTS));
        let blocks = output.elements() / (rows * columns) * down * across;
        let tasks = output.elements().div_ceil(TASK_ELEMENTS).min(blocks);
        frame.team.run(tasks, |index, _| {
            for block in share(blocks, tasks, index) {
                let (column, row) =
                    (block % across * BLOCK_ELEMENTS, block / across % down * height);
                let matrix = |i: usize| {
                    let view = &self.views[i];
                    let start = Address(
                        addresses[i].at_signed(matrix_offset(view, block / (across * down))),
                    );
                    Matrix { start, row_stride: view.strides[last - 1], stride: view.strides[last] }
                };
                let (rows, columns) =
                    (row..rows.min(row + height), column..columns.min(column + BLOCK_ELEMENTS));
                // SAFETY: the block lies within the shape that all the views have, and is this task's.
                with_simd!(level, simd => unsafe { run_block(simd, self, &matrix, rows, columns) });
            }
        });
    }
}

/// # Safety
/// `matrix(i)` must have `rows` and `columns`, for each of the kernel's views.
#[simd]
unsafe fn run_block<S: Isa>(
    simd: S,
    kernel: &Elementwise,
    matrix: &dyn Fn(usize) -> Matrix,
    rows: Range<usize>,
    columns: Range<usize>,
) {
    let (output, mut source) = (matrix(0), matrix(1));
    macro_rules! each {
        ($operand:expr, |$a:ident, $b:pat_param| $result:expr) => {
            for row in rows.clone() {
                for column in columns.clone().step_by(S::LANES) {
                    let available = columns.end - column;
                    // SAFETY: the caller's promise.
                    unsafe {
                        let $a = source.load(simd, row, column, available);
                        let $b = $operand.load(simd, row, column, available);
                        simd.store_up_to(output.at(row, column), available, $result);
                    }
                }
            }
        };
    }
    for (i, operation) in kernel.operations.iter().enumerate() {
        let operand = matrix(2 + i);
        match operation {
            Binary::Add => each!(operand, |a, b| a + b),
            Binary::Sub => each!(operand, |a, b| a - b),
            Binary::Mul => each!(operand, |a, b| a * b),
            Binary::Div => each!(operand, |a, b| a / b),
            Binary::Max => each!(operand, |a, b| simd.maximum(a, b)),
            Binary::Min => each!(operand, |a, b| -simd.maximum(-a, -b)),
        }
        source = output;
    }
    if kernel.operations.is_empty() && (kernel.activation.is_none() || source.stride != 1) {
        each!(source, |a, _| a);
        source = output;
    }
    if let Some(activation) = kernel.activation {
        for row in rows {
            let (from, to) = (source.at(row, columns.start), output.at(row, columns.start));
            // SAFETY: the caller's promise, and both rows are contiguous by now.
            unsafe { activate(simd, activation, from, to, columns.len()) };
        }
    }
}
