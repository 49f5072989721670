//! Makes every failure a `fewmul.Error`, and lets Ctrl-C through.

use std::{
    cell::Cell,
    fmt::Display,
    panic::{self, AssertUnwindSafe},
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

thread_local! {
    /// What a signal handler raised during this thread's call of the library.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs Python's signal handlers, which would otherwise wait until the library returns.
fn handler_raised() -> bool {
    let raised = RAISED.take().or_else(|| Python::try_attach(|py| py.check_signals().err())?);
    let stop = raised.is_some();
    RAISED.set(raised);
    stop
}

/// Calls the library while other Python threads run, until it is done or a signal handler raises.
///
/// A bug becomes an `Error` too, since `except Exception` would not catch pyo3's `PanicException`.
pub fn without_gil<T: Send>(
    py: Python,
    call: impl FnOnce() -> Result<T, fewmul::Error> + Send,
) -> PyResult<T> {
    let guarded = || panic::catch_unwind(AssertUnwindSafe(call));
    let outcome = py.detach(|| fewmul::interruptible(handler_raised, guarded));
    if let Some(raised) = RAISED.take() {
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
