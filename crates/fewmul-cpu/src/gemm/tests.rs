//! Runs the GEMM's loops in a number format other than fp32.

use super::{micro_kernel::MicroKernel, *};
use crate::isa::{Isa, LINE, Simd, with_simd};

/// Pairs of 16-bit integers with 32-bit sums, as `pmaddwd` has them. A vector uses `S::LANES` entries.
struct Pairs;

impl MicroKernel for Pairs {
    type Input = [i16; 2];
    type Weight = [i16; 2];
    type Sum = i32;
    type Operand<S: Simd> = [[i16; 2]; LINE];
    type Accumulator<S: Simd> = [i32; LINE];

    fn zero<S: Simd>(_: S) -> [i32; LINE] {
        [0; LINE]
    }

    fn broadcast<S: Simd>(_: S, input: [i16; 2]) -> [[i16; 2]; LINE] {
        [input; LINE]
    }

    unsafe fn load_weights<S: Simd>(_: S, from: *const [i16; 2]) -> [[i16; 2]; LINE] {
        // SAFETY: `from` is readable for `S::LANES` weights.
        std::array::from_fn(|i| unsafe { *from.add(i % S::LANES) })
    }

    fn multiply_add<S: Simd>(
        _: S,
        x: Self::Operand<S>,
        w: Self::Operand<S>,
        sums: [i32; LINE],
    ) -> [i32; LINE] {
        std::array::from_fn(|i| sums[i] + dot(x[i], w[i]))
    }

    fn add<S: Simd>(a: [i32; LINE], b: [i32; LINE]) -> [i32; LINE] {
        std::array::from_fn(|i| a[i] + b[i])
    }

    unsafe fn load<S: Simd>(_: S, from: *const i32) -> [i32; LINE] {
        // SAFETY: `from` is readable for `S::LANES` sums.
        std::array::from_fn(|i| unsafe { *from.add(i % S::LANES) })
    }

    unsafe fn store<S: Simd>(_: S, to: *mut i32, sums: [i32; LINE]) {
        // SAFETY: `to` is writable for `S::LANES` sums.
        unsafe { to.copy_from_nonoverlapping(sums.as_ptr(), S::LANES) };
    }
}

fn dot(x: [i16; 2], w: [i16; 2]) -> i32 {
    (0..2).map(|i| i32::from(x[i]) * i32::from(w[i])).sum()
}

fn is_exact<S: Simd>(simd: S) -> bool {
    let (mr, kc, width) = (5, 11, 2 * S::LANES);
    let mut random = fastrand::Rng::with_seed(0);
    let [inputs, weights] = [mr * kc, kc * width]
        .map(|count| Vec::from_iter((0..count).map(|_| [(); 2].map(|()| random.i16(-9000..9000)))));
    let mut sums = vec![0; mr * width];
    let mut block = ScratchBlock::<Pairs> {
        inputs: inputs.as_ptr(),
        next_inputs: inputs.as_ptr(),
        input_stride: kc,
        weights: weights.as_ptr(),
        kc,
        sums: sums.as_mut_ptr(),
        sum_stride: width,
        lookahead: Lookahead::new(weights.as_ptr_range(), kc, width, 1),
    };
    // SAFETY: the three vectors have 5 rows of `kc`, `kc` rows of 2 vectors, and 5 rows of 2 vectors.
    unsafe { scratch_block::<Pairs, S, 5, 2>(simd, &mut block) };
    let expected = |i: usize| {
        (0..kc)
            .map(|k| dot(inputs[i / width * kc + k], weights[k * width + i % width]))
            .sum::<i32>()
    };
    sums.into_iter().eq((0..mr * width).map(expected))
}

#[test]
fn an_integer_micro_kernel_gives_exact_sums() {
    for isa in Isa::available() {
        assert!(with_simd!(isa, simd => is_exact(simd)), "{}", isa.name());
    }
}
