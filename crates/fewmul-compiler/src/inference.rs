//! Shape inference under a memory limit, which allows for what a back end can save.

use fewmul_ir::{Budget, Graph, GraphError, Op, Type, TypedGraph, ops::Operand};

/// Infers the types of a graph that is to be planned. It refuses a result that is over `budget` in
/// every plan.
pub fn infer(graph: &Graph, inputs: &[Operand], budget: Budget) -> Result<TypedGraph, GraphError> {
    TypedGraph::infer_with(graph, inputs, budget, least_bytes)
}

/// Infers the types of `changed`, which a pass has made from `original` and has the same inputs.
pub fn infer_changed(
    original: &TypedGraph,
    changed: &Graph,
    budget: Budget,
) -> Result<TypedGraph, GraphError> {
    let inputs = original.inputs().map(|id| Operand { ty: original.ty(id), value: None });
    infer(changed, &Vec::from_iter(inputs), budget)
}

/// What a result takes in any plan. With depth-first tiling, a back end holds the feature map between
/// two layers only a few rows at a time.
fn least_bytes(op: &Op, ty: &Type) -> usize {
    const MOST_TILES: usize = 64;
    match (op, &ty.shape[..]) {
        (
            Op::Conv(_)
            | Op::Activation(_)
            | Op::Pool(_)
            | Op::Binary(_)
            | Op::Threshold(_)
            | Op::QLinear(_),
            &[images, _, rows, _],
        ) => ty.bytes() / (images * rows).clamp(1, MOST_TILES),
        _ => ty.bytes(),
    }
}
