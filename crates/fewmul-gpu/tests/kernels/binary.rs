//! Binary layers, which have to be exact on every path.

use std::collections::HashSet;

use fewmul_compiler::{Goal, Grouping, StepReport};
use fewmul_gpu::{Format, Gpu, Overrides, probe, self_test};
use fewmul_ir::{
    Budget, Tensor,
    ops::{Binary, Concat, Edge, MatMul, Pad, Padding, Window},
};
use proptest::prelude::*;

use crate::harness::*;

/// A target for each way of counting, and the popcount kernel at both wave widths.
const PATHS: [(&str, &str); 4] = [
    ("sm_75", "binary-xor"),
    ("sm_90", "binary-and"),
    ("sm_120", "binary-popcount"),
    ("gfx942", "binary-popcount"),
];

/// Those targets with their algorithms, or every binary algorithm that the chosen device has.
fn paths() -> Vec<(&'static str, &'static str)> {
    let Some(name) = chosen() else { return PATHS.to_vec() };
    let cases = self_test::cases(&open(name).0.hardware.target, Format::Fp32).into_iter();
    let paths = cases.map(|case| case.algorithm).filter(|own| own.starts_with("binary"));
    let mut paths = Vec::from_iter(paths.map(|path| (name, path)));
    paths.dedup();
    paths
}

/// Gives the steps on the last path.
fn check_exactly(
    net: &Net,
    overrides: Overrides,
    grouping: Grouping,
    layers: usize,
) -> Vec<StepReport> {
    let on_path = |(target, path): (_, &str)| {
        let gpu = Gpu::new(open(target).0, Format::Fp32, false).unwrap().with_overrides(overrides);
        let plan = plan(
            net,
            &gpu,
            Goal { grouping, preferred: Some(path.parse().unwrap()), ..Goal::default() },
            Budget::UNLIMITED,
        )
        .unwrap();
        assert_matches(net, &run(net, &plan).unwrap(), 0.0);
        let steps = Vec::from_iter(plan.steps().cloned());
        assert!(steps.iter().all(|step| step.device == gpu.device.name), "{steps:?}");
        assert_eq!(steps.iter().filter(|step| step.algorithm == path).count(), layers, "{steps:?}");
        steps
    };
    Vec::from_iter(paths().into_iter().map(on_path)).pop().unwrap()
}

fn widths() -> impl Strategy<Value = usize> {
    prop_oneof![8..70usize, 120..140usize, Just(256), Just(290)]
}

fn same() -> Window {
    Window { padding: Padding::SameUpper, ..Window::default() }
}

proptest! {
    #![proptest_config(config(5))]

    #[test]
    fn a_layer_of_any_geometry(
        setup in setup(), pattern in sign_pattern(), channels in widths(), filters in 1..70usize, sides in sides(),
        fill in prop::option::of(prop::sample::select(vec![-1f32, 1.0])),
    ) {
        let mut net = Net::default();
        let x = net.coarse_input(&shape(&[2, channels], &sides, |side| side.size));
        let (mut x, mut window) = (net.sign(x, pattern), window(&sides));
        if let Some(fill) = fill {
            let ends = [0, 1].map(|end| Vec::from_iter([0, 0].into_iter().chain(sides.iter().map(|side| side.pads[end] as i64))));
            let magnitude = if matches!(pattern, SignPattern::Halved) { 0.5 } else { 1.0 };
            let operands = [x, net.integers(&ends.concat()), net.pick(&[], &[fill * magnitude])];
            (x, window.padding) = (net.op(Pad(Edge::Constant), &operands), Padding::default());
        }
        let y = net.binary_conv(x, &shape(&[filters, channels], &sides, |side| side.kernel), window);
        prop_assume!(net.shape(y).is_some_and(|shape| !shape.contains(&0)));
        net.output(y);
        check_exactly(&net, setup.overrides, Grouping::Cheapest, 1);
    }

    #[test]
    fn layers_with_norms_pooling_and_a_classifier(
        setup in setup(), patterns in [sign_pattern(), sign_pattern()], (a, b) in (widths(), widths()), rows in 3..8usize,
        before: bool, after: bool, transposed: bool, is_fused in prop::bool::weighted(0.8),
    ) {
        let mut net = Net::default();
        let x = net.coarse_input(&[2, a, rows, 6]);
        let x = net.sign(x, patterns[0]);
        let mut y = net.binary_conv(x, &[b, a, 3, 3], same());
        y = if before { net.normalise(y, b) } else { y };
        y = net.max_pool(y, 2);
        y = if after { net.normalise(y, b) } else { y };
        y = net.sign(y, patterns[1]);
        let depth = net.shape(y).unwrap()[1..].iter().product();
        y = net.flatten(y);
        let scores = net.dense(y, [depth, 10], transposed);
        net.output(scores);
        check_exactly(&net, setup.overrides, if is_fused { Grouping::Cheapest } else { Grouping::Separate }, 2);
    }
}

