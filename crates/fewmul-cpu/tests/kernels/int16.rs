//! Float layers in 16-bit fixed point, with and without the dot products.

use fewmul_compiler::{Grouping, StepReport};
use fewmul_cpu::{Cpu, Isa};
use fewmul_ir::{
    DType, NodeId, Tensor, index,
    ops::{Activation, Conv, ConvTranspose, MatMul, Padding, Window},
    reference,
};
use proptest::prelude::*;

use crate::{
    harness::*,
    own_windows::{any_filter, three_by_three, widths},
};

const TOLERANCE: f64 = 1e-3;
const ONE_BY_ONE: &str = "direct-1x1-int16";
const THREE_BY_THREE: [&str; 3] = ["direct-int16", "winograd-f2-int16", "winograd-f4-int16"];

/// Hands `judge` the outputs of each form of each ISA under `algorithm`, and returns the steps of those plans.
fn run_each(
    net: &Net,
    algorithm: &str,
    threads: usize,
    judge: impl Fn(&[Tensor], &str),
) -> Vec<Vec<StepReport>> {
    let mut forms = Vec::from_iter(Isa::available().into_iter().flat_map(Isa::integer_forms));
    // The portable ISA has one kernel for both of its forms.
    forms.pop();
    let run = |form: fewmul_cpu::IntegerIsa| {
        let cpu = Cpu::new(form.isa(), threads).with_int16(form);
        let (found, steps) = run_on(net, &cpu, Some(algorithm), Grouping::Greedy);
        judge(&found, &format!("{} {algorithm}", form.name()));
        steps
    };
    forms.into_iter().map(run).collect()
}

fn takes(plans: &[Vec<StepReport>], algorithm: &str) -> bool {
    let has = |step: &StepReport| step.algorithm.split('+').any(|own| own == algorithm);
    plans.iter().all(|steps| steps.iter().any(has))
}

/// Asserts that `algorithm` runs, and agrees with the reference.
fn check(net: &Net, algorithm: &str, threads: usize) -> Vec<Vec<StepReport>> {
    let plans = run_each(net, algorithm, threads, within(net, TOLERANCE));
    assert!(takes(&plans, algorithm), "{algorithm} is not in {plans:?}");
    plans
}

fn direct_name(sides: &[Side]) -> &'static str {
    if sides.iter().all(|side| side.kernel == 1) { ONE_BY_ONE } else { "direct-int16" }
}

/// Groups, and the channels and filters in each. Up to four channels would make a stem, and some fill several blocks.
fn grouping() -> impl Strategy<Value = (usize, usize, usize)> {
    prop_oneof![
        5 => (Just(1), channels().prop_map(|channels| channels + 4), channels()),
        1 => (1..3usize, 250..600usize, 1..20usize),
        2 => (2..5usize, 3..20usize, 1..20usize),
    ]
}

