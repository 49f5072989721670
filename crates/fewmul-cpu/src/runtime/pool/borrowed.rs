//! Runs jobs on the threads of a library that calls us.
//!
//! Its idle threads spin, as ours do. With a pool each, the two would take cores from each other whenever the work
//! passes between them. Its threads are borrowed once for a whole run, since a fork and a join of its own for
//! each layer would slow a small network by a tenth.

use std::{
    cell::RefCell,
    panic::{self, AssertUnwindSafe},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use scoped_tls_hkt::scoped_thread_local;

use super::jobs::{Job, Shared};

struct Borrowed<'a> {
    shared: &'a Shared,
    /// It is held while a job runs.
    turn: RefCell<()>,
}

scoped_thread_local!(static BORROWED: for<'a> &'a Borrowed<'a>);

/// Runs `work`, whose jobs go to the threads that serve `shared`.
fn on<T>(shared: &Shared, work: impl FnOnce() -> T) -> T {
    BORROWED.set(&Borrowed { shared, turn: RefCell::new(()) }, work)
}

/// Runs `work`, with up to `count` borrowed threads in place of any pool's own. No pool may have fewer,
/// since its plans have scratch memory for no more.
///
/// `lend` is given `count`, and calls a function on that many threads if it can. The first to arrive runs `work`,
/// and the others serve its jobs until it ends. So nothing waits for a thread that may never come.
pub fn with_borrowed_threads<T: Send>(
    count: usize,
    lend: impl FnOnce(usize, &(dyn Fn() + Sync)),
    work: impl FnOnce() -> T + Send,
) -> T {
    let (shared, arrivals) = (Shared::new(count), AtomicUsize::new(0));
    let (work, outcome) = (Mutex::new(Some(work)), Mutex::new(None));
    let arrive = || match arrivals.fetch_add(1, Relaxed) {
        0 => {
            let work =
                work.lock().ok().and_then(|mut work| work.take()).expect("one thread is the first");
            // The lender's frames lie below, and nothing may unwind through them.
            let result = panic::catch_unwind(AssertUnwindSafe(|| on(&shared, work)));
            shared.stop();
            *outcome.lock().expect("only this thread locks it") = Some(result);
        }
        // SAFETY: each arrival has another number, and 0 is the first's.
        worker if worker < count => unsafe { shared.serve(worker) },
        _ => {}
    };
    lend(count, &arrive);
    // It returns at once, unless the lender has had no thread at all.
    arrive();
    let result = outcome.into_inner().ok().flatten();
    result.expect("the first thread has finished").unwrap_or_else(|bug| panic::resume_unwind(bug))
}

/// Runs `work`, whose jobs stay on this thread, so that no pool starts its own.
pub fn without_threads<T>(work: impl FnOnce() -> T) -> T {
    on(&Shared::new(1), work)
}

/// Whether this thread is within one of the two functions above.
pub fn has_threads() -> bool {
    BORROWED.is_set()
}

/// Runs a job that has scratch memory for `most_workers`. One within another stays on this thread.
pub fn run(tasks: usize, job: Job, most_workers: usize) {
    BORROWED.with(|Borrowed { shared, turn }| {
        assert!(shared.count() <= most_workers, "more threads are borrowed than the pool has");
        match turn.try_borrow_mut() {
            // SAFETY: only this thread starts jobs there, and it has the turn.
            Ok(_turn) => unsafe { shared.run(tasks, job, None) },
            Err(_) => job.run_alone(tasks),
        }
    })
}
