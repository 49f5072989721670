//! Lets a caller stop a long job. The state is the calling thread's, so that no signature has to
//! carry it from the session down to an operator's loop.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use crate::Fault;

const INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
struct Watch {
    should_stop: fn() -> bool,
    last_asked: Instant,
    stopped: bool,
}

thread_local! {
    static WATCH: Cell<Option<Watch>> = const { Cell::new(None) };
}

/// Runs `work`. While it loads or runs a model on this thread, `should_stop` is called on this
/// thread about every 50 ms. Once that returns true, the job ends with an error.
pub fn interruptible<T>(should_stop: fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Watch>);
    impl Drop for Restore {
        fn drop(&mut self) {
            WATCH.set(self.0);
        }
    }
    let watch = Watch { should_stop, last_asked: Instant::now(), stopped: false };
    let _restore = Restore(WATCH.replace(Some(watch)));
    work()
}

/// Whether this thread's job should stop. Once true, it stays so.
pub fn requested() -> bool {
    let Some(watch) = WATCH.get() else { return false };
    if watch.stopped || watch.last_asked.elapsed() < INTERVAL {
        return watch.stopped;
    }
    let stopped = (watch.should_stop)();
    WATCH.set(Some(Watch { stopped, last_asked: Instant::now(), ..watch }));
    stopped
}

/// [`requested`], as an error.
pub(crate) fn check() -> Result<(), Fault> {
    if requested() { Err(Fault::Interrupted) } else { Ok(()) }
}
