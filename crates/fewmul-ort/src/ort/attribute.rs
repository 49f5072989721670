//! A node's attributes.

use ort_sys::{OrtOpAttr, OrtOpAttrType};

use super::{Ref, TensorType, check};
use crate::error::{Error, Result};

pub type Attribute<'g> = Ref<'g, OrtOpAttr>;

pub enum AttributeValue {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    Text(Vec<u8>),
    Texts(Vec<Vec<u8>>),
    Tensor(TensorType, Vec<u8>),
    /// The node has it among its subgraphs.
    Graph,
}

impl Attribute<'_> {
    pub fn name(self) -> Result<String> {
        self.text(self.api.OpAttr_GetName)
    }

    pub fn value(self) -> Result<AttributeValue> {
        use OrtOpAttrType::*;
        let code = self.code(self.api.OpAttr_GetType)?;
        let is = |kind: OrtOpAttrType| kind as i32 == code;
        Ok(match () {
            () if is(ORT_OP_ATTR_INT) => AttributeValue::Int(self.read_one(ORT_OP_ATTR_INT)?),
            () if is(ORT_OP_ATTR_INTS) => AttributeValue::Ints(self.read(ORT_OP_ATTR_INTS)?),
            () if is(ORT_OP_ATTR_FLOAT) => AttributeValue::Float(self.read_one(ORT_OP_ATTR_FLOAT)?),
            () if is(ORT_OP_ATTR_FLOATS) => AttributeValue::Floats(self.read(ORT_OP_ATTR_FLOATS)?),
            () if is(ORT_OP_ATTR_STRING) => AttributeValue::Text(self.read(ORT_OP_ATTR_STRING)?),
            () if is(ORT_OP_ATTR_STRINGS) => {
                // Each of them ends with a NUL.
                let joined = self.read::<u8>(ORT_OP_ATTR_STRINGS)?;
                let texts = joined.split_inclusive(|&byte| byte == 0);
                AttributeValue::Texts(texts.map(|text| text[..text.len() - 1].to_vec()).collect())
            }
            () if is(ORT_OP_ATTR_TENSOR) => {
                let tensor =
                    self.make(self.api.OpAttr_GetTensorAttributeAsOrtValue, self.api.ReleaseValue)?;
                let (ty, bytes) = tensor.borrow().contents()?;
                AttributeValue::Tensor(ty, bytes.to_vec())
            }
            () if is(ORT_OP_ATTR_GRAPH) => AttributeValue::Graph,
            () => {
                return Err(Error::Ort(format!(
                    "attribute '{}' has an unknown type",
                    self.name()?
                )));
            }
        })
    }

    fn read_one<T: Default + Copy>(self, kind: OrtOpAttrType) -> Result<T> {
        super::required(self.read(kind)?.first().copied())
    }

    /// `T` is the number that `kind` consists of.
    fn read<T: Default + Copy>(self, kind: OrtOpAttrType) -> Result<Vec<T>> {
        let mut size = 0;
        let mut fill = |items: &mut [T]| {
            let (data, room) = (items.as_mut_ptr().cast(), size_of_val(items));
            // SAFETY: it writes at most `room` bytes, and any bytes are a valid number.
            let status = unsafe { (self.api.ReadOpAttr)(self.raw(), kind, data, room, &mut size) };
            (check(self.api, status), size / size_of::<T>())
        };
        // A call without room fails, but tells how much is needed.
        let mut items = vec![T::default(); fill(&mut []).1];
        fill(&mut items).0.map(|()| items)
    }
}
