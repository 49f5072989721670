//! ArgMax and TopK, on fp32, float64 or int64. Both compare integer keys, which vectorises where a comparison of
//! floats that heeds NaN would not.

use std::{cmp::Reverse, hint, ops::Not};

use bytemuck::Pod;
use fewmul_ir::{DType, Fault, ops::ArgMax};
use fewmul_macros::simd;

use super::dense::{DenseOp, Inputs, Output};
use crate::isa::{Floats, Mask, Simd, with_simd};

trait Ranked: Pod + Sync {
    type Key: Ord + Copy + Default + Not<Output = Self::Key>;

    /// A key in the values' order, with NaN last.
    fn key(self) -> Self::Key;

    /// A key in the opposite order, but still with NaN last.
    fn opposite_key(self) -> Self::Key;

    /// The winner of a row, if there is a shortcut to it.
    #[inline(always)]
    fn quick_winner<S: Simd>(_simd: S, _op: ArgMax, _row: &[Self]) -> Option<usize> {
        None
    }
}

impl Ranked for f32 {
    type Key = i32;

    #[inline(always)]
    fn key(self) -> i32 {
        let (magnitude, is_negative) = (self.abs().to_bits() as i32, self.is_sign_negative());
        let signed = if is_negative { -magnitude } else { magnitude };
        if magnitude > Self::INFINITY.to_bits() as i32 { i32::MAX } else { signed }
    }

    #[inline(always)]
    fn opposite_key(self) -> i32 {
        (-self).key()
    }

    /// Without a NaN, floats compare as they are. The last vector overlaps the one before it.
    #[inline(always)]
    fn quick_winner<S: Simd>(simd: S, op: ArgMax, row: &[Self]) -> Option<usize> {
        let (end, sign) = (row.len().checked_sub(S::LANES)?, if op.largest { 1.0 } else { -1.0 });
        let starts = (0..row.len().div_ceil(S::LANES)).map(|i| end.min(i * S::LANES));
        let mut best = simd.splat(Self::NEG_INFINITY);
        for start in starts.clone() {
            // SAFETY: the row has a whole vector from each start up to `end`.
            best = simd.maximum(best, unsafe { simd.load(row.as_ptr().add(start)) } * sign);
        }
        if best.is_nan().any_true() {
            return None;
        }
        // Going from the far end, the last match is the winner, and no branch depends on the data.
        let (best, mut winner) = (best.reduce_max() * sign, 0);
        for start in starts {
            let start = if op.last { start } else { end - start };
            // SAFETY: as above.
            let matches = unsafe { simd.load(row.as_ptr().add(start)) }.simd_eq(best).to_bitmask();
            let lane = if op.last { (matches | 1).ilog2() } else { matches.trailing_zeros() };
            winner = hint::select_unpredictable(matches != 0, start + lane as usize, winner);
        }
        Some(winner)
    }
}

impl Ranked for f64 {
    type Key = i64;

    #[inline(always)]
    fn key(self) -> i64 {
        let (magnitude, is_negative) = (self.abs().to_bits() as i64, self.is_sign_negative());
        let signed = if is_negative { -magnitude } else { magnitude };
        if self.is_nan() { i64::MAX } else { signed }
    }

    #[inline(always)]
    fn opposite_key(self) -> i64 {
        (-self).key()
    }
}

impl Ranked for i64 {
    type Key = Self;

    #[inline(always)]
    fn key(self) -> Self {
        self
    }

    #[inline(always)]
    fn opposite_key(self) -> Self {
        !self
    }
}

/// ArgMax or ArgMin on the middle axis of `[outer, size, inner]`.
pub struct FindArgMax(pub ArgMax);

impl FindArgMax {
    fn find<T: Ranked>(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        let (x, isa, shape) = (inputs.get::<T>(0), inputs.isa, inputs.shape(0));
        let (size, inner) = (shape[1], shape[2]);
        output.fill_rows([1, size], |lanes, y: &mut [i64]| {
            with_simd!(isa, simd => match inner {
                1 => along_rows(simd, self.0, &x[lanes.start * size..lanes.end * size], y),
                _ => across_rows(simd, self.0, x, [size, inner, lanes.start], y),
            });
            Ok(())
        })
    }
}

