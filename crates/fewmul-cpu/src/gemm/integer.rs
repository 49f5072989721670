//! The GEMM on 8-bit and 16-bit integers, with exact 32-bit sums.
//!
//! Its operands and its sums all lie in scratch memory or in packed weights, so it has no epilogue of its own.

use std::ops::Range;

use fewmul_macros::simd;

use super::micro_kernel::{MicroKernel, block_heights, spaced_rows, step, with_block_size};
use crate::isa::{IntegerIsa, Ints, LINE_BYTES, Simd, prefetch};

/// Two 16-bit or four 8-bit neighbours along K.
pub type Lane = i32;

/// Pairs of 16-bit numbers. If `FUSED`, it needs the ISA's dot products.
pub struct Pairs<const FUSED: bool>;
/// Four unsigned inputs by four signed weights. It needs the ISA's dot products.
pub struct Quads;

/// The parts of a [`MicroKernel`] that all integer formats share.
macro_rules! on_integer_lanes {
    () => {
        type Input = Lane;
        type Weight = Lane;
        type Sum = i32;
        type Operand<S: Simd> = Ints<S>;
        type Accumulator<S: Simd> = Ints<S>;

        #[inline(always)]
        fn zero<S: Simd>(simd: S) -> Ints<S> {
            simd.splat32(0)
        }

        #[inline(always)]
        unsafe fn load_weights<S: Simd>(simd: S, from: *const Lane) -> Ints<S> {
            // SAFETY: the trait requires `from` to be readable for a vector.
            unsafe { simd.load_ints(from) }
        }

        #[inline(always)]
        fn add<S: Simd>(simd: S, a: Ints<S>, b: Ints<S>) -> Ints<S> {
            simd.add32(a, b)
        }

        #[inline(always)]
        unsafe fn load<S: Simd>(simd: S, from: *const i32) -> Ints<S> {
            // SAFETY: the trait requires `from` to be readable for a vector.
            unsafe { simd.load_ints(from) }
        }

        #[inline(always)]
        unsafe fn store<S: Simd>(simd: S, to: *mut i32, accumulator: Ints<S>) {
            // SAFETY: the trait requires `to` to be writable for a vector.
            unsafe { simd.store_ints(to, accumulator) }
        }
    };
}

impl<const FUSED: bool> MicroKernel for Pairs<FUSED> {
    on_integer_lanes!();

    const HAS_SPARE_LOADS: bool = true;

    #[inline(always)]
    fn broadcast<S: Simd>(simd: S, input: Lane) -> Ints<S> {
        simd.arrange_pairs(simd.splat32(input))
    }

    #[inline(always)]
    unsafe fn multiply_add<S: Simd>(simd: S, x: Ints<S>, w: Ints<S>, sums: Ints<S>) -> Ints<S> {
        // SAFETY: the trait requires the machine to have this format's instructions.
        if FUSED { unsafe { simd.dot_pairs_fused(sums, x, w) } } else { simd.dot_pairs(sums, x, w) }
    }

    #[inline(always)]
    unsafe fn multiply_add_row<S: Simd, const NR: usize>(
        simd: S,
        x: Ints<S>,
        w: &[Ints<S>; NR],
        row: &mut [Ints<S>; NR],
    ) {
        if !FUSED && NR == 2 {
            [row[0], row[NR - 1]] =
                simd.dot_pairs_twice([row[0], row[NR - 1]], x, [w[0], w[NR - 1]]);
            return;
        }
        for (sums, &w) in row.iter_mut().zip(w) {
            // SAFETY: the trait requires the machine to have this format's instructions.
            *sums = unsafe { Self::multiply_add(simd, x, w, *sums) };
        }
    }
}

impl MicroKernel for Quads {
    on_integer_lanes!();

    #[inline(always)]
    fn broadcast<S: Simd>(simd: S, input: Lane) -> Ints<S> {
        simd.splat32(input)
    }

    #[inline(always)]
    unsafe fn multiply_add<S: Simd>(simd: S, x: Ints<S>, w: Ints<S>, sums: Ints<S>) -> Ints<S> {
        // SAFETY: the trait requires the machine to have this format's instructions.
        unsafe { simd.dot_quads(sums, x, w) }
    }
}

/// A [`MicroKernel`] whose vectors are the ISA's integers.
pub trait IntegerKernel<S: Simd>:
    MicroKernel<Input = Lane, Weight = Lane, Sum = i32, Operand<S> = Ints<S>, Accumulator<S> = Ints<S>>
{
}

impl<S: Simd, const FUSED: bool> IntegerKernel<S> for Pairs<FUSED> {}
impl<S: Simd> IntegerKernel<S> for Quads {}

/// An ISA, and what a lane holds. It proves that the machine has the instructions for that.
#[derive(Clone, Copy, Debug)]
pub struct IntegerFormat {
    isa: IntegerIsa,
    is_quads: bool,
}

impl IntegerFormat {
    /// For operands that need 16 bits.
    pub fn pairs(isa: IntegerIsa) -> Self {
        Self { isa, is_quads: false }
    }

    /// The fastest for operands that fit 8 bits.
    pub fn for_bytes(isa: IntegerIsa) -> Self {
        Self { isa, is_quads: isa.has_dot_products() }
    }

    pub fn isa(self) -> IntegerIsa {
        self.isa
    }

    pub fn is_quads(self) -> bool {
        self.is_quads
    }

    /// What is taken off each input before it is multiplied.
    pub fn input_shift<S: Simd>(self) -> i32 {
        if self.is_quads && S::HAS_SIGNED_QUADS { 128 } else { 0 }
    }

