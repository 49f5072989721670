//! Row-major index arithmetic.

use crate::{Fault, error::require};

/// The row-major strides of `shape`, in elements.
pub fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// Calls `f` on every index of `shape` in row-major order, and collects the results.
pub fn map_indices<T>(shape: &[usize], mut f: impl FnMut(&[usize]) -> T) -> Vec<T> {
    let mut index = vec![0; shape.len()];
    let visit = |_| {
        let result = f(&index);
        for (i, &size) in index.iter_mut().zip(shape).rev() {
            *i += 1;
            if *i < size {
                break;
            }
            *i = 0;
        }
        result
    };
    (0..shape.iter().product::<usize>()).map(visit).collect()
}

/// The offset of each element of a strided view, in row-major order.
pub(crate) fn walk(
    shape: &[usize],
    strides: Vec<isize>,
    start: usize,
) -> impl Iterator<Item = usize> + use<> {
    let mut axes: Vec<_> =
        shape.iter().zip(strides).map(|(&size, stride)| (0, size, stride)).collect();
    let mut at = start as isize;
    (0..shape.iter().product::<usize>()).map(move |_| {
        let offset = at as usize;
        for (i, size, stride) in axes.iter_mut().rev() {
            (*i, at) = (*i + 1, at + *stride);
            if i < size {
                break;
            }
            (*i, at) = (0, at - *stride * *size as isize);
        }
        offset
    })
}

/// For each element of `shape`, the offset of the one that broadcasting `source` puts there.
pub(crate) fn broadcast_offsets(
    source: &[usize],
    shape: &[usize],
) -> impl Iterator<Item = usize> + use<> {
    let own = source.iter().zip(strides(source)).map(|(&n, s)| if n == 1 { 0 } else { s as isize });
    walk(shape, std::iter::repeat_n(0, shape.len() - source.len()).chain(own).collect(), 0)
}

/// The number of elements before, in and after a range of axes.
pub fn around(shape: &[usize], axes: std::ops::Range<usize>) -> [usize; 3] {
    [&shape[..axes.start], &shape[axes.clone()], &shape[axes.end..]]
        .map(|part| part.iter().product())
}

/// Resolves a position that may count from the end of an axis.
#[inline]
pub fn position(at: i64, size: usize) -> Result<usize, Fault> {
    let size = size as i64;
    require!((-size..size).contains(&at), Value, "index {at} is outside an axis of {size}");
    Ok(if at < 0 { at + size } else { at } as usize)
}

/// Resolves an axis that may count from the end.
pub fn axis(axis: i64, rank: usize) -> Result<usize, Fault> {
    let rank = rank as i64;
    require!((-rank..rank).contains(&axis), Value, "axis {axis} is out of range for {rank} axes");
    Ok(axis.rem_euclid(rank) as usize)
}

/// Resolves a list of axes, none of which may repeat.
pub(crate) fn axes(list: &[i64], rank: usize) -> Result<Vec<usize>, Fault> {
    require!(list.len() <= rank, Value, "{} axes are listed, of {rank}", list.len());
    let resolved = list.iter().map(|&a| axis(a, rank)).collect::<Result<Vec<_>, _>>()?;
    let distinct = resolved.iter().enumerate().all(|(i, a)| !resolved[..i].contains(a));
    require!(distinct, Value, "the axes {list:?} name one axis twice");
    Ok(resolved)
}

/// The shape that NumPy's broadcasting gives `a` and `b`.
pub fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>, Fault> {
    let (long, short) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut shape = long.to_vec();
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        let fits = *size == other || *size == 1 || other == 1;
        require!(fits, Shape, "shapes {a:?} and {b:?} do not broadcast together");
        if *size == 1 {
            *size = other;
        }
    }
    Ok(shape)
}
