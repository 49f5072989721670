//! Dense row-major tensors, owned and borrowed.

use std::{fmt, sync::Arc};

use crate::{Fault, error::require};

/// A Rust type that a tensor can hold.
pub trait Element: storage::Stored + Copy + Default + Send + Sync + 'static {
    /// The tag of this type.
    const DTYPE: DType;
}

macro_rules! element_types {
    ($($variant:ident($rust:ty) = $name:literal),*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($rust), "`")] $variant),*
        }

        impl fmt::Display for DType {
            /// Writes NumPy's name for the type.
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $name),* })
            }
        }

        // Public in name only, which seals `Element`.
        mod storage {
            #[derive(Clone, PartialEq)]
            pub enum Owned { $($variant(Vec<$rust>)),* }

            #[derive(Clone, Copy)]
            pub enum Borrowed<'a> { $($variant(&'a [$rust])),* }

            impl Owned {
                pub fn borrow(&self) -> Borrowed<'_> {
                    match self { $(Self::$variant(values) => Borrowed::$variant(values)),* }
                }
            }

            impl Borrowed<'_> {
                pub fn dtype(self) -> super::DType {
                    match self { $(Self::$variant(_) => super::DType::$variant),* }
                }

                pub fn to_owned(self) -> Owned {
                    match self { $(Self::$variant(values) => Owned::$variant(values.to_vec())),* }
                }
            }

            pub trait Stored: Sized {
                fn own(values: Vec<Self>) -> Owned;
                fn disown(data: Owned) -> Option<Vec<Self>>;
                fn lend(values: &[Self]) -> Borrowed<'_>;
                fn read(data: Borrowed<'_>) -> Option<&[Self]>;
            }

            $(impl Stored for $rust {
                fn own(values: Vec<Self>) -> Owned {
                    Owned::$variant(values)
                }
                fn disown(data: Owned) -> Option<Vec<Self>> {
                    if let Owned::$variant(values) = data { Some(values) } else { None }
                }
                fn lend(values: &[Self]) -> Borrowed<'_> {
                    Borrowed::$variant(values)
                }
                fn read(data: Borrowed<'_>) -> Option<&[Self]> {
                    if let Borrowed::$variant(values) = data { Some(values) } else { None }
                }
            })*
        }

        $(impl Element for $rust { const DTYPE: DType = DType::$variant; })*
    };
}
element_types!(F32(f32) = "float32", I32(i32) = "int32", I64(i64) = "int64", Bool(bool) = "bool");

/// Evaluates `$body` with `$T` standing for the Rust type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F32 => {
                type $T = f32;
                $body
            }
            $crate::DType::I32 => {
                type $T = i32;
                $body
            }
            $crate::DType::I64 => {
                type $T = i64;
                $body
            }
            $crate::DType::Bool => {
                type $T = bool;
                $body
            }
        }
    };
}
pub(crate) use with_element;

/// An element type and a shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis, in ONNX's order.
    pub shape: Vec<usize>,
}

impl Type {
    /// Makes a type, unless a tensor of it would be too large.
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Self, Fault> {
        let shape = shape.into();
        check_size(&shape)?;
        Ok(Self { dtype, shape })
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of a tensor of this type.
    pub fn bytes(&self) -> usize {
        self.elements() * with_element!(self.dtype, T => size_of::<T>())
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

fn check_size(shape: &[usize]) -> Result<(), Fault> {
    // An empty axis must not hide huge ones: their strides would still overflow.
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    let limit = Tensor::MAX_ELEMENTS;
    let fits = count.is_some_and(|count| count <= limit);
    require!(fits, Shape, "a tensor of shape {shape:?} is over the limit of {limit} elements");
    Ok(())
}

fn check_length(shape: &[usize], length: usize) -> Result<(), Fault> {
    check_size(shape)?;
    let needed: usize = shape.iter().product();
    require!(needed == length, Shape, "shape {shape:?} needs {needed} values, not {length}");
    Ok(())
}

/// An immutable row-major array. Clones share their elements.
#[derive(Clone, PartialEq)]
pub struct Tensor {
    shape: Vec<usize>,
    data: Arc<storage::Owned>,
}

impl Tensor {
    /// The most elements that one tensor may have. It keeps index arithmetic far from overflow.
    pub const MAX_ELEMENTS: usize = u32::MAX as usize;

    /// Takes `values` in row-major order. Fails if their number does not match `shape`.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, values: Vec<T>) -> Result<Self, Fault> {
        let shape = shape.into();
        check_length(&shape, values.len())?;
        Ok(Self { shape, data: Arc::new(T::own(values)) })
    }

    /// A tensor with no axes and one value.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self { shape: Vec::new(), data: Arc::new(T::own(vec![value])) }
    }

    /// A tensor with one axis.
    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        Self { shape: vec![values.len()], data: Arc::new(T::own(values)) }
    }

