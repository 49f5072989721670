//! A dense tensor on a GPU, as an `OrtValue` holds it.

use std::sync::Arc;

use dlpark::{ffi::DLDeviceType, python::ExportRequest};
use fewmul::{
    DType,
    internal::{DeviceTensor, Foreign},
};
use numpy::{PyArrayDescr, PyUntypedArray};
use pyo3::{exceptions::PyBufferError, prelude::*};

use crate::{
    arrays, devices, dlpack,
    error::{InvalidValue, classified, error, without_gil},
};

/// The value of `stream` by which a consumer asks for no waiting.
const NO_STREAM: i64 = -1;

#[pyclass(frozen, name = "DeviceTensor", module = "fewmul._native")]
pub struct PyDeviceTensor(pub DeviceTensor);

#[pymethods]
impl PyDeviceTensor {
    /// A tensor with arbitrary contents.
    #[new]
    fn new(py: Python, device: &str, dtype: &str, shape: Vec<usize>) -> PyResult<Self> {
        let (memory, dtype) = (devices::memory_named(py, device)?, named(dtype)?);
        without_gil(py, || memory.allocate(dtype, &shape)).map(Self)
    }

    /// The caller's memory, which it keeps alive.
    #[staticmethod]
    #[allow(unsafe_code)]
    fn at(
        py: Python,
        device: &str,
        dtype: &str,
        shape: Vec<usize>,
        address: u64,
    ) -> PyResult<Self> {
        let (memory, dtype, shape) = (devices::memory_named(py, device)?, named(dtype)?, &shape);
        let foreign = Foreign {
            address,
            dtype,
            shape,
            strides: None,
            is_writable: true,
            owner: Arc::new(()),
        };
        // SAFETY: as in ONNX Runtime, whoever binds an address vouches that the tensor is there for as long
        // as it is bound. One that the driver does not know is dropped unused.
        let tensor = unsafe { memory.share(foreign) }.map_err(classified)?;
        if !tensor.is_mapped().map_err(classified)? {
            let problem =
                format!("{address:#x} is no address of {dtype}{shape:?} in the memory of {device}");
            return Err(InvalidValue::new_err(problem));
        }
        Ok(Self(tensor))
    }

    /// The tensor of a DLPack producer or capsule, and whether it has been copied to make it dense.
    #[staticmethod]
    fn from_dlpack(value: &Bound<PyAny>) -> PyResult<(Self, bool)> {
        let tensor = dlpack::import(value)?.ok_or_else(|| error("the tensor is on no GPU"))?;
        match tensor.is_dense() {
            true => Ok((Self(tensor), false)),
            false => Ok((Self(without_gil(value.py(), || tensor.duplicate())?), true)),
        }
    }

    #[getter]
    fn device(&self) -> String {
        self.0.memory().device().to_string()
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArrayDescr>> {
        PyArrayDescr::new(py, self.0.dtype().name())
    }

    #[getter]
    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    #[getter]
    fn address(&self) -> u64 {
        self.0.address()
    }

    #[getter]
    fn is_writable(&self) -> bool {
        self.0.is_writable()
    }

    /// A copy on the host.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        arrays::into_array(py, without_gil(py, || self.0.download())?)
    }

    /// Copies in a dense array or another tensor, with as many values of the same type.
    fn write(&self, source: &Bound<PyAny>) -> PyResult<()> {
        if let Ok(other) = source.cast::<Self>() {
            let other = &other.get().0;
            return without_gil(source.py(), || self.0.copy_from(other));
        }
        let array = arrays::dense(self.0.dtype(), source.cast::<PyUntypedArray>()?)?;
        let array =
            array.ok_or_else(|| error("the array is of another type, or is being written"))?;
        let view = array.view()?;
        without_gil(source.py(), || self.0.upload(view))
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let code = dlpack::device_code(self.0.memory().device());
        (code.device_type.0, code.device_id)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let request = ExportRequest::parse(None, max_version, dl_device, copy)?;
        if let Some(wanted) = dl_device.filter(|&wanted| wanted != self.__dlpack_device__()) {
            if wanted.0 == DLDeviceType::CPU.0 && copy != Some(false) {
                return self.numpy(py)?.call_method0("__dlpack__");
            }
            let problem = format!("a tensor on {} can only be copied to the CPU", self.device());
            return Err(PyBufferError::new_err(problem));
        }
        if copy == Some(true) {
            return dlpack::export(
                py,
                without_gil(py, || self.0.duplicate())?,
                request.abi(),
                true,
            );
        }
        // Our own work on it is always over. That of a library which has handed it to us may not be, and
        // only our stream is known to wait for that.
        let ours = self.0.memory().stream().map_err(classified)?.map(|own| own as i64);
        if stream != Some(NO_STREAM) && stream != ours {
            without_gil(py, || self.0.await_producers())?;
        }
        dlpack::export(py, self.0.clone(), request.abi(), false)
    }
}

/// The element type that NumPy calls `name`.
fn named(name: &str) -> PyResult<DType> {
    let found = DType::ALL.iter().copied().find(|own| own.name() == name);
    found.ok_or_else(|| error(format_args!("{name} is no element type that fewmul has")))
}
