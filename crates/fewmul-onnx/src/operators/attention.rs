//! Attention and rotary embeddings, on tensors of `[batch, head, position, feature]`.

use fewmul_ir::{
    DType, NodeId, Stack, Type,
    ops::{
        Activation, Binary, Cast, Concat, Edge, Expand, Gather, MatMul, Pad, Range, Reshape, Slice,
        Softmax, Split, Statistic, Where,
    },
};

use super::{
    Added, Translation,
    build::{END, list, node, reshape},
};
use crate::{attributes::required, error::Refusal, loops::Body};

const PRODUCT: MatMul = MatMul { transposed: [false; 2] };
const SOFTMAX: Softmax = Softmax { axis: -1, through_last: false, log: false };
const HIDDEN: f64 = f64::NEG_INFINITY;

/// How many heads lie side by side in the last axis of `x`: `heads` if it has three axes, and else 1.
fn packed_heads(t: &mut Translation, x: NodeId, heads: i64) -> NodeId {
    let count = node!(t, Where, node!(t, Binary::Equal, t.rank(x), 3), heads, 1);
    let is_given = node!(t, Binary::Greater, count, 0);
    t.checked(count, is_given, "an input with three axes needs a number of heads")
}

/// Gives `x` an axis of heads, unless it has one.
fn split_heads(t: &mut Translation, x: NodeId, heads: i64) -> NodeId {
    let (packed, apart) = (packed_heads(t, x, heads), t.elements(x, 1, -2));
    let (batch, length) = (t.size(x, 0), t.size(x, -2));
    let features = node!(t, Binary::Div, t.size(x, -1), packed);
    let both = reshape!(t, x, batch, apart, length, packed, features);
    let heads = node!(t, Binary::Mul, apart, packed);
    reshape!(t, t.transpose(both, &[0, 1, 3, 2, 4]), batch, heads, length, features)
}

/// Undoes [`split_heads`], so that the result has as many axes as `like`.
fn merge_heads(t: &mut Translation, y: NodeId, like: NodeId, heads: i64) -> NodeId {
    let (packed, apart) = (packed_heads(t, like, heads), t.elements(like, 1, -2));
    let both = reshape!(t, y, t.size(y, 0), apart, packed, t.sizes(y, 2, END));
    let features = node!(t, Binary::Mul, t.size(y, 3), packed);
    reshape!(t, t.transpose(both, &[0, 1, 3, 2, 4]), t.sizes(like, 0, -1), features)
}

/// Multiplies each head of `a` by that of `b` which its group shares.
fn grouped_product(t: &mut Translation, a: NodeId, b: NodeId) -> NodeId {
    let groups = t.size(b, 1);
    let divides = node!(t, Binary::Equal, node!(t, Binary::Mod, t.size(a, 1), groups), 0);
    let rule = "the queries' heads must be a multiple of those of the keys and of the values";
    let groups = t.checked(groups, divides, rule);
    let rows = node!(t, Binary::Div, t.elements(a, 1, 3), groups);
    let grouped = reshape!(t, a, t.size(a, 0), groups, rows, t.size(a, 3));
    reshape!(t, node!(t, PRODUCT, grouped, b), t.sizes(a, 0, 3), t.size(b, 3))
}

/// `query` times `scale`, which by default is the inverse root of its features.
fn scaled(t: &mut Translation, query: NodeId, scale: Option<f32>) -> NodeId {
    let scale = scale.map(|scale| t.number(scale.into(), query)).unwrap_or_else(|| {
        let features = node!(t, Cast::Like, t.size(query, -1), query);
        node!(t, Activation::Reciprocal, node!(t, Activation::Sqrt, features))
    });
    node!(t, Binary::Mul, query, scale)
}

fn scores(t: &mut Translation, query: NodeId, key: NodeId, scale: Option<f32>) -> NodeId {
    let (query, key) = (scaled(t, query, scale), t.transpose(key, &[0, 1, 3, 2]));
    grouped_product(t, query, key)
}

