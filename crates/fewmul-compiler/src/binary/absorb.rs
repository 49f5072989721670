//! Lets a threshold take in the normalisation before it, and move in front of a max pooling.
//!
//! The new bounds are found by bisection on the reference's own arithmetic, so no value changes sides.

use std::collections::HashMap;

use fewmul_ir::{
    Node, NodeId, Op, TypedGraph,
    ops::{Threshold, ThresholdBounds},
};

use super::{ChannelFunction, Function, is_max_pool, threshold_node};

/// For each threshold, the chain of nodes that takes its place.
pub fn all(graph: &TypedGraph) -> HashMap<NodeId, Vec<Node>> {
    let uses = graph.use_counts();
    let chain = |(id, node): (NodeId, &Node)| {
        let Op::Threshold(threshold) = &node.op else { return None };
        let (outer, names, source) =
            absorb(graph, &uses, threshold.clone(), node.names.clone(), node.inputs[0]);
        let crossed = cross_pooling(graph, &uses, &outer, &names, source);
        Some((id, crossed.unwrap_or_else(|| vec![threshold_node(outer, names, source)])))
    };
    graph.operations().filter_map(chain).collect()
}

/// Takes in the nodes before `source` that are monotonic, and that nothing else needs.
fn absorb(
    graph: &TypedGraph,
    uses: &[usize],
    mut threshold: Threshold,
    mut names: Vec<String>,
    mut source: NodeId,
) -> (Threshold, Vec<String>, NodeId) {
    const MOST_ABSORBED: usize = 16;
    for _ in 0..MOST_ABSORBED {
        let is_private = uses[source.index()] == 1;
        let before = ChannelFunction::of(graph, source, threshold.axis).filter(|_| is_private);
        let Some(before) = before else { break };
        let pairs = threshold.bounds.iter().zip(before.functions);
        let bounds = pairs.map(|(&bounds, function)| through(bounds, function)).collect();
        let Some(bounds) = bounds else { break };
        names.splice(..0, graph[source].names.iter().cloned());
        (threshold.bounds, source) = (bounds, before.source);
    }
    (threshold, names, source)
}

/// A threshold that rises commutes with a maximum, so the pooling can be done on bits. Channels that
/// fall are flipped after it.
fn cross_pooling(
    graph: &TypedGraph,
    uses: &[usize],
    outer: &Threshold,
    names: &[String],
    pool: NodeId,
) -> Option<Vec<Node>> {
    if outer.axis != 1 || uses[pool.index()] > 1 || !is_max_pool(graph, pool) {
        return None;
    }
    let with = |bounds: fn(&ThresholdBounds) -> ThresholdBounds| Threshold {
        bounds: outer.bounds.iter().map(bounds).collect(),
        ..outer.clone()
    };
    let rising = with(|&bounds| ThresholdBounds { is_flipped: false, ..bounds });
    let (inner, names, source) = absorb(graph, uses, rising, names.to_vec(), graph[pool].inputs[0]);
    let mut chain = vec![threshold_node(inner, names, source), graph[pool].clone()];
    if outer.bounds.iter().any(|own| own.is_flipped) {
        let flip = with(|bounds| ThresholdBounds {
            is_flipped: bounds.is_flipped,
            ..ThresholdBounds::SIGN
        });
        chain.push(threshold_node(flip, graph[pool].names.clone(), pool));
    }
    Some(chain)
}

/// The bounds that give on `x` what `bounds` gives on `function(x)`.
fn through(bounds: ThresholdBounds, function: Function) -> Option<ThresholdBounds> {
    let is_rising = function.is_rising()?;
    let [low, high] =
        [bounds.low, bounds.high].map(|bound| least(|x| (function.apply(x) >= bound) == is_rising));
    Some(match is_rising {
        true => ThresholdBounds { low, high, ..bounds },
        false => ThresholdBounds { low: high, high: low, is_flipped: !bounds.is_flipped },
    })
}

/// The least float that passes a test which all greater ones pass too, or NaN if none does.
fn least(passes: impl Fn(f32) -> bool) -> f32 {
    let float = |rank: i64| f32::from_bits(rank.unsigned_abs() as u32).copysign(rank as f32);
    if passes(f32::MIN) {
        return f32::NEG_INFINITY;
    }
    if !passes(f32::MAX) {
        return f32::NAN;
    }
    let mut above = i64::from(f32::MAX.to_bits());
    let mut below = -above;
    while above - below > 1 {
        let middle = (above + below) / 2;
        *if passes(float(middle)) { &mut above } else { &mut below } = middle;
    }
    float(above)
}
