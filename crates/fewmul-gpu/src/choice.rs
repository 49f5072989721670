//! What the GPU's candidates carry from the search to lowering.

use crate::{algorithm::Algorithm, cost::Demand};

/// How a candidate runs, and what its estimate was made from.
#[derive(Clone, Debug)]
pub struct Choice {
    pub(crate) algorithm: Algorithm,
    pub(crate) demands: Vec<Demand>,
}