/// What a mask of bools or of floats adds to `scores`. Keys past its end are hidden.
fn mask_bias(t: &mut Translation, mask: NodeId, scores: NodeId) -> NodeId {
    // Only a bool cannot tell 2 from 1.
    let is_bool = node!(t, Binary::Equal, t.number(2.0, mask), 1.0);
    let values = node!(t, Cast::Like, mask, scores);
    let of_bools =
        node!(t, Where, node!(t, Binary::Equal, values, 0.0), HIDDEN, t.number(0.0, scores));
    let bias = node!(t, Where, is_bool, of_bools, values);
    let missing =
        node!(t, Binary::Max, node!(t, Binary::Sub, t.size(scores, 3), t.size(mask, -1)), 0);
    node!(t, Pad(Edge::Constant), bias, list!(t, 0, missing), t.number(HIDDEN, scores), [-1])
}

/// All that is added to the scores: the mask, and minus infinity for the keys that a query may not see.
fn bias(t: &mut Translation, scores: NodeId) -> Result<Option<NodeId>, Refusal> {
    let (keys, queries) = (t.positions(scores, 3), t.positions(scores, 2));
    let valid = t.optional(6).map(|counts| t.on_axis(counts, scores, 0));
    let earlier = match (t.optional(4), valid) {
        (Some(past), _) => t.size(past, 2),
        (None, Some(valid)) => node!(t, Binary::Sub, valid, t.size(scores, 2)),
        (None, None) => t.scalar(0i64),
    };
    let ahead = node!(t, Binary::Sub, keys, node!(t, Binary::Add, queries, earlier));
    let mut tests = Vec::from_iter(valid.map(|valid| node!(t, Binary::Less, keys, valid)));
    if t.attributes.flag("is_causal")? {
        tests.push(node!(t, Binary::LessOrEqual, ahead, 0));
    }
    for (name, sign) in [("left_window_size", -1), ("right_window_size", 1)] {
        if let Some(reach) = t.attributes.int(name)?.filter(|&reach| reach >= 0) {
            tests.push(node!(t, Binary::LessOrEqual, node!(t, Binary::Mul, ahead, sign), reach));
        }
    }
    let mask = t.optional(3).map(|mask| mask_bias(t, mask, scores));
    let Some(is_seen) = tests.into_iter().reduce(|a, b| node!(t, Binary::And, a, b)) else {
        return Ok(mask);
    };
    Ok(Some(node!(t, Where, is_seen, mask.unwrap_or_else(|| t.number(0.0, scores)), HIDDEN)))
}

pub fn attention(t: &mut Translation) -> Added {
    let heads = t.ignoring("softmax_precision").attributes.int("q_num_heads")?.unwrap_or(0);
    let (shared, given) = (t.attributes.int("kv_num_heads")?.unwrap_or(0), t.input(0)?);
    let query = split_heads(t, given, heads);
    let [key, value] =
        [(t.input(1)?, t.optional(4)), (t.input(2)?, t.optional(5))].map(|(new, past)| {
            let new = split_heads(t, new, shared);
            past.map_or(new, |past| node!(t, Concat(2), past, new))
        });
    let scale = t.attributes.float("scale")?;
    let raw = scores(t, query, key, scale);
    let capped = match t.attributes.float("softcap")?.filter(|&cap| cap > 0.0).map(f64::from) {
        Some(cap) => {
            node!(t, Binary::Mul, node!(t, Activation::Tanh, node!(t, Binary::Div, raw, cap)), cap)
        }
        None => raw,
    };
    let bias = bias(t, raw)?;
    let biased = bias.map_or(capped, |bias| node!(t, Binary::Add, capped, bias));
    let weights = node!(t, SOFTMAX, biased);
    // A query that sees no key gets zeros, where Softmax gives NaN.
    let is_blind =
        bias.map(|bias| node!(t, Binary::Equal, t.along(Statistic::Max, bias, -1), HIDDEN));
    let [weights, y] = [weights, grouped_product(t, weights, value)]
        .map(|own| is_blind.map_or(own, |is_blind| node!(t, Where, is_blind, 0.0, own)));

    let mode = t.attributes.size("qk_matmul_output_mode")?.unwrap_or(0);
    let unknown = || Refusal::Unsupported(format!("attribute 'qk_matmul_output_mode' = {mode}"));
    t.further_outputs =
        vec![key, value, *[raw, capped, biased, weights].get(mode).ok_or_else(unknown)?];
    Ok(merge_heads(t, y, given, heads))
}

