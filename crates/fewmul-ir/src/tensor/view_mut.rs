//! The caller's memory for an output.

use std::fmt;

use super::{Type, check_length};
use crate::{DType, Element, Fault, TensorView, element::storage, error::require, with_element};

/// A borrowed row-major array that a run writes.
pub struct TensorViewMut<'a> {
    shape: &'a [usize],
    dtype: DType,
    data: storage::BorrowedMut<'a>,
}

impl<'a> TensorViewMut<'a> {
    /// Borrows `values` in row-major order. Fails if their number does not match `shape`.
    pub fn new<T: Element>(shape: &'a [usize], values: &'a mut [T]) -> Result<Self, Fault> {
        check_length(shape, values.len())?;
        Ok(Self { shape, dtype: T::DTYPE, data: T::lend_mut(values) })
    }

    /// Its element type and shape.
    #[doc(hidden)]
    pub fn ty(&self) -> Type {
        Type { dtype: self.dtype, shape: self.shape.to_vec() }
    }

    /// The elements in row-major order. Fails if they are not of type `T`.
    pub fn values_mut<T: Element>(&mut self) -> Result<&mut [T], Fault> {
        let found = self.dtype;
        T::write(&mut self.data).ok_or(Fault::ElementType { expected: T::DTYPE, found })
    }

    /// Takes the elements of a tensor of the same type and shape. A list of one holds a scalar too.
    #[doc(hidden)]
    pub fn copy_from(&mut self, source: TensorView) -> Result<(), Fault> {
        let (own, found) = (self.ty(), Type::from(source));
        let holds_scalar = own.dtype == found.dtype && own.shape == [1] && found.shape.is_empty();
        require!(own == found || holds_scalar, Shape, "is {found}, but its buffer is {own}");
        with_element!(self.dtype, T => self.values_mut::<T>()?.copy_from_slice(source.values()?));
        Ok(())
    }
}

impl fmt::Debug for TensorViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.ty())
    }
}
