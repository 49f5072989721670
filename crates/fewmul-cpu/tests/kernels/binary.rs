//! Binary layers.

use fewmul_compiler::{Grouping, StepReport};
use fewmul_ir::{
    Tensor,
    ops::{Activation, Binary, Concat, Conv, Edge, MatMul, Pad, Padding, Transpose, Window},
};
use proptest::prelude::*;

use crate::harness::*;

/// Asserts exact results with and without fusion, and gives the algorithms of a fused plan.
fn check_exactly(net: &Net, threads: usize) -> Vec<String> {
    net.check_within(0.0, &[None], threads, Grouping::Separate);
    let plans = net.check_within(0.0, &[None], threads, Grouping::Cheapest);
    plans[0].iter().map(|step| step.algorithm.clone()).collect()
}

fn same() -> Window {
    Window { padding: Padding::SameUpper, ..Window::default() }
}

fn count(algorithms: &[String], name: &str) -> usize {
    algorithms.iter().filter(|own| *own == name).count()
}

proptest! {
    #![proptest_config(config(120))]

    #[test]
    fn a_convolution_of_any_geometry(
        sides in sides(), batch in 1..3usize, channels in channels(), filters in channels(), pattern in sign_pattern(),
        fill in prop::option::of(prop::sample::select(vec![-1f32, 0.0, 1.0])), threads in threads(),
    ) {
        let mut net = Net::default();
        let x = net.coarse_input(&shape(&[batch, channels], &sides, |side| side.size));
        let (mut x, mut window) = (net.sign(x, pattern), window(&sides));
        if let Some(fill) = fill {
            let ends = [0, 1].map(|end| [vec![0, 0], sides.iter().map(|side| side.pads[end] as i64).collect()].concat());
            let magnitude = if let SignPattern::Halved = pattern { 0.5 } else { 1.0 };
            let operands = [x, net.integers(&ends.concat()), net.pick(&[], &[fill * magnitude])];
            (x, window.padding) = (net.op(Pad(Edge::Constant), &operands), Padding::default());
        }
        let y = net.binary_conv(x, &shape(&[filters, channels], &sides, |side| side.kernel), window);
        prop_assume!(net.shape(y).is_some());
        net.output(y);
        prop_assert_eq!(count(&check_exactly(&net, threads), "binary"), 1);
    }

    #[test]
    fn signs_stay_packed_through_normalisation_and_pooling(
        [a, b, c] in [channels(), channels(), channels()], [rows, columns] in [1..9usize, 1..12usize],
        [first, second] in [sign_pattern(), sign_pattern()], [before, after, last] in any::<[bool; 3]>(), pools in 0..3usize,
        kernel in 2..4usize, padded: bool, threads in threads(),
    ) {
        let mut net = Net::default();
        let x = net.coarse_input(&[2, a, rows + 2, columns + 2]);
        let x = net.sign(x, first);
        let mut y = net.binary_conv(x, &[b, a, 3, 3], if padded { same() } else { Window::default() });
        y = if before { net.normalise(y, b) } else { y };
        y = if pools == 1 { net.max_pool(y, kernel) } else { y };
        y = if after { net.normalise(y, b) } else { y };
        y = net.sign(y, second);
        y = if pools == 2 { net.max_pool(y, kernel) } else { y };
        y = if last {
            let (depth, flat) = (net.shape(y).unwrap()[1..].iter().product(), net.flatten(y));
            net.dense(flat, [depth, c], padded)
        } else {
            net.binary_conv(y, &[c, b, 2, 2], same())
        };
        net.output(y);
        let algorithms = check_exactly(&net, threads);
        prop_assert_eq!(count(&algorithms, "binary"), 2);
        prop_assert!(algorithms.iter().all(|name| name.starts_with("binary") || name == "threshold" || name == "view"), "{:?}", algorithms);
        // Besides the input's, only the one that flips channels after the pooling.
        prop_assert!(count(&algorithms, "threshold") <= 1 + usize::from(pools == 1 && after), "{:?}", algorithms);
    }

    #[test]
    fn shortcuts_and_prelu_run_in_the_layer(channels in channels(), size in 1..10usize, pattern in sign_pattern(), threads in threads()) {
        let mut net = Net::default();
        let mut x = net.coarse_input(&[1, channels, size, size + 1]);
        for _ in 0..2 {
            let mut each = |op, x, choices: &[f32]| {
                let values = net.pick(&[channels, 1, 1], choices);
                net.op(op, &[x, values])
            };
            let shifted = each(Binary::Add, x, &[0.0, 0.5, -1.0]);
            let signs = net.sign(shifted, pattern);
            let y = net.binary_conv(signs, &[channels, channels, 3, 3], same());
            let y = net.normalise(y, channels);
            x = net.op(Binary::Add, &[y, x]);
            for (op, choices) in [(Binary::Sub, [1.0, -0.5]), (Binary::PRelu, [0.25, -0.5]), (Binary::Div, [2.0, -1.0])] {
                let values = net.pick(&[channels, 1, 1], &choices);
                x = net.op(op, &[x, values]);
            }
        }
        net.output(x);
        prop_assert_eq!(check_exactly(&net, threads), ["threshold", "binary", "threshold", "binary"]);
    }

    #[test]
    fn products(
        leading in prop::collection::vec(1..9usize, 0..3), depth in prop_oneof![1..200usize, 2000..2100usize], [middle, columns] in [channels(), channels()],
        transposed: bool, pattern in sign_pattern(), threads in threads(),
    ) {
        let mut net = Net::default();
        let mut y = net.coarse_input(&[leading, vec![depth]].concat());
        for sizes in [[depth, middle], [middle, columns]] {
            let signs = net.sign(y, pattern);
            let operands = [net.dense(signs, sizes, transposed), net.pick(&sizes[1..], &[0.0, 1.0, -2.0])];
            y = net.op(Binary::Add, &operands);
        }
        net.output(y);
        prop_assert_eq!(check_exactly(&net, threads), ["threshold", "binary", "binary"]);
    }

    #[test]
    fn a_float_layer_keeps_its_zeros(sides in sides(), channels in 1..6usize, filters in channels(), pattern in sign_pattern(), threads in threads()) {
        let mut net = Net::default();
        let x = net.coarse_input(&shape(&[2, channels], &sides, |side| side.size));
        let weights = net.pick(&shape(&[filters, channels], &sides, |side| side.kernel), &[-1.0, 0.0, 0.5, 1.0]);
        let y = net.op(Conv { window: window(&sides), groups: 1 }, &[x, weights]);
        prop_assume!(net.shape(y).is_some());
        let signs = net.sign(y, pattern);
        let y = net.binary_conv(signs, &shape(&[7, filters], &sides, |_| 1), Window::default());
        net.output(y);
        check_exactly(&net, threads);
    }

    #[test]
    fn a_picture_goes_straight_to_bits(
        [channels, stride] in [1..5usize, 1..3usize], kernel in [1..6usize, 2..6usize], rows in 1..12usize, columns in prop_oneof![32..50usize, 520..540usize],
        filters in channels(), pattern in sign_pattern(), threads in threads(),
    ) {
        let mut net = Net::default();
        let operands = [
            net.coarse_input(&[2, channels, rows, columns]),
            net.pick(&[filters, channels, kernel[0], kernel[1]], &[-1.0, 0.0, 0.5, 1.0]),
            net.pick(&[filters], &[0.0, 0.5, -1.0]),
        ];
        let y = net.op(Conv { window: Window { strides: vec![stride; 2], ..same() }, groups: 1 }, &operands);
        let y = net.normalise(y, filters);
        let signs = net.sign(y, pattern);
        let y = net.binary_conv(signs, &[3, filters, 1, 1], Window::default());
        net.output(y);
        let greedy = net.check_within(0.0, &[None], threads, Grouping::Greedy);
        prop_assert_eq!(&greedy[0][0].algorithm, "direct-threshold");
    }

    #[test]
    fn activations_between_the_stages(channels in channels(), order in Just([0, 1, 2, 3, 4]).prop_shuffle(), threads in threads()) {
        let mut net = Net::default();
        let [x, other] = [(); 2].map(|()| net.coarse_input(&[1, channels, 7, 6]));
        let signs = net.sign(x, SignPattern::Sign);
        let mut y = net.binary_conv(signs, &[channels, channels, 3, 3], same());
        for stage in order {
            y = match stage {
                0 => net.op(Binary::Add, &[y, x]),
                1 => net.op(Binary::Add, &[other, y]),
                2 => net.op(Activation::LeakyRelu(0.5), &[y]),
                3 => net.op(Activation::Clamp { low: -9.0, high: 12.0 }, &[y]),
                _ => net.normalise(y, channels),
            };
        }
        net.output(y);
        prop_assert_eq!(check_exactly(&net, threads), ["threshold", "binary"]);
    }
}

