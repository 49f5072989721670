//! Constants, shapes and data movement.

use fewmul_ir::{
    Tensor,
    ops::{Expand, Pad, Reduce, ReduceAxes, Shape, Shuffle, Slice, Split, Statistic},
};

use super::{Added, Translation};
use crate::{attributes, error::Refusal, modes::PAD_EDGES, tensor};

fn stored_value(t: &mut Translation) -> Result<Option<Tensor>, Refusal> {
    t.attributes.tensor("value")?.map(|stored| tensor::weight(stored, t.external)).transpose()
}

/// The code of the element type of the attribute `value`, or 0 without one.
fn stored_type(t: &Translation) -> Result<i32, Refusal> {
    Ok(t.attributes.clone().tensor("value")?.map_or(0, |stored| stored.data_type))
}

pub fn constant(t: &mut Translation) -> Added {
    let code = stored_type(t)?;
    let value = stored_value(t)?
        .or(t.attributes.float("value_float")?.map(Tensor::scalar))
        .or(t.attributes.floats("value_floats")?.map(Tensor::vector))
        .or(t.attributes.int("value_int")?.map(Tensor::scalar))
        .or(t.attributes.ints("value_ints")?.map(Tensor::vector));
    t.attributes.finish()?;
    let id = t.graph.add_constant(attributes::required("value", value)?);
    t.notes.declare(id, code);
    Ok(id)
}

pub fn constant_of_shape(t: &mut Translation) -> Added {
    let code = stored_type(t)?;
    let value = stored_value(t)?.unwrap_or(Tensor::scalar(0f32)).reshape([]);
    let value = value.map_err(|_| Refusal::Invalid("'value' must be one element".to_owned()))?;
    let inputs = [t.graph.add_constant(value), t.input(0)?];
    let id = t.add(Expand, &inputs);
    t.notes.declare(id, code);
    Ok(id)
}

pub fn shape(a: &mut attributes::Attributes) -> Result<Shape, Refusal> {
    Ok(Shape { start: a.int("start")?.unwrap_or(0), end: a.int("end")?.unwrap_or(i64::MAX) })
}

pub fn size(t: &mut Translation) -> Added {
    let sizes = t.with(shape)?;
    let (statistic, default_axes) = (Statistic::Product, ReduceAxes::From(0));
    Ok(t.add(Reduce { statistic, keep_axes: false, default_axes }, &[sizes]))
}

pub fn pad(t: &mut Translation) -> Added {
    t.ints_as_input(1, "pads")?;
    let fill = t.attributes.float("value")?;
    t.set_input(2, fill.map(Tensor::scalar));
    t.fill_gaps(2);
    t.with(|a| a.choice("mode", &PAD_EDGES).map(Pad))
}

pub fn slice(t: &mut Translation) -> Added {
    for (i, name) in [(1, "starts"), (2, "ends"), (3, "axes")] {
        t.ints_as_input(i, name)?;
    }
    t.fill_gaps(3);
    t.plain(Slice)
}

pub fn split(t: &mut Translation) -> Added {
    let (axis, parts) = (t.attributes.int("axis")?.unwrap_or(0), t.output_count.max(1));
    if t.attributes.size("num_outputs")?.is_some_and(|count| count != parts) {
        let problem = format!("attribute 'num_outputs' is not {parts}, the number of outputs");
        return Err(Refusal::Invalid(problem));
    }
    t.ints_as_input(1, "split")?;
    t.further_outputs =
        (1..parts).map(|index| t.plain(Split { axis, index, parts })).collect::<Result<_, _>>()?;
    t.plain(Split { axis, index: 0, parts })
}

pub fn blocks(t: &mut Translation, to_space: bool) -> Added {
    let side = attributes::required("blocksize", t.attributes.size("blocksize")?)?;
    let adjacent = t.attributes.choice("mode", &[("DCR", false), ("CRD", true)])?;
    t.plain(Shuffle::Blocks { side, to_space, adjacent })
}
