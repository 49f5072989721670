//! A GPU as one session uses it.

use std::sync::Arc;

use fewmul_compiler::{
    AlgorithmId, CacheLock, DeviceError, Failure,
    arena::Arena,
    view::View,
    weights::{Packed, ScanCache, WeightCache, WeightFacts},
};
use fewmul_ir::{NodeId, Tensor, TypedGraph};

use crate::{
    Device, Format, Hardware, Outcome, Target, algorithm::Recipe, device::Allocation,
    staging::Staging,
};

/// Lets small tests reach the code that only large layers would get.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overrides {
    /// Every GEMM takes the block shape with this number, and split-K if that is odd and it is on floats.
    pub blocks: Option<usize>,
    /// Indices have 64 bits, as they do from 2²⁹ elements on.
    pub wide_indices: bool,
    /// A filter's gradient has this many segments, and adds to their buckets every other step.
    pub segments: Option<usize>,
    /// Unfused Winograd takes its tiles in chunks of this many, which is at least 1.
    pub chunk_tiles: Option<usize>,
    /// A kernel with more blocks is split into several launches.
    pub most_blocks: Option<usize>,
}

/// A constant on the device. With a recipe it is packed, and otherwise as the model has it.
pub type Resident = Packed<Option<Recipe>, Allocation>;

/// Where a buffer lives, if that is neither the arena nor a constant as the model has it.
pub enum Binding {
    /// The caller's buffer with this number.
    Lent(usize),
    Packed(Tensor, Recipe),
}

/// Checks algorithms against the reference, unless they have passed on that device in that format.
pub type FirstUseCheck = fn(&Arc<Device>, Format, &[AlgorithmId]) -> Result<(), Failure>;

/// The device memory that a session's runs work in. They take turns, so there is one block of it.
pub type SharedArena = Arc<CacheLock<Arena<Allocation>>>;

/// The host memory that they stage their inputs and outputs in. A block is `None` if it was refused.
pub type SharedStaging = Arc<Arena<Option<Staging>>>;

/// A session's use of a device: its weights there, and its arena.
pub struct Gpu {
    /// The device.
    pub device: Arc<Device>,
    pub(crate) format: Format,
    /// Whether the budget is the user's limit. Otherwise it is the host's memory, and does not apply.
    pub(crate) is_limited: bool,
    pub(crate) overrides: Overrides,
    /// It does nothing in the checks themselves, and on the emulator.
    pub(crate) check_first_use: FirstUseCheck,
    /// Whether the device's graphs are checked likewise.
    pub(crate) checks_graphs: bool,
    pub(crate) weights: WeightCache<Option<Recipe>, Allocation>,
    pub(crate) facts: WeightFacts,
    /// The largest finite magnitude among a layer's weights.
    pub(crate) largest: ScanCache<(), f32>,
    /// A binary layer's weights as bits and their sums, which the host packs. The key is how it reads them.
    pub(crate) signs: ScanCache<View, [Tensor; 2]>,
    pub(crate) arena: SharedArena,
    pub(crate) staging: SharedStaging,
}

impl Gpu {
    /// As [`Self::new`], but it trusts every kernel.
    pub(crate) fn unchecked(
        device: Arc<Device>,
        format: Format,
        is_limited: bool,
    ) -> Outcome<Self> {
        let (name, target) = (&device.hardware.name, &device.hardware.target);
        if !target.formats().contains(&format) {
            let units = match format {
                Format::Tf32 => "tensor cores of NVIDIA's sm_80 or later",
                _ => "matrix units of sm_75 or later, CDNA or RDNA 3",
            };
            return Err(DeviceError::Unavailable(format!(
                "{} needs the {units}, and the {name} is {}",
                format.name(),
                target.name
            )));
        }
        Ok(Self {
            device,
            format,
            is_limited,
            overrides: Overrides::default(),
            check_first_use: |_, _, _| Ok(()),
            checks_graphs: false,
            weights: WeightCache::default(),
            facts: WeightFacts::default(),
            largest: ScanCache::default(),
            signs: ScanCache::default(),
            arena: Arc::default(),
            staging: Arc::default(),
        })
    }

    pub(crate) fn target(&self) -> &Target {
        &self.device.hardware.target
    }

    /// The format of the step that starts at `head`. Fewer digits would change the signs that follow a
    /// layer.
    pub(crate) fn format_of(&self, graph: &TypedGraph, head: NodeId) -> Format {
        if graph.is_rounded_later(head) { Format::Fp32 } else { self.format }
    }

    /// Replaces the [`Overrides`], for tests.
    pub fn with_overrides(self, overrides: Overrides) -> Self {
        Self { overrides, ..self }
    }

    /// All that the costs assume. Choices carry over where it is the same.
    pub fn hardware(&self) -> String {
        let Hardware { name, target, multiprocessors, .. } = &self.device.hardware;
        format!(
            "{name}, {}, {multiprocessors} multiprocessors, {}",
            target.name,
            self.format.name()
        )
    }
}
