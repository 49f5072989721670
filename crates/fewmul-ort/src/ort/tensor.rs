//! Tensors and their types.

use std::{ffi::c_void, slice};

use fewmul_ir::DType;
use ort_sys::{ONNXTensorElementDataType::*, OrtTensorTypeAndShapeInfo, OrtValue};

use super::Ref;
use crate::error::Result;

/// A tensor's element type and shape, as far as ONNX Runtime knows them.
pub struct TensorType {
    /// The element type's code in ONNX, or 0.
    pub code: i32,
    /// A free size is negative. A graph's value has none if it is a scalar, and also if its rank is not known.
    pub dims: Vec<i64>,
}

impl TensorType {
    pub(super) fn of(info: Ref<OrtTensorTypeAndShapeInfo>) -> Result<Self> {
        let code = info.code(info.api.GetTensorElementType)?;
        // After int4, ONNX Runtime's numbers are not ONNX's.
        let code = if code <= ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4 as i32 { code } else { 0 };
        Ok(Self { code, dims: info.list(info.api.GetDimensionsCount, info.api.GetDimensions)? })
    }

    /// The element type, if a session's inputs and outputs can have it.
    pub fn dtype(&self) -> Option<DType> {
        fewmul_onnx::dtype_of(self.code)
    }

    /// The sizes, if none is free.
    pub fn shape(&self) -> Option<Vec<usize>> {
        self.dims.iter().map(|&size| size.try_into().ok()).collect()
    }
}

impl<'a> Ref<'a, OrtValue> {
    pub(super) fn tensor_type(self) -> Result<TensorType> {
        let release = self.api.ReleaseTensorTypeAndShapeInfo;
        TensorType::of(self.make(self.api.GetTensorTypeAndShape, release)?.borrow())
    }

    /// Where a tensor's elements lie, and their size in bytes.
    pub(super) fn memory(self) -> Result<(*const c_void, usize)> {
        Ok((self.get(self.api.GetTensorData)?, self.get(self.api.GetTensorSizeInBytes)?))
    }

    /// The type and the elements of a constant. Strings are objects of C++, and give no bytes.
    pub(super) fn contents(self) -> Result<(TensorType, &'a [u8])> {
        let ty = self.tensor_type()?;
        if ty.code == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING as i32 || ty.dims.contains(&0) {
            return Ok((ty, &[]));
        }
        let (data, size) = self.memory()?;
        // SAFETY: a graph's constants are in the CPU's memory, and nothing writes them. This one is not empty.
        Ok((ty, unsafe { slice::from_raw_parts(data.cast(), size) }))
    }
}
