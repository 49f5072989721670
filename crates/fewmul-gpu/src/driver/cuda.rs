//! CUDA's driver API. The names and numbers are those of `cuda.h`, from CUDA 12 on.

#![allow(unsafe_code)]

use std::{
    ffi::{c_char, c_int, c_uint, c_void},
    ptr,
};

use fewmul_compiler::DeviceError;

use super::{
    Driver, Platform,
    native::{Common, Context, NO_DEVICE, Native, Opaque, graph::RawLaunch},
};
use crate::{
    Capacity, Hardware, Libraries, Outcome, Target, Toolchain, Vendor,
    library::{checked, functions, text_at, text_in},
    toolchain::Rtc,
};

/// `CUdevice_attribute`
const CLOCK_RATE: c_int = 13;
const MULTIPROCESSOR_COUNT: c_int = 16;
const MEMORY_CLOCK_RATE: c_int = 36;
const GLOBAL_MEMORY_BUS_WIDTH: c_int = 37;
const L2_CACHE_SIZE: c_int = 38;
const MAX_THREADS_PER_MULTIPROCESSOR: c_int = 39;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;
const MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: c_int = 81;
const MAX_REGISTERS_PER_MULTIPROCESSOR: c_int = 82;
/// `CUfunction_attribute`
const MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;

functions!(Own {
    error_text = "cuGetErrorString"(c_int, *mut *const c_char);
    init = "cuInit"(c_uint);
    version = "cuDriverGetVersion"(*mut c_int);
    count = "cuDeviceGetCount"(*mut c_int);
    device = "cuDeviceGet"(*mut c_int, c_int);
    name = "cuDeviceGetName"(*mut u8, c_int, c_int);
    attribute = "cuDeviceGetAttribute"(*mut c_int, c_int, c_int);
    total_memory = "cuDeviceTotalMem_v2"(*mut usize, c_int);
    retain_context = "cuDevicePrimaryCtxRetain"(*mut Opaque, c_int);
    push_context = "cuCtxPushCurrent_v2"(Opaque);
    pop_context = "cuCtxPopCurrent_v2"(*mut Opaque);
    set_function_attribute = "cuFuncSetAttribute"(Opaque, c_int, c_int);
});

/// `CUDA_KERNEL_NODE_PARAMS_v2`
#[repr(C)]
pub struct KernelNode {
    function: Opaque,
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared_bytes: c_uint,
    parameters: *mut *mut c_void,
    /// `extra`, `kern` and `ctx`, which are other ways to give the parameters and the function.
    unused: [usize; 3],
}

pub struct Cuda {
    common: Common,
    own: Own,
    /// The device's primary context, which other libraries in the process use too.
    context: Opaque,
}

impl Cuda {
    pub fn load(libraries: &Libraries) -> Outcome<Self> {
        let library =
            libraries.open(&["libcuda.so.1"], "install NVIDIA's driver, version 525 or later")?;
        // SAFETY: `open` was given only the name of CUDA's driver, whose `cuda.h` the tables follow.
        let (common, own) = unsafe {
            (Common::load(&library, Vendor::Nvidia)?, Own::load(&library, Vendor::Nvidia)?)
        };
        Ok(Self { common, own, context: 0 })
    }

    fn device(&self, ordinal: usize) -> Outcome<c_int> {
        let mut device = 0;
        // SAFETY: the only pointer is to the local `device`. The driver checks the ordinal.
        unsafe { checked!(self, self.own.device, &mut device, ordinal as c_int) }.map(|()| device)
    }

