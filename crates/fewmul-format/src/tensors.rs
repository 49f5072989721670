//! The tensors: their list in the header, and their elements after it.

use std::{
    collections::HashMap,
    io::{Read, Write},
};

use fewmul_ir::{BoolBytes, DType, Tensor, Type, index, with_element};
use serde::{Deserialize, Serialize};

use crate::{
    Failure, FormatError,
    error::invalid,
    stream::{CHUNK_BYTES, Stream},
};

/// What the header says of a tensor.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    dtype: DType,
    shape: Vec<usize>,
    /// If the elements are stored as signs, the axis that has a magnitude for each index.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    signs: Option<usize>,
}

impl Entry {
    pub fn of(tensor: &Tensor) -> Self {
        // With fewer, the magnitudes would take most of what the signs spare.
        const FEWEST_SIGNS: usize = 16;
        let shape = tensor.shape().to_vec();
        let is_binary = |&axis: &usize| {
            shape.iter().product::<usize>() >= FEWEST_SIGNS * shape[axis]
                && tensor.magnitudes(axis).is_some()
        };
        let signs = (0..2).filter(|_| shape.len() > 1).find(is_binary);
        Self { dtype: tensor.dtype(), shape, signs }
    }

    pub fn checked_type(&self) -> Result<Type, FormatError> {
        let ty = Type::new(self.dtype, &*self.shape).map_err(invalid)?;
        match self.signs {
            Some(axis)
                if axis >= ty.shape.len() || ty.dtype != DType::F32 || ty.elements() == 0 =>
            {
                Err(invalid(format!("{ty} cannot have signs along axis {axis}")))
            }
            _ => Ok(ty),
        }
    }
}

/// Numbers the tensors to be written, so that one with several users is stored once.
#[derive(Default)]
pub struct Numbering {
    pub tensors: Vec<Tensor>,
    numbers: HashMap<(usize, Vec<usize>), usize>,
}

impl Numbering {
    pub fn number(&mut self, tensor: &Tensor) -> usize {
        *self.numbers.entry((tensor.address(), tensor.shape().to_vec())).or_insert_with(|| {
            self.tensors.push(tensor.clone());
            self.tensors.len() - 1
        })
    }
}

pub fn numbered(tensors: &[Tensor], number: usize) -> Result<Tensor, FormatError> {
    tensors.get(number).cloned().ok_or_else(|| invalid(format!("there is no tensor {number}")))
}

pub fn read(stream: &mut Stream<impl Read>, entry: &Entry, ty: Type) -> Result<Tensor, Failure> {
    stream.skip_padding()?;
    let count = ty.elements();
    if let Some(axis) = entry.signs {
        let [_, length, inner] = index::around(&ty.shape, axis..axis + 1);
        let magnitudes = stream.read_values(length, f32::from_le_bytes)?;
        let bits = stream.read_values(count.div_ceil(8), u8::from_le_bytes)?;
        let mut values = Vec::new();
        values.try_reserve_exact(count).map_err(|_| Failure::OutOfMemory(ty.bytes()))?;
        for (first, magnitude) in (0..count).step_by(inner).zip(magnitudes.iter().cycle()) {
            let sign = |at: usize| u32::from(!bits[at / 8] >> (at % 8) & 1) << 31;
            values.extend(
                (first..first + inner).map(|at| f32::from_bits(magnitude.to_bits() ^ sign(at))),
            );
        }
        return Ok(Tensor::new(ty.shape, values)?);
    }
    with_element!(ty.dtype, T => {
        Ok(Tensor::new(ty.shape, stream.read_values(count, T::from_le_bytes)?)?)
    })
}

pub fn write(
    stream: &mut Stream<impl Write>,
    entry: &Entry,
    tensor: &Tensor,
) -> Result<(), Failure> {
    stream.write_padding()?;
    if let Some(magnitudes) = entry.signs.and_then(|axis| tensor.magnitudes(axis)) {
        stream
            .write(Vec::from_iter(magnitudes.into_iter().map(f32::to_le_bytes)).as_flattened())?;
        let byte = |values: &[f32]| {
            values.iter().rev().fold(0, |byte, w| byte << 1 | u8::from(w.is_sign_positive()))
        };
        return tensor
            .values::<f32>()?
            .chunks(8 * CHUNK_BYTES)
            .try_for_each(|values| stream.write(&Vec::from_iter(values.chunks(8).map(byte))));
    }
    with_element!(tensor.dtype(), T => {
        tensor.values::<T>()?.chunks(CHUNK_BYTES / size_of::<T>()).try_for_each(|values| {
            let bytes: Vec<_> = values.iter().copied().map(T::to_le_bytes).collect();
            stream.write(bytes.as_flattened())
        })
    })
}
