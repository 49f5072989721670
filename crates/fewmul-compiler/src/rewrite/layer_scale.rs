//! Folds a factor for each column into the dense layer before it, as ConvNeXt and CaiT have after each block.

use fewmul_ir::{Node, Op, Tensor, index, ops::Binary};

use super::{Context, Edit, affine::is_faithful};
use crate::{
    filters::FilterTraits,
    view::{BufferId, Layout, View},
};

/// The product may have a bias added and its axes reordered before it is scaled.
pub(super) fn fold_into_matrix(context: &Context, node: &Node) -> Option<Edit> {
    (node.op == Op::Binary(Binary::Mul)).then_some(())?;
    (0..2).find_map(|side| fold(context, node, side))
}

fn fold(context: &Context, node: &Node, side: usize) -> Option<Edit> {
    let (graph, mut running) = (&context.graph, node.inputs[side]);
    let factors = graph.constant(node.inputs[1 - side])?;
    let (mut transposition, mut addition, mut place) = (None, None, (1, 0));
    if let Op::Transpose(transpose) = &context.private(running)?.op {
        let order = transpose.order(transpose.0.as_ref()?.len()).ok()?;
        place = (order.len(), order.iter().position(|&axis| axis + 1 == order.len())?);
        (transposition, running) = (Some(running), graph[running].inputs[0]);
    }
    if let Node { op: Op::Binary(Binary::Add), inputs, .. } = context.private(running)? {
        let side = (0..2).find(|&side| graph.constant(inputs[side]).is_some())?;
        (addition, running) = (Some((running, graph.constant(inputs[side])?)), inputs[1 - side]);
    }
    let Node { op: Op::MatMul(product), inputs, .. } = context.private(running)? else {
        return None;
    };
    // Weights that other nodes share would be copied for each.
    context.private(inputs[1])?;
    // Quantised and binary weights have kernels that need them as they are.
    let (weights, axis) = (graph.constant(inputs[1])?, product.filter_axis());
    (weights.shape().len() == 2
        && weights.quantized().is_none()
        && weights.magnitudes(axis).is_none())
    .then_some(())?;
    let (shape, values) =
        (weights.shape(), weights.values::<f32>().ok().filter(|all| !all.is_empty())?);
    let [_, columns, inner] = index::around(shape, axis..axis + 1);
    let factors = factors.per_channel(place.0, place.1, columns)?;
    // A count that is scaled afterwards is rounded once. A sum of scaled weights is no longer a count.
    let filters = View::dense(BufferId(0), &[1, shape[0], shape[1], 1], Layout::Nchw).permute(&[
        0,
        1 + axis,
        2 - axis,
        3,
    ]);
    (!FilterTraits::of(values, &filters).counts).then_some(())?;

    let mut scaled = Vec::with_capacity(values.len());
    for block in values.chunks(columns * inner) {
        match inner {
            1 => scaled.extend(block.iter().zip(&factors).map(|(w, factor)| w * factor)),
            _ => block
                .chunks(inner)
                .zip(&factors)
                .for_each(|(run, factor)| scaled.extend(run.iter().map(|w| w * factor))),
        }
    }
    let mut bias = Vec::new();
    if let Some((_, offsets)) = addition {
        bias.extend(
            offsets
                .per_channel(1, 0, columns)?
                .iter()
                .zip(&factors)
                .map(|(offset, factor)| offset * factor),
        );
    }
    is_faithful(values, &scaled, &bias).then_some(())?;

    let new_constants = vec![Tensor::new(shape, scaled).ok()?];
    let mut edit = Edit { new_constants, ..Edit::new(*product, &inputs[..1], &[running]) };
    if let Some((id, _)) = addition {
        let new_constants = vec![Tensor::vector(bias)];
        edit = Edit {
            new_constants,
            after: Some(Box::new(edit)),
            ..Edit::new(Binary::Add, &[], &[id])
        };
    }
    if let Some(id) = transposition {
        edit = Edit { after: Some(Box::new(edit)), ..Edit::new(graph[id].op.clone(), &[], &[id]) };
    }
    Some(edit)
}
