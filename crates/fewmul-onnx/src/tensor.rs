//! Decodes stored tensors, in the model or in files beside it.

use fewmul_ir::{DType, Element, Tensor, Type, f16};
use prost::{Message, bytes::Bytes};

use crate::{ImportError, error::Refusal, external::External, proto};

/// ONNX's element types, in the order of their codes.
const TYPE_NAMES: &str = "undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 \
    float64 uint32 uint64 complex64 complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 \
    float8e5m2fnuz uint4 int4 float4e2m1 float8e8m0 uint2 int2";

pub fn element_type(code: i64) -> Result<DType, Refusal> {
    let name = usize::try_from(code).ok().and_then(|code| TYPE_NAMES.split(' ').nth(code));
    let name = name.map_or_else(|| format!("number {code}"), str::to_owned);
    let known = DType::ALL.iter().copied().find(|dtype| dtype.name() == name);
    known.ok_or_else(|| Refusal::Unsupported(format!("element type {name}")))
}

/// The element type with this code of ONNX's, if inputs and outputs can have it.
pub fn dtype_of(code: i32) -> Option<DType> {
    element_type(code.into()).ok()
}

/// The inverse of [`element_type`].
pub fn type_code(dtype: DType) -> i32 {
    TYPE_NAMES.split(' ').position(|name| name == dtype.name()).unwrap_or(0) as i32
}

/// Decodes a serialised `TensorProto`, and gives its name too.
pub fn read_tensor(bytes: Vec<u8>) -> Result<(String, Tensor), ImportError> {
    let stored =
        proto::Tensor::decode(Bytes::from(bytes)).ok().filter(|stored| stored.data_type != 0);
    let stored =
        stored.ok_or_else(|| ImportError::Invalid("it is not an ONNX tensor".to_owned()))?;
    let tensor = decode(&stored, External::Files(None))
        .map_err(|refusal| refusal.about("the tensor".to_owned()))?;
    Ok((stored.name, tensor))
}

/// The type that a tensor has inside the graph: half precision is only for inputs and outputs.
pub fn widened(dtype: DType) -> DType {
    if dtype == DType::F16 { DType::F32 } else { dtype }
}

const BFLOAT16: i64 = 16;

pub fn is_bfloat16(code: i64) -> bool {
    code == BFLOAT16
}

/// An integer type of which a byte holds several. In the graph, each has a byte to itself.
#[derive(Clone, Copy)]
pub struct Packed {
    bits: usize,
    pub dtype: DType,
}

impl Packed {
    pub fn of(code: i64) -> Option<Self> {
        let types =
            [(21, 4, DType::U8), (22, 4, DType::I8), (25, 2, DType::U8), (26, 2, DType::I8)];
        types.into_iter().find(|own| own.0 == code).map(|(_, bits, dtype)| Self { bits, dtype })
    }

    /// The least and the greatest value.
    pub fn range(self) -> [f32; 2] {
        let count = f32::from(1u8 << self.bits);
        let low = if self.dtype == DType::I8 { -count / 2.0 } else { 0.0 };
        [low, low + count - 1.0]
    }
}

/// The fields of so many `bits` in each byte, the lowest first.
pub fn unpack(bytes: impl Iterator<Item = u8>, bits: usize) -> impl Iterator<Item = u8> {
    bytes.flat_map(move |byte| {
        (0..8).step_by(bits).map(move |shift| byte >> shift & u8::MAX >> (8 - bits))
    })
}

/// The type that holds one of ONNX's inside the graph.
pub fn held_type(code: i64) -> Result<DType, Refusal> {
    if is_bfloat16(code) { Ok(DType::F32) } else { element_type(code).map(widened) }
}

/// The memory that [`weight`] will take, or 0 if it refuses the type.
pub fn held_bytes(stored: &proto::Tensor) -> usize {
    declared_type(stored).map_or(0, |ty| Type { dtype: widened(ty.dtype), ..ty }.bytes())
}

/// Decodes `stored` for the graph.
pub fn weight(stored: &proto::Tensor, external: External) -> Result<Tensor, Refusal> {
    decode(stored, external).map(|value| value.cast(widened(value.dtype())))
}

