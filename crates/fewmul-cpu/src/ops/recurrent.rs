//! The steps of LSTM and GRU. Each sequence and direction is a task; the products are vectorised.

use std::slice;

use fewmul_compiler::view::{Layout, View};
use fewmul_ir::ops::{Recurrent, Sequences};
use fewmul_macros::simd;

use crate::{
    isa::{Floats, Simd, with_simd},
    runtime::{Frame, Kernel},
};

/// Every step of a recurrent node.
pub struct Steps {
    op: Recurrent,
    /// In the order of [`Sequences::floats`].
    operands: [Option<View>; 6],
    output: View,
}

impl Steps {
    pub fn new(op: Recurrent, operands: [Option<View>; 6], output: View) -> Self {
        assert!(operands.iter().flatten().chain([&output]).all(|view| view.has(Layout::Nchw)));
        assert_eq!(output.shape[1], op.directions.len());
        Self { op, operands, output }
    }
}

impl Kernel for Steps {
    fn views(&self) -> Vec<&View> {
        self.operands.iter().flatten().chain([&self.output]).collect()
    }

    fn run(&self, frame: &Frame) {
        // SAFETY: `new` has asserted that the view is dense and row-major, `read` checks its bounds,
        // and nothing writes it while this kernel runs.
        let borrow =
            |view: &View| unsafe { slice::from_raw_parts(frame.read(view).at(0), view.elements()) };
        let floats = self.operands.each_ref().map(|view| view.as_ref().map_or(&[][..], borrow));
        let (output, isa, shape) =
            (frame.write::<f32>(&self.output), frame.isa, &self.output.shape);
        let (steps, batch, elements) = (shape[0] - 2, shape[2], self.output.elements());
        let data = Sequences { sizes: [steps, batch, shape[3]], floats };
        frame.team.run(shape[1] * batch, |index, _| {
            let product = |matrix: &[f32], vector: &[f32], products: &mut [f32]| {
                with_simd!(isa, simd => multiply(simd, matrix, vector, products));
            };
            self.op.run(data, [index / batch, index % batch, steps], product, |at, row| {
                assert!(at + row.len() <= elements);
                // SAFETY: it is in bounds, and each task writes rows of its own.
                unsafe { output.at(at).copy_from_nonoverlapping(row.as_ptr(), row.len()) };
            });
        });
    }
}

#[simd]
fn multiply<S: Simd>(simd: S, matrix: &[f32], vector: &[f32], products: &mut [f32]) {
    for (product, row) in products.iter_mut().zip(matrix.chunks_exact(vector.len())) {
        let mut sum = simd.splat(0.0);
        for (a, b) in row.chunks(S::LANES).zip(vector.chunks(S::LANES)) {
            // SAFETY: each load keeps to its chunk.
            sum = unsafe {
                simd.load_up_to(a.as_ptr(), a.len())
                    .mul_add(simd.load_up_to(b.as_ptr(), b.len()), sum)
            };
        }
        *product = sum.reduce_sum();
    }
}
