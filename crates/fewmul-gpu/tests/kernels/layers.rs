//! Convolutions, matrix products and pooling.

use fewmul_compiler::Goal;
use fewmul_gpu::{Format, Gpu, Overrides};
use fewmul_ir::{
    Budget, NodeId, Op, Tensor,
    ops::{Binary, Conv, ConvTranspose, MatMul, Padding, Pool, Statistic, Window},
    reference,
};
use proptest::prelude::*;

use crate::harness::*;

/// Channel counts, half of which fill whole vectors, since kernels copy those differently.
fn widths() -> impl Strategy<Value = usize> {
    prop_oneof![channels(), (1..12usize).prop_map(|chunks| 8 * chunks)]
}

/// Adds the layer's surroundings, unless its window does not fit.
fn finish(mut net: Net, y: NodeId, setting: &Setting) -> Option<Net> {
    net.shape(y).filter(|shape| !shape.contains(&0))?;
    let y = net.epilogue(y, setting);
    net.layer_output(y, setting);
    Some(net)
}

fn layer(
    op: impl Into<Op>,
    input: &[usize],
    weights: &[usize],
    filters: usize,
    is_constant: bool,
    setting: &Setting,
) -> (Net, NodeId) {
    let mut net = Net::default();
    let operands = [
        net.layer_input(input, setting),
        net.weights(weights, is_constant),
        net.constant(&[filters]),
    ];
    let y = net.op(op, &operands);
    (net, y)
}

/// A 3×3 layer on a feature map of at least twice the dilation.
pub fn dilated() -> impl Strategy<Value = Vec<Side>> {
    let side = (
        prop_oneof![3 => Just(1), 3 => 2..5usize, 1 => Just(8)],
        1..9usize,
        [0..10usize, 0..10usize],
    );
    let side = side.prop_map(|(dilation, extra, pads)| Side {
        size: 2 * dilation + extra,
        kernel: 3,
        stride: 1,
        dilation,
        pads: pads.map(|pad| pad % (dilation + 2)),
    });
    prop::collection::vec(side, 2)
}

fn check_winograd(
    algorithm: &str,
    setup: Setup,
    targets: Vec<&str>,
    (batch, channels, filters): (usize, usize, usize),
    sides: &[Side],
    setting: &Setting,
) {
    let (input, conv) = (
        shape(&[batch, channels], sides, |side| side.size),
        Conv { window: window(sides), groups: 1 },
    );
    let (net, y) = layer(conv, &input, &[filters, channels, 3, 3], filters, true, setting);
    let net = finish(net, y, setting).unwrap();
    for target in targets {
        let (steps, counts) = check(&net, target, setup, Some(algorithm));
        assert!(has(&steps, algorithm), "{steps:?}");
        assert_eq!(counts.bank_conflicts, 0);
    }
}

fn sizes() -> impl Strategy<Value = (usize, usize, usize)> {
    (1..3usize, widths(), widths())
}

