//! The fusions for the blocks of mobile networks and transformers. Greedy grouping takes them whatever they cost.

use fewmul_compiler::{Grouping, StepReport};
use fewmul_ir::{
    Budget, DType, NodeId, Tensor,
    ops::{
        Activation, BatchNorm, Binary, Concat, Conv, MatMul, Padding, Reduce, ReduceAxes, Reshape,
        Softmax, Standardize, Statistic, Transpose, Window,
    },
};
use proptest::prelude::*;

use crate::harness::*;

const PRODUCT: MatMul = MatMul { transposed: [false; 2] };
const LAYER_NORM: Standardize = Standardize { axis: -1, groups: 1, epsilon: 1e-5 };
const SOFTMAX: Softmax = Softmax { axis: -1, through_last: false, log: false };
const PLAIN_AND_PAIRED: [Option<&str>; 3] =
    [Some("direct"), Some("direct-paired"), Some("dense-paired")];

fn with_constant(net: &mut Net, op: Binary, x: NodeId, shape: &[usize]) -> NodeId {
    let constant = net.constant(shape);
    net.op(op, &[constant, x])
}

fn reshape(net: &mut Net, x: NodeId, shape: &[usize]) -> NodeId {
    let shape = net.integers(&Vec::from_iter(shape.iter().map(|&size| size as i64)));
    net.op(Reshape::To { zero_copies: false }, &[x, shape])
}

fn transpose(net: &mut Net, x: NodeId, order: &[i64]) -> NodeId {
    net.op(Transpose(Some(order.to_vec())), &[x])
}

fn global_mean(net: &mut Net, x: NodeId) -> NodeId {
    net.op(
        Reduce { statistic: Statistic::Mean, keep_axes: true, default_axes: ReduceAxes::From(2) },
        &[x],
    )
}

