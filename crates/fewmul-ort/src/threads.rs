//! Chooses the threads that a session's groups run on.
//!
//! ONNX Runtime's threads spin after each of its operators, and would take cores from a pool of ours. So we borrow
//! them, which also keeps to the session's own settings. We start our own only if the option `threads` asks for more
//! than it has.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use fewmul::internal::with_borrowed_threads;

use crate::ort::KernelContext;

/// How long ONNX Runtime's threads get to show that they are there.
const ROLL_CALL: Duration = Duration::from_millis(50);

pub struct Threads {
    /// How many the plans are for.
    count: usize,
    borrows: OnceLock<bool>,
}

impl Threads {
    /// `is_required` says that `count` is the user's choice, and not only the number of cores.
    pub fn new(count: usize, is_required: bool) -> Self {
        Self { count, borrows: if is_required { OnceLock::new() } else { true.into() } }
    }

    pub fn run<T: Send>(&self, context: KernelContext, work: impl FnOnce() -> T + Send) -> T {
        match self.count > 1 && *self.borrows.get_or_init(|| has_threads(context, self.count)) {
            true => with_borrowed_threads(
                self.count,
                |count, serve| context.parallel(count, serve),
                work,
            ),
            false => work(),
        }
    }
}

/// Whether the session can run `count` tasks at once. The C interface does not tell its number of threads.
fn has_threads(context: KernelContext, count: usize) -> bool {
    let (start, present, is_short) = (Instant::now(), AtomicUsize::new(0), AtomicBool::new(false));
    context.parallel(count, &|| {
        present.fetch_add(1, Relaxed);
        while present.load(Relaxed) < count {
            if start.elapsed() > ROLL_CALL {
                return is_short.store(true, Relaxed);
            }
            thread::yield_now();
        }
    });
    !is_short.into_inner()
}
