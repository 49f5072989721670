//! Masks, selections and rearrangements that follow from positions.

use fewmul_ir::{
    DType, NodeId,
    ops::{
        Addressing, ArgMax, Binary, Cast, Edge, Expand, Gather, NonZero, Pad, Pick, Range, Reshape,
        Scatter, Statistic, Unique, Where,
    },
};

use super::{
    Added, Translation,
    build::{END, list, node, reshape},
};
use crate::error::Refusal;

/// For the matrices in the last two axes, compares each element's column with its row plus `k`.
fn diagonal(t: &mut Translation, comparison: Binary, x: NodeId, k: NodeId) -> NodeId {
    let is_matrix = node!(t, Binary::Greater, t.rank(x), 1);
    let sizes = t.sizes(x, -2, END);
    let sizes = t.checked(sizes, is_matrix, "the input must have at least two axes");
    let [rows, columns] =
        [0, 1].map(|axis| node!(t, Range, 0, node!(t, Gather(0), sizes, axis), 1));
    // Any diagonal beyond these is outside, and adding it could overflow.
    let k = node!(t, Binary::Max, node!(t, Binary::Min, k, 1 << 40), -(1 << 40));
    let rows = node!(t, Reshape::Unsqueeze, node!(t, Binary::Add, rows, k), [1]);
    node!(t, comparison, columns, rows)
}

pub fn triangle(t: &mut Translation) -> Added {
    let (x, k) = (t.input(0)?, t.optional(1).unwrap_or_else(|| t.scalar(0i64)));
    let is_upper = t.attributes.int("upper")? != Some(0);
    let keeps = if is_upper { Binary::GreaterOrEqual } else { Binary::LessOrEqual };
    let k = t.only(k);
    Ok(node!(t, Where, diagonal(t, keeps, x, k), x, 0.0))
}

pub fn eye_like(t: &mut Translation) -> Added {
    let (x, k) = (t.input(0)?, t.attributes.int("k")?.unwrap_or(0));
    let k = t.scalar(k);
    let eye = diagonal(t, Binary::Equal, x, k);
    Ok(match t.element_type("dtype")? {
        Some(dtype) => t.cast(eye, dtype),
        None => node!(t, Cast::Like, eye, x),
    })
}

pub fn one_hot(t: &mut Translation) -> Added {
    let axis = t.attributes.int("axis")?.unwrap_or(-1);
    let [indices, depth] = [t.input(0)?, t.input(1)?].map(|own| t.cast(own, DType::I64));
    let (indices, depth) = (node!(t, Reshape::Unsqueeze, indices, [axis]), t.only(depth));
    let from_end = node!(t, Binary::Add, indices, depth);
    let indices = node!(t, Where, node!(t, Binary::Less, indices, 0), from_end, indices);
    let classes = t.count_to(depth);
    let is_on = node!(t, Binary::Equal, indices, t.on_axis(classes, indices, axis));
    let values = t.input(2)?;
    Ok(node!(t, Where, is_on, node!(t, Gather(0), values, 1), node!(t, Gather(0), values, 0)))
}

pub fn hardmax(t: &mut Translation) -> Added {
    let (x, is_flattened) = (t.input(0)?, t.opset < 13);
    let axis = t.attributes.int("axis")?.unwrap_or(if is_flattened { 1 } else { -1 });
    let (rows, axis) =
        if is_flattened { (node!(t, Reshape::Flatten(axis), x), 1) } else { (x, axis) };
    let winner = node!(t, ArgMax { axis, keep_axis: true, largest: true, last: false }, rows);
    let is_winner = node!(t, Binary::Equal, winner, t.positions(rows, axis));
    Ok(reshape!(t, node!(t, Cast::Like, is_winner, x), t.sizes(x, 0, END)))
}

/// The first input and the attribute `axis`, or without that, the input's elements in one row.
fn sliced(t: &mut Translation) -> Result<(NodeId, i64), Refusal> {
    let x = t.input(0)?;
    Ok(t.attributes.int("axis")?.map_or_else(|| (reshape!(t, x, -1), 0), |axis| (x, axis)))
}