/// ONNX Runtime's Attention, which also projects its input to the queries, the keys and the values.
pub fn projecting_attention(t: &mut Translation) -> Added {
    if t.optional(4).is_some() || t.output_count > 1 {
        return Err(Refusal::Unsupported("a cache of keys and values".to_owned()));
    }
    let (x, heads) = (t.input(0)?, required("num_heads", t.attributes.int("num_heads")?)?);
    let projected = node!(t, PRODUCT, x, t.input(1)?);
    let projected = t.plus_input(projected, 2);
    let widths = t.attributes.ints("qkv_hidden_sizes")?.unwrap_or_default();
    let [query, key, value] = [0, 1, 2].map(|index| {
        let part = node!(t, Split { axis: 2, index, parts: 3 }, projected, t.integers(&widths));
        split_heads(t, part, heads)
    });
    let scale = t.attributes.float("scale")?.filter(|&scale| scale != 0.0);
    let mut scores = scores(t, query, key, scale);
    let hidden = f64::from(t.attributes.float("mask_filter_value")?.unwrap_or(-10_000.0));
    let (keys, length) = (t.positions(scores, 3), t.size(x, 1));
    let mut masks = Vec::new();
    if let Some(mask) = t.optional(3) {
        // It has each sequence's length, a flag for each key, or one for each query and key.
        let (mask, rank) = (t.cast(mask, DType::I64), t.rank(mask));
        let [is_listed, is_square] = [1, 2].map(|less| node!(t, Binary::Greater, rank, less));
        let (rows, columns) = (
            node!(t, Where, is_square, length, 1),
            node!(t, Where, is_listed, t.size(mask, -1), 1),
        );
        let (batch, rule) = (t.size(x, 0), "the mask needs one entry for each sequence");
        let fits = node!(t, Binary::Equal, t.size(mask, 0), batch);
        let mask = reshape!(t, mask, t.checked(batch, fits, rule), 1, rows, columns);
        let is_seen = node!(t, Binary::Greater, mask, node!(t, Where, is_listed, 0, keys));
        masks.push(node!(t, Where, is_seen, t.number(0.0, x), hidden));
    }
    if t.attributes.flag("unidirectional")? {
        let is_seen = node!(t, Binary::LessOrEqual, keys, t.positions(scores, 2));
        masks.push(node!(t, Where, is_seen, t.number(0.0, x), HIDDEN));
    }
    scores = masks
        .into_iter()
        .chain(t.optional(5))
        .fold(scores, |sum, own| node!(t, Binary::Add, sum, own));
    let weights = node!(t, SOFTMAX, scores);
    let y = grouped_product(t, weights, value);
    Ok(merge_heads(t, y, x, heads))
}

pub fn rotary_embedding(t: &mut Translation) -> Added {
    let (given, heads) = (t.input(0)?, t.attributes.int("num_heads")?.unwrap_or(0));
    let x = split_heads(t, given, heads);
    let turned = match t.attributes.int("rotary_embedding_dim")?.unwrap_or(0) {
        0 => t.size(x, 3),
        count => t.integers(&[count]),
    };
    let half = node!(t, Binary::Div, turned, 2);
    let [cos, sin] = [t.input(1)?, t.input(2)?].map(|table| {
        let rows = t.optional(3).map_or(table, |positions| node!(t, Gather(0), table, positions));
        node!(t, Reshape::Unsqueeze, node!(t, Slice, rows, [0], half, [2]), [1])
    });
    // The two parts of a pair are neighbours, or half of the turned features apart.
    let (leading, is_interleaved) = (t.sizes(x, 0, 3), t.attributes.flag("interleaved")?);
    let (pairs, axis) =
        if is_interleaved { (list!(t, half, 2), 4) } else { (list!(t, 2, half), 3) };
    let pairs = reshape!(t, node!(t, Slice, x, [0], turned, [3]), leading, pairs);
    let [a, b] = [0, 1].map(|part| node!(t, Gather(axis), pairs, part));
    let [real, imaginary] = [(Binary::Sub, cos, sin), (Binary::Add, sin, cos)].map(|(op, c, d)| {
        let part = node!(t, op, node!(t, Binary::Mul, a, c), node!(t, Binary::Mul, b, d));
        node!(t, Reshape::Unsqueeze, part, [axis])
    });
    let y = reshape!(t, node!(t, Concat(axis), real, imaginary), leading, turned);
    let y = node!(t, Concat(3), y, node!(t, Slice, x, turned, [END], [3]));
    Ok(merge_heads(t, y, given, heads))
}

