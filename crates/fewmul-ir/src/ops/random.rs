//! Random numbers. A seed gives the numbers that ONNX Runtime draws from it on Linux, which come from
//! Park and Miller's minimal standard generator and Marsaglia's polar method.

use super::{Operands, Signature, between_plans, generate::sizes};
use crate::{Budget, DType, Fault, Tensor, TensorView, Type, interrupt::Throttle};

/// How random numbers are spread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    /// Evenly.
    Uniform {
        /// The least value.
        low: f32,
        /// The bound above all values.
        high: f32,
    },
    /// Normally.
    Normal {
        /// The mean.
        mean: f32,
        /// The standard deviation.
        deviation: f32,
    },
}

/// Floats of the first operand's type, in the shape that the second gives. Each run continues the
/// node's [`Generator`], so this runs between plans, whose results depend on their inputs alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Random {
    /// How the numbers are spread.
    pub distribution: Distribution,
    /// The model's seed, if it has one.
    pub seed: Option<f32>,
}

between_plans!(Random, |op| match op.distribution {
    Distribution::Uniform { .. } => Signature::new("RandomUniformLike", 2..=2),
    Distribution::Normal { .. } => Signature::new("RandomNormalLike", 2..=2),
});

/// The state of a [`Random`] node.
#[derive(Clone, Copy, Debug)]
pub struct Generator(u64);

const MODULUS: u64 = (1 << 31) - 1;

/// How many numbers are drawn at a time.
const BLOCK: usize = 512;

impl Generator {
    /// Starts from `seed`.
    pub fn new(seed: u32) -> Self {
        Self((u64::from(seed) % MODULUS).max(1))
    }

    /// Fills `numbers` with the next ones, which are below `MODULUS - 1`.
    fn fill(&mut self, numbers: &mut [i32]) {
        // Each of a few numbers comes from the same state, so that their products need not wait for each other.
        const FACTORS: [u64; 4] =
            [16807, 16807 * 16807, 16807u64.pow(3) % MODULUS, 16807u64.pow(4) % MODULUS];
        // 2³¹ is 1 modulo the prime, which spares a division.
        let times = |state: u64, factor: u64| {
            let folded = ((state * factor) & MODULUS) + ((state * factor) >> 31);
            folded.min(folded.wrapping_sub(MODULUS))
        };
        let ((groups, rest), mut state) = (numbers.as_chunks_mut(), self.0);
        for group in groups {
            let next = FACTORS.map(|factor| times(state, factor));
            (*group, state) = (next.map(|own| own as i32 - 1), next[FACTORS.len() - 1]);
        }
        for number in rest {
            state = times(state, FACTORS[0]);
            *number = state as i32 - 1;
        }
        self.0 = state;
    }

    /// Fills `fractions` with up to [`BLOCK`] numbers from 0 up to 1.
    fn fill_f32(&mut self, fractions: &mut [f32]) {
        let numbers = &mut [0; BLOCK][..fractions.len()];
        self.fill(numbers);
        for (fraction, &mut number) in fractions.iter_mut().zip(numbers) {
            *fraction = (number as f32 / (MODULUS - 1) as f32).min(1f32.next_down());
        }
    }

    /// As [`Self::fill_f32`]. One number has too few bits for each.
    fn fill_f64(&mut self, fractions: &mut [f64]) {
        let (numbers, range) = (&mut [0; 2 * BLOCK][..2 * fractions.len()], (MODULUS - 1) as f64);
        self.fill(numbers);
        for (fraction, &[low, high]) in fractions.iter_mut().zip(numbers.as_chunks().0) {
            *fraction = ((f64::from(low) + f64::from(high) * range) / (range * range))
                .min(1f64.next_down());
        }
    }
}

impl Random {
    /// Draws the node's result, which has to fit `budget`.
    pub fn draw(
        &self,
        operands: &[TensorView],
        generator: &mut Generator,
        budget: Budget,
    ) -> Result<Tensor, Fault> {
        let ty = Operands::with_values(operands, |inputs| {
            inputs.expect_float(0)?;
            Type::new(inputs.dtype(0), sizes(inputs, 1)?)
        })?;
        budget.allow(ty.bytes())?;
        let (count, mut throttle) = (ty.elements(), Throttle::default());
        macro_rules! draw {
            ($float:ty, $fill:ident) => {{
                let (mut values, mut block) =
                    (Vec::<$float>::with_capacity(count + 1), [0.0; BLOCK]);
                let (mut points, mut squares) = ([[0.0; 2]; BLOCK / 2], [<$float>::NAN; BLOCK / 2]);
                while values.len() < count {
                    throttle.count(BLOCK)?;
                    let missing = BLOCK.min(count - values.len());
                    match self.distribution {
                        Distribution::Uniform { low, high } => {
                            let [low, high] = [low, high].map(<$float>::from);
                            generator.$fill(&mut block[..missing]);
                            values.extend(
                                block[..missing].iter().map(|own| own * (high - low) + low),
                            );
                        }
                        Distribution::Normal { mean, deviation } => {
                            let [mean, deviation] = [mean, deviation].map(<$float>::from);
                            let block = &mut block[..missing.next_multiple_of(2)];
                            generator.$fill(block);
                            // Each pass is short and has no branch, so that its steps overlap.
                            block.iter_mut().for_each(|own| *own = 2.0 * *own - 1.0);
                            let mut kept = 0;
                            for &[x, y] in block.as_chunks().0 {
                                let square = x * x + y * y;
                                (points[kept], squares[kept]) = ([y, x], square);
                                kept += usize::from((square <= 1.0) & (square > 0.0));
                            }
                            let logs = &mut block[..kept];
                            logs.iter_mut().zip(&squares).for_each(|(log, own)| *log = own.ln());
                            for ((point, log), square) in points.iter_mut().zip(logs).zip(&squares)
                            {
                                let factor = (-2.0 * *log / square).sqrt();
                                *point = point.map(|own| own * factor * deviation + mean);
                            }
                            values.extend_from_slice(points[..kept].as_flattened());
                        }
                    }
                }
                values.truncate(count);
                Tensor::new(&*ty.shape, values)?
            }};
        }
        Ok(match ty.dtype {
            DType::F64 => draw!(f64, fill_f64),
            dtype => draw!(f32, fill_f32).cast(dtype),
        })
    }
}
