//! The quantiser as Python sees it.

use fewmul::DType;
use pyo3::{prelude::*, types::PyBytes};

use crate::{
    error::{error, without_gil},
    session::{Session, views},
};

/// Returns the ONNX file's content, and the report as JSON.
#[pyfunction]
pub fn quantize<'py>(
    session: &Session,
    feeds: &Bound<'py, PyAny>,
    is_signed: bool,
    keep_float: Vec<String>,
    max_error: Option<f64>,
) -> PyResult<(Bound<'py, PyBytes>, String)> {
    let (py, activations) = (feeds.py(), if is_signed { DType::I8 } else { DType::U8 });
    let mut quantizer = without_gil(py, || {
        let mut quantizer = fewmul::quantize::Quantizer::new(&session.0, activations)?;
        quantizer.keep_float(&keep_float)?;
        max_error.map(|limit| quantizer.max_error(limit)).transpose()?;
        Ok(quantizer)
    })?;
    for feed in feeds.try_iter()? {
        let inputs = session.read_feed(&feed?, "each calibration sample")?;
        let views = views(&inputs)?;
        without_gil(py, || quantizer.observe(&views))?;
        // Each call may be too short to look for signals itself.
        py.check_signals()?;
    }
    let quantized = without_gil(py, || quantizer.finish())?;
    let report = serde_json::to_string(&quantized.report).map_err(error)?;
    Ok((PyBytes::new(py, &quantized.onnx), report))
}