proptest! {
    #![proptest_config(config(8))]

    #[test]
    fn implicit_gemm(
        targets in targets(), setup in setup(), (batch, channels, filters) in sizes(), sides in sides(),
        groups in prop_oneof![3 => Just(1), 1 => 2..4usize], is_constant in prop::bool::weighted(0.8), setting in setting(),
    ) {
        let input = shape(&[batch, groups * channels], &sides, |side| side.size);
        let weights = shape(&[groups * filters, channels], &sides, |side| side.kernel);
        let (net, y) = layer(Conv { window: window(&sides), groups }, &input, &weights, groups * filters, is_constant, &setting);
        let net = finish(net, y, &setting).ok_or(TestCaseError::reject("no window"))?;
        for target in targets {
            prop_assert_eq!(check(&net, target, setup, Some("direct")).1.bank_conflicts, 0);
        }
    }

    #[test]
    fn unfused_winograd(
        targets in targets(), setup in setup(), sizes in sizes(), sides in dilated(), setting in setting(),
        algorithm in prop::sample::select(vec!["winograd-f2-unfused", "winograd-f4-unfused"]),
        chunk_tiles in prop::option::of(2..9usize),
    ) {
        let setup = Setup { overrides: Overrides { chunk_tiles, ..setup.overrides }, ..setup };
        check_winograd(algorithm, setup, targets, sizes, &sides, &setting);
    }

    #[test]
    fn fused_winograd_on_matrix_units(
        targets in targets(), setup in setup(), sizes in sizes(), sides in dilated(), setting in setting(),
        algorithm in prop::sample::select(vec!["winograd-f2-fused", "winograd-f4-fused"]),
    ) {
        let format = if setup.format == Format::Fp32 { Format::Fp16 } else { setup.format };
        check_winograd(algorithm, Setup { format, ..setup }, targets, sizes, &sides, &setting);
    }

    #[test]
    fn winograd_by_exchange(
        targets in targets(), setup in setup(), sizes in sizes(), sides in dilated(), setting in setting(),
        algorithm in prop::sample::select(vec!["winograd-f2-lanes", "winograd-f2-shared", "winograd-f2-private"]),
    ) {
        check_winograd(algorithm, Setup { format: Format::Fp32, ..setup }, targets, sizes, &sides, &setting);
    }

    #[test]
    fn products(
        targets in targets(), setup in setup(), rows in 1..70usize, depth in widths(), columns in widths(),
        batches in prop::sample::select(vec![[vec![], vec![]], [vec![3], vec![]], [vec![2, 1], vec![3]], [vec![], vec![2]]]),
        transposed: [bool; 2], is_constant: bool,
    ) {
        let mut net = Net::default();
        let matrix = |i: usize, mut sizes: [usize; 2]| {
            sizes.rotate_left(usize::from(transposed[i]));
            [&batches[i][..], &sizes].concat()
        };
        let operands = [net.input(&matrix(0, [rows, depth])), net.weights(&matrix(1, [depth, columns]), is_constant)];
        let (y, bias) = (net.op(MatMul { transposed }, &operands), net.constant(&[columns]));
        let y = net.op(Binary::Sub, &[bias, y]);
        net.output(y);
        for target in targets {
            prop_assert!(has(&check(&net, target, setup, None).0, "dense"));
        }
    }

    #[test]
    fn depthwise(
        targets in targets(), setup in setup(), groups in widths(), sides in sides(), is_constant: bool, setting in setting(),
    ) {
        let (input, weights) = (shape(&[2, groups], &sides, |side| side.size), shape(&[groups, 1], &sides, |side| side.kernel));
        let (net, y) = layer(Conv { window: window(&sides), groups }, &input, &weights, groups, is_constant, &setting);
        let net = finish(net, y, &setting).ok_or(TestCaseError::reject("no window"))?;
        for target in targets {
            prop_assert!(groups == 1 || has(&check(&net, target, setup, None).0, "depthwise"));
        }
    }

    #[test]
    fn pooling(
        targets in targets(), setup in setup(), channels in widths(), sides in sides(), ceil: bool, count_padding: bool,
        statistic in prop::sample::select(vec![Statistic::Max, Statistic::Mean, Statistic::Sum]), setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[2, channels], &sides, |side| side.size), &setting);
        let kernel = shape(&[], &sides, |side| side.kernel);
        let y = net.op(Pool { statistic, kernel, window: window(&sides), ceil, count_padding }, &[x]);
        let net = finish(net, y, &setting).ok_or(TestCaseError::reject("no window"))?;
        targets.iter().for_each(|target| _ = check(&net, target, setup, None));
    }
}

proptest! {
    // Each phase is a kernel to compile.
    #![proptest_config(config(4))]

    #[test]
    fn transposed(
        targets in targets(), setup in setup(), (batch, channels, filters) in sizes(), sides in sides(),
        groups in 1..3usize, is_constant in prop::bool::weighted(0.8), setting in setting(),
    ) {
        prop_assume!(sides.iter().map(|side| side.stride).product::<usize>() <= 6);
        let output_padding = shape(&[], &sides, |side| side.size % side.stride);
        let op = ConvTranspose { window: window(&sides), groups, output_padding, output_sizes: Vec::new() };
        let input = shape(&[batch, groups * channels], &sides, |side| side.size.div_ceil(2));
        let weights = shape(&[groups * channels, filters], &sides, |side| side.kernel);
        let (net, y) = layer(op, &input, &weights, groups * filters, is_constant, &setting);
        let net = finish(net, y, &setting).ok_or(TestCaseError::reject("no window"))?;
        for target in targets {
            prop_assert!(has(&check(&net, target, setup, None).0, "direct-transposed"));
        }
    }
}

pub fn scaled(shape: &[usize], seed: u64, factor: f32) -> Tensor {
    let sample = Tensor::sample(fewmul_ir::DType::F32, shape, seed).unwrap();
    Tensor::new(shape, sample.view().floats().map(|x| x as f32 * factor).collect()).unwrap()
}

