//! The rates that the cost model assumes. `scripts/fit_cpu_costs` fits them to the machine at hand.

/// Only their ratios decide a plan. Rates of memory are in bytes a second, for one core.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Constants {
    /// A core starts two vector multiply-adds in a cycle.
    pub(crate) cycle_seconds: f64,
    /// The time to start a parallel job, and to wait for its last task.
    pub(crate) join_seconds: f64,
    /// The time to call a kernel on one thread.
    pub(crate) call_seconds: f64,
    /// The part of the shared cache that a layer can count on.
    pub(crate) shared_cache_bytes: f64,
    /// The rate from the caches of other cores.
    pub(crate) between_cores: f64,
    /// The rate from the shared cache.
    pub(crate) from_cache: f64,
    /// The rate from main memory.
    pub(crate) from_memory: f64,
    /// The rate from main memory, while other cores read the same.
    pub(crate) from_memory_together: f64,
    /// The rate from main memory grows as this power of the cores.
    pub(crate) memory_scaling: f64,
    /// The time to call the GEMM's micro-kernel.
    pub(crate) gemm_call_cycles: f64,
    /// Winograd's transforms, for each vector of each point: the base, what each point on a side of the
    /// tile adds, and what a miss of the private cache and of the shared one add.
    pub(crate) transform_cycles: [f64; 4],
    /// Depthwise layers and pooling, for each vector: a tap in the row kernel, a tap in the general one,
    /// a tap of a mean, and storing the result.
    pub(crate) window_cycles: [f64; 4],
    /// Narrow layers on patches: copying a vector, storing one that is spread from it, a row of taps besides its
    /// products, and starting and storing a run.
    pub(crate) patch_cycles: [f64; 4],
    /// The time to finish one vector of a stem convolution, without Winograd and with it.
    pub(crate) stem_cycles: [f64; 2],
}

impl Constants {
    /// How many numbers there are.
    pub const COUNT: usize = 24;

    /// A few cores around a fast shared cache, and a narrow path to memory.
    pub(super) const CLUSTER: Self = Self {
        cycle_seconds: 1.0 / 3e9,
        join_seconds: 3.5e-6,
        call_seconds: 0.6e-6,
        shared_cache_bytes: 20e6,
        between_cores: 9e9,
        from_cache: 60e9,
        from_memory: 18e9,
        from_memory_together: 60e9,
        memory_scaling: 0.5,
        gemm_call_cycles: 30.0,
        transform_cycles: [2.6, 0.55, 6.0, 25.0],
        window_cycles: [0.9, 2.0, 1.5, 3.0],
        patch_cycles: [5.0, 2.0, 1.5, 25.0],
        stem_cycles: [3.0, 8.0],
    };
    /// The processors of that kind with the widest vectors also have the newest memory.
    pub(super) const NEW_CLUSTER: Self = Self { from_memory: 26e9, ..Self::CLUSTER };
    /// Intel's servers: the shared cache is far away, and each core's latency is the limit.
    pub(super) const MESH: Self = Self {
        from_cache: 18e9,
        from_memory: 13e9,
        from_memory_together: 15e9,
        memory_scaling: 0.85,
        ..Self::CLUSTER
    };

    /// These constants, each times its factor.
    pub fn scaled(mut self, factors: [f64; Self::COUNT]) -> Self {
        let times = [&mut self.cycle_seconds, &mut self.join_seconds, &mut self.call_seconds];
        let caches = [&mut self.shared_cache_bytes, &mut self.between_cores, &mut self.from_cache];
        let memory =
            [&mut self.from_memory, &mut self.from_memory_together, &mut self.memory_scaling];
        let all = times.into_iter().chain(caches).chain(memory).chain([&mut self.gemm_call_cycles]);
        let all = all.chain(&mut self.transform_cycles).chain(&mut self.window_cycles);
        all.chain(&mut self.patch_cycles)
            .chain(&mut self.stem_cycles)
            .zip(factors)
            .for_each(|(own, factor)| *own *= factor);
        self
    }
}
