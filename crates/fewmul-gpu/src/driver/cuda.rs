//! CUDA's driver API. The names and numbers are those of `cuda.h`, from CUDA 12 on.

#![allow(unsafe_code)]

use std::{
    ffi::{c_char, c_int, c_uint},
    ptr,
};

use fewmul_compiler::DeviceError;

use super::{
    Driver, Platform,
    native::{Common, Context, NO_DEVICE, Native, Opaque, graph::Graphs},
};
use crate::{
    Capacity, Hardware, Libraries, Outcome, Target, Toolchain,
    library::{checked, functions, text_at, text_in},
    toolchain::Rtc,
};

/// `CUdevice_attribute`
const CLOCK_RATE: c_int = 13;
const MULTIPROCESSOR_COUNT: c_int = 16;
const MEMORY_CLOCK_RATE: c_int = 36;
const GLOBAL_MEMORY_BUS_WIDTH: c_int = 37;
const MAX_THREADS_PER_MULTIPROCESSOR: c_int = 39;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;
const MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: c_int = 81;
const MAX_REGISTERS_PER_MULTIPROCESSOR: c_int = 82;
/// `CUfunction_attribute`
const MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;

functions!(Own {
    error_text(c_int, *mut *const c_char);
    init(c_uint);
    version(*mut c_int);
    count(*mut c_int);
    device(*mut c_int, c_int);
    name(*mut u8, c_int, c_int);
    attribute(*mut c_int, c_int, c_int);
    total_memory(*mut usize, c_int);
    retain_context(*mut Opaque, c_int);
    push_context(Opaque);
    pop_context(*mut Opaque);
    set_function_attribute(Opaque, c_int, c_int);
});

pub struct Cuda {
    common: Common,
    graphs: Graphs,
    own: Own,
    /// The device's primary context, which other libraries in the process use too.
    context: Opaque,
}

impl Cuda {
    pub fn load(libraries: &Libraries) -> Outcome<Self> {
        let library =
            libraries.open(&["libcuda.so.1"], "install NVIDIA's driver, version 525 or later")?;
        let common = [
            "cuMemGetInfo_v2",
            "cuMemAlloc_v2",
            "cuMemFree_v2",
            "cuMemcpyHtoDAsync_v2",
            "cuMemcpyDtoHAsync_v2",
            "cuModuleLoadData",
            "cuModuleUnload",
            "cuModuleGetFunction",
            "cuLaunchKernel",
            "cuStreamCreate",
            "cuStreamSynchronize",
            "cuEventCreate",
            "cuEventRecord",
            "cuEventElapsedTime",
        ];
        let graphs = [
            "cuStreamBeginCapture_v2",
            "cuStreamEndCapture",
            "cuStreamDestroy_v2",
            "cuGraphInstantiateWithFlags",
            "cuGraphDestroy",
            "cuGraphLaunch",
            "cuGraphExecDestroy",
        ];
        let own = [
            "cuGetErrorString",
            "cuInit",
            "cuDriverGetVersion",
            "cuDeviceGetCount",
            "cuDeviceGet",
            "cuDeviceGetName",
            "cuDeviceGetAttribute",
            "cuDeviceTotalMem_v2",
            "cuDevicePrimaryCtxRetain",
            "cuCtxPushCurrent_v2",
            "cuCtxPopCurrent_v2",
            "cuFuncSetAttribute",
        ];
        // SAFETY: the tables have the header's signatures.
        unsafe {
            Ok(Self {
                common: Common::load(&library, common)?,
                graphs: Graphs::load(&library, graphs)?,
                own: Own::load(&library, own)?,
                context: 0,
            })
        }
    }

    fn device(&self, ordinal: usize) -> Outcome<c_int> {
        let mut device = 0;
        // SAFETY: it writes the local.
        unsafe { checked!(self, self.own.device, &mut device, ordinal as c_int) }.map(|()| device)
    }

    fn describe(&self, ordinal: usize) -> Outcome<Hardware> {
        let (device, mut name, mut memory_bytes) = (self.device(ordinal)?, [0; 256], 0);
        // SAFETY: they write the locals, and the name's length is given.
        unsafe {
            checked!(self, self.own.name, name.as_mut_ptr(), 256, device)?;
            checked!(self, self.own.total_memory, &mut memory_bytes, device)?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: it writes the local.
            unsafe { checked!(self, self.own.attribute, &mut value, which, device) }.map(|()| value)
        };
        let name = text_in(&name);
        let (major, minor) =
            (attribute(COMPUTE_CAPABILITY_MAJOR)?, attribute(COMPUTE_CAPABILITY_MINOR)?);
        let too_old = || {
            DeviceError::Unavailable(format!(
                "the {name} is sm_{major}{minor}, and fewmul needs sm_70 or later"
            ))
        };
        let target = Target::named(&format!("sm_{major}{minor}")).ok_or_else(too_old)?;
        let count = |which| attribute(which).map(|value| value.max(1) as usize);
        let (multiprocessors, typical) = (count(MULTIPROCESSOR_COUNT)?, Hardware::typical(target));
        let capacity = Capacity {
            threads: count(MAX_THREADS_PER_MULTIPROCESSOR)?,
            registers: count(MAX_REGISTERS_PER_MULTIPROCESSOR)?,
            shared_bytes: count(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
            ..typical.capacity
        };
        let hardware = Hardware { name, multiprocessors, capacity, memory_bytes, ..typical };
        Ok(hardware.with_clocks(
            attribute(CLOCK_RATE)?,
            attribute(MEMORY_CLOCK_RATE)?,
            attribute(GLOBAL_MEMORY_BUS_WIDTH)?,
        ))
    }
}

impl Platform for Cuda {
    fn devices(&self) -> Outcome<Vec<Outcome<Hardware>>> {
        let mut count = 0;
        // SAFETY: starting twice is harmless, and the count is a local.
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
        // SAFETY: it writes the local.
        unsafe { checked!(self, self.own.version, &mut version) }?;
        // NVRTC 13 has dropped Volta, the only target that has no matrix kernels here.
        let latest = if target.matrix.is_none() { 12 } else { usize::MAX };
        Ok(Box::new(Rtc::nvidia(libraries, latest.min(version as usize / 1000))?))
    }

    fn open(mut self: Box<Self>, ordinal: usize) -> Outcome<Box<dyn Driver>> {
        let (device, mut context) = (self.device(ordinal)?, 0);
        // SAFETY: it writes the local.
        unsafe { checked!(self, self.own.retain_context, &mut context, device) }?;
        self.context = context;
        Ok(Box::new(Native::new(*self)?))
    }
}

impl Context for Cuda {
    fn common(&self) -> &Common {
        &self.common
    }

    fn graphs(&self) -> &Graphs {
        &self.graphs
    }

    fn message(&self, status: c_int) -> String {
        let mut text = ptr::null();
        // SAFETY: it gives a static string, or null if it does not know the status.
        unsafe {
            (self.own.error_text.call)(status, &mut text);
            text_at(text)
        }
    }

    fn within<T>(&self, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        // SAFETY: the context is retained for good.
        unsafe { checked!(self, self.own.push_context, self.context) }?;
        let outcome = work();
        // SAFETY: it writes a temporary.
        let restored = unsafe { checked!(self, self.own.pop_context, &mut 0) };
        outcome.and_then(|value| restored.map(|()| value))
    }

    fn allow_shared(&self, function: Opaque, bytes: usize) -> Outcome<()> {
        let set = &self.own.set_function_attribute;
        // SAFETY: the function has just been loaded.
        unsafe { checked!(self, set, function, MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes as c_int) }
    }
}
