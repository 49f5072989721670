//! The micro-kernel of the paired GEMM, and the loops around it.

use std::ops::Range;

use fewmul_macros::simd;

use super::{BalancedRows, PAIRED_MR, QUAD};
use crate::{
    epilogue::OutputWriter,
    gemm::{Fp32, Lookahead, micro_kernel::step},
    isa::{Floats, LINE, Simd, Vector},
};

/// One panel times balanced rows, whose outputs are consecutive pixels.
pub struct PairedSweep<'a> {
    pub output: &'a OutputWriter,
    /// The panel's channels in the output, and their bias in whole vectors.
    pub channels: &'a Range<usize>,
    pub bias: *const f32,
    /// From the panel's first row to the end of the last panel.
    pub weights: Range<*const f32>,
    pub width: usize,
    pub inputs: &'a BalancedRows,
    /// The rows to multiply, and the pixel of row 0.
    pub rows: Range<usize>,
    pub first_pixel: usize,
    /// Room for a row of sums for each of the inputs, if there are several slices.
    pub partial: *mut f32,
}

/// How far a sweep has come.
struct Cursor {
    slice: usize,
    /// The row that the slice's sums start from, which its weights follow.
    weights: *const f32,
    row: usize,
    lookahead: Lookahead,
}

/// Computes the sweep's outputs, and stores them.
///
/// # Safety
/// Its rows must be balanced for its panel, and none an outlier. Its pixels and channels must be this task's.
#[inline(always)]
pub unsafe fn multiply_rows<S: Simd>(simd: S, sweep: &PairedSweep) {
    let (rows, slices, width) = (&sweep.rows, sweep.inputs.slices, sweep.width);
    // The first rows may share a block with an outlier.
    let head = (rows.start.next_multiple_of(PAIRED_MR) - rows.start).min(rows.len());
    let rest = rows.len() - head;
    let heights = [(head, 1), (PAIRED_MR, rest / PAIRED_MR), (rest % PAIRED_MR, 1)];
    let mut weights = sweep.weights.start.wrapping_add(width);
    for slice in 0..slices.count {
        let kc = slices.get(slice).len();
        let next = weights.wrapping_add((1 + kc) * width);
        let lookahead =
            Lookahead::new(next..sweep.weights.end, kc, width, rows.len().div_ceil(PAIRED_MR));
        let cursor = &mut Cursor { slice, weights, row: rows.start, lookahead };
        for (mr, count) in heights.into_iter().filter(|&(mr, count)| mr * count > 0) {
            macro_rules! with_nr {
                ($mr:literal) => {
                    match width / S::LANES {
                        1 => blocks::<S, $mr, 1>(simd, sweep, cursor, count),
                        2 => blocks::<S, $mr, 2>(simd, sweep, cursor, count),
                        3 if const { S::MAX_NR >= 3 } => {
                            blocks::<S, $mr, 3>(simd, sweep, cursor, count)
                        }
                        4 if const { S::MAX_NR >= 4 } => {
                            blocks::<S, $mr, 4>(simd, sweep, cursor, count)
                        }
                        _ => unreachable!("the panels were cut for another ISA"),
                    }
                };
            }
            // SAFETY: the blocks add up to the sweep's rows, and are as wide as its panel.
            unsafe {
                match mr {
                    4 => with_nr!(4),
                    3 => with_nr!(3),
                    2 => with_nr!(2),
                    _ => with_nr!(1),
                }
            }
        }
        weights = next;
    }
}

/// Passes the cursor's slice over the next `count` blocks.
///
/// # Safety
/// As for [`multiply_rows`]. The sweep must have that many blocks of `MR` rows left, and a panel of `NR` vectors.
/// Only whole blocks come several at a time.
#[simd]
#[inline(never)]
unsafe fn blocks<S: Simd, const MR: usize, const NR: usize>(
    simd: S,
    sweep: &PairedSweep,
    cursor: &mut Cursor,
    count: usize,
) {
    // Every instruction around the main loop takes a slot from it, so all is worked out beforehand.
    let (output, channels, inputs) = (*sweep.output, sweep.channels.clone(), *sweep.inputs);
    let Cursor { slice, weights, row, mut lookahead } = *cursor;
    let (kc, width, terms_stride) =
        (inputs.slices.get(slice).len(), NR * S::LANES, 1 + inputs.slices.count);
    let (is_first, is_last) = (slice == 0, slice + 1 == inputs.slices.count);
    let (of_filters, bias, block_floats) =
        (sweep.weights.start, sweep.bias, PAIRED_MR * kc.next_multiple_of(LINE));
    let (mut rows, mut terms) = (inputs.at(slice, row), inputs.terms_of(row));
    let (mut partial, mut output) = (
        sweep.partial.wrapping_add(row * width),
        output.shifted(sweep.first_pixel + row, channels.start),
    );
    let channels = &(0..channels.len());
    for _ in 0..count {
        // SAFETY: the rows, their terms, the partial sums and the output have this block. The bias and each row of
        // the panel are `NR` vectors.
        unsafe {
            let mut sums = [[simd.splat(0.0); NR]; MR];
            for (row, sums) in sums.iter_mut().enumerate() {
                let start = *terms.add(row * terms_stride + 1 + slice);
                for (v, sum) in sums.iter_mut().enumerate() {
                    *sum = simd.load(weights.add(v * S::LANES)) + start;
                }
            }
            if is_last {
                output.prefetch_block::<S, MR, NR>(|row| row, 0);
            }
            accumulate(simd, &mut sums, rows, weights.add(width), kc, &mut lookahead);
            if !is_first {
                for (i, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                    *sum += simd.load(partial.add(i * S::LANES));
                }
            }
            if is_last {
                for (row, sums) in sums.iter_mut().enumerate() {
                    let scale = *terms.add(row * terms_stride);
                    for (v, sum) in sums.iter_mut().enumerate() {
                        let [factor, bias] = [
                            simd.load(of_filters.add(v * S::LANES)),
                            simd.load(bias.add(v * S::LANES)),
                        ];
                        *sum = (*sum * scale).mul_add(factor, bias);
                    }
                }
                output.emit_block(simd, &mut sums, MR, |row| row, channels);
                output = output.shifted(MR, 0);
            } else {
                for (i, &sum) in sums.as_flattened().iter().enumerate() {
                    simd.store(partial.add(i * S::LANES), sum);
                }
            }
        }
        (rows, terms) = (rows.wrapping_add(block_floats), terms.wrapping_add(MR * terms_stride));
        partial = partial.wrapping_add(MR * width);
    }
    (cursor.row, cursor.lookahead) = (row + count * MR, lookahead);
}

