//! Makes every failure a `fewmul.Error`, and lets Ctrl-C through.

use std::{
    fmt::Display,
    io::ErrorKind,
    panic::{self, AssertUnwindSafe},
    time::{Duration, Instant},
};

use fewmul::{Fault, ImportError};
use pyo3::{create_exception, exceptions::PyException, import_exception, prelude::*};

create_exception!(fewmul, Error, PyException, "Every error that fewmul raises.");

macro_rules! kinds {
    ($($name:ident),*) => { $(import_exception!(fewmul._errors, $name);)* };
}
kinds!(EPFail, Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, InvalidType, InvalidValue);
kinds!(NoSuchFile, NotImplemented, RuntimeException);

pub fn error(message: impl Display) -> PyErr {
    Fail::new_err(message.to_string())
}

/// An error of the library, as the kind that ONNX Runtime raises for such a cause.
pub fn classified(error: fewmul::Error) -> PyErr {
    use fewmul::Error::*;
    let raise: fn(String) -> PyErr = match &error {
        Read { cause, .. } if cause.kind() == ErrorKind::NotFound => NoSuchFile::new_err,
        Model { cause: ImportError::NotOnnx(_), .. } | Compiled { .. } => InvalidProtobuf::new_err,
        Model { cause: ImportError::Unsupported(_), .. } => NotImplemented::new_err,
        Model { cause: ImportError::Invalid(_) | ImportError::Graph(_), .. } => {
            InvalidGraph::new_err
        }
        Input { .. } | Output { .. } | Option(_) => InvalidValue::new_err,
        Node(error) if matches!(error.fault, Fault::Value(_)) => InvalidArgument::new_err,
        MemoryLimit { .. } | OutOfMemory { .. } => RuntimeException::new_err,
        Device(_) => EPFail::new_err,
        _ => Fail::new_err,
    };
    raise(error.to_string())
}

/// The error for an argument of the wrong type.
pub fn wrong_type(subject: &str, expected: &str, found: &Bound<PyAny>) -> PyErr {
    let found = found.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    InvalidType::new_err(format!("{subject} must be {expected}, not {found}"))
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
        Ok(outcome) => outcome.map_err(classified),
        Err(bug) => {
            Err(error(format_args!("internal error: {}", fewmul::internal::panic_text(&*bug))))
        }
    }
}
