//! The tensors: their list in the header, and their elements after it.

use std::{
    collections::HashMap,
    io::{Read, Write},
};

use fewmul_ir::{DType, Tensor, Type, with_element};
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
}

impl Entry {
    pub fn of(tensor: &Tensor) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.shape().to_vec() }
    }

    pub fn checked_type(&self) -> Result<Type, FormatError> {
        Type::new(self.dtype, &*self.shape).map_err(invalid)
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

/// Gives `bool` the conversions that the other element types have.
trait ByteSized {
    fn from_le_bytes(bytes: [u8; 1]) -> Self;
    fn to_le_bytes(self) -> [u8; 1];
}

impl ByteSized for bool {
    fn from_le_bytes([byte]: [u8; 1]) -> Self {
        byte != 0
    }

    fn to_le_bytes(self) -> [u8; 1] {
        [self.into()]
    }
}

pub fn read(stream: &mut Stream<impl Read>, ty: Type) -> Result<Tensor, Failure> {
    stream.skip_padding()?;
    let count = ty.elements();
    with_element!(ty.dtype, T => {
        Ok(Tensor::new(ty.shape, stream.read_values(count, T::from_le_bytes)?)?)
    })
}

pub fn write(stream: &mut Stream<impl Write>, tensor: &Tensor) -> Result<(), Failure> {
    stream.write_padding()?;
    with_element!(tensor.dtype(), T => {
        tensor.values::<T>()?.chunks(CHUNK_BYTES / size_of::<T>()).try_for_each(|values| {
            let bytes: Vec<_> = values.iter().copied().map(T::to_le_bytes).collect();
            stream.write(bytes.as_flattened())
        })
    })
}
