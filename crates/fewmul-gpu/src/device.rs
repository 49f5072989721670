//! A driver and its compiler, and handles that give memory and kernels back when they are dropped.

use std::{
    collections::{HashMap, HashSet},
    ffi::CString,
    num::NonZero,
    process,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use fewmul_compiler::{AlgorithmId, CacheLock, DeviceError, Failure};
use fewmul_ir::{Fault, interrupt};

use crate::{
    Driver, Emulator, Format, Hardware, Libraries, Outcome, Target, Toolchain, Vendor,
    driver::{self, Address, Handle, Stream},
    kernel::{Kernel, entry_point},
    toolchain::{Cache, Host, Image},
};

/// A GPU that is open, or the emulator.
pub struct Device {
    /// What steps are reported to run on.
    pub name: &'static str,
    /// Its model and its figures.
    pub hardware: Hardware,
    driver: Arc<dyn Driver>,
    /// The process that has opened it.
    owner: u32,
    pub(crate) toolchain: Box<dyn Toolchain>,
    cache: Cache,
    /// The algorithms that have passed their check here.
    pub(crate) trusted: CacheLock<HashSet<(AlgorithmId, Format)>>,
    /// Whether a graph has passed its check here.
    pub(crate) trusts_graphs: AtomicBool,
    /// Whether later sessions go without those checks.
    pub(crate) waives_checks: AtomicBool,
    /// Why something could not be given back. A destructor has nobody to tell, so the next run does.
    late_failure: CacheLock<Option<DeviceError>>,
}

type Opened = HashMap<(Vendor, usize), Arc<Device>>;

impl Device {
    /// A device from its parts.
    pub fn new(
        name: &'static str,
        hardware: Hardware,
        driver: Arc<dyn Driver>,
        toolchain: Box<dyn Toolchain>,
        cache: Cache,
    ) -> Arc<Self> {
        let (trusted, trusts_graphs, waives_checks, late_failure) = Default::default();
        let owner = process::id();
        Arc::new(Self {
            name,
            hardware,
            driver,
            owner,
            toolchain,
            cache,
            trusted,
            trusts_graphs,
            waives_checks,
            late_failure,
        })
    }

    /// A vendor's devices, or for each why it cannot be used. This opens none of them.
    pub fn list(vendor: Vendor, libraries: &Libraries) -> Outcome<Vec<Outcome<Hardware>>> {
        let platform = driver::platform(vendor, libraries)?;
        let devices = platform.devices()?;
        if devices.is_empty() {
            let problem = format!("the {} driver is installed, but finds no GPU", vendor.device());
            return Err(DeviceError::Unavailable(problem));
        }
        let with_compiler = |own: Hardware| {
            let takes_ptx = platform.toolchain(libraries, &own.target)?.makes_ptx(&own.target);
            Ok(Hardware { takes_ptx, ..own })
        };
        Ok(devices.into_iter().map(|device| device.and_then(with_compiler)).collect())
    }

    /// Opens a vendor's device. A process opens each only once, and later calls share it.
    pub fn open(vendor: Vendor, ordinal: usize, libraries: &Libraries) -> Outcome<Arc<Self>> {
        static OPENED: LazyLock<CacheLock<Opened>> = LazyLock::new(CacheLock::default);
        let mut opened = OPENED.lock();
        if let Some(device) = opened.get(&(vendor, ordinal)) {
            return device.driver().map(|_| Arc::clone(device));
        }
        let (name, devices) = (vendor.device(), Self::list(vendor, libraries)?);
        let last = devices.len() - 1;
        let missing = format!("there is no {name}:{ordinal}; the last is {name}:{last}");
        let hardware =
            devices.into_iter().nth(ordinal).ok_or(DeviceError::Unavailable(missing))??;
        let platform = driver::platform(vendor, libraries)?;
        let toolchain = platform.toolchain(libraries, &hardware.target)?;
        let device =
            Self::new(name, hardware, platform.open(ordinal)?.into(), toolchain, Cache::of_user());
        Ok(Arc::clone(opened.entry((vendor, ordinal)).or_insert(device)))
    }

    /// An emulator of `target`, as a device and as itself.
    pub fn emulated(target: Target, cache: Cache) -> Outcome<(Arc<Self>, Arc<Emulator>)> {
        let hardware = Hardware::typical(target);
        let emulator = Arc::new(Emulator::new(&hardware));
        let device =
            Self::new(Emulator::NAME, hardware, emulator.clone(), Box::new(Host::find()?), cache);
        Ok((device, emulator))
    }

    /// Whether it is anything but the emulator, which the tests have checked and whose times mean nothing.
    pub(crate) fn is_real(&self) -> bool {
        self.name != Emulator::NAME
    }

    /// Lets later sessions use it unchecked. It is for tests with a driver that runs no kernel.
    pub fn waive_checks(&self) {
        self.waives_checks.store(true, Relaxed);
    }

    /// The stream that all its work goes to. The emulator has none.
    pub fn stream(&self) -> Outcome<Option<Stream>> {
        Ok(self.driver()?.stream())
    }

    /// Waits for all that any library has given it to do.
    pub fn synchronize(&self) -> Outcome<()> {
        self.driver()?.wait_for_device()
    }

    /// Its driver, unless this is a forked child.
    pub(crate) fn driver(&self) -> Outcome<&dyn Driver> {
        driver::refuse_forked(self.owner).map(|()| &*self.driver)
    }

    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize) -> Outcome<Allocation> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let address = self.driver()?.allocate(bytes.max(1))?;
        Ok(Allocation { device: Arc::clone(self), address, serial: COUNT.fetch_add(1, Relaxed) })
    }

    fn image_of(&self, kernel: &Kernel) -> Outcome<Arc<Image>> {
        let code = self.cache.compile(&*self.toolchain, &kernel.source, &self.hardware.target)?;
        let entry_point = CString::new(entry_point(kernel.family)).expect("a name has no zero");
        Ok(Arc::new(Image { code, entry_point }))
    }

    /// Compiles whatever the cache lacks, on all the cores.
    pub(crate) fn compile(&self, kernels: &[&Kernel]) -> Result<Vec<Arc<Image>>, Failure> {
        let next = AtomicUsize::new(0);
        let work = || {
            let mut done = Vec::new();
            loop {
                // Only the caller's thread hears of an interrupt, so it stops the others.
                if interrupt::requested() {
                    next.store(kernels.len(), Relaxed);
                }
                let i = next.fetch_add(1, Relaxed);
                let Some(kernel) = kernels.get(i) else { return done };
                done.push((i, self.image_of(kernel)));
            }
        };
        let workers = thread::available_parallelism().map_or(1, NonZero::get).min(kernels.len());
        let mut images = thread::scope(|scope| {
            // The compilers recurse deeply.
            let start =
                |_| thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work).ok();
            let (workers, mut done) = (Vec::from_iter((1..workers).filter_map(start)), work());
            done.extend(workers.into_iter().flat_map(|own| own.join().expect("it does not panic")));
            done
        });
        if images.len() < kernels.len() {
            return Err(Fault::Interrupted.into());
        }
        images.sort_by_key(|(i, _)| *i);
        images.into_iter().map(|(_, image)| Ok(image?)).collect()
    }

    pub(crate) fn load(
        self: &Arc<Self>,
        image: &Arc<Image>,
        shared_bytes: usize,
    ) -> Outcome<Module> {
        Ok(Module { handle: self.driver()?.load(image, shared_bytes)?, device: Arc::clone(self) })
    }

    pub(crate) fn take_late_failure(&self) -> Outcome<()> {
        self.late_failure.lock().take().map_or(Ok(()), Err)
    }

    pub(crate) fn give_back(&self, call: impl FnOnce(&dyn Driver) -> Outcome<()>) {
        if let Err(error) = self.driver().and_then(call) {
            self.late_failure.lock().get_or_insert(error);
        }
    }
}

/// Memory on a device.
pub(crate) struct Allocation {
    device: Arc<Device>,
    pub address: Address,
    /// Tells it from an earlier allocation at the same address.
    pub serial: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.device.give_back(|driver| driver.free(self.address));
    }
}

/// A loaded kernel.
pub(crate) struct Module {
    device: Arc<Device>,
    pub handle: Handle,
}

impl Drop for Module {
    fn drop(&mut self) {
        self.device.give_back(|driver| driver.unload(self.handle));
    }
}
