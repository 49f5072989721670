//! The gradient of a depthwise filter. Lanes run along the channels.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::{
    geometry::{Geometry, windows_with},
    kernels::{Address, Frame, Kernel, share, simd::Isa},
    level::with_simd,
    view::{Pixels, View},
};

/// The sums in flight, each for another pixel.
const TOGETHER: usize = 4;
/// The most pixels that are summed before they are added to the bucket, which keeps the error down.
const MOST_SUMMED: usize = 512;

/// Each of `segments` buckets is `[tap][channel]`.
pub struct DepthwiseGradient {
    geometry: Geometry,
    input: Pixels,
    gradient: Pixels,
    buckets: View,
    segments: usize,
    /// For each tap of a row, the outputs for which it does not lie in the padding.
    columns: Vec<Range<usize>>,
}

impl DepthwiseGradient {
    pub fn new(
        geometry: Geometry,
        input: Pixels,
        gradient: Pixels,
        buckets: View,
        segments: usize,
    ) -> Self {
        input.assert_size(geometry.input_pixels(), geometry.groups);
        gradient.assert_size(geometry.output_pixels(), geometry.groups);
        assert_eq!(buckets.shape, [segments * geometry.taps() * geometry.groups]);
        let across = geometry.axes[2];
        let columns = (0..across.kernel).map(|tap| windows_with(&across, tap)).collect();
        Self { geometry, input, gradient, buckets, segments, columns }
    }
}

impl Kernel for DepthwiseGradient {
    fn views(&self) -> Vec<&View> {
        vec![&self.input.view, &self.gradient.view, &self.buckets]
    }

    fn run(&self, frame: &Frame) {
        let operands = [&self.input, &self.gradient].map(|map| frame.read(&map.view));
        let (buckets, level, size) =
            (frame.write(&self.buckets), frame.level, self.geometry.taps() * self.geometry.groups);
        let rows = self.geometry.output_pixels() / self.geometry.axes[2].windows;
        frame.team.run(self.segments, |segment, _| {
            let bucket = Address(buckets.at(segment * size));
            // SAFETY: `new` has asserted the sizes, and the bucket is this task's.
            unsafe {
                bucket.at(0).write_bytes(0, size);
                for row in share(rows, self.segments, segment) {
                    with_simd!(level, simd => add_row(simd, self, operands, bucket, row));
                }
            }
        });
    }
}

/// # Safety
/// The addresses must be the kernel's, and the output must have this row.
#[simd]
unsafe fn add_row<S: Isa>(
    simd: S,
    kernel: &DepthwiseGradient,
    [input, gradient]: [Address; 2],
    bucket: Address,
    row: usize,
) {
    let Geometry { axes: [deep, down, across], groups: channels, .. } = kernel.geometry;
    let (plane, strides) =
        (row / down.windows, [across.stride * kernel.input.stride, kernel.gradient.stride]);
    for (i, z) in deep.taps_inside(plane % deep.windows) {
        for (j, y) in down.taps_inside(row % down.windows) {
            let first_input =
                ((plane / deep.windows * deep.size + z) * down.size + y) * across.size;
            for (k, columns) in kernel.columns.iter().enumerate() {
                let sums = bucket.at(((i * down.kernel + j) * across.kernel + k) * channels);
                for first in columns.clone().step_by(MOST_SUMMED) {
                    let count = MOST_SUMMED.min(columns.end - first);
                    let input = input
                        .at((first_input + across.position(first, k) as usize)
                            * kernel.input.stride);
                    let gradient = gradient.at((row * across.windows + first) * strides[1]);
                    for channel in (0..channels).step_by(S::LANES) {
                        let (lanes, mut totals) = (channels - channel, [simd.splat(0.0); TOGETHER]);
                        // SAFETY: the caller's promise, and these columns are not in the padding.
                        unsafe {
                            for x in (0..count).step_by(TOGETHER) {
                                for (x, total) in (x..).zip(&mut totals) {
                                    if x < count {
                                        let input = simd
                                            .load_up_to(input.add(x * strides[0] + channel), lanes);
                                        *total = input.mul_add(
                                            simd.load_up_to(
                                                gradient.add(x * strides[1] + channel),
                                                lanes,
                                            ),
                                            *total,
                                        );
                                    }
                                }
                            }
                            let total = totals[0] + totals[1] + (totals[2] + totals[3]);
                            simd.store_up_to(
                                sums.add(channel),
                                lanes,
                                total + simd.load_up_to(sums.add(channel), lanes),
                            );
                        }
                    }
                }
            }
        }
    }
}
