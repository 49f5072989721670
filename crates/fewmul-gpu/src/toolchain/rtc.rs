//! NVRTC and hipRTC, which differ only in their names and options. Neither needs a GPU.

#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_char, c_int},
    ptr,
};

use fewmul_compiler::DeviceError;

use super::Toolchain;
use crate::{
    Libraries, Outcome, Target, Vendor,
    library::{Function, Library, checked, functions, starting_with, text_at, text_in},
};

/// A pointer that only the compiler follows.
type Program = usize;

functions!(Api {
    version = "nvrtcVersion" | "hiprtcVersion"(*mut c_int, *mut c_int);
    create = "nvrtcCreateProgram" | "hiprtcCreateProgram"
        (*mut Program, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    compile = "nvrtcCompileProgram" | "hiprtcCompileProgram"(Program, c_int, *const *const c_char);
    destroy = "nvrtcDestroyProgram" | "hiprtcDestroyProgram"(*mut Program);
    log_size = "nvrtcGetProgramLogSize" | "hiprtcGetProgramLogSize"(Program, *mut usize);
    log = "nvrtcGetProgramLog" | "hiprtcGetProgramLog"(Program, *mut u8);
    code_size = "nvrtcGetCUBINSize" | "hiprtcGetCodeSize"(Program, *mut usize);
    code = "nvrtcGetCUBIN" | "hiprtcGetCode"(Program, *mut u8);
});

functions!(PtxApi {
    target_count = "nvrtcGetNumSupportedArchs"(*mut c_int);
    targets = "nvrtcGetSupportedArchs"(*mut c_int);
    size = "nvrtcGetPTXSize"(Program, *mut usize);
    text = "nvrtcGetPTX"(Program, *mut u8);
});

/// What NVRTC has for a GPU that is newer than itself.
struct Ptx {
    api: PtxApi,
    /// The compute capabilities that it has machine code for.
    known: Vec<u32>,
}

/// A vendor's run-time compiler.
pub struct Rtc {
    vendor: Vendor,
    api: Api,
    error_text: unsafe extern "C" fn(c_int) -> *const c_char,
    version: String,
    ptx: Option<Ptx>,
}

impl Rtc {
    /// An NVRTC whose code a driver for this major version of CUDA can load. It makes cubins
    /// where it can, since a driver refuses the PTX of any later minor version.
    pub fn nvidia(libraries: &Libraries, driver: usize) -> Outcome<Self> {
        let (names, package): (&[_], _) = match driver {
            ..12 => {
                let advice = "NVIDIA's driver is too old; install version 525 or later";
                return Err(DeviceError::Unavailable(advice.to_owned()));
            }
            12 => (&["libnvrtc.so.12"], "nvidia-cuda-nvrtc-cu12"),
            _ => (&["libnvrtc.so.13", "libnvrtc.so.12"], "nvidia-cuda-nvrtc"),
        };
        let advice = format!("install the CUDA toolkit or `pip install {package}`");
        let library = libraries.open(names, &advice)?;
        // NVRTC asks for this by its name alone, which the system finds only if it is loaded already.
        let folder = library.path.parent();
        for path in folder.iter().flat_map(|at| starting_with(at, "libnvrtc-builtins.so.")) {
            Library::open(&path).map_err(DeviceError::Unavailable)?;
        }
        let rtc = Self::new(Vendor::Nvidia, &library, "nvrtcGetErrorString")?;
        Ok(Self { ptx: Some(rtc.load_ptx(&library)?), ..rtc })
    }

    fn load_ptx(&self, library: &Library) -> Outcome<Ptx> {
        // SAFETY: `nvidia` passes NVRTC, whose header the table follows. `known` has the length that it
        // asks for.
        unsafe {
            let (api, mut count) = (PtxApi::load(library, Vendor::Nvidia)?, 0);
            checked!(self, api.target_count, &mut count)?;
            let mut known = vec![0u32; count.max(0) as usize];
            checked!(self, api.targets, known.as_mut_ptr().cast())?;
            Ok(Ptx { api, known })
        }
    }

    /// For a GPU that NVRTC does not know, the latest one before it that it does know. The driver of so
    /// new a GPU is newer than NVRTC too, and so accepts that PTX.
    fn ptx_for(&self, target: &Target) -> Option<(&PtxApi, u32)> {
        let (Ptx { api, known }, own) = (self.ptx.as_ref()?, target.capability()?);
        let latest = known.iter().copied().filter(|&capability| capability <= own).max()?;
        (latest < own).then_some((api, latest))
    }

    /// The hipRTC of the ROCm that is in use.
    pub fn amd(libraries: &Libraries) -> Outcome<Self> {
        let names = ["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"];
        Self::new(Vendor::Amd, &libraries.open_from_rocm(&names)?, "hiprtcGetErrorString")
    }

    fn new(vendor: Vendor, library: &Library, error_text: &str) -> Outcome<Self> {
        // SAFETY: both callers pass `vendor`'s compiler, whose header the table and `error_text` follow.
        let (api, error_text) =
            unsafe { (Api::load(library, vendor)?, library.function(error_text)?) };
        let (rtc, mut major, mut minor) =
            (Self { vendor, api, error_text, version: String::new(), ptx: None }, 0, 0);
        // SAFETY: both pointers are to locals.
        unsafe { checked!(rtc, rtc.api.version, &mut major, &mut minor) }?;
        // hipRTC's number hardly ever changes, but the name behind its link does.
        let file = library.path.canonicalize().unwrap_or_else(|_| library.path.clone());
        Ok(Self { version: format!("{major}.{minor} {}", file.display()), ..rtc })
    }

    fn check(&self, call: &str, status: c_int) -> Outcome<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both compilers return a static C string for any status.
        let message = unsafe { text_at((self.error_text)(status)) };
        Err(DeviceError::Failed(format!("{call}: {message}")))
    }

    /// Fast math stays off, so that NaNs and infinities behave as on the CPU.
    fn options(&self) -> &'static [&'static str] {
        match self.vendor {
            Vendor::Nvidia => &["--std=c++17", "--device-as-default-execution-space"],
            // Left to itself, it pairs up floats at a cost of many moves and registers.
            Vendor::Amd => &["-std=c++17", "-O3", "-fno-slp-vectorize"],
        }
    }

    fn fetch(
        &self,
        program: Program,
        size: &Function<unsafe extern "C" fn(Program, *mut usize) -> c_int>,
        content: &Function<unsafe extern "C" fn(Program, *mut u8) -> c_int>,
    ) -> Outcome<Vec<u8>> {
        let mut length = 0;
        // SAFETY: `compile` keeps the program alive. The buffer has the size that was asked for, and one more
        // byte in case that leaves out a final zero.
        unsafe {
            checked!(self, size, program, &mut length)?;
            let mut bytes = vec![0; length + 1];
            checked!(self, content, program, bytes.as_mut_ptr())?;
            bytes.truncate(length);
            Ok(bytes)
        }
    }
}

