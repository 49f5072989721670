//! Reads and writes at the positions that an int64 tensor lists.

use std::ops::Range;

use bytemuck::Pod;
use fewmul_ir::{
    DType, Fault,
    index::{self, position},
    interrupt,
    ops::{Addressing, Scatter, Statistic},
};

use super::{
    dense::{DenseOp, Inputs, Output},
    wide::{larger, smaller},
};

/// Evaluates an expression with `T` standing for an unsigned integer of so many bytes.
macro_rules! with_width {
    ($bytes:expr, $T:ident => $body:expr) => {
        match $bytes {
            1 => {
                type $T = u8;
                $body
            }
            4 => {
                type $T = u32;
                $body
            }
            _ => {
                type $T = u64;
                $body
            }
        }
    };
}

/// Copies a run. A call of `memcpy` for one element would take several times as long as that does.
#[inline]
fn copy_run<T: Copy>(to: &mut [T], from: &[T]) {
    if let [only] = to { *only = from[0] } else { to.copy_from_slice(&from[..to.len()]) }
}

/// Gather on the middle axis of `[outer, size, inner]`.
pub struct GatherRows;

impl DenseOp for GatherRows {
    fn run(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        let (&[_, size, inner], indices) = (inputs.shape(0), inputs.get::<i64>(1)) else {
            unreachable!("the operand has three axes")
        };
        // With the ends in range, all are.
        for end in [indices.iter().min(), indices.iter().max()].into_iter().flatten() {
            position(*end, size)?;
        }
        let start = |at: i64| (if at < 0 { at + size as i64 } else { at }) as usize * inner;
        with_width!(inputs.dtype(0).bytes(), T => {
            let x = inputs.get::<T>(0);
            output.fill_rows([inner, inner + 1], |rows, mut y: &mut [T]| {
                let mut listed = &indices[rows.start % indices.len()..];
                for x in x[rows.start / indices.len() * size * inner..].chunks_exact(size * inner) {
                    let Some(own) = y.split_off_mut(..y.len().min(listed.len() * inner)).filter(|own| !own.is_empty()) else {
                        break;
                    };
                    match inner {
                        1 => own.iter_mut().zip(listed).for_each(|(y, &at)| *y = x[start(at)]),
                        _ => own.chunks_exact_mut(inner).zip(listed).for_each(|(y, &at)| copy_run(y, &x[start(at)..])),
                    }
                    listed = indices;
                }
                Ok(())
            })
        })
    }
}

/// Where the runs of elements lie that the second operand addresses in the first.
struct Addresses<'a> {
    addressing: Addressing,
    shape: &'a [usize],
    strides: Vec<usize>,
    indices: &'a [i64],
    index_shape: &'a [usize],
    /// The elements in a run.
    run: usize,
}

impl<'a> Addresses<'a> {
    fn new(addressing: Addressing, shape: &'a [usize], inputs: Inputs<'a>) -> Self {
        let index_shape = inputs.shape(1);
        let run = match addressing {
            Addressing::Elements(_) => 1,
            Addressing::Tuples(shared) => {
                shape[shared + index_shape[index_shape.len() - 1]..].iter().product()
            }
        };
        Self {
            addressing,
            shape,
            strides: index::strides(shape),
            indices: inputs.get(1),
            index_shape,
            run,
        }
    }