/// Checks the results, and asserts that every plan has a step whose operators start so.
fn assert_fused(
    net: &Net,
    algorithms: &[Option<&str>],
    threads: usize,
    operators: &str,
) -> Vec<Vec<StepReport>> {
    let plans = net.check_grouped(algorithms, threads, Grouping::Greedy);
    for steps in &plans {
        let names = Vec::from_iter(steps.iter().map(|step| step.operators.join("+")));
        assert!(
            names.iter().any(|own| own.starts_with(operators)),
            "{operators} is not in {names:?}"
        );
    }
    plans
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn squeeze_and_excite(
        channels in channels(), filters in channels(), sizes in [2..30usize, 1..20usize], batch in 1..3usize,
        expands: bool, activation in activation(), setting in setting(),
    ) {
        let mut net = Net::default();
        let mut x = net.layer_input(&[batch, channels + 1, sizes[0], sizes[1]], &setting);
        if expands {
            x = net.conv(x, channels + 1, channels + 1, 1);
        }
        let weights = net.weights(&[channels + 1, 1, 3, 3], true);
        let window = Window { padding: Padding::SameUpper, ..Window::default() };
        x = net.op(Conv { window, groups: channels + 1 }, &[x, weights]);
        x = activation.map_or(x, |activation| net.op(activation, &[x]));
        let mean = global_mean(&mut net, x);
        let gate = net.op(Activation::Sigmoid, &[mean]);
        let gated = net.op(Binary::Mul, &[gate, x]);
        let y = net.conv(gated, channels + 1, filters, 1);
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        for steps in assert_fused(&net, &PLAIN_AND_PAIRED, setting.threads, "Mul+Conv") {
            prop_assert!(steps.iter().any(|step| step.results.len() == 2), "{steps:?}");
        }
    }

    #[test]
    fn batch_norm_before_a_layer(channels in channels(), filters in channels(), width in 1..30usize, batch in 1..3usize, setting in setting()) {
        let mut net = Net::default();
        let x = net.layer_input(&[batch, channels, 3, width], &setting);
        let variance = net.graph.add_constant(Tensor::vector(vec![0.7f32; channels]));
        let [a, b, c] = [(); 3].map(|()| net.constant(&[channels]));
        let x = net.op(BatchNorm { epsilon: 1e-5 }, &[x, a, b, c, variance]);
        let x = net.op(Activation::RELU, &[x]);
        let y = net.conv(x, channels, filters, 1);
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        assert_fused(&net, &PLAIN_AND_PAIRED, setting.threads, "BatchNormalization+Relu+Conv");
    }

    /// ConvNeXt's block, whose layer scale is folded and whose residual comes after a Transpose.
    #[test]
    fn layer_norm_and_dense_layers(
        channels in 3..100usize, hidden in channels(), sizes in [1..7usize, 1..7usize], batch in 1..3usize,
        is_nhwc: bool, offset in prop::sample::select(vec![0.0f32, 3000.0]), threads in threads(),
    ) {
        let mut net = Net::default();
        let x = operand(&mut net, &[batch, channels, sizes[0], sizes[1]], is_nhwc);
        // Whole numbers keep their digits beside the offset, so that only the kernel's own error shows.
        let y = net.with(Binary::Mul, x, 20.0);
        let y = net.op(Activation::Round, &[y]);
        let y = net.with(Binary::Add, y, offset);
        let mut y = transpose(&mut net, y, &[0, 2, 3, 1]);
        y = net.op(LAYER_NORM, &[y]);
        y = with_constant(&mut net, Binary::Mul, y, &[channels]);
        y = with_constant(&mut net, Binary::Add, y, &[channels]);
        for (i, shape) in [[channels, hidden + 1], [hidden + 1, channels]].iter().enumerate() {
            let weights = net.weights(shape, true);
            y = net.op(PRODUCT, &[y, weights]);
            y = with_constant(&mut net, Binary::Add, y, &shape[1..]);
            y = if i == 0 { net.op(Activation::Gelu, &[y]) } else { transpose(&mut net, y, &[0, 3, 1, 2]) };
        }
        y = with_constant(&mut net, Binary::Mul, y, &[channels, 1, 1]);
        y = net.op(Binary::Add, &[x, y]);
        net.output(y);
        assert_fused(&net, &PLAIN_AND_PAIRED, threads, "Standardize+Mul+Add+MatMul+Add+Gelu");
        if hidden > 8 {
            assert_fused(&net, &[None], threads, "MatMul+Add+Transpose+Add");
        }
    }

    #[test]
    fn layer_norm_alone(shape in prop::collection::vec(1..21usize, 1..4), threads in threads()) {
        let mut net = Net::default();
        let x = net.strided_input(&[&[2], &shape[..]].concat());
        let y = net.op(LAYER_NORM, &[x]);
        let y = with_constant(&mut net, Binary::Mul, y, &[]);
        let y = with_constant(&mut net, Binary::Add, y, &shape[shape.len() - 1..]);
        net.output(y);
        assert_fused(&net, &[None], threads, "Standardize+Mul+Add");
    }

    #[test]
    fn attention(
        [batch, heads] in [1..3usize, 1..4usize], queries in 1..70usize, keys in prop_oneof![5 => 1..70usize, 1 => 500..1100usize],
        [depth, width] in [1..40usize, 1..40usize], scaled in 0..4usize, mask in 0..4usize, shares_heads: bool, threads in threads(),
    ) {
        let mut net = Net::default();
        let own_heads = if shares_heads { 1 } else { heads };
        let q = net.input(&[batch, queries, heads, depth]);
        let (k, v) = (net.input(&[batch, own_heads, keys, depth]), net.input(&[batch, own_heads, keys, width]));
        let mut operands = [transpose(&mut net, q, &[0, 2, 1, 3]), transpose(&mut net, k, &[0, 1, 3, 2])];
        if let Some(operand) = operands.get_mut(scaled) {
            *operand = net.with(Binary::Mul, *operand, 0.4);
        }
        let mut scores = net.op(PRODUCT, &operands);
        if scaled == 2 {
            scores = net.with(Binary::Div, scores, 3.0);
        }
        let causal = (0..queries * keys).map(|i| if i % keys > i / keys { f32::NEG_INFINITY } else { 0.0 });
        let masks = [net.input(&[batch, 1, 1, keys]), net.input(&[heads, queries, 1]), net.feed(Tensor::new([queries, keys], causal.collect()).unwrap())];
        scores = masks.get(mask).map_or(scores, |&mask| net.op(Binary::Add, &[mask, scores]));
        let shares = net.op(SOFTMAX, &[scores]);
        let y = net.op(PRODUCT, &[shares, v]);
        net.output(y);
        for steps in net.check_grouped(&[None], threads, Grouping::Greedy) {
            prop_assert!(steps.iter().any(|step| step.algorithm == "dense-attention"), "{steps:?}");
        }
    }

    #[test]
    fn group_norm(
        groups in 1..6usize, members in 8..20usize, sizes in [1..30usize, 1..30usize], batch in 1..3usize,
        is_nhwc: bool, offset in prop::sample::select(vec![0.0f32, 3000.0]), threads in threads(),
    ) {
        let (mut net, shape) = (Net::default(), [batch, groups * members, sizes[0], sizes[1]]);
        let x = operand(&mut net, &shape, is_nhwc);
        let x = net.with(Binary::Mul, x, 20.0);
        let x = net.op(Activation::Round, &[x]);
        let x = net.with(Binary::Add, x, offset);
        let y = reshape(&mut net, x, &[batch, groups, members * sizes[0] * sizes[1]]);
        let y = net.op(LAYER_NORM, &[y]);
        let y = reshape(&mut net, y, &shape);
        net.output(y);
        assert_fused(&net, &[None], threads, "Reshape+Standardize+Reshape");
    }

    #[test]
    fn channel_shuffle(half in channels(), sizes in [1..9usize, 1..9usize], batch in 1..3usize, layouts: [bool; 2], threads in threads()) {
        let mut net = Net::default();
        let halves = layouts.map(|is_nhwc| operand(&mut net, &[batch, half, sizes[0], sizes[1]], is_nhwc));
        let y = net.op(Concat(1), &halves);
        let y = reshape(&mut net, y, &[batch, 2, half, sizes[0], sizes[1]]);
        let y = transpose(&mut net, y, &[0, 2, 1, 3, 4]);
        let y = reshape(&mut net, y, &[batch, 2 * half, sizes[0], sizes[1]]);
        net.output(y);
        assert_fused(&net, &[None], threads, "Concat+Reshape+Transpose+Reshape");
    }

    /// The factors are dealt out to new axes each time, so some cuts go through an axis unevenly.
    #[test]
    fn reshapes_and_transposes(
        shapes in prop::collection::vec(Just(vec![2usize, 2, 3, 4, 5, 1]).prop_shuffle(), 4),
        orders in prop::collection::vec(Just(vec![0i64, 1, 2]).prop_shuffle(), 2), keeps_order: bool, is_nhwc: bool, threads in threads(),
    ) {
        let sizes = |i: usize| Vec::from_iter(shapes[if keeps_order { 0 } else { i }].chunks(2).map(|pair| pair[0] * pair[1]));
        let mut net = Net::default();
        let mut y = operand(&mut net, &shapes[0], is_nhwc);
        y = reshape(&mut net, y, &sizes(1));
        for (i, order) in orders.iter().enumerate() {
            y = transpose(&mut net, y, order);
            y = reshape(&mut net, y, &sizes(i + 2));
        }
        net.output(y);
        for steps in net.check_within(0.0, &[None], threads, Grouping::Cheapest) {
            prop_assert!(steps.iter().any(|step| step.operators.len() == 5), "{steps:?}");
        }
    }
}

