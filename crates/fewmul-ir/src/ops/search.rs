//! Operators that find positions.

use std::{cmp::Ordering, collections::BTreeMap};

use super::{Operands, Operator, Signature, reduce::lanes};
use crate::{DType, Fault, Scalar, Tensor, Type, error::require, index, interrupt, with_element};

/// The position of the largest or the smallest element along an axis. As in NumPy, a NaN wins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ArgMax {
    /// The axis that is searched.
    pub axis: i64,
    /// Whether the axis stays, with size 1.
    pub keep_axis: bool,
    /// Whether this is ArgMax rather than ArgMin.
    pub largest: bool,
    /// Whether a tie goes to the last position rather than the first.
    pub last: bool,
}

impl Operator for ArgMax {
    fn signature(&self) -> Signature {
        let name = if self.largest { "ArgMax" } else { "ArgMin" };
        Signature::new(name, 1..=1)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let mut shape = inputs.shape(0).to_vec();
        let axis = index::axis(self.axis, shape.len())?;
        require!(shape[axis] > 0, Shape, "axis {axis} of {shape:?} is empty");
        shape.splice(axis..=axis, self.keep_axis.then_some(1));
        Type::new(DType::I64, shape)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let x = inputs.value(0)?;
        let axis = index::axis(self.axis, x.shape().len())?;
        let winner = |lane| {
            let mut values = interrupt::until_stopped(lane).map(|at| x.get(at)).enumerate();
            let first = values.next().expect("the axis is not empty");
            let best = values.fold(first, |best, next| {
                let order = match (next.1.is_nan(), best.1.is_nan()) {
                    (false, false) if !self.largest => best.1.rank(next.1),
                    _ => next.1.rank(best.1),
                };
                if order.is_gt() || order.is_eq() && self.last { next } else { best }
            });
            best.0 as i64
        };
        Tensor::new(&*ty.shape, lanes(x.shape(), axis..axis + 1).map(winner).collect())
    }
}

/// The positions of the extreme elements along an axis, in order. The second operand says how many.
/// A tie goes to the earlier position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TopK {
    /// The axis that is searched.
    pub axis: i64,
    /// Whether the largest are wanted rather than the smallest.
    pub largest: bool,
}

impl Operator for TopK {
    fn signature(&self) -> Signature {
        Signature::new("TopK", 2..=2).shaped_by(&[1])
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let (mut shape, count) = (inputs.shape(0).to_vec(), inputs.scalar(1)?.integer());
        let axis = index::axis(self.axis, shape.len())?;
        let size = shape[axis] as i128;
        require!((0..=size).contains(&count), Value, "an axis of {size} has no top {count}");
        shape[axis] = count as usize;
        Type::new(DType::I64, shape)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let x = inputs.value(0)?;
        let axis = index::axis(self.axis, ty.shape.len())?;
        let (count, mut y) = (ty.shape[axis], vec![0; ty.elements()]);
        for (from, to) in lanes(x.shape(), axis..axis + 1).zip(lanes(&ty.shape, axis..axis + 1)) {
            let mut ranked: Vec<_> =
                interrupt::until_stopped(from).map(|at| x.get(at)).zip(0i64..).collect();
            interrupt::check()?;
            let order = |a: &(crate::Scalar, i64), b: &(crate::Scalar, i64)| {
                (if self.largest { b.0.rank(a.0) } else { a.0.rank(b.0) }).then(a.1.cmp(&b.1))
            };
            ranked.select_nth_unstable_by(count - 1, order);
            ranked[..count].sort_unstable_by(order);
            to.zip(ranked).for_each(|(at, (_, position))| y[at] = position);
        }
        Tensor::new(&*ty.shape, y)
    }
}

/// The positions of the elements that are not zero: a row for each axis, and a column for each element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NonZero;

impl Operator for NonZero {
    fn signature(&self) -> Signature {
        Signature::new("NonZero", 1..=1).shaped_by(&[0]).sized_by_data()
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let count = match inputs.0[0].value {
            Some(x) => with_element!(x.dtype(), T => {
                x.values::<T>()?.iter().filter(|&&value| value != T::default()).count()
            }),
            // The count is not known before the data is.
            None => 0,
        };
        Type::new(DType::I64, [inputs.shape(0).len(), count])
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let x = inputs.value(0)?;
        let (count, mut found) = (ty.shape[1], Vec::with_capacity(ty.shape[1]));
        with_element!(x.dtype(), T => {
            let values = interrupt::until_stopped(x.values::<T>()?.iter().zip(0u32..));
            found.extend(values.filter(|&(&value, _)| value != T::default()).map(|(_, at)| at));
        });
        let mut y = vec![0; ty.elements()];
        for (row, &size) in y.chunks_mut(count.max(1)).zip(x.shape()).rev() {
            interrupt::check()?;
            for (position, at) in row.iter_mut().zip(&mut found) {
                (*position, *at) = (i64::from(*at % size as u32), *at / size as u32);
            }
        }
        Tensor::new(&*ty.shape, y)
    }
}

/// Numbers the distinct slices along an axis from 0, and gives each slice's number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unique {
    /// The axis that is sliced.
    pub axis: i64,
    /// Whether the numbers follow the values' order, rather than that of their first appearance.
    pub sorted: bool,
}

impl Operator for Unique {
    fn signature(&self) -> Signature {
        Signature::new("Unique", 1..=1)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let x = inputs.shape(0);
        Type::new(DType::I64, [x[index::axis(self.axis, x.len())?]])
    }

    fn evaluate(&self, inputs: Operands, _: &Type) -> Result<Tensor, Fault> {
        let x = inputs.value(0)?;
        let axis = index::axis(self.axis, x.shape().len())?;
        let [outer, count, inner] = index::around(x.shape(), axis..axis + 1);
        let order = &|a: usize, b: usize| {
            let starts = (0..outer).map(|i| i * count * inner);
            let mut orders = (starts.flat_map(|start| start..start + inner).skip(1))
                .map(|at| x.get(at + a * inner).rank(x.get(at + b * inner)));
            orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        };
        // A tree rather than a sort, which could not be interrupted.
        let (mut seen, mut numbers) = (BTreeMap::new(), Vec::with_capacity(count));
        for position in interrupt::until_stopped(0..count) {
            let first = (outer * inner > 0).then(|| x.get(position * inner));
            let next = seen.len() as i64;
            numbers.push(*seen.entry(SliceKey { first, position, order }).or_insert(next));
        }
        interrupt::check()?;
        if self.sorted {
            let mut ranks = vec![0; seen.len()];
            seen.into_values().zip(0..).for_each(|(number, rank)| ranks[number as usize] = rank);
            numbers.iter_mut().for_each(|number| *number = ranks[*number as usize]);
        }
        Ok(Tensor::vector(numbers))
    }
}

/// A slice, ordered by its first element, and then by `order` on the rest.
struct SliceKey<'a> {
    first: Option<Scalar>,
    position: usize,
    order: &'a dyn Fn(usize, usize) -> Ordering,
}

impl Ord for SliceKey<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        let first = self.first.zip(other.first).map_or(Ordering::Equal, |(a, b)| a.rank(b));
        first.then_with(|| (self.order)(self.position, other.position))
    }
}

impl PartialOrd for SliceKey<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for SliceKey<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for SliceKey<'_> {}
