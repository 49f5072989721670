//! What the emulator keeps for later: copies that nobody has waited for, and graphs.

use std::{ptr, slice};

use super::State;
use crate::{
    Outcome,
    driver::{Address, Argument, Handle, Launch, Location, Transfer},
};

/// A [`Launch`] that owns its arguments. They are checked again each time that it runs, which finds a
/// graph that has outlived its memory or its kernels.
pub struct Node {
    family: &'static str,
    handle: Handle,
    blocks: usize,
    threads: usize,
    shared_bytes: usize,
    arguments: Vec<Argument>,
}

impl Node {
    pub fn of(launch: &Launch) -> Self {
        let Launch { family, handle, blocks, threads, shared_bytes, arguments, .. } = *launch;
        Self { family, handle, blocks, threads, shared_bytes, arguments: arguments.to_vec() }
    }

    pub fn launch(&self) -> Launch<'_> {
        let Self { family, handle, blocks, threads, shared_bytes, ref arguments } = *self;
        Launch { family, handle, blocks, threads, shared_bytes, arguments, stream: None }
    }
}

/// Bytes on their way out of the emulator's memory. They land only at the next wait, which finds a
/// caller that reads them too early.
pub struct InFlight {
    to: Address,
    bytes: Vec<u8>,
}

impl State {
    pub(super) fn copy(&mut self, &Transfer { from, to, bytes }: &Transfer) -> Outcome<()> {
        let source = match from {
            Location::Own(address) => self.span(address, bytes)?.to_vec(),
            Location::Host(address) | Location::Shared(address) => {
                let start = ptr::with_exposed_provenance(address as usize);
                // SAFETY: a `Transfer` is made only of live memory, and all the emulator's is the host's.
                unsafe { slice::from_raw_parts(start, bytes) }.to_vec()
            }
        };
        match to {
            Location::Own(address) => self.span(address, bytes)?.copy_from_slice(&source),
            Location::Host(to) | Location::Shared(to) => {
                self.in_flight.push(InFlight { to, bytes: source });
            }
        }
        Ok(())
    }

    pub(super) fn land_copies(&mut self) {
        for InFlight { to, bytes } in self.in_flight.drain(..) {
            let start = ptr::with_exposed_provenance_mut(to as usize);
            // SAFETY: the maker of a `Transfer` keeps its target alive and unused until it has waited, and
            // no wait has ended since this one was queued.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, bytes.len()) };
        }
    }
}
