//! The gradient of a depthwise filter. Lanes run along the channels.

use std::ops::Range;

use fewmul_compiler::{
    geometry::{Geometry, windows_with},
    view::View,
};
use fewmul_macros::simd;

use crate::{
    isa::{Floats, Simd, prefetch, with_simd},
    runtime::{Address, Frame, Kernel, NhwcView, assert_flat, share},
};

/// The most pixels that are summed before they are added to the bucket, which keeps the error down.
const MOST_PIXELS: usize = 512;

/// Each of `segments` buckets is `[tap][channel]`.
pub struct DepthwiseGradient {
    geometry: Geometry,
    input: NhwcView,
    gradient: NhwcView,
    buckets: View,
    segments: usize,
    /// Whether the buckets have no sums yet.
    is_first: bool,
    /// For each tap of a row, the outputs for which it does not lie in the padding.
    columns: Vec<Range<usize>>,
}

impl DepthwiseGradient {
    pub fn new(
        geometry: Geometry,
        [input, gradient]: [NhwcView; 2],
        buckets: View,
        is_first: bool,
    ) -> Self {
        let segments = buckets.elements() / (geometry.taps() * geometry.groups);
        input.assert_size(geometry.input_pixels(), geometry.groups);
        gradient.assert_size(geometry.output_pixels(), geometry.groups);
        assert_flat(&buckets, segments * geometry.taps() * geometry.groups);
        let across = geometry.axes[2];
        let columns = (0..across.kernel).map(|tap| windows_with(&across, tap)).collect();
        Self { geometry, input, gradient, buckets, segments, is_first, columns }
    }
}

impl Kernel for DepthwiseGradient {
    fn views(&self) -> Vec<&View> {
        vec![&self.input.view, &self.gradient.view, &self.buckets]
    }

    fn run(&self, frame: &Frame) {
        let operands = [&self.input, &self.gradient].map(|map| frame.read(&map.view));
        let (buckets, isa) = (frame.write::<f32>(&self.buckets), frame.isa);
        let size = self.geometry.taps() * self.geometry.groups;
        let rows = self.geometry.output_pixels() / self.geometry.axes[2].windows;
        frame.team.run(self.segments, |segment, _| {
            let bucket = Address(buckets.at(segment * size));
            // SAFETY: `new` has asserted the sizes, and the bucket is this task's.
            unsafe {
                if self.is_first {
                    bucket.at(0).write_bytes(0, size);
                }
                // Many short rows would lose digits in one long sum, so they go through a partial one.
                let (own, mut taps, mut partial) =
                    (share(rows, self.segments, segment), Vec::new(), vec![0.0; size]);
                let together = own.len().isqrt();
                for row in own.clone() {
                    self.list_taps(operands[0], Address(partial.as_mut_ptr()), row, &mut taps);
                    let gradient =
                        operands[1].at(row * self.geometry.axes[2].windows * self.gradient.stride);
                    for taps in taps.chunks(9) {
                        with_simd!(isa, simd => match taps.len() {
                            ..=3 => add_row::<_, 3>(simd, self, taps, gradient),
                            _ => add_row::<_, 9>(simd, self, taps, gradient),
                        });
                    }
                    if (own.end - 1 - row).is_multiple_of(together) {
                        let totals = std::slice::from_raw_parts_mut(bucket.at(0), size);
                        let pairs = totals.iter_mut().zip(&mut partial);
                        pairs.for_each(|(total, part)| *total += std::mem::take(part));
                    }
                }
            }
        });
    }
}

/// One tap of the filter, for one row of the output.
struct Tap {
    /// What it reads for the row's first output, which may lie in the padding.
    input: *const f32,
    columns: Range<usize>,
    sums: *mut f32,
}

impl DepthwiseGradient {
    /// Replaces `taps` with those whose row is not in the padding.
    fn list_taps(&self, input: Address, bucket: Address, row: usize, taps: &mut Vec<Tap>) {
        let Geometry { axes: [deep, down, across], groups: channels, .. } = self.geometry;
        let (plane, stride) = (row / down.windows, self.input.stride as isize);
        taps.clear();
        for (i, z) in deep.taps_inside(plane % deep.windows) {
            for (j, y) in down.taps_inside(row % down.windows) {
                let first = ((plane / deep.windows * deep.size + z) * down.size + y) * across.size;
                taps.extend(self.columns.iter().enumerate().map(|(k, columns)| Tap {
                    input: input.at_signed((first as isize + across.position(0, k)) * stride),
                    columns: columns.clone(),
                    sums: bucket.at(((i * down.kernel + j) * across.kernel + k) * channels),
                }));
            }
        }
    }
}

/// Adds a row to the sums of up to `N` taps, which are all kept in registers.
///
/// # Safety
/// The taps must be those of the row at `gradient`, and their sums the caller's to write.
#[simd]
#[inline(never)]
unsafe fn add_row<S: Simd, const N: usize>(
    simd: S,
    kernel: &DepthwiseGradient,
    taps: &[Tap],
    gradient: *const f32,
) {
    let Geometry { axes: [_, down, across], groups: channels, .. } = kernel.geometry;
    let strides = [across.stride * kernel.input.stride, kernel.gradient.stride];
    let next_rows = [down.stride * across.size * kernel.input.stride, across.windows * strides[1]];
    // The last tap stands in for those that are missing.
    let all: [&Tap; N] = std::array::from_fn(|i| &taps[i.min(taps.len() - 1)]);
    let inputs = all.map(|tap| tap.input);
    let inner = taps.iter().fold(0..across.windows, |inner, tap| {
        inner.start.max(tap.columns.start)..inner.end.min(tap.columns.end)
    });
    for first in (0..across.windows).step_by(MOST_PIXELS) {
        for channel in (0..channels).step_by(S::LANES) {
            let (lanes, mut accumulators) = (channels - channel, [simd.splat(0.0); N]);
            // SAFETY: the gradient has this row, the taps' sums are this task's, and no tap is read outside
            // its columns.
            unsafe {
                for x in first..across.windows.min(first + MOST_PIXELS) {
                    let (at, gradient) =
                        (x * strides[0] + channel, gradient.add(x * strides[1] + channel));
                    // The last taps are the ones that meet new inputs in the next row.
                    prefetch(gradient.wrapping_add(next_rows[1]));
                    prefetch(inputs[N - 1].wrapping_add(at + next_rows[0]));
                    if down.stride > 1 {
                        let taps = [N - 2, N / 2 + 1, N / 2].into_iter();
                        taps.for_each(|i| prefetch(inputs[i].wrapping_add(at + next_rows[0])));
                    }
                    let gradient = simd.load_up_to(gradient, lanes);
                    if inner.contains(&x) && lanes >= S::LANES {
                        for (total, input) in accumulators.iter_mut().zip(inputs) {
                            *total = simd.load(input.wrapping_add(at)).mul_add(gradient, *total);
                        }
                        continue;
                    }
                    for (total, tap) in accumulators.iter_mut().zip(all) {
                        if tap.columns.contains(&x) {
                            let input = simd.load_up_to(tap.input.wrapping_add(at), lanes);
                            *total = input.mul_add(gradient, *total);
                        }
                    }
                }
                for (i, total) in accumulators.into_iter().enumerate() {
                    if let Some(sums) = taps.get(i).map(|tap| tap.sums.add(channel)) {
                        simd.store_up_to(sums, lanes, total + simd.load_up_to(sums, lanes));
                    }
                }
            }
        }
    }
}
