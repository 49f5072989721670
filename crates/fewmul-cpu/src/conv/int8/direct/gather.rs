//! Copies the windows of output pixels into rows of the GEMM.

use std::ops::Range;

use fewmul_macros::simd;

use super::phase::{Phase, Tap};
use crate::{
    isa::{Ints, LINE_BYTES, Simd},
    runtime::ByteSource,
};

/// Some rows of a phase, and where they go.
pub struct Gathering<'a> {
    pub phase: &'a Phase,
    pub rows: Range<usize>,
    pub source: ByteSource,
    /// The channels of a pixel that the rows take.
    pub channels: Range<usize>,
    pub zero_point: u8,
    pub target: *mut u8,
    /// The bytes from one row to the next. It leaves room for a vector after each.
    pub target_stride: usize,
    /// Gets the output pixel of each row.
    pub pixels: &'a mut [usize],
}

/// Gathers the rows, as numbers of `SIZE` bytes.
///
/// # Safety
/// The source must have the phase's input sizes and the channels, and the target room for the rows.
#[simd]
#[inline(never)]
pub unsafe fn gather<S: Simd, const SIZE: usize>(simd: S, job: Gathering) {
    let Gathering { phase, rows, source, channels, zero_point, target, target_stride, pixels } =
        job;
    let ([deep, down, across], len) = (&phase.sides, channels.len());
    let padding = match SIZE {
        2 => simd.splat16(zero_point.into()),
        _ => as_quads(simd, simd.splat8(zero_point)),
    };
    let copier = Copier::<S, SIZE> {
        simd,
        source,
        steps: [across.input_step * source.stride, target_stride],
        padding,
    };
    let has_runs = source.stride == len && across.taps.len() > 1;

    let (mut row, mut line, mut x) =
        (rows.start, rows.start / across.count, rows.start % across.count);
    while row < rows.end {
        let xs = x..across.count.min(x + rows.end - row);
        let (plane, y) = (line / down.count, line % down.count);
        let (image, z) = (plane / deep.count, plane % deep.count);
        let output_line = (image * deep.sizes[1] + deep.first + z * deep.step) * down.sizes[1]
            + down.first
            + y * down.step;
        for (pixel, x) in pixels[row - rows.start..].iter_mut().zip(xs.clone()) {
            *pixel = output_line * across.sizes[1] + across.first + x * across.step;
        }
        let within = |outer: &Range<usize>, inner: &Range<usize>| {
            let start = inner.start.clamp(outer.start, outer.end);
            start..inner.end.clamp(start, outer.end)
        };
        let unbroken = if has_runs { within(&xs, &phase.unbroken) } else { xs.end..xs.end };
        // A copy may spill into what follows it, so each row is written from its start to its end.
        let mut first = target.wrapping_add((row - rows.start) * target_stride);
        for z_tap in &deep.taps {
            for y_tap in &down.taps {
                let to = |x: usize, tap: usize| {
                    first.wrapping_add((x - xs.start) * target_stride + tap * len * SIZE)
                };
                let input_line =
                    (z_tap.inside.contains(&z) && y_tap.inside.contains(&y)).then(|| {
                        (image * deep.sizes[0] + deep.input(z_tap, z)) * down.sizes[0]
                            + down.input(y_tap, y)
                    });
                // SAFETY: only taps that are inside are read, and only the rows of `xs` are written.
                unsafe {
                    if let Some(input_line) = input_line {
                        let from = |x: usize, tap: &Tap| {
                            source
                                .pixel(input_line * across.sizes[0] + across.input(tap, x))
                                .add(channels.start)
                        };
                        if !unbroken.is_empty() {
                            let start = unbroken.start;
                            copier.copy(
                                from(start, &across.taps[0]),
                                to(start, 0),
                                across.taps.len() * len,
                                unbroken.len(),
                            );
                        }
                        for xs in [xs.start..unbroken.start, unbroken.end..xs.end] {
                            for (i, tap) in
                                across.taps.iter().enumerate().filter(|_| !xs.is_empty())
                            {
                                let inside = within(&xs, &tap.inside);
                                copier.pad(to(xs.start, i), len, inside.start - xs.start);
                                if !inside.is_empty() {
                                    copier.copy(
                                        from(inside.start, tap),
                                        to(inside.start, i),
                                        len,
                                        inside.len(),
                                    );
                                }
                                copier.pad(to(inside.end, i), len, xs.end - inside.end);
                            }
                        }
                    } else {
                        copier.pad(first, across.taps.len() * len, xs.len());
                    }
                }
                first = first.wrapping_add(across.taps.len() * len * SIZE);
            }
        }
        (row, line, x) = (row + xs.len(), line + 1, 0);
    }
}

/// Bytes as the ISA's dot product takes them.
#[inline(always)]
fn as_quads<S: Simd>(simd: S, bytes: Ints<S>) -> Ints<S> {
    if S::HAS_SIGNED_QUADS { simd.xor(bytes, simd.splat8(128)) } else { bytes }
}

/// Writes one run into each of several rows. It may write up to a vector more.
struct Copier<S: Simd, const SIZE: usize> {
    simd: S,
    source: ByteSource,
    /// The bytes from one run to the next, in the source and in the target.
    steps: [usize; 2],
    padding: Ints<S>,
}

impl<S: Simd, const SIZE: usize> Copier<S, SIZE> {
    /// The inputs that make one vector.
    const CHUNK: usize = S::BYTES / SIZE;

    /// # Safety
    /// `from` must be readable, and `to` writable, for a chunk.
    #[inline(always)]
    unsafe fn chunk(&self, from: *const u8, to: *mut u8) {
        let simd = self.simd;
        // SAFETY: both are accessible for a chunk.
        unsafe {
            simd.store_ints(
                to,
                if SIZE == 2 {
                    simd.load_u8_as_16(from)
                } else {
                    as_quads(simd, simd.load_ints(from))
                },
            )
        };
    }

    /// # Safety
    /// The source and the target must have `count` runs of `len` inputs, and `count` must not be 0.
    #[inline(always)]
    unsafe fn copy(&self, mut from: *const u8, mut to: *mut u8, len: usize, count: usize) {
        let [from_step, to_step] = self.steps;
        // SAFETY: a chunk lies within its run, or else the source has allowed it.
        unsafe {
            if len >= Self::CHUNK {
                // The last chunk ends with the run, and may overlap the one before it.
                let last = len - Self::CHUNK;
                for _ in 0..count {
                    let mut at = 0;
                    while at < last {
                        self.chunk(from.add(at), to.add(at * SIZE));
                        at = self.simd.opaque_index(at + Self::CHUNK);
                    }
                    self.chunk(from.add(last), to.add(last * SIZE));
                    (from, to) = (from.wrapping_add(from_step), to.wrapping_add(to_step));
                }
            } else {
                let mut spare = [0; LINE_BYTES];
                for _ in 0..count {
                    self.chunk(self.source.readable(from, len, Self::CHUNK, &mut spare), to);
                    (from, to) = (from.wrapping_add(from_step), to.wrapping_add(to_step));
                }
            }
        }
    }

    /// # Safety
    /// The target must have `count` runs of `len` inputs.
    #[inline(always)]
    unsafe fn pad(&self, to: *mut u8, len: usize, count: usize) {
        for run in 0..count {
            for at in (0..len * SIZE).step_by(S::BYTES) {
                // SAFETY: the vector starts within the run, and the row has room for one after it.
                unsafe { self.simd.store_ints(to.add(run * self.steps[1] + at), self.padding) };
            }
        }
    }
}
