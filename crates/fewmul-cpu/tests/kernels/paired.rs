//! The paired GEMM, which the search takes only on some processors, forced at every ISA.

use fewmul_compiler::Grouping;
use fewmul_ir::{
    DType, NodeId, Tensor,
    ops::{Binary, Conv, MatMul, Window},
};
use proptest::prelude::*;

use crate::harness::*;

const PAIRED: [Option<&str>; 1] = [Some("direct-paired")];

/// 1×1 windows at any stride, 3×3 at a stride of 2, and those that cut an image into patches.
fn windows() -> impl Strategy<Value = Vec<Side>> {
    let window = prop::sample::select(vec![(1, 1), (1, 1), (1, 1), (1, 2), (3, 2), (2, 2)]);
    (window, [3..12usize, 3..12usize], prop_oneof![3 => Just(0), 1 => 0..2usize]).prop_map(
        |((kernel, stride), sizes, pad)| {
            sizes.map(|size| Side { size, kernel, stride, dilation: 1, pads: [pad, 0] }).into()
        },
    )
}

fn widths() -> impl Strategy<Value = [usize; 3]> {
    (prop_oneof![4 => 48..130usize, 1 => 380..800usize], 48..140usize)
        .prop_map(|(channels, filters)| [1, channels, filters])
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn layers(sides in windows(), [_, channels, filters] in widths(), batch in 1..3usize, setting in setting()) {
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[batch, channels], &sides, |s| s.size), &setting);
        let weights = net.weights(&shape(&[filters, channels], &sides, |s| s.kernel), true);
        let operands = [x, weights, net.constant(&[filters])];
        let y = net.op(Conv { window: window(&sides), groups: 1 }, &operands);
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        for steps in net.check_within(2e-6, &PAIRED, setting.threads, Grouping::Cheapest) {
            prop_assert!(steps.iter().any(|step| step.algorithm == "direct-paired"), "{steps:?}");
        }
    }

    #[test]
    fn each_output_keeps_to_its_own_window(layer in blemished_layer(windows(), widths())) {
        let case = layer.build().ok_or(TestCaseError::reject("no window"))?;
        case.net.run_each(&PAIRED, layer.setting.threads, Grouping::Greedy, |found, context| {
            case.assert_matches(&found[0], 1e-4, context);
        });
    }
}

const SIZES: [usize; 3] = [23, 203, 70];

/// A seeded matrix, after `change(row, column, value)`.
fn matrix(shape: [usize; 2], seed: u64, change: impl Fn(usize, usize, f32) -> f32) -> Tensor {
    let random = Tensor::sample(DType::F32, &shape, seed).unwrap();
    let values = random.values::<f32>().unwrap().iter().enumerate();
    Tensor::new(shape, values.map(|(i, &x)| change(i / shape[1], i % shape[1], x / 3.0)).collect())
        .unwrap()
}

fn dense(
    input: impl Fn(usize, usize, f32) -> f32,
    weight: impl Fn(usize, usize, f32) -> f32,
) -> (Net, NodeId, Tensor) {
    let ([rows, depth, columns], mut net) = (SIZES, Net::default());
    let (x, weights) =
        (net.feed(matrix([rows, depth], 1, input)), matrix([depth, columns], 2, weight));
    let constant = net.graph.add_constant(weights.clone());
    let y = net.op(MatMul { transposed: [false; 2] }, &[x, constant]);
    (net, y, weights)
}

/// Asserts that pairing is taken, and that each output is near the exact sum beside its own products.
fn assert_each_output_is_right(
    input: impl Fn(usize, usize, f32) -> f32,
    weight: impl Fn(usize, usize, f32) -> f32,
) {
    let ((mut net, y, weights), [_, depth, columns]) = (dense(input, weight), SIZES);
    net.output(y);
    let (x, w) = (net.inputs[0].values::<f32>().unwrap(), weights.values::<f32>().unwrap());
    let plans = net.run_each(&[Some("dense-paired")], 2, Grouping::Cheapest, |found, context| {
        for (i, found) in found[0].view().floats().enumerate() {
            let products = (0..depth).map(|k| {
                f64::from(x[i / columns * depth + k]) * f64::from(w[k * columns + i % columns])
            });
            let (sum, size) =
                products.fold((0.0, 0.0), |(sum, size), own| (sum + own, size + own.abs()));
            assert!(
                (found - sum).abs() <= 2e-6 * size,
                "{context}: output {i} is {found:e}, not {sum:e}"
            );
        }
    });
    assert!(plans.iter().all(|steps| steps[0].algorithm == "dense-paired"), "{plans:?}");
}