#[test]
fn signs_that_floats_need_are_unpacked() {
    let mut net = Net::default();
    let parts = [40, 9].map(|channels| {
        let x = net.coarse_input(&[2, channels, 5, 5]);
        net.sign(x, SignPattern::Sign)
    });
    let joined = net.op(Concat(1), &parts);
    let turned = net.op(Transpose(Some(vec![0, 1, 3, 2])), &[joined]);
    let y = net.binary_conv(turned, &[5, 49, 3, 3], same());
    let pooled = net.max_pool(parts[0], 2);
    [y, parts[1], pooled].into_iter().for_each(|id| net.output(id));
    assert_eq!(count(&check_exactly(&net, 2), "binary"), 1);
}

#[test]
fn a_very_long_sum_overflows_no_counter() {
    let mut net = Net::default();
    let x = net.feed(Tensor::new([5, 70_001], vec![-1f32; 5 * 70_001]).unwrap());
    let operands = [net.sign(x, SignPattern::AtLeast), net.pick(&[70_001, 33], &[1.0])];
    let y = net.op(MatMul { transposed: [false; 2] }, &operands);
    net.output(y);
    assert_eq!(check_exactly(&net, 1), ["threshold", "binary"]);
}

#[test]
fn a_layer_that_stays_on_floats_says_why() {
    let reason = |is_signed: bool, choices: &[f32], groups: usize, preferred| {
        let mut net = Net::default();
        let x = net.coarse_input(&[1, 8, 5, 5]);
        let operands = [
            if is_signed { net.sign(x, SignPattern::Sign) } else { x },
            net.pick(&[8, 8 / groups, 3, 3], choices),
        ];
        let y = net.op(Conv { window: same(), groups }, &operands);
        net.output(y);
        let StepReport { declined, .. } = net.check(&[preferred], 1)[0].pop().unwrap();
        declined
            .into_iter()
            .find(|other| other.algorithm == "binary")
            .map(|other| other.reason)
            .unwrap_or_default()
    };
    assert!(reason(false, &[-1.0, 1.0], 1, None).contains("its input is not"));
    assert!(reason(true, &[-1.0, 0.0, 1.0], 1, None).contains("magnitude"));
    assert!(reason(true, &[-1.0, 1.0], 2, None).contains("groups"));
    assert!(reason(true, &[-1.0, 1.0], 1, Some("direct")).contains("asked for"));
    assert_eq!(reason(false, &[-1.0, 0.5], 1, None), "");
}