#[test]
fn a_gate_goes_into_the_weights_of_a_layer_with_many_pixels() {
    let mut net = Net::default();
    let (x, gate) = (net.input(&[1, 35, 150, 150]), net.input(&[1, 35, 1, 1]));
    let gate = net.op(Activation::Sigmoid, &[gate]);
    let gated = net.op(Binary::Mul, &[x, gate]);
    let y = net.conv(gated, 35, 9, 1);
    net.output(y);
    for steps in net.check(&[None], 2) {
        assert!(steps.iter().any(|step| step.algorithm == "direct-1x1-gated"), "{steps:?}");
    }
}

#[test]
fn attention_gives_nan_just_where_the_reference_does() {
    let mut net = Net::default();
    let [q, k, v] = [[9, 5], [5, 11], [11, 3]].map(|shape| net.input(&shape));
    // A row that is masked whole, one with a NaN, one with an infinity, and one that is merely far below zero.
    let rows = [f32::NEG_INFINITY, f32::NAN, f32::INFINITY, -30.0];
    let mask =
        |i: usize| rows.get(i / 11).filter(|_| i < 11 || i % 11 == 2).copied().unwrap_or(0.0);
    let mask = net.feed(Tensor::new([9, 11], (0..99).map(mask).collect()).unwrap());
    let scores = net.op(PRODUCT, &[q, k]);
    let scores = net.op(Binary::Add, &[scores, mask]);
    let shares = net.op(SOFTMAX, &[scores]);
    let y = net.op(PRODUCT, &[shares, v]);
    net.output(y);
    assert_fused(&net, &[None], 1, "MatMul+Add+Softmax+MatMul");
}

