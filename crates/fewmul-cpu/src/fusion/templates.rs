//! The patterns of nodes that may run as one step.

use std::sync::LazyLock;

use fewmul_compiler::{OpPredicate, Template};
use fewmul_ir::{Op, TypedGraph, ops::Binary};

use crate::conv::direct::MOST_BRANCHES;

const CONV: OpPredicate = |op| matches!(op, Op::Conv(_));
const ADD: OpPredicate = |op| *op == Op::Binary(Binary::Add);
const ACTIVATION: OpPredicate = |op| matches!(op, Op::Activation(_));
const POOL: OpPredicate = |op| matches!(op, Op::Pool(_));

/// Element-wise in its first operand, or in either for a binary one.
const CHAINS: OpPredicate = |op| {
    matches!(
        op,
        Op::Activation(_) | Op::BatchNorm(_) | Op::Binary(_) | Op::Dequantize(_) | Op::Quantize(_)
    )
};
/// What an element-wise chain can start with.
pub const STARTS_CHAIN: OpPredicate = |op| CHAINS(op) || matches!(op, Op::Where(_));

/// `template`, followed by one to `most` nodes that pass `link`.
fn up_to(template: Template, link: OpPredicate, most: usize) -> Template {
    (1..most).fold(template.then(link), |template, _| template.maybe(link))
}

static TEMPLATES: LazyLock<Vec<Template>> = LazyLock::new(|| {
    let other_layer: OpPredicate =
        |op| matches!(op, Op::ConvTranspose(_) | Op::MatMul(_) | Op::Resize(_));
    let conv = |name| Template::new(name, CONV);
    let finish = |template: Template| template.maybe(ADD).maybe(ACTIVATION).maybe(POOL);
    let follow = |template: Template| template.maybe(ACTIVATION).then(CONV);
    let mut templates = vec![
        conv("epilogue").maybe(ADD).maybe(ACTIVATION),
        Template::new("epilogue", other_layer).maybe(ADD).maybe(ACTIVATION),
        Template::new("epilogue", POOL).then(ACTIVATION),
        up_to(Template::new("element-wise", STARTS_CHAIN), CHAINS, 4),
        finish(conv("pooling")),
        Template::new("two layers", POOL).then(CONV).maybe(ACTIVATION),
        finish(follow(conv("two layers"))),
        finish(follow(follow(conv("three layers")))),
    ];
    let mut horizontal = conv("siblings").maybe(ACTIVATION);
    for _ in 1..MOST_BRANCHES {
        horizontal = horizontal.beside(CONV).maybe(ACTIVATION);
        templates.push(horizontal.clone());
    }
    templates
});

static BINARY_TEMPLATES: LazyLock<Vec<Template>> = LazyLock::new(|| {
    let layer: OpPredicate = |op| matches!(op, Op::Conv(_) | Op::MatMul(_));
    let stage: OpPredicate =
        |op| matches!(op, Op::Activation(_) | Op::BatchNorm(_) | Op::Binary(_));
    let own = [
        Template::new("threshold", layer).then(|op| matches!(op, Op::Threshold(_))),
        up_to(Template::new("epilogue", layer), stage, 7),
    ];
    TEMPLATES.iter().cloned().chain(own).collect()
});

/// Only a binary network pays for matching the long chains that bit kernels take in.
pub fn of(graph: &TypedGraph) -> &'static [Template] {
    if graph.has_thresholds() { &BINARY_TEMPLATES } else { &TEMPLATES }
}