fn declared_type(stored: &proto::Tensor) -> Result<Type, Refusal> {
    let dtype = match stored.data_type.into() {
        BFLOAT16 => DType::F32,
        code => Packed::of(code).map_or_else(|| element_type(code), |packed| Ok(packed.dtype))?,
    };
    let shape: Result<Vec<_>, _> = stored.dims.iter().map(|&size| usize::try_from(size)).collect();
    let shape =
        shape.map_err(|_| Refusal::Invalid(format!("negative size in {:?}", stored.dims)))?;
    Type::new(dtype, shape).map_err(|fault| Refusal::Invalid(fault.to_string()))
}

fn decode(stored: &proto::Tensor, external: External) -> Result<Tensor, Refusal> {
    let ty = declared_type(stored)?;
    let (code, count) = (i64::from(stored.data_type), ty.elements());
    let bytes = match Packed::of(code) {
        Some(packed) => (count * packed.bits).div_ceil(8),
        None if is_bfloat16(code) => 2 * count,
        None => ty.bytes(),
    };
    let external = stored.is_external.then(|| external.read(stored, bytes)).transpose()?;
    let (shape, raw) = (ty.shape, external.as_deref().unwrap_or(&stored.raw));
    if let Some(Packed { bits, dtype }) = Packed::of(code) {
        let packed =
            build(vec![bytes], raw, |[byte]| byte, stored.int32s.iter().map(|&i| i as u8))?;
        let values =
            unpack(packed.values::<u8>().unwrap_or_default().iter().copied(), bits).take(count);
        let signed = |field: u8| (field << (8 - bits)) as i8 >> (8 - bits);
        return match dtype {
            DType::I8 => build(shape, &[], i8::from_le_bytes, values.map(signed)),
            _ => build(shape, &[], u8::from_le_bytes, values),
        };
    }
    macro_rules! numbers {
        ($rust:ty, $field:ident) => {
            build(shape, raw, <$rust>::from_le_bytes, stored.$field.iter().map(|&x| x as _))
        };
    }
    match ty.dtype {
        DType::F32 if is_bfloat16(code) => {
            let widen = |upper: u16| f32::from_bits(u32::from(upper) << 16);
            let listed = stored.int32s.iter().map(|&bits| widen(bits as u16));
            build(shape, raw, |bytes| widen(u16::from_le_bytes(bytes)), listed)
        }
        DType::F32 => numbers!(f32, floats),
        DType::F64 => numbers!(f64, doubles),
        DType::I8 => numbers!(i8, int32s),
        DType::I16 => numbers!(i16, int32s),
        DType::I32 => numbers!(i32, int32s),
        DType::I64 => numbers!(i64, int64s),
        DType::U8 => numbers!(u8, int32s),
        DType::U16 => numbers!(u16, int32s),
        DType::U32 => numbers!(u32, uint64s),
        DType::U64 => numbers!(u64, uint64s),
        DType::F16 => {
            let listed = stored.int32s.iter().map(|&bits| f16::from_bits(bits as u16));
            build(shape, raw, f16::from_le_bytes, listed)
        }
        DType::Bool => build(shape, raw, |[byte]| byte != 0, stored.int32s.iter().map(|&i| i != 0)),
        other => Err(Refusal::Unsupported(format!("element type {other}"))),
    }
}

/// Makes a tensor of the `raw` bytes, or of the `listed` values if there are no bytes.
fn build<T: Element, const N: usize>(
    shape: Vec<usize>,
    raw: &[u8],
    parse: impl Fn([u8; N]) -> T,
    listed: impl Iterator<Item = T>,
) -> Result<Tensor, Refusal> {
    let (elements, rest) = raw.as_chunks::<N>();
    if !rest.is_empty() {
        return Err(Refusal::Invalid(format!("{} bytes are no whole number of values", raw.len())));
    }
    let parsed = elements.iter().copied().map(parse);
    let values = if raw.is_empty() { listed.collect() } else { parsed.collect() };
    Tensor::new(shape, values).map_err(|fault| Refusal::Invalid(fault.to_string()))
}
