//! What the library supports, so that no Python code keeps a list of its own.

use fewmul::{
    DType,
    internal::{self, OPERATORS, OPSETS},
};
use pyo3::prelude::*;

/// Each operator's domain and name.
#[pyfunction]
pub fn operators() -> Vec<(&'static str, &'static str)> {
    OPERATORS.iter().map(|operator| (operator.domain, operator.name)).collect()
}

/// NumPy's names for the element types.
#[pyfunction]
pub fn element_types() -> Vec<String> {
    DType::ALL.iter().map(DType::to_string).collect()
}

#[pyfunction]
pub fn newest_opset() -> i64 {
    *OPSETS.end()
}

/// The bytes in a size such as `512M`, or `None` if it is no size.
#[pyfunction]
pub fn parse_size(text: &str) -> Option<usize> {
    internal::size::parse(text).ok()
}
