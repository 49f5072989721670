//! The kernels of the operators between layers.

#![allow(unsafe_code)]

mod accumulate;
mod affine_rows;
mod bytes;
mod conversion;
mod dense;
mod elementwise;
mod fourier;
mod gather;
mod local_response;
mod reduction;
mod resample;
mod resample_bytes;
mod resize_planes;
mod sample;
mod search;
mod transpose;
mod wide;

use fewmul_compiler::view::View;

pub use self::{
    accumulate::Accumulation,
    affine_rows::{AffineRows, BoundRowAffine, RowAffine, transform_rows},
    bytes::ByteMap,
    dense::{Dense, DenseOp, Inputs, Output},
    elementwise::Elementwise,
    fourier::Transform,
    gather::{GatherRows, PickRuns, ScatterRuns},
    local_response::NormalizeLocally,
    reduction::{Reduction, ReductionOp},
    resample::Resample,
    resample_bytes::ResampleBytes,
    resize_planes::ResizePlanes,
    sample::{AlignRegions, SampleGrid},
    search::{FindArgMax, FindTopK},
    transpose::{Transpose, transpose},
    wide::{Wide, WideOp},
};
use crate::runtime::Kernel;

/// The fastest kernel that copies floats from `source` to `target`.
pub fn copy_kernel(source: &View, target: &View) -> Box<dyn Kernel> {
    match Transpose::new(source, target) {
        Some(transpose) => Box::new(transpose),
        None => Box::new(Elementwise::new(source.clone(), Vec::new(), target.clone())),
    }
}
