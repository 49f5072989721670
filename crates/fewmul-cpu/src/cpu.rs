//! The CPU as one session uses it.

use std::sync::Arc;

use fewmul_compiler::{
    Failure, Peak,
    weights::{WeightCache, WeightFacts},
};

use crate::{
    Isa, OpenMp,
    cost::{Constants, Machine},
    gemm::xnor::counting_lanes,
    peak::measure,
    runtime::{AlignedBuffer, PackedAs, Pool, Runtime},
};

/// The CPU, with its threads and the weights that its plans have packed.
pub struct Cpu {
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) weights: WeightCache<PackedAs, AlignedBuffer>,
    pub(crate) facts: WeightFacts,
    pub(crate) machine: Machine,
    /// Whether a preference names one algorithm, and not all that satisfy it. The self-check needs this,
    /// or a faster variant could take the case of its family's basic algorithm.
    pub(crate) is_preference_exact: bool,
}

impl Cpu {
    /// `threads` counts the caller.
    ///
    /// # Panics
    /// If it is 0.
    pub fn new(isa: Isa, threads: usize) -> Self {
        Self::with_openmp(isa, threads, None)
    }

    /// As [`Self::new`], but if there is an OpenMP runtime, its threads do the work.
    pub fn with_openmp(isa: Isa, threads: usize, openmp: Option<OpenMp>) -> Self {
        let (arena, weights, facts) = Default::default();
        let runtime = Arc::new(Runtime { isa, pool: Pool::new(threads, openmp), arena });
        let machine = Machine::new(isa.registers(), threads);
        Self { runtime, weights, facts, machine, is_preference_exact: false }
    }

    /// The instruction set of the kernels.
    pub fn isa(&self) -> Isa {
        self.runtime.isa
    }

    /// The cost model's constants, which fitting changes.
    pub fn constants(&mut self) -> &mut Constants {
        &mut self.machine.constants
    }

    /// All that the costs assume about this machine. Choices carry over where it is the same.
    pub fn hardware(&self) -> String {
        let Machine { threads, private_cache, class, .. } = self.machine;
        let (isa, kibibytes) = (self.isa().name(), private_cache / 1024.0);
        let is_narrow = counting_lanes(self.isa()) < self.machine.registers.lanes;
        let bits = if is_narrow { ", no vector popcount" } else { "" };
        format!("{isa}, {threads} threads, {kibibytes} KiB of private cache, {class}{bits}")
    }

    /// Measures what the threads can do together.
    pub fn measure_peak(&self) -> Result<Peak, Failure> {
        measure(&self.runtime)
    }
}