impl Toolchain for Rtc {
    fn identity(&self) -> String {
        format!("{:?} {} {:?}", self.vendor, self.version, self.options())
    }

    fn platform(&self) -> &'static [&'static str] {
        const DEVICE: &str = include_str!("../../kernels/platform/device.h");
        match self.vendor {
            Vendor::Nvidia => &[DEVICE, include_str!("../../kernels/platform/nvidia.h")],
            Vendor::Amd => &[DEVICE, include_str!("../../kernels/platform/amd.h")],
        }
    }

    fn makes_ptx(&self, target: &Target) -> bool {
        self.ptx_for(target).is_some()
    }

    fn compile(&self, source: &str, target: &Target) -> Outcome<Vec<u8>> {
        let ptx = self.ptx_for(target);
        let architecture = match (self.vendor, ptx) {
            (_, Some((_, capability))) => format!("--gpu-architecture=compute_{capability}"),
            (Vendor::Nvidia, None) => format!("--gpu-architecture={}", target.name),
            (Vendor::Amd, None) => format!("--offload-arch={}", target.name),
        };
        let text = |text: &str| CString::new(text).expect("generated text has no zero");
        let options = self.options().iter().copied().chain([&*architecture]);
        let (options, source) = (Vec::from_iter(options.map(text)), text(source));
        let pointers = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
        let (api, mut program, none) = (&self.api, 0, ptr::null());
        let (source, file, count) =
            (source.as_ptr(), c"kernel.cu".as_ptr(), pointers.len() as c_int);
        // SAFETY: the strings are locals that outlive the calls, and this block destroys the program once,
        // after its last use.
        unsafe {
            checked!(self, api.create, &mut program, source, file, 0, none, none)?;
            let code = match checked!(self, api.compile, program, count, pointers.as_ptr()) {
                Ok(()) => match ptx {
                    // Its size counts the final zero, by which the driver finds its end.
                    Some((ptx, _)) => self.fetch(program, &ptx.size, &ptx.text),
                    None => self.fetch(program, &api.code_size, &api.code),
                },
                Err(error) => self.fetch(program, &api.log_size, &api.log).and_then(|log| {
                    let (name, log) = (&target.name, text_in(&log));
                    Err(DeviceError::Failed(format!("{error} for {name}: {}", log.trim())))
                }),
            };
            checked!(self, api.destroy, &mut program).and(code)
        }
    }
}
