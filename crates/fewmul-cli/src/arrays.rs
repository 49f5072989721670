//! NumPy's `.npy` and `.npz` files, and ONNX's `.pb` tensors.

use std::{
    io::{BufReader, Cursor, Read, Write},
    rc::Rc,
};

use fewmul::{DType, Element, Port, Tensor, internal::with_element};
use itertools::Itertools;
use npyz::{AutoSerialize, Deserialize, NpyFile, Order, TypeChar, WriterBuilder};
use zip::{CompressionMethod, ZipArchive, ZipWriter, write::SimpleFileOptions};

use crate::{Cause, console, memory::MemoryLimit};

pub const NPY_MAGIC: &[u8] = b"\x93NUMPY";
pub const NPZ_MAGIC: &[u8] = b"PK";

/// An array whose header is read, so that its shape can be refused before its values take memory.
pub struct Array<'a> {
    pub port: &'a Port,
    pub shape: Vec<usize>,
    read_stored: Box<dyn FnOnce() -> Result<Tensor, Cause>>,
}

impl<'a> Array<'a> {
    /// Fails unless the stored type suits `port`: any float for a float input, any integer for an
    /// integer input. Bytes for a float input are most likely a picture that was never normalised.
    fn new(
        port: &'a Port,
        (stored, shape): (DType, Vec<usize>),
        read_stored: impl FnOnce() -> Result<Tensor, Cause> + 'static,
    ) -> Result<Self, Cause> {
        let kind = |dtype: DType| (dtype.is_float(), dtype == DType::Bool);
        if kind(stored) != kind(port.dtype) {
            return Err(mismatch(port, format!("{stored}{shape:?}")));
        }
        Ok(Self { port, shape, read_stored: Box::new(read_stored) })
    }

    /// Reads the values, and converts them to the input's element type.
    pub fn read(self) -> Result<Tensor, Cause> {
        let (tensor, wanted) = ((self.read_stored)()?, self.port.dtype);
        if tensor.dtype() == wanted {
            return Ok(tensor);
        }
        let converted = tensor.cast(wanted);
        if !wanted.is_float() && widen(&converted) != widen(&tensor) {
            return Err(format!("a value does not fit {wanted}").into());
        }
        Ok(converted)
    }
}

fn mismatch(port: &Port, found: String) -> Cause {
    format!("input '{}' must be {port}, but the array is {found}", port.name).into()
}

/// Opens a serialised ONNX `TensorProto` for `port`.
pub fn open_pb(bytes: Vec<u8>, port: &Port) -> Result<Array<'_>, Cause> {
    let (_, tensor) = fewmul::read_onnx_tensor(bytes)?;
    Array::new(port, (tensor.dtype(), tensor.shape().to_vec()), || Ok(tensor))
}

/// Opens an `.npy` file for `port`, in either byte order and in C or Fortran order.
pub fn open_npy<'a>(
    reader: impl Read + 'static,
    port: &'a Port,
    memory: MemoryLimit,
) -> Result<Array<'a>, Cause> {
    let file = NpyFile::new(reader)?;
    let (dtype, shape) = stored_type(&file, port, memory)?;
    Array::new(port, (dtype, shape), move || with_element!(dtype, T => read_values::<T>(file)))
}

/// The element type and the shape that a header gives, if they are within the limits.
fn stored_type(
    file: &NpyFile<impl Read>,
    port: &Port,
    memory: MemoryLimit,
) -> Result<(DType, Vec<usize>), Cause> {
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
    Ok((dtype, sizes(file.shape())))
}

fn sizes(stored: &[u64]) -> Vec<usize> {
    stored.iter().map(|&size| size as usize).collect()
}

/// NumPy's name for an element type, which is also ours for those that we have.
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

/// Opens the array that is named after each of `ports`, and after any `optional` one that has one.
///
/// A lone array suits a lone input under any name, because `numpy.savez` makes names up.
pub fn open_npz<'a>(
    bytes: Vec<u8>,
    ports: &[&'a Port],
    optional: &[&'a Port],
    memory: MemoryLimit,
) -> Result<Vec<Array<'a>>, Cause> {
    let mut archive = ZipArchive::new(Cursor::new(Rc::<[u8]>::from(bytes)))?;
    let key = |name: &str| name.strip_suffix(".npy").unwrap_or(name).to_owned();
    let keys: Vec<_> = archive.file_names().map_ok(|name| key(&name)).try_collect()?;
    let present: Vec<_> = optional.iter().filter(|port| keys.contains(&port.name)).collect();
    let lone = (keys.len() == 1 && ports.len() == 1 && present.is_empty()).then_some(0);
    let (mut arrays, mut unused) = (Vec::new(), keys.clone());
    for &port in ports.iter().chain(present) {
        let Some(index) = keys.iter().position(|key| *key == port.name).or(lone) else {
            return Err(format!("it has no array for input '{}', only {keys:?}", port.name).into());
        };
        unused.retain(|key| *key != keys[index]);
        let (dtype, shape) = stored_type(&NpyFile::new(archive.by_index(index)?)?, port, memory)?;
        let mut archive = archive.clone();
        arrays.push(Array::new(port, (dtype, shape), move || {
            let file = NpyFile::new(BufReader::new(archive.by_index(index)?))?;
            with_element!(dtype, T => read_values::<T>(file))
        })?);
    }
    // One may be meant for a weight that the model does not list as an input, or be misspelt.
    if !unused.is_empty() {
        console::note_once(format_args!(
            "the .npz arrays {unused:?} are not used: the model has no input or overridable weight \
             of such a name, or it has another file"
        ));
    }
    Ok(arrays)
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

pub fn encode_npz(names: &[String], tensors: &[Tensor]) -> Result<Vec<u8>, Cause> {
    if let Some(name) = names.iter().duplicates().next() {
        return Err(format!("two tensors would be called '{name}'; use .json").into());
    }
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, tensor) in names.iter().zip(tensors) {
        archive.start_file(format!("{name}.npy"), options)?;
        archive.write_all(&encode_npy(tensor)?)?;
    }
    Ok(archive.finish()?.into_inner())
}

/// The values of a tensor of any type, as float64.
pub fn widen(tensor: &Tensor) -> Vec<f64> {
    tensor.cast(DType::F64).into_values().unwrap_or_default()
}

/// The least and the greatest value, NaN aside.
pub fn range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::NAN, f64::NAN), |(min, max), value| (min.min(value), max.max(value)))
}

/// One line on a tensor: its values if they are few, and otherwise their range and mean.
pub fn summary(name: &str, tensor: &Tensor) -> String {
    const FEW: usize = 8;
    let head = format!("{name}: {}{:?}", tensor.dtype(), tensor.shape());
    let values = widen(tensor);
    let number = |value: f64| match tensor.dtype() {
        DType::F16 | DType::F32 => format!("{:?}", value as f32),
        _ => value.to_string(),
    };
    if values.len() <= FEW {
        return format!("{head} = [{}]", values.into_iter().map(number).join(", "));
    }
    let (min, max) = range(values.iter().copied());
    let mean = (values.iter().sum::<f64>() / values.len() as f64) as f32;
    format!("{head}  min {}  max {}  mean {mean:?}", number(min), number(max))
}
