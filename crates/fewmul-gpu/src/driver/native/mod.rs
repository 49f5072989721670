//! The calls that CUDA's driver API and HIP have in common, up to their names.

#![allow(unsafe_code)]

pub mod graph;

use std::{
    collections::HashMap,
    ffi::{c_char, c_int, c_uint, c_ulonglong, c_void},
    ptr,
    sync::Arc,
    time::Duration,
};

use fewmul_compiler::{CacheLock, DeviceError};

use self::graph::Graph;
use super::{Address, Driver, Handle, Launch, Stream};
use crate::{
    Outcome,
    library::{Function, checked, functions},
    toolchain::Image,
};

/// A context, a stream, an event, a module or a function. Each is a pointer that only the driver follows.
pub type Opaque = usize;

/// These have the same values in CUDA and HIP.
const OUT_OF_MEMORY: c_int = 2;
pub const NO_DEVICE: c_int = 100;
pub const STREAM_NON_BLOCKING: c_uint = 1;

functions!(Common {
    memory_info = "cuMemGetInfo_v2" | "hipMemGetInfo"(*mut usize, *mut usize);
    allocate = "cuMemAlloc_v2" | "hipMalloc"(*mut Address, usize);
    free = "cuMemFree_v2" | "hipFree"(Address);
    upload = "cuMemcpyHtoDAsync_v2" | "hipMemcpyHtoDAsync"(Address, *const u8, usize, Opaque);
    download = "cuMemcpyDtoHAsync_v2" | "hipMemcpyDtoHAsync"(*mut u8, Address, usize, Opaque);
    load_module = "cuModuleLoadData" | "hipModuleLoadData"(*mut Opaque, *const u8);
    unload_module = "cuModuleUnload" | "hipModuleUnload"(Opaque);
    get_function = "cuModuleGetFunction" | "hipModuleGetFunction"(*mut Opaque, Opaque, *const c_char);
    launch = "cuLaunchKernel" | "hipModuleLaunchKernel"
        (Opaque, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Opaque, *mut *mut c_void, *mut *mut c_void);
    create_stream = "cuStreamCreate" | "hipStreamCreateWithFlags"(*mut Opaque, c_uint);
    await_stream = "cuStreamSynchronize" | "hipStreamSynchronize"(Opaque);
    create_event = "cuEventCreate" | "hipEventCreateWithFlags"(*mut Opaque, c_uint);
    record_event = "cuEventRecord" | "hipEventRecord"(Opaque, Opaque);
    elapsed = "cuEventElapsedTime" | "hipEventElapsedTime"(*mut f32, Opaque, Opaque);
    begin_capture = "cuStreamBeginCapture_v2" | "hipStreamBeginCapture"(Opaque, c_int);
    end_capture = "cuStreamEndCapture" | "hipStreamEndCapture"(Opaque, *mut Opaque);
    destroy_stream = "cuStreamDestroy_v2" | "hipStreamDestroy"(Opaque);
    instantiate = "cuGraphInstantiateWithFlags" | "hipGraphInstantiateWithFlags"(*mut Opaque, Opaque, c_ulonglong);
    destroy_graph = "cuGraphDestroy" | "hipGraphDestroy"(Opaque);
    launch_graph = "cuGraphLaunch" | "hipGraphLaunch"(Opaque, Opaque);
    destroy_executable = "cuGraphExecDestroy" | "hipGraphExecDestroy"(Opaque);
});

/// What CUDA and HIP do differently.
pub trait Context: Send + Sync {
    fn common(&self) -> &Common;

    /// The driver's words for a status.
    fn message(&self, status: c_int) -> String;

    /// Does `work` with the device current on this thread, and then restores what was, since PyTorch
    /// or another library may rely on that.
    fn within<T>(&self, work: impl FnOnce() -> Outcome<T>) -> Outcome<T>;

    /// Lets a function be launched with this much shared memory.
    fn allow_shared(&self, function: Opaque, bytes: usize) -> Outcome<()>;

    fn check(&self, call: &'static str, status: c_int) -> Outcome<()> {
        match status {
            0 => Ok(()),
            OUT_OF_MEMORY => Err(DeviceError::OutOfMemory { bytes: None }),
            _ => Err(DeviceError::Failed(format!("{call}: {} ({status})", self.message(status)))),
        }
    }
}

/// A device with one stream. It is opened once for a process, so the stream and the events are never
/// destroyed.
pub struct Native<C> {
    context: C,
    stream: Opaque,
    events: [Opaque; 2],
    /// Held while the events are in use.
    timing: CacheLock<()>,
    /// The image of each loaded module. HIP does not copy it, and reads it as late as the first launch.
    images: CacheLock<HashMap<Opaque, Arc<Image>>>,
}

impl<C: Context> Native<C> {
    pub fn new(context: C) -> Outcome<Self> {
        let (mut stream, mut events, api) = (0, [0; 2], context.common());
        // SAFETY: `within` makes the device current, and each call writes one handle to a local.
        context.within(|| unsafe {
            checked!(context, api.create_stream, &mut stream, STREAM_NON_BLOCKING)?;
            events.iter_mut().try_for_each(|event| checked!(context, api.create_event, event, 0))
        })?;
        let (timing, images) = Default::default();
        Ok(Self { context, stream, events, timing, images })
    }

    fn with<T>(&self, work: impl FnOnce(&C, &Common) -> Outcome<T>) -> Outcome<T> {
        self.context.within(|| work(&self.context, self.context.common()))
    }
}

