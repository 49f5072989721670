//! NumPy's `.npy` and `.npz` files, and ONNX's `.pb` tensors.

use std::io::{BufReader, Cursor, Read, Write};

use fewmul::{DType, Element, Port, Tensor, internal::with_element};
use npyz::{AutoSerialize, Deserialize, NpyFile, Order, TypeChar, WriterBuilder};
use zip::{CompressionMethod, ZipArchive, ZipWriter, write::SimpleFileOptions};

use crate::{error::Cause, memory::MemoryLimit, model::Feeds};

pub const NPY_MAGIC: &[u8] = b"\x93NUMPY";
pub const NPZ_MAGIC: &[u8] = b"PK";

pub fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::F32 | DType::F64)
}

/// Gives `tensor` the element type of `port`.
///
/// Floats of any width suit a float input, and integers an integer input. Nothing crosses between
/// the two, since bytes fed to a float input are most likely a picture that was never normalised.
fn convert(tensor: Tensor, port: &Port) -> Result<Tensor, Cause> {
    let (stored, wanted) = (tensor.dtype(), port.dtype);
    if stored == wanted {
        return Ok(tensor);
    }
    if is_float(stored) != is_float(wanted) || [stored, wanted].contains(&DType::Bool) {
        return Err(mismatch(port, format!("{stored}{:?}", tensor.shape())));
    }
    let converted = tensor.cast(wanted);
    if !is_float(wanted) && widen(&converted) != widen(&tensor) {
        return Err(format!("a value does not fit {wanted}").into());
    }
    Ok(converted)
}

fn mismatch(port: &Port, found: String) -> Cause {
    format!("input '{}' must be {port}, but the array is {found}", port.name).into()
}

pub fn read_pb(bytes: Vec<u8>, port: &Port) -> Result<Tensor, Cause> {
    let (_, tensor) = fewmul::read_onnx_tensor(bytes)?;
    convert(tensor, port)
}

/// Reads an array for `port`, in any byte order and either axis order.
pub fn read_npy(reader: impl Read, port: &Port, memory: MemoryLimit) -> Result<Tensor, Cause> {
    let file = NpyFile::new(reader)?;
    let count = file.shape().iter().try_fold(1u64, |count, &size| count.checked_mul(size.max(1)));
    let limit = Tensor::MAX_ELEMENTS;
    if count.is_none_or(|count| count > limit as u64) {
        return Err(format!("the array is over the limit of {limit} elements").into());
    }
    let npyz::DType::Plain(stored) = file.dtype() else {
        return Err("the array holds records, not numbers".into());
    };
    let name = type_name(&stored);
    let Some(dtype) = DType::ALL.iter().copied().find(|dtype| dtype.to_string() == name) else {
        return Err(mismatch(port, format!("{name}{:?}", file.shape())));
    };
    memory.admit(file.len().saturating_mul(stored.size_field()) as usize)?;
    convert(with_element!(dtype, T => read_values::<T>(file))?, port)
}

fn type_name(stored: &npyz::TypeStr) -> String {
    let bits = stored.size_field().saturating_mul(8);
    match stored.type_char() {
        TypeChar::Float => format!("float{bits}"),
        TypeChar::Int => format!("int{bits}"),
        TypeChar::Uint => format!("uint{bits}"),
        TypeChar::Bool => "bool".to_owned(),
        _ => format!("'{stored}'"),
    }
}

fn read_values<T: Element + Deserialize>(file: NpyFile<impl Read>) -> Result<Tensor, Cause> {
    let sizes = |sizes: &[u64]| sizes.iter().map(|&size| size as usize).collect::<Vec<_>>();
    let (shape, strides, order) = (sizes(file.shape()), sizes(file.strides()), file.order());
    // The vector grows with the data, so that a header alone cannot claim memory.
    let mut values = Vec::new();
    for stored in file.data::<T>()? {
        values
            .push(stored.map_err(|cause| format!("the array is cut short or damaged ({cause})"))?);
    }
    if order == Order::Fortran {
        let stored_at = |row_major: usize| {
            let step = |(rest, at), (size, stride)| (rest / size, at + rest % size * stride);
            shape.iter().zip(&strides).rev().fold((row_major, 0usize), step).1
        };
        values = (0..values.len()).map(|at| values[stored_at(at)]).collect();
    }
    Ok(Tensor::new(shape, values)?)
}

/// Reads the array of each port's name, and of any `optional` port that the file has one for.
///
/// A lone array suits a lone port under any name, because `numpy.savez` makes names up.
pub fn read_npz(
    bytes: &[u8],
    ports: &[&Port],
    optional: &[&Port],
    memory: MemoryLimit,
) -> Result<Feeds, Cause> {
    let mut archive = ZipArchive::new(Cursor::new(bytes))?;
    let mut keys = Vec::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index)?;
        let name = entry.name()?;
        keys.push(name.strip_suffix(".npy").unwrap_or(&name).to_owned());
    }
    let present: Vec<_> = optional.iter().filter(|port| keys.contains(&port.name)).collect();
    let lone = (keys.len() == 1 && ports.len() == 1 && present.is_empty()).then_some(0);
    let read = |port: &&Port| {
        let Some(index) = keys.iter().position(|key| *key == port.name).or(lone) else {
            return Err(format!("it has no array for input '{}', only {keys:?}", port.name).into());
        };
        Ok((port.name.clone(), read_npy(BufReader::new(archive.by_index(index)?), port, memory)?))
    };
    ports.iter().chain(present).map(read).collect()
}

pub fn encode_npy(tensor: &Tensor) -> Result<Vec<u8>, Cause> {
    fn encode<T: Element + AutoSerialize>(tensor: &Tensor) -> Result<Vec<u8>, Cause> {
        let shape: Vec<_> = tensor.shape().iter().map(|&size| size as u64).collect();
        let mut bytes = Vec::new();
        let options = npyz::WriteOptions::<T>::new().default_dtype().shape(&shape);
        let mut writer = options.writer(&mut bytes).begin_nd()?;
        writer.extend(tensor.values::<T>()?.iter().copied())?;
        writer.finish()?;
        Ok(bytes)
    }
    with_element!(tensor.dtype(), T => encode::<T>(tensor))
}

pub fn encode_npz(ports: &[Port], tensors: &[Tensor]) -> Result<Vec<u8>, Cause> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (port, tensor) in ports.iter().zip(tensors) {
        archive.start_file(format!("{}.npy", port.name), options)?;
        archive.write_all(&encode_npy(tensor)?)?;
    }
    Ok(archive.finish()?.into_inner())
}

/// The values of a tensor of any type.
pub fn widen(tensor: &Tensor) -> Vec<f64> {
    tensor.cast(DType::F64).into_values().unwrap_or_default()
}

/// The least and the greatest value, NaN aside.
pub fn range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::NAN, f64::NAN), |(min, max), value| (min.min(value), max.max(value)))
}
