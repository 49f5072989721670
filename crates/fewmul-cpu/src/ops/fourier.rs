//! The fast Fourier transform, by `rustfft`. It works in float64, which in scalar code costs no more
//! than fp32, and keeps the quiet bins of a spectrum right.

use std::sync::Arc;

use bytemuck::Pod;
use fewmul_ir::{DType, Fault, ops::Fourier};
use rustfft::{Fft, FftDirection, FftPlanner, num_complex::Complex64};

use super::dense::{DenseOp, Inputs, Output};

/// Transforms along the second axis of `[outer, length, inner, parts]`.
pub struct Transform {
    op: Fourier,
    fft: Arc<dyn Fft<f64>>,
}

impl Transform {
    /// A bound on the memory of one thread for each point: Bluestein's method pads a signal to nearly
    /// four times its length, and keeps tables as long.
    pub const BYTES_PER_POINT: usize = 16 * size_of::<Complex64>();

    pub fn new(op: Fourier, points: usize) -> Self {
        let direction = if op.inverse { FftDirection::Inverse } else { FftDirection::Forward };
        Self { op, fft: FftPlanner::new().plan_fft(points, direction) }
    }
}

impl DenseOp for Transform {
    fn run(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        match inputs.dtype(0) {
            DType::F64 => self.transform(inputs, output, |x| x),
            _ => self.transform(inputs, output, |x| x as f32),
        }
    }
}

impl Transform {
    fn transform<T: Pod + Sync + Into<f64>>(
        &self,
        inputs: Inputs,
        output: Output,
        narrow: impl Fn(f64) -> T + Sync,
    ) -> Result<(), Fault> {
        let (&[_, length, inner, parts], &[_, results, _, own_parts]) =
            (inputs.shape(0), output.shape())
        else {
            unreachable!("both have four axes")
        };
        let (x, points) = (inputs.get::<T>(0), self.fft.len());
        let (block, own_block) = (length * inner * parts, results * inner * own_parts);
        let scale = if self.op.inverse { 1.0 / points as f64 } else { 1.0 };
        output.fill_rows([own_block, 8 * points * inner], |blocks, y: &mut [T]| {
            let mut signal = vec![Complex64::ZERO; points];
            let mut scratch = vec![Complex64::ZERO; self.fft.get_inplace_scratch_len()];
            for (x, y) in
                x[blocks.start * block..].chunks_exact(block).zip(y.chunks_exact_mut(own_block))
            {
                for lane in 0..inner {
                    for (point, value) in signal.iter_mut().enumerate() {
                        let (source, sign) = self.op.source(point, points);
                        let at = (source * inner + lane) * parts;
                        *value = match parts {
                            _ if source >= length => Complex64::ZERO,
                            1 => Complex64::new(x[at].into(), 0.0),
                            _ => Complex64::new(x[at].into(), x[at + 1].into() * f64::from(sign)),
                        };
                    }
                    self.fft.process_with_scratch(&mut signal, &mut scratch);
                    for (value, k) in signal.iter().zip(0..results) {
                        let at = (k * inner + lane) * own_parts;
                        y[at] = narrow(value.re * scale);
                        if own_parts == 2 {
                            y[at + 1] = narrow(value.im * scale);
                        }
                    }
                }
            }
            Ok(())
        })
    }
}
