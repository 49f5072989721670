//! Dense row-major tensors, owned and borrowed.

mod channels;
mod quantized;
mod view_mut;

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

pub use self::{quantized::Quantized, view_mut::TensorViewMut};
use crate::{
    DType, Element, Fault, Scalar,
    element::{Number, storage},
    error::require,
    with_element,
};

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

    /// The size of a tensor of this type, in bytes.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.bytes()
    }

    /// A tensor of this type, with `values` narrowed to its element type.
    pub(crate) fn collect(
        &self,
        mut values: impl Iterator<Item = Scalar>,
    ) -> Result<Tensor, Fault> {
        self.collect_dyn(&mut values)
    }

    /// It is compiled once, and not for each pair of an iterator and an element type.
    fn collect_dyn(&self, values: &mut dyn Iterator<Item = Scalar>) -> Result<Tensor, Fault> {
        let shape = &self.shape[..];
        with_element!(self.dtype, T => Tensor::new(shape, gather_until_stopped(shape, values.map(T::narrow))?))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

pub(crate) fn check_size(shape: &[usize]) -> Result<(), Fault> {
    let (rank, limit) = (shape.len(), Tensor::MAX_RANK);
    require!(rank <= limit, Shape, "a tensor with {rank} axes is over the limit of {limit}");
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
#[derive(Clone)]
pub struct Tensor {
    shape: Vec<usize>,
    data: Arc<storage::Owned>,
    /// Of weights that were dequantised. It is another form of the same values, which `==` ignores.
    quantized: Option<Arc<Quantized>>,
}

impl Tensor {
    /// The most elements that one tensor may have. It keeps index arithmetic far from overflow.
    pub const MAX_ELEMENTS: usize = u32::MAX as usize;

    /// The most axes that one tensor may have.
    pub const MAX_RANK: usize = 32;

    fn from_storage(shape: impl Into<Vec<usize>>, data: storage::Owned) -> Self {
        Self { shape: shape.into(), data: Arc::new(data), quantized: None }
    }

    /// Takes `values` in row-major order. Fails if their number does not match `shape`.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, values: Vec<T>) -> Result<Self, Fault> {
        let shape = shape.into();
        check_length(&shape, values.len())?;
        Ok(Self::from_storage(shape, T::own(values)))
    }

    /// A tensor with no axes and one value.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::from_storage([], T::own(vec![value]))
    }

    /// A tensor with one axis, for the compiler's own lists. Unlike [`Self::new`] it cannot refuse one
    /// that is too long: shape inference does that.
    #[doc(hidden)]
    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        Self::from_storage([values.len()], T::own(values))
    }

    /// Repeatable sample data: floats of zero mean and unit variance, and zeros for other types.
    #[doc(hidden)]
    pub fn sample(dtype: DType, shape: &[usize], seed: u64) -> Result<Self, Fault> {
        let count = Type::new(dtype, shape)?.elements();
        if !dtype.is_float() {
            return with_element!(dtype, T => Self::new(shape, vec![T::default(); count]));
        }
        let mut random = fastrand::Rng::with_seed(seed);
        let values = (0..count).map(|_| (random.f32() - 0.5) * 12f32.sqrt()).collect();
        Ok(Self::new(shape, values)?.cast(dtype))
    }

    /// Converts the elements as ONNX's Cast does: floats round towards zero, and integers wrap.
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() { self.clone() } else { self.view().cast(dtype) }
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
        Ok(Self { shape, data: Arc::clone(&self.data), quantized: None })
    }

    /// Borrows the tensor.
    pub fn view(&self) -> TensorView<'_> {
        TensorView { shape: &self.shape, data: self.data.borrow() }
    }

    /// The size of all the elements, in bytes.
    pub fn bytes(&self) -> usize {
        Type::from(self.view()).bytes()
    }

    /// A number that is the same for all tensors that share their elements, and for no others.
    #[doc(hidden)]
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.data).addr()
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.shape == other.shape && self.data == other.data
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
        Tensor::from_storage(self.shape, self.data.to_owned())
    }

    /// Copies the elements, unless the caller interrupts.
    pub(crate) fn copy_until_stopped(self) -> Result<Tensor, Fault> {
        with_element!(self.dtype(), T => {
            let values = self.values::<T>()?;
            let mut copy = Vec::with_capacity(values.len());
            for chunk in values.chunks(1 << 18) {
                crate::interrupt::check()?;
                copy.extend_from_slice(chunk);
            }
            Ok(Tensor::from_storage(self.shape, <T as storage::Stored>::own(copy)))
        })
    }

    /// Converts the elements as [`Tensor::cast`] does.
    pub fn cast(self, dtype: DType) -> Tensor {
        fn convert<A: Element, B: Element>(values: &[A]) -> storage::Owned {
            B::own(values.iter().map(|&value| B::narrow(value.widen())).collect())
        }
        // Conversions to and from fp32 are at the edges of real networks, and get loops of their own.
        let data = match (self.values::<f32>(), dtype) {
            (Ok(values), _) => with_element!(dtype, T => convert::<f32, T>(values)),
            (_, DType::F32) => {
                with_element!(self.dtype(), T => convert::<T, f32>(self.values().unwrap_or_default()))
            }
            _ => {
                with_element!(dtype, T => <T as storage::Stored>::own(self.scalars().map(T::narrow).collect()))
            }
        };
        Tensor::from_storage(self.shape, data)
    }

    #[inline]
    pub(crate) fn get(self, at: usize) -> Scalar {
        self.data.get(at)
    }

    pub(crate) fn scalars(self) -> impl ExactSizeIterator<Item = Scalar> + 'a {
        (0..self.shape.iter().product()).map(move |at| self.get(at))
    }

    /// The elements in row-major order, widened.
    #[doc(hidden)]
    pub fn floats(self) -> impl Iterator<Item = f64> + 'a {
        self.scalars().map(Scalar::float)
    }

    /// The elements of any integer type, widened.
    #[doc(hidden)]
    pub fn integers(self) -> Result<Vec<i64>, Fault> {
        if self.dtype().is_float() {
            return Err(Fault::ElementType { expected: DType::I64, found: self.dtype() });
        }
        Ok(self.scalars().map(|value| value.integer().min(i64::MAX.into()) as i64).collect())
    }

    /// A tensor of `shape` made of the elements at `offsets`.
    pub(crate) fn take(
        self,
        shape: &[usize],
        offsets: &mut dyn Iterator<Item = usize>,
    ) -> Result<Tensor, Fault> {
        with_element!(self.dtype(), T => {
            let values = self.values::<T>()?;
            Tensor::new(shape, gather_until_stopped(shape, offsets.map(|at| values[at]))?)
        })
    }
}

/// Collects the elements of a tensor of `shape`, unless the caller interrupts.
fn gather_until_stopped<T>(
    shape: &[usize],
    mut values: impl Iterator<Item = T>,
) -> Result<Vec<T>, Fault> {
    // An element may be a copy or a sum of millions of terms, so the stretch between checks adapts.
    const BRIEF: Duration = Duration::from_micros(500);
    const LONGEST: usize = 4096;
    let count = shape.iter().product();
    let (mut all, mut taken, mut stretch) = (Vec::with_capacity(count), 0, 4);
    while taken < count {
        crate::interrupt::check()?;
        let start = Instant::now();
        all.extend(values.by_ref().take(stretch));
        taken += stretch;
        stretch =
            if start.elapsed() < BRIEF { LONGEST.min(4 * stretch) } else { stretch.div_ceil(2) };
    }
    Ok(all)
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
