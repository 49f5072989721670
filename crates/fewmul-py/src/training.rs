//! The passes of a convolution. `python/fewmul/_training.py` describes each array as flat memory.

use std::path::PathBuf;

use fewmul::{
    Options,
    training::{self, Array, Convolution, Layout, Nesting, PassReport, Target},
};
use numpy::{PyReadonlyArray1, PyReadwriteArray1};
use pyo3::prelude::*;

use crate::error::{error, without_gil};

/// The values, the shape, the strides and the offset.
type Operand<'py> = (PyReadonlyArray1<'py, f32>, Vec<usize>, Vec<isize>, usize);
/// The values, the shape, and whether the channels are last.
type Result<'py> = (PyReadwriteArray1<'py, f32>, Vec<usize>, bool);
/// The stride, the padding, the dilation and the groups.
type Attributes = (Vec<usize>, Vec<[usize; 2]>, Vec<usize>, usize);

#[pyclass(frozen, module = "fewmul._native")]
pub struct Trainer(training::Trainer);

#[pymethods]
impl Trainer {
    #[new]
    fn new(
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
                return Err(error(format_args!(
                    "unknown algorithm '{algorithm}'; choose from auto, winrs, direct"
                )));
            }
        };
        let options = Options::default()
            .device(device.parse().map_err(error)?)
            .precision(precision.parse().map_err(error)?)
            .threads(threads);
        let trainer = match library {
            Some(library) => training::Trainer::sharing_threads_with(library, &options),
            None => training::Trainer::new(&options),
        };
        Ok(Self(trainer.map_err(error)?.nesting(nesting)))
    }

    /// Gives the algorithm, the tasks, the workspace and the bytes that were copied.
    fn run(
        &self,
        py: Python,
        name: &str,
        attributes: Attributes,
        operands: Vec<Operand>,
        mut result: Result,
    ) -> PyResult<(String, usize, usize, usize)> {
        let (stride, padding, dilation, groups) = attributes;
        let convolution = &Convolution { stride, padding, dilation, groups };
        let mut arrays = Vec::new();
        for (values, shape, strides, offset) in &operands {
            arrays.push(
                Array::strided(values.as_slice().map_err(error)?, shape, strides, *offset)
                    .map_err(error)?,
            );
        }
        let (values, shape) = (result.0.as_slice_mut().map_err(error)?, &result.1);
        let layout = if result.2 { Layout::ChannelsLast } else { Layout::RowMajor };
        let PassReport { algorithm, tasks, workspace_bytes, copy_bytes, .. } =
            without_gil(py, || match (name, &arrays[..]) {
                ("forward", [x, weights, bias @ ..]) => self.0.forward(
                    convolution,
                    x,
                    weights,
                    bias.first(),
                    Target::new(values, shape, layout)?,
                ),
                ("backward_data", [dy, weights]) => self.0.backward_data(
                    convolution,
                    dy,
                    weights,
                    Target::new(values, shape, layout)?,
                ),
                ("backward_filter", [x, dy]) => {
                    self.0.backward_filter(convolution, x, dy, Target::new(values, shape, layout)?)
                }
                ("backward_bias", [dy]) => self.0.backward_bias(dy, values),
                _ => Err(fewmul::Error::Option(format!(
                    "no pass '{name}' takes {} operands",
                    arrays.len()
                ))),
            })?;
        Ok((algorithm, tasks, workspace_bytes, copy_bytes))
    }
}
