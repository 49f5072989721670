//! Runs the kernels' own source on the host, to verify them.
//!
//! A kernel is compiled against `kernels/platform/emulator.h`, whose primitives are the functions in
//! [`calls`]. Each thread of a block is a coroutine, and [`schedule`] runs them in a random order.

#![allow(unsafe_code)]

mod block;
mod calls;
mod instructions;
mod queue;
mod schedule;
mod shared;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    io::Write,
    ops::AddAssign,
    sync::Arc,
    time::{Duration, Instant},
};

use fewmul_compiler::{CacheLock, DeviceError};
use fewmul_ir::interrupt;
use serde::Serialize;

use self::{
    calls::Calls,
    queue::{InFlight, Node},
    schedule::Scheduler,
};
use crate::{
    Capacity, Driver, Hardware, Outcome, Target,
    driver::{Address, GraphHandle, Handle, Launch, Role, Transfer},
    library::describe,
    toolchain::Image,
};

/// A NaN in fp32 and in fp16, and a huge index.
const POISON: u8 = 0xff;
const ALIGNMENT: usize = 256;

/// What kernels have asked for. No cache is modelled, so a byte that is read twice counts twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// The kernels that ran.
    pub launches: u64,
    /// Bytes from global memory.
    pub global_read_bytes: u64,
    /// Bytes to global memory.
    pub global_written_bytes: u64,
    /// Bytes from and to shared memory.
    pub shared_bytes: u64,
    /// Bytes that lanes traded by shuffles or DPP.
    pub lane_bytes: u64,
    /// The cycles that accesses to shared memory lost by meeting on a bank.
    pub bank_conflicts: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.launches += other.launches;
        self.global_read_bytes += other.global_read_bytes;
        self.global_written_bytes += other.global_written_bytes;
        self.shared_bytes += other.shared_bytes;
        self.lane_bytes += other.lane_bytes;
        self.bank_conflicts += other.bank_conflicts;
    }
}

/// A [`Driver`] without a GPU.
pub struct Emulator {
    target: Target,
    capacity: usize,
    state: CacheLock<State>,
}

#[derive(Default)]
struct State {
    /// By their aligned addresses. Each has room for aligning.
    memory: BTreeMap<Address, Vec<u8>>,
    modules: HashMap<usize, libloading::Library>,
    pinned: HashMap<Address, Vec<u8>>,
    in_flight: Vec<InFlight>,
    graphs: HashMap<usize, Arc<[Node]>>,
    /// Numbers the modules and the graphs, and seeds the launches, so that a fault repeats.
    calls: usize,
    counts: Option<Counts>,
    scheduler: Scheduler,
}

impl State {
    fn free_bytes(&self, capacity: usize) -> usize {
        capacity - self.memory.values().map(|bytes| bytes.len() - ALIGNMENT).sum::<usize>()
    }

    fn span(&mut self, address: Address, bytes: usize) -> Outcome<&mut [u8]> {
        let inside = self.memory.range_mut(..=address).next_back().and_then(|(&start, memory)| {
            let (skipped, length) =
                (start as usize - memory.as_ptr().addr(), memory.len() - ALIGNMENT);
            memory[skipped..][..length].get_mut((address - start) as usize..)?.get_mut(..bytes)
        });
        inside.ok_or_else(|| failed(format!("{bytes} bytes at {address:#x} are not allocated")))
    }
}

fn failed(problem: impl std::fmt::Display) -> DeviceError {
    DeviceError::Failed(format!("{}: {problem}", Emulator::NAME))
}

impl Emulator {
    /// The device's name.
    pub const NAME: &str = "gpu-emulator";

    /// It has as much memory as `hardware`, if the host does.
    pub fn new(hardware: &Hardware) -> Self {
        let (target, capacity) = (hardware.target.clone(), hardware.memory_bytes);
        Self { target, capacity, state: CacheLock::default() }
    }

    /// Gives the counts since the last call, and starts or stops counting. That is slow.
    pub fn count(&self, goes_on: bool) -> Counts {
        std::mem::replace(&mut self.state.lock().counts, goes_on.then(Counts::default))
            .unwrap_or_default()
    }
}

impl Driver for Emulator {
    fn free_bytes(&self) -> Outcome<usize> {
        Ok(self.state.lock().free_bytes(self.capacity))
    }

    fn allocate(&self, bytes: usize) -> Outcome<Address> {
        let (mut state, mut memory) = (self.state.lock(), Vec::new());
        if bytes > state.free_bytes(self.capacity)
            || memory.try_reserve_exact(bytes + ALIGNMENT).is_err()
        {
            return Err(DeviceError::OutOfMemory { bytes: Some(bytes) });
        }
        memory.resize(bytes + ALIGNMENT, POISON);
        let address =
            memory.as_mut_ptr().expose_provenance().next_multiple_of(ALIGNMENT) as Address;
        state.memory.insert(address, memory);
        Ok(address)
    }

    fn free(&self, address: Address) -> Outcome<()> {
        let memory = self.state.lock().memory.remove(&address);
        memory.map(drop).ok_or_else(|| failed(format!("{address:#x} is not allocated")))
    }

