//! Finds GPUs, with the libraries that this Python's packages have brought.

use std::path::PathBuf;

use fewmul::{Device, Options, internal::GpuMemory};
use pyo3::prelude::*;

use crate::error::{classified, error, without_gil};

/// The default options, which also look for a GPU's libraries along `sys.path`.
pub fn options(py: Python) -> PyResult<Options> {
    let path = py.import("sys")?.getattr("path")?;
    let folders = path.try_iter()?.filter_map(|entry| entry.ok()?.extract::<PathBuf>().ok());
    // The current folder is no place to load code from.
    Ok(Options::default().site_packages(folders.filter(|folder| folder.is_absolute()).collect()))
}

/// The whole text of a preset or of an architecture file, which needs neither on another machine.
#[pyfunction]
pub fn architecture_toml(arch: PathBuf) -> PyResult<String> {
    Ok(fewmul::fpga::architecture(arch).map_err(error)?.to_toml())
}

/// The precisions of a GPU such as `cuda:1`. There are none if it cannot be used.
#[pyfunction]
pub fn gpu_precisions(py: Python, name: &str) -> PyResult<Vec<&'static str>> {
    let (device, options) = (name.parse().map_err(error)?, options(py)?);
    let reports = without_gil(py, || Ok(fewmul::internal::devices_like(device, &options)))?;
    let own = reports
        .into_iter()
        .find(|own| own.name.parse().is_ok_and(|own: fewmul::Device| own == device));
    Ok(own.map(|own| own.precisions).unwrap_or_default())
}

/// Why no device of this kind can be used, or `None` if one can.
#[pyfunction]
pub fn device_problem(py: Python, kind: &str) -> PyResult<Option<String>> {
    let (kind, options) = (kind.parse().map_err(error)?, options(py)?);
    let devices = without_gil(py, || Ok(fewmul::internal::devices_like(kind, &options)))?;
    let is_missing = !devices.iter().any(|device| device.available);
    Ok(devices.into_iter().next().filter(|_| is_missing).map(|device| device.description))
}

/// Opens a GPU's memory, unless this process has.
pub fn memory(py: Python, device: Device) -> PyResult<GpuMemory> {
    let options = options(py)?.device(device);
    without_gil(py, || GpuMemory::open(&options))
}

/// As [`memory`], by a name such as `cuda:1`.
pub fn memory_named(py: Python, device: &str) -> PyResult<GpuMemory> {
    memory(py, device.parse().map_err(classified)?)
}

/// Waits for all that any library has given a GPU to do.
#[pyfunction]
pub fn synchronize(py: Python, device: &str) -> PyResult<()> {
    let memory = memory_named(py, device)?;
    without_gil(py, || memory.synchronize())
}

/// Lets later sessions use a GPU unchecked. It is for tests with a driver that runs no kernel.
#[pyfunction]
pub fn waive_checks(py: Python, device: &str) -> PyResult<()> {
    memory_named(py, device).map(|memory| memory.waive_checks())
}
