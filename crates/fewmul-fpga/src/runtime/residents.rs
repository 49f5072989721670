//! The programs and constants that stay in a device's memory from run to run.

use std::{
    ops::Range,
    sync::{Arc, Weak},
};

use fewmul_compiler::DeviceError;

use super::{Job, pages};
use crate::{
    device::{Device, Outcome},
    isa::PAGE,
};

/// Each resident block of bytes with its addresses, from the lowest address on.
#[derive(Default)]
pub struct Residents(Vec<(Weak<Vec<u8>>, Range<u64>)>);

impl Residents {
    /// The addresses of the program, of the constants, and of `free` bytes after all that is resident.
    pub fn place(&mut self, device: &mut dyn Device, job: &Job, free: u64) -> Outcome<[u64; 3]> {
        let (memory, blocks) = (device.memory(), [job.program, job.constants]);
        let start = memory.start.next_multiple_of(PAGE as u64);
        let end = |own: &Self| own.0.last().map_or(start, |(_, range)| range.end);
        let find = |own: &Self, block: &Arc<Vec<u8>>| {
            let found = own.0.iter().find(|(weak, _)| weak.as_ptr() == Arc::as_ptr(block));
            found.map(|(_, range)| range.start)
        };
        let needed = |own: &Self| {
            let absent = blocks.iter().filter(|block| find(own, block).is_none());
            absent.map(|block| pages(block.len())).sum::<u64>() + free
        };
        let has_gaps = self.0.iter().any(|(weak, _)| weak.strong_count() == 0);
        if has_gaps || end(self) + needed(self) > memory.end {
            self.0.clear();
        }
        if end(self) + needed(self) > memory.end {
            return Err(DeviceError::OutOfMemory { bytes: Some(needed(self) as usize) });
        }
        let mut addresses = [0; 3];
        for (address, block) in addresses.iter_mut().zip(blocks) {
            *address = find(self, block).unwrap_or(end(self));
            if find(self, block).is_none() {
                device.write(*address, block)?;
                self.0.push((Arc::downgrade(block), *address..*address + pages(block.len())));
            }
        }
        addresses[2] = end(self);
        Ok(addresses)
    }
}
