//! What every back end with strided views has to work out when it lowers a node.

mod homes;

use fewmul_ir::{
    NodeId, Op, Tensor, TypedGraph,
    ops::{Axis, Coordinates, Edge, Sampling, Span, Statistic},
};

pub use self::homes::{Homes, concatenated_parts, house_concatenated};
use crate::view::View;

/// Why a node's attributes can be unwrapped.
pub const CHECKED: &str = "shape inference and the back end have accepted the node";

/// Whether each node of a chain works on the previous one's result, element for element.
pub fn is_one_pass(graph: &TypedGraph, nodes: &[NodeId]) -> bool {
    nodes.array_windows().all(|&[previous, id]| {
        let operands = &graph[id].inputs;
        let is_data = matches!(graph[id].op, Op::Binary(_)) || operands[0] == previous;
        // Only the running value is at hand, and only once.
        let inner_operands = operands.iter().filter(|operand| nodes.contains(operand)).count();
        is_data && inner_operands == 1 && graph.shape(id) == graph.shape(previous)
    })
}

/// Whether a node takes the maximum of each 2×2 block of a map.
pub fn halves_by_maximum(graph: &TypedGraph, id: NodeId) -> bool {
    let Op::Pool(pool) = &graph[id].op else { return false };
    let halves = |a: &Axis| {
        (a.kernel, a.stride, a.dilation, a.pads, a.windows) == (2, 2, 1, [0; 2], a.size / 2)
    };
    let axes = graph.with_operands(&graph[id], |inputs| pool.axes(inputs)).expect(CHECKED);
    pool.statistic == Statistic::Max && axes.len() == 2 && axes.iter().all(halves)
}

/// The factors and the offsets of a batch norm with constant statistics, ready to broadcast.
pub fn batch_norm_operands(graph: &TypedGraph, id: NodeId) -> [Tensor; 2] {
    let Op::BatchNorm(norm) = &graph[id].op else { unreachable!("not a batch norm") };
    let get = |i: usize| graph.constant(graph[id].inputs[i]).and_then(|t| t.values().ok());
    let affine = norm.affine([1, 2, 3, 4].map(|i| get(i).expect(CHECKED)));
    let (factors, offsets) = affine.into_iter().map(|(a, b)| (a as f32, b as f32)).unzip();
    let mut per_channel = vec![1; graph.shape(id).len() - 1];
    per_channel[0] = graph.shape(id)[1];
    [factors, offsets].map(|values| Tensor::new::<f32>(&*per_channel, values).expect(CHECKED))
}

/// How a Resize, or a Pad that is not constant, samples each spatial axis. `None` leaves one alone.
pub fn samplings(graph: &TypedGraph, id: NodeId) -> Vec<Option<Sampling>> {
    let node = &graph[id];
    let mut all = graph.with_operands(node, |inputs| match &node.op {
        Op::Resize(resize) => resize.samplings(inputs).expect(CHECKED),
        Op::Pad(pad) => {
            let sampling = |(&size, amounts): (&usize, [i64; 2])| {
                let sources = pad.sources(size, amounts).into_iter();
                Some(sources.map(|source| source.map(|at| (at, 1.0))).collect())
            };
            let sizes = graph.shape(node.inputs[0]).iter();
            sizes.zip(pad.resolve(inputs).expect(CHECKED)).map(sampling).collect()
        }
        op => unreachable!("{} samples nothing", op.name()),
    });
    all.split_off(2)
}

/// The result of a node that only changes the view of its operand `x`. `reshape` may copy.
pub fn reviewed(
    graph: &TypedGraph,
    id: NodeId,
    x: &View,
    reshape: impl FnOnce(&View, &[usize]) -> View,
) -> View {
    let (node, shape) = (&graph[id], graph.shape(id));
    let take = |spans: Vec<Span>| {
        spans.into_iter().enumerate().fold(x.clone(), |view, (axis, span)| view.slice(axis, span))
    };
    graph.with_operands(node, |inputs| match &node.op {
        Op::Cast(_) => x.clone(),
        Op::Expand(_) => x.broadcast(shape),
        Op::Reshape(_) => reshape(x, shape),
        Op::Transpose(transpose) => x.permute(&transpose.order(shape.len()).expect(CHECKED)),
        Op::Slice(slice) => take(slice.spans(inputs).expect(CHECKED)),
        Op::Split(split) => take(split.spans(inputs).expect(CHECKED)),
        Op::Gather(gather) => {
            let (axis, at) = gather.positions(inputs).expect(CHECKED);
            reshape(&x.slice(axis, Span { start: at[0], step: 1, count: 1 }), shape)
        }
        op => unreachable!("{} is no view", op.name()),
    })
}