proptest! {
    #![proptest_config(config(80))]

    #[test]
    fn direct(
        sides in sides(), (groups, channels, filters) in grouping(), batch in 1..3usize, biased: bool,
        setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[batch, groups * channels], &sides, |s| s.size), &setting);
        let weights = net.weights(&shape(&[groups * filters, channels], &sides, |s| s.kernel), true);
        let operands = [x, weights, net.constant(&[groups * filters])];
        let y = net.op(Conv { window: window(&sides), groups }, &operands[..2 + usize::from(biased)]);
        prop_assume!(net.shape(y).is_some());
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        check(&net, direct_name(&sides), setting.threads);
    }

    #[test]
    fn transposed(
        sides in sides(), (groups, channels, filters) in grouping(), batch in 1..3usize, extra in 0..3usize,
        setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[batch, groups * channels], &sides, |s| s.size.div_ceil(2)), &setting);
        let weights = net.weights(&shape(&[groups * channels, filters], &sides, |s| s.kernel), true);
        let operands = [x, weights, net.constant(&[groups * filters])];
        let output_padding = sides.iter().map(|side| extra % side.stride).collect();
        let op = ConvTranspose { window: window(&sides), groups, output_padding, output_sizes: vec![] };
        let y = net.op(op, &operands);
        prop_assume!(net.shape(y).is_some());
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        check(&net, "direct-transposed-int16", setting.threads);
    }

    #[test]
    fn dense(
        batch in prop::collection::vec(1..4usize, 0..3), rows in 1..140usize, depth in prop_oneof![5..70usize, 200..700usize],
        columns in channels(), [is_batched, transposed] in any::<[bool; 2]>(), setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.input(&[&batch[..], &[rows, depth]].concat());
        let matrix = if transposed { [columns + 1, depth] } else { [depth, columns + 1] };
        let weights = net.weights(&[if is_batched { &batch[..] } else { &[] }, &matrix].concat(), true);
        let y = net.op(MatMul { transposed: [false, transposed] }, &[x, weights]);
        let y = net.epilogue(y, &Setting { strided: false, ..setting });
        net.output(y);
        check(&net, "dense-int16", setting.threads);
    }

    #[test]
    fn winograd(
        sides in three_by_three(), (groups, channels, filters) in grouping(), pooled: bool, setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[1, groups * channels], &sides, |s| s.size), &setting);
        let operands = [x, net.weights(&[groups * filters, channels, 3, 3], true), net.constant(&[groups * filters])];
        let y = net.op(Conv { window: window(&sides), groups }, &operands);
        prop_assume!(net.shape(y).is_some());
        let mut y = net.epilogue(y, &setting);
        if pooled && net.shape(y).unwrap()[2..].iter().all(|&size| size > 1) {
            y = net.op(halving(), &[y]);
        }
        net.layer_output(y, &setting);
        for algorithm in &THREE_BY_THREE[1..] {
            check(&net, algorithm, setting.threads);
        }
    }

    #[test]
    fn winograd_for_any_filter(sides in any_filter(), [groups, channels, filters] in widths(), setting in setting()) {
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[1, groups * channels], &sides, |s| s.size), &setting);
        let weights = net.weights(&shape(&[groups * filters, channels], &sides, |s| s.kernel), true);
        let y = net.op(Conv { window: window(&sides), groups }, &[x, weights]);
        prop_assume!(net.shape(y).is_some());
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        let judge = within(&net, TOLERANCE);
        for outputs in 2..8 {
            run_each(&net, &format!("winograd-f{outputs}-int16"), setting.threads, &judge);
        }
    }

    /// Zero patches, outliers, NaN, infinity, and values whose squares fp32 cannot hold.
    #[test]
    fn each_output_keeps_to_its_own_window(
        layer in blemished_layer(prop_oneof![three_by_three(), any_filter()], widths()),
    ) {
        let layer = BlemishedLayer { has_constant_weights: true, ..layer };
        let case = layer.build().ok_or(TestCaseError::reject("no window"))?;
        let tiles = [("winograd-f2-int16", 2e-2), ("winograd-f4-int16", 2e-2)];
        for (algorithm, tolerance) in [(direct_name(&layer.sides), TOLERANCE)].into_iter().chain(tiles) {
            run_each(&case.net, algorithm, layer.setting.threads, |found, context| {
                case.assert_matches(&found[0], tolerance, context);
            });
        }
    }
}

/// Seeded values, each changed by `change(index, value)`.
fn sample(shape: &[usize], change: impl Fn(&[usize], f32) -> f32) -> Tensor {
    let random = Tensor::sample(DType::F32, shape, shape[0] as u64).unwrap();
    let mut values = random.values::<f32>().unwrap().iter();
    Tensor::new(shape, index::map_indices(shape, |at| change(at, *values.next().unwrap()))).unwrap()
}

/// A convolution that keeps the input's size, which is not yet an output.
fn layer(input: Tensor, weights: Tensor, is_constant: bool) -> (Net, NodeId) {
    let mut net = Net::default();
    let x = net.feed(input);
    let weights = if is_constant { net.graph.add_constant(weights) } else { net.feed(weights) };
    let window = Window { padding: Padding::SameUpper, ..Window::default() };
    let y = net.op(Conv { window, groups: 1 }, &[x, weights]);
    (net, y)
}

