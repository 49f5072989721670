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

use self::graph::RawLaunch;
use super::{Address, Driver, GraphHandle, Handle, Launch, Location, Stream, Transfer};
use crate::{
    Outcome,
    library::{Function, checked, functions},
    toolchain::Image,
};

/// A context, a stream, an event, a module or a function. Each is a pointer that only the driver follows.
pub type Opaque = usize;

/// These have the same values in CUDA and HIP.
const INVALID_VALUE: c_int = 1;
const OUT_OF_MEMORY: c_int = 2;
pub const NO_DEVICE: c_int = 100;
const STREAM_NON_BLOCKING: c_uint = 1;
const DEFAULT_STREAM: Opaque = 0;
const EVENT_DISABLE_TIMING: c_uint = 2;
const CAPTURE_MODE_RELAXED: c_int = 2;
const POINTER_DEVICE_ORDINAL: c_int = 9;

functions!(Common {
    memory_info = "cuMemGetInfo_v2" | "hipMemGetInfo"(*mut usize, *mut usize);
    allocate = "cuMemAlloc_v2" | "hipMalloc"(*mut Address, usize);
    free = "cuMemFree_v2" | "hipFree"(Address);
    upload = "cuMemcpyHtoDAsync_v2" | "hipMemcpyHtoDAsync"(Address, *const u8, usize, Opaque);
    download = "cuMemcpyDtoHAsync_v2" | "hipMemcpyDtoHAsync"(*mut u8, Address, usize, Opaque);
    copy = "cuMemcpyDtoDAsync_v2" | "hipMemcpyDtoDAsync"(Address, Address, usize, Opaque);
    allocate_pinned = "cuMemHostAlloc" | "hipHostMalloc"(*mut Address, usize, c_uint);
    free_pinned = "cuMemFreeHost" | "hipHostFree"(Address);
    pointer_attribute = "cuPointerGetAttribute" | "hipPointerGetAttribute"(*mut c_int, c_int, Address);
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
    await_event = "cuStreamWaitEvent" | "hipStreamWaitEvent"(Opaque, Opaque, c_uint);
    await_device = "cuCtxSynchronize" | "hipDeviceSynchronize"();
    swap_capture_mode = "cuThreadExchangeStreamCaptureMode" | "hipThreadExchangeStreamCaptureMode"(*mut c_int);
    create_graph = "cuGraphCreate" | "hipGraphCreate"(*mut Opaque, c_uint);
    add_kernel = "cuGraphAddKernelNode_v2" | "hipGraphAddKernelNode"(*mut Opaque, Opaque, *const Opaque, usize, *const c_void);
    instantiate = "cuGraphInstantiateWithFlags" | "hipGraphInstantiateWithFlags"(*mut Opaque, Opaque, c_ulonglong);
    destroy_graph = "cuGraphDestroy" | "hipGraphDestroy"(Opaque);
    launch_graph = "cuGraphLaunch" | "hipGraphLaunch"(Opaque, Opaque);
    destroy_executable = "cuGraphExecDestroy" | "hipGraphExecDestroy"(Opaque);
});

/// What CUDA and HIP do differently.
pub trait Context: Send + Sync {
    /// The struct that describes a kernel in a graph.
    type KernelNode;

    fn kernel_node(launch: RawLaunch) -> Self::KernelNode;

    fn common(&self) -> &Common;

    /// The driver's words for a status.
    fn message(&self, status: c_int) -> String;

    /// Does `work` with the device current on this thread, and then restores what was, since PyTorch
    /// or another library may rely on that.
    fn within<T>(&self, work: impl FnOnce() -> Outcome<T>) -> Outcome<T>;

    /// Lets a function be launched with this much shared memory.
    fn allow_shared(&self, function: Opaque, bytes: usize) -> Outcome<()>;

    /// Follows a call that has failed, so that no other library takes the error for its own.
    fn forget_error(&self) {}

    fn check(&self, call: &'static str, status: c_int) -> Outcome<()> {
        if status != 0 {
            self.forget_error();
        }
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
    ordinal: usize,
    stream: Opaque,
    events: [Opaque; 2],
    /// Marks a point on the default stream. Threads can share it, since a later mark covers an earlier one.
    mark: Opaque,
    /// Held while `events` are in use.
    timing: CacheLock<()>,
    /// The image of each loaded module. HIP does not copy it, and reads it as late as the first launch.
    images: CacheLock<HashMap<Opaque, Arc<Image>>>,
}

impl<C: Context> Native<C> {
    pub fn new(context: C, ordinal: usize) -> Outcome<Self> {
        let (mut stream, mut events, mut mark, api) = (0, [0; 2], 0, context.common());
        // SAFETY: `within` makes the device current, and each call writes one handle to a local.
        context.within(|| unsafe {
            checked!(context, api.create_stream, &mut stream, STREAM_NON_BLOCKING)?;
            checked!(context, api.create_event, &mut mark, EVENT_DISABLE_TIMING)?;
            events.iter_mut().try_for_each(|event| checked!(context, api.create_event, event, 0))
        })?;
        let (timing, images) = Default::default();
        Ok(Self { context, ordinal, stream, events, mark, timing, images })
    }