/// A loop over the positions, whose state is `[batch, head, key feature, value feature]`.
pub fn linear_attention(t: &mut Translation) -> Added {
    let query_heads =
        required("q_num_heads", t.ignoring("chunk_size").attributes.int("q_num_heads")?)?;
    let key_heads = required("kv_num_heads", t.attributes.int("kv_num_heads")?)?;
    let heads = t.attributes.int("v_num_heads")?.filter(|&own| own != 0).unwrap_or(key_heads);
    let rules = [
        ("gated_delta", [true; 2]),
        ("linear", [false; 2]),
        ("gated", [true, false]),
        ("delta", [false, true]),
    ];
    let [is_gated, is_corrected] = t.attributes.choice("update_rule", &rules)?;
    let (given, output_heads) = (t.input(0)?, heads.max(query_heads));
    let (batch, length) = (t.size(given, 0), t.size(given, 1));
    // Neighbouring heads share one of those that there are fewer of.
    let spread = |t: &mut Translation, x: NodeId, own: i64, wanted: i64| {
        let x = split_heads(t, x, own);
        let sources = node!(t, Binary::Mul, node!(t, Range, 0, wanted, 1), own);
        if own == wanted {
            x
        } else {
            node!(t, Gather(1), x, node!(t, Binary::Div, sources, wanted))
        }
    };
    let scale = t.attributes.float("scale")?.filter(|&scale| scale != 0.0);
    let query = spread(t, given, query_heads, output_heads);
    let query = scaled(t, query, scale);
    let (key, value) =
        (spread(t, t.input(1)?, key_heads, heads), spread(t, t.input(2)?, heads, heads));
    let decay = is_gated.then(|| t.input(4)).transpose()?.map(|own| split_heads(t, own, heads));
    let decay = decay.map(|logs| node!(t, Activation::Exp, logs));
    let rate = is_corrected
        .then(|| t.input(5))
        .transpose()?
        .map(|own| node!(t, Reshape::Unsqueeze, t.transpose(own, &[0, 2, 1]), [3]));
    let state_shape = list!(t, batch, heads, t.size(key, 3), t.size(value, 3));
    let first =
        t.optional(3).unwrap_or_else(|| node!(t, Expand, t.number(0.0, value), state_shape));
    let operands = [t.only(length), t.scalar(true), first];

    let body = Body::start(t.graph, t.name, 1);
    let [step, go_on, mut state] = body.parameters[..] else {
        unreachable!("one value is carried")
    };
    let step = node!(t, Reshape::Unsqueeze, step, [0]);
    let row = |t: &mut Translation, x: NodeId| node!(t, Gather(2), x, step);
    let column = |t: &mut Translation, x: NodeId| t.transpose(x, &[0, 1, 3, 2]);
    if let Some(decay) = decay.map(|decay| row(t, decay)) {
        state = node!(t, Binary::Mul, state, column(t, decay));
    }
    let (key, mut update) = (row(t, key), row(t, value));
    if let Some(rate) = rate {
        let error = node!(t, Binary::Sub, update, node!(t, PRODUCT, key, state));
        update = node!(t, Binary::Mul, error, row(t, rate));
    }
    state = node!(t, Binary::Add, state, node!(t, Binary::Mul, column(t, key), update));
    let query = row(t, query);
    let mut outputs = vec![go_on, state, grouped_product(t, query, state)];
    outputs.extend((t.output_count > 2).then_some(state));
    let declared = Some(Type { dtype: DType::F32, shape: vec![0] });
    let stacks = vec![Stack { axis: 1, reverse: false, declared }; outputs.len() - 2];
    let results = body.finish(t.graph, t.name, &operands, &outputs, stacks);

    t.further_outputs.push(results[0]);
    if let Some(&states) = results.get(2) {
        let states = reshape!(t, states, batch, length, node!(t, Slice, state_shape, [1], [END]));
        t.further_outputs.push(states);
    }
    Ok(reshape!(
        t,
        results[1],
        batch,
        length,
        node!(t, Binary::Mul, t.size(value, 3), output_heads)
    ))
}