/// Adds the products of `MR` rows and a panel, both `kc` long, and each pair's two terms besides.
///
/// # Safety
/// `inputs` must be balanced rows of one block, with `kc` floats in whole quads, and `weights` must have
/// `kc * NR` vectors.
#[inline(always)]
unsafe fn accumulate<S: Simd, const MR: usize, const NR: usize>(
    simd: S,
    sums: &mut [[Vector<S>; NR]; MR],
    mut inputs: *const f32,
    mut weights: *const f32,
    kc: usize,
    lookahead: &mut Lookahead,
) {
    let (mut ahead, width) = (*lookahead, NR * S::LANES);
    // A block of few sums would wait for them, so each step of a quad then has its own.
    let (mut others, is_small) =
        ([[[simd.splat(0.0); NR]; MR]; 2], const { MR < PAIRED_MR && MR * NR <= 4 });
    macro_rules! quads {
        ($($i:expr),*) => {$(
            ahead.fetch((QUAD * width).div_ceil(PAIRED_MR * LINE));
            // SAFETY: this quad is below `kc`, for which the rows and the weights are readable.
            unsafe {
                let rows = std::array::from_fn(|row| inputs.add(row * LINE));
                let (k, weights) = ($i * QUAD, weights.add($i * QUAD * width));
                pair(simd, sums, rows, k, weights);
                for (i, own) in (2..QUAD).zip(&mut others) {
                    let sums = if is_small { own } else { &mut *sums };
                    step::<Fp32, S, MR, NR>(simd, sums, rows, k + i, weights.add(i * width));
                }
            }
        )*};
    }
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut))]
    let mut lines = kc / LINE;
    #[cfg(target_arch = "x86_64")]
    if const { S::LANES == 8 && MR == PAIRED_MR && NR == 2 } && lines > 0 {
        // SAFETY: only AVX2 has eight lanes, and its vectors are only their floats. The rows and the weights have
        // so many lines.
        unsafe {
            let sums = &mut *std::ptr::from_mut(sums).cast();
            super::avx2::accumulate_lines(sums, inputs, weights, lines, &mut ahead);
        }
        inputs = inputs.wrapping_add(lines * PAIRED_MR * LINE);
        (weights, lines) = (weights.wrapping_add(lines * LINE * width), 0);
    }
    for _ in 0..lines {
        quads!(0, 1, 2, 3);
        inputs = simd.opaque_address(inputs.wrapping_add(PAIRED_MR * LINE));
        weights = simd.opaque_address(weights.wrapping_add(LINE * width));
    }
    for i in 0..kc % LINE / QUAD {
        quads!(i);
    }
    for (i, sum) in sums.as_flattened_mut().iter_mut().enumerate().filter(|_| is_small) {
        *sum += others[0].as_flattened()[i] + others[1].as_flattened()[i];
    }
    *lookahead = ahead;
}

/// Adds `(a0 + b1) * (a1 + b0)` for elements `k` and `k + 1` of each row, and two rows of a panel.
///
/// # Safety
/// Each row must be readable there, and `weights` for `2 * NR` vectors.
#[inline(always)]
unsafe fn pair<S: Simd, const MR: usize, const NR: usize>(
    simd: S,
    sums: &mut [[Vector<S>; NR]; MR],
    rows: [*const f32; MR],
    k: usize,
    weights: *const f32,
) {
    // SAFETY: the rows and the weights are readable there.
    unsafe {
        let mut b = [[simd.splat(0.0); NR]; 2];
        for (i, vector) in b.as_flattened_mut().iter_mut().enumerate() {
            *vector = simd.load(weights.add(i * S::LANES));
        }
        for (row, sums) in rows.into_iter().zip(sums) {
            let a = [simd.splat(*row.add(k)), simd.splat(*row.add(k + 1))];
            for (v, sum) in sums.iter_mut().enumerate() {
                *sum = simd.fence((a[0] + b[1][v]).mul_add(a[1] + b[0][v], *sum));
            }
        }
    }
}
