//! What the runtime needs of an accelerator: its registers, its memory and its interrupt.
//!
//! The hardware numbers the registers and the statuses in the order that they have here, and the tables in
//! `docs/isa.md` are generated from their comments.

use std::ops::Range;

use fewmul_compiler::DeviceError;
use strum::{Display, EnumMessage, VariantArray};

use crate::isa::{Core, ENGINES};

/// The result of a call to a device.
pub type Outcome<T> = Result<T, DeviceError>;

/// A core's 32-bit registers. Each lies at four times its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumMessage, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Register {
    /// Reads as the bytes `fewm`.
    Identity,
    /// The fields of `begin` for this core, from here on.
    Version,
    /// See `begin`.
    Pixels,
    /// See `begin`.
    Channels,
    /// See `begin`.
    Lanes,
    /// See `begin`.
    FeatureWords,
    /// See `begin`.
    WeightWords,
    /// See `begin`.
    BiasWords,
    /// Writing 1 starts an idle core. Writing 0 makes it idle, and lowers the interrupt.
    Control,
    /// See the statuses.
    Status,
    /// The program's address, divided by 4096.
    ProgramPage,
    /// How many instructions it has.
    Instructions,
    /// The address of the constants, divided by 4096.
    ConstantsPage,
    /// The address of the activations, divided by 4096.
    ActivationsPage,
    /// The instructions that have gone to their queues, which is the position of an illegal one.
    Dispatched,
    /// The cycles of the last run. Like the counts below, it stops at its greatest value.
    Cycles,
    /// The words that it read from DDR, instructions included.
    WordsRead,
    /// The words that it wrote.
    WordsWritten,
    /// The cycles in which LOAD had an instruction under way.
    LoadCycles,
    /// The same for SAVE.
    SaveCycles,
    /// The same for CONV.
    ConvCycles,
    /// The same for POOL.
    PoolCycles,
    /// The same for ELTWISE.
    EltwiseCycles,
}

impl Register {
    /// What [`Self::Identity`] holds.
    pub(crate) const IDENTITY: u32 = u32::from_le_bytes(*b"fewm");

    /// The offset of the register's first byte.
    pub fn offset(self) -> usize {
        4 * self as usize
    }

    /// The registers that hold the fields of a [`Core`].
    pub(crate) fn of_core() -> impl Iterator<Item = Self> {
        Self::Version.onwards().take(Core::FORMAT.fields.len())
    }

    /// The registers that count each engine's cycles.
    pub(crate) fn of_engines() -> impl Iterator<Item = Self> {
        Self::LoadCycles.onwards().take(ENGINES)
    }

    fn onwards(self) -> impl Iterator<Item = Self> {
        Self::VARIANTS[self as usize..].iter().copied()
    }
}

/// What a core is doing. From `Done` on it has stopped, and its interrupt is high.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumMessage, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Status {
    /// It can be started.
    Idle,
    /// It runs, or is still closing its bursts.
    Running,
    /// It has reached `end`.
    Done,
    /// It has met an instruction that it does not know.
    Illegal,
    /// The memory has answered with an error.
    BusError,
    /// The program begins with another configuration.
    WrongCore,
}

/// One or more cores, and the memory that they share with the host.
pub trait Device: Send {
    /// Reads a register of a core.
    fn register(&mut self, core: usize, register: Register) -> Outcome<u32>;

    /// Writes a register of a core.
    fn set_register(&mut self, core: usize, register: Register, value: u32) -> Outcome<()>;

    /// The memory's addresses, as the cores see them.
    fn memory(&self) -> Range<u64>;

    /// Writes to the memory, so that the cores see it.
    fn write(&mut self, address: u64, bytes: &[u8]) -> Outcome<()>;

    /// Reads what the cores have written.
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Outcome<()>;

    /// Returns when `core` is not running, or after about this many cycles.
    fn wait(&mut self, core: usize, cycles: u64) -> Outcome<()>;

    /// How a forked process gets a device of its own. It is `None` if that process would share
    /// the cores and the memory with its parent.
    fn renewal(&self) -> Option<Renewal> {
        None
    }
}

/// Makes an idle device like another, for a forked process whose copy of that was in use.
pub type Renewal = Box<dyn Fn() -> Box<dyn Device> + Send + Sync>;