    fn describe(&self, ordinal: usize) -> Outcome<Hardware> {
        let (device, mut name, mut memory_bytes) = (self.device(ordinal)?, [0; 256], 0);
        // SAFETY: both pointers are to locals, and the driver writes at most the 256 bytes that `name` has.
        unsafe {
            checked!(self, self.own.name, name.as_mut_ptr(), 256, device)?;
            checked!(self, self.own.total_memory, &mut memory_bytes, device)?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the only pointer is to the local `value`. The driver checks the two numbers.
            unsafe { checked!(self, self.own.attribute, &mut value, which, device) }.map(|()| value)
        };
        let name = text_in(&name);
        let (major, minor) =
            (attribute(COMPUTE_CAPABILITY_MAJOR)?, attribute(COMPUTE_CAPABILITY_MINOR)?);
        let too_old = format!("the {name} is sm_{major}{minor}, and fewmul needs sm_70 or later");
        let target = Target::named(&format!("sm_{major}{minor}"))
            .ok_or(DeviceError::Unavailable(too_old))?;
        let count = |which| attribute(which).map(|value| value.max(1) as usize);
        let (multiprocessors, typical) = (count(MULTIPROCESSOR_COUNT)?, Hardware::typical(target));
        let capacity = Capacity {
            threads: count(MAX_THREADS_PER_MULTIPROCESSOR)?,
            registers: count(MAX_REGISTERS_PER_MULTIPROCESSOR)?,
            shared_bytes: count(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
            ..typical.capacity
        };
        let cache_bytes = count(L2_CACHE_SIZE)?;
        let hardware =
            Hardware { name, multiprocessors, capacity, memory_bytes, cache_bytes, ..typical };
        let [clock, memory_clock, bus] =
            [CLOCK_RATE, MEMORY_CLOCK_RATE, GLOBAL_MEMORY_BUS_WIDTH].map(attribute);
        Ok(hardware.with_clocks(clock?, memory_clock?, bus?))
    }
}

impl Platform for Cuda {
    fn devices(&self) -> Outcome<Vec<Outcome<Hardware>>> {
        let mut count = 0;
        // SAFETY: CUDA allows repeated calls of `cuInit`, and the only pointer is to the local `count`.
        unsafe {
            match (self.own.init.call)(0) {
                NO_DEVICE => return Ok(Vec::new()),
                status => self.check(self.own.init.name, status)?,
            }
            checked!(self, self.own.count, &mut count)?;
        }
        Ok((0..count as usize).map(|ordinal| self.describe(ordinal)).collect())
    }

    fn toolchain(&self, libraries: &Libraries, target: &Target) -> Outcome<Box<dyn Toolchain>> {
        let mut version = 0;
        // SAFETY: the only pointer is to the local `version`.
        unsafe { checked!(self, self.own.version, &mut version) }?;
        // NVRTC 13 has dropped Volta, the only target that has no matrix kernels here.
        let latest = if target.matrix.is_none() { 12 } else { usize::MAX };
        Ok(Box::new(Rtc::nvidia(libraries, latest.min(version as usize / 1000))?))
    }

    fn open(mut self: Box<Self>, ordinal: usize) -> Outcome<Box<dyn Driver>> {
        let (device, mut context) = (self.device(ordinal)?, 0);
        // SAFETY: the only pointer is to the local `context`. The driver checks the device.
        unsafe { checked!(self, self.own.retain_context, &mut context, device) }?;
        self.context = context;
        Ok(Box::new(Native::new(*self, ordinal)?))
    }
}

impl Context for Cuda {
    type KernelNode = KernelNode;

    fn kernel_node(launch: RawLaunch) -> KernelNode {
        let RawLaunch { function, grid, block, shared_bytes, parameters } = launch;
        KernelNode { function, grid, block, shared_bytes, parameters, unused: [0; 3] }
    }

    fn common(&self) -> &Common {
        &self.common
    }

    fn message(&self, status: c_int) -> String {
        let mut text = ptr::null();
        // SAFETY: CUDA sets the local `text` to a static C string, or to null for an unknown status.
        unsafe {
            (self.own.error_text.call)(status, &mut text);
            text_at(text)
        }
    }

    fn within<T>(&self, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        // SAFETY: the context is alive: `open` has retained it, and nothing releases it.
        unsafe { checked!(self, self.own.push_context, self.context) }?;
        let outcome = work();
        // SAFETY: the only pointer is to a temporary, which lives until the call returns.
        let restored = unsafe { checked!(self, self.own.pop_context, &mut 0) };
        outcome.and_then(|value| restored.map(|()| value))
    }

    fn allow_shared(&self, function: Opaque, bytes: usize) -> Outcome<()> {
        let set = &self.own.set_function_attribute;
        // SAFETY: the only caller, `Native::load`, passes a function of a module that it keeps loaded.
        unsafe { checked!(self, set, function, MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes as c_int) }
    }
}
