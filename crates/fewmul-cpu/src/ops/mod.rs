//! The kernels of the operators between layers.

#![allow(unsafe_code)]

mod bytes;
mod conversion;
mod elementwise;
mod recurrent;
mod reduction;
mod resample;
mod resample_bytes;
mod resize_planes;
mod transpose;

use fewmul_compiler::view::View;

pub use self::{
    bytes::ByteMap,
    elementwise::Elementwise,
    recurrent::Steps,
    reduction::{Reduction, ReductionOp},
    resample::Resample,
    resample_bytes::ResampleBytes,
    resize_planes::ResizePlanes,
    transpose::{Transpose, transpose},
};
use crate::runtime::Kernel;

/// The fastest kernel that copies floats from `source` to `target`.
pub fn copy_kernel(source: &View, target: &View) -> Box<dyn Kernel> {
    match Transpose::new(source, target) {
        Some(transpose) => Box::new(transpose),
        None => Box::new(Elementwise::new(source.clone(), Vec::new(), target.clone())),
    }
}
