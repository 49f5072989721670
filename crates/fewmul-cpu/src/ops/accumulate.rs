//! Running sums, and the reductions that have no vector kernel. Both work in int64 or float64.

use fewmul_ir::{
    Fault,
    ops::{CumSum, Statistic},
};

use super::{
    dense::{DenseOp, Inputs, Output},
    wide::{Lane, larger, smaller},
};

/// What is accumulated.
#[derive(Clone, Copy)]
pub enum Accumulation {
    /// Along the middle axis of `[outer, size, inner]`.
    Running(CumSum),
    /// Of each row.
    Total(Statistic),
}

impl Accumulation {
    fn run_in<T: Lane>(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        let (x, shape) = (inputs.get::<T>(0), inputs.shape(0));
        match *self {
            Self::Total(statistic) => {
                let (size, is_float) = (shape[shape.len() - 1], inputs.dtype(0).is_float());
                output.fill_rows([1, size], |rows, y: &mut [T]| {
                    let rows = x[rows.start * size..].chunks_exact(size);
                    y.iter_mut()
                        .zip(rows)
                        .for_each(|(y, row)| *y = Self::total(statistic, row, is_float));
                    Ok(())
                })
            }
            Self::Running(op) => {
                let (inner, block) = (shape[2], shape[1] * shape[2]);
                output.fill_rows([block; 2], |blocks, y: &mut [T]| {
                    let blocks = x[blocks.start * block..].chunks_exact(block);
                    y.chunks_exact_mut(block)
                        .zip(blocks)
                        .for_each(|(y, x)| run_along(op, inner, x, y));
                    Ok(())
                })
            }
        }
    }

    fn total<T: Lane>(statistic: Statistic, row: &[T], is_float: bool) -> T {
        let rest = row[1..].iter().copied();
        match statistic {
            Statistic::Max => rest.fold(row[0], larger),
            Statistic::Min => rest.fold(row[0], smaller),
            Statistic::Product => rest.fold(row[0], T::times),
            Statistic::Sum => rest.fold(row[0], T::plus),
            Statistic::Mean => match rest.fold(row[0], T::plus) {
                sum if is_float => T::of_float(sum.float() / row.len() as f64),
                sum => T::of_integer(sum.integer() / row.len() as i64),
            },
            Statistic::LogSumExp => {
                let peak = rest.fold(row[0], larger).float();
                let sum: f64 = row.iter().map(|own| (own.float() - peak).exp()).sum();
                T::of_float(if peak.is_finite() { peak + sum.ln() } else { peak })
            }
        }
    }
}

impl DenseOp for Accumulation {
    fn run(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        if inputs.dtype(0).is_float() {
            self.run_in::<f64>(inputs, output)
        } else {
            self.run_in::<i64>(inputs, output)
        }
    }
}

/// Each element of `y` follows from the one that lies `inner` before it, or after it in reverse.
fn run_along<T: Lane>(op: CumSum, inner: usize, x: &[T], y: &mut [T]) {
    let place = |i: usize| if op.reverse { x.len() - 1 - i } else { i };
    let neutral = T::of_integer(op.product.into());
    for i in 0..x.len() {
        let before = i.checked_sub(inner).map(place);
        let term = if op.exclusive { before.map_or(neutral, |at| x[at]) } else { x[place(i)] };
        let total = before.map_or(neutral, |at| y[at]);
        y[place(i)] = if op.product { total.times(term) } else { total.plus(term) };
    }
}
