//! The losses of classifiers.

use fewmul_ir::{
    DType, NodeId,
    ops::{
        Activation, Addressing, Binary, Expand, Gather, Pick, Reduce, ReduceAxes, Reshape, Softmax,
        Statistic, Where,
    },
};

use super::{
    Added, Translation,
    build::{END, node},
};

pub fn cross_entropy(t: &mut Translation) -> Added {
    let logs = node!(t, Softmax { axis: 1, through_last: false, log: true }, t.input(0)?);
    t.further_outputs.push(logs);
    negative_log_likelihood(t, logs)
}

pub fn negative_log_likelihood(t: &mut Translation, logs: NodeId) -> Added {
    let mut labels = t.cast(t.input(1)?, DType::I64);
    let is_ignored =
        t.attributes.int("ignore_index")?.map(|own| node!(t, Binary::Equal, labels, own));
    let counted =
        |t: &mut Translation, x: NodeId| is_ignored.map_or(x, |own| node!(t, Where, own, 0.0, x));
    labels = counted(t, labels);
    let picked =
        node!(t, Pick(Addressing::Elements(1)), logs, node!(t, Reshape::Unsqueeze, labels, [1]));
    let weights = match t.optional(2) {
        Some(weights) => node!(t, Gather(0), weights, labels),
        None => node!(t, Expand, t.number(1.0, logs), t.sizes(labels, 0, END)),
    };
    let surprise = node!(t, Activation::Neg, node!(t, Reshape::Squeeze, picked, [1]));
    let losses = node!(t, Binary::Mul, surprise, weights);
    let [losses, weights] = [losses, weights].map(|own| counted(t, own));

    let sum =
        Reduce { statistic: Statistic::Sum, keep_axes: false, default_axes: ReduceAxes::From(0) };
    let reductions =
        [("mean", Some(Statistic::Mean)), ("sum", Some(Statistic::Sum)), ("none", None)];
    Ok(match t.attributes.choice("reduction", &reductions)? {
        None => losses,
        Some(Statistic::Sum) => node!(t, sum, losses),
        Some(_) => node!(t, Binary::Div, node!(t, sum.clone(), losses), node!(t, sum, weights)),
    })
}
