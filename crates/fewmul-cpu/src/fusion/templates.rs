//! The patterns of nodes that may run as one step.

use std::sync::OnceLock;

use fewmul_compiler::{OpPredicate, Template};
use fewmul_ir::{
    Op, TypedGraph,
    ops::{Activation, Binary, Product, QLinear},
};

use crate::conv::direct::MOST_BRANCHES;

const CONV: OpPredicate = |op| matches!(op, Op::Conv(_));
const ADD: OpPredicate = |op| *op == Op::Binary(Binary::Add);
const MUL: OpPredicate = |op| *op == Op::Binary(Binary::Mul);
const SCALE: OpPredicate = |op| matches!(op, Op::Binary(Binary::Mul | Binary::Div));
const REDUCE: OpPredicate = |op| matches!(op, Op::Reduce(_));
const RESHAPE: OpPredicate = |op| matches!(op, Op::Reshape(_));
const STANDARDIZE: OpPredicate = |op| matches!(op, Op::Standardize(_));
const BATCH_NORM: OpPredicate = |op| matches!(op, Op::BatchNorm(_));
const MATMUL: OpPredicate = |op| matches!(op, Op::MatMul(_));
const TRANSPOSE: OpPredicate = |op| matches!(op, Op::Transpose(_));
const CLAMP: OpPredicate = |op| matches!(op, Op::Activation(Activation::Clamp { .. }));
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

fn for_floats() -> Vec<Template> {
    let other_layer: OpPredicate =
        |op| matches!(op, Op::ConvTranspose(_) | Op::MatMul(_) | Op::Resize(_));
    let conv = |name| Template::new(name, CONV);
    let finish = |template: Template| template.maybe(ADD).maybe(ACTIVATION).maybe(POOL);
    let follow = |template: Template| template.maybe(ACTIVATION).then(CONV);
    let layer_norm = |name| Template::new(name, STANDARDIZE).maybe(MUL).maybe(ADD);
    let consume = |template: Template| {
        template.then(|op| CONV(op) || MATMUL(op)).maybe(ADD).maybe(ADD).maybe(ACTIVATION)
    };
    let attend = |template: Template| {
        template.maybe(SCALE).maybe(ADD).then(|op| matches!(op, Op::Softmax(_))).then(MATMUL)
    };
    let rearrange = |template: Template| template.then(TRANSPOSE).then(RESHAPE);
    let mut templates = vec![
        conv("epilogue").maybe(ADD).maybe(ACTIVATION),
        Template::new("epilogue", other_layer).maybe(ADD).maybe(ACTIVATION),
        Template::new("epilogue", MATMUL).then(ADD).then(ADD).maybe(ACTIVATION),
        Template::new("epilogue", MATMUL).maybe(ADD).then(TRANSPOSE).then(ADD),
        layer_norm("normalization"),
        consume(layer_norm("prologue").maybe(TRANSPOSE)),
        consume(Template::new("prologue", MUL).maybe(ADD).maybe(CLAMP)),
        consume(Template::new("prologue", BATCH_NORM).maybe(CLAMP)),
        Template::new("epilogue", POOL).then(ACTIVATION),
        up_to(Template::new("element-wise", STARTS_CHAIN), CHAINS, 4),
        finish(conv("pooling")),
        Template::new("two layers", POOL).then(CONV).maybe(ACTIVATION),
        finish(follow(conv("two layers"))),
        finish(follow(follow(conv("three layers")))),
        conv("mean").maybe(ACTIVATION).tap(REDUCE),
        follow(conv("mean")).maybe(ACTIVATION).tap(REDUCE),
        attend(Template::new("attention", MATMUL)),
        attend(Template::new("attention", SCALE).then(MATMUL)),
        Template::new("normalization", RESHAPE).then(STANDARDIZE).maybe(BATCH_NORM).then(RESHAPE),
        rearrange(Template::new("rearrangement", RESHAPE)),
        rearrange(rearrange(Template::new("rearrangement", RESHAPE))),
        rearrange(Template::new("channel shuffle", |op| matches!(op, Op::Concat(_))).then(RESHAPE)),
    ];
    let mut horizontal = conv("siblings").maybe(ACTIVATION);
    for _ in 1..MOST_BRANCHES {
        horizontal = horizontal.beside(CONV).maybe(ACTIVATION);
        templates.push(horizontal.clone());
    }
    templates
}

fn for_bits() -> Vec<Template> {
    let layer: OpPredicate = |op| matches!(op, Op::Conv(_) | Op::MatMul(_));
    let stage: OpPredicate =
        |op| matches!(op, Op::Activation(_) | Op::BatchNorm(_) | Op::Binary(_));
    vec![
        Template::new("threshold", layer).then(|op| matches!(op, Op::Threshold(_))),
        up_to(Template::new("epilogue", layer), stage, 7),
    ]
}

fn for_bytes() -> Vec<Template> {
    let layer: OpPredicate = |op| matches!(op, Op::QLinear(QLinear::Layer(_)));
    let conv: OpPredicate = |op| matches!(op, Op::QLinear(QLinear::Layer(own)) if matches!(own.product, Product::Conv(_)));
    let table: OpPredicate = |op| matches!(op, Op::QLinear(QLinear::Table(_)));
    let binary: OpPredicate = |op| matches!(op, Op::QLinear(QLinear::Binary(..)));
    let finish = |template: Template| template.maybe(table).maybe(binary).maybe(table);
    let follow = |template: Template| template.maybe(table).then(conv);
    vec![
        finish(Template::new("epilogue", layer)),
        Template::new("element-wise", binary).then(table),
        finish(Template::new("pooling", conv)).then(POOL),
        finish(follow(Template::new("two layers", conv))).maybe(POOL),
        finish(follow(follow(Template::new("three layers", conv)))).maybe(POOL),
    ]
}

/// Only a binary or a quantised network pays for matching the chains that its kernels take in.
pub fn of(graph: &TypedGraph) -> &'static [Template] {
    static SETS: [[OnceLock<Vec<Template>>; 2]; 2] = [const { [const { OnceLock::new() }; 2] }; 2];
    let has_bytes = graph.operations().any(|(_, node)| matches!(node.op, Op::QLinear(_)));
    SETS[usize::from(graph.has_thresholds())][usize::from(has_bytes)].get_or_init(|| {
        let sets =
            [Some(for_floats()), graph.has_thresholds().then(for_bits), has_bytes.then(for_bytes)];
        sets.into_iter().flatten().flatten().collect()
    })
}