pub fn compress(t: &mut Translation) -> Added {
    let (x, axis) = sliced(t)?;
    let kept = node!(t, Reshape::Squeeze, node!(t, NonZero, t.input(1)?), [0]);
    Ok(node!(t, Gather(axis), x, kept))
}

pub fn unique(t: &mut Translation) -> Added {
    let ((x, axis), sorted) = (sliced(t)?, t.attributes.int("sorted")? != Some(0));
    let numbers = node!(t, Unique { axis, sorted }, x);
    let numbers_or_none = list!(t, numbers, -1);
    let count = node!(t, Binary::Add, t.total(Statistic::Max, numbers_or_none), 1);
    let (slices, ones) = (t.positions(numbers, 0), t.filled(numbers, 1));
    let [firsts, counts] = [(Statistic::Min, END, slices), (Statistic::Sum, 0, ones)].map(
        |(statistic, start, own)| {
            let scatter =
                Scatter { addressing: Addressing::Elements(0), reduction: Some(statistic) };
            node!(t, scatter, node!(t, Expand, start, count), numbers, own)
        },
    );
    t.further_outputs = vec![firsts, numbers, counts];
    Ok(node!(t, Gather(axis), x, firsts))
}

pub fn reverse_sequence(t: &mut Translation) -> Added {
    let batch = t.attributes.int("batch_axis")?.unwrap_or(1);
    let time = t.attributes.int("time_axis")?.unwrap_or(0);
    if !matches!((batch, time), (0, 1) | (1, 0)) {
        return Err(Refusal::Invalid(
            "the batch and the time must be the first two axes".to_owned(),
        ));
    }
    let (x, lengths) = (t.input(0)?, t.input(1)?);
    let above = node!(t, Binary::GreaterOrEqual, lengths, 0);
    let fits =
        node!(t, Binary::And, above, node!(t, Binary::LessOrEqual, lengths, t.size(x, time)));
    let lengths = t.checked(lengths, fits, "each length must be from 0 to the number of steps");
    let (steps, lengths) = (t.positions(x, time), t.on_axis(lengths, x, batch));
    let mirrored = node!(t, Binary::Sub, node!(t, Binary::Sub, lengths, 1), steps);
    let sources = node!(t, Where, node!(t, Binary::Less, steps, lengths), mirrored, steps);
    Ok(node!(t, Pick(Addressing::Elements(time)), x, node!(t, Expand, sources, t.sizes(x, 0, END))))
}

pub fn tensor_scatter(t: &mut Translation) -> Added {
    let (cache, update, axis) = (t.input(0)?, t.input(1)?, t.attributes.int("axis")?.unwrap_or(-2));
    let mut places = t.positions(update, axis);
    if let Some(starts) = t.optional(2) {
        places = node!(t, Binary::Add, places, t.on_axis(starts, update, 0));
    }
    if t.attributes.choice("mode", &[("linear", false), ("circular", true)])? {
        places = node!(t, Binary::Mod, places, t.size(cache, axis));
    }
    let scatter = Scatter { addressing: Addressing::Elements(axis), reduction: None };
    Ok(node!(t, scatter, cache, node!(t, Expand, places, t.sizes(update, 0, END)), update))
}

pub fn center_crop_pad(t: &mut Translation) -> Added {
    let (x, wanted) = (t.input(0)?, t.input(1)?);
    let (shape, rank) = (t.sizes(x, 0, END), t.rank(x));
    let axes = match t.attributes.ints("axes")? {
        Some(axes) => t.integers(&axes),
        None => t.count_to(rank),
    };
    let growth =
        node!(t, Binary::Sub, t.cast(wanted, DType::I64), node!(t, Gather(0), shape, axes));
    let before = node!(t, Binary::Div, growth, 2);
    let amounts = list!(t, before, node!(t, Binary::Sub, growth, before));
    Ok(node!(t, Pad(Edge::Constant), x, amounts, [], axes))
}
