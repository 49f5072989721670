//! A driver that shows what is asked of it, and can be made to fail.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use fewmul_compiler::DeviceError;
use fewmul_gpu::{
    Device, Driver, Emulator, Hardware, Outcome, Target,
    driver::{Address, GraphHandle, Handle, Launch, Location, Transfer},
    toolchain::{Host, Image},
};

use crate::harness::cache;

/// The emulator, passing for a real device, with a log of the calls.
pub struct Watched {
    emulator: Emulator,
    log: Mutex<Vec<&'static str>>,
    /// After each launch of this family, its result is off by a little. With "graph", graphs do nothing.
    faulty: &'static str,
    /// The calls that fail for want of memory.
    pub refused: Mutex<Vec<&'static str>>,
    /// By its clock, a launch of this family takes a second, and any other no time.
    slowest: &'static str,
}

impl Watched {
    fn note(&self, call: &'static str) -> &Emulator {
        self.log.lock().unwrap().push(call);
        &self.emulator
    }

    fn unless_refused(&self, call: &'static str) -> Outcome<&Emulator> {
        let (emulator, is_refused) =
            (self.note(call), self.refused.lock().unwrap().contains(&call));
        if is_refused { Err(DeviceError::OutOfMemory { bytes: None }) } else { Ok(emulator) }
    }

    pub fn take_log(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}

impl Driver for Watched {
    fn free_bytes(&self) -> Outcome<usize> {
        self.emulator.free_bytes()
    }

    fn allocate(&self, bytes: usize) -> Outcome<Address> {
        self.note("allocate").allocate(bytes)
    }

    fn free(&self, address: Address) -> Outcome<()> {
        self.note("free").free(address)
    }

    fn upload(&self, to: Address, bytes: &[u8]) -> Outcome<()> {
        self.note("upload").upload(to, bytes)
    }

    fn download(&self, from: Address, bytes: &mut [u8]) -> Outcome<()> {
        self.note("download").download(from, bytes)
    }

    fn load(&self, image: &Arc<Image>, shared_bytes: usize) -> Outcome<Handle> {
        self.note("load").load(image, shared_bytes)
    }

    fn unload(&self, handle: Handle) -> Outcome<()> {
        self.note("unload").unload(handle)
    }

    fn launch(&self, launch: &Launch) -> Outcome<()> {
        self.note(launch.family).launch(launch)?;
        match launch.arguments.last().filter(|_| launch.family == self.faulty) {
            Some(result) => self.emulator.upload(result.address, &[0; 16]),
            None => Ok(()),
        }
    }

    fn time(&self, work: &mut dyn FnMut() -> Outcome<()>) -> Outcome<Duration> {
        let before = self.log.lock().unwrap().len();
        work()?;
        let slow =
            self.log.lock().unwrap()[before..].iter().filter(|&&call| call == self.slowest).count();
        Ok(Duration::from_secs(slow as u64) + Duration::from_micros(1))
    }

    fn allocate_pinned(&self, bytes: usize) -> Outcome<Address> {
        self.unless_refused("pin")?.allocate_pinned(bytes)
    }

    fn free_pinned(&self, address: Address) -> Outcome<()> {
        self.note("unpin").free_pinned(address)
    }

    fn copy(&self, transfer: &Transfer) -> Outcome<()> {
        let call = match (transfer.from, transfer.to) {
            (Location::Host(_), _) => "copy up",
            (_, Location::Host(_)) => "copy down",
            _ => "copy within",
        };
        self.unless_refused(call)?.copy(transfer)
    }

    fn wait(&self) -> Outcome<()> {
        self.note("wait").wait()
    }

    fn build_graph(&self, launches: &[Launch]) -> Outcome<GraphHandle> {
        let launches = if self.faulty == "graph" { &[] } else { launches };
        self.unless_refused("build graph")?.build_graph(launches)
    }

    fn launch_graph(&self, graph: GraphHandle) -> Outcome<()> {
        self.note("graph").launch_graph(graph)
    }

    fn destroy_graph(&self, graph: GraphHandle) -> Outcome<()> {
        self.note("destroy graph").destroy_graph(graph)
    }
}

pub fn watched(
    name: &'static str,
    memory_bytes: usize,
    faulty: &'static str,
) -> (Arc<Device>, Arc<Watched>) {
    let hardware = Hardware { memory_bytes, ..Hardware::typical(Target::named("sm_90").unwrap()) };
    watching(name, hardware, faulty)
}

pub fn watching(
    name: &'static str,
    hardware: Hardware,
    faulty: &'static str,
) -> (Arc<Device>, Arc<Watched>) {
    let driver = Arc::new(Watched {
        emulator: Emulator::new(&hardware),
        log: Mutex::default(),
        faulty,
        refused: Mutex::default(),
        slowest: "winograd_lanes",
    });
    (Device::new(name, hardware, driver.clone(), Box::new(Host::find().unwrap()), cache()), driver)
}

pub const PLENTY: usize = 1 << 30;
