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

    /// A row of floats, with whole vectors of bytes for each pixel.
    fn scratch_bytes(&self) -> usize {
        let floats = self.sizes[2] * self.input.view.shape[1].next_multiple_of(LINE_BYTES);
        self.rescaling.map_or(0, |_| floats * size_of::<f32>())
    }

    fn run(&self, frame: &Frame) {
        let (source, output) =
            (ByteSource::new(frame, &self.input), frame.write(&self.output.view));
        let rows =
            self.input.view.shape[0] * self.samplings[0].outputs() * self.samplings[1].outputs();
        let tasks = self.output.view.elements().div_ceil(TASK_ELEMENTS).min(rows);
        let scratch = frame.scratch(self);
        frame.team.run(tasks, |index, worker| {
            for row in share(rows, tasks, index) {
                // SAFETY: the addresses are those of the kernel's views and of this worker's scratch memory,
                // and the row is this task's.
                with_simd!(self.isa, simd => unsafe { resample_row(simd, self, source, output, scratch.of(worker), row) });
            }
        });
    }
}

/// # Safety
/// `source` and `output` must be those of the kernel's views, `scratch` as large as it asks for, and the output
/// must have `row`.
#[simd]
unsafe fn resample_row<S: Simd>(
    simd: S,
    kernel: &ResampleBytes,
    source: ByteSource,
    output: Address<u8>,
    scratch: Address,
    row: usize,
) {
    let ([deep, down, across], sizes) = (&kernel.samplings, kernel.sizes);
    let (plane, channels) = (row / down.outputs(), kernel.input.view.shape[1]);
    let (planes, rows) = (deep.taps(plane % deep.outputs()), down.taps(row % down.outputs()));
    let image = plane / deep.outputs();
    let pixel = |z: usize, y: usize, x: usize| {
        source.pixel(((image * sizes[0] + z) * sizes[1] + y) * sizes[2] + x)
    };
    let target =
        |column: usize| output.at((row * across.outputs() + column) * kernel.output.stride);
    let Some(Rescaling { zero, ratio, output_stage }) = kernel.rescaling else {
        for column in 0..across.outputs() {
            // SAFETY: every tap lies within the input, and both pixels have the channels.
            unsafe {
                copy_bytes(
                    target(column),
                    pixel(planes[0].0, rows[0].0, across.taps(column)[0].0),
                    channels,
                )
            };
        }
        return;
    };

    let (narrowing, mut spare) = (Narrowing::new(simd, output_stage), [0; LINE_BYTES]);
    let width = channels.next_multiple_of(S::BYTES);
    for x in 0..sizes[2] {
        for at in (0..width).step_by(S::BYTES) {
            let mut sums = [simd.splat(0.0); 4];
            // SAFETY: every tap lies within the input, and the scratch memory has `width` floats for each `x`.
            unsafe {
                for &(z, outer) in planes {
                    for &(y, inner) in rows {
                        let from = source.readable(
                            pixel(z, y, x).add(at),
                            channels - at,
                            S::BYTES,
                            &mut spare,
                        );
                        for (i, sum) in sums.iter_mut().enumerate() {
                            *sum += simd.to_floats(simd.load_u8_as_32(from.add(i * S::LANES)))
                                * (inner * outer) as f32;
                        }
                    }
                }
                for (i, sum) in sums.into_iter().enumerate() {
                    simd.store(scratch.at(x * width + at + i * S::LANES), sum);
                }
            }
        }
    }
    for column in 0..across.outputs() {
        for at in (0..width).step_by(S::BYTES) {
            let (mut sums, mut steps) = ([simd.splat(0.0); 4], [simd.splat32(0); 4]);
            // SAFETY: every tap lies within the row that was just stored, and the copy ends with the channels.
            unsafe {
                for &(x, weight) in across.taps(column) {
                    for (i, sum) in sums.iter_mut().enumerate() {
                        *sum +=
                            simd.load(scratch.at(x * width + at + i * S::LANES)) * weight as f32;
                    }
                }
                for (steps, sum) in steps.iter_mut().zip(sums) {
                    *steps = simd.round((sum - zero as f32) * ratio);
                }
                let bytes = narrowing.apply(simd, steps);
                copy_bytes(
                    target(column).add(at),
                    (&raw const bytes).cast(),
                    S::BYTES.min(channels - at),
                );
            }
        }
    }
}
