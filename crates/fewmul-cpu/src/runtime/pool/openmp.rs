//! Borrows the threads of an OpenMP runtime that another library has loaded.
//!
//! After each parallel region its idle threads spin for milliseconds, on the cores that ours would need.

use std::ffi::{c_int, c_uint, c_void};

type Body = extern "C" fn(*mut c_void);
type Parallel = unsafe extern "C" fn(Body, *mut c_void, c_uint, c_uint);
type ThreadNumber = unsafe extern "C" fn() -> c_int;

/// The entry points of a loaded runtime. GNU's, LLVM's and Intel's all have these.
#[derive(Clone, Copy, Debug)]
pub struct OpenMp {
    parallel: Parallel,
    thread_number: ThreadNumber,
}

impl OpenMp {
    /// The runtime that `library` uses, if that is loaded already and uses one. Nothing is loaded.
    #[cfg(unix)]
    pub fn of_library(library: &std::path::Path) -> Option<Self> {
        use std::{ffi, mem::transmute, os::unix::ffi::OsStrExt, ptr::NonNull};

        let name = ffi::CString::new(library.as_os_str().as_bytes()).ok()?;
        // SAFETY: the library is only looked up, so no initialiser runs. The handle is never closed, so
        // the functions stay, and the runtimes' interface gives them these types.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if handle.is_null() {
                return None;
            }
            let find = |name: &ffi::CStr| NonNull::new(libc::dlsym(handle, name.as_ptr()));
            Some(Self {
                parallel: transmute::<NonNull<c_void>, Parallel>(find(c"GOMP_parallel")?),
                thread_number: transmute::<NonNull<c_void>, ThreadNumber>(find(
                    c"omp_get_thread_num",
                )?),
            })
        }
    }

    /// There is none to find on this system.
    #[cfg(not(unix))]
    pub fn of_library(_: &std::path::Path) -> Option<Self> {
        None
    }

    /// Calls `work` on up to `threads` threads, each with its own number below that. It must not unwind.
    pub(super) fn parallel(self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        type Job<'a> = (OpenMp, &'a (dyn Fn(usize) + Sync));
        extern "C" fn body(job: *mut c_void) {
            // SAFETY: it is the job below, which outlives the region.
            let (openmp, work) = unsafe { *job.cast::<Job>() };
            // SAFETY: the function has no conditions.
            work(unsafe { (openmp.thread_number)() } as usize);
        }
        let mut job: Job = (self, work);
        // SAFETY: the call returns when every thread has left `body`.
        unsafe { (self.parallel)(body, (&raw mut job).cast(), threads as c_uint, 0) };
    }
}