fn decades(index: usize, most: i32) -> f32 {
    10f32.powi((index * 7) as i32 % (2 * most + 1) - most)
}

#[test]
fn rows_channels_and_filters_may_each_have_any_scale() {
    assert_each_output_is_right(|row, _, x| x * decades(row, 30), |_, _, w| w);
    assert_each_output_is_right(|_, k, x| x * decades(k, 6), |k, _, w| w / decades(k, 6));
    assert_each_output_is_right(|_, _, x| x, |_, column, w| w * decades(column, 10));
    assert_each_output_is_right(|_, _, x| x + 100.0, |_, _, w| w + 0.2);
}

#[test]
fn a_loud_channel_does_not_reach_the_filters_that_leave_it_out() {
    let loud = |row: usize, k: usize, x: f32| {
        if matches!(k, 9 | 10) && !row.is_multiple_of(3) { x * 1e8 } else { x }
    };
    for small in [0.0, 1e-12] {
        assert_each_output_is_right(loud, |k, column, w| {
            if matches!((k, column), (9 | 10, 41)) { small } else { w }
        });
    }
    assert_each_output_is_right(loud, |k, _, w| if matches!(k, 9 | 10) { 0.0 } else { w });
}

#[test]
fn rows_and_filters_of_zeros_give_exactly_the_bias() {
    let unless = |is_zero: bool, x: f32| if is_zero { 0.0 } else { x };
    let (mut net, y, _) =
        dense(|row, _, x| unless(row % 2 == 0, x), |_, column, w| unless(column == 5, w));
    let bias = net.constant(&SIZES[2..]);
    let y = net.op(Binary::Add, &[y, bias]);
    net.output(y);
    let bias = net.graph.constant(bias).unwrap().values::<f32>().unwrap();
    net.run_each(&[Some("dense-paired")], 2, Grouping::Cheapest, |found, context| {
        for (row, found) in found[0].values::<f32>().unwrap().chunks(SIZES[2]).enumerate() {
            assert!(
                found[5] == bias[5] && (found == bias) == (row % 2 == 0),
                "{context}: row {row}"
            );
        }
    });
}

#[test]
fn weights_that_pairing_would_spoil_are_declined_with_the_reason() {
    type Weight = fn(usize, usize, f32) -> f32;
    let cases: [(Weight, &str); 6] = [
        // Few filters live, and those are pruned.
        (
            |k, column, w| if column % 35 != 2 || (k + column / 35) % 3 == 0 { 0.0 } else { w },
            "leave out inputs",
        ),
        (
            |k, column, w| if column > 20 && (k + column) % 5 == 0 { 0.0 } else { w },
            "leave out inputs",
        ),
        (|k, column, w| if (k + 3 * column) % 11 == 0 { 0.0 } else { w }, "leave out inputs"),
        (|k, column, w| if k % 2 == column % 2 { 0.0 } else { w }, "leave out inputs"),
        (|_, _, w| (w * 20.0).floor() * 2.0 + 1.0, "small integers"),
        (|_, _, w| w.abs(), "one sign"),
    ];
    for (weight, reason) in cases {
        let (mut net, y, _) = dense(|_, _, x| x, weight);
        net.output(y);
        for steps in net.check(&[Some("dense-paired")], 1) {
            assert_eq!(steps[0].algorithm, "dense");
            assert!(
                steps[0].declined.iter().any(|other| other.reason.contains(reason)),
                "{steps:?}"
            );
        }
    }
}

#[test]
fn asking_for_the_direct_algorithm_forms_every_product() {
    let mut net = Net::default();
    let x = net.input(&[1, 512, 14, 14]);
    let weights = net.weights(&[256, 512, 1, 1], true);
    let y = net.op(Conv { window: Window::default(), groups: 1 }, &[x, weights]);
    net.output(y);
    for steps in net.check(&[Some("direct")], 1) {
        assert_eq!(steps[0].multiplications, 512 * 256 * 14 * 14);
    }
}

#[test]
fn one_hot_rows_give_their_weights_exactly() {
    let (mut net, y, _) = dense(|row, k, _| f32::from(k == 7 * row), |_, _, w| w);
    net.output(y);
    net.check_within(0.0, &[Some("dense-paired")], 2, Grouping::Cheapest);
}
