//! Between NumPy's arrays and tensors, with no copy where the memory allows it.

use fewmul::{DType, Port, Tensor, TensorView};
use numpy::{
    PyArray1, PyArrayDyn, PyArrayMethods, PyReadonlyArrayDyn, PyUntypedArray,
    PyUntypedArrayMethods, npyffi::NPY_ORDER,
};
use pyo3::{
    prelude::*,
    types::{PyList, PyTuple},
};

use crate::error::error;

/// An input that stays alive and in place while the model runs.
pub enum Input<'py> {
    F32(Dense<'py, f32>),
    I32(Dense<'py, i32>),
    I64(Dense<'py, i64>),
    Copied(Tensor),
}

/// An aligned row-major array in the machine's byte order.
pub struct Dense<'py, T: numpy::Element> {
    array: PyReadonlyArrayDyn<'py, T>,
    /// A copy, because another thread may reshape the array while the model runs.
    shape: Vec<usize>,
}

impl<'py, T: numpy::Element> Dense<'py, T> {
    fn borrow(value: &Bound<'py, PyAny>) -> Option<Self> {
        let array = value.cast::<PyArrayDyn<T>>().ok()?;
        let array = (array.is_c_contiguous() && array.is_aligned()).then_some(array)?;
        Some(Self { array: array.try_readonly().ok()?, shape: array.shape().to_vec() })
    }

    fn view(&self) -> PyResult<TensorView<'_>>
    where
        T: fewmul::Element,
    {
        TensorView::new(&self.shape, self.array.as_slice().map_err(error)?).map_err(error)
    }
}

impl<'py> Input<'py> {
    /// Borrows `value` if it is dense, and copies it otherwise. The element type never changes.
    pub fn new(port: &Port, value: &Bound<'py, PyAny>) -> PyResult<Self> {
        if let Some(input) = Self::borrow(value) {
            return Ok(input);
        }
        let refuse = |problem: String| {
            let problem = format!("must be {port}, but {problem}");
            error(fewmul::Error::Input { name: port.name.clone(), problem })
        };
        let array =
            densify(port, value).map_err(|cause| refuse(format!("is no array: {cause}")))?;
        if array.cast::<PyArrayDyn<bool>>().is_ok() {
            // NumPy allows any byte in a bool, and Rust only 0 and 1.
            let bytes: PyReadonlyArrayDyn<u8> = array.call_method1("view", ("u1",))?.extract()?;
            let values = bytes.as_slice().map_err(error)?.iter().map(|&byte| byte != 0).collect();
            return Tensor::new(array.shape(), values).map(Self::Copied).map_err(error);
        }
        Self::borrow(&array)
            .ok_or_else(|| refuse(format!("is {}{:?}", array.dtype(), array.shape())))
    }

    fn borrow(value: &Bound<'py, PyAny>) -> Option<Self> {
        (Dense::borrow(value).map(Self::F32))
            .or_else(|| Dense::borrow(value).map(Self::I64))
            .or_else(|| Dense::borrow(value).map(Self::I32))
    }

    pub fn view(&self) -> PyResult<TensorView<'_>> {
        match self {
            Self::F32(dense) => dense.view(),
            Self::I32(dense) => dense.view(),
            Self::I64(dense) => dense.view(),
            Self::Copied(tensor) => Ok(tensor.view()),
        }
    }
}

/// Has NumPy make a dense array. A list has no element type of its own, so it gets the port's.
fn densify<'py>(port: &Port, value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyUntypedArray>> {
    let numpy = value.py().import("numpy")?;
    let is_list = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
    let array = numpy.call_method1("asarray", (value, is_list.then(|| port.dtype.to_string())))?;
    let native = array.getattr("dtype")?.call_method1("newbyteorder", ("=",))?;
    Ok(numpy.call_method1("require", (array, native, ["C_CONTIGUOUS", "ALIGNED"]))?.cast_into()?)
}

/// Hands a tensor's memory to NumPy. It is copied only if a weight or another output shares it.
pub fn into_array(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    fn hand_over<T: numpy::Element + fewmul::Element>(
        py: Python<'_>,
        tensor: Tensor,
    ) -> PyResult<Bound<'_, PyAny>> {
        let shape = tensor.shape().to_vec();
        let flat = PyArray1::from_vec(py, tensor.into_values::<T>().map_err(error)?);
        Ok(flat.reshape_with_order(shape, NPY_ORDER::NPY_CORDER).map_err(error)?.into_any())
    }
    match tensor.dtype() {
        DType::F32 => hand_over::<f32>(py, tensor),
        DType::I32 => hand_over::<i32>(py, tensor),
        DType::I64 => hand_over::<i64>(py, tensor),
        DType::Bool => hand_over::<bool>(py, tensor),
        other => Err(error(format_args!("{other} outputs cannot be handed to NumPy"))),
    }
}
