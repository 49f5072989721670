//! No value outside an output's window may spoil it: zero patches, outliers, NaN and infinity.

use fewmul_compiler::Grouping;
use fewmul_ir::{
    DType, Tensor,
    ops::{Activation, Binary, Conv, Padding, Window},
};
use proptest::prelude::*;

use crate::harness::*;

fn side(
    size: impl Strategy<Value = usize>,
    kernel: impl Strategy<Value = usize>,
    stride: impl Strategy<Value = usize>,
    dilation: impl Strategy<Value = usize>,
) -> impl Strategy<Value = Side> {
    (size, kernel, stride, dilation, [0..4usize, 0..4usize]).prop_map(
        |(size, kernel, stride, dilation, pads)| Side { size, kernel, stride, dilation, pads },
    )
}

pub fn three_by_three() -> impl Strategy<Value = Vec<Side>> {
    let dilation = prop_oneof![4 => Just(1), 1 => 2..5usize];
    prop::collection::vec(side(3..30usize, Just(3), Just(1), dilation), 2)
}

pub fn any_filter() -> impl Strategy<Value = Vec<Side>> {
    let of = |rank, size, kernel| {
        let step = || prop_oneof![3 => Just(1), 1 => 2..4usize];
        prop::collection::vec(side(size, kernel, step(), step()), rank)
    };
    prop_oneof![1 => of(1, 20..90usize, 2..20usize), 3 => of(2, 8..24, 1..10), 1 => of(3, 3..9, 1..4)]
}

fn picture() -> impl Strategy<Value = Vec<Side>> {
    let width = prop_oneof![6 => 42..80usize, 1 => 520..560usize];
    let [down, across] = [(4..30usize).boxed(), width.boxed()]
        .map(|size| side(size, 2..12usize, 1..3usize, Just(1)));
    vec![down, across]
}

pub fn widths() -> impl Strategy<Value = [usize; 3]> {
    prop_oneof![
        3 => (channels(), channels()).prop_map(|(channels, filters)| [1, channels, filters]),
        1 => [2..5usize, 1..20usize, 2..20usize],
    ]
}

fn check(layer: &BlemishedLayer, algorithms: &[&str]) -> Result<(), TestCaseError> {
    let case = layer.build().ok_or(TestCaseError::reject("no window"))?;
    let algorithms = Vec::from_iter(algorithms.iter().map(|&name| Some(name)));
    case.net.run_each(&algorithms, layer.setting.threads, Grouping::Greedy, |found, context| {
        case.assert_matches(&found[0], 1e-4, context);
    });
    Ok(())
}

proptest! {
    #![proptest_config(config(150))]

    #[test]
    fn tiles(layer in blemished_layer(three_by_three(), widths())) {
        check(&layer, &["direct", "winograd-f2", "winograd-f4", "winograd-f6"])?;
    }

    #[test]
    fn tiles_of_any_filter(layer in blemished_layer(any_filter(), widths())) {
        let tiles = ["winograd-f2", "winograd-f3", "winograd-f4", "winograd-f5", "winograd-f6", "winograd-f7"];
        check(&layer, &tiles)?;
    }

    #[test]
    fn pictures(layer in blemished_layer(picture(), [1..2usize, 1..5usize, 1..40usize])) {
        check(&layer, &["winograd-planar"])?;
    }
}

/// Each strip's kernels judge their own rows, and the second layer reads what the first has mended.
#[test]
fn a_nan_reaches_only_its_own_windows_through_strips() {
    let mut net = Net::default();
    let x = net.input(&[1, 24, 60, 40]);
    let mut values = net.inputs[0].values::<f32>().unwrap().to_vec();
    (3..60).step_by(11).for_each(|row| values[row * 40 + row / 2] = f32::NAN);
    net.inputs[0] = Tensor::new([1, 24, 60, 40], values).unwrap();
    let y = net.conv(x, 24, 24, 3);
    let y = net.op(Activation::RELU, &[y]);
    let y = net.conv(y, 24, 24, 3);
    net.output(y);
    let tiles = [Some("winograd-f2"), Some("winograd-f4"), Some("winograd-f6")];
    for steps in net.check_grouped(&tiles, 3, Grouping::Greedy) {
        assert!(steps[0].schedule.starts_with("strips") && steps[0].algorithm.contains("winograd"));
    }
}

/// A weight, from its tap and a random number.
type Weight = fn(usize, f32) -> f32;

/// A layer on a map of zeros and ones.
fn on_a_mask(channels: usize, is_constant: bool, weight: Weight) -> (Net, fewmul_ir::NodeId) {
    let sample = |shape: [usize; 4], value: &dyn Fn(usize, f32) -> f32| {
        let random = Tensor::sample(DType::F32, &shape, 1).unwrap();
        let values = random.values::<f32>().unwrap().iter().enumerate();
        Tensor::new(shape, values.map(|(i, &x)| value(i % 9, x)).collect()).unwrap()
    };
    let mut net = Net::default();
    let x = net.feed(sample([1, channels, 20, 24], &|_, x| f32::from(x > 0.0)));
    let weights = sample([16, channels, 3, 3], &weight);
    let weights = if is_constant { net.graph.add_constant(weights) } else { net.feed(weights) };
    let window = Window { padding: Padding::SameUpper, ..Window::default() };
    let y = net.op(Conv { window, groups: 1 }, &[x, weights]);
    (net, y)
}

#[test]
fn counts_are_exact_whether_the_weights_are_constant_or_not() {
    for (channels, is_constant) in [(3, true), (3, false), (32, true), (32, false)] {
        let (mut net, count) = on_a_mask(channels, is_constant, |_, _| 1.0);
        // Folded into the weights, this would be rounded at every tap.
        let ninth = net.graph.add_constant(Tensor::scalar(1f32 / 9.0));
        let y = net.op(Binary::Mul, &[count, ninth]);
        net.output(y);
        net.check_within(0.0, &[None, Some("winograd")], 2, Grouping::Cheapest);
    }
}

#[test]
fn sums_of_wide_integers_are_exact() {
    for is_constant in [true, false] {
        let (mut net, sum) = on_a_mask(32, is_constant, |_, w| (w * 2e4).round());
        net.output(sum);
        net.check_within(0.0, &[None, Some("winograd")], 2, Grouping::Cheapest);
    }
}

#[test]
fn an_infinite_weight_gives_what_the_reference_does() {
    for (channels, is_constant) in [(3, true), (3, false), (32, true), (32, false)] {
        let (mut net, y) =
            on_a_mask(channels, is_constant, |_, w| if w > 1.72 { f32::INFINITY } else { w });
        net.output(y);
        net.check(&[Some("winograd")], 2);
    }
}

#[test]
fn a_declined_filter_gives_the_reason() {
    let cases: [(Weight, &str); 3] = [
        (|tap, w| if tap < 4 { w } else { 0.0 }, "masked taps"),
        (|_, w| w.round(), "small integers"),
        (|_, w| w.abs() / 3.0, "one sign"),
    ];
    for (weight, reason) in cases {
        let (mut net, y) = on_a_mask(32, true, weight);
        net.output(y);
        for steps in net.run_each(&[None], 1, Grouping::Cheapest, |_, _| ()) {
            assert!(matches!(&*steps[0].algorithm, "direct" | "direct-patch"), "{steps:?}");
            assert!(
                steps[0].declined.iter().any(|other| other.reason.contains(reason)),
                "{steps:?}"
            );
        }
    }
}
