//! HIP's runtime API. The names and the layout are those of `hip_runtime_api.h`, from ROCm 6 on.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use fewmul_compiler::DeviceError;

use super::{
    Driver, Platform,
    native::{Common, Context, NO_DEVICE, Native, Opaque, graph::RawLaunch},
};
use crate::{
    Hardware, Libraries, Outcome, Target, Toolchain, Vendor,
    library::{checked, functions, text_at, text_in},
    toolchain::Rtc,
};

/// `hipDeviceProp_tR0600`, whose layout is frozen under that name. It alone has the target's name.
#[repr(C, align(8))]
pub struct Properties([u8; 1472]);

/// The offsets in bytes of the fields of [`Properties`].
const NAME: usize = 0;
const TOTAL_GLOBAL_MEM: usize = 288;
const CLOCK_RATE: usize = 348;
const MULTI_PROCESSOR_COUNT: usize = 388;
const MEMORY_CLOCK_RATE: usize = 608;
const MEMORY_BUS_WIDTH: usize = 612;
const GCN_ARCH_NAME: usize = 1160;

impl Properties {
    fn text(&self, at: usize) -> String {
        text_in(&self.0[at..at + 256])
    }

    fn number<T: bytemuck::AnyBitPattern>(&self, at: usize) -> T {
        bytemuck::pod_read_unaligned(&self.0[at..at + size_of::<T>()])
    }
}

functions!(Own {
    init = "hipInit"(c_uint);
    count = "hipGetDeviceCount"(*mut c_int);
    properties = "hipGetDevicePropertiesR0600"(*mut Properties, c_int);
    get_device = "hipGetDevice"(*mut c_int);
    set_device = "hipSetDevice"(c_int);
    take_error = "hipGetLastError"();
});

/// `hipKernelNodeParams`
#[repr(C)]
pub struct KernelNode {
    block: [c_uint; 3],
    /// Another way to give the parameters.
    extra: usize,
    function: Opaque,
    grid: [c_uint; 3],
    parameters: *mut *mut c_void,
    shared_bytes: c_uint,
}

pub struct Hip {
    common: Common,
    own: Own,
    error_text: unsafe extern "C" fn(c_int) -> *const c_char,
    device: c_int,
}

impl Hip {
    pub fn load(libraries: &Libraries) -> Outcome<Self> {
        let names = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];
        let library = libraries.open_hip_runtime(&names)?;
        // SAFETY: the library is the HIP runtime, whose header the tables and `error_text` follow.
        unsafe {
            let (common, own) =
                (Common::load(&library, Vendor::Amd)?, Own::load(&library, Vendor::Amd)?);
            Ok(Self { common, own, error_text: library.function("hipGetErrorString")?, device: 0 })
        }
    }

    fn describe(&self, device: c_int) -> Outcome<Hardware> {
        let mut found = Properties([0; _]);
        // SAFETY: the local `found` has the size and the alignment that HIP has frozen for this call.
        unsafe { checked!(self, self.own.properties, &mut found, device) }?;
        let (name, target) = (found.text(NAME), found.text(GCN_ARCH_NAME));
        let too_old = format!("the {name} is {target}, and fewmul needs gfx900 or later");
        let target = Target::named(&target).ok_or(DeviceError::Unavailable(too_old))?;
        let multiprocessors = found.number::<c_int>(MULTI_PROCESSOR_COUNT).max(1) as usize;
        let memory_bytes = found.number(TOTAL_GLOBAL_MEM);
        let hardware =
            Hardware { name, multiprocessors, memory_bytes, ..Hardware::typical(target) };
        let [clock, memory_clock, bus] =
            [CLOCK_RATE, MEMORY_CLOCK_RATE, MEMORY_BUS_WIDTH].map(|at| found.number(at));
        Ok(hardware.with_clocks(clock, memory_clock, bus))
    }
}

impl Platform for Hip {
    fn devices(&self) -> Outcome<Vec<Outcome<Hardware>>> {
        let mut count = 0;
        // Counting comes first, because it is the call that says when there is no device.
        // SAFETY: the only pointer is to the local `count`, and HIP allows repeated calls of `hipInit`.
        unsafe {
            match (self.own.count.call)(&mut count) {
                NO_DEVICE => return Ok(Vec::new()),
                status => self.check(self.own.count.name, status)?,
            }
            checked!(self, self.own.init, 0)?;
        }
        Ok((0..count).map(|device| self.describe(device)).collect())
    }

    fn toolchain(&self, libraries: &Libraries, _: &Target) -> Outcome<Box<dyn Toolchain>> {
        Ok(Box::new(Rtc::amd(libraries)?))
    }

    fn open(self: Box<Self>, ordinal: usize) -> Outcome<Box<dyn Driver>> {
        Ok(Box::new(Native::new(Self { device: ordinal as c_int, ..*self }, ordinal)?))
    }
}

impl Context for Hip {
    type KernelNode = KernelNode;

    fn kernel_node(launch: RawLaunch) -> KernelNode {
        let RawLaunch { function, grid, block, shared_bytes, parameters } = launch;
        KernelNode { block, extra: 0, function, grid, parameters, shared_bytes }
    }

    fn common(&self) -> &Common {
        &self.common
    }

    fn message(&self, status: c_int) -> String {
        // SAFETY: HIP returns a static C string for any status.
        unsafe { text_at((self.error_text)(status)) }
    }

    fn within<T>(&self, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        let mut before = 0;
        // SAFETY: the only pointer is to the local `before`.
        unsafe { checked!(self, self.own.get_device, &mut before) }?;
        if before == self.device {
            return work();
        }
        // SAFETY: the call takes no pointer, and HIP checks the ordinal.
        let switch = |device| unsafe { checked!(self, self.own.set_device, device) };
        switch(self.device)?;
        let (outcome, restored) = (work(), switch(before));
        outcome.and_then(|value| restored.map(|()| value))
    }

    /// From ROCm 7 on, a thread keeps its last error until it is asked for, as PyTorch does after each launch.
    fn forget_error(&self) {
        // SAFETY: the call has no arguments.
        unsafe { (self.own.take_error.call)() };
    }

    /// HIP gives a block all 64 KiB without being asked.
    fn allow_shared(&self, _: Opaque, _: usize) -> Outcome<()> {
        Ok(())
    }
}