/// Each shape has several blocks down and across with ragged last ones. The first layer has long
/// steps and pools, and the second has an odd number of blocks along K.
#[test]
fn every_block_shape_is_exact() {
    let mut net = Net::default();
    let x = net.coarse_input(&[1, 136, 18, 17]);
    let x = net.sign(x, SignPattern::Sign);
    let mut y = net.binary_conv(x, &[40, 136, 3, 3], same());
    y = net.sign(y, SignPattern::Sign);
    y = net.max_pool(y, 2);
    y = net.binary_conv(y, &[133, 40, 3, 3], same());
    net.output(y);
    let mut schedules = HashSet::new();
    for shape in 0..5 {
        let overrides = Overrides { blocks: Some(shape), ..Overrides::default() };
        let steps = check_exactly(&net, overrides, Grouping::Greedy, 2);
        schedules.insert(steps.last().unwrap().schedule.clone());
    }
    assert_eq!(schedules.len(), 5, "{schedules:?}");
}

/// The window has too many taps for a mask of one word, and some outputs see only padding.
#[test]
fn a_large_window_is_exact() {
    let mut net = Net::default();
    let x = net.coarse_input(&[1, 16, 5, 9]);
    let x = net.sign(x, SignPattern::Sign);
    let padding = Padding::Explicit(vec![[8, 3], [2, 12]]);
    let window = Window { padding, strides: vec![1, 2], dilations: vec![1, 2] };
    let y = net.binary_conv(x, &[8, 16, 7, 5], window);
    net.output(y);
    check_exactly(&net, Overrides::default(), Grouping::Cheapest, 1);
}

/// Sums of this many signs do not fit beside the bias that otherwise makes floats of them.
#[test]
fn a_very_deep_layer_is_exact() {
    let (mut net, depth) = (Net::default(), 11 << 17);
    let x = net.feed(Tensor::new([1, depth], vec![1f32; depth]).unwrap());
    let x = net.sign(x, SignPattern::AtLeast);
    let weights = net.pick(&[depth, 1], &[1.0]);
    let y = net.op(MatMul { transposed: [false; 2] }, &[x, weights]);
    net.output(y);
    check_exactly(
        &net,
        Overrides { blocks: Some(4), ..Overrides::default() },
        Grouping::Cheapest,
        1,
    );
}

#[test]
fn only_a_block_with_a_zero_multiplies_that_plane_and_no_bank_conflicts() {
    for (target, path) in PATHS.into_iter().filter(|_| chosen().is_none()) {
        let counts = |zeros: usize, shape| {
            let (mut net, sizes) = (Net::default(), [1, 64, 20, 20]);
            let values =
                (0..64 * 400).rev().map(|i| if i < zeros { 0.0 } else { (i % 3) as f32 - 0.5 });
            let x = net.feed(Tensor::new(sizes, values.collect()).unwrap());
            let x = net.sign(x, SignPattern::Sign);
            let y = net.binary_conv(x, &[32, 64, 3, 3], same());
            net.output(y);
            let overrides = Overrides { blocks: Some(shape), ..Overrides::default() };
            check(&net, target, Setup { format: Format::Fp32, overrides }, Some(path)).1
        };
        let [none, one, all] = [0, 1, 400].map(|zeros| counts(zeros, 3).shared_bytes);
        assert!(none < one && one - none < (all - none) / 2, "{target}: {none}, {one}, {all}");
        for shape in 0..5 {
            assert_eq!(counts(1, shape).bank_conflicts, 0, "{target}, shape {shape}");
        }
    }
}

