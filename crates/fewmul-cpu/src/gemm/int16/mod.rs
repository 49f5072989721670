//! The GEMM of floats in 16-bit fixed point, on the integer micro-kernel.
//!
//! K is cut into blocks. Each block of a row of inputs, and of a filter, is scaled to a fixed L2 norm and
//! rounded. By the Cauchy-Schwarz inequality, no sum of products within a block is then larger than the product
//! of the two norms, which fits 32 bits. The blocks' sums are scaled back, and added in fp32.
//!
//! Rows are [quantised](quantize_rows) at run time, and [weights](Int16Panels) when they are packed. Both are
//! [balanced](balance) first.

mod balance;
mod rows;
mod source;
mod sweep;
mod weights;

pub use self::{
    balance::{Balance, find_balance},
    rows::{MOST_ROWS, Quantization, is_in_range, quantize_rows},
    sweep::{Destination, Int16Gemm, NO_ADDEND},
    weights::Int16Panels,
};
use super::{IntegerFormat, MAX_MR, Panels, Run, cost::multiply_cycles};
use crate::{
    cost::Machine,
    isa::{IntegerIsa, LINE, Registers},
};

/// The norm of a block of inputs. No element is larger than its block's norm, so each fits 16 bits without a
/// search for the largest.
const INPUT_NORM: f32 = 32_750.0;
/// The norm of a block of weights, unless the largest would then not fit 16 bits.
const WEIGHT_NORM: f32 = 65_500.0;
/// The most numbers in a block. Their errors grow as its square root.
pub const MAX_BLOCK: usize = 256;

const _: () = {
    // Rounding moves each number by up to a half, and a norm is computed to within this much.
    let slack = MAX_BLOCK.isqrt() as f32 / 2.0 + 2.0;
    assert!(INPUT_NORM + slack <= i16::MAX as f32);
    assert!((INPUT_NORM + slack) * (WEIGHT_NORM + slack) < i32::MAX as f32);
};

/// A weight's scale is stored times this, and an input's over it. So the scale of a tiny filter underflows no
/// sooner than its weights do.
const SCALE_SHIFT: f32 = 65_536.0;

/// What a layer needs to multiply in 16 bits.
#[derive(Clone)]
pub struct Int16 {
    pub isa: IntegerIsa,
    pub balance: Balance,
}

/// The relative L2 error of a product of uncorrelated rows and filters, in blocks of so many numbers.
pub fn expected_error(block: usize) -> f64 {
    let variance = |norm: f32| block as f64 / 12.0 / f64::from(norm).powi(2);
    (variance(INPUT_NORM) + variance(WEIGHT_NORM)).sqrt()
}

/// A stretch of K whose numbers share a scale. They lie in pairs, run after run.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub runs: Vec<Run>,
    pub pairs: usize,
    /// The lanes from one quantised row to the next. Whole vectors are stored, from the start of each run on.
    pub row_lanes: usize,
}

impl Block {
    pub fn new(runs: Vec<Run>, Registers { lanes, .. }: Registers) -> Self {
        let (mut length, mut stored) = (0, 0);
        for run in &runs {
            stored = stored.max(length + run.kc.next_multiple_of(2 * lanes));
            length += run.kc;
        }
        assert!(length <= MAX_BLOCK);
        Self {
            runs,
            pairs: length.div_ceil(2),
            row_lanes: stored.div_ceil(2).next_multiple_of(lanes),
        }
    }

    /// The lanes that it takes of a filter: its scale, and then its pairs.
    #[inline(always)]
    pub fn filter_lanes(&self) -> usize {
        1 + self.pairs
    }

    /// The lanes that it takes of so many quantised rows: their scales, and then the rows.
    #[inline(always)]
    pub fn matrix_lanes(&self, rows: usize) -> usize {
        self.row_at(rows, rows)
    }

    /// Where a row starts among so many.
    #[inline(always)]
    pub fn row_at(&self, row: usize, rows: usize) -> usize {
        rows.next_multiple_of(LINE) + row * self.row_lanes
    }
}

/// Seconds for one core to multiply `m` rows by every panel, in groups of `mc` rows. K has `k` numbers in so
/// many `blocks`.
pub fn gemm_seconds(
    (machine, isa): (&Machine, IntegerIsa),
    panels: Panels,
    (m, mc): (f64, usize),
    [k, blocks]: [f64; 2],
) -> f64 {
    /// Converting one accumulator, scaling it and adding it to the earlier blocks.
    const SCALING_CYCLES: f64 = 2.0;
    const SWEEP_CYCLES: f64 = 50.0;
    /// The wait for one vector of weights.
    const FETCH_CYCLES: f64 = 0.5;
    let vectors = (panels.padded() / machine.registers.lanes) as f64;
    let (mr, nr) = (mc as f64 / mc.div_ceil(MAX_MR) as f64, vectors / panels.count as f64);
    // With few accumulators, each waits for its loads or for its previous addition.
    let step = (mr * nr * multiply_cycles(IntegerFormat::pairs(isa))).max(5.0);
    let call = machine.constants.gemm_call_cycles / 2.0 + mr * nr * SCALING_CYCLES;
    // A group's first rows also set the sweep up, and wait for the weights.
    let start = SWEEP_CYCLES * blocks + FETCH_CYCLES * nr * k / 2.0;
    let each = (step * k / 2.0 + call * blocks) / mr + start / mc as f64;
    m * panels.count as f64 * each * machine.cycle()
}

/// Seconds for one core to quantise one row, which has `k` numbers in so many `runs` and `blocks`.
pub fn quantizing_seconds(machine: &Machine, [k, runs, blocks]: [f64; 3]) -> f64 {
    let vectors = runs * 2.0 * (k / runs / (2 * machine.registers.lanes) as f64).ceil();
    (2.5 * vectors + 8.0 * runs + 8.0 * blocks) * machine.cycle()
}
