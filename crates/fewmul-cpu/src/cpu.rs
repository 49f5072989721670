//! The CPU as one session uses it.

use std::sync::{Arc, OnceLock};

use fewmul_compiler::{
    Failure, Peak,
    view::View,
    weights::{ScanCache, WeightCache, WeightFacts},
};

use crate::{
    IntegerIsa, Isa, OpenMp,
    cost::{Constants, Machine},
    gemm::{int16::Balance, xnor::counting_lanes},
    peak::measure,
    runtime::{AlignedBuffer, PackedAs, Pool, Runtime},
};

/// The CPU, with its threads and the weights that its plans have packed.
pub struct Cpu {
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) weights: WeightCache<PackedAs, AlignedBuffer>,
    pub(crate) facts: WeightFacts,
    /// For int8 weights and their zero points, how many channels exact Winograd can sum at once.
    pub(crate) pass_lengths: ScanCache<Arc<[i32]>, usize>,
    /// What the int8 kernels are to run on, and the check that has the last word on that.
    int8_choice: (IntegerIsa, fn(IntegerIsa) -> IntegerIsa),
    int8_isa: OnceLock<IntegerIsa>,
    /// What float layers may multiply on in 16-bit fixed point. Without it they stay in fp32.
    pub(crate) int16: Option<IntegerIsa>,
    /// For each way to read float weights, and whether their taps have inputs of their own: their balance, or why
    /// they have to stay in fp32.
    pub(crate) balances: ScanCache<(View, bool), Result<Balance, &'static str>>,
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
        let (arena, weights, facts, pass_lengths, int8_isa) = Default::default();
        let runtime = Arc::new(Runtime { isa, pool: Pool::new(threads, openmp), arena });
        let machine = Machine::new(isa.registers(), threads);
        let int8_choice = (isa.integer_forms()[0], std::convert::identity as _);
        Self {
            runtime,
            weights,
            facts,
            pass_lengths,
            int8_choice,
            int8_isa,
            int16: None,
            balances: ScanCache::default(),
            machine,
            is_preference_exact: false,
        }
    }

    /// Runs the int8 kernels on what `check` makes of `isa`. It is called when a plan first needs them.
    pub fn with_int8(self, isa: IntegerIsa, check: fn(IntegerIsa) -> IntegerIsa) -> Self {
        Self { int8_choice: (isa, check), ..self }
    }

    /// Lets float layers multiply in 16-bit fixed point, on `isa`.
    ///
    /// # Panics
    /// Unless that is a form of this CPU's ISA.
    pub fn with_int16(self, isa: IntegerIsa) -> Self {
        assert_eq!(isa.isa().name(), self.isa().name());
        Self { int16: Some(isa), ..self }
    }

    pub(crate) fn int8_isa(&self) -> IntegerIsa {
        let (isa, check) = self.int8_choice;
        *self.int8_isa.get_or_init(|| check(isa))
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
        let int16 = match self.int16.map(IntegerIsa::has_dot_products) {
            Some(true) => ", int16 with dot products",
            Some(false) => ", int16",
            None => "",
        };
        format!("{isa}, {threads} threads, {kibibytes} KiB of private cache, {class}{bits}{int16}")
    }

    /// Measures what the threads can do together.
    pub fn measure_peak(&self) -> Result<Peak, Failure> {
        measure(&self.runtime)
    }
}