#[test]
fn a_scale_is_not_folded_into_weights_that_count() {
    let mut net = Net::default();
    let x = net.coarse_input(&[7, 40]);
    let integers = Tensor::sample(DType::F32, &[40, 9], 1)
        .unwrap()
        .view()
        .floats()
        .map(|w| (w * 3.0).round() as f32)
        .collect();
    let weights = net.graph.add_constant(Tensor::new([40, 9], integers).unwrap());
    let y = net.op(PRODUCT, &[x, weights]);
    let y = net.with(Binary::Mul, y, 0.1);
    net.output(y);
    net.check_within(0.0, &[None], 1, Grouping::Cheapest);
}

#[test]
fn attention_does_not_overflow_where_its_result_is_finite() {
    let mut net = Net::default();
    let [q, k] = [[9, 5], [5, 1000]].map(|shape| net.input(&shape));
    let v = net.feed(Tensor::new([1000, 3], vec![1e38f32; 3000]).unwrap());
    let scores = net.op(PRODUCT, &[q, k]);
    let shares = net.op(SOFTMAX, &[scores]);
    let y = net.op(PRODUCT, &[shares, v]);
    net.output(y);
    assert_fused(&net, &[None], 1, "MatMul+Softmax+MatMul");
}

/// With one row, such a residual has the shape of a bias.
#[test]
fn a_layer_may_add_its_own_normalised_input() {
    for (rows, grouping) in
        [1, 3].into_iter().flat_map(|rows| [(rows, Grouping::Greedy), (rows, Grouping::Cheapest)])
    {
        let mut net = Net::default();
        let x = net.input(&[rows, 50]);
        let (x, weights) = (net.op(LAYER_NORM, &[x]), net.weights(&[50, 50], true));
        let y = net.op(PRODUCT, &[x, weights]);
        let y = net.op(Binary::Add, &[y, x]);
        net.output(y);
        net.check_grouped(&[None], 1, grouping);
    }
}

#[test]
fn a_scale_is_not_folded_into_weights_that_are_shared() {
    let mut net = Net::default();
    let (mut y, weights) = (net.input(&[4, 30]), net.weights(&[30, 30], true));
    for _ in 0..3 {
        y = net.op(PRODUCT, &[y, weights]);
        y = net.with(Binary::Mul, y, 0.3);
    }
    net.output(y);
    let graph = fewmul_compiler::rewrite(&net.graph, &mut { Budget::UNLIMITED }).unwrap();
    let matrices = graph
        .nodes()
        .filter_map(|(id, _)| graph.constant(id))
        .filter(|own| own.shape() == [30, 30]);
    assert_eq!(matrices.count(), 1);
}
