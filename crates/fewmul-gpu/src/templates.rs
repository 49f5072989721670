//! The patterns of nodes that may run as one step.

use std::sync::LazyLock;

use fewmul_compiler::{OpPredicate, Template};
use fewmul_ir::{NodeId, Op, TypedGraph};

/// An element-wise operator, which any kernel can apply before it stores.
pub const POST_OP: OpPredicate =
    |op| matches!(op, Op::Activation(_) | Op::BatchNorm(_) | Op::Binary(_));

/// `template`, and then up to `most` post-ops.
fn post_ops(template: Template, most: usize) -> Template {
    (0..most).fold(template, |template, _| template.maybe(POST_OP))
}

static TEMPLATES: LazyLock<Vec<Template>> = LazyLock::new(|| {
    use Op::{Conv, ConvTranspose, MatMul, Pool, Resize};
    let layer: OpPredicate =
        |op| matches!(op, Conv(_) | ConvTranspose(_) | MatMul(_) | Pool(_) | Resize(_));
    vec![
        post_ops(Template::new("epilogue", layer).then(POST_OP), 3),
        post_ops(Template::new("element-wise", POST_OP).then(POST_OP), 3),
        post_ops(Template::new("pooling", |op| matches!(op, Op::Conv(_))), 2)
            .then(|op| matches!(op, Op::Pool(_))),
    ]
});

static BINARY_TEMPLATES: LazyLock<Vec<Template>> = LazyLock::new(|| {
    let layer: OpPredicate = |op| matches!(op, Op::Conv(_) | Op::MatMul(_));
    let (threshold, pool): (OpPredicate, OpPredicate) =
        (|op| matches!(op, Op::Threshold(_)), |op| matches!(op, Op::Pool(_)));
    let signs = Template::new("threshold", layer).maybe(POST_OP).maybe(POST_OP).then(threshold);
    let own = [
        signs.clone(),
        signs.then(pool).maybe(threshold),
        Template::new("threshold", pool).then(threshold),
        post_ops(Template::new("epilogue", layer).then(POST_OP), 6),
    ];
    TEMPLATES.iter().cloned().chain(own).collect()
});

/// Only a binary network pays for matching the long chains that bit kernels take in.
pub fn of(graph: &TypedGraph) -> &'static [Template] {
    if graph.has_thresholds() { &BINARY_TEMPLATES } else { &TEMPLATES }
}

/// A match's nodes without a pooling that is fused at its end, and whether there is one.
pub fn before_pooling<'a>(graph: &TypedGraph, nodes: &'a [NodeId]) -> (&'a [NodeId], bool) {
    let pools = nodes.len() > 1 && matches!(graph[nodes[nodes.len() - 1]].op, Op::Pool(_));
    (&nodes[..nodes.len() - usize::from(pools)], pools)
}
