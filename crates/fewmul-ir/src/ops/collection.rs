//! Operators on sequences and optionals. Plans know only tensors, so these run between them.

use super::{Concat, Operands, Operator, Signature, between_plans};
use crate::{
    Budget, Fault, Tensor, TensorList, TensorView, Value, error::require, index, interrupt,
    with_element,
};

/// An operator that takes or gives a [`Value`] which is no tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Collection {
    /// A sequence without items. Only the type of its operand matters, which is that of later items.
    Empty,
    /// A sequence of the operands.
    Construct,
    /// The sequence with the second operand at the position that a third gives, or else at its end.
    Insert,
    /// The sequence without the item at the position that a second operand gives, or else its last.
    Erase,
    /// The item at the position that the second operand gives.
    At,
    /// As [`Self::At`], but a tensor stands for itself at every position.
    Each,
    /// The number of items.
    Length,
    /// The parts of a tensor. A second operand gives their size, or lists their sizes.
    Split {
        /// The axis that is cut.
        axis: i64,
        /// Whether parts of one element, which no second operand asks for, keep that axis.
        keep_axis: bool,
    },
    /// The items, joined.
    Concat {
        /// The axis that they are joined along.
        axis: i64,
        /// Whether that axis is a new one.
        is_new: bool,
    },
    /// An optional without content. Its operand is not read.
    Absent,
    /// Whether an optional has content.
    IsPresent,
    /// The content of an optional.
    Content,
}

between_plans!(Collection, |op| {
    let (name, arity) = match op {
        Collection::Empty => ("SequenceEmpty", 1..=1),
        Collection::Construct => ("SequenceConstruct", 1..=usize::MAX),
        Collection::Insert => ("SequenceInsert", 2..=3),
        Collection::Erase => ("SequenceErase", 1..=2),
        Collection::At => ("SequenceAt", 2..=2),
        Collection::Each => ("SequenceMap", 2..=2),
        Collection::Length => ("SequenceLength", 1..=1),
        Collection::Split { .. } => ("SplitToSequence", 1..=2),
        Collection::Concat { .. } => ("ConcatFromSequence", 1..=1),
        Collection::Absent => ("Optional", 1..=1),
        Collection::IsPresent => ("OptionalHasElement", 1..=1),
        Collection::Content => ("OptionalGetElement", 1..=1),
    };
    Signature::new(name, arity)
});

impl Collection {
    /// The result, which has to fit `budget`. The operands are handed over, so that a loop can append
    /// to a sequence without copying it.
    pub fn apply<'a>(self, mut rest: Vec<Value<'a>>, budget: Budget) -> Result<Value<'a>, Fault> {
        let first = rest.remove(0);
        let position = |i: usize| rest.get(i).map(one_integer).transpose();
        let result = match self {
            Self::Empty => Value::Sequence(TensorList::default()),
            Self::Construct => {
                let items = [first].into_iter().chain(rest).map(Value::into_tensor);
                Value::Sequence(TensorList::new(items.collect::<Result<Vec<_>, _>>()?)?)
            }
            Self::Insert => {
                let mut list = first.into_sequence()?;
                let inside = position(1)?.filter(|&at| at != list.len() as i64);
                let at = inside.map_or(Ok(list.len()), |at| item(at, &list))?;
                list.insert(at, rest.swap_remove(0).into_tensor()?)?;
                Value::Sequence(list)
            }
            Self::Erase => {
                let mut list = first.into_sequence()?;
                list.remove(item(position(0)?.unwrap_or(-1), &list)?);
                Value::Sequence(list)
            }
            Self::Each if first.view().is_ok() => first,
            Self::At | Self::Each => {
                let list = first.into_sequence()?;
                list[item(one_integer(&rest[0])?, &list)?].clone().into()
            }
            Self::Length => Tensor::scalar(first.into_sequence()?.len() as i64).into(),
            Self::Split { axis, keep_axis } => {
                let sizes = rest.first().map(Value::view).transpose()?;
                Value::Sequence(split(first.view()?, axis, sizes, keep_axis, budget)?)
            }
            Self::Concat { axis, is_new } => {
                let list = first.into_sequence()?;
                budget.allow(2 * list.bytes())?;
                join(&list, axis, is_new)?.into()
            }
            Self::Absent => Value::Absent,
            Self::IsPresent => Tensor::scalar(!matches!(first, Value::Absent)).into(),
            Self::Content => {
                require!(!matches!(first, Value::Absent), Value, "the optional has no content");
                first
            }
        };
        budget.allow(result.bytes()).map(|()| result)
    }
}

fn one_integer(value: &Value) -> Result<i64, Fault> {
    let view = value.view()?;
    let count: usize = view.shape().iter().product();
    require!(count == 1, Shape, "a position must be one value, not {count}");
    Ok(view.integers()?[0])
}

fn item(at: i64, list: &TensorList) -> Result<usize, Fault> {
    let outside = |_| Fault::Value(format!("a sequence of {} has no position {at}", list.len()));
    index::position(at, list.len()).map_err(outside)
}

/// Joins tensors along `axis`, which each of them first gets if it `is_new`.
pub fn join(items: &[Tensor], axis: i64, is_new: bool) -> Result<Tensor, Fault> {
    require!(!items.is_empty(), Value, "the sequence is empty");
    let with_axis = |item: &Tensor| {
        let mut shape = item.shape().to_vec();
        if is_new {
            shape.insert(index::axis(axis, shape.len() + 1)?, 1);
        }
        item.reshape(shape)
    };
    let items = items.iter().map(with_axis).collect::<Result<Vec<_>, _>>()?;
    Operands::with_values(&Vec::from_iter(items.iter().map(Tensor::view)), |operands| {
        Concat(axis).evaluate(operands, &Concat(axis).infer(operands)?)
    })
}

fn split(
    x: TensorView,
    axis: i64,
    sizes: Option<TensorView>,
    keep_axis: bool,
    budget: Budget,
) -> Result<TensorList, Fault> {
    let axis = index::axis(axis, x.shape().len())?;
    let [outer, length, inner] = index::around(x.shape(), axis..axis + 1);
    let given = sizes.map_or(Ok(vec![1]), TensorView::integers)?;
    let is_list = sizes.is_some_and(|sizes| !sizes.shape().is_empty());
    let fits = match is_list {
        true => given.iter().map(|&size| i128::from(size)).sum::<i128>() == length as i128,
        false => given[0] > 0,
    };
    let fits = fits && given.iter().all(|&size| size >= 0);
    require!(fits, Value, "an axis of {length} does not split into parts of {given:?}");
    let count = if is_list { given.len() } else { length.div_ceil(given[0] as usize) };
    budget.allow(outer * length * inner * x.dtype().bytes() + count * TensorList::ITEM_BYTES)?;

    let (mut list, mut start) = (TensorList::default(), 0);
    for part in 0..count {
        interrupt::check()?;
        let size = (given[if is_list { part } else { 0 }] as usize).min(length - start);
        let mut shape = x.shape().to_vec();
        shape.splice(axis..=axis, (keep_axis || sizes.is_some()).then_some(size));
        let item = with_element!(x.dtype(), T => {
            let values = x.values::<T>()?;
            let runs = (0..outer).map(|i| &values[(i * length + start) * inner..][..size * inner]);
            Tensor::new(shape, runs.collect::<Vec<_>>().concat())
        });
        list.insert(part, item?)?;
        start += size;
    }
    Ok(list)
}
