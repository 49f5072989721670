//! Reads a match as a kernel's operands.

use fewmul_ir::{
    NodeId, Op, TypedGraph,
    ops::{Activation, Axis, Binary, Statistic},
};

use crate::{
    geometry::Geometry,
    kernels::epilogue::is_costly,
    view::{BufferId, Layout, View},
};

const CHECKED: &str = "shape inference has accepted the node";

/// What follows the first node of a match, and runs in its kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fused {
    pub residual: Option<NodeId>,
    pub activation: Option<Activation>,
    /// Whether the match ends by taking the maximum of each 2×2 block.
    pub pools: bool,
}

impl Fused {
    /// `None` if the nodes match a template, but their shapes or attributes do not suit a kernel.
    pub fn of(graph: &TypedGraph, nodes: &[NodeId]) -> Option<Self> {
        let mut fused = Self::default();
        for &[previous, id] in nodes.array_windows() {
            match &graph[id].op {
                Op::Binary(Binary::Add) => {
                    let other = *graph[id].inputs.iter().find(|&&input| input != previous)?;
                    // A dense layer's bias arrives this way, repeated for each row.
                    let may_repeat = matches!(graph[previous].op, Op::MatMul(_));
                    let same = |id| graph.shape(id) == graph.shape(previous);
                    fused.residual =
                        Some((same(id) && (may_repeat || same(other))).then_some(other)?);
                }
                Op::Activation(activation) => fused.activation = Some(*activation),
                Op::Pool(pool) => {
                    let halves = |a: &Axis| {
                        (a.kernel, a.stride, a.dilation, a.pads, a.windows)
                            == (2, 2, 1, [0; 2], a.size / 2)
                    };
                    let axes =
                        graph.with_operands(&graph[id], |inputs| pool.axes(inputs)).expect(CHECKED);
                    let in_registers = !fused.activation.as_ref().is_some_and(is_costly);
                    let fits = pool.statistic == Statistic::Max
                        && axes.len() == 2
                        && axes.iter().all(halves);
                    fused.pools = (fits && in_registers).then_some(true)?;
                }
                _ => return None,
            }
        }
        Some(fused)
    }
}

/// The geometry of a convolution, a pooling or a matrix product.
pub fn geometry(graph: &TypedGraph, id: NodeId) -> Option<Geometry> {
    let node = &graph[id];
    let (input, output) = (graph.shape(node.inputs[0]), graph.shape(id));
    let (groups, axes) = graph.with_operands(node, |inputs| match &node.op {
        Op::Conv(conv) => Some((conv.groups, conv.axes(inputs))),
        Op::ConvTranspose(conv) => Some((conv.groups, conv.axes(inputs))),
        Op::Pool(pool) => Some((input[1], pool.axes(inputs))),
        Op::MatMul(_) => Some((1, Ok(Vec::new()))),
        _ => None,
    })?;
    Some(match node.op {
        Op::MatMul(_) => Geometry::new(&as_matrix(input), &as_matrix(output), 1, &[]),
        _ => Geometry {
            transposed: matches!(node.op, Op::ConvTranspose(_)),
            ..Geometry::new(input, output, groups, &axes.expect(CHECKED))
        },
    })
}

/// All but the last axis become rows.
pub fn as_matrix(shape: &[usize]) -> [usize; 2] {
    let (rows, columns) = shape.split_at(shape.len() - 1);
    [rows.iter().product(), columns[0]]
}

/// Views a layer's contiguous weights, which start at `offset`, as `[group, filter, channel, tap]`.
pub fn filter_view(op: &Op, geometry: &Geometry, buffer: BufferId, offset: usize) -> View {
    let Geometry { groups, filters, channels, .. } = *geometry;
    let dense = |shape: [usize; 4]| View { offset, ..View::dense(buffer, &shape, Layout::Plain) };
    match op {
        Op::Conv(_) | Op::MatMul(fewmul_ir::ops::MatMul { transposed: true }) => {
            dense([groups, filters, channels, geometry.taps()])
        }
        _ => dense([groups, channels, filters, geometry.taps()]).permute(&[0, 2, 1, 3]),
    }
}
