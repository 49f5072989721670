//! Decodes stored tensors, in the model or in files beside it.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::{Component, Path},
};

use fewmul_ir::{DType, Element, Tensor};

use crate::{error::Refusal, proto};

/// ONNX's element types, in the order of their codes.
const TYPE_NAMES: [&str; 17] = [
    "undefined",
    "float32",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "int32",
    "int64",
    "string",
    "bool",
    "float16",
    "float64",
    "uint32",
    "uint64",
    "complex64",
    "complex128",
    "bfloat16",
];

pub fn element_type(code: i64) -> Result<DType, Refusal> {
    match usize::try_from(code).ok().and_then(|code| TYPE_NAMES.get(code)).copied() {
        Some("float32") => Ok(DType::F32),
        Some("int32") => Ok(DType::I32),
        Some("int64") => Ok(DType::I64),
        Some("bool") => Ok(DType::Bool),
        Some(name) => Err(Refusal::Unsupported(format!("element type {name}"))),
        None => Err(Refusal::Unsupported(format!("element type number {code}"))),
    }
}

/// Decodes `stored`. `folder` is where the model's file lies, if it came from one.
pub fn decode(stored: &proto::Tensor, folder: Option<&Path>) -> Result<Tensor, Refusal> {
    let dtype = element_type(stored.data_type.into())?;
    let shape: Result<Vec<_>, _> = stored.dims.iter().map(|&size| usize::try_from(size)).collect();
    let shape =
        shape.map_err(|_| Refusal::Invalid(format!("negative size in {:?}", stored.dims)))?;
    let external = stored.is_external.then(|| read_external(stored, folder)).transpose()?;
    let raw = external.as_deref().unwrap_or(&stored.raw);
    match dtype {
        DType::F32 => build(shape, raw, f32::from_le_bytes, stored.floats.clone()),
        DType::I32 => build(shape, raw, i32::from_le_bytes, stored.int32s.clone()),
        DType::I64 => build(shape, raw, i64::from_le_bytes, stored.int64s.clone()),
        DType::Bool => {
            build(shape, raw, |[byte]| byte != 0, stored.int32s.iter().map(|&i| i != 0).collect())
        }
        other => Err(Refusal::Unsupported(format!("element type {other}"))),
    }
}

/// Makes a tensor of the `raw` bytes, or of the `listed` values if there are no bytes.
fn build<T: Element, const N: usize>(
    shape: Vec<usize>,
    raw: &[u8],
    parse: impl Fn([u8; N]) -> T,
    listed: Vec<T>,
) -> Result<Tensor, Refusal> {
    let (elements, rest) = raw.as_chunks::<N>();
    if !rest.is_empty() {
        return Err(Refusal::Invalid(format!("{} bytes are no whole number of values", raw.len())));
    }
    let values =
        if raw.is_empty() { listed } else { elements.iter().copied().map(parse).collect() };
    Tensor::new(shape, values).map_err(|fault| Refusal::Invalid(fault.to_string()))
}

fn read_external(stored: &proto::Tensor, folder: Option<&Path>) -> Result<Vec<u8>, Refusal> {
    let entry = |key| stored.external.iter().find(|e| e.key == key).map(|e| e.value.as_str());
    let number = |key| {
        let invalid = |_| Refusal::Invalid(format!("the external {key} is not a number"));
        entry(key).map(str::parse::<u64>).transpose().map_err(invalid)
    };
    let location = entry("location").unwrap_or_default();
    // A model from a stranger must not be able to read the user's other files.
    let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if location.is_empty() || !Path::new(location).components().all(stays) {
        return Err(Refusal::Invalid(format!("'{location}' is not a file in the model's folder")));
    }
    let Some(folder) = folder else {
        let cause = io::Error::other("a model with external weights must be opened by its path");
        return Err(Refusal::WeightsFile(location.into(), cause));
    };
    let path = folder.join(location);
    read_range(&path, number("offset")?.unwrap_or(0), number("length")?)
        .map_err(|cause| Refusal::WeightsFile(path, cause))
}

fn read_range(path: &Path, offset: u64, length: Option<u64>) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let rest = file.metadata()?.len().checked_sub(offset);
    let length = rest.and_then(|rest| Some(length.unwrap_or(rest)).filter(|&n| n <= rest));
    let length = length.ok_or_else(|| io::Error::other("it is shorter than the model says"))?;
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length as usize)?;
    file.take(length).read_to_end(&mut bytes)?;
    Ok(bytes)
}
