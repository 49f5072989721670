//! The driver for cores on a board: their registers and interrupts through UIO, and their memory through
//! u-dma-buf. The cores' port is not coherent with the processor's caches.

#[cfg(target_os = "linux")]
mod linux;

use std::{
    io,
    ops::Range,
    time::{Duration, Instant},
};

use fewmul_compiler::DeviceError;

use crate::{
    Architecture,
    device::{Device, Outcome, Register, Status},
};

/// The slowest clock that a wait allows for.
const LEAST_HERTZ: f64 = 10e6;

/// Who is to see the latest bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The processor, whose cache has to drop its copy.
    Host,
    /// The cores, for which the cache has to be written back.
    Cores,
}

/// What the operating system offers.
pub trait System: Send {
    /// Reads 32 bits at a byte's offset in a core's registers.
    fn load(&mut self, core: usize, offset: usize) -> io::Result<u32>;

    /// Writes 32 bits at a byte's offset in a core's registers.
    fn store(&mut self, core: usize, offset: usize, value: u32) -> io::Result<()>;

    /// Lets a core's interrupt through. The system masks it each time that it comes.
    fn unmask(&mut self, core: usize) -> io::Result<()>;

    /// Returns when an interrupt has come that no earlier call has seen, or after `timeout`.
    fn sleep(&mut self, core: usize, timeout: Duration) -> io::Result<()>;

    /// The physical addresses of the buffer.
    fn buffer(&self) -> Range<u64>;

    /// Writes at an offset in the buffer, through the cache.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// Reads at an offset in the buffer, through the cache.
    fn read(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    /// Makes these offsets current for `owner`.
    fn synchronise(&mut self, offsets: Range<u64>, owner: Owner) -> io::Result<()>;
}

/// The cores of a system.
pub struct Board<S>(pub S);

/// Opens this machine's cores, and keeps other processes from them.
pub fn open(architecture: &Architecture) -> Outcome<Box<dyn Device>> {
    #[cfg(target_os = "linux")]
    return Ok(Box::new(Board(linux::Linux::open("/".as_ref(), architecture.cores())?)));
    #[cfg(not(target_os = "linux"))]
    Err(DeviceError::Unavailable(format!("the {} needs Linux", architecture.name())))
}

fn failed(cause: io::Error) -> DeviceError {
    DeviceError::Failed(format!("the board has failed: {cause}"))
}

impl<S: System> Board<S> {
    /// The offsets of some bytes, widened to whole lines of any cache.
    fn offsets(&self, address: u64, size: usize) -> Outcome<(u64, Range<u64>)> {
        const LINE: u64 = 128;
        let buffer = self.0.buffer();
        if address < buffer.start || address + size as u64 > buffer.end {
            let problem = format!("the buffer has no {size} bytes at {address:#x}");
            return Err(DeviceError::Failed(problem));
        }
        let offset = address - buffer.start;
        let end = (offset + size as u64).next_multiple_of(LINE).min(buffer.end - buffer.start);
        Ok((offset, offset / LINE * LINE..end))
    }
}

impl<S: System> Device for Board<S> {
    fn register(&mut self, core: usize, register: Register) -> Outcome<u32> {
        self.0.load(core, register.offset()).map_err(failed)
    }

    fn set_register(&mut self, core: usize, register: Register, value: u32) -> Outcome<()> {
        self.0.store(core, register.offset(), value).map_err(failed)
    }

    fn memory(&self) -> Range<u64> {
        self.0.buffer()
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Outcome<()> {
        let (offset, lines) = self.offsets(address, bytes.len())?;
        if bytes.is_empty() {
            return Ok(());
        }
        self.0.write(offset, bytes).map_err(failed)?;
        self.0.synchronise(lines, Owner::Cores).map_err(failed)
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Outcome<()> {
        let (offset, lines) = self.offsets(address, bytes.len())?;
        self.0.synchronise(lines, Owner::Host).map_err(failed)?;
        self.0.read(offset, bytes).map_err(failed)
    }

    fn wait(&mut self, core: usize, cycles: u64) -> Outcome<()> {
        let (start, limit) = (Instant::now(), Duration::from_secs_f64(cycles as f64 / LEAST_HERTZ));
        // The interrupt is level-triggered, so one that rises between the look and the sleep is not lost.
        // One from an earlier run only causes another look.
        while self.register(core, Register::Status)? == Status::Running as u32 {
            let Some(left) = limit.checked_sub(start.elapsed()) else { break };
            self.0.unmask(core).and_then(|()| self.0.sleep(core, left)).map_err(failed)?;
        }
        Ok(())
    }
}
