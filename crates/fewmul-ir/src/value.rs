//! What passes between the stages of a graph: tensors, sequences of them, and absent optionals.

use std::{ops::Deref, sync::Arc};

use crate::{Fault, Tensor, TensorView, error::require};

/// An input or an output of any [kind](crate::Kind). An optional that is present is its content.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value<'a> {
    /// A tensor of the caller's. No output is one.
    Borrowed(TensorView<'a>),
    /// A tensor.
    Tensor(Tensor),
    /// A sequence of tensors.
    Sequence(TensorList),
    /// An optional without content.
    Absent,
}

impl Value<'_> {
    /// The tensor that it is, whoever owns that.
    pub fn view(&self) -> Result<TensorView<'_>, Fault> {
        match self {
            Self::Borrowed(view) => Ok(*view),
            Self::Tensor(tensor) => Ok(tensor.view()),
            other => Err(other.unexpected("a tensor")),
        }
    }

    /// The tensor that it is. A borrowed one is copied.
    pub fn into_tensor(self) -> Result<Tensor, Fault> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            other => other.view().map(TensorView::to_tensor),
        }
    }

    /// The sequence that it is.
    pub fn into_sequence(self) -> Result<TensorList, Fault> {
        if let Self::Sequence(list) = self { Ok(list) } else { Err(self.unexpected("a sequence")) }
    }

    /// The same value, with a borrowed tensor copied.
    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Borrowed(view) => Value::Tensor(view.to_tensor()),
            Self::Tensor(tensor) => Value::Tensor(tensor),
            Self::Sequence(list) => Value::Sequence(list),
            Self::Absent => Value::Absent,
        }
    }

    /// The memory that it holds, and that its caller does not.
    #[doc(hidden)]
    pub fn bytes(&self) -> usize {
        match self {
            Self::Tensor(tensor) => tensor.bytes(),
            Self::Sequence(list) => list.bytes(),
            Self::Borrowed(_) | Self::Absent => 0,
        }
    }

    fn unexpected(&self, wanted: &str) -> Fault {
        let found = match self {
            Self::Borrowed(_) | Self::Tensor(_) => "a tensor",
            Self::Sequence(_) => "a sequence",
            Self::Absent => "an optional without content",
        };
        Fault::Value(format!("expected {wanted}, found {found}"))
    }
}

impl From<Tensor> for Value<'_> {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl<'a> From<TensorView<'a>> for Value<'a> {
    fn from(view: TensorView<'a>) -> Self {
        Self::Borrowed(view)
    }
}

/// Tensors of one element type, as a slice. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct TensorList {
    items: Arc<Vec<Tensor>>,
    /// Kept up to date, so that a loop can check it in each iteration.
    bytes: usize,
}

impl TensorList {
    /// What an item takes besides its elements. Without it, endless scalars would pass any limit by far.
    pub(crate) const ITEM_BYTES: usize = 256;

    /// Makes a list. Fails if the element types differ.
    pub fn new(items: impl IntoIterator<Item = Tensor>) -> Result<Self, Fault> {
        let mut list = Self::default();
        items.into_iter().try_for_each(|item| list.insert(list.len(), item))?;
        Ok(list)
    }

    /// Gives up the tensors.
    pub fn into_vec(self) -> Vec<Tensor> {
        Arc::unwrap_or_clone(self.items)
    }

    /// The memory that it holds.
    #[doc(hidden)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Inserts an item. The others are not copied unless a clone shares them.
    #[doc(hidden)]
    pub fn insert(&mut self, at: usize, item: Tensor) -> Result<(), Fault> {
        let (expected, found) = (self.first().unwrap_or(&item).dtype(), item.dtype());
        require!(expected == found, Value, "a sequence of {expected} cannot hold {found}");
        self.bytes += item.bytes() + Self::ITEM_BYTES;
        Arc::make_mut(&mut self.items).insert(at, item);
        Ok(())
    }

    pub(crate) fn remove(&mut self, at: usize) {
        self.bytes -= Arc::make_mut(&mut self.items).remove(at).bytes() + Self::ITEM_BYTES;
    }
}

impl Deref for TensorList {
    type Target = [Tensor];

    fn deref(&self) -> &[Tensor] {
        &self.items
    }
}
