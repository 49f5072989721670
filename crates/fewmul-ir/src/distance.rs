//! How far a result is from the expected one.

use crate::{DType, TensorView, Type};

/// The sums behind a relative L2 error.
#[derive(Clone, Debug, Default)]
pub struct Distance {
    difference: f64,
    norm: f64,
}

impl Distance {
    /// Adds one element. A NaN or an infinity agrees only with its like.
    #[inline]
    pub fn add(&mut self, found: f64, expected: f64) {
        if found.is_finite() && expected.is_finite() {
            self.difference += (found - expected).powi(2);
            self.norm += expected.powi(2);
        } else if found != expected && !(found.is_nan() && expected.is_nan()) {
            self.add_mismatch();
        }
    }

    /// Adds all the elements, or a mismatch if the types differ.
    pub fn add_tensors(&mut self, found: TensorView, expected: TensorView) {
        self.add_scaled(found, expected, |value| value);
    }

    /// Makes the error infinite.
    pub fn add_mismatch(&mut self) {
        self.difference = f64::INFINITY;
    }

    /// The distance over the norm of what was expected. It is never NaN, which `f64::max` and a
    /// comparison with a tolerance would both let pass.
    pub fn relative(&self) -> f64 {
        match self.difference {
            0.0 | f64::INFINITY => self.difference,
            difference => (difference / self.norm).sqrt(),
        }
    }

    fn add_scaled(&mut self, found: TensorView, expected: TensorView, scale: impl Fn(f64) -> f64) {
        if Type::from(found) != Type::from(expected) {
            return self.add_mismatch();
        }
        found.floats().zip(expected.floats()).for_each(|(a, b)| self.add(scale(a), scale(b)));
    }
}

/// The L2 distance from `expected` to `found`, relative to the norm of `expected`.
///
/// It is infinite if the types differ, or if NaNs or infinities are not in the same places. It is
/// never NaN.
pub fn relative_error(found: TensorView, expected: TensorView) -> f64 {
    let mut distance = Distance::default();
    if expected.dtype() == DType::F64 {
        // Only these squares can overflow or vanish. A power of two brings them near 1 exactly.
        let magnitudes = found.floats().chain(expected.floats()).map(f64::abs);
        let largest = magnitudes.filter(|value| value.is_finite()).fold(0.0, f64::max);
        let (_, exponent) = libm::frexp(largest);
        distance.add_scaled(found, expected, |value| libm::scalbn(value, -exponent));
    } else {
        distance.add_tensors(found, expected);
    }
    distance.relative()
}
