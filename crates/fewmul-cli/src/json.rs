//! Writes a run's outputs as one JSON object, with nested lists for each tensor.

use fewmul::{DType, Keys, Kind, Port, Tensor, Value};
use serde::{Serialize, Serializer};

use crate::Cause;

pub fn encode(ports: &[Port], values: &[Value]) -> Result<Vec<u8>, Cause> {
    let mut bytes = Vec::new();
    let outputs = ports.iter().zip(values).map(|(port, value)| (&port.name, Output(port, value)));
    serde_json::Serializer::new(&mut bytes).collect_map(outputs)?;
    bytes.push(b'\n');
    Ok(bytes)
}

struct Output<'a>(&'a Port, &'a Value<'a>);

impl Serialize for Output<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let keys = match &self.0.kind {
            Kind::Maps(Keys::Texts(names)) => Some(names.clone()),
            Kind::Maps(Keys::Integers(numbers)) => {
                Some(numbers.iter().map(i64::to_string).collect())
            }
            _ => None,
        };
        let widened = |tensor: &Tensor| match tensor.dtype() {
            DType::F16 => tensor.cast(DType::F32),
            _ => tensor.clone(),
        };
        match self.1 {
            Value::Tensor(tensor) => {
                Part::whole(&widened(tensor), keys.as_deref()).serialize(serializer)
            }
            Value::Sequence(items) => {
                let items = Vec::from_iter(items.iter().map(widened));
                serializer.collect_seq(items.iter().map(|item| Part::whole(item, None)))
            }
            _ => serializer.serialize_none(),
        }
    }
}

/// The elements of a tensor that share their first indices.
#[derive(Clone, Copy)]
struct Part<'a> {
    tensor: &'a Tensor,
    /// The other axes.
    shape: &'a [usize],
    /// Its number among the parts of that shape.
    index: usize,
    /// The names of the positions on the last axis, if that holds maps.
    keys: Option<&'a [String]>,
}

impl<'a> Part<'a> {
    fn whole(tensor: &'a Tensor, keys: Option<&'a [String]>) -> Self {
        Self { tensor, shape: tensor.shape(), index: 0, keys }
    }
}

impl Serialize for Part<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { tensor, index, .. } = *self;
        if let Some((&size, shape)) = self.shape.split_first() {
            let parts = (0..size).map(|i| Self { shape, index: index * size + i, ..*self });
            return match self.keys.filter(|_| shape.is_empty()) {
                Some(keys) => serializer.collect_map(keys.iter().zip(parts)),
                None => serializer.collect_seq(parts),
            };
        }
        // JSON has no such numbers, and null would not tell them apart.
        let float = tensor
            .values::<f64>()
            .map(|all| all[index])
            .or(tensor.values::<f32>().map(|all| all[index].into()));
        match float {
            Ok(value) if value.is_nan() => serializer.serialize_str("NaN"),
            Ok(f64::INFINITY) => serializer.serialize_str("Infinity"),
            Ok(f64::NEG_INFINITY) => serializer.serialize_str("-Infinity"),
            _ => {
                fewmul::internal::with_element!(@match tensor.dtype(), T, tensor.values::<T>().unwrap_or_default()[index].serialize(serializer),
                F32 f32, F64 f64, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64, Bool bool)
            }
        }
    }
}
