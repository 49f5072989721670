//! What a trainer asks of its device: one pass of a convolution, on the caller's arrays.

mod arrays;
mod convolution;

use std::{any::Any, sync::Arc};

use fewmul_compiler::CacheLock;
use fewmul_cpu::training::{Nesting, PassReport, Task};
use fewmul_ir::ops::Axis;

pub use self::{
    arrays::{Array, Layout, Target},
    convolution::Convolution,
};
use crate::{Error, recent::Recent};

/// Enough plans for every pass of a large network. A plan holds no tensors, so it is small.
pub type PassCache<K, V> = CacheLock<Recent<K, Arc<V>, 512>>;

/// One pass. The trainer has checked that its shapes suit each other, and that no operand is empty.
pub struct PassCall<'a> {
    pub task: Task,
    pub nesting: Nesting,
    pub convolution: &'a Convolution,
    pub axes: &'a [Axis],
    pub operands: &'a [&'a Array<'a>],
    pub result: Target<'a>,
}

/// A device that is open for training.
pub trait Passes: Any + Send + Sync {
    fn run(&self, call: PassCall) -> Result<PassReport, Error>;
}
