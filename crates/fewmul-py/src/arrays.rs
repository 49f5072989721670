//! Between NumPy's arrays and tensors, with no copy where the memory allows it.

use fewmul::{DType, Port, Tensor, TensorView, internal::with_element};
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
pub trait Input {
    fn view(&self) -> PyResult<TensorView<'_>>;
}

impl Input for Tensor {
    fn view(&self) -> PyResult<TensorView<'_>> {
        Ok(Tensor::view(self))
    }
}

/// An aligned row-major array in the machine's byte order.
struct Dense<'py, T: numpy::Element> {
    array: PyReadonlyArrayDyn<'py, T>,
    /// A copy, because another thread may reshape the array while the model runs.
    shape: Vec<usize>,
}

impl<T: numpy::Element + fewmul::Element> Input for Dense<'_, T> {
    fn view(&self) -> PyResult<TensorView<'_>> {
        TensorView::new(&self.shape, self.array.as_slice().map_err(error)?).map_err(error)
    }
}

/// Borrows `value` if it is dense, and copies it otherwise. The element type never changes.
pub fn input<'py>(port: &Port, value: &Bound<'py, PyAny>) -> PyResult<Box<dyn Input + 'py>> {
    if let Some(input) = borrow(port.dtype, value) {
        return Ok(input);
    }
    let refuse = |problem: String| {
        let problem = format!("must be {port}, but {problem}");
        error(fewmul::Error::Input { name: port.name.clone(), problem })
    };
    let array = densify(port, value).map_err(|cause| refuse(format!("is no array: {cause}")))?;
    if array.cast::<PyArrayDyn<bool>>().is_ok() {
        let bytes: PyReadonlyArrayDyn<u8> = array.call_method1("view", ("u1",))?.extract()?;
        let values = bytes.as_slice().map_err(error)?.iter().map(|&byte| byte != 0).collect();
        return Ok(Box::new(Tensor::new::<bool>(array.shape(), values).map_err(error)?));
    }
    borrow(port.dtype, &array)
        .ok_or_else(|| refuse(format!("is {}{:?}", array.dtype(), array.shape())))
}

fn borrow<'py>(dtype: DType, value: &Bound<'py, PyAny>) -> Option<Box<dyn Input + 'py>> {
    // NumPy allows any byte in a bool, and Rust only 0 and 1.
    if dtype == DType::Bool {
        return None;
    }
    with_element!(dtype, T => {
        let array = value.cast::<PyArrayDyn<T>>().ok()?;
        let array = (array.is_c_contiguous() && array.is_aligned()).then_some(array)?;
        Some(Box::new(Dense { array: array.try_readonly().ok()?, shape: array.shape().to_vec() }))
    })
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
    let shape = tensor.shape().to_vec();
    with_element!(tensor.dtype(), T => {
        let flat = PyArray1::from_vec(py, tensor.into_values::<T>().map_err(error)?);
        Ok(flat.reshape_with_order(shape, NPY_ORDER::NPY_CORDER).map_err(error)?.into_any())
    })
}
