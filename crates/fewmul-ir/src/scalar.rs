//! The numbers that the reference interpreter computes on.

use std::cmp::Ordering;

/// An element of any type, wide enough to hold it exactly. The reference computes on these, so that
/// each operator is written once for all types. A bool is the integer 0 or 1.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    /// Any float.
    Float(f64),
    /// Any integer.
    Integer(i128),
}

impl Scalar {
    /// The nearest float.
    #[inline]
    pub fn float(self) -> f64 {
        match self {
            Self::Float(x) => x,
            // The narrow conversion is much faster.
            Self::Integer(i) => i64::try_from(i).map_or_else(|_| i as f64, |i| i as f64),
        }
    }

    /// Rounds towards zero.
    #[inline]
    pub fn integer(self) -> i128 {
        match self {
            Self::Float(x) if x.abs() < i64::MAX as f64 => (x as i64).into(),
            Self::Float(x) => x as i128,
            Self::Integer(i) => i,
        }
    }

    /// Whether it is a float that is not a number.
    pub(crate) fn is_nan(self) -> bool {
        matches!(self, Self::Float(x) if x.is_nan())
    }

    /// Whether it is zero, or false.
    pub(crate) fn is_zero(self) -> bool {
        self == Self::Integer(0)
    }

    /// Applies the first function to two integers, and the second to anything else.
    #[inline]
    pub(crate) fn combine(
        self,
        other: Self,
        integers: fn(i128, i128) -> i128,
        floats: fn(f64, f64) -> f64,
    ) -> Self {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => Self::Integer(integers(a, b)),
            _ => Self::Float(floats(self.float(), other.float())),
        }
    }

    /// An order for sorting, in which NaN is the greatest.
    pub(crate) fn rank(self, other: Self) -> Ordering {
        self.partial_cmp(&other).unwrap_or_else(|| self.is_nan().cmp(&other.is_nan()))
    }
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Self::Integer(value.into())
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for Scalar {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => Some(a.cmp(b)),
            _ => self.float().partial_cmp(&other.float()),
        }
    }
}
