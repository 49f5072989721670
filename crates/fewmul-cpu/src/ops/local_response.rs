//! Local response normalisation, with the channels innermost.

use fewmul_ir::{
    Fault,
    ops::{Activation, LocalResponse},
};
use fewmul_macros::simd;

use super::dense::{DenseOp, Inputs, Output};
use crate::{
    epilogue::activate_slice,
    isa::{Simd, with_simd},
};

pub struct NormalizeLocally(pub LocalResponse);

impl DenseOp for NormalizeLocally {
    fn run(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        let (x, isa, shape) = (inputs.get::<f32>(0), inputs.isa, inputs.shape(0));
        let channels = shape[shape.len() - 1];
        output.fill_rows(
            [channels, channels * self.0.size.min(channels)],
            |pixels, y: &mut [f32]| {
                let x = &x[pixels.start * channels..pixels.end * channels];
                with_simd!(isa, simd => normalize(simd, self.0, channels, x, y));
                Ok(())
            },
        )
    }
}

#[simd]
fn normalize<S: Simd>(simd: S, op: LocalResponse, channels: usize, x: &[f32], y: &mut [f32]) {
    let [before, after] = [(op.size - 1) / 2, op.size / 2].map(|reach| reach.min(channels - 1));
    let (mut squares, factor) = (vec![0.0; before + channels + after], op.alpha / op.size as f32);
    for (x, y) in x.chunks_exact(channels).zip(y.chunks_exact_mut(channels)) {
        for (square, &x) in squares[before..].iter_mut().zip(x) {
            *square = x * x * factor;
        }
        y.fill(op.bias);
        for neighbours in squares.windows(channels) {
            for (y, &square) in y.iter_mut().zip(neighbours) {
                *y += square;
            }
        }
    }
    // Through the logarithm, a base that is 0 or less would not always give its power.
    if !(op.bias > 0.0 && op.alpha >= 0.0 && op.beta != 0.0) {
        return y.iter_mut().zip(x).for_each(|(y, &x)| *y = x / y.powf(op.beta));
    }
    activate_slice(simd, Activation::Log, y);
    for y in &mut *y {
        *y *= -op.beta;
    }
    activate_slice(simd, Activation::Exp, y);
    for (y, &x) in y.iter_mut().zip(x) {
        *y *= x;
    }
}
