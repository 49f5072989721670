//! Statistics over windows and over whole axes.

use std::ops::RangeInclusive;

use super::{Axis, Operands, Operator, Window, elementwise::maximum, window::tap_offsets};
use crate::{DType, Fault, Tensor, Type, error::require, index};

/// What a group of values is reduced to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Statistic {
    /// The largest, or NaN if there is one.
    Max,
    /// The mean.
    Mean,
}

impl Statistic {
    fn start(self) -> f64 {
        if self == Self::Max { f64::NEG_INFINITY } else { 0.0 }
    }

    fn include(self, total: f64, value: f32) -> f64 {
        if self == Self::Max { maximum(total, value.into()) } else { total + f64::from(value) }
    }

    fn finish(self, total: f64, count: usize) -> f32 {
        (if self == Self::Max { total } else { total / count as f64 }) as f32
    }
}

/// A statistic of each window of each channel of `[N, C, ...]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    /// The statistic.
    pub statistic: Statistic,
    /// The taps on each spatial axis.
    pub kernel: Vec<usize>,
    /// How the kernel slides.
    pub window: Window,
    /// Whether a last window may hang over the padded edge.
    pub ceil: bool,
    /// Whether a mean counts the declared padding as zeros. An overhang never counts.
    pub count_padding: bool,
}

impl Pool {
    /// The geometry of each spatial axis.
    pub fn axes(&self, inputs: Operands) -> Result<Vec<Axis>, Fault> {
        let x = inputs.shape(0);
        require!(x.len() > 2, Shape, "an input of shape {x:?} has no spatial axes");
        Type::new(DType::F32, self.kernel.clone())?;
        self.window.slide(&x[2..], &self.kernel, self.ceil)
    }
}

impl Operator for Pool {
    fn name(&self) -> &'static str {
        if self.statistic == Statistic::Max { "MaxPool" } else { "AveragePool" }
    }

    fn arity(&self) -> RangeInclusive<usize> {
        1..=1
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_all(DType::F32)?;
        let sizes: Vec<_> = self.axes(inputs)?.iter().map(|axis| axis.windows).collect();
        Type::new(DType::F32, [&inputs.shape(0)[..2], &sizes].concat())
    }

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        let (axes, x) = (self.axes(inputs)?, inputs.values::<f32>(0)?);
        let plane: usize = inputs.shape(0)[2..].iter().product();
        let statistic = self.statistic;
        let y = index::map_indices(shape, |at| {
            let (x, window) = (&x[(at[0] * shape[1] + at[1]) * plane..], &at[2..]);
            let taps = tap_offsets(&axes, window).into_iter().flatten();
            let total = taps.fold(statistic.start(), |total, tap| statistic.include(total, x[tap]));
            let counts =
                axes.iter().zip(window).map(|(a, &w)| a.counted_taps(w, self.count_padding));
            statistic.finish(total, counts.product())
        });
        Tensor::new(shape, y)
    }
}

/// The axes that a [`Reduce`] covers when its second operand lists none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReduceAxes {
    /// Every axis.
    All,
    /// No axis.
    None,
    /// Every axis after the batch and the channels.
    Spatial,
}

/// A statistic over the axes that an optional second operand lists.
#[derive(Clone, Debug, PartialEq)]
pub struct Reduce {
    /// The statistic.
    pub statistic: Statistic,
    /// Whether reduced axes stay, with size 1.
    pub keep_axes: bool,
    /// What to reduce when no axes are listed.
    pub default_axes: ReduceAxes,
}

impl Reduce {
    /// For each axis of the input, whether it is reduced.
    pub fn reduced(&self, inputs: Operands) -> Result<Vec<bool>, Fault> {
        let rank = inputs.shape(0).len();
        let listed = if inputs.has(1) { index::axes(&inputs.integers(1)?, rank)? } else { vec![] };
        let is_reduced = |axis| match self.default_axes {
            _ if !listed.is_empty() => listed.contains(&axis),
            ReduceAxes::All => true,
            ReduceAxes::None => false,
            ReduceAxes::Spatial => axis >= 2,
        };
        Ok((0..rank).map(is_reduced).collect())
    }

    fn shape(&self, inputs: Operands, keep_axes: bool) -> Result<Vec<usize>, Fault> {
        let axes = inputs.shape(0).iter().zip(self.reduced(inputs)?);
        Ok(axes
            .filter_map(|(&n, gone)| if gone { keep_axes.then_some(1) } else { Some(n) })
            .collect())
    }
}

impl Operator for Reduce {
    fn name(&self) -> &'static str {
        if self.statistic == Statistic::Max { "ReduceMax" } else { "ReduceMean" }
    }

    fn arity(&self) -> RangeInclusive<usize> {
        1..=2
    }

    fn shape_depends_on(&self, i: usize) -> bool {
        i == 1
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect(0, DType::F32)?;
        Type::new(DType::F32, self.shape(inputs, self.keep_axes)?)
    }

    fn evaluate(&self, inputs: Operands, shape: &[usize]) -> Result<Tensor, Fault> {
        let (kept, x) = (self.shape(inputs, true)?, inputs.values::<f32>(0)?);
        let mut totals = vec![self.statistic.start(); kept.iter().product()];
        let targets = index::map_indices(inputs.shape(0), |at| index::offset(&kept, at));
        for (target, &value) in targets.into_iter().zip(x) {
            totals[target] = self.statistic.include(totals[target], value);
        }
        let finish = |&total: &f64| self.statistic.finish(total, x.len() / totals.len());
        Tensor::new(shape, totals.iter().map(finish).collect())
    }
}
