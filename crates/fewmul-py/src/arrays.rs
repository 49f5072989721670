//! Between NumPy's arrays and tensors, with no copy where the memory allows it.

use std::cell::OnceCell;

use fewmul::{
    DType, Keys, Kind, Port, Tensor, TensorList, TensorView, TensorViewMut, Value,
    internal::{DeviceTensor, Located, with_element},
};
use numpy::{
    PyArray1, PyArrayDyn, PyArrayMethods, PyReadonlyArrayDyn, PyReadwriteArrayDyn, PyUntypedArray,
    PyUntypedArrayMethods, npyffi::NPY_ORDER,
};
use pyo3::{
    prelude::*,
    types::{PyDict, PyList, PyTuple},
};

use crate::{
    dlpack,
    error::{EPFail, classified, error},
};

/// An input that stays alive and in place while the model runs.
pub trait Input {
    fn view(&self) -> PyResult<TensorView<'_>>;

    fn value(&self) -> PyResult<Value<'_>> {
        self.view().map(Value::from)
    }

    fn located(&self) -> PyResult<Located<'_>> {
        self.value().map(Located::Host)
    }
}

/// A tensor on a GPU, and its copy on the host if a call has needed that.
impl Input for (DeviceTensor, OnceCell<Tensor>) {
    fn view(&self) -> PyResult<TensorView<'_>> {
        if let Some(copy) = self.1.get() {
            return Ok(copy.view());
        }
        let copy = self.0.download().map_err(classified)?;
        Ok(self.1.get_or_init(|| copy).view())
    }

    fn located(&self) -> PyResult<Located<'_>> {
        Ok(Located::Device(self.0.clone()))
    }
}

impl Input for Value<'static> {
    fn view(&self) -> PyResult<TensorView<'_>> {
        Value::view(self).map_err(error)
    }

    fn value(&self) -> PyResult<Value<'_>> {
        Ok(self.clone())
    }
}

/// The caller's array for an output, which stays alive and in place likewise.
pub trait Buffer {
    fn view_mut(&mut self) -> PyResult<TensorViewMut<'_>>;
}

impl<T: numpy::Element + fewmul::Element> Buffer for (PyReadwriteArrayDyn<'_, T>, Vec<usize>) {
    fn view_mut(&mut self) -> PyResult<TensorViewMut<'_>> {
        TensorViewMut::new(&self.1, self.0.as_slice_mut().map_err(error)?).map_err(error)
    }
}

/// Borrows `array` for the output `name`.
pub fn buffer<'py>(
    name: &str,
    array: &Bound<'py, PyUntypedArray>,
) -> PyResult<Box<dyn Buffer + 'py>> {
    let borrow = |&dtype: &DType| {
        with_element!(dtype, T => {
            let typed = array.cast::<PyArrayDyn<T>>().ok().filter(|_| array.is_c_contiguous() && array.is_aligned())?;
            // NumPy allows any byte in a bool, and Rust only 0 and 1.
            if dtype == DType::Bool {
                let bytes = array.call_method1("view", ("u1",)).ok()?;
                bytes.call_method1("clip", (0, 1, &bytes)).ok()?;
            }
            Some(Box::new((typed.try_readwrite().ok()?, array.shape().to_vec())) as Box<dyn Buffer>)
        })
    };
    let problem = "is bound to memory that is read-only, or that another run is using".to_owned();
    DType::ALL
        .iter()
        .find_map(borrow)
        .ok_or_else(|| classified(fewmul::Error::Output { name: name.to_owned(), problem }))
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

/// An array for a tensor, a list of arrays for a sequence, or `None` for an optional.
pub fn input<'py>(port: &Port, value: &Bound<'py, PyAny>) -> PyResult<Box<dyn Input + 'py>> {
    if port.is_optional && value.is_none() {
        return Ok(Box::new(Value::Absent));
    }
    if port.kind != Kind::Sequence {
        return tensor(port, value);
    }
    if !value.is_instance_of::<PyList>() && !value.is_instance_of::<PyTuple>() {
        let problem = format!("is a {port}, and needs a list of arrays");
        return Err(classified(fewmul::Error::Input { name: port.name.clone(), problem }));
    }
    let copy =
        |item: PyResult<Bound<PyAny>>| tensor(port, &item?)?.value()?.into_tensor().map_err(error);
    let items = value.try_iter()?.map(copy).collect::<PyResult<Vec<_>>>()?;
    Ok(Box::new(Value::Sequence(TensorList::new(items).map_err(error)?)))
}

/// Borrows `value` if it is dense or on a GPU, and copies it otherwise. The element type never changes.
fn tensor<'py>(port: &Port, value: &Bound<'py, PyAny>) -> PyResult<Box<dyn Input + 'py>> {
    if let Some(input) = borrow(port.dtype, value) {
        return Ok(input);
    }
    let refuse = |problem: String| {
        let problem = format!("must be {port}, but {problem}");
        classified(fewmul::Error::Input { name: port.name.clone(), problem })
    };
    let on_gpu = dlpack::import(value).map_err(|cause| {
        match cause.is_instance_of::<EPFail>(value.py()) {
            true => cause,
            false => refuse(format!("cannot be shared: {}", cause.value(value.py()))),
        }
    })?;
    if let Some(tensor) = on_gpu {
        return Ok(Box::new((tensor, OnceCell::new())));
    }
    let array = densify(port, value).map_err(|cause| refuse(format!("is no array: {cause}")))?;
    dense(port.dtype, &array)?
        .ok_or_else(|| refuse(format!("is {}{:?}", array.dtype(), array.shape())))
}

/// A dense array as an input, if it has the type `dtype` or holds bools.
pub fn dense<'py>(
    dtype: DType,
    array: &Bound<'py, PyUntypedArray>,
) -> PyResult<Option<Box<dyn Input + 'py>>> {
    if array.cast::<PyArrayDyn<bool>>().is_ok() {
        let bytes: PyReadonlyArrayDyn<u8> = array.call_method1("view", ("u1",))?.extract()?;
        let values = bytes.as_slice().map_err(error)?.iter().map(|&byte| byte != 0).collect();
        let tensor = Tensor::new::<bool>(array.shape(), values).map_err(error)?;
        return Ok(Some(Box::new(Value::from(tensor))));
    }
    Ok(borrow(dtype, array))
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

/// An array for a tensor, a list of arrays or of dicts for a sequence, and `None` for what is absent.
pub fn output<'py>(py: Python<'py>, port: &Port, value: Value) -> PyResult<Bound<'py, PyAny>> {
    let items = match (value, &port.kind) {
        (Value::Tensor(rows), Kind::Maps(keys)) => {
            let keys = match keys {
                Keys::Integers(numbers) => PyList::new(py, numbers)?,
                Keys::Texts(names) => PyList::new(py, names)?,
            };
            let map = |row: PyResult<Bound<'py, PyAny>>| {
                let pairs = keys.iter().zip(row?.extract::<Vec<f64>>()?);
                Ok(PyDict::from_sequence(PyList::new(py, pairs)?.as_any())?.into_any())
            };
            into_array(py, rows)?.try_iter()?.map(map).collect::<PyResult<Vec<_>>>()?
        }
        (Value::Tensor(tensor), _) => return into_array(py, tensor),
        (Value::Sequence(items), _) => items
            .into_vec()
            .into_iter()
            .map(|item| into_array(py, item))
            .collect::<PyResult<_>>()?,
        _ => return Ok(py.None().into_bound(py)),
    };
    Ok(PyList::new(py, items)?.into_any())
}
