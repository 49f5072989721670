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
        for numbers in numbers.chunks_mut(FACTORS.len()) {
            let state = self.0;
            for (number, factor) in numbers.iter_mut().zip(FACTORS) {
                // 2³¹ is 1 modulo the prime, which spares a division.
                let folded = ((state * factor) & MODULUS) + ((state * factor) >> 31);
                self.0 = folded.min(folded.wrapping_sub(MODULUS));
                *number = self.0 as i32 - 1;
            }
        }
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
                            // The points in the unit circle move to the front, without a branch.
                            let (points, mut kept) = (block.as_chunks_mut::<2>().0, 0);
                            for i in 0..points.len() {
                                let [x, y] = points[i].map(|own| 2.0 * own - 1.0);
                                points[kept] = [x, y];
                                kept += usize::from((x * x + y * y <= 1.0) & (x * x + y * y > 0.0));
                            }
                            for &[x, y] in &points[..kept] {
                                let square = x * x + y * y;
                                let factor = (-2.0 * square.ln() / square).sqrt();
                                values.extend([y, x].map(|own| own * factor * deviation + mean));
                            }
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
