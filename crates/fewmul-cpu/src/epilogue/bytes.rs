//! Element-wise operations on runs of bytes, for a layer's epilogue and for a pass of their own.

use fewmul_ir::ops::{Combination, OutputStage, QLinear};
use fewmul_macros::simd;

use crate::isa::{ByteTable, Ints, LINE_BYTES, Simd};

/// The bytes that go through a chain of operations together.
pub const RUN_BYTES: usize = 4096;

/// Room for a run. Operations work on whole vectors, and so on arbitrary bytes after a run's end.
#[repr(align(64))]
pub struct Run(pub [u8; RUN_BYTES + LINE_BYTES]);

/// An operation that replaces the running bytes.
#[derive(Clone, Debug)]
pub enum ByteOp {
    Table(Box<ByteTable>),
    Binary {
        combination: Combination,
        output_stage: OutputStage,
        /// Whether the running bytes are the second operand.
        swapped: bool,
    },
}

impl ByteOp {
    /// # Panics
    /// Unless `op` is element-wise.
    pub fn new(op: &QLinear, swapped: bool) -> Self {
        match *op {
            QLinear::Table(ref table) => Self::Table(Box::new(ByteTable::new(table))),
            QLinear::Binary(combination, output_stage) => {
                Self::Binary { combination, output_stage, swapped }
            }
            _ => panic!("{op:?} is not element-wise"),
        }
    }
}

/// Applies `op` to the first `len` bytes of `run`. A binary one takes its other operand from `other`.
#[simd]
pub fn apply<S: Simd>(simd: S, op: &ByteOp, run: &mut Run, other: &Run, len: usize) {
    let (len, to) = (len.next_multiple_of(S::BYTES), run.0.as_mut_ptr());
    assert!(len <= RUN_BYTES);
    let (combination, narrowing, [a, b]) = match op {
        ByteOp::Table(table) => {
            for at in (0..len).step_by(S::BYTES) {
                // SAFETY: the run has a whole vector from `at`.
                unsafe {
                    simd.store_ints(to.add(at), simd.look_up(table, simd.load_ints(to.add(at))))
                };
            }
            return;
        }
        &ByteOp::Binary { combination, output_stage, swapped } => {
            let (own, other) = (to.cast_const(), other.0.as_ptr());
            (
                combination,
                Narrowing::new(simd, output_stage),
                if swapped { [other, own] } else { [own, other] },
            )
        }
    };
    macro_rules! each {
        (|$a:ident, $b:ident| $steps:expr) => {
            for at in (0..len).step_by(S::BYTES) {
                let mut parts = [simd.splat32(0); 4];
                for (i, part) in parts.iter_mut().enumerate() {
                    let at = at + i * S::LANES;
                    // SAFETY: both runs have a whole vector from the first part on.
                    let load = |run: *const u8| unsafe { simd.load_u8_as_32(run.add(at)) };
                    let ($a, $b) = (simd.to_floats(load(a)), simd.to_floats(load(b)));
                    *part = simd.round($steps);
                }
                // SAFETY: the run has a whole vector from `at`.
                unsafe { simd.store_ints(to.add(at), narrowing.apply(simd, parts)) };
            }
        };
    }
    match combination {
        Combination::Sum { factors, constant } => {
            let (first, second, constant) =
                (simd.splat(factors[0]), simd.splat(factors[1]), simd.splat(constant));
            each!(|x, y| simd.fused_mul_add(x, first, simd.fused_mul_add(y, second, constant)));
        }
        // fp32 holds the product of two 9-bit numbers exactly.
        Combination::Product { zeros, factor } => {
            let (first, second, factor) =
                (simd.splat(zeros[0] as f32), simd.splat(zeros[1] as f32), simd.splat(factor));
            each!(|x, y| (x - first) * (y - second) * factor);
        }
    }
}

/// An [`OutputStage`] in vectors.
#[derive(Clone, Copy)]
pub struct Narrowing<S: Simd> {
    zero_point: Ints<S>,
    low: Ints<S>,
    high: Ints<S>,
}

impl<S: Simd> Narrowing<S> {
    #[inline(always)]
    pub fn new(simd: S, OutputStage { zero, low, high }: OutputStage) -> Self {
        Self {
            zero_point: simd.splat16(zero as i16),
            low: simd.splat8(low as u8),
            high: simd.splat8(high as u8),
        }
    }

    /// Makes one vector of bytes from four of rounded steps.
    #[inline(always)]
    pub fn apply(self, simd: S, steps: [Ints<S>; 4]) -> Ints<S> {
        simd.min_u8(simd.max_u8(simd.narrow(steps, self.zero_point), self.low), self.high)
    }
}

/// Copies a few bytes without a call, in pieces that may overlap each other.
///
/// # Safety
/// Both must be accessible for `len` bytes, and must not overlap.
#[inline(always)]
pub unsafe fn copy_bytes(to: *mut u8, from: *const u8, len: usize) {
    macro_rules! piece {
        ($size:literal, $at:expr) => {
            // SAFETY: each piece ends at `len` or before it.
            unsafe { to.add($at).copy_from_nonoverlapping(from.add($at), $size) }
        };
    }
    macro_rules! both_ends {
        ($size:literal) => {{
            piece!($size, 0);
            piece!($size, len - $size);
        }};
    }
    match len {
        16..=32 => both_ends!(16),
        33..=64 => both_ends!(32),
        65..=128 => both_ends!(64),
        // SAFETY: both are accessible for `len` bytes.
        129.. => unsafe { to.copy_from_nonoverlapping(from, len) },
        8.. => both_ends!(8),
        4.. => both_ends!(4),
        2.. => both_ends!(2),
        1 => piece!(1, 0),
        0 => {}
    }
}
