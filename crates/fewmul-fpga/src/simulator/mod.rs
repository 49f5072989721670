//! The accelerator in software. It sees only what the hardware would: registers, and bytes in memory.
//!
//! An instruction has its whole effect when it starts. That is what the hardware computes unless two
//! that overlap in time use the same words, and such a race is reported.

mod execute;
mod timing;

use std::ops::Range;

use fewmul_compiler::DeviceError;
use strum::VariantArray;

use self::{
    execute::Chip,
    timing::{Bus, Counts, Event, Timing},
};
use crate::{
    Architecture,
    device::{Device, Outcome, Register, Renewal, Status},
    isa::{Access, BYTES, Core, Extents, Instruction, Operation, PAGE, Region},
    verify::check_alone,
};

/// Where the simulated memory lies. It is above 4 GiB, as a board's may be.
pub const MEMORY: Range<u64> = 0x8_0000_0000..0x8_8000_0000;

/// The cycles in which each instruction of a verified program is under way, if one core runs it alone.
pub(crate) fn timeline(architecture: &Architecture, program: &[Instruction]) -> Vec<Range<u64>> {
    let (core, memory) = (architecture.core(), architecture.memory());
    let mut timing = Timing::new(core, memory, program.iter().copied().map(Some).collect(), None);
    let (mut bus, mut events) = (Bus::new(&core, &memory), Vec::new());
    let mut spans = vec![0..0; program.len()];
    while timing.counts.dispatched < program.len() {
        let (mut requests, now) = (timing.wants(), timing.counts.cycles);
        bus.grant(&mut requests);
        timing.tick(requests, &mut events);
        for event in events.drain(..) {
            match event {
                Event::Start(index) | Event::Reach(index) => spans[index] = now..now + 1,
                Event::Finish(index) => spans[index].end = now,
            }
        }
    }
    spans
}

/// The state of one core.
struct Unit {
    chip: Chip,
    /// The values of the registers that the host writes.
    registers: [u32; Register::VARIANTS.len()],
    status: Status,
    timing: Option<Timing>,
    /// The instructions that are under way.
    active: Vec<(usize, Vec<Access>)>,
}

/// Cores and their DDR.
pub struct Simulator {
    architecture: Architecture,
    units: Vec<Unit>,
    bus: Bus,
    /// The DDR's bytes, up to the highest address that has been used.
    ddr: Vec<u8>,
    jitter: Option<fastrand::Rng>,
}

impl Simulator {
    /// A simulator whose cores are all idle.
    pub fn new(architecture: &Architecture) -> Self {
        let core = architecture.core();
        let unit = |_| Unit {
            chip: Chip::new(&core),
            registers: [0; _],
            status: Status::Idle,
            timing: None,
            active: Vec::new(),
        };
        Self {
            architecture: architecture.clone(),
            units: (0..architecture.cores()).map(unit).collect(),
            bus: Bus::new(&core, &architecture.memory()),
            ddr: Vec::new(),
            jitter: None,
        }
    }

    /// Makes engines idle at random before their instructions, which only tokens keep in order then.
    pub fn with_delays(self, seed: u64) -> Self {
        Self { jitter: Some(fastrand::Rng::with_seed(seed)), ..self }
    }

    fn unit(&self, core: usize) -> Outcome<&Unit> {
        let missing = || DeviceError::Failed(format!("the simulator has no core {core}"));
        self.units.get(core).ok_or_else(missing)
    }

    fn host_access(&mut self, address: u64, size: usize) -> Outcome<&mut [u8]> {
        let outside = || format!("the simulator has no memory at {address:#x}");
        bytes_at(&mut self.ddr, address, size).ok_or_else(|| DeviceError::Failed(outside()))
    }

    fn start(&mut self, core: usize) {
        let unit = &mut self.units[core];
        let size = unit.registers[Register::Instructions as usize] as usize * BYTES;
        let own = self.architecture.core();
        // The regions' sizes are no business of the hardware's.
        let extents = Extents { constant_words: usize::MAX, activation_words: usize::MAX };
        let legal = |bytes| {
            let instruction = Instruction::decode(bytes).ok()?;
            check_alone(&instruction.operation, &own, &extents).is_ok().then_some(instruction)
        };
        let Some(bytes) = bytes_at(&mut self.ddr, unit.address(Register::ProgramPage), size) else {
            (unit.status, unit.timing) = (Status::BusError, None);
            return;
        };
        let program = bytes.as_chunks().0.iter().map(legal).collect();
        let jitter = self.jitter.as_mut().map(fastrand::Rng::fork);
        unit.timing = Some(Timing::new(own, self.architecture.memory(), program, jitter));
        unit.status = Status::Running;
        unit.active.clear();
    }
}

/// The DDR's bytes at `address`, or `None` if any of them lies outside the memory.
fn bytes_at(ddr: &mut Vec<u8>, address: u64, size: usize) -> Option<&mut [u8]> {
    address.checked_add(size as u64).filter(|&end| end <= MEMORY.end)?;
    let start = address.checked_sub(MEMORY.start)? as usize;
    if let Some(more) = (start + size).checked_sub(ddr.len()) {
        ddr.try_reserve(more).ok()?;
        ddr.resize(start + size, 0);
    }
    Some(&mut ddr[start..start + size])
}