    fn upload(&self, to: Address, bytes: &[u8]) -> Outcome<()> {
        self.state.lock().span(to, bytes.len()).map(|span| span.copy_from_slice(bytes))
    }

    fn download(&self, from: Address, bytes: &mut [u8]) -> Outcome<()> {
        self.state.lock().span(from, bytes.len()).map(|span| bytes.copy_from_slice(span))
    }

    fn load(&self, image: &Arc<Image>, shared_bytes: usize) -> Outcome<Handle> {
        let Capacity { shared_bytes: all, reserved_bytes, .. } = Capacity::of(&self.target);
        let most = if self.target.copies_async { all - reserved_bytes } else { 64 << 10 };
        if shared_bytes > most {
            return Err(failed(format!("{shared_bytes} bytes of shared memory are over {most}")));
        }
        let mut file = tempfile::NamedTempFile::new().map_err(failed)?;
        file.write_all(&image.code).map_err(failed)?;
        let refused = |error| failed(describe(&error));
        // SAFETY: an `Image` is one of this crate's kernels. If the host can load it, it was compiled
        // against `emulator.h`, which gives it these two functions and no code that runs on loading.
        let (library, function) = unsafe {
            let library = libloading::Library::new(file.path()).map_err(refused)?;
            let connect = library.get::<unsafe extern "C" fn(&'static Calls)>("connect_emulator");
            connect.map_err(refused)?(&calls::CALLS);
            let function = *library.get::<schedule::Entry>("run_thread").map_err(refused)?;
            (library, function as usize)
        };
        let state = &mut *self.state.lock();
        state.calls += 1;
        state.modules.insert(state.calls, library);
        Ok(Handle { module: state.calls, function })
    }

    fn unload(&self, handle: Handle) -> Outcome<()> {
        let library = self.state.lock().modules.remove(&handle.module);
        library.ok_or_else(|| failed("the kernel is not loaded"))?.close().map_err(failed)
    }

    fn launch(&self, launch: &Launch) -> Outcome<()> {
        let state = &mut *self.state.lock();
        if !state.modules.contains_key(&launch.handle.module) {
            return Err(failed("the kernel is not loaded"));
        }
        for argument in launch.arguments.iter().filter(|_| launch.stream.is_none()) {
            let span = state.span(argument.address, argument.bytes)?;
            if argument.role == Role::Begins {
                span.fill(POISON);
            }
        }
        state.calls += 1;
        let (seed, is_counting) = (state.calls as u64, state.counts.is_some());
        // SAFETY: the checks above found the module loaded and the arguments allocated, and the lock
        // keeps them so. With a stream, the caller of the unsafe `Gradient::launch` guarantees the
        // arguments.
        let outcome = unsafe { state.scheduler.run(launch, &self.target, seed, is_counting) };
        let counts = outcome
            .map_err(|fault| failed(format!("in the kernel '{}', {fault}", launch.family)))?;
        state.counts.iter_mut().for_each(|total| *total += counts);
        Ok(())
    }

    fn time(&self, work: &mut dyn FnMut() -> Outcome<()>) -> Outcome<Duration> {
        let start = Instant::now();
        work().map(|()| start.elapsed())
    }

    fn allocate_pinned(&self, bytes: usize) -> Outcome<Address> {
        let mut memory = Vec::new();
        let refusal = |_| DeviceError::OutOfMemory { bytes: Some(bytes) };
        memory.try_reserve_exact(bytes).map_err(refusal)?;
        memory.resize(bytes, POISON);
        let address = memory.as_mut_ptr().expose_provenance() as Address;
        self.state.lock().pinned.insert(address, memory);
        Ok(address)
    }

    fn free_pinned(&self, address: Address) -> Outcome<()> {
        let memory = self.state.lock().pinned.remove(&address);
        memory.map(drop).ok_or_else(|| failed(format!("{address:#x} is not page-locked")))
    }

    fn copy(&self, transfer: &Transfer) -> Outcome<()> {
        self.state.lock().copy(transfer)
    }

    fn wait(&self) -> Outcome<()> {
        self.state.lock().land_copies();
        Ok(())
    }

    fn build_graph(&self, launches: &[Launch]) -> Outcome<GraphHandle> {
        let state = &mut *self.state.lock();
        state.calls += 1;
        state.graphs.insert(state.calls, launches.iter().map(Node::of).collect());
        Ok(GraphHandle(state.calls))
    }

    /// A graph may take minutes here, so an interrupt ends it early. Its caller then sees that too.
    fn launch_graph(&self, graph: GraphHandle) -> Outcome<()> {
        let nodes = self.state.lock().graphs.get(&graph.0).cloned();
        let nodes = nodes.ok_or_else(|| failed("the graph is not built"))?;
        let mut until_stopped = nodes.iter().take_while(|_| !interrupt::requested());
        until_stopped.try_for_each(|node| self.launch(&node.launch()))
    }

    fn destroy_graph(&self, graph: GraphHandle) -> Outcome<()> {
        let nodes = self.state.lock().graphs.remove(&graph.0);
        nodes.map(drop).ok_or_else(|| failed("the graph is not built"))
    }
}
