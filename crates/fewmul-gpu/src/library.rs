//! Finds and opens the vendors' shared libraries, none of which is needed to build fewmul.

#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CStr, c_char},
    fs,
    path::{Path, PathBuf},
};

use fewmul_compiler::DeviceError;

use crate::{Outcome, Vendor};

/// Folders that are searched first, separated as in `PATH`.
const VARIABLE: &str = "FEWMUL_GPU_LIBRARIES";

/// As a folder, this leaves a name to the system's own search.
const SYSTEM: &str = "";

/// Where wheels put these libraries, below `site-packages`.
const IN_WHEELS: [&str; 4] =
    ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", "torch/lib", "_rocm_sdk_core/lib"];

/// How the file of every HIP runtime is named, up to its version.
const HIP_RUNTIME: &str = "libamdhip64";

/// The places to look in.
#[derive(Clone, Debug, Default)]
pub struct Libraries {
    /// Folders of installed Python packages, whose wheels may have brought a library.
    pub site_packages: Vec<PathBuf>,
}

impl Libraries {
    /// The folders that the user has named, and those of Python's environment and of the toolkits.
    fn folders(&self) -> [Vec<PathBuf>; 3] {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let named = Vec::from_iter(variable(VARIABLE).iter().flat_map(env::split_paths));

        let (mut sites, mut python) = (self.site_packages.clone(), Vec::new());
        for prefix in ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable) {
            let lib = Path::new(&prefix).join("lib");
            sites.extend(starting_with(&lib, "python3").map(|at| at.join("site-packages")));
            python.push(lib);
        }
        python.extend(sites.iter().flat_map(|site| IN_WHEELS.map(|wheel| site.join(wheel))));

        let roots = ["CUDA_HOME", "CUDA_PATH", "ROCM_PATH"].into_iter().filter_map(variable);
        let roots = roots.chain(["/usr/local/cuda".into(), "/opt/rocm".into()]);
        let toolkits =
            roots.flat_map(|root| ["lib64", "lib"].map(|lib| Path::new(&root).join(lib)));
        [named, python, toolkits.collect()]
    }

    /// Opens the first of `names` in the first folder that has one. `advice` says what to install.
    pub(crate) fn open(&self, names: &[&str], advice: &str) -> Outcome<Library> {
        let [named, python, toolkits] = self.folders();
        Library::first_of(&[named, vec![SYSTEM.into()], python, toolkits].concat(), names, advice)
    }

    /// The HIP runtime that the process has already, or else the first of `names`. Two runtimes in one
    /// process know nothing of each other's streams and memory.
    pub(crate) fn open_hip_runtime(&self, names: &[&str]) -> Outcome<Library> {
        match loaded_hip_runtime() {
            Some(path) => Library::open(&path).map_err(DeviceError::Unavailable),
            None => self.open_from_rocm(names),
        }
    }

    /// Opens a library of the ROCm that is in use. Python's packages come before the system's, since
    /// PyTorch will load its own runtime if it is imported later.
    pub(crate) fn open_from_rocm(&self, names: &[&str]) -> Outcome<Library> {
        let [named, python, toolkits] = self.folders();
        let in_use = Vec::from_iter(loaded_hip_runtime().and_then(|at| Some(at.parent()?.into())));
        let folders = [in_use, named, python, vec![SYSTEM.into()], toolkits].concat();
        Library::first_of(&folders, names, "install the HIP runtime of ROCm 6 or later")
    }
}

/// The file of the HIP runtime that this process has mapped, whoever loaded it and by whatever name.
fn loaded_hip_runtime() -> Option<PathBuf> {
    let maps = fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    // The path is a line's last field, and no other has a slash.
    let mut paths = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_runtime = |path: &&Path| {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(HIP_RUNTIME))
            && path.exists()
    };
    paths.find(is_runtime).map(Path::to_path_buf)
}

/// The entries of `folder` whose names start with `start`.
pub(crate) fn starting_with(folder: &Path, start: &str) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(move |e| e.file_name().to_string_lossy().starts_with(start)).map(|e| e.path())
}

