//! The driver for cores on a board: their registers and interrupts through UIO, and their memory through
//! u-dma-buf. The cores' port is not coherent with the processor's caches.
//!
//! Each write is cleaned out of the cache at once, so no dirty line can be evicted over what a core writes.
//! Each read first invalidates its lines, which the processor may have prefetched during a run.

#[cfg(target_os = "linux")]
mod buffer;
#[cfg(target_os = "linux")]
mod files;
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
/// A multiple of the bytes in any cache's line.
const LINE: u64 = 128;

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
        let buffer = self.0.buffer();
        if address < buffer.start
            || address.checked_add(size as u64).is_none_or(|end| end > buffer.end)
        {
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
        // A line goes back whole, so a stale copy of it would undo what a core wrote beside these bytes.
        if lines != (offset..offset + bytes.len() as u64) {
            let first = lines.start..lines.end.min(lines.start + LINE);
            let last = (lines.end - 1) / LINE * LINE..lines.end;
            self.0.synchronise(first, Owner::Host).map_err(failed)?;
            self.0.synchronise(last, Owner::Host).map_err(failed)?;
        }
        self.0.write(offset, bytes).map_err(failed)?;
        self.0.synchronise(lines, Owner::Cores).map_err(failed)
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Outcome<()> {
        let (offset, lines) = self.offsets(address, bytes.len())?;
        if bytes.is_empty() {
            return Ok(());
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 0x7000_0000;
    const BYTES: usize = 600;

    /// Memory behind a cache that holds every line, and changes it only when it is told to.
    struct Incoherent {
        cache: [u8; BYTES],
        memory: [u8; BYTES],
    }

    impl System for Incoherent {
        fn load(&mut self, _: usize, _: usize) -> io::Result<u32> {
            unreachable!()
        }

        fn store(&mut self, _: usize, _: usize, _: u32) -> io::Result<()> {
            unreachable!()
        }

        fn unmask(&mut self, _: usize) -> io::Result<()> {
            unreachable!()
        }

        fn sleep(&mut self, _: usize, _: Duration) -> io::Result<()> {
            unreachable!()
        }

        fn buffer(&self) -> Range<u64> {
            START..START + BYTES as u64
        }

        fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
            self.cache[offset as usize..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        }

        fn read(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
            bytes.copy_from_slice(&self.cache[offset as usize..][..bytes.len()]);
            Ok(())
        }

        fn synchronise(&mut self, offsets: Range<u64>, owner: Owner) -> io::Result<()> {
            let lines = offsets.start as usize..offsets.end as usize;
            let (cache, memory) = (&mut self.cache[lines.clone()], &mut self.memory[lines]);
            match owner {
                Owner::Host => cache.copy_from_slice(memory),
                Owner::Cores => memory.copy_from_slice(cache),
            }
            Ok(())
        }
    }

    /// A core has written ones everywhere, and the cache still has zeros.
    fn stale() -> Board<Incoherent> {
        Board(Incoherent { cache: [0; BYTES], memory: [1; BYTES] })
    }

    #[test]
    fn a_write_keeps_what_a_core_wrote_beside_it() {
        for written in [5..9, 100..300, 128..200, 100..256, 128..384, 500..590, 7..7, 0..BYTES] {
            let (mut board, mut expected) = (stale(), [1; BYTES]);
            expected[written.clone()].fill(2);
            board.write(START + written.start as u64, &expected[written.clone()]).unwrap();
            assert_eq!(board.0.memory, expected, "{written:?}");
            let mut seen = [0; BYTES];
            board.read(START, &mut seen).unwrap();
            assert_eq!(seen, expected, "{written:?}");
        }
    }

    #[test]
    fn an_address_outside_the_buffer_is_an_error() {
        for address in [START - 1, START + BYTES as u64 - 1, u64::MAX] {
            assert!(matches!(stale().write(address, &[0; 2]), Err(DeviceError::Failed(_))));
            assert!(matches!(stale().read(address, &mut [0; 2]), Err(DeviceError::Failed(_))));
        }
    }
}