/// Transformed tiles of the first would overflow, and the weights of the others do not fit as they are.
#[test]
fn fp16_keeps_large_inputs_and_any_weights_in_range() {
    for (inputs, weights) in [(37_000.0, 1e-3), (1.0, 1e-9), (0.01, 1e7)] {
        let mut net = Net::default();
        let operands = [
            net.feed(scaled(&[1, 16, 10, 10], 1, inputs)),
            net.graph.add_constant(scaled(&[16, 16, 3, 3], 2, weights)),
        ];
        let y = net.op(Conv { window: Window::default(), groups: 1 }, &operands);
        net.output(y);
        // The MI200 flushes small transformed inputs, which is why it takes no Winograd unasked.
        let flushes = inputs < 1.0 && open(one("sm_90")).0.hardware.target.name == "gfx90a";
        let all = ["direct", "winograd-f2-fused", "winograd-f4-fused", "winograd-f4-unfused"];
        for algorithm in all.into_iter().filter(|&own| own == "direct" || !flushes) {
            assert!(has(&check(&net, one("sm_90"), Format::Fp16, Some(algorithm)).0, algorithm));
        }
    }
}

/// A mask has bits for 31 padded taps. More than those take another path.
#[test]
fn windows_on_both_sides_of_the_longest_mask() {
    for (kernel, format) in
        [[1, 31], [1, 32], [16, 17]].into_iter().zip(formats().into_iter().cycle())
    {
        let mut net = Net::default();
        let operands =
            [net.input(&[1, 8, 5, 20]), net.weights(&[8, 8, kernel[0], kernel[1]], true)];
        let window = Window { padding: Padding::SameUpper, ..Window::default() };
        let y = net.op(Conv { window, groups: 1 }, &operands);
        net.output(y);
        check(&net, one("sm_90"), format, Some("direct"));
    }
}

/// The results of a dense layer in TF32, and the exact ones.
fn in_tf32(inputs: Tensor, weights: Tensor) -> Option<[Vec<f64>; 2]> {
    let mut net = Net::default();
    let operands = [net.feed(inputs), net.graph.add_constant(weights)];
    let y = net.op(MatMul { transposed: [false; 2] }, &operands);
    net.output(y);
    let gpu = Gpu::new(open(one("sm_90")).0, Format::Tf32, false).ok()?;
    let found = run(&net, &plan(&net, &gpu, Goal::default(), Budget::UNLIMITED).unwrap()).unwrap();
    let expected = reference::run(&net.graph, &[net.inputs[0].view()]).unwrap();
    Some([found, expected].map(|outputs| outputs[0].view().floats().collect()))
}

/// The tensor cores truncate. Left so, each layer would shrink its result by 3.5e-4, and 30 would miss the limit.
#[test]
fn tf32_rounds_without_a_bias() {
    let Some([found, expected]) = in_tf32(scaled(&[64, 256], 1, 1.0), scaled(&[256, 64], 2, 1.0))
    else {
        return;
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let gain = dot(&found, &expected) / dot(&expected, &expected);
    assert!((gain - 1.0).abs() < 1e-4, "{gain}");
}

#[test]
fn tf32_keeps_its_own_values_infinities_and_every_nan() {
    let nans = [0x7fff_ffff, 0x7f80_0001].map(f32::from_bits);
    let values = [2047.0, -1024.0, 3.0, 2f32.powi(100), f32::INFINITY, nans[0], nans[1], 0.0];
    let [column, row] = [[8, 1], [1, 8]].map(|shape| Tensor::new(shape, values.to_vec()).unwrap());
    let Some([found, expected]) = in_tf32(column, row) else { return };
    let is_same = |(a, b): (&f64, &f64)| a == b || a.is_nan() && b.is_nan();
    assert!(found.iter().zip(&expected).all(is_same), "{found:?}");
}

/// A window starts 2³¹ elements before the input, which 32 bits cannot count.
#[test]
fn a_dilation_and_padding_far_beyond_the_input() {
    let mut net = Net::default();
    let operands = [net.input(&[1, 128, 3, 3]), net.weights(&[8, 128, 3, 3], true)];
    let (dilations, padding) = (vec![1, 1 << 24], Padding::SameUpper);
    let y = net.op(
        Conv { window: Window { dilations, padding, ..Window::default() }, groups: 1 },
        &operands,
    );
    net.output(y);
    for algorithm in ["direct", "winograd-f2-fused"] {
        check(&net, one("sm_90"), *formats().last().unwrap(), Some(algorithm));
    }
}
