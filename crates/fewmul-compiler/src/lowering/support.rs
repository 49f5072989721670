//! Which nodes and fusions suit kernels on strided views, whatever the device.

use fewmul_ir::{
    NodeId, Op, TypedGraph,
    ops::{Axis, Coordinates, Edge, Pad, Reduce, Statistic},
};

use crate::CHECKED;

/// Whether every back end that lowers to strided views has a kernel for the operator.
pub fn is_common(op: &Op) -> bool {
    use Op::*;
    matches!(op, Conv(_) | ConvTranspose(_) | MatMul(_) | Pool(_) | Resize(_))
        || matches!(op, Activation(_) | BatchNorm(_) | Binary(_) | Threshold(_))
        || matches!(op, Reduce(_) | Softmax(_) | Standardize(_))
        || matches!(op, Concat(_) | Pad(_) | Shuffle(_))
        || matches!(op, Expand(_) | Gather(_) | Reshape(_) | Slice(_) | Split(_) | Transpose(_))
}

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

/// Whether a node takes the maximum of each 2×2 block of a feature map.
pub fn halves_by_maximum(graph: &TypedGraph, id: NodeId) -> bool {
    let Op::Pool(pool) = &graph[id].op else { return false };
    let halves = |a: &Axis| {
        (a.kernel, a.stride, a.dilation, a.pads, a.windows) == (2, 2, 1, [0; 2], a.size / 2)
    };
    let axes = graph.with_operands(&graph[id], |inputs| pool.axes(inputs)).expect(CHECKED);
    pool.statistic == Statistic::Max && axes.len() == 2 && axes.iter().all(halves)
}

/// Why no kernel on strided views runs a node, whatever its types. It does not say that one does.
pub fn decline_reason(graph: &TypedGraph, id: NodeId) -> Option<&'static str> {
    let node = &graph[id];
    let (input, result) = (graph.ty(node.inputs[0]), graph.ty(id));
    let is_empty = |&id: &NodeId| graph.ty(id).elements() == 0;
    let is_constant = |&id: &NodeId| graph.constant(id).is_some();
    let spatial = (3..=5).contains(&input.shape.len());
    graph.with_operands(node, |inputs| {
        Some(match &node.op {
            _ if input.elements() == 0 || result.elements() == 0 => "a tensor is empty",
            Op::Concat(_) if node.inputs.iter().any(is_empty) => "a tensor is empty",
            Op::BatchNorm(_) if !node.inputs[1..].iter().all(is_constant) => {
                "its statistics are not constant"
            }
            Op::Gather(gather) if !gather.positions(inputs).is_ok_and(|(_, at)| at.len() == 1) => {
                "a kernel exists only for one constant index"
            }
            Op::Pad(_) if inputs.given(2) && graph.ty(node.inputs[2]).dtype != input.dtype => {
                "its constant has another type"
            }
            Op::Pad(Pad(Edge::Constant)) => return None,
            Op::Pad(pad) if !(spatial && pad.resolve(inputs).ok()?[..2] == [[0; 2]; 2]) => {
                "a kernel exists only for the spatial axes"
            }
            Op::Resize(resize) if resize.coordinates == Coordinates::CropAndResize => {
                "no kernel for cropping"
            }
            Op::Resize(_) if !spatial => "a kernel exists only for the spatial axes",
            Op::Resize(resize)
                if resize.samplings(inputs).ok()?[..2].iter().any(Option::is_some) =>
            {
                "a kernel exists only for the spatial axes"
            }
            Op::Reduce(Reduce { statistic: Statistic::Product | Statistic::LogSumExp, .. }) => {
                "no kernel for this statistic"
            }
            _ => return None,
        })
    })
}
