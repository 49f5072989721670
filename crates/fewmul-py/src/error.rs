//! Makes every failure a `fewmul.Error`, and lets Ctrl-C through.

use std::{
    fmt::Display,
    panic::{self, AssertUnwindSafe},
    time::{Duration, Instant},
};

use pyo3::{create_exception, exceptions::PyException, prelude::*};

create_exception!(fewmul, Error, PyException, "Every error that fewmul raises.");

pub fn error(message: impl Display) -> PyErr {
    Error::new_err(message.to_string())
}

/// The error for an argument of the wrong type.
pub fn wrong_type(subject: &str, expected: &str, found: &Bound<PyAny>) -> PyErr {
    let found = found.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    error(format_args!("{subject} must be {expected}, not {found}"))
}

/// How often Python's signal handlers run, which would otherwise wait until the library returns. Each
/// time takes the GIL, which a busy thread gives up only after 5 ms.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// Calls the library while other Python threads run, until it is done or a signal handler raises.
///
/// A bug becomes an `Error` too, since `except Exception` would not catch pyo3's `PanicException`.
pub fn without_gil<T: Send>(
    py: Python,
    call: impl FnOnce() -> Result<T, fewmul::Error> + Send,
) -> PyResult<T> {
    without_gil_until(py, || Ok(()), call)
}

/// As [`without_gil`], but an error from `check` ends the call too. That is polled without the GIL.
pub fn without_gil_until<T: Send>(
    py: Python,
    check: impl Fn() -> PyResult<()> + Sync,
    call: impl FnOnce() -> Result<T, fewmul::Error> + Send,
) -> PyResult<T> {
    check()?;
    let (mut raised, mut signals_checked) = (None, Instant::now());
    let should_stop = || {
        raised = check().err();
        if raised.is_none() && signals_checked.elapsed() >= SIGNAL_INTERVAL {
            raised = Python::try_attach(|py| py.check_signals().err()).flatten();
            signals_checked = Instant::now();
        }
        raised.is_some()
    };
    let guarded = || panic::catch_unwind(AssertUnwindSafe(call));
    let outcome = py.detach(|| fewmul::interruptible(should_stop, guarded));
    if let Some(raised) = raised {
        return Err(raised);
    }
    match outcome {
        Ok(outcome) => outcome.map_err(error),
        Err(bug) => {
            let text = bug.downcast_ref::<String>().map(String::as_str);
            let text = text.or(bug.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            Err(error(format_args!("internal error: {text}")))
        }
    }
}