#[test]
fn a_layer_with_the_schedule_of_an_earlier_release_is_planned_again() {
    let mut net = Net::default();
    let x = net.coarse_input(&[1, 64, 8, 8]);
    let x = net.sign(x, SignPattern::Sign);
    let y = net.binary_conv(x, &[16, 64, 3, 3], same());
    net.output(y);
    let gpu = Gpu::new(open(one("sm_90")).0, Format::Fp32, false).unwrap();
    let fresh = plan(&net, &gpu, Goal::default(), Budget::UNLIMITED).unwrap().decisions();
    let mut earlier = fresh.clone();
    earlier[0].last_mut().unwrap().schedule = "32 pixels to a wave".parse().unwrap();
    let goal = Goal { earlier: &earlier, ..Goal::default() };
    let again = plan(&net, &gpu, goal, Budget::UNLIMITED).unwrap();
    assert_eq!(again.decisions(), fresh);
    assert_matches(&net, &run(&net, &again).unwrap(), 0.0);
}

#[test]
fn threshold_pooling_and_shortcuts_are_fused_and_signs_stay_packed() {
    let mut net = Net::default();
    let x = net.coarse_input(&[1, 64, 8, 8]);
    let mut y = net.sign(x, SignPattern::Sign);
    y = net.binary_conv(y, &[64, 64, 3, 3], same());
    y = net.normalise(y, 64);
    y = net.op(Binary::Add, &[y, x]);
    net.output(y);
    y = net.sign(y, SignPattern::AtLeast);
    y = net.binary_conv(y, &[64, 64, 3, 3], same());
    y = net.max_pool(y, 2);
    y = net.normalise(y, 64);
    y = net.sign(y, SignPattern::Sign);
    y = net.binary_conv(y, &[16, 64, 3, 3], same());
    net.output(y);
    let steps = check_exactly(&net, Overrides::default(), Grouping::Greedy, 3);
    let operators = Vec::from_iter(steps.iter().map(|step| step.operators.join("+")));
    let fused = [
        "Threshold",
        "Conv+BatchNormalization+Add",
        "Threshold",
        "Conv+Threshold+MaxPool+Threshold",
        "Conv",
    ];
    assert_eq!(operators, fused);
    if open(one("sm_90")).1.is_some() {
        let (steps, counts) = check(&net, one("sm_90"), Format::Fp32, None);
        assert_eq!(counts.launches, steps.len() as u64, "nothing is unpacked or packed again");
    }
}

#[test]
fn fp16_changes_no_sign() {
    let mut net = Net::default();
    let x = net.input(&[1, 8, 12, 12]);
    let first = net.conv(x, 8, 64, 3);
    let mut y = net.sign(first, SignPattern::Sign);
    y = net.with(Binary::Mul, y, 1e-8);
    y = net.op(Concat(1), &[y, y]);
    y = net.binary_conv(y, &[64, 128, 3, 3], same());
    y = net.op(Binary::Add, &[y, first]);
    y = net.sign(y, SignPattern::Sign);
    y = net.binary_conv(y, &[16, 64, 3, 3], same());
    net.output(y);
    let other = net.conv(first, 64, 8, 3);
    net.output(other);
    check(&net, one("sm_90"), Format::Fp16, None);
}

#[test]
fn the_microbenchmark_makes_all_the_products_that_it_reports() {
    for (target, stride) in [("sm_75", 1), ("sm_90", 3), ("gfx942", 48)] {
        let gpu = Gpu::new(open(one(target)).0, Format::Fp32, false).unwrap();
        for own in probe::bit_stride(&gpu, stride, 50).unwrap() {
            assert_eq!(2 * own.ones, own.products, "{}", own.path);
        }
    }
}
