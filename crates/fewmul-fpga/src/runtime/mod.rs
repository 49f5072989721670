//! Runs programs through the registers of any [`Device`].

mod cores;
mod residents;

use std::{ops::Range, process, sync::Arc};

use fewmul_compiler::{CacheLock, DeviceError, Failure};

use self::{cores::Cores, residents::Residents};
use crate::{
    device::{Device, Outcome, Renewal},
    isa::{ENGINES, Instruction, Operation, PAGE},
};

/// What runs have taken, by the cores' counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The cycles from start to end. Of cores that run together, the slowest counts.
    pub cycles: u64,
    /// The bytes read from DDR, instructions included.
    pub bytes_read: u64,
    /// The bytes written to DDR.
    pub bytes_written: u64,
    /// For each engine the cycles in which it had an instruction under way, over all cores.
    pub busy: [u64; ENGINES],
}

/// A program and its data.
pub struct Job<'a> {
    /// The encoded instructions.
    pub program: &'a Arc<Vec<u8>>,
    /// The weights, biases and tables.
    pub constants: &'a Arc<Vec<u8>>,
    /// How often the program runs.
    pub runs: usize,
    /// What to write to a run's activations beforehand, each with its offset.
    pub inputs: &'a dyn Fn(usize) -> Vec<(usize, Vec<u8>)>,
    /// The bytes of a run's activations to read afterwards.
    pub outputs: &'a [Range<usize>],
    /// A core that takes more cycles than this has hung.
    pub most_cycles: u64,
}

/// For each run, the bytes of each of a job's outputs.
type Outputs = Vec<Vec<Vec<u8>>>;

/// A device, on which the runs of several threads take turns.
pub struct Runtime {
    cores: usize,
    memory_bytes: usize,
    /// The process that has opened the device.
    owner: u32,
    renewal: Option<Renewal>,
    /// `None` in a child that was forked during a run.
    state: CacheLock<Option<State>>,
}

struct State {
    cores: Cores,
    residents: Residents,
}

fn failed<T>(problem: String) -> Outcome<T> {
    Err(DeviceError::Failed(problem))
}

fn pages(bytes: usize) -> u64 {
    bytes.next_multiple_of(PAGE) as u64
}

impl Runtime {
    /// A runtime for the first `cores` of `device`.
    pub fn new(device: Box<dyn Device>, cores: usize) -> Self {
        let (renewal, state) = (device.renewal(), CacheLock::default());
        let memory = device.memory();
        let memory_bytes = (memory.end - memory.start).try_into().unwrap_or(usize::MAX);
        *state.lock() = Some(State::new(device));
        Self { cores, memory_bytes, owner: process::id(), renewal, state }
    }

    /// The size of the memory that the device shares with the host.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// Returns the outputs of each run, and adds what that took to `usage`.
    pub fn run(&self, job: &Job, usage: &mut Usage) -> Result<Outputs, Failure> {
        let mut state = self.state.lock();
        let state = match (&mut *state, &self.renewal) {
            (state, Some(renew)) => state.get_or_insert_with(|| State::new(renew())),
            (Some(state), None) if process::id() == self.owner => state,
            // It would write over the programs that its parent takes for resident.
            _ => {
                let problem =
                    "a forked process cannot use the accelerator that its parent has opened";
                return Err(DeviceError::Unavailable(problem.to_owned()).into());
            }
        };
        state.run(job, self.cores, usage)
    }
}

impl State {
    fn new(device: Box<dyn Device>) -> Self {
        Self { cores: Cores { device }, residents: Residents::default() }
    }

    fn run(&mut self, job: &Job, most_cores: usize, usage: &mut Usage) -> Result<Outputs, Failure> {
        let first = job.program.first_chunk().and_then(|bytes| Instruction::decode(bytes).ok());
        let first = first.map(|instruction| instruction.operation);
        let Some(Operation::Begin(core, extents)) = first else {
            return Ok(failed("the program does not start with begin".to_owned())?);
        };
        let (cores, size) =
            (most_cores.min(job.runs), pages(extents.activation_words * core.channels));
        (0..cores).try_for_each(|unit| self.cores.check(unit, &core))?;
        let [program, constants, activations] =
            self.residents.place(&mut *self.cores.device, job, size * cores as u64)?;
        let mut results = Vec::new();
        for first in (0..job.runs).step_by(most_cores) {
            let units = 0..cores.min(job.runs - first) as u64;
            let bases = Vec::from_iter(units.map(|unit| activations + size * unit));
            for (run, base) in (first..).zip(&bases) {
                for (offset, bytes) in (job.inputs)(run) {
                    self.cores.device.write(base + offset as u64, &bytes)?;
                }
            }
            let outcome = self.cores.run(job, [program, constants], &bases, core.channels, usage);
            // Whatever has happened, no core may go on writing to memory that is then used again.
            let stopped =
                (0..bases.len()).map(|unit| self.cores.stop(unit)).fold(Ok(()), Result::and);
            outcome?;
            stopped?;
            for base in bases {
                let read = |range: &Range<usize>| {
                    let mut bytes = vec![0; range.len()];
                    self.cores.device.read(base + range.start as u64, &mut bytes).map(|()| bytes)
                };
                results.push(job.outputs.iter().map(read).collect::<Outcome<_>>()?);
            }
        }
        Ok(results)
    }
}
