//! The processor's threads and caches, and the time that moving data takes there.

use super::constants::Constants;
use crate::isa::Registers;

/// The bytes of an fp32 element.
pub const FLOAT: f64 = size_of::<f32>() as f64;

/// What the costs know about the processor.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub registers: Registers,
    pub threads: usize,
    /// The bytes of the largest cache that a core has to itself.
    pub private_cache: f64,
    /// The class of processors that the constants are for.
    pub class: &'static str,
    pub constants: Constants,
    /// The paired GEMM's time as a share of the plain one's.
    pub paired_share: f64,
    /// If this is one core that works through strips, the bytes that each strip passes through.
    strip_bytes: Option<f64>,
}

impl Machine {
    /// Asks the processor for its cache and its kind.
    pub fn new(registers: Registers, threads: usize) -> Self {
        let (class, constants) = match registers.lanes {
            _ if is_intel_server() => ("mesh", Constants::MESH),
            16.. => ("new cluster", Constants::NEW_CLUSTER),
            _ => ("cluster", Constants::CLUSTER),
        };
        let private_cache = private_cache().unwrap_or(512 << 10) as f64;
        let paired_share = if has_own_adders() && registers.lanes >= 8 { 0.87 } else { 1.3 };
        Self {
            registers,
            threads,
            private_cache,
            class,
            constants,
            paired_share,
            strip_bytes: None,
        }
    }

    pub fn gains_by_pairing(&self) -> bool {
        self.paired_share < 1.0
    }

    /// One of the cores, while it works through strips that each pass through `bytes`.
    pub fn in_strips(&self, bytes: f64) -> Self {
        Self { threads: 1, strip_bytes: Some(bytes), ..*self }
    }

    /// Seconds in a clock cycle.
    pub fn cycle(&self) -> f64 {
        self.constants.cycle_seconds
    }

    /// Seconds for one vector multiply-add.
    pub fn multiply_add(&self) -> f64 {
        self.cycle() / 2.0
    }

    /// Seconds to start a kernel and wait for its end.
    pub fn join(&self) -> f64 {
        if self.threads == 1 { self.constants.call_seconds } else { self.constants.join_seconds }
    }

    /// Seconds for a kernel's first pass over its weights, of which each thread reads one of `parts`. A
    /// strip finds them where the last one left them.
    pub fn first_read(&self, bytes: f64, parts: usize) -> f64 {
        let together = bytes / parts as f64 / self.constants.from_memory_together;
        match self.strip_bytes {
            Some(all) => self.warm_read(bytes * self.spilled(all), all),
            None => self.cold_read(bytes).max(together),
        }
    }

    /// The part of the time for reading and writing `bytes` of feature maps that arithmetic does not hide.
    pub fn map_traffic(&self, bytes: f64) -> f64 {
        let size = self.strip_bytes.unwrap_or(bytes);
        0.5 * self.warm_read(bytes * self.spilled(size / self.threads as f64).max(0.1), size)
    }

    /// Seconds to fetch `bytes` that are in no cache. More cores raise the rate, but slowly.
    pub fn cold_read(&self, bytes: f64) -> f64 {
        let cores = (self.threads as f64).powf(self.constants.memory_scaling);
        bytes / (self.constants.from_memory * cores)
    }

    /// Seconds for all threads together to move `bytes` of a tensor of `size` that was used lately.
    pub fn warm_read(&self, bytes: f64, size: f64) -> f64 {
        let cached = 1.0 - self.evicted(size);
        cached * bytes / (self.constants.from_cache * self.threads as f64)
            + self.cold_read((1.0 - cached) * bytes)
    }

    /// The part of a working set of `bytes` that a core's own cache has lost by the time it is reused.
    pub fn spilled(&self, bytes: f64) -> f64 {
        (bytes / self.private_cache - 0.6).clamp(0.0, 1.0)
    }

    /// As [`Self::spilled`], for the shared cache, which other programs and the weights pass through too.
    pub fn evicted(&self, bytes: f64) -> f64 {
        (bytes / self.constants.shared_cache_bytes - 0.25).clamp(0.0, 1.0)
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
    let cpuid = raw_cpuid::CpuId::new();
    // Intel's answer in AMD's leaf can be a fifth of the true size, so it is asked for each cache.
    let described = cpuid.get_cache_parameters().filter(|_| is_intel()).into_iter().flatten();
    let second = described.filter(|cache| cache.level() == 2).map(|cache| {
        let set_lines = cache.associativity() * cache.physical_line_partitions();
        set_lines * cache.coherency_line_size() * cache.sets()
    });
    let in_amds_leaf =
        || Some(usize::from(cpuid.get_l2_l3_cache_and_tlb_info()?.l2cache_size()) << 10);
    second.max().or_else(in_amds_leaf).filter(|&bytes| bytes >= 128 << 10)
}

#[cfg(target_arch = "x86_64")]
fn is_intel() -> bool {
    let vendor = raw_cpuid::CpuId::new().get_vendor_info();
    vendor.is_some_and(|vendor| vendor.as_str() == "GenuineIntel")
}

/// Whether vector additions run beside two multiply-adds in a cycle, as from Zen 3 on.
fn has_own_adders() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        const ZEN_3: u8 = 0x19;
        let cpuid = raw_cpuid::CpuId::new();
        cpuid.get_vendor_info().is_some_and(|vendor| vendor.as_str() == "AuthenticAMD")
            && cpuid.get_feature_info().is_some_and(|own| own.family_id() >= ZEN_3)
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn is_intel_server() -> bool {
    // Its other processors have no AVX-512, apart from two generations.
    #[cfg(target_arch = "x86_64")]
    return is_intel() && is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

#[cfg(not(target_arch = "x86_64"))]
fn private_cache() -> Option<usize> {
    None
}
