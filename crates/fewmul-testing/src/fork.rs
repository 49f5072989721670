use std::panic::{AssertUnwindSafe, catch_unwind};

/// Whether `work` returns true in a forked child, and within a minute.
#[expect(unsafe_code, reason = "the standard library cannot fork")]
pub fn holds_in_child(work: impl FnOnce() -> bool) -> bool {
    let mut status = 0;
    // SAFETY: the child never returns to the test harness, and the status is a local.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit((!catch_unwind(AssertUnwindSafe(work)).unwrap_or(false)).into());
        }
        child > 0 && libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}
