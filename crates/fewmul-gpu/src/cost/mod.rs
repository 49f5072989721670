//! A roofline model: a kernel takes as long as the busiest of the arithmetic units, shared memory, the
//! path from the second-level cache, and the device's memory.
//!
//! A kernel's [`Demand`] follows from its shape, and the [`Constants`] turn that into a time. The
//! benchmarks record demands beside measured times, so that the constants can be [fitted](fit()) to them.

mod fit;
mod roofline;

use serde::{Deserialize, Serialize};

pub use self::fit::{Sample, fit};
pub(crate) use self::roofline::{Roofline, partial_bytes, quad_blocks};
use crate::Target;

/// The bytes that a multiprocessor gets from the second-level cache in a cycle.
const CACHE_RATE: f64 = 32.0;

/// What one block does in one step of its main loop.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Work {
    /// Multiply-adds in fp16.
    matrix_products: usize,
    /// Multiply-adds in fp32, and other instructions.
    arithmetic: usize,
    shared_bytes: usize,
    cache_bytes: usize,
}

/// What one launch asks of a device.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Demand {
    /// The time of its traffic with the device's memory, at the peak rate.
    memory_seconds: f64,
    cycle_seconds: f64,
    /// The blocks of the busiest multiprocessor. It is 0 for a kernel that only streams.
    pub blocks: usize,
    /// How many of those fit on it together.
    pub resident: usize,
    steps: usize,
    work: Work,
}

/// The figures of a GPU that its driver does not report. Rates are for each multiprocessor and cycle.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Constants {
    launch_seconds: f64,
    /// The share of memory's peak rate that a streaming kernel gets.
    streaming_share: f64,
    cache_rate: f64,
    shared_rate: f64,
    fp32_rate: f64,
    fp16_rate: f64,
    /// The least that a step takes, since it waits for memory and a barrier. Blocks that share a
    /// multiprocessor hide that from one another.
    step_cycles: f64,
    /// A block's start and its epilogue, in steps.
    overhead_steps: f64,
}

impl Constants {
    /// Round figures from the architectures' descriptions. None has been fitted to timings on a GPU,
    /// so they only rank candidates until `--tune` measures them.
    pub fn of(target: &Target) -> Self {
        Self {
            launch_seconds: 3e-6,
            streaming_share: 0.8,
            cache_rate: CACHE_RATE,
            shared_rate: 128.0,
            fp32_rate: match &*target.name {
                "sm_70" | "sm_75" | "sm_80" => 64.0,
                _ if target.wave == 64 => 64.0,
                _ => 128.0,
            },
            fp16_rate: match &*target.name {
                // Hopper reaches its peak only with `wgmma`.
                "sm_90" | "sm_100" => 1280.0,
                "sm_80" | "gfx942" | "gfx950" => 1024.0,
                _ => 512.0,
            },
            step_cycles: 250.0,
            overhead_steps: 2.0,
        }
    }

    /// The estimate for launches that follow one another.
    pub fn seconds(&self, demands: &[Demand]) -> f64 {
        demands.iter().fold(0.0, |sum, demand| sum + self.launch(demand))
    }

    fn launch(&self, demand: &Demand) -> f64 {
        let Demand { blocks, resident, steps, work, .. } = *demand;
        let arithmetic =
            work.matrix_products as f64 / self.fp16_rate + work.arithmetic as f64 / self.fp32_rate;
        let busiest = arithmetic
            .max(work.shared_bytes as f64 / self.shared_rate)
            .max(work.cache_bytes as f64 / self.cache_rate);
        let waiting = blocks.div_ceil(resident.max(1)) as f64 * self.step_cycles;
        let cycles = (blocks as f64 * busiest).max(waiting) * (steps as f64 + self.overhead_steps);
        let streaming = demand.memory_seconds / self.streaming_share;
        self.launch_seconds + streaming.max(cycles * demand.cycle_seconds)
    }
}
