//! Page-locked host memory, which a GPU copies to and from by itself while the host goes on.

#![allow(unsafe_code)]

use std::{cell::Cell, marker::PhantomData, ops::Range, ptr, sync::Arc};

use fewmul_compiler::DeviceError;

use crate::{
    Device, Outcome,
    driver::{Address, Location},
};

/// The system cannot page such memory out, so larger inputs or outputs go without it.
pub const MOST_BYTES: usize = 1 << 30;

/// A staging buffer. Its user waits for a copy before it touches that copy's bytes again.
pub struct Staging {
    device: Arc<Device>,
    address: Address,
    bytes: usize,
    /// It is written through shared references, so threads must not share it.
    _not_sync: PhantomData<Cell<u8>>,
}

impl Staging {
    /// Gives `None` if the system will not lock so much.
    pub fn allocate(device: &Arc<Device>, bytes: usize) -> Outcome<Option<Self>> {
        let address = match device.driver()?.allocate_pinned(bytes) {
            Err(DeviceError::OutOfMemory { .. }) => return Ok(None),
            outcome => outcome?,
        };
        Ok(Some(Self { device: Arc::clone(device), address, bytes, _not_sync: PhantomData }))
    }

    /// Where some of its bytes lie, for a copy.
    pub fn location(&self, range: Range<usize>) -> Location {
        Location::Host(self.start_of(range).addr() as Address)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let start = self.start_of(offset..offset + bytes.len());
        // SAFETY: `start_of` has checked the range, and no reference into this memory is ever made.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, bytes.len()) };
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let start = self.start_of(offset..offset + bytes.len());
        // SAFETY: `start_of` has checked the range, and no reference into this memory is ever made.
        unsafe { ptr::copy_nonoverlapping(start, bytes.as_mut_ptr(), bytes.len()) };
    }

    fn start_of(&self, range: Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.bytes);
        ptr::with_exposed_provenance_mut(self.address as usize + range.start)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.device.give_back(|driver| driver.free_pinned(self.address));
    }
}
