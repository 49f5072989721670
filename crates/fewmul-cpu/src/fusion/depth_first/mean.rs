//! The mean of each channel of a chain's result, taken while each strip is in its worker's cache.

#![allow(unsafe_code)]

use fewmul_ir::{
    DType, NodeId, Op, TypedGraph,
    ops::{Reduce, Statistic},
};
use fewmul_macros::simd;

use crate::isa::{Floats, Simd};

/// The pixels that are summed at a time, which are in the first-level cache after the first vector's pass. The
/// second level of sums also keeps the rounding error small.
const STRETCH: usize = 128;

/// Whether a node takes the mean over the two spatial axes of an fp32 feature map.
pub fn is_global_mean(graph: &TypedGraph, id: NodeId) -> bool {
    let Op::Reduce(own @ Reduce { statistic: Statistic::Mean, .. }) = &graph[id].op else {
        return false;
    };
    let reduced = graph.with_operands(&graph[id], |inputs| own.reduced(inputs));
    graph.ty(id).dtype == DType::F32 && reduced.is_ok_and(|axes| axes == [false, false, true, true])
}

/// Stores the sum of each channel over so many `pixels`, times `factor`.
///
/// # Safety
/// `from` must have those pixels, a `stride` apart, and each of them and `to` the channels.
#[simd]
pub unsafe fn sum_pixels<S: Simd>(
    simd: S,
    (from, stride): (*const f32, usize),
    pixels: usize,
    channels: usize,
    factor: f32,
    to: *mut f32,
) {
    const SUMS: usize = 4;
    for first in (0..pixels).step_by(STRETCH) {
        let (from, count) = (from.wrapping_add(first * stride), STRETCH.min(pixels - first));
        macro_rules! vector {
            ($channel:expr, $lanes:expr) => {
                // SAFETY: the pixels and `to` have these lanes.
                unsafe {
                    let mut sums = [simd.splat(0.0); SUMS];
                    for pixel in (0..count - count % SUMS).step_by(SUMS) {
                        for (i, sum) in sums.iter_mut().enumerate() {
                            *sum +=
                                simd.load_up_to(from.add((pixel + i) * stride + $channel), $lanes);
                        }
                    }
                    for pixel in count - count % SUMS..count {
                        sums[0] += simd.load_up_to(from.add(pixel * stride + $channel), $lanes);
                    }
                    let earlier = if first == 0 {
                        simd.splat(0.0)
                    } else {
                        simd.load_up_to(to.add($channel), $lanes)
                    };
                    let total = (sums[0] + sums[1] + (sums[2] + sums[3])).mul_add(factor, earlier);
                    simd.store_up_to(to.add($channel), $lanes, total);
                }
            };
        }
        let whole = channels - channels % S::LANES;
        for channel in (0..whole).step_by(S::LANES) {
            vector!(channel, S::LANES);
        }
        if whole < channels {
            vector!(whole, channels % S::LANES);
        }
    }
}
