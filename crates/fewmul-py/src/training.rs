//! The passes of a convolution, on NumPy's arrays where they lie.

use std::path::PathBuf;

use fewmul::{
    Precision,
    internal::DeviceArray,
    training::{self, Array, Convolution, Layout, Nesting, PassReport, Target},
};
use numpy::{PyArrayMethods, PyReadonlyArrayDyn, PyReadwriteArrayDyn, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::{
    devices,
    error::{error, without_gil},
};

/// The stride, the padding, the dilation and the groups.
type Attributes = (Vec<usize>, Vec<[usize; 2]>, Vec<usize>, usize);

/// What a pass did: its algorithm, its tasks, its workspace, and the bytes that were copied.
type Report = (String, usize, usize, usize);

/// A tensor on a GPU: its address, whether it is in fp16, its shape and its strides.
type OnDevice = (u64, bool, Vec<usize>, Vec<usize>);

#[pyclass(frozen, module = "fewmul._native")]
pub struct Trainer(training::Trainer);

#[pymethods]
impl Trainer {
    #[new]
    fn new(
        py: Python,
        device: &str,
        threads: usize,
        precision: &str,
        algorithm: &str,
        library: Option<PathBuf>,
    ) -> PyResult<Self> {
        let nesting = match algorithm {
            "auto" => Nesting::Planes,
            "winrs" => Nesting::Rows,
            "direct" => Nesting::Direct,
            _ => {
                let choices = "choose from auto, winrs, direct";
                return Err(error(format_args!("unknown algorithm '{algorithm}'; {choices}")));
            }
        };
        let options = devices::options(py)?
            .device(device.parse().map_err(error)?)
            .precision(precision.parse().map_err(error)?)
            .threads(threads);
        let trainer = match library {
            Some(library) => training::Trainer::sharing_threads_with(library, &options),
            None => training::Trainer::new(&options),
        };
        Ok(Self(trainer.map_err(error)?.nesting(nesting)))
    }

    /// Runs the pass that is called `name`, and writes `result`.
    fn run(
        &self,
        py: Python,
        name: &str,
        attributes: Attributes,
        operands: Vec<PyReadonlyArrayDyn<f32>>,
        mut result: PyReadwriteArrayDyn<f32>,
    ) -> PyResult<Report> {
        let convolution = &convolution(attributes);
        let arrays = operands.iter().map(operand).collect::<PyResult<Vec<_>>>()?;
        let shape = &result.shape().to_vec();
        let layout = if result.is_c_contiguous() { Layout::RowMajor } else { Layout::ChannelsLast };
        let values = target(&mut result, layout)?;
        let pass = without_gil(py, || match (name, &arrays[..]) {
            ("backward_bias", [dy]) => self.0.backward_bias(dy, values),
            call => match (call, Target::new(values, shape, layout)?) {
                (("forward", [x, weights, bias @ ..]), y) => {
                    self.0.forward(convolution, x, weights, bias.first(), y)
                }
                (("backward_data", [dy, w]), dx) => self.0.backward_data(convolution, dy, w, dx),
                (("backward_filter", [x, dy]), dw) => {
                    self.0.backward_filter(convolution, x, dy, dw)
                }
                _ => {
                    let problem = format!("no pass '{name}' takes {} operands", arrays.len());
                    Err(fewmul::Error::Option(problem))
                }
            },
        });
        pass.map(report)
    }

    /// Starts the weights' gradient on `stream`. `result` is its address, whether it is channels-last, and
    /// its shape. `allocate` gives the address of a workspace of so many bytes.
    fn launch_backward_filter(
        &self,
        attributes: Attributes,
        operands: [OnDevice; 2],
        result: (u64, bool, Vec<usize>),
        stream: usize,
        allocate: &Bound<PyAny>,
    ) -> PyResult<Report> {
        let convolution = &convolution(attributes);
        let operands = operands.map(|(address, is_half, shape, strides)| {
            let precision = if is_half { Precision::Fp16 } else { Precision::Fp32 };
            DeviceArray { address, precision, shape, strides }
        });
        let layout = if result.1 { Layout::ChannelsLast } else { Layout::RowMajor };
        let pass = without_gil(allocate.py(), || {
            self.0.backward_filter_in_place(convolution, operands.each_ref(), &result.2, layout)
        })?;
        let workspace = allocate.call1((pass.report().workspace_bytes,))?.extract()?;
        #[allow(unsafe_code)]
        // SAFETY: the addresses have to be live memory of this device, with the sizes given, whose other uses
        // `stream` orders. The one caller, `fewmul.torch._gpu.launch`, takes them all from PyTorch's tensors.
        unsafe { pass.launch(result.0, workspace, stream) }.map_err(error)?;
        Ok(report(pass.report()))
    }
}

fn convolution((stride, padding, dilation, groups): Attributes) -> Convolution {
    Convolution { stride, padding, dilation, groups }
}

fn report(pass: PassReport) -> Report {
    (pass.algorithm, pass.tasks, pass.workspace_bytes, pass.copy_bytes)
}

fn target<'a>(array: &'a mut PyReadwriteArrayDyn<f32>, layout: Layout) -> PyResult<&'a mut [f32]> {
    // NumPy gives an empty array strides that ndarray refuses.
    if array.is_empty() {
        return Ok(&mut []);
    }
    let (rank, mut view) = (array.ndim(), array.as_array_mut());
    if layout == Layout::ChannelsLast && rank > 1 {
        view = view.permuted_axes(Vec::from_iter([0].into_iter().chain(2..rank).chain([1])));
    }
    view.into_slice().ok_or_else(|| error("the result is neither row-major nor channels-last"))
}

fn operand<'a>(array: &'a PyReadonlyArrayDyn<f32>) -> PyResult<Array<'a>> {
    const FLOAT: isize = size_of::<f32>() as isize;
    if array.is_empty() {
        return Array::new(&[], array.shape(), Layout::RowMajor).map_err(error);
    }
    if !array.is_aligned() {
        return Err(error("an operand is not aligned"));
    }
    let strides: Vec<_> = array.strides().iter().map(|bytes| bytes / FLOAT).collect();
    let reaches =
        || array.shape().iter().zip(&strides).map(|(&size, stride)| (size as isize - 1) * stride);
    let before = reaches().map(|reach| reach.min(0).unsigned_abs()).sum();
    let len = 1 + reaches().map(isize::unsigned_abs).sum::<usize>();
    #[allow(unsafe_code)]
    // SAFETY: NumPy keeps everything from an array's lowest element to its highest in one allocation, which
    // the borrow keeps alive, and alignment is checked above. Only the elements themselves are read.
    let values = unsafe { std::slice::from_raw_parts(array.data().sub(before), len) };
    Array::strided(values, array.shape(), &strides, before).map_err(error)
}
