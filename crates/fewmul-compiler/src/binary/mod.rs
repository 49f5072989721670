//! Binary layers, in a form that any back end can run on bits.
//!
//! Planning turns each pattern that takes a sign before a layer into a [`Threshold`], which takes in the
//! normalisation before it. A layer is then binary if its operand has [`Signs`] and its weights have
//! [magnitudes](fewmul_ir::Tensor::magnitudes). [`on_products`] gives its bounds on the integer sums.

mod absorb;
mod channel;
mod layer;
mod pass;
mod pattern;

use fewmul_ir::{
    Node, NodeId, Op, TypedGraph,
    ops::{Axis, Edge, Pad, Statistic, Threshold, ThresholdBounds},
};

pub(crate) use self::pass::recognise;
pub use self::{
    channel::{ChannelFunction, Function},
    layer::{BinaryLayer, as_feature_map, is_on_bits, on_flattened, parity, windows},
};

/// The most nodes that one question looks at, which keeps planning linear.
const MOST_VISITS: usize = 256;

/// What is known of a tensor whose values are signs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Signs {
    /// Each value is this number, its negative, or perhaps 0.
    pub magnitude: f32,
    /// Whether a 0 may occur.
    pub has_zeros: bool,
}

impl Signs {
    /// `None` unless `id` comes from thresholds, through nodes that only move or select values.
    pub fn of(graph: &TypedGraph, id: NodeId) -> Option<Self> {
        let (mut pending, mut magnitude, mut has_zeros) = (vec![id], None, false);
        let mut meet = |value: f32| (*magnitude.get_or_insert(value) == value).then_some(());
        for _ in 0..MOST_VISITS {
            let Some(id) = pending.pop() else { break };
            match (&graph[id].op, pad_value(graph, id)) {
                (Op::Threshold(threshold), _) => {
                    meet(threshold.magnitude)?;
                    has_zeros |= threshold.bounds.iter().any(|bounds| bounds.has_zero());
                    continue;
                }
                (_, Some(0.0)) => has_zeros = true,
                (_, Some(value)) => meet(value.abs())?,
                _ => {}
            }
            pending.extend(carried(graph, id)?);
        }
        pending.is_empty().then_some(Self { magnitude: magnitude?, has_zeros })
    }
}

/// The constant that `id` pads with, if it is such a node and that is known.
pub fn pad_value(graph: &TypedGraph, id: NodeId) -> Option<f32> {
    let node = Some(&graph[id]).filter(|node| node.op == Op::Pad(Pad(Edge::Constant)))?;
    match node.inputs.get(2).filter(|&&fill| graph.ty(fill).elements() > 0) {
        Some(&fill) => graph.constant(fill)?.values().ok()?.first().copied(),
        None => Some(0.0),
    }
}

/// Whether `id` takes maxima, of windows that all hold a value.
fn is_max_pool(graph: &TypedGraph, id: NodeId) -> bool {
    let Op::Pool(pool) = &graph[id].op else { return false };
    let axes = graph.with_operands(&graph[id], |inputs| pool.axes(inputs)).unwrap_or_default();
    pool.statistic == Statistic::Max && !axes.iter().any(Axis::has_empty_window)
}

/// The operands whose values `id` passes on, if it makes no new ones besides a known padding.
fn carried(graph: &TypedGraph, id: NodeId) -> Option<&[NodeId]> {
    let carries = match graph[id].op {
        Op::Concat(_) => return Some(&graph[id].inputs),
        Op::Pad(Pad(Edge::Constant)) => pad_value(graph, id).is_some(),
        Op::Pad(_) | Op::Reshape(_) | Op::Shuffle(_) => true,
        Op::Slice(_) | Op::Split(_) | Op::Transpose(_) => true,
        _ => is_max_pool(graph, id),
    };
    carries.then(|| &graph[id].inputs[..1])
}

/// The bounds on integer sums of up to `depth` signs that give what `bounds` gives on `sum * scale + bias`.
///
/// If all the sums have one `parity`, the bounds are those that such a sum can meet, which may show that
/// none gives 0. `scale` is not negative.
pub fn on_products(
    bounds: ThresholdBounds,
    [scale, bias]: [f64; 2],
    depth: usize,
    parity: Option<usize>,
) -> ThresholdBounds {
    let first = |bound: f32| {
        let (mut below, mut above) = (-(depth as i64) - 1, depth as i64 + 1);
        while above - below > 1 {
            let middle = (above + below).div_euclid(2);
            *if (middle as f64 * scale + bias) as f32 >= bound { &mut above } else { &mut below } =
                middle;
        }
        (above + parity.map_or(0, |parity| (above ^ parity as i64) & 1)) as f32
    };
    ThresholdBounds { low: first(bounds.low), high: first(bounds.high), ..bounds }
}

fn threshold_node(threshold: Threshold, names: Vec<String>, source: NodeId) -> Node {
    Node { names, op: threshold.into(), inputs: vec![source] }
}