impl<C: Context> Driver for Native<C> {
    fn free_bytes(&self) -> Outcome<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: `with` makes the device current, and both pointers are to locals.
        self.with(|own, api| unsafe { checked!(own, api.memory_info, &mut free, &mut total) })?;
        Ok(free)
    }

    fn allocate(&self, bytes: usize) -> Outcome<Address> {
        let mut address = 0;
        // SAFETY: `with` makes the device current, and the only pointer is to the local `address`.
        match self.with(|own, api| unsafe { checked!(own, api.allocate, &mut address, bytes) }) {
            Err(DeviceError::OutOfMemory { .. }) => {
                Err(DeviceError::OutOfMemory { bytes: Some(bytes) })
            }
            outcome => outcome.map(|()| address),
        }
    }

    fn free(&self, address: Address) -> Outcome<()> {
        // SAFETY: the driver refuses an address that is not its own, and waits for kernels that use it.
        self.with(|own, api| unsafe { checked!(own, api.free, address) })
    }

    fn upload(&self, to: Address, bytes: &[u8]) -> Outcome<()> {
        // SAFETY: the driver reads only `bytes`, which stays borrowed until the wait has ended the copy.
        self.with(|own, api| unsafe {
            checked!(own, api.upload, to, bytes.as_ptr(), bytes.len(), self.stream)?;
            checked!(own, api.await_stream, self.stream)
        })
    }

    fn download(&self, from: Address, bytes: &mut [u8]) -> Outcome<()> {
        // SAFETY: the driver writes only `bytes`, which stays borrowed until the wait has ended the copy.
        self.with(|own, api| unsafe {
            checked!(own, api.download, bytes.as_mut_ptr(), from, bytes.len(), self.stream)?;
            checked!(own, api.await_stream, self.stream)
        })
    }

    fn load(&self, image: &Arc<Image>, shared_bytes: usize) -> Outcome<Handle> {
        let mut handle = Handle::default();
        let code = image.code.as_ptr();
        // SAFETY: only this crate makes an `Image`, from a compiler's whole output, and `images` keeps it
        // until its module is unloaded.
        self.with(|own, api| unsafe { checked!(own, api.load_module, &mut handle.module, code) })?;
        self.images.lock().insert(handle.module, Arc::clone(image));
        let name = image.entry_point.as_ptr();
        // SAFETY: the module has just been loaded, the name ends in a zero, and the result is a local.
        let found = self.with(|own, api| unsafe {
            checked!(own, api.get_function, &mut handle.function, handle.module, name)?;
            own.allow_shared(handle.function, shared_bytes)
        });
        found.map(|()| handle).or_else(|error| self.unload(handle).and(Err(error)))
    }

    fn unload(&self, handle: Handle) -> Outcome<()> {
        // The lock is held throughout, because the driver may give the next module the same handle.
        let mut images = self.images.lock();
        if !images.contains_key(&handle.module) {
            return Err(DeviceError::Failed("the kernel is not loaded".to_owned()));
        }
        // SAFETY: `images` shows that the module is loaded. The wait ends its launches on our stream, and
        // `Gradient::launch` never lets a module go that has run on another's.
        self.with(|own, api| unsafe {
            checked!(own, api.await_stream, self.stream)?;
            checked!(own, api.unload_module, handle.module)
        })?;
        images.remove(&handle.module);
        Ok(())
    }

    fn launch(&self, launch: &Launch) -> Outcome<()> {
        let too_large = |_| DeviceError::Failed(format!("{} blocks are too many", launch.blocks));
        let blocks = c_uint::try_from(launch.blocks).map_err(too_large)?;
        let (threads, shared) = (launch.threads as c_uint, launch.shared_bytes as c_uint);
        let mut addresses =
            Vec::from_iter(launch.arguments.iter().map(|argument| argument.address));
        let mut parameters = [addresses.as_mut_ptr().cast::<c_void>()];
        let (function, parameters) = (launch.handle.function, parameters.as_mut_ptr());
        let (stream, none) = (launch.stream.unwrap_or(self.stream), ptr::null_mut());
        self.with(|own, Common { launch: Function { name, call }, .. }| {
            // SAFETY: the kernel's one parameter is a struct of as many addresses, which the call copies.
            // This crate makes a `Launch` only with buffers of the sizes that its kernel was generated for.
            let status = unsafe {
                call(function, blocks, 1, 1, threads, 1, 1, shared, stream, parameters, none)
            };
            own.check(name, status)
        })
    }

    fn time(&self, work: &mut dyn FnMut() -> Outcome<()>) -> Outcome<Duration> {
        let (_timing, [start, end], mut milliseconds) = (self.timing.lock(), self.events, 0.0);
        // SAFETY: the events and the stream from `new` are never destroyed, and the result is a local.
        self.with(|own, api| unsafe {
            checked!(own, api.record_event, start, self.stream)?;
            work()?;
            checked!(own, api.record_event, end, self.stream)?;
            checked!(own, api.await_stream, self.stream)?;
            checked!(own, api.elapsed, &mut milliseconds, start, end)
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    fn time_replays(
        &self,
        work: &mut dyn FnMut(Option<Stream>) -> Outcome<()>,
        count: usize,
    ) -> Outcome<Vec<Duration>> {
        self.with(|own, _| {
            Graph::with_captured(own, work, |graph| {
                let timed = |_| {
                    // This keeps the device busy while the host queues the events and the timed replay.
                    graph.launch(self.stream)?;
                    self.time(&mut || graph.launch(self.stream))
                };
                (0..count).map(timed).collect()
            })
        })
    }
}
