//! The tensors: their list in the header, and their elements after it.

use std::{
    collections::HashMap,
    io::{Read, Write},
};

use fewmul_ir::{BoolBytes, DType, Quantized, Tensor, Type, index, with_element};
use serde::{Deserialize, Serialize};

use crate::{
    Failure, FormatError,
    error::invalid,
    stream::{CHUNK_BYTES, Stream, reserve},
};

/// What the header says of a tensor.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    #[serde(with = "crate::schema::dtype")]
    dtype: DType,
    shape: Vec<usize>,
    /// If the elements are stored as signs, the axis that has a magnitude for each index.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    signs: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    quantized: Option<QuantizedEntry>,
}

/// The [`Quantized`] form of a tensor. Its three parts are the numbers of earlier tensors.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct QuantizedEntry {
    integers: usize,
    scales: usize,
    zero_points: usize,
    axis: usize,
    /// Whether dequantising gives the tensor's floats bit for bit, so that they are not stored.
    exact: bool,
}

impl Entry {
    pub fn is_quantized(&self) -> bool {
        self.quantized.is_some()
    }

    fn is_exact(&self) -> bool {
        self.quantized.as_ref().is_some_and(|entry| entry.exact)
    }

    pub fn checked_type(&self) -> Result<Type, FormatError> {
        let ty = Type::new(self.dtype, &*self.shape).map_err(invalid)?;
        let is_float = ty.dtype == DType::F32 && ty.elements() > 0;
        match (self.signs, &self.quantized) {
            (Some(axis), _) if axis >= ty.shape.len() || !is_float || self.is_quantized() => {
                Err(invalid(format!("{ty} cannot have signs along axis {axis}")))
            }
            (_, Some(_)) if !is_float => Err(invalid(format!("{ty} cannot have a quantised form"))),
            _ => Ok(ty),
        }
    }

    /// Reads the elements that are stored. An exact quantised tensor has none, and is empty until
    /// [`Self::resolve`]. `ty` is the [checked type](Self::checked_type).
    pub fn read(&self, stream: &mut Stream<impl Read>, ty: Type) -> Result<Tensor, Failure> {
        stream.skip_padding()?;
        if self.is_exact() {
            return Ok(Tensor::vector(Vec::<f32>::new()));
        }
        let count = ty.elements();
        if let Some(axis) = self.signs {
            let [_, length, inner] = index::around(&ty.shape, axis..axis + 1);
            let magnitudes = stream.read_values(length, f32::from_le_bytes)?;
            let bits = stream.read_values(count.div_ceil(8), u8::from_le_bytes)?;
            let mut values = reserve(count)?;
            for (first, magnitude) in (0..count).step_by(inner).zip(magnitudes.iter().cycle()) {
                let sign = |at: usize| u32::from(!bits[at / 8] >> (at % 8) & 1) << 31;
                let value = |at| f32::from_bits(magnitude.to_bits() ^ sign(at));
                values.extend((first..first + inner).map(value));
            }
            return Ok(Tensor::new(ty.shape, values)?);
        }
        with_element!(ty.dtype, T => {
            Ok(Tensor::new(ty.shape, stream.read_values(count, T::from_le_bytes)?)?)
        })
    }

    /// Joins a tensor that was read with its quantised form, whose parts are among the `earlier` ones.
    pub fn resolve(&self, tensor: Tensor, earlier: &[Tensor]) -> Result<Tensor, Failure> {
        let Some(entry) = &self.quantized else { return Ok(tensor) };
        let [integers, scales, zero_points] =
            [entry.integers, entry.scales, entry.zero_points].map(|at| numbered(earlier, at));
        let form =
            Quantized::new(integers?, entry.axis, &scales?, &zero_points?).map_err(invalid)?;
        if entry.exact {
            // The budget has paid for the entry's shape.
            form.check_shape(&self.shape).map_err(invalid)?;
            return Ok(Tensor::dequantized(form));
        }
        Ok(tensor.with_quantized(form).map_err(invalid)?)
    }

    pub fn write(&self, stream: &mut Stream<impl Write>, tensor: &Tensor) -> Result<(), Failure> {
        stream.write_padding()?;
        if self.is_exact() {
            return Ok(());
        }
        if let Some(magnitudes) = self.signs.and_then(|axis| tensor.magnitudes(axis)) {
            stream.write_values(&magnitudes, f32::to_le_bytes)?;
            let byte = |values: &[f32]| {
                values.iter().rev().fold(0, |byte, w| byte << 1 | u8::from(w.is_sign_positive()))
            };
            let mut chunks = tensor.values::<f32>()?.chunks(8 * CHUNK_BYTES);
            return chunks
                .try_for_each(|values| stream.write(&Vec::from_iter(values.chunks(8).map(byte))));
        }
        with_element!(tensor.dtype(), T => stream.write_values(tensor.values::<T>()?, T::to_le_bytes))
    }
}

/// Numbers the tensors to be written, so that one with several users is stored once.
#[derive(Default)]
pub struct Numbering {
    pub tensors: Vec<Tensor>,
    /// One for each of `tensors`.
    pub entries: Vec<Entry>,
    /// By the tensor's address and shape.
    numbers: HashMap<(usize, Vec<usize>), usize>,
}

impl Numbering {
    pub fn number(&mut self, tensor: &Tensor) -> usize {
        let key = (tensor.address(), tensor.shape().to_vec());
        if let Some(&number) = self.numbers.get(&key) {
            return number;
        }
        let entry = self.describe(tensor);
        self.entries.push(entry);
        self.numbers.insert(key, self.tensors.len());
        self.tensors.push(tensor.clone());
        self.tensors.len() - 1
    }

    fn describe(&mut self, tensor: &Tensor) -> Entry {
        // With fewer, the magnitudes would take most of what the signs spare.
        const FEWEST_SIGNS: usize = 16;
        let shape = tensor.shape().to_vec();
        let is_binary = |&axis: &usize| {
            shape.iter().product::<usize>() >= FEWEST_SIGNS * shape[axis]
                && tensor.magnitudes(axis).is_some()
        };
        let signs = (0..2).filter(|_| shape.len() > 1).find(is_binary);
        // Signs and magnitudes say as much as integers and scales, in an eighth of the space.
        let quantized = tensor.quantized().filter(|_| signs.is_none()).map(|form| {
            let floats = || tensor.values::<f32>().unwrap_or_default();
            QuantizedEntry {
                integers: self.number(&form.integers),
                scales: self.number(&Tensor::vector(form.scales.clone())),
                zero_points: self.number(&Tensor::vector(form.zero_points.clone())),
                axis: form.axis,
                exact: tensor.exact_form().is_some()
                    || form.dequantize().zip(floats()).all(|(a, b)| a.to_bits() == b.to_bits()),
            }
        });
        Entry { dtype: tensor.dtype(), shape, signs, quantized }
    }
}

pub fn numbered(tensors: &[Tensor], number: usize) -> Result<Tensor, FormatError> {
    tensors.get(number).cloned().ok_or_else(|| invalid(format!("there is no tensor {number}")))
}