/// A library that stays loaded for good: those of GPUs start threads, and do not survive unloading.
pub(crate) struct Library {
    pub path: PathBuf,
    handle: &'static libloading::Library,
}

impl Library {
    fn first_of(folders: &[PathBuf], names: &[&str], advice: &str) -> Outcome<Self> {
        let mut refusal = String::new();
        for path in folders.iter().flat_map(|at| names.iter().map(|name| at.join(name))) {
            match Library::open(&path) {
                Ok(library) => return Ok(library),
                Err(cause) if path.is_absolute() && path.exists() => {
                    refusal = format!(" ({cause})")
                }
                Err(_) => {}
            }
        }
        let names = names.join(" or ");
        Err(DeviceError::Unavailable(format!(
            "cannot load {names}{refusal}; {advice}, or name its folder in {VARIABLE}"
        )))
    }

    pub fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: loading runs the library's initialisers, which we trust as the user does: callers pass
        // only a vendor's file name, in a folder that the user or the system has named.
        let handle = unsafe { libloading::Library::new(path) }.map_err(|error| describe(&error))?;
        Ok(Self { path: path.into(), handle: Box::leak(Box::new(handle)) })
    }

    /// # Safety
    /// `F` has to be the type of the function `name`.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Outcome<F> {
        // SAFETY: the caller guarantees that `F` is the symbol's type. The pointer stays valid, since
        // `open` has leaked the library.
        let symbol = unsafe { self.handle.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| {
            let path = self.path.display();
            DeviceError::Unavailable(format!("{path} has no {name}; install a later version"))
        })
    }

    /// One row of a table of [`functions`]. `names` has a name for each vendor, or only one.
    ///
    /// # Safety
    /// `F` has to be the type of the function that `vendor` gives that name.
    pub unsafe fn entry<F: Copy>(
        &self,
        names: &[&'static str],
        vendor: Vendor,
    ) -> Outcome<Function<F>> {
        let name = *names.get(vendor as usize).unwrap_or(&names[0]);
        // SAFETY: the caller guarantees that `F` is the type of the function with this name.
        Ok(Function { name, call: unsafe { self.function(name) }? })
    }
}

/// What the system's loader said.
pub(crate) fn describe(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// # Safety
/// `text` is null, or points to a string that ends in a zero.
pub(crate) unsafe fn text_at(text: *const c_char) -> String {
    match text.is_null() {
        true => "unknown error".to_owned(),
        // SAFETY: the caller guarantees that a pointer which is not null leads to a final zero.
        false => unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned(),
    }
}

/// The text in a buffer that a library has filled.
pub(crate) fn text_in(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or(buffer)).into_owned()
}

/// Declares a table of C functions that return a status, and its `load`. Each row has a function's
/// name, or `NVIDIA's | AMD's`, and the types of its arguments as the vendor's header has them.
macro_rules! functions {
    ($table:ident { $($field:ident = $($name:literal)|+ ($($argument:ty),*);)* }) => {
        pub(crate) struct $table {
            $(pub $field: $crate::library::Function<unsafe extern "C" fn($($argument),*) -> std::ffi::c_int>,)*
        }

        impl $table {
            /// # Safety
            /// `library` has to be the one of `vendor` whose header the table follows.
            pub unsafe fn load(library: &$crate::library::Library, vendor: $crate::Vendor) -> $crate::Outcome<Self> {
                // SAFETY: each row has its header's types, and the caller guarantees that library.
                unsafe { Ok(Self { $($field: library.entry(&[$($name),+], vendor)?,)* }) }
            }
        }
    };
}
pub(crate) use functions;

/// A function, and its name for messages.
pub(crate) struct Function<F> {
    pub name: &'static str,
    pub call: F,
}

/// Calls a [`Function`], and has `$checker.check(name, status)` turn its status into a result.
macro_rules! checked {
    ($checker:expr, $function:expr, $($argument:expr),*) => {
        $checker.check($function.name, ($function.call)($($argument),*))
    };
}
pub(crate) use checked;
