//! Row-major index arithmetic.

use crate::{Fault, error::require};

/// The row-major strides of `shape`, in elements.
pub fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// The row-major position of `index`. Axes align from the right and broadcast where their size is 1.
pub(crate) fn offset(shape: &[usize], index: &[usize]) -> usize {
    let index = &index[index.len() - shape.len()..];
    shape.iter().zip(index).fold(0, |at, (&size, &i)| at * size + if size == 1 { 0 } else { i })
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

/// Resolves an axis that may count from the end.
pub fn axis(axis: i64, rank: usize) -> Result<usize, Fault> {
    let rank = rank as i64;
    require!((-rank..rank).contains(&axis), Value, "axis {axis} is out of range for {rank} axes");
    Ok(axis.rem_euclid(rank) as usize)
}

/// Resolves a list of axes, none of which may repeat.
pub(crate) fn axes(list: &[i64], rank: usize) -> Result<Vec<usize>, Fault> {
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