/// Runs a 1×1 and a 3×3 layer under each of their algorithms, and holds each filter's outputs to the tolerance on
/// their own, so that a large one cannot hide a small one. `input` and `weight` are as for [`sample`].
fn check_each_filter(
    channels: usize,
    input: impl Fn(&[usize], f32) -> f32,
    weight: impl Fn(&[usize], f32) -> f32,
) {
    const SIDE: usize = 16;
    for (kernel, algorithms) in [(1, &[ONE_BY_ONE][..]), (3, &THREE_BY_THREE)] {
        let weights = sample(&[24, channels, kernel, kernel], &weight);
        let (mut net, y) = layer(sample(&[1, channels, SIDE, SIDE], &input), weights, true);
        net.output(y);
        let expected = reference::run(&net.graph, &[net.inputs[0].view()]).unwrap();
        let planes = |all: &Tensor| {
            Vec::from_iter(
                all.values::<f32>()
                    .unwrap()
                    .chunks(SIDE * SIDE)
                    .map(|own| Tensor::vector(own.to_vec())),
            )
        };
        for algorithm in algorithms {
            let plans = run_each(&net, algorithm, 2, |found, context| {
                for (filter, (found, expected)) in
                    planes(&found[0]).iter().zip(planes(&expected[0])).enumerate()
                {
                    let error = reference::relative_error(found.view(), expected.view());
                    assert!(error <= TOLERANCE, "{context}: filter {filter} is {error:e} off");
                }
            });
            assert!(takes(&plans, algorithm), "{plans:?}");
        }
    }
}

#[test]
fn channels_and_filters_of_very_different_sizes_keep_their_digits() {
    let units: [fn(usize) -> f32; 4] = [
        |_| 1.0,
        |i| if i == 5 { 1e9 } else { 1.0 },
        |i| if i == 5 { 1e-5 } else { 1.0 },
        |i| 10f32.powi(i as i32 * 5 % 7 - 3),
    ];
    for unit in units {
        for gain in [units[0], units[2], units[3]] {
            check_each_filter(64, |at, x| x * unit(at[1]), |at, w| w / unit(at[1]) / gain(at[0]));
        }
    }
}

#[test]
fn a_dead_filter_has_no_say_in_the_balance() {
    let unit = |channel: usize| if channel == 5 { 1e6 } else { 1.0 };
    let weight =
        |at: &[usize], w: f32| if at[0].is_multiple_of(2) { w * 1e-25 } else { w / unit(at[1]) };
    for kernel in [1, 3] {
        let input = sample(&[1, 32, 12, 12], |at, x| x * unit(at[1]));
        let (mut net, y) = layer(input, sample(&[16, 32, kernel, kernel], weight), true);
        net.output(y);
        check(&net, if kernel == 1 { ONE_BY_ONE } else { "winograd-f4-int16" }, 2);
    }
}

#[test]
fn a_channel_that_no_filter_reads_takes_no_digits() {
    for junk in [1e6, f32::MAX] {
        let input = |at: &[usize], x| if at[1] == 7 { junk } else { x };
        check_each_filter(40, input, |at, w| if at[1] == 7 { 0.0 } else { w });
    }
}

#[test]
fn the_size_of_the_inputs_and_the_weights_does_not_matter() {
    for (input, weight) in
        [(1e-12, 1e-15), (1e-16, 1.0), (1e-30, 1e10), (1e17, 1e10), (1e30, 1e-15)]
    {
        check_each_filter(20, |_, x| x * input, |_, w| w * weight);
    }
}

/// A row that is parallel to a filter reaches the bound on a block's sum, and a lone value that on an element.
#[test]
fn no_sum_and_no_element_overflows() {
    for depth in [5, 64, 255, 256, 257, 1024] {
        let sign = |filter: usize, k: usize| {
            if (filter & k).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 }
        };
        let mut net = Net::default();
        let x = net.feed(sample(&[2, 16, depth], |at, _| match at[0] {
            0 => -3.3 * sign(at[1], at[2]),
            _ => 3.3 * f32::from(at[1] == at[2]),
        }));
        let weights = net.graph.add_constant(sample(&[depth, 8], |at, _| 0.7 * sign(at[1], at[0])));
        let y = net.op(MatMul { transposed: [false; 2] }, &[x, weights]);
        net.output(y);
        check(&net, "dense-int16", 1);
    }
}

#[test]
fn what_is_not_finite_gives_what_fp32_does_in_any_block() {
    for (wild, channel) in [(f32::INFINITY, 3), (f32::NEG_INFINITY, 599), (f32::NAN, 300)] {
        let input =
            sample(&[1, 600, 9, 9], |at, x| if at[1..] == [channel, 4, 4] { wild } else { x });
        // The second weight rounds to zero in 16 bits, and the first is zero.
        let weight = |at: &[usize], w: f32| {
            if at[1] == channel { w * [0.0, 1e-9, 1.0, 1.0, 1.0][at[0] % 5] } else { w }
        };
        let (mut net, y) = layer(input, sample(&[20, 600, 1, 1], weight), true);
        net.output(y);
        check(&net, ONE_BY_ONE, 2);
    }
}

