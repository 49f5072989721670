//! The few things that fewmul asks of a GPU.

mod cuda;
mod hip;
mod native;

use std::{
    process,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use fewmul_compiler::DeviceError;

use crate::{Hardware, Libraries, Outcome, Target, Toolchain, Vendor, toolchain::Image};

/// A place in a device's memory.
pub type Address = u64;

/// A `CUstream` or a `hipStream_t`.
pub type Stream = usize;

/// A kernel that a driver has loaded.
#[derive(Clone, Copy, Debug, Default)]
pub struct Handle {
    pub(crate) module: usize,
    pub(crate) function: usize,
}

/// A graph of kernels that a driver has built.
#[derive(Clone, Copy, Debug, Default)]
pub struct GraphHandle(pub(crate) usize);

/// One side of a [`Transfer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// The host's memory.
    Host(Address),
    /// The device's, from this driver's [`Driver::allocate`].
    Own(Address),
    /// The device's, whoever has allocated it.
    Shared(Address),
}

impl Location {
    pub(crate) fn of<T>(values: &[T]) -> Self {
        Self::Host(values.as_ptr().expose_provenance() as Address)
    }

    pub(crate) fn of_mut<T>(values: &mut [T]) -> Self {
        Self::Host(values.as_mut_ptr().expose_provenance() as Address)
    }
}

/// A copy, of which at least one side is on the device. Only this crate can make one. It keeps both sides
/// alive, and leaves them alone, until it has [waited](Driver::wait).
#[derive(Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// What is read.
    pub from: Location,
    /// What is written.
    pub to: Location,
    /// The size of each.
    pub bytes: usize,
}

/// What a kernel does with a buffer. Only the emulator holds it to that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It only reads.
    Reads,
    /// It writes, and may read what it replaces.
    Writes,
    /// It is the first to write, so the buffer holds nothing of use yet.
    Begins,
}

/// A buffer that a kernel is given. It sees only the address, in a struct that has one for each.
#[derive(Clone, Copy, Debug)]
pub struct Argument {
    /// Where it starts.
    pub address: Address,
    /// Its size.
    pub bytes: usize,
    /// What the kernel does with it.
    pub role: Role,
}

/// One run of a kernel. Only this crate can make one, so every launch is of a kernel that was generated
/// for buffers of those sizes.
#[derive(Debug)]
#[non_exhaustive]
pub struct Launch<'a> {
    /// The kernel's file, without its ending.
    pub family: &'static str,
    /// The kernel.
    pub handle: Handle,
    /// The size of the grid, which has one axis.
    pub blocks: usize,
    /// The size of a block, which has one axis too.
    pub threads: usize,
    /// The shared memory of a block.
    pub shared_bytes: usize,
    /// In the order of the kernel's `Arguments`.
    pub arguments: &'a [Argument],
    /// Another library's stream, if the arguments are that library's memory.
    pub stream: Option<Stream>,
}

/// One device. Its work happens in the order that it is asked for, from whichever thread.
pub trait Driver: Send + Sync {
    /// The memory that can still be allocated.
    fn free_bytes(&self) -> Outcome<usize>;
    /// Memory that is aligned to 256 bytes.
    fn allocate(&self, bytes: usize) -> Outcome<Address>;
    /// Frees what [`Self::allocate`] has given.
    fn free(&self, address: Address) -> Outcome<()>;
    /// Copies to the device, and waits for that.
    fn upload(&self, to: Address, bytes: &[u8]) -> Outcome<()>;
    /// Copies from the device, and waits for that.
    fn download(&self, from: Address, bytes: &mut [u8]) -> Outcome<()>;
    /// Loads what the device's [`Toolchain`] has made.
    fn load(&self, image: &Arc<Image>, shared_bytes: usize) -> Outcome<Handle>;
    /// Unloads what [`Self::load`] has given.
    fn unload(&self, handle: Handle) -> Outcome<()>;
    /// Starts a kernel. Its faults may only show in a later call that waits.
    fn launch(&self, launch: &Launch) -> Outcome<()>;
    /// Waits for the launches that `work` makes, and tells how long they took by the device's clock.
    fn time(&self, work: &mut dyn FnMut() -> Outcome<()>) -> Outcome<Duration>;
    /// Page-locked memory of the host's, whose copies do not hold the host up.
    fn allocate_pinned(&self, bytes: usize) -> Outcome<Address>;
    /// Frees what [`Self::allocate_pinned`] has given.
    fn free_pinned(&self, address: Address) -> Outcome<()>;
    /// Starts a copy.
    fn copy(&self, transfer: &Transfer) -> Outcome<()>;
    /// Waits for all that has been started.
    fn wait(&self) -> Outcome<()>;
    /// Makes a graph that runs `launches` in order. It runs nothing yet.
    fn build_graph(&self, launches: &[Launch]) -> Outcome<GraphHandle>;
    /// Starts a graph, whose kernels and memory its maker has kept.
    fn launch_graph(&self, graph: GraphHandle) -> Outcome<()>;
    /// Frees what [`Self::build_graph`] has given.
    fn destroy_graph(&self, graph: GraphHandle) -> Outcome<()>;

    /// The stream that its work goes to, if the device has streams. The defaults that follow are for one
    /// without, which no other library can give work to.
    fn stream(&self) -> Option<Stream> {
        None
    }
    /// Holds its later work back until the device's default stream has done what it has now.
    fn follow_default_stream(&self) -> Outcome<()> {
        Ok(())
    }
    /// Waits for the work of every stream, whichever library's it is.
    fn wait_for_device(&self) -> Outcome<()> {
        self.wait()
    }
    /// Whether `_address` is in the device's memory, as far as the driver can tell.
    fn holds(&self, _address: Address) -> Outcome<bool> {
        Ok(true)
    }
}

/// A vendor's driver library, before any device is opened.
pub(crate) trait Platform {
    /// Every device, or why that one cannot be used.
    fn devices(&self) -> Outcome<Vec<Outcome<Hardware>>>;
    /// The compiler whose code for `target` this driver loads.
    fn toolchain(&self, libraries: &Libraries, target: &Target) -> Outcome<Box<dyn Toolchain>>;
    fn open(self: Box<Self>, ordinal: usize) -> Outcome<Box<dyn Driver>>;
}

/// Fails in any process but `owner`. A forked child has a driver's locks and not its threads, so any
/// call might hang.
pub(crate) fn refuse_forked(owner: u32) -> Outcome<()> {
    if process::id() == owner {
        return Ok(());
    }
    let problem = "a forked process cannot use a GPU that its parent has opened or listed";
    Err(DeviceError::Unavailable(problem.to_owned()))
}

pub(crate) fn platform(vendor: Vendor, libraries: &Libraries) -> Outcome<Box<dyn Platform>> {
    /// For each vendor, the process that has loaded its driver, or else 0.
    static OWNERS: [AtomicU32; 2] = [const { AtomicU32::new(0) }; 2];
    if !cfg!(target_os = "linux") {
        return Err(DeviceError::Unavailable(format!("{} needs Linux", vendor.device())));
    }
    let owner = &OWNERS[vendor as usize];
    if let known @ 1.. = owner.load(Relaxed) {
        refuse_forked(known)?;
    }
    let platform: Box<dyn Platform> = match vendor {
        Vendor::Nvidia => Box::new(cuda::Cuda::load(libraries)?),
        Vendor::Amd => Box::new(hip::Hip::load(libraries)?),
    };
    owner.store(process::id(), Relaxed);
    Ok(platform)
}
