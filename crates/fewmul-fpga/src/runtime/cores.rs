//! Starts, awaits and stops cores through their registers.

use fewmul_compiler::Failure;
use fewmul_ir::{Fault, interrupt};
use strum::VariantArray;

use super::{Job, Usage, failed};
use crate::{
    device::{Device, Outcome, Register, Status},
    isa::{BYTES, Core, PAGE},
};

/// The cycles between checks of whether the caller has interrupted the run.
const SLICE: u64 = 1 << 16;

pub struct Cores {
    pub device: Box<dyn Device>,
}

impl Cores {
    /// Fails unless a core has this configuration, and leaves it idle.
    pub fn check(&mut self, unit: usize, wanted: &Core) -> Outcome<()> {
        if self.device.register(unit, Register::Identity)? != Register::IDENTITY {
            return failed(format!("core {unit} is not a fewmul accelerator"));
        }
        let mut differences = Vec::new();
        let fields = Core::FORMAT.fields.iter().map(|field| field.name).zip(wanted.numbers());
        for (register, (name, wanted)) in Register::of_core().zip(fields) {
            let found = self.device.register(unit, register)?;
            if i64::from(found) != wanted {
                differences
                    .push(format!("{name} is {wanted} in the program and {found} in the core"));
            }
        }
        if !differences.is_empty() {
            let differences = differences.join("; ");
            return failed(format!("the program is for another configuration: {differences}"));
        }
        self.stop(unit)
    }

    /// Runs the program once on each of some cores, whose activations lie at `bases`.
    pub fn run(
        &mut self,
        job: &Job,
        [program, constants]: [u64; 2],
        bases: &[u64],
        word: usize,
        usage: &mut Usage,
    ) -> Result<(), Failure> {
        let page = |address: u64| (address / PAGE as u64) as u32;
        for (unit, &base) in bases.iter().enumerate() {
            for (register, value) in [
                (Register::ProgramPage, page(program)),
                (Register::Instructions, (job.program.len() / BYTES) as u32),
                (Register::ConstantsPage, page(constants)),
                (Register::ActivationsPage, page(base)),
                (Register::Control, 1),
            ] {
                self.device.set_register(unit, register, value)?;
            }
        }
        let mut slowest = 0;
        for unit in 0..bases.len() {
            self.wait(unit, job.most_cycles)?;
            let mut count = |register| self.device.register(unit, register).map(u64::from);
            slowest = count(Register::Cycles)?.max(slowest);
            usage.bytes_read += count(Register::WordsRead)? * word as u64;
            usage.bytes_written += count(Register::WordsWritten)? * word as u64;
            for (busy, register) in usage.busy.iter_mut().zip(Register::of_engines()) {
                *busy += count(register)?;
            }
        }
        usage.cycles += slowest;
        Ok(())
    }

    fn status(&mut self, unit: usize) -> Outcome<Status> {
        let number = self.device.register(unit, Register::Status)?;
        let known = Status::VARIANTS.get(number as usize).copied();
        known.map_or_else(|| failed(format!("core {unit} has the unknown status {number}")), Ok)
    }

    fn wait(&mut self, unit: usize, most_cycles: u64) -> Result<(), Failure> {
        for _ in 0..most_cycles.div_ceil(SLICE) {
            if interrupt::requested() {
                return Err(Fault::Interrupted.into());
            }
            self.device.wait(unit, SLICE)?;
            if self.status(unit)? != Status::Running {
                break;
            }
        }
        let at = self.device.register(unit, Register::Dispatched)?;
        let problem = match self.status(unit)? {
            Status::Done => return Ok(()),
            Status::Idle => "did not start".to_owned(),
            Status::Running => {
                format!("has hung: after {most_cycles} cycles it has dispatched {at} instructions")
            }
            Status::Illegal => format!("has stopped at instruction {at}, which is illegal"),
            Status::BusError => {
                format!("has stopped on a bus error, after dispatching {at} instructions")
            }
            Status::WrongCore => {
                format!("has stopped at instruction {at}, which is for another configuration")
            }
        };
        Ok(failed(format!("core {unit} {problem}"))?)
    }

    pub fn stop(&mut self, unit: usize) -> Outcome<()> {
        self.device.set_register(unit, Register::Control, 0)?;
        if self.status(unit)? == Status::Running {
            self.device.wait(unit, SLICE)?;
        }
        if self.status(unit)? == Status::Idle {
            return Ok(());
        }
        failed(format!("core {unit} cannot be stopped, since its bus does not answer; reset it"))
    }
}
