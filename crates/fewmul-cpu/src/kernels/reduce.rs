//! Global pooling: one value for each channel of each image.

use fearless_simd_macros::simd;
use fewmul_ir::ops::Statistic;

use super::{Address, Frame, Kernel, simd::Isa};
use crate::{
    level::with_simd,
    view::{Pixels, View},
};

/// The vectors of channels in one task.
const VECTORS: usize = 4;

pub struct GlobalPool {
    statistic: Statistic,
    input: Pixels,
    output: Pixels,
}

impl GlobalPool {
    pub fn new(statistic: Statistic, input: Pixels, output: Pixels) -> Self {
        output.assert_size(input.view.shape[0], input.view.shape[1]);
        Self { statistic, input, output }
    }
}

impl Kernel for GlobalPool {
    fn views(&self) -> Vec<&View> {
        vec![&self.input.view, &self.output.view]
    }

    fn run(&self, frame: &Frame) {
        let (input, output) = (frame.read(&self.input.view), frame.write(&self.output.view));
        let (shape, level) = (&self.input.view.shape, frame.level);
        let (pixels, width) = (shape[2..].iter().product(), VECTORS * level.registers().lanes);
        let parts = shape[1].div_ceil(width);
        frame.team.run(shape[0] * parts, |index, _| {
            let (image, channel) = (index / parts, index % parts * width);
            let input = Address(input.at(image * pixels * self.input.stride + channel));
            let output = Address(output.at(image * self.output.stride + channel));
            let count = width.min(shape[1] - channel);
            // SAFETY: these channels of this image exist, and are this task's alone.
            with_simd!(level, simd => unsafe { reduce(simd, self, input, pixels, count, output) });
        });
    }
}

/// # Safety
/// `input` must have `pixels` pixels of `count` channels, and `output` room for those channels.
#[simd]
unsafe fn reduce<S: Isa>(
    simd: S,
    pool: &GlobalPool,
    input: Address,
    pixels: usize,
    count: usize,
    output: Address,
) {
    let is_max = pool.statistic == Statistic::Max;
    let start = [simd.splat(if is_max { f32::NEG_INFINITY } else { 0.0 }); VECTORS];
    let offsets = || (0..VECTORS).map(|v| v * S::LANES).take_while(|&offset| offset < count);
    // Summing in two levels keeps a large map's rounding error small.
    let stretch = pixels.isqrt();
    let mut totals = start;
    for first in (0..pixels).step_by(stretch) {
        let mut partials = start;
        for pixel in first..pixels.min(first + stretch) {
            for (partial, offset) in partials.iter_mut().zip(offsets()) {
                // SAFETY: the caller's promise.
                let x = unsafe {
                    simd.load_up_to(input.at(pixel * pool.input.stride + offset), count - offset)
                };
                *partial = if is_max { simd.maximum(x, *partial) } else { x + *partial };
            }
        }
        for (total, partial) in totals.iter_mut().zip(partials) {
            *total = if is_max { simd.maximum(partial, *total) } else { partial + *total };
        }
    }
    for (total, offset) in totals.into_iter().zip(offsets()) {
        let result = if is_max { total } else { total / pixels as f32 };
        // SAFETY: the caller's promise.
        unsafe { simd.store_up_to(output.at(offset), count - offset, result) };
    }
}