    /// Does `work` with the device current, and with this thread in the relaxed mode of capture. In the
    /// usual mode, an allocation or a wait would fail while any thread captures a graph, and spoil that graph.
    fn with<T>(&self, work: impl FnOnce(&C, &Common) -> Outcome<T>) -> Outcome<T> {
        let (own, api, mut mode) = (&self.context, self.context.common(), CAPTURE_MODE_RELAXED);
        // SAFETY: the only pointer is to the local `mode`.
        let mut swap = || unsafe { checked!(own, api.swap_capture_mode, &mut mode) };
        own.within(|| {
            swap()?;
            let (outcome, restored) = (work(own, api), swap());
            outcome.and_then(|value| restored.map(|()| value))
        })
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
        let (stream, none) = (launch.stream.unwrap_or(self.stream), ptr::null_mut());
        RawLaunch::with(launch, |RawLaunch { function, grid, block, shared_bytes, parameters }| {
            self.with(|own, Common { launch: Function { name, call }, .. }| {
                // SAFETY: the kernel's one parameter is a struct of as many addresses, which the call copies.
                // This crate makes a `Launch` only with buffers of the sizes that its kernel was generated for.
                let status = unsafe {
                    call(
                        function,
                        grid[0],
                        1,
                        1,
                        block[0],
                        1,
                        1,
                        shared_bytes,
                        stream,
                        parameters,
                        none,
                    )
                };
                own.check(name, status)
            })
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

    fn allocate_pinned(&self, bytes: usize) -> Outcome<Address> {
        let mut address = 0;
        // SAFETY: `with` makes the device current, and the only pointer is to the local `address`.
        self.with(|own, api| unsafe {
            checked!(own, api.allocate_pinned, &mut address, bytes, 0)
        })?;
        Ok(address)
    }

    fn free_pinned(&self, address: Address) -> Outcome<()> {
        // SAFETY: the driver refuses an address that is not its own, and every copy has been waited for.
        self.with(|own, api| unsafe { checked!(own, api.free_pinned, address) })
    }

    fn copy(&self, &Transfer { from, to, bytes }: &Transfer) -> Outcome<()> {
        use Location::{Host, Own, Shared};
        let host = |address| ptr::with_exposed_provenance_mut::<u8>(address as usize);
        // SAFETY: this crate makes a `Transfer` only of memory that it keeps until it has waited.
        self.with(|own, api| unsafe {
            match (from, to) {
                (Host(from), Own(to) | Shared(to)) => {
                    checked!(own, api.upload, to, host(from), bytes, self.stream)
                }
                (Own(from) | Shared(from), Host(to)) => {
                    checked!(own, api.download, host(to), from, bytes, self.stream)
                }
                (Own(from) | Shared(from), Own(to) | Shared(to)) => {
                    checked!(own, api.copy, to, from, bytes, self.stream)
                }
                (Host(_), Host(_)) => unreachable!("one side of a transfer is on the device"),
            }
        })
    }

    fn wait(&self) -> Outcome<()> {
        // SAFETY: the stream from `new` is never destroyed.
        self.with(|own, api| unsafe { checked!(own, api.await_stream, self.stream) })
    }

    fn build_graph(&self, launches: &[Launch]) -> Outcome<GraphHandle> {
        self.with(|own, _| graph::build(own, launches)).map(GraphHandle)
    }

    fn launch_graph(&self, graph: GraphHandle) -> Outcome<()> {
        // SAFETY: the handle is from `build_graph`, or is null and refused. This crate launches a graph only
        // while it holds the kernels and the memory that are built into it.
        self.with(|own, api| unsafe { checked!(own, api.launch_graph, graph.0, self.stream) })
    }

    fn destroy_graph(&self, graph: GraphHandle) -> Outcome<()> {
        // SAFETY: the handle is from `build_graph`, and its one owner uses it no more.
        self.with(|own, api| unsafe { checked!(own, api.destroy_executable, graph.0) })
    }

    fn stream(&self) -> Option<Stream> {
        Some(self.stream)
    }

    fn follow_default_stream(&self) -> Outcome<()> {
        // SAFETY: the event and the stream from `new` are never destroyed.
        self.with(|own, api| unsafe {
            checked!(own, api.record_event, self.mark, DEFAULT_STREAM)?;
            checked!(own, api.await_event, self.stream, self.mark, 0)
        })
    }

    fn wait_for_device(&self) -> Outcome<()> {
        // SAFETY: the call has no arguments, and `with` makes the device current.
        self.with(|own, api| unsafe { checked!(own, api.await_device,) })
    }

    fn holds(&self, address: Address) -> Outcome<bool> {
        let mut ordinal = -1;
        self.with(|own, Common { pointer_attribute: Function { name, call }, .. }| {
            // SAFETY: this attribute is one `int`, and the driver only looks the address up.
            match unsafe { call(&mut ordinal, POINTER_DEVICE_ORDINAL, address) } {
                INVALID_VALUE => {
                    own.forget_error();
                    Ok(false)
                }
                status => own.check(name, status).map(|()| ordinal == self.ordinal as c_int),
            }
        })
    }
}
