//! Between floats and bits.

use std::ops::Range;

use fewmul_compiler::{lowering::Bits, view::View};
use fewmul_macros::simd;

use super::{
    Comparisons, Planes, Rows, assert_bits, compare, pixel_words, read_planes, sign_at,
    write_planes,
};
use crate::{
    gemm::xnor::WORD,
    isa::{Simd, with_simd},
    runtime::{Address, Frame, Kernel, NhwcView, TASK_ELEMENTS, share},
};

/// Calls `work` on a few pixels at a time, which stay in the first-level cache.
fn for_pixels(frame: &Frame, bits: &Bits, work: impl Fn(Range<usize>) + Sync) {
    let (pixels, together) = (bits.pixels(), (TASK_ELEMENTS / 4).div_ceil(bits.channels()));
    let tasks = (pixels * bits.channels()).div_ceil(TASK_ELEMENTS).min(pixels);
    frame.team.run(tasks, |index, _| {
        let own = share(pixels, tasks, index);
        own.clone().step_by(together).for_each(|first| work(first..own.end.min(first + together)));
    });
}

/// Takes a feature map of floats through a threshold.
pub struct PackBits {
    input: NhwcView,
    comparisons: Comparisons,
    result: Bits,
}

impl PackBits {
    pub fn new(input: NhwcView, comparisons: Comparisons, result: Bits) -> Self {
        input.assert_size(result.pixels(), result.channels());
        comparisons.assert_size(&result, result.pixels(), result.channels());
        Self { input, comparisons, result }
    }
}

impl Kernel for PackBits {
    fn views(&self) -> Vec<&View> {
        self.result.planes.iter().chain([&self.input.view]).collect()
    }

    fn run(&self, frame: &Frame) {
        let (input, planes) = (frame.read(&self.input.view), write_planes(frame, &self.result));
        let (isa, stride) = (frame.isa, self.input.stride);
        for_pixels(frame, &self.result, |pixels| {
            let (start, channels) = (input.at(pixels.start * stride), 0..self.result.channels());
            let rows = Rows { start, stride, pixels, channels };
            // SAFETY: `new` has asserted the sizes, and the pixels are this task's.
            with_simd!(isa, simd => unsafe { compare(simd, &self.comparisons, &rows, planes) });
        });
    }
}

/// Gives the floats that bits stand for.
pub struct UnpackBits {
    input: Bits,
    result: NhwcView,
}

impl UnpackBits {
    pub fn new(input: Bits, result: NhwcView) -> Self {
        assert_bits(&input, input.pixels(), input.channels());
        result.assert_size(input.pixels(), input.channels());
        Self { input, result }
    }
}

impl Kernel for UnpackBits {
    fn views(&self) -> Vec<&View> {
        self.input.planes.iter().chain([&self.result.view]).collect()
    }

    fn run(&self, frame: &Frame) {
        let (planes, result) = (read_planes(frame, &self.input), frame.write(&self.result.view));
        let isa = frame.isa;
        for_pixels(frame, &self.input, |pixels| {
            // SAFETY: `new` has asserted the sizes, and the pixels are this task's.
            with_simd!(isa, simd => unsafe { unpack(simd, self, planes, result, pixels) });
        });
    }
}

/// It is compiled for the ISA, so that the loop over a word's bits becomes vectors.
///
/// # Safety
/// The addresses must be the kernel's, and the pixels the caller's to write.
#[simd]
unsafe fn unpack<S: Simd>(
    _simd: S,
    kernel: &UnpackBits,
    planes: Planes,
    result: Address,
    pixels: Range<usize>,
) {
    let (input, stride) = (&kernel.input, kernel.result.stride);
    let (words, channels, magnitude) = (pixel_words(input), input.channels(), input.magnitude);
    for pixel in pixels {
        for first in (0..channels).step_by(WORD) {
            let at = pixel * words + first / WORD;
            // SAFETY: both tensors have this pixel, which is this task's. The copy ends with its channels.
            unsafe {
                let word = planes.map(|plane| plane.at(at).read());
                let values: [f32; WORD] = std::array::from_fn(|bit| sign_at(word, bit) * magnitude);
                result
                    .at(pixel * stride + first)
                    .copy_from_nonoverlapping(values.as_ptr(), WORD.min(channels - first));
            }
        }
    }
}
