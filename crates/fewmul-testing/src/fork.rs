use std::panic::{AssertUnwindSafe, catch_unwind};

/// Whether `work` returns true in a forked child, and within a minute.
#[expect(unsafe_code, reason = "the standard library cannot fork")]
pub fn holds_in_child(work: impl FnOnce() -> bool) -> bool {
    let mut status = 0;
    // SAFETY: `_exit` ends the child before it returns to the harness, whose other threads it lacks. If
    // `work` waits for a lock of theirs, the alarm ends it. The only pointer is to the local `status`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit((!catch_unwind(AssertUnwindSafe(work)).unwrap_or(false)).into());
        }
        child > 0 && libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}
