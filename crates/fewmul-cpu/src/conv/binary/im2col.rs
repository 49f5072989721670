//! Copies windows into rows. On bits that is a small part of the work, and keeps the GEMM simple.

#![allow(unsafe_code)]

use std::ops::Range;

use fewmul_compiler::geometry::{Geometry, windows_with};
use fewmul_macros::simd;

use crate::{isa::Simd, runtime::Address};

/// A plane of bits.
#[derive(Clone, Copy)]
pub struct BitPlane<'a> {
    pub geometry: &'a Geometry,
    pub start: Address<u32>,
    /// The words of a pixel.
    pub width: usize,
}

impl BitPlane<'_> {
    /// The part of the feature map that holds all that the windows of `pixels` read.
    pub fn reach(&self, pixels: &Range<usize>) -> Range<usize> {
        let [deep, down, across] = self.geometry.axes;
        let [first, last] = [pixels.start, pixels.end - 1].map(|pixel| pixel / across.windows);
        let (per_image, image_rows) = (deep.windows * down.windows, deep.size * down.size);
        let row = |output: usize, tap: usize| {
            down.position(output % per_image, tap).clamp(0, down.size as isize - 1) as usize
        };
        // With three axes, whole images will do.
        let [top, bottom] = if image_rows == down.size && per_image == down.windows {
            [row(first, 0), row(last, down.kernel - 1)]
        } else {
            [0, image_rows - 1]
        };
        let length = across.size * self.width;
        (first / per_image * image_rows + top) * length
            ..(last / per_image * image_rows + bottom + 1) * length
    }
}

/// Stores the window of each of `pixels`, with zeros in the padding, and lists the rows and the taps where
/// that is. If a row's length is odd, a zero follows it.
///
/// # Safety
/// `input` must be readable. Each row must have room for a window, and for one more vector.
#[simd]
#[inline(never)]
pub unsafe fn im2col<S: Simd>(
    simd: S,
    input: BitPlane,
    pixels: Range<usize>,
    to: *mut u32,
    stride: usize,
    outside: &mut Vec<[usize; 2]>,
) {
    let ([deep, down, across], width) = (input.geometry.axes, input.width);
    let whole = match across.dilation {
        1 => windows_with(&across, 0).start..windows_with(&across, across.kernel - 1).end,
        _ => 0..0,
    };
    let (run, step) = (across.kernel * width, across.stride * width);
    outside.clear();
    for row in pixels.start / across.windows..pixels.end.div_ceil(across.windows) {
        let (plane, first) = (row / down.windows, row * across.windows);
        let (image, window) = (plane / deep.windows, [plane % deep.windows, row % down.windows]);
        let (start, end) =
            (pixels.start.saturating_sub(first), across.windows.min(pixels.end - first));
        for (i, j) in (0..deep.kernel).flat_map(|i| (0..down.kernel).map(move |j| (i, j))) {
            let source = deep.inside(window[0], i).zip(down.inside(window[1], j));
            let row_at = |(z, y)| ((image * deep.size + z) * down.size + y) * across.size * width;
            let source = source.map(|at| input.start.at(row_at(at)).cast_const());
            let (tap, number) =
                ((i * down.kernel + j) * across.kernel, |x: usize| first + x - pixels.start);
            let inner = match source {
                Some(_) => {
                    whole.start.clamp(start, end)..whole.end.max(whole.start).clamp(start, end)
                }
                None => start..start,
            };
            // SAFETY: only taps inside the plane are read, and each row has room for a spare vector. Whole
            // vectors are stored, in order, so what one spills is overwritten by the next, or is the zeros
            // after the row.
            unsafe {
                if let Some(source) = source.filter(|_| !inner.is_empty()) {
                    let from = source.add(across.position(inner.start, 0) as usize * width);
                    let to = to.add(number(inner.start) * stride + tap * width);
                    for at in (0..run.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                        for x in 0..inner.len() {
                            let (from, to) = (from.add(x * step + at), to.add(x * stride + at));
                            copy_words(simd, from, to, run - at);
                        }
                    }
                }
                for x in (start..inner.start).chain(inner.end..end) {
                    for k in 0..across.kernel {
                        let column = across.inside(x, k);
                        let from = source.zip(column).map(|(source, x)| source.add(x * width));
                        outside.extend(from.is_none().then(|| [number(x), tap + k]));
                        for at in (0..width.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                            let to = to.add(number(x) * stride + (tap + k) * width + at);
                            match from {
                                Some(from) => copy_words(simd, from.add(at), to, width - at),
                                None => to.write_bytes(0, S::LANES),
                            }
                        }
                    }
                }
            }
        }
    }
}

/// Stores a whole vector: the `available` words at `from` or as many as fit, and zeros after them.
///
/// # Safety
/// `from` must be readable for those words, and `to` writable for a vector.
#[inline(always)]
unsafe fn copy_words<S: Simd>(simd: S, from: *const u32, to: *mut u32, available: usize) {
    // SAFETY: both ranges are valid, and a vector's loads and stores keep any pattern of bits.
    unsafe { simd.store(to.cast(), simd.load_up_to(from.cast(), available)) };
}