impl Unit {
    fn address(&self, register: Register) -> u64 {
        u64::from(self.registers[register as usize]) * PAGE as u64
    }

    fn handle(&mut self, event: Event, core: &Core, ddr: &mut Vec<u8>) -> Outcome<()> {
        let (Event::Start(index) | Event::Finish(index) | Event::Reach(index)) = event;
        let timing = self.timing.as_mut().expect("it is running");
        match (event, timing.program.get(index).and_then(|own| Some(own.as_ref()?.operation))) {
            (Event::Finish(_), _) => self.active.retain(|(other, _)| *other != index),
            (_, Some(Operation::End)) => self.status = Status::Done,
            (_, Some(Operation::Begin(wanted, _))) if wanted == *core => {}
            (_, found @ (None | Some(Operation::Begin(..)))) => {
                timing.counts.dispatched = index;
                self.status = if found.is_none() { Status::Illegal } else { Status::WrongCore };
            }
            (_, Some(operation)) => {
                let accesses = operation.accesses(core.channels);
                let races = |(other, theirs): &&(usize, Vec<Access>)| {
                    timing.program[*other]
                        .is_some_and(|other| other.operation.engine() != operation.engine())
                        && theirs.iter().any(|a| accesses.iter().any(|b| a.conflicts_with(b)))
                };
                if let Some((other, _)) = self.active.iter().find(races) {
                    return Err(DeviceError::Failed(format!(
                        "instructions {other} and {index} use the same words at the same time"
                    )));
                }
                self.active.push((index, accesses));
                let region = match &operation {
                    Operation::Load(own) | Operation::Save(own) => {
                        let page = match own.region {
                            Region::Constants => Register::ConstantsPage,
                            Region::Activations => Register::ActivationsPage,
                        };
                        bytes_at(ddr, self.address(page), own.block().end() * core.channels)
                    }
                    _ => Some(&mut [][..]),
                };
                match region {
                    Some(region) => self.chip.execute(&operation, region),
                    None => self.status = Status::BusError,
                }
            }
        }
        Ok(())
    }
}

impl Device for Simulator {
    fn renewal(&self) -> Option<Renewal> {
        let (architecture, jitter) = (self.architecture.clone(), self.jitter.clone());
        let renewed = move || Self { jitter: jitter.clone(), ..Self::new(&architecture) };
        Some(Box::new(move || Box::new(renewed())))
    }

    fn register(&mut self, core: usize, register: Register) -> Outcome<u32> {
        let unit = self.unit(core)?;
        let counts = unit.timing.as_ref().map_or_else(Counts::default, |timing| timing.counts);
        let sizes = self.architecture.core().numbers().into_iter().map(|size| size as u64);
        let mut listed =
            Register::of_core().zip(sizes).chain(Register::of_engines().zip(counts.busy));
        let value = match register {
            Register::Identity => Register::IDENTITY.into(),
            Register::Status => unit.status as u64,
            Register::Dispatched => counts.dispatched as u64,
            Register::Cycles => counts.cycles,
            Register::WordsRead => counts.words_read,
            Register::WordsWritten => counts.words_written,
            _ => listed
                .find(|(own, _)| *own == register)
                .map_or(unit.registers[register as usize].into(), |(_, value)| value),
        };
        Ok(value.try_into().unwrap_or(u32::MAX))
    }

    fn set_register(&mut self, core: usize, register: Register, value: u32) -> Outcome<()> {
        use Register::{ActivationsPage, ConstantsPage, Control, Instructions, ProgramPage};
        match (register, self.unit(core)?.status) {
            (Control, _) if value & 1 == 0 => self.units[core].status = Status::Idle,
            (Control, Status::Idle) => self.start(core),
            // A run's addresses cannot be changed under it.
            (_, Status::Running) => {}
            (ProgramPage | Instructions | ConstantsPage | ActivationsPage, _) => {
                self.units[core].registers[register as usize] = value;
            }
            _ => {}
        }
        Ok(())
    }

    fn memory(&self) -> Range<u64> {
        MEMORY
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Outcome<()> {
        self.host_access(address, bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Outcome<()> {
        bytes.copy_from_slice(self.host_access(address, bytes.len())?);
        Ok(())
    }

    fn wait(&mut self, core: usize, cycles: u64) -> Outcome<()> {
        let (own, mut events) = (self.architecture.core(), Vec::new());
        let mut requests = vec![[false; 2]; self.units.len()];
        for _ in 0..cycles {
            if self.unit(core)?.status != Status::Running {
                break;
            }
            for (request, unit) in requests.iter_mut().zip(&self.units) {
                let timing = unit.timing.as_ref().filter(|_| unit.status == Status::Running);
                *request = timing.map_or([false; 2], Timing::wants);
            }
            self.bus.grant(requests.as_flattened_mut());
            for (unit, &granted) in self.units.iter_mut().zip(&requests) {
                let running = unit.timing.as_mut().filter(|_| unit.status == Status::Running);
                let Some(timing) = running else { continue };
                timing.tick(granted, &mut events);
                events.drain(..).try_for_each(|event| unit.handle(event, &own, &mut self.ddr))?;
            }
        }
        Ok(())
    }
}