    /// The numbers in a lane.
    pub fn per_lane(self) -> usize {
        if self.is_quads { 4 } else { 2 }
    }
}

/// Evaluates `$body` with `$M` standing for the [`IntegerKernel`] of an [`IntegerFormat`].
macro_rules! with_integer_kernel {
    ($format:expr, $M:ident => $body:expr) => {
        if $format.is_quads() {
            type $M = $crate::gemm::Quads;
            $body
        } else if $format.isa().has_dot_products() {
            type $M = $crate::gemm::Pairs<true>;
            $body
        } else {
            type $M = $crate::gemm::Pairs<false>;
            $body
        }
    };
}
pub(crate) use with_integer_kernel;

/// Fetches the weights that come next, a few cache lines before each block. At batch 1 they come from main
/// memory.
#[derive(Clone, Debug)]
pub struct WeightPrefetch {
    left: Range<*const u8>,
    lines: usize,
}

impl WeightPrefetch {
    /// More at once would wait for each other.
    const MOST_LINES: usize = 32;

    /// Spreads the first `bytes` of `left` over so many `blocks`.
    #[inline(always)]
    pub fn new(left: Range<*const u8>, bytes: usize, blocks: usize) -> Self {
        let lines = bytes.div_ceil(LINE_BYTES * blocks).min(Self::MOST_LINES);
        Self { left: left.start..left.end.min(left.start.wrapping_add(bytes)), lines }
    }

    #[inline(always)]
    fn advance(&mut self) {
        let end = self.left.end.min(self.left.start.wrapping_add(self.lines * LINE_BYTES));
        while self.left.start < end {
            prefetch(self.left.start);
            self.left.start = self.left.start.wrapping_add(LINE_BYTES);
        }
    }
}

/// The product of some rows and one panel. Strides count lanes.
#[derive(Clone, Copy)]
pub struct IntegerGemm {
    pub inputs: *const Lane,
    pub input_stride: usize,
    pub rows: usize,
    /// `kc` rows of `vectors`, without gaps. Pairs are arranged for the ISA.
    pub weights: *const Lane,
    pub kc: usize,
    pub vectors: usize,
    pub sums: *mut i32,
    pub sum_stride: usize,
    /// Whether the products are added to the sums, which are otherwise replaced.
    pub accumulates: bool,
}

impl IntegerGemm {
    /// # Safety
    /// `simd` must be the format's ISA, and `vectors` at most its `MAX_NR`. The three matrices must be
    /// accessible, and the sums this task's.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(
        mut self,
        simd: S,
        format: IntegerFormat,
        ahead: &mut WeightPrefetch,
    ) {
        for (mr, count) in block_heights(self.rows) {
            if count > 0 {
                // SAFETY: the format proves its instructions, and the blocks add up to the rows.
                with_integer_kernel!(format, M => unsafe {
                    with_block_size!(S, mr, self.vectors, next_blocks[M](simd, &mut self, count, ahead))
                });
            }
        }
    }
}

/// Computes `count` blocks, and moves `gemm` past them.
///
/// # Safety
/// As for [`IntegerGemm::run`], with so many blocks of `MR` rows left, and a panel of `NR` vectors.
#[simd]
#[inline(never)]
unsafe fn next_blocks<M: IntegerKernel<S>, S: Simd, const MR: usize, const NR: usize>(
    simd: S,
    gemm: &mut IntegerGemm,
    count: usize,
    ahead: &mut WeightPrefetch,
) {
    const UNROLL: usize = 4;
    let IntegerGemm { input_stride, kc, sum_stride, accumulates, .. } = *gemm;
    for _ in 0..count {
        ahead.advance();
        let sum = |row: usize, v: usize| gemm.sums.wrapping_add(row * sum_stride + v * S::LANES);
        let mut accumulators = [[M::zero(simd); NR]; MR];
        let rows = spaced_rows::<_, S, MR>(simd, gemm.inputs, input_stride);
        let (mut weights, mut k) = (gemm.weights, 0);
        // SAFETY: the block lies within the three matrices, and every step is below `kc`.
        unsafe {
            if accumulates {
                for (row, own) in accumulators.iter_mut().enumerate() {
                    for (v, accumulator) in own.iter_mut().enumerate() {
                        *accumulator = M::load(simd, sum(row, v));
                    }
                }
            }
            for _ in 0..kc / UNROLL {
                // Written out, since the compiler does not always unroll a loop of these.
                macro_rules! steps {
                    ($($i:literal)*) => {
                        const { assert!([$($i),*].len() == UNROLL) };
                        $(step::<M, S, MR, NR>(simd, &mut accumulators, rows, k + $i, weights.add($i * NR * S::LANES));)*
                    };
                }
                steps!(0 1 2 3);
                (weights, k) = (weights.add(UNROLL * NR * S::LANES), simd.opaque_index(k + UNROLL));
            }
            while k < kc {
                step::<M, S, MR, NR>(simd, &mut accumulators, rows, k, weights);
                (weights, k) = (weights.add(NR * S::LANES), simd.opaque_index(k + 1));
            }
            for (row, own) in accumulators.iter().enumerate() {
                for (v, &accumulator) in own.iter().enumerate() {
                    M::store(simd, sum(row, v), accumulator);
                }
            }
        }
        gemm.inputs = gemm.inputs.wrapping_add(MR * input_stride);
        gemm.sums = gemm.sums.wrapping_add(MR * sum_stride);
    }
}
