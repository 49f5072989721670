//! `RunOptions.terminate`, which a run reads while other threads have the GIL.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::{intern, prelude::*};

use crate::error::{error, wrong_type};

/// The base of `fewmul.RunOptions`.
#[derive(Default)]
#[pyclass(frozen, subclass, module = "fewmul._native")]
pub struct RunOptions(AtomicBool);

#[pymethods]
impl RunOptions {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<PyAny>, _keywords: Option<&Bound<PyAny>>) -> Self {
        // The arguments are those of a subclass's `__init__`.
        Self::default()
    }

    #[getter]
    fn terminate(&self) -> bool {
        self.0.load(Relaxed)
    }

    #[setter]
    fn set_terminate(&self, value: &Bound<PyAny>) -> PyResult<()> {
        self.0.store(value.is_truthy()?, Relaxed);
        Ok(())
    }
}

/// Where a run finds its `terminate` flag.
pub enum Terminate<'a> {
    Never,
    Own(&'a RunOptions),
    /// ONNX Runtime's `RunOptions`, which can be read only under the GIL.
    Foreign(&'a Py<PyAny>),
}

impl<'a> Terminate<'a> {
    pub fn of(options: &'a Bound<PyAny>) -> PyResult<Self> {
        if options.is_none() {
            Ok(Self::Never)
        } else if let Ok(own) = options.cast::<RunOptions>() {
            Ok(Self::Own(own.get()))
        } else if options.hasattr(intern!(options.py(), "terminate"))? {
            Ok(Self::Foreign(options.as_unbound()))
        } else {
            Err(wrong_type("run_options", "RunOptions or None", options))
        }
    }

    /// Fails with the error that ends the run, if the flag is set. It needs no GIL.
    pub fn check(&self) -> PyResult<()> {
        let is_set = match self {
            Self::Never => false,
            Self::Own(options) => options.terminate(),
            Self::Foreign(options) => {
                let read =
                    |py: Python| options.getattr(py, intern!(py, "terminate"))?.is_truthy(py);
                Python::try_attach(read).unwrap_or(Ok(false))?
            }
        };
        if is_set { Err(error("the run was ended by RunOptions.terminate")) } else { Ok(()) }
    }
}
