//! The rates that the cost model assumes.
//!
//! They are typical of a recent x86 core, and only their ratios matter. Nothing is timed, so that a
//! model gets the same plan, and the same result to the last bit, on every load.

use crate::{geometry::Geometry, kernels::multiply::Panels, level::Registers};

/// Seconds in a clock cycle.
pub const CYCLE: f64 = 1.0 / 3e9;
/// Seconds for one vector multiply-add, of which a core starts two in a cycle.
pub const MULTIPLY: f64 = CYCLE / 2.0;
/// Seconds to start a parallel job, and to wait for its last task.
const JOIN: f64 = 3.5e-6;
/// Seconds to call a kernel on one strip.
const CALL: f64 = 0.6e-6;

/// Bytes a second that a core takes from the caches of others.
const BETWEEN_CORES: f64 = 9e9;
/// The part of the shared cache that a layer can count on.
const SHARED_CACHE: f64 = 20e6;

/// The bytes a second that reach one core.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub name: &'static str,
    from_cache: f64,
    from_memory: f64,
    /// From memory, while other cores read the same.
    together: f64,
    /// The rate from memory grows as this power of the cores.
    scaling: f64,
}

impl Memory {
    /// A few cores around a fast shared cache, and a narrow path to memory.
    const CLUSTER: Self =
        Self { name: "cluster", from_cache: 60e9, from_memory: 18e9, together: 60e9, scaling: 0.5 };
    /// The processors of that kind with the widest vectors also have the newest memory.
    const NEW_CLUSTER: Self = Self { name: "new cluster", from_memory: 26e9, ..Self::CLUSTER };
    /// Intel's servers: the shared cache is far away, and each core's latency is the limit.
    const MESH: Self =
        Self { name: "mesh", from_cache: 18e9, from_memory: 13e9, together: 15e9, scaling: 0.85 };
}

/// What the costs know about the processor.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub registers: Registers,
    pub threads: usize,
    /// The bytes of the largest cache that a core has to itself.
    pub private_cache: f64,
    pub memory: Memory,
    /// If this is one core that works through strips, the bytes that each strip passes through.
    strip_bytes: Option<f64>,
}

impl Machine {
    /// Asks the processor for its cache and its kind.
    pub fn new(registers: Registers, threads: usize) -> Self {
        let memory = match registers.lanes {
            _ if is_intel_server() => Memory::MESH,
            16.. => Memory::NEW_CLUSTER,
            _ => Memory::CLUSTER,
        };
        Self {
            registers,
            threads,
            private_cache: private_cache().unwrap_or(512 << 10) as f64,
            memory,
            strip_bytes: None,
        }
    }

    /// One of the cores, while it works through strips that each pass through `bytes`.
    pub fn in_strips(&self, bytes: f64) -> Self {
        Self { threads: 1, strip_bytes: Some(bytes), ..*self }
    }

    /// How a layer's filters are cut at this vector level.
    pub fn panels(&self, geometry: &Geometry) -> Panels {
        Panels::new(geometry.filters, self.registers)
    }

    /// Seconds to start a kernel and wait for its end.
    pub fn join(&self) -> f64 {
        if self.threads == 1 { CALL } else { JOIN }
    }

    /// Seconds for a kernel's first pass over its weights, of which each thread reads one of `parts`. A
    /// strip finds them where the last one left them.
    pub fn first_read(&self, bytes: f64, parts: usize) -> f64 {
        match self.strip_bytes {
            Some(all) => self.warm_read(bytes * self.spilled(all), all),
            None => self.cold_read(bytes).max(bytes / parts as f64 / self.memory.together),
        }
    }

    /// What it costs when threads share out a layer's filters in `parts`. They then pass their shares
    /// of `bytes` of maps to each other, before the layer and after it.
    pub fn exchange(&self, bytes: f64, parts: usize) -> f64 {
        if parts == 1 { 0.0 } else { bytes / (BETWEEN_CORES * self.threads as f64) }
    }

    /// The part of the time for reading and writing `bytes` of maps that arithmetic does not hide.
    pub fn map_traffic(&self, bytes: f64) -> f64 {
        let size = self.strip_bytes.unwrap_or(bytes);
        0.5 * self.warm_read(bytes * self.spilled(size / self.threads as f64).max(0.1), size)
    }

    /// Seconds to fetch `bytes` that are in no cache. More cores raise the rate, but slowly.
    pub fn cold_read(&self, bytes: f64) -> f64 {
        bytes / (self.memory.from_memory * (self.threads as f64).powf(self.memory.scaling))
    }

    /// Seconds for all threads together to move `bytes` of a tensor of `size` that was used lately.
    pub fn warm_read(&self, bytes: f64, size: f64) -> f64 {
        let cached = 1.0 - self.evicted(size);
        cached * bytes / (self.memory.from_cache * self.threads as f64)
            + self.cold_read((1.0 - cached) * bytes)
    }

    /// The part of a working set of `bytes` that a core's own cache has lost by the time it is reused.
    pub fn spilled(&self, bytes: f64) -> f64 {
        (bytes / self.private_cache - 0.6).clamp(0.0, 1.0)
    }

    /// The same for the shared cache, which other programs and the weights pass through too.
    pub fn evicted(&self, bytes: f64) -> f64 {
        (bytes / SHARED_CACHE - 0.25).clamp(0.0, 1.0)
    }

    /// The share of the work that the busiest thread has, with `tasks` of equal size.
    pub fn busiest_share(&self, tasks: usize) -> f64 {
        tasks.div_ceil(self.threads) as f64 / tasks as f64
    }
}

/// Seconds for arithmetic and memory traffic that run side by side, but not perfectly.
pub fn overlapped(arithmetic: f64, traffic: f64) -> f64 {
    arithmetic.max(traffic) + 0.25 * arithmetic.min(traffic)
}

#[cfg(target_arch = "x86_64")]
fn private_cache() -> Option<usize> {
    use std::arch::x86_64::{__cpuid, __cpuid_count};

    // Intel describes each cache in leaf 4. Its answer in AMD's leaf can be a fifth of the true size.
    let caches =
        (0..8).map(|index| __cpuid_count(4, index)).take_while(|cache| cache.eax & 31 != 0);
    let second = caches.filter(|cache| cache.eax >> 5 & 7 == 2).map(|cache| {
        let counts = [cache.ebx >> 22, cache.ebx >> 12 & 1023, cache.ebx & 4095, cache.ecx];
        counts.into_iter().map(|count| count as usize + 1).product()
    });
    let bytes = second.max().unwrap_or_else(|| (__cpuid(0x8000_0006).ecx >> 16) as usize * 1024);

    (bytes >= 128 << 10).then_some(bytes)
}

#[cfg(target_arch = "x86_64")]
fn is_intel_server() -> bool {
    // Its other processors have no AVX-512, apart from two generations.
    let vendor = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes();
    vendor == *b"Genu" && is_x86_feature_detected!("avx512f")
}

#[cfg(not(target_arch = "x86_64"))]
fn is_intel_server() -> bool {
    false
}

#[cfg(not(target_arch = "x86_64"))]
fn private_cache() -> Option<usize> {
    None
}
