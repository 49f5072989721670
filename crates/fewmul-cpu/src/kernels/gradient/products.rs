//! Sums products over tiles at each point, transforms the sums back, and adds them to a bucket.

use std::mem::MaybeUninit;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::{Batch, Task, transforms::coefficients, with_points};
use crate::{
    buffer::LINE,
    kernels::{
        multiply::{Panel, row_blocks, with_block_size},
        simd::{Isa, Vector, prefetch},
        winograd::MOST_POINTS,
    },
};

/// Adds one item's channels and one panel's filters.
///
/// # Safety
/// `inputs` must hold the item's transformed inputs, and the scratch memory the panel's gradients.
#[simd]
#[inline(never)]
pub(super) unsafe fn add<S: Isa>(
    simd: S,
    task: &Task,
    batch: &Batch,
    item: usize,
    inputs: *const f32,
    panel: Panel,
) {
    let (layout, region) = (&task.layer.layout, batch.region);
    let ((piece, channels), [_, down, across]) = (task.item(region, item), layout.geometry.axes);
    let ([tall, wide], tables) =
        (region.sides.each_ref().map(|side| side.unit), coefficients(region));
    let (top, left) = (piece[1] * tall.taps, piece[2] * wide.taps);
    let (rows, columns) = (tall.taps.min(down.kernel - top), wide.taps.min(across.kernel - left));
    let (first_tap, tap_stride) =
        ((piece[0] * down.kernel + top) * across.kernel + left, layout.panels.padded());
    let (products, zero) = (task.scratch[2].at(0), simd.splat(0.0));
    let mut half = MaybeUninit::<[[Vector<S>; MOST_POINTS]; MOST_POINTS]>::uninit();
    let half = half.as_mut_ptr().cast::<Vector<S>>();
    for block in row_blocks(channels.len()) {
        let point_stride = block.len() * panel.width;
        let taps_of = |row: usize| {
            task.bucket
                .at(((channels.start + block.start + row) * layout.geometry.taps() + first_tap)
                    * tap_stride
                    + panel.start)
        };
        // SAFETY: the caller's promise. Each pass fills what the next one reads, and the taps exist.
        unsafe {
            with_block_size!(
                S,
                block.len(),
                panel.width / S::LANES,
                multiply(simd, batch, inputs.add(block.start), task.scratch[0].at(0), products)
            );
            for (row, at) in (0..block.len())
                .flat_map(|row| (0..panel.width).step_by(S::LANES).map(move |at| (row, at)))
            {
                let (from, to) = (products.add(row * panel.width + at), taps_of(row).add(at));
                with_points!(tall.points, M => for j in 0..wide.points {
                    let mut line = [zero; M];
                    for (i, value) in line.iter_mut().enumerate() {
                        *value = simd.load(from.add((j * M + i) * point_stride));
                    }
                    tables[0].collect::<S, M>(line, rows, #[inline(always)] |i, value| half.add(i * MOST_POINTS + j).write(value));
                });
                with_points!(wide.points, N => for i in 0..rows {
                    let line = half.add(i * MOST_POINTS).cast::<[Vector<S>; N]>().read();
                    tables[1].collect::<S, N>(line, columns, #[inline(always)] |j, value| {
                        let place = to.add((i * across.kernel + j) * tap_stride);
                        // The same tap of a channel in the next block.
                        prefetch(place.wrapping_add(block.len() * layout.geometry.taps() * tap_stride));
                        simd.store(place, if batch.is_first { value } else { value + simd.load(place) });
                    });
                });
            }
        }
    }
}

/// Stores `[point][channel][filter]` for `R` channels and `V` vectors of filters.
///
/// # Safety
/// The operands must be laid out as the batch has them, and `products` must have room.
#[simd]
#[inline(never)]
unsafe fn multiply<S: Isa, const R: usize, const V: usize>(
    simd: S,
    batch: &Batch,
    inputs: *const f32,
    gradients: *const f32,
    products: *mut f32,
) {
    let (tiles, strides) =
        (batch.tiles.len(), [LINE, V * S::LANES].map(|width| batch.point_stride(width)));
    for point in 0..batch.region.points() {
        let (mut sums, mut row) = ([[simd.splat(0.0); V]; R], [simd.splat(0.0); V]);
        // SAFETY: the caller's promise.
        unsafe {
            let (mut inputs, mut gradients) =
                (inputs.add(point * strides[0]), gradients.add(point * strides[1]));
            for _ in 0..tiles {
                for (v, vector) in row.iter_mut().enumerate() {
                    *vector = simd.load(gradients.add(v * S::LANES));
                }
                prefetch(inputs.wrapping_add(32 * LINE));
                for (channel, sums) in sums.iter_mut().enumerate() {
                    let input = simd.splat(*inputs.add(channel));
                    for (sum, &gradient) in sums.iter_mut().zip(&row) {
                        *sum = simd.settle(input.mul_add(gradient, *sum));
                    }
                }
                (inputs, gradients) =
                    (inputs.wrapping_add(LINE), gradients.wrapping_add(V * S::LANES));
            }
            for (i, &sum) in sums.as_flattened().iter().enumerate() {
                simd.store(products.add((point * R * V + i) * S::LANES), sum);
            }
        }
    }
}