    /// Calls `visit` with the offset of each of these runs, in order.
    #[inline]
    fn visit(&self, runs: Range<usize>, mut visit: impl FnMut(usize)) -> Result<(), Fault> {
        let Self { shape, ref strides, indices, index_shape, .. } = *self;
        let last = index_shape.len() - 1;
        let width = index_shape[last];
        match self.addressing {
            Addressing::Elements(axis) => {
                let axis = index::axis(axis, shape.len())?;
                let (size, stride, step) = (shape[axis], strides[axis], usize::from(axis != last));
                for row in runs.start / width..runs.end.div_ceil(width) {
                    let (mut base, mut rest) = (0, row);
                    for other in (0..last).rev() {
                        base += if other == axis {
                            0
                        } else {
                            rest % index_shape[other] * strides[other]
                        };
                        rest /= index_shape[other];
                    }
                    let own = runs.start.max(row * width)..runs.end.min((row + 1) * width);
                    for (column, &at) in (own.start - row * width..).zip(&indices[own]) {
                        visit(base + column * step + position(at, size)? * stride);
                    }
                }
            }
            Addressing::Tuples(shared) => {
                let tuples: usize = index_shape[shared..last].iter().product();
                let batch_stride: usize = shape[shared..].iter().product();
                for tuple in runs {
                    let mut offset = if shared == 0 { 0 } else { tuple / tuples * batch_stride };
                    for (axis, &at) in (shared..).zip(&indices[tuple * width..][..width]) {
                        offset += position(at, shape[axis])? * strides[axis];
                    }
                    visit(offset);
                }
            }
        }
        Ok(())
    }
}

/// GatherElements or GatherND.
pub struct PickRuns(pub Addressing);

impl DenseOp for PickRuns {
    fn run(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        let addresses = Addresses::new(self.0, inputs.shape(0), inputs);
        with_width!(inputs.dtype(0).bytes(), T => {
            let x = inputs.get::<T>(0);
            output.fill_rows([addresses.run, addresses.run + 4], |runs, y: &mut [T]| {
                let mut targets = y.chunks_exact_mut(addresses.run);
                addresses.visit(runs, |at| targets.next().into_iter().for_each(|y| copy_run(y, &x[at..])))
            })
        })
    }
}

/// ScatterElements or ScatterND, into a result that holds the data already. The operands are the updates
/// and the indices. Updates may meet, so one thread applies them in order.
pub struct ScatterRuns(pub Scatter);

impl ScatterRuns {
    fn apply<T: Pod>(
        &self,
        inputs: Inputs,
        output: Output,
        update: impl Fn(&mut [T], &[T]),
    ) -> Result<(), Fault> {
        /// The runs between two looks at whether the caller has asked to stop.
        const STRETCH: usize = 1 << 12;
        let addresses = Addresses::new(self.0.addressing, output.shape(), inputs);
        let (y, run) = (output.whole::<T>(), addresses.run);
        let stretches = inputs.get::<T>(0).chunks(STRETCH * run).zip((0..).step_by(STRETCH));
        for (updates, first) in stretches.take_while(|_| !interrupt::requested()) {
            let mut sources = updates.chunks_exact(run);
            addresses.visit(first..first + sources.len(), |at| {
                sources.next().into_iter().for_each(|source| update(&mut y[at..][..run], source));
            })?;
        }
        Ok(())
    }

    fn reduce<T: Pod + PartialOrd>(
        &self,
        inputs: Inputs,
        output: Output,
        plus: impl Fn(T, T) -> T,
        times: impl Fn(T, T) -> T,
    ) -> Result<(), Fault> {
        self.apply(inputs, output, |y: &mut [T], updates| {
            let pairs = y.iter_mut().zip(updates);
            match self.0.reduction {
                Some(Statistic::Max) => pairs.for_each(|(y, &own)| *y = larger(*y, own)),
                Some(Statistic::Min) => pairs.for_each(|(y, &own)| *y = smaller(*y, own)),
                Some(Statistic::Product) => pairs.for_each(|(y, &own)| *y = times(*y, own)),
                _ => pairs.for_each(|(y, &own)| *y = plus(*y, own)),
            }
        })
    }
}

impl DenseOp for ScatterRuns {
    fn run(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        match self.0.reduction.map(|_| inputs.dtype(0)) {
            None => {
                with_width!(inputs.dtype(0).bytes(), T => self.apply::<T>(inputs, output, copy_run))
            }
            Some(DType::I32) => self.reduce(inputs, output, i32::wrapping_add, i32::wrapping_mul),
            Some(DType::I64) => self.reduce(inputs, output, i64::wrapping_add, i64::wrapping_mul),
            Some(DType::F64) => self.reduce(inputs, output, |a: f64, b| a + b, |a, b| a * b),
            Some(_) => self.reduce(inputs, output, |a: f32, b| a + b, |a, b| a * b),
        }
    }
}
