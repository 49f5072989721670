//! The values that pass between a graph's nodes.

use ort_sys::{ONNXType::*, OrtTypeInfo, OrtValueInfo};

use super::{Ref, TensorType, required};
use crate::error::Result;

pub type Value<'g> = Ref<'g, OrtValueInfo>;

pub enum ValueType {
    Tensor(TensorType),
    Sequence(Box<Self>),
    Optional(Box<Self>),
    /// A map or a sparse tensor, or ONNX Runtime does not know.
    Other,
}

impl ValueType {
    fn of(info: Ref<OrtTypeInfo>) -> Result<Self> {
        let api = info.api;
        Ok(match info.code(api.GetOnnxTypeFromTypeInfo)? {
            code if code == ONNX_TYPE_TENSOR as i32 => {
                Self::Tensor(TensorType::of(required(info.part(api.CastTypeInfoToTensorInfo)?)?)?)
            }
            code if code == ONNX_TYPE_SEQUENCE as i32 => {
                let sequence = required(info.part(api.CastTypeInfoToSequenceTypeInfo)?)?;
                let item = sequence.make(api.GetSequenceElementType, api.ReleaseTypeInfo)?;
                Self::Sequence(Box::new(Self::of(item.borrow())?))
            }
            code if code == ONNX_TYPE_OPTIONAL as i32 => {
                let optional = required(info.part(api.CastTypeInfoToOptionalTypeInfo)?)?;
                let item = optional.make(api.GetOptionalContainedTypeInfo, api.ReleaseTypeInfo)?;
                Self::Optional(Box::new(Self::of(item.borrow())?))
            }
            _ => Self::Other,
        })
    }
}

impl<'g> Value<'g> {
    pub fn name(self) -> Result<String> {
        self.text(self.api.GetValueInfoName)
    }

    pub fn ty(self) -> Result<ValueType> {
        // The call fails for a value without a type.
        let info = self.part(self.api.GetValueInfoTypeInfo).ok().flatten();
        info.map_or(Ok(ValueType::Other), ValueType::of)
    }

    pub fn tensor_type(self) -> Result<Option<TensorType>> {
        Ok(if let ValueType::Tensor(ty) = self.ty()? { Some(ty) } else { None })
    }

    /// Whether it is an initializer that no run can replace.
    pub fn is_constant(self) -> Result<bool> {
        self.get(self.api.ValueInfo_IsConstantInitializer)
    }

    /// An initializer's type and elements. ONNX Runtime maps them first if they are in a file of their own.
    pub fn contents(self) -> Result<(TensorType, &'g [u8])> {
        required(self.part(self.api.ValueInfo_GetInitializerValue)?)?.contents()
    }
}
