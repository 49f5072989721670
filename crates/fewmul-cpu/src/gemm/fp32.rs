//! The GEMM's instructions and epilogue for fp32.

use std::ops::Range;

use super::micro_kernel::{BlockOutput, MicroKernel};
use crate::{
    epilogue::OutputWriter,
    isa::{Floats, Simd, Vector},
};

/// Single precision, with fused multiply-adds where the ISA has them.
pub struct Fp32;

impl MicroKernel for Fp32 {
    type Input = f32;
    type Weight = f32;
    type Sum = f32;
    type Operand<S: Simd> = Vector<S>;
    type Accumulator<S: Simd> = Vector<S>;

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> Vector<S> {
        simd.splat(0.0)
    }

    #[inline(always)]
    fn broadcast<S: Simd>(simd: S, input: f32) -> Vector<S> {
        simd.splat(input)
    }

    #[inline(always)]
    unsafe fn load_weights<S: Simd>(simd: S, from: *const f32) -> Vector<S> {
        // SAFETY: the trait requires `from` to be readable for a vector.
        unsafe { simd.load(from) }
    }

    #[inline(always)]
    unsafe fn multiply_add<S: Simd>(
        simd: S,
        x: Vector<S>,
        w: Vector<S>,
        sum: Vector<S>,
    ) -> Vector<S> {
        simd.fence(x.mul_add(w, sum))
    }

    #[inline(always)]
    fn add<S: Simd>(_: S, a: Vector<S>, b: Vector<S>) -> Vector<S> {
        a + b
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const f32) -> Vector<S> {
        // SAFETY: the trait requires `from` to be readable for a vector.
        unsafe { simd.load(from) }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(simd: S, to: *mut f32, accumulator: Vector<S>) {
        // SAFETY: the trait requires `to` to be writable for a vector.
        unsafe { simd.store(to, accumulator) }
    }
}

impl BlockOutput<Fp32> for OutputWriter {
    #[inline(always)]
    fn prefetch<S: Simd, const MR: usize, const NR: usize>(
        &self,
        pixel: impl Fn(usize) -> usize,
        channel: usize,
    ) {
        self.prefetch_block::<S, MR, NR>(pixel, channel);
    }

    #[inline(always)]
    unsafe fn store<S: Simd, const MR: usize, const NR: usize>(
        &self,
        simd: S,
        accumulators: &mut [[Vector<S>; NR]; MR],
        pixel: impl Fn(usize) -> usize,
        channels: &Range<usize>,
    ) {
        // SAFETY: the trait requires the pixels and the channels to lie in the output, and to be this task's.
        unsafe { self.emit_block(simd, accumulators, MR, pixel, channels) }
    }

    #[inline(always)]
    fn has_second_pass(&self) -> bool {
        self.has_costly_activation()
    }

    #[inline(always)]
    unsafe fn second_pass<S: Simd>(&self, simd: S, pixels: Range<usize>, channels: Range<usize>) {
        // SAFETY: the trait requires this task to have stored those values.
        unsafe { self.activate_stored(simd, pixels.start, 1, pixels.len(), channels) }
    }
}
