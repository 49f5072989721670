//! What the GPU benchmarks call. It is no part of the package's interface.

use fewmul::internal::measure;
use pyo3::prelude::*;

use crate::{
    arrays::into_array,
    devices,
    error::{error, without_gil},
    session::{Session, views},
};

/// The outputs, and the times of the steps from the first of `steps` to before the second.
#[pyfunction]
pub fn replay_json<'py>(
    session: &Session,
    feed: &Bound<'py, PyAny>,
    steps: (usize, usize),
    calls: usize,
    replays: usize,
) -> PyResult<(Vec<Bound<'py, PyAny>>, String)> {
    let (py, inputs) = (feed.py(), session.read_feed(feed, "feed")?);
    let views = views(&inputs)?;
    let (steps, counts) = (steps.0..steps.1, [calls, replays]);
    let (outputs, times) = without_gil(py, || measure::replay(&session.0, &views, steps, counts))?;
    let arrays =
        outputs.into_iter().map(|tensor| into_array(py, tensor)).collect::<PyResult<_>>()?;
    Ok((arrays, serde_json::to_string(&times).map_err(error)?))
}

#[pyfunction]
pub fn bit_rates_json(py: Python, device: &str, blocks: usize) -> PyResult<String> {
    let options = devices::options(py)?.device(device.parse().map_err(error)?);
    serde_json::to_string(&without_gil(py, || measure::bit_rates(&options, blocks))?).map_err(error)
}

#[pyfunction]
pub fn fit_costs_json(py: Python, timings: &str) -> PyResult<String> {
    let timings = serde_json::from_str(timings).map_err(error)?;
    serde_json::to_string(&without_gil(py, || measure::fit_costs(&timings))?).map_err(error)
}
