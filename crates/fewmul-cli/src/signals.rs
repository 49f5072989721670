//! Ctrl-C ends the command at once, except while that would leave a temporary file behind.

use std::{
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag, low_level,
};

struct Handlers {
    /// Whether a signal ends the process at once.
    may_end: Arc<AtomicBool>,
    /// The number of the last signal, or 0.
    received: Arc<AtomicUsize>,
}

impl Handlers {
    fn install() -> io::Result<Self> {
        let handlers = Self { may_end: Arc::new(true.into()), received: Arc::default() };
        for signal in [SIGINT, SIGTERM] {
            flag::register_usize(signal, Arc::clone(&handlers.received), signal as usize)?;
            flag::register_conditional_default(signal, Arc::clone(&handlers.may_end))?;
        }
        Ok(handlers)
    }
}

/// Runs `work` to its end. A signal that came meanwhile then ends the process in the usual way.
pub fn deferred<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    static HANDLERS: OnceLock<Option<Handlers>> = OnceLock::new();
    // A stray file after Ctrl-C is a lesser harm than no result at all.
    let Some(handlers) = HANDLERS.get_or_init(|| Handlers::install().ok()) else { return work() };
    handlers.may_end.store(false, SeqCst);
    let outcome = work();
    handlers.may_end.store(true, SeqCst);
    match handlers.received.load(SeqCst) {
        0 => outcome,
        signal => low_level::emulate_default_handler(signal as i32).and(outcome),
    }
}
