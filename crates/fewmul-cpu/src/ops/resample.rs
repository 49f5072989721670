//! Resizing and padding by reflection: each output pixel is a weighted sum of a few input pixels.

use std::ops::Range;

use fewmul_compiler::view::View;
use fewmul_ir::ops::Sampling;
use fewmul_macros::simd;

use crate::{
    epilogue::{OutputStage, OutputWriter},
    isa::{Floats, Simd, with_simd},
    runtime::{Address, Frame, Kernel, NhwcView, TASK_ELEMENTS, share},
};

/// Resamples an NHWC feature map.
pub struct Resample {
    input: NhwcView,
    /// The input's size on each of three spatial axes.
    sizes: [usize; 3],
    samplings: [Sampling; 3],
    epilogue: OutputStage,
}

impl Resample {
    /// There is a sampling for each spatial axis of the input, or `None` to leave it alone.
    pub fn new(input: NhwcView, given: Vec<Option<Sampling>>, epilogue: OutputStage) -> Self {
        let shape = &input.view.shape;
        let (sizes, samplings) = on_three_axes(shape, given);
        let pixels = shape[0] * samplings.iter().map(Sampling::outputs).product::<usize>();
        epilogue.assert_size(pixels, pixels, shape[1]);
        Self { input, sizes, samplings, epilogue }
    }
}

/// The sizes of an input of `shape` on three spatial axes, and a sampling of each that stays within it.
pub(super) fn on_three_axes(
    shape: &[usize],
    given: Vec<Option<Sampling>>,
) -> ([usize; 3], [Sampling; 3]) {
    let mut sizes = [1; 3];
    sizes[5 - shape.len()..].copy_from_slice(&shape[2..]);
    let mut given = given.into_iter();
    let samplings: [Sampling; 3] = std::array::from_fn(|axis| {
        let own = if axis + shape.len() < 5 { None } else { given.next().flatten() };
        own.unwrap_or_else(|| (0..sizes[axis]).map(|at| [(at, 1.0)]).collect())
    });
    for (sampling, size) in samplings.iter().zip(sizes) {
        let mut taps = (0..sampling.outputs()).flat_map(|i| sampling.taps(i));
        assert!(taps.all(|&(at, _)| at < size));
    }
    (sizes, samplings)
}

/// An input row that an output row draws on: its offset in floats, and its weight.
type Row = (usize, f32);

impl Kernel for Resample {
    fn views(&self) -> Vec<&View> {
        self.epilogue.views().chain([&self.input.view]).collect()
    }

    fn scratch_bytes(&self) -> usize {
        let most =
            |sampling: &Sampling| (0..sampling.outputs()).map(|i| sampling.taps(i).len()).max();
        self.samplings[..2].iter().filter_map(most).product::<usize>() * size_of::<Row>()
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        self.epilogue.in_place()
    }

    fn run(&self, frame: &Frame) {
        let (input, writer) = (frame.read(&self.input.view), self.epilogue.bind(frame));
        let (scratch, isa, elements) =
            (frame.scratch(self), frame.isa, self.epilogue.output.view.elements());
        let pixels = elements / self.input.view.shape[1];
        let tasks = (elements + 16 * pixels).div_ceil(2 * TASK_ELEMENTS).min(pixels);
        frame.team.run(tasks, |index, worker| {
            let (list, own) = (scratch.of(worker), share(pixels, tasks, index));
            // SAFETY: the frame has checked the addresses, and tasks differ in their pixels.
            with_simd!(isa, simd => unsafe { resample(simd, self, input, writer, list, own) });
        });
    }
}

/// # Safety
/// The addresses must be the kernel's, `scratch` the worker's own, and `pixels` this task's outputs.
#[simd]
unsafe fn resample<S: Simd>(
    simd: S,
    kernel: &Resample,
    input: Address,
    writer: OutputWriter,
    scratch: Address,
    pixels: Range<usize>,
) {
    let ([deep, down, across], [depth, height, width]) = (&kernel.samplings, kernel.sizes);
    let (channels, stride, length) =
        (kernel.input.view.shape[1], kernel.input.stride, across.outputs());
    for row in pixels.start / length..pixels.end.div_ceil(length) {
        let (plane, list, mut count) = (row / down.outputs(), scratch.at(0).cast::<Row>(), 0);
        for &(z, z_weight) in deep.taps(plane % deep.outputs()) {
            for &(y, y_weight) in down.taps(row % down.outputs()) {
                let offset = ((plane / deep.outputs() * depth + z) * height + y) * width * stride;
                // SAFETY: the scratch memory has room for the longest list.
                unsafe { list.add(count).write((offset, (z_weight * y_weight) as f32)) };
                count += 1;
            }
        }
        // SAFETY: the list was just written, and `Resample::new` has checked every tap and size.
        unsafe {
            let rows = std::slice::from_raw_parts(list, count);
            for pixel in pixels.start.max(row * length)..pixels.end.min((row + 1) * length) {
                let taps = across.taps(pixel - row * length);
                for channel in (0..channels).step_by(S::LANES) {
                    // Minus zero is what leaves every sum unchanged, even its sign.
                    let (mut sum, available) = (simd.splat(-0.0), channels - channel);
                    for &(x, weight) in taps {
                        let mut column = simd.splat(-0.0);
                        for &(offset, weight) in rows {
                            let from = input.at(offset + x * stride + channel);
                            column = simd.load_up_to(from, available).mul_add(weight, column);
                        }
                        sum = column.mul_add(weight as f32, sum);
                    }
                    writer.emit(simd, sum, pixel, channel, available);
                }
                writer.activate_stored(simd, pixel, 1, 1, 0..channels);
            }
        }
    }
}