impl DenseOp for FindArgMax {
    fn run(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        match inputs.dtype(0) {
            DType::F32 => self.find::<f32>(inputs, output),
            DType::F64 => self.find::<f64>(inputs, output),
            _ => self.find::<i64>(inputs, output),
        }
    }
}

#[inline(always)]
fn key_for<T: Ranked>(op: ArgMax, value: T) -> T::Key {
    if op.largest { value.key() } else { value.opposite_key() }
}

/// Finds the best key of each row, and then where it is.
#[simd]
fn along_rows<S: Simd, T: Ranked>(simd: S, op: ArgMax, x: &[T], y: &mut [i64]) {
    let size = x.len() / y.len();
    for (row, y) in x.chunks_exact(size).zip(y) {
        if let Some(winner) = T::quick_winner(simd, op, row) {
            *y = winner as i64;
            continue;
        }
        let mut best = key_for(op, row[0]);
        for &value in row {
            best = best.max(key_for(op, value));
        }
        // The least or the greatest position of a match is a reduction too, and needs no branch.
        let (mut first, mut last) = (u32::MAX, 0);
        for (at, &value) in row.iter().enumerate() {
            let is_best = key_for(op, value) == best;
            first = first.min(if is_best { at as u32 } else { u32::MAX });
            last = last.max(if is_best { at as u32 } else { 0 });
        }
        *y = if op.last { last } else { first }.into();
    }
}

/// Follows neighbouring lanes together, from the one numbered `lane` on.
#[simd]
fn across_rows<S: Simd, T: Ranked>(
    _simd: S,
    op: ArgMax,
    x: &[T],
    sizes: [usize; 3],
    mut y: &mut [i64],
) {
    const TOGETHER: usize = 256;
    let [size, inner, mut lane] = sizes;
    let (mut best, mut places) = ([T::Key::default(); TOGETHER], [0u32; TOGETHER]);
    while !y.is_empty() {
        let count = y.len().min(inner - lane % inner).min(TOGETHER);
        let start = lane / inner * size * inner + lane % inner;
        for at in 0..size {
            let row = &x[start + at * inner..][..count];
            for ((best, place), &value) in best.iter_mut().zip(&mut places).zip(row) {
                let key = key_for(op, value);
                let wins = (at == 0) | (key > *best) | op.last & (key == *best);
                (*best, *place) = if wins { (key, at as u32) } else { (*best, *place) };
            }
        }
        let (done, rest) = y.split_at_mut(count);
        done.iter_mut().zip(places).for_each(|(y, place)| *y = place.into());
        (y, lane) = (rest, lane + count);
    }
}

/// TopK on the last axis.
pub struct FindTopK {
    pub largest: bool,
}

impl FindTopK {
    fn find<T: Ranked>(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        let [size, count] = [inputs.shape(0), output.shape()].map(|shape| shape[shape.len() - 1]);
        let (x, largest, room) = (inputs.get::<T>(0), self.largest, (2 * count).max(64));
        output.fill_rows([count, size + 16 * count], |rows, y: &mut [i64]| {
            // The best come first, and of equal values the earliest.
            let mut kept: Vec<(Reverse<T::Key>, u32)> = Vec::with_capacity(room.min(size));
            for (row, y) in x[rows.start * size..].chunks_exact(size).zip(y.chunks_exact_mut(count))
            {
                // Once the list has been cut, few values beat its last one.
                let mut bar = None;
                for (at, &value) in row.iter().enumerate() {
                    let key = if largest { value.key() } else { !value.key() };
                    if bar.is_none_or(|bar| key > bar) {
                        kept.push((Reverse(key), at as u32));
                        if kept.len() == room {
                            bar = Some(kept.select_nth_unstable(count - 1).1.0.0);
                            kept.truncate(count);
                        }
                    }
                }
                kept.select_nth_unstable(count - 1);
                kept[..count].sort_unstable();
                y.iter_mut().zip(kept.drain(..)).for_each(|(y, (_, at))| *y = at.into());
            }
            Ok(())
        })
    }
}

impl DenseOp for FindTopK {
    fn run(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        match inputs.dtype(0) {
            DType::F32 => self.find::<f32>(inputs, output),
            DType::F64 => self.find::<f64>(inputs, output),
            _ => self.find::<i64>(inputs, output),
        }
    }
}