#[test]
fn layers_run_in_strips_as_far_as_a_step_stays_within_the_limit() {
    for (channels, is_fused) in [(24, true), (128, false)] {
        let mut net = Net::default();
        let mut y = net.input(&[1, channels, 30, 20]);
        for _ in 0..2 {
            y = net.conv(y, channels, channels, 3);
            y = net.op(Activation::RELU, &[y]);
        }
        net.output(y);
        for steps in check(&net, "winograd-f4-int16", 3) {
            assert_eq!(steps[0].schedule.starts_with("strips"), is_fused, "{steps:?}");
        }
        assert!(check(&net, "direct-int16", 3).iter().all(|steps| steps.len() == 1));
    }
}

#[test]
fn packed_weights_take_half_the_memory() {
    for (kernel, algorithm) in [(1, "direct-1x1"), (3, "direct"), (3, "winograd-f4")] {
        let mut net = Net::default();
        let x = net.input(&[1, 256, 8, 8]);
        let y = net.conv(x, 256, 128, kernel);
        net.output(y);
        let in_floats = net.check(&[Some(algorithm)], 1)[0][0].weight_bytes;
        let in_int16 = check(&net, &format!("{algorithm}-int16"), 1)[0][0].weight_bytes;
        assert!((0.5..0.52).contains(&(in_int16 as f64 / in_floats as f64)), "{algorithm}");
    }
}

#[test]
fn a_layer_that_needs_fp32_stays_there_and_gives_the_reason() {
    type Weight = fn(&[usize], f32) -> f32;
    let cases: [(Weight, &str); 10] = [
        (|_, w| w, "every run"),
        (|_, w| w, "rounding that follow"),
        (|at, w| if at[2] < 2 { w } else { 0.0 }, "masked taps"),
        (|at, w| if at[0] / 8 == at[1] / 16 { w } else { 0.0 }, "most channels"),
        // A faint filter, or one that reads little else, hides that a channel is in large units.
        (
            |at, w| {
                w * if at[0] == 0 {
                    1e-5
                } else if at[1] == 5 {
                    1e-3
                } else {
                    1.0
                }
            },
            "too uneven",
        ),
        (
            |at, w| {
                w * if at[1] == 5 {
                    1e-3
                } else if at[0] == 0 {
                    1e-6
                } else {
                    1.0
                }
            },
            "too uneven",
        ),
        (|at, w| w * if at[0] == at[1] { 1.0 } else { 1e-3 }, "too uneven"),
        (|at, w| w * if at[0] / 8 == at[1] / 16 { 1.0 } else { 1e-6 }, "too uneven"),
        (|_, w| w.round(), "small integers"),
        (|at, w| if at == [1; 4] { f32::INFINITY } else { w }, "not finite"),
    ];
    for (weight, reason) in cases {
        let (input, weights) = (sample(&[1, 32, 9, 9], |_, x| x), sample(&[16, 32, 3, 3], weight));
        let (mut net, mut y) = layer(input, weights, reason != "every run");
        if reason.contains("rounding") {
            y = net.op(Activation::Sign, &[y]);
        }
        net.output(y);
        for steps in run_each(&net, "direct", 1, within(&net, crate::harness::TOLERANCE)) {
            let mut declined = steps.iter().flat_map(|step| &step.declined);
            assert!(
                declined.any(|own| own.algorithm == "int16" && own.reason.contains(reason)),
                "{steps:?}"
            );
        }
    }
}

#[test]
fn under_a_stride_a_tap_may_read_larger_units_than_the_others() {
    let unit = |at: &[usize]| if at[2] % 4 == 1 { 1e4 } else { 1.0 };
    let mut net = Net::default();
    let x = net.feed(sample(&[1, 16, 64], |at, x| x * unit(at)));
    let weights = net.graph.add_constant(sample(&[16, 16, 4], |at, w| w / unit(at)));
    let y = net.op(
        Conv { window: Window { strides: vec![4], ..Window::default() }, groups: 1 },
        &[x, weights],
    );
    net.output(y);
    run_each(&net, "direct-int16", 1, within(&net, TOLERANCE));
}