/// The part of `source` that padding by `amounts` keeps, and where it goes in `target`.
pub fn overlap(mut source: View, mut target: View, amounts: &[[i64; 2]]) -> Option<(View, View)> {
    for (axis, &[before, after]) in amounts.iter().enumerate() {
        let count = usize::try_from(source.shape[axis] as i64 + before.min(0) + after.min(0))
            .ok()
            .filter(|&n| n > 0)?;
        source = source.slice(axis, Span { start: (-before).max(0) as usize, step: 1, count });
        target = target.slice(axis, Span { start: before.max(0) as usize, step: 1, count });
    }
    Some((source, target))
}

/// What a Reduce, a Softmax or a Standardize takes its statistics over: a shape for its operand, and
/// the axes of that which are covered.
pub fn covered_axes(graph: &TypedGraph, id: NodeId) -> (Vec<usize>, Vec<usize>) {
    let (node, shape) = (&graph[id], graph.shape(graph[id].inputs[0]).to_vec());
    match &node.op {
        Op::Reduce(reduce) => {
            let reduced =
                graph.with_operands(node, |inputs| reduce.reduced(inputs)).expect(CHECKED);
            (shape, (0..reduced.len()).filter(|&axis| reduced[axis]).collect())
        }
        Op::Softmax(softmax) => {
            let axes = softmax.axes(shape.len()).expect(CHECKED);
            (shape, axes.collect())
        }
        Op::Standardize(standardize) => {
            let (grouped, axes) = standardize.grouped(&shape).expect(CHECKED);
            (grouped, axes.collect())
        }
        op => unreachable!("{} takes no statistics", op.name()),
    }
}

/// Why no kernel on strided views runs a node, whatever its types. It does not say that one does.
pub fn misfit(graph: &TypedGraph, id: NodeId) -> Option<&'static str> {
    let node = &graph[id];
    let (input, result) = (graph.ty(node.inputs[0]), graph.ty(id));
    let is_empty = |&id: &NodeId| graph.ty(id).elements() == 0;
    let is_constant = |&id: &NodeId| graph.constant(id).is_some();
    let spatial = (3..=5).contains(&input.shape.len());
    graph.with_operands(node, |inputs| match &node.op {
        _ if input.elements() == 0 || result.elements() == 0 => Some("a tensor is empty"),
        Op::Concat(_) if node.inputs.iter().any(is_empty) => Some("a tensor is empty"),
        Op::BatchNorm(_) if !node.inputs[1..].iter().all(is_constant) => {
            Some("its statistics are not constant")
        }
        Op::Gather(gather) if !gather.positions(inputs).is_ok_and(|(_, at)| at.len() == 1) => {
            Some("a kernel exists only for one constant index")
        }
        Op::Pad(_) if inputs.given(2) && graph.ty(node.inputs[2]).dtype != input.dtype => {
            Some("its constant has another type")
        }
        Op::Pad(pad)
            if pad.0 != Edge::Constant
                && !(spatial && pad.resolve(inputs).ok()?[..2] == [[0; 2]; 2]) =>
        {
            Some("a kernel exists only for the spatial axes")
        }
        Op::Resize(resize) if resize.coordinates == Coordinates::CropAndResize => {
            Some("no kernel for cropping")
        }
        Op::Resize(resize)
            if !(spatial && resize.samplings(inputs).ok()?[..2].iter().all(Option::is_none)) =>
        {
            Some("a kernel exists only for the spatial axes")
        }
        Op::Reduce(reduce)
            if matches!(reduce.statistic, Statistic::Product | Statistic::LogSumExp) =>
        {
            Some("no kernel for this statistic")
        }
        _ => None,
    })
}
