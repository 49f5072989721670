//! NumPy's `.npy` and `.npz` files.

use std::io::{BufReader, Cursor, Read, Write};

use fewmul::{DType, Element, Port, Tensor};
use npyz::{AutoSerialize, Deserialize, NpyFile, Order, TypeChar, WriterBuilder, half::f16};
use zip::{CompressionMethod, ZipArchive, ZipWriter, write::SimpleFileOptions};

use crate::error::Cause;

pub const NPY_MAGIC: &[u8] = b"\x93NUMPY";
pub const NPZ_MAGIC: &[u8] = b"PK";

/// Reads an array for `port`, in any byte order and either axis order.
///
/// Floats of any width suit a float input, and integers an integer input. Nothing crosses between
/// the two, since bytes fed to a float input are most likely a picture that was never normalised.
pub fn read_npy(reader: impl Read, port: &Port) -> Result<Tensor, Cause> {
    let file = NpyFile::new(reader)?;
    let count = file.shape().iter().try_fold(1u64, |count, &size| count.checked_mul(size.max(1)));
    let limit = Tensor::MAX_ELEMENTS;
    if count.is_none_or(|count| count > limit as u64) {
        return Err(format!("the array is over the limit of {limit} elements").into());
    }
    let npyz::DType::Plain(stored) = file.dtype() else {
        return Err("the array holds records, not numbers".into());
    };
    match (port.dtype, stored.type_char(), stored.size_field()) {
        (DType::F32, TypeChar::Float, 2) => convert(file, |value: f16| Some(value.to_f32())),
        (DType::F32, TypeChar::Float, 4) => convert(file, Some::<f32>),
        (DType::F32, TypeChar::Float, 8) => convert(file, |value: f64| Some(value as f32)),
        (DType::I32, TypeChar::Int | TypeChar::Uint, _) => integers::<i32>(file, &stored),
        (DType::I64, TypeChar::Int | TypeChar::Uint, _) => integers::<i64>(file, &stored),
        (DType::Bool, TypeChar::Bool, _) => convert(file, Some::<bool>),
        _ => {
            let found = format!("{}{:?}", type_name(&stored), file.shape());
            Err(format!("input '{}' must be {port}, but the array is {found}", port.name).into())
        }
    }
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

fn integers<T: Element + TryFrom<i128>>(
    file: NpyFile<impl Read>,
    stored: &npyz::TypeStr,
) -> Result<Tensor, Cause> {
    fn fit<T: TryFrom<i128>>(value: impl Into<i128>) -> Option<T> {
        T::try_from(value.into()).ok()
    }
    match (stored.type_char() == TypeChar::Int, stored.size_field()) {
        (true, 1) => convert::<i8, T>(file, fit),
        (true, 2) => convert::<i16, T>(file, fit),
        (true, 4) => convert::<i32, T>(file, fit),
        (true, _) => convert::<i64, T>(file, fit),
        (false, 1) => convert::<u8, T>(file, fit),
        (false, 2) => convert::<u16, T>(file, fit),
        (false, 4) => convert::<u32, T>(file, fit),
        (false, _) => convert::<u64, T>(file, fit),
    }
}

fn convert<S: Deserialize, T: Element>(
    file: NpyFile<impl Read>,
    cast: impl Fn(S) -> Option<T>,
) -> Result<Tensor, Cause> {
    let sizes = |sizes: &[u64]| sizes.iter().map(|&size| size as usize).collect::<Vec<_>>();
    let (shape, strides, order) = (sizes(file.shape()), sizes(file.strides()), file.order());
    // The vector grows with the data, so that a header alone cannot claim memory.
    let mut values = Vec::new();
    for stored in file.data::<S>()? {
        let stored =
            stored.map_err(|cause| format!("the array is cut short or damaged ({cause})"))?;
        values.push(cast(stored).ok_or_else(|| format!("a value does not fit {}", T::DTYPE))?);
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

/// Reads the array of each port's name, and no other.
///
/// A lone array suits a lone port under any name, because `numpy.savez` makes names up.
pub fn read_npz(bytes: &[u8], ports: &[&Port]) -> Result<Vec<Tensor>, Cause> {
    let mut archive = ZipArchive::new(Cursor::new(bytes))?;
    let mut keys = Vec::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index)?;
        let name = entry.name()?;
        keys.push(name.strip_suffix(".npy").unwrap_or(&name).to_owned());
    }
    let lone = (keys.len() == 1 && ports.len() == 1).then_some(0);
    let read = |port: &&Port| {
        let Some(index) = keys.iter().position(|key| *key == port.name).or(lone) else {
            return Err(format!("it has no array for input '{}', only {keys:?}", port.name).into());
        };
        read_npy(BufReader::new(archive.by_index(index)?), port)
    };
    ports.iter().map(read).collect()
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
    match tensor.dtype() {
        DType::F32 => encode::<f32>(tensor),
        DType::I32 => encode::<i32>(tensor),
        DType::I64 => encode::<i64>(tensor),
        DType::Bool => encode::<bool>(tensor),
        other => Err(format!("{other} arrays cannot be written").into()),
    }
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
    if let Ok(values) = tensor.values::<f32>() {
        values.iter().map(|&value| value.into()).collect()
    } else if let Ok(values) = tensor.values::<bool>() {
        values.iter().map(|&value| value.into()).collect()
    } else {
        tensor.view().integers().into_iter().flatten().map(|value| value as f64).collect()
    }
}

/// The least and the greatest value, NaN aside.
pub fn range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::NAN, f64::NAN), |(min, max), value| (min.min(value), max.max(value)))
}
