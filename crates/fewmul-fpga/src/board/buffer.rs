//! The memory that the cores share with the host: a u-dma-buf, mapped through the processor's cache.
//!
//! That module's `read` and `write` copy through an uncached mapping. Its `mmap` gives a cached one on Arm,
//! unless the file was opened with `O_SYNC`, `sync_mode` is above 4, or `quirk_mmap_mode` is 1.
//!
//! No fence is needed here. The compiler cannot move a copy across the system call that cleans or
//! invalidates the cache, and the kernel ends both with a barrier for the whole system. So a write has
//! reached the DDR before a register starts a core, and a read sees no line from before the call.
//!
//! A forked child inherits the mapping, and the runtime keeps it from using that. `MADV_DONTFORK` would be
//! worse: dropping the child's copy would unmap whatever had come to lie at those addresses.

use std::{
    fs::{File, TryLockError},
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    ptr,
};

use fewmul_compiler::DeviceError;
use memmap2::{MmapOptions, MmapRaw};

use super::{
    Owner,
    files::{invalid, number, open, unavailable},
};
use crate::{device::Outcome, file_lock::Unlocking, isa::PAGE};

/// A command to synchronise has 32 bits for its offset, and as many for its size.
const MOST_BYTES: u64 = u32::MAX as u64;
/// The low bits of a command's size hold its direction.
const SIZE_UNIT: u64 = 16;
/// Above this, `sync_mode` turns the cache off. At 5 the buffer is device memory, where an unaligned copy
/// raises SIGBUS.
const LAST_CACHED_MODE: u64 = 4;

pub struct Buffer {
    mapping: MmapRaw,
    start: u64,
    sync_for_cpu: File,
    sync_for_device: File,
    /// Its lock keeps other sessions away.
    _device: Unlocking,
}

impl Buffer {
    /// `attributes` is the folder that the file `device` has in sysfs.
    pub fn open(device: &Path, attributes: &Path) -> Outcome<Self> {
        let start = number(&attributes.join("phys_addr"))?;
        let size = number(&attributes.join("size"))?.min(MOST_BYTES).min(u64::MAX - start);
        let size = size as usize / PAGE * PAGE;
        let path = attributes.join("sync_mode");
        let mode = number(&path)?;
        if mode > LAST_CACHED_MODE {
            let problem = format!("it is {mode}, which turns the cache off; set it to 1");
            return Err(unavailable(&path, invalid(problem)));
        }
        let locked = Unlocking::from(open(device)?);
        if let Err(TryLockError::WouldBlock) = locked.file.try_lock() {
            let problem = "another session is using the accelerator";
            return Err(DeviceError::Unavailable(problem.to_owned()));
        }
        let mapping = MmapOptions::new().len(size).map_raw(&locked.file);
        let buffer = Self {
            mapping: mapping.map_err(|cause| unavailable(device, cause))?,
            start,
            sync_for_cpu: open(&attributes.join("sync_for_cpu"))?,
            sync_for_device: open(&attributes.join("sync_for_device"))?,
            _device: locked,
        };
        // A process that was killed in mid-write has left dirty lines, which the cache could evict over
        // what the cores write.
        let cleaned = buffer.synchronise(0..size as u64, Owner::Cores);
        cleaned.map(|()| buffer).map_err(|cause| unavailable(attributes, cause))
    }

    /// The physical addresses.
    pub fn addresses(&self) -> Range<u64> {
        self.start..self.start + self.mapping.len() as u64
    }

    /// Where the mapping has `offset`, if it has `size` bytes from there on.
    fn place(&self, offset: u64, size: u64) -> io::Result<*mut u8> {
        if offset.checked_add(size).is_none_or(|end| end > self.mapping.len() as u64) {
            return Err(invalid(format!("the buffer has no {size} bytes at offset {offset}")));
        }
        Ok(self.mapping.as_mut_ptr().wrapping_add(offset as usize))
    }

    #[expect(
        unsafe_code,
        reason = "the cores write to this memory, so no reference may point into it"
    )]
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let target = self.place(offset, bytes.len() as u64)?;
        // SAFETY: `place` has checked that the target lies in the writable mapping that `self` keeps. No
        // reference into that mapping is ever made, so `bytes` lies outside it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) };
        Ok(())
    }

    #[expect(
        unsafe_code,
        reason = "the cores write to this memory, so no reference may point into it"
    )]
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let source = self.place(offset, bytes.len() as u64)?;
        // SAFETY: `place` has checked that the source lies in the mapping that `self` keeps. No reference
        // into that mapping is ever made, so `bytes` lies outside it.
        unsafe { ptr::copy_nonoverlapping(source, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// Cleans these offsets out of the cache for the cores, or invalidates them for the host.
    pub fn synchronise(&self, offsets: Range<u64>, owner: Owner) -> io::Result<()> {
        // The directions are Linux's `DMA_TO_DEVICE` and `DMA_FROM_DEVICE`.
        let (file, direction) = match owner {
            Owner::Cores => (&self.sync_for_device, 1),
            Owner::Host => (&self.sync_for_cpu, 2),
        };
        let (offset, size) = (offsets.start, offsets.end.saturating_sub(offsets.start));
        self.place(offset, size)?;
        if !size.is_multiple_of(SIZE_UNIT) {
            return Err(invalid(format!("{size} bytes are not whole lines of the cache")));
        }
        // One number carries all the arguments, which spares three more writes to sysfs.
        let command = offset << 32 | size | direction << 2 | 1;
        file.write_all_at(format!("{command:#018x}").as_bytes(), 0)
    }
}
