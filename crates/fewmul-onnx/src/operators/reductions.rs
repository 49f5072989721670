//! Operators that work along whole axes.

use fewmul_ir::{
    Op,
    ops::{Activation, ArgMax, Binary, CumSum, Reduce, ReduceAxes, Softmax, Statistic},
};

use super::{Added, Translation};
use crate::{attributes::Attributes, error::Refusal};

pub fn global(statistic: Statistic) -> Reduce {
    Reduce { statistic, keep_axes: true, default_axes: ReduceAxes::From(2) }
}

pub fn global_lp_pool(t: &mut Translation) -> Added {
    norm(t, global(Statistic::Sum).into())
}

/// The p-norm of whatever `sum` adds up.
pub fn norm(t: &mut Translation, sum: Op) -> Added {
    let p = t.attributes.int("p")?.unwrap_or(2) as f64;
    let magnitude = t.add(Activation::Abs, &[t.input(0)?]);
    let power = t.with_scalar(Binary::Pow, magnitude, p as f32);
    let total = t.add(sum, &[power]);
    Ok(t.with_scalar(Binary::Pow, total, p.recip() as f32))
}

pub fn reduce(t: &mut Translation, statistic: Statistic) -> Added {
    let keep_axes = t.attributes.int("keepdims")? != Some(0);
    let none = t.attributes.flag("noop_with_empty_axes")?;
    let default_axes = if none { ReduceAxes::None } else { ReduceAxes::From(0) };
    t.with_axes(Reduce { statistic, keep_axes, default_axes })
}

/// A sum with a function before it and after it.
pub fn sum_between(
    t: &mut Translation,
    before: Option<Activation>,
    after: Option<Activation>,
) -> Added {
    let x = t.input(0)?;
    t.inputs[0] = Some(before.map_or(x, |function| t.add(function, &[x])));
    let sum = reduce(t, Statistic::Sum)?;
    Ok(after.map_or(sum, |function| t.add(function, &[sum])))
}

pub fn cumulative(a: &mut Attributes, product: bool) -> Result<CumSum, Refusal> {
    Ok(CumSum { exclusive: a.flag("exclusive")?, reverse: a.flag("reverse")?, product })
}

pub fn arg_max(t: &mut Translation, largest: bool) -> Added {
    let axis = t.attributes.int("axis")?.unwrap_or(0);
    let keep_axis = t.attributes.int("keepdims")? != Some(0);
    t.with(|a| Ok(ArgMax { axis, keep_axis, largest, last: a.flag("select_last_index")? }))
}

pub fn softmax(t: &mut Translation, log: bool) -> Added {
    let through_last = t.opset < 13;
    let default = if through_last { 1 } else { -1 };
    t.with(|a| Ok(Softmax { axis: a.int("axis")?.unwrap_or(default), through_last, log }))
}
