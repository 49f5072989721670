//! Keeps a job within the memory limit.

use crate::{Fault, Type};

/// The memory that a job may still take.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    limit: usize,
    spent: usize,
}

impl Budget {
    /// A budget that refuses nothing.
    pub const UNLIMITED: Self = Self::new(usize::MAX);

    /// A budget of `limit` bytes.
    pub const fn new(limit: usize) -> Self {
        Self { limit, spent: 0 }
    }

    /// The bytes that it started with.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Checks that there is room for `bytes` for a while.
    pub fn allow(&self, bytes: usize) -> Result<(), Fault> {
        let needed = self.spent.saturating_add(bytes);
        if needed > self.limit { Err(Fault::Memory { needed, limit: self.limit }) } else { Ok(()) }
    }

    /// Takes `bytes` for good.
    pub fn spend(&mut self, bytes: usize) -> Result<(), Fault> {
        self.allow(bytes).map(|()| self.spent = self.spent.saturating_add(bytes))
    }

    /// Takes the memory for a result of the reference interpreter, which also needs wide sums.
    pub fn spend_on_reference(&mut self, result: &Type) -> Result<(), Fault> {
        self.allow(result.bytes() + result.elements() * size_of::<f64>())?;
        self.spend(result.bytes())
    }
}