    /// Repeatable sample data: floats of zero mean and unit variance, and zeros for other types.
    pub fn sample(dtype: DType, shape: &[usize], seed: u64) -> Result<Self, Fault> {
        let count = Type::new(dtype, shape)?.elements();
        if dtype != DType::F32 {
            return with_element!(dtype, T => Self::new(shape, vec![T::default(); count]));
        }
        let mut random = fastrand::Rng::with_seed(seed);
        Self::new(shape, (0..count).map(|_| (random.f32() - 0.5) * 12f32.sqrt()).collect())
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.view().dtype()
    }

    /// The elements in row-major order. Fails if they are not of type `T`.
    pub fn values<T: Element>(&self) -> Result<&[T], Fault> {
        self.view().values()
    }

    /// Gives up the elements, without a copy unless a clone shares them.
    pub fn into_values<T: Element>(self) -> Result<Vec<T>, Fault> {
        let fault = Fault::ElementType { expected: T::DTYPE, found: self.dtype() };
        T::disown(Arc::unwrap_or_clone(self.data)).ok_or(fault)
    }

    /// The same elements under another shape.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self, Fault> {
        let shape = shape.into();
        check_length(&shape, self.shape.iter().product())?;
        Ok(Self { shape, data: Arc::clone(&self.data) })
    }

    /// Borrows the tensor.
    pub fn view(&self) -> TensorView<'_> {
        TensorView { shape: &self.shape, data: self.data.borrow() }
    }

    /// The size of the elements.
    pub fn bytes(&self) -> usize {
        Type::from(self.view()).bytes()
    }

    /// A number that is the same for all tensors that share their elements, and for no others.
    #[doc(hidden)]
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.data).addr()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.view().fmt(f)
    }
}

/// A borrowed row-major array.
#[derive(Clone, Copy)]
pub struct TensorView<'a> {
    shape: &'a [usize],
    data: storage::Borrowed<'a>,
}

impl<'a> TensorView<'a> {
    /// Borrows `values` in row-major order. Fails if their number does not match `shape`.
    pub fn new<T: Element>(shape: &'a [usize], values: &'a [T]) -> Result<Self, Fault> {
        check_length(shape, values.len())?;
        Ok(Self { shape, data: T::lend(values) })
    }

    /// The size of each axis.
    pub fn shape(self) -> &'a [usize] {
        self.shape
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.data.dtype()
    }

    /// The elements in row-major order. Fails if they are not of type `T`.
    pub fn values<T: Element>(self) -> Result<&'a [T], Fault> {
        T::read(self.data).ok_or(Fault::ElementType { expected: T::DTYPE, found: self.dtype() })
    }

    /// Copies the elements.
    pub fn to_tensor(self) -> Tensor {
        Tensor { shape: self.shape.to_vec(), data: Arc::new(self.data.to_owned()) }
    }

    pub(crate) fn floats(self) -> impl Iterator<Item = f64> + 'a {
        (0..self.shape.iter().product()).map(move |at: usize| match self.data {
            storage::Borrowed::F32(values) => f64::from(values[at]),
            storage::Borrowed::I32(values) => f64::from(values[at]),
            storage::Borrowed::I64(values) => values[at] as f64,
            storage::Borrowed::Bool(values) => f64::from(values[at]),
        })
    }

    /// The elements of either integer type, widened.
    pub fn integers(self) -> Result<Vec<i64>, Fault> {
        match self.values::<i32>() {
            Ok(values) => Ok(values.iter().map(|&value| value.into()).collect()),
            Err(_) => Ok(self.values()?.to_vec()),
        }
    }
}

impl fmt::Debug for TensorView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const SHOWN: usize = 8;
        let first: Vec<f64> = self.floats().take(SHOWN).collect();
        let more = if self.floats().nth(SHOWN).is_some() { "..." } else { "" };
        write!(f, "{}{:?} {first:?}{more}", self.dtype(), self.shape)
    }
}

impl From<TensorView<'_>> for Type {
    fn from(tensor: TensorView) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.shape.to_vec() }
    }
}
