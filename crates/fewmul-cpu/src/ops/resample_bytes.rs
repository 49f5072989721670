//! Resizing and padding by reflection, on bytes.

use fewmul_compiler::view::View;
use fewmul_ir::ops::{Rescaling, Sampling};
use fewmul_macros::simd;

use super::resample::on_three_axes;
use crate::{
    epilogue::{Narrowing, copy_bytes},
    isa::{Isa, LINE_BYTES, Simd, with_simd},
    runtime::{Address, ByteSource, Frame, Kernel, NhwcView, TASK_ELEMENTS, share},
};

/// Resamples an NHWC feature map of bytes.
pub struct ResampleBytes {
    isa: Isa,
    input: NhwcView,
    /// The input's size on each of three spatial axes.
    sizes: [usize; 3],
    samplings: [Sampling; 3],
    /// Without it, each output is a copy of its one tap.
    rescaling: Option<Rescaling>,
    output: NhwcView,
}

impl ResampleBytes {
    /// There is a sampling for each spatial axis of the input, or `None` to leave it alone.
    pub fn new(
        isa: Isa,
        input: NhwcView,
        given: Vec<Option<Sampling>>,
        rescaling: Option<Rescaling>,
        output: NhwcView,
    ) -> Self {
        let (sizes, samplings) = on_three_axes(&input.view.shape, given);
        let pixels =
            input.view.shape[0] * samplings.iter().map(Sampling::outputs).product::<usize>();
        output.assert_size(pixels, input.view.shape[1]);
        Self { isa, input, sizes, samplings, rescaling, output }
    }
}

impl Kernel for ResampleBytes {
    fn views(&self) -> Vec<&View> {
        vec![&self.input.view, &self.output.view]
    }

    fn run(&self, frame: &Frame) {
        let (source, output) =
            (ByteSource::new(frame, &self.input), frame.write(&self.output.view));
        let rows =
            self.input.view.shape[0] * self.samplings[0].outputs() * self.samplings[1].outputs();
        let tasks = self.output.view.elements().div_ceil(TASK_ELEMENTS).min(rows);
        frame.team.run(tasks, |index, _| {
            for row in share(rows, tasks, index) {
                // SAFETY: both addresses are those of the kernel's views, and the row is this task's.
                with_simd!(self.isa, simd => unsafe { resample_row(simd, self, source, output, row) });
            }
        });
    }
}

/// # Safety
/// `source` and `output` must be those of the kernel's views, and the output must have `row`.
#[simd]
unsafe fn resample_row<S: Simd>(
    simd: S,
    kernel: &ResampleBytes,
    source: ByteSource,
    output: Address<u8>,
    row: usize,
) {
    let ([deep, down, across], sizes) = (&kernel.samplings, kernel.sizes);
    let (plane, channels) = (row / down.outputs(), kernel.input.view.shape[1]);
    let (planes, rows) = (deep.taps(plane % deep.outputs()), down.taps(row % down.outputs()));
    let image = plane / deep.outputs();
    let pixel = |z: usize, y: usize, x: usize| {
        source.pixel(((image * sizes[0] + z) * sizes[1] + y) * sizes[2] + x)
    };
    let mut spare = [0; LINE_BYTES];
    for column in 0..across.outputs() {
        let (to, columns) = (
            output.at((row * across.outputs() + column) * kernel.output.stride),
            across.taps(column),
        );
        let Some(Rescaling { zero, ratio, output_stage }) = kernel.rescaling else {
            // SAFETY: every tap lies within the input, and both pixels have the channels.
            unsafe { copy_bytes(to, pixel(planes[0].0, rows[0].0, columns[0].0), channels) };
            continue;
        };
        for at in (0..channels).step_by(S::BYTES) {
            let (mut sums, count) = ([simd.splat(0.0); 4], S::BYTES.min(channels - at));
            // SAFETY: every tap lies within the input, and both pixels have `count` channels from `at`.
            unsafe {
                for &(z, first) in planes {
                    for &(y, second) in rows {
                        for &(x, third) in columns {
                            let weight = simd.splat((third * second * first) as f32);
                            let from = source.readable(
                                pixel(z, y, x).add(at),
                                count,
                                S::BYTES,
                                &mut spare,
                            );
                            for (i, sum) in sums.iter_mut().enumerate() {
                                *sum += simd.to_floats(simd.load_u8_as_32(from.add(i * S::LANES)))
                                    * weight;
                            }
                        }
                    }
                }
                let mut steps = [simd.splat32(0); 4];
                for (steps, sum) in steps.iter_mut().zip(sums) {
                    *steps = simd.round((sum - zero as f32) * ratio);
                }
                let bytes = Narrowing::new(simd, output_stage).apply(simd, steps);
                copy_bytes(to.add(at), (&raw const bytes).cast(), count);
            }
        }
    }
}
