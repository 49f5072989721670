//! The hardware's sources, and the device that runs them under Verilator.

mod build;
mod package;
mod sources;
mod verilator;
mod wrapper;

use std::{
    io::{self, Read, Write},
    ops::Range,
    path::PathBuf,
    process::{self, Child, ChildStdin, ChildStdout, Command, Stdio},
};

use fewmul_compiler::DeviceError;

pub use self::{sources::sources, verilator::verilator_version};
use crate::{
    Architecture,
    device::{Device, Outcome, Register},
    simulator::MEMORY,
};

/// A request to the harness, numbered as in `rtl/sim/harness.cpp`.
#[derive(Clone, Copy)]
enum Call {
    Load,
    Store,
    Write,
    Read,
    Wait,
}

/// The bytes from one core's registers to the next one's.
const CORE_BYTES: usize = 4096;

/// The Verilated cores and a model of their DDR, in a process of their own.
pub struct Rtl {
    process: Child,
    input: ChildStdin,
    output: ChildStdout,
    program: PathBuf,
    /// The process that has started it.
    parent: u32,
}

impl Rtl {
    /// Builds the core unless that is cached, and starts it. With a `seed`, the bus stalls at random.
    pub fn start(architecture: &Architecture, seed: Option<u64>) -> Outcome<Self> {
        let built = build::harness(architecture)?;
        let mut command = Command::new(&built.path);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Ctrl-C is for the caller, which may want to go on using the core.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut process = command.spawn().map_err(|cause| {
            DeviceError::Failed(format!("cannot start '{}': {cause}", built.path.display()))
        })?;
        let pipes = process.stdin.take().zip(process.stdout.take());
        let (input, output) = pipes.expect("they are piped");
        let (program, parent) = (built.path.clone(), process::id());
        let mut rtl = Self { process, input, output, program, parent };
        let memory = architecture.memory();
        let [cores, bytes, latency] =
            [architecture.cores(), memory.bytes_per_cycle, memory.latency].map(|own| own as u64);
        let seed = seed.map_or(0, |seed| seed.saturating_add(1));
        let settings = [cores, MEMORY.start, MEMORY.end, bytes, latency, seed];
        let settings = settings.map(u64::to_ne_bytes);
        rtl.input.write_all(settings.as_flattened()).map_err(|cause| rtl.failure(&cause))?;
        Ok(rtl)
    }

    /// Waits as [`Device::wait`] does, and says whether the core's interrupt is high.
    pub fn wait_for_interrupt(&mut self, core: usize, cycles: u64) -> Outcome<bool> {
        Ok(self.call(Call::Wait, (core * CORE_BYTES) as u64, cycles, &[], &mut [])? != 0)
    }

    fn call(
        &mut self,
        call: Call,
        address: u64,
        number: u64,
        sent: &[u8],
        received: &mut [u8],
    ) -> Outcome<u64> {
        let mut exchange = || {
            let mut answer = [0; 8];
            self.input
                .write_all([call as u64, address, number].map(u64::to_ne_bytes).as_flattened())?;
            self.input.write_all(sent)?;
            self.output.read_exact(&mut answer)?;
            self.output.read_exact(received).map(|()| u64::from_ne_bytes(answer))
        };
        exchange().map_err(|cause| self.failure(&cause))
    }

    fn failure(&mut self, cause: &io::Error) -> DeviceError {
        _ = self.process.kill();
        let said = self.process.stderr.as_mut().and_then(|pipe| io::read_to_string(pipe).ok());
        let said = said.filter(|text| !text.is_empty()).unwrap_or_else(|| {
            format!("{cause}; if that repeats, delete '{}' to rebuild it", self.program.display())
        });
        DeviceError::Failed(format!("the Verilated core has stopped: {}", said.trim()))
    }
}

impl Drop for Rtl {
    fn drop(&mut self) {
        // A forked copy leaves the core to its parent.
        if process::id() == self.parent {
            _ = self.process.kill();
            _ = self.process.wait();
        }
    }
}

impl Device for Rtl {
    fn register(&mut self, core: usize, register: Register) -> Outcome<u32> {
        let address = (core * CORE_BYTES + register.offset()) as u64;
        Ok(self.call(Call::Load, address, 0, &[], &mut [])? as u32)
    }

    fn set_register(&mut self, core: usize, register: Register, value: u32) -> Outcome<()> {
        let address = (core * CORE_BYTES + register.offset()) as u64;
        self.call(Call::Store, address, value.into(), &[], &mut []).map(drop)
    }

    fn memory(&self) -> Range<u64> {
        MEMORY
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Outcome<()> {
        self.call(Call::Write, address, bytes.len() as u64, bytes, &mut []).map(drop)
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Outcome<()> {
        self.call(Call::Read, address, bytes.len() as u64, &[], bytes).map(drop)
    }

    fn wait(&mut self, core: usize, cycles: u64) -> Outcome<()> {
        self.wait_for_interrupt(core, cycles).map(drop)
    }
}
