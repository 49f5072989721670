//! The kernels on bytes. Every algorithm, ISA and number of threads has to give the same ones.

use fewmul_compiler::{Grouping, StepReport};
use fewmul_ir::{
    DType, NodeId, Tensor,
    ops::{
        Activation, Aspect, Binary, Cast, Concat, Conv, ConvTranspose, Coordinates, Edge,
        IntegerSums, Interpolation, MatMul, Pad, Padding, Pool, Product, Reduce, ReduceAxes,
        Resize, Rounding, Statistic, Transpose, Window,
    },
};
use proptest::prelude::*;

use crate::{harness::*, int8_harness::*};

const BOTH: [Option<&str>; 2] = [Some("direct"), Some("winograd")];

fn format() -> impl Strategy<Value = Format> {
    (any::<[bool; 3]>(), prop_oneof![Just(0), Just(255), any::<u8>()]).prop_map(
        |([a, b, c], zero_point)| Format {
            is_signed: a,
            zero_point,
            has_signed_weights: b,
            has_uneven_weights: c,
        },
    )
}

fn algorithms(plans: &[Vec<StepReport>]) -> Vec<&str> {
    plans.iter().flatten().map(|step| step.algorithm.as_str()).collect()
}

/// Ends a layer with what `setting` asks for, rounding after each node, and checks the whole.
fn finish(
    mut net: Net,
    y: NodeId,
    format: Format,
    setting: &Setting,
    wanted: &[Option<&str>],
) -> Vec<Vec<StepReport>> {
    let Some(shape) = net.shape(y) else { return Vec::new() };
    let mut y = net.rounded(y, format);
    let mut alone = Net { graph: net.graph.clone(), inputs: net.inputs.clone() };
    alone.output(y);
    alone.check_against_floats();

    if setting.activation.is_some() {
        y = net.op(Activation::HardSwish, &[y]);
        y = net.rounded(y, format);
    }
    if setting.residual {
        let skip = net.int8_input(&shape, format, setting.strided);
        y = net.op([Binary::Add, Binary::Sub, Binary::Mul][shape[1] % 3], &[skip, y]);
        y = net.op(Activation::Clamp { low: -1.0, high: 30.0 }, &[y]);
        y = net.rounded(y, format);
    }
    if setting.strided {
        // It lands between neighbours that it must not touch.
        let edge = net.int8_input(&[&[shape[0], 1], &shape[2..]].concat(), format, false);
        y = net.op(Concat(1), &[edge, y, edge]);
        y = net.rounded(y, format);
    }
    net.output(y);
    net.check_exactly(wanted, setting.threads, Grouping::Cheapest)
}

fn padded_conv(
    net: &mut Net,
    x: NodeId,
    weights: [usize; 4],
    groups: usize,
    stride: usize,
    format: Format,
) -> NodeId {
    let window =
        Window { strides: vec![stride; 2], padding: Padding::SameUpper, ..Window::default() };
    let weights = net.int8_weights(&weights, 0, format);
    let y = net.op(Conv { window, groups }, &[x, weights]);
    net.rounded(y, format)
}

proptest! {
    #![proptest_config(config(120))]

    #[test]
    fn any_convolution(
        sides in sides(), batch in 1..3usize, sizes in [channels(), channels()],
        groups in prop_oneof![3 => Just(1), 1 => 2..7usize], is_transposed: bool, format in format(), setting in setting(),
    ) {
        let [channels, filters] = sizes.map(|size| size.div_ceil(groups));
        let mut net = Net::default();
        let x = net.int8_input(&shape(&[batch, groups * channels], &sides, |side| side.size), format, setting.strided);
        let leading = if is_transposed { [groups * channels, filters] } else { [groups * filters, channels] };
        let weights = net.int8_weights(&shape(&leading, &sides, |side| side.kernel), is_transposed.into(), format);
        let operands = [x, weights, net.constant(&[groups * filters])];
        let (window, output_padding, output_sizes) = (window(&sides), Vec::new(), Vec::new());
        let y = match is_transposed {
            true => net.op(ConvTranspose { window, groups, output_padding, output_sizes }, &operands),
            false => net.op(Conv { window, groups }, &operands),
        };
        finish(net, y, format, &setting, &[Some("direct-int8"), Some("direct-unpadded-int8")]);
    }

    #[test]
    fn winograd_gives_what_direct_does(
        sizes in [1..20usize, 1..20usize], dilations in [1..4usize, 1..4usize], pads in [[0..4usize, 0..4usize], [0..4usize, 0..4usize]],
        batch in 1..3usize, channels in prop_oneof![4 => channels(), 1 => 250..300usize], filters in channels(),
        groups in prop_oneof![3 => Just(1), 1 => 2..5usize], format in format(), setting in setting(),
    ) {
        let (channels, filters, mut net) = (channels.div_ceil(groups) + 1, filters.div_ceil(groups), Net::default());
        let x = net.int8_input(&[batch, groups * channels, sizes[0], sizes[1]], format, setting.strided);
        let weights = net.int8_weights(&[groups * filters, channels, 3, 3], 0, format);
        let window = Window { strides: Vec::new(), dilations: dilations.to_vec(), padding: Padding::Explicit(pads.to_vec()) };
        let y = net.op(Conv { window, groups }, &[x, weights]);
        let plans = finish(net, y, format, &setting, &BOTH);
        prop_assert!(plans.is_empty() || algorithms(&plans).iter().any(|name| name.contains("winograd-f4-int8")));
    }

    #[test]
    fn depthwise(
        mut sides in sides(), wider in prop_oneof![3 => Just(0), 1 => 40..120usize], batch in 1..3usize, channels in channels(),
        format in format(), setting in setting(),
    ) {
        sides.last_mut().unwrap().size += wider;
        let (groups, mut net) = (channels + 1, Net::default());
        let x = net.int8_input(&shape(&[batch, groups], &sides, |side| side.size), format, setting.strided);
        let weights = net.int8_weights(&shape(&[groups, 1], &sides, |side| side.kernel), 0, format);
        let y = net.op(Conv { window: window(&sides), groups }, &[x, weights]);
        let plans = finish(net, y, format, &setting, &[None]);
        prop_assert!(plans.is_empty() || algorithms(&plans).iter().any(|name| name.contains("depthwise-int8")));
    }

    #[test]
    fn matrix_products(
        batch in prop::collection::vec(1..4usize, 0..3), rows in 1..30usize, depth in prop_oneof![channels(), 500..1200usize], columns in channels(),
        transposed: [bool; 2], is_constant: bool, format in format(), setting in setting(),
    ) {
        let matrix = |sizes: [usize; 2], i: usize| if transposed[i] { [sizes[1], sizes[0]] } else { sizes };
        let mut net = Net::default();
        let x = net.int8_input(&[&batch[..], &matrix([rows, depth], 0)].concat(), format, false);
        let weights = match is_constant {
            true => net.int8_weights(&matrix([depth, columns], 1), (!transposed[1]).into(), format),
            false => net.int8_input(&[&batch[..], &matrix([depth, columns], 1)].concat(), format, false),
        };
        let y = net.op(MatMul { transposed }, &[x, weights]);
        let bias = net.constant(&[columns]);
        let y = net.op(Binary::Add, &[y, bias]);
        finish(net, y, format, &setting, &[None]);
    }

    #[test]
    fn pooling(sides in sides(), channels in channels(), kind in 0..4, ceil: bool, format in format(), setting in setting()) {
        let mut net = Net::default();
        let x = net.int8_input(&shape(&[2, channels], &sides, |side| side.size), format, setting.strided);
        let (statistic, kernel) = (if kind == 0 { Statistic::Max } else { Statistic::Mean }, shape(&[], &sides, |side| side.kernel));
        let sides = Vec::from_iter(sides.iter().map(|side| Side { dilation: side.dilation.min(side.size), pads: side.pads.map(|pad| pad.min(side.kernel - 1)), ..*side }));
        let y = match kind {
            3 => net.op(Reduce { statistic, keep_axes: ceil, default_axes: ReduceAxes::From(2) }, &[x]),
            _ => net.op(Pool { statistic, kernel, window: window(&sides), ceil, count_padding: kind == 2 }, &[x]),
        };
        let plans = finish(net, y, format, &setting, &[None]);
        prop_assert!(plans.iter().all(|plan| plan.iter().any(|step| step.algorithm.contains("pool-int8"))));
    }

    #[test]
    fn resizing_and_padding(channels in channels(), sizes in [2..9usize, 2..9usize, 1..20usize, 1..20usize], kind in 0..6usize, format in format(), setting in setting()) {
        let mut net = Net::default();
        let x = net.int8_input(&[2, channels, sizes[0], sizes[1]], format, setting.strided);
        let y = if let Some(&interpolation) = [Interpolation::Nearest(Rounding::Floor), Interpolation::Linear, Interpolation::Cubic(-0.75)].get(kind) {
            let (coordinates, aspect, axes) = (Coordinates::HalfPixel, Aspect::Stretch, Vec::new());
            let resize = Resize { interpolation, coordinates, aspect, axes, antialias: false, exclude_outside: false, extrapolation: 0.0 };
            let (none, wanted) = (net.integers(&[]), net.integers(&[2, channels, sizes[2], sizes[3]].map(|size| size as i64)));
            net.op(resize, &[x, none, none, wanted])
        } else {
            let operands = [x, net.integers(&[0, 0, 1, 2, 0, 0, 3, -1]), net.graph.add_constant(Tensor::scalar(0.4f32))];
            net.op(Pad([Edge::Constant, Edge::Reflect, Edge::Repeat][kind - 3]), &operands)
        };
        let plans = finish(net, y, format, &setting, &[None]);
        prop_assert!(algorithms(&plans).iter().any(|name| ["resample-int8", "copy-int8"].contains(name)));
    }

    #[test]
    fn broadcast_and_transposed_operands(shape in any_shape(), repeats: u8, is_turned: bool, op in 0..3usize, format in format(), setting in setting()) {
        let mut net = Net::default();
        let mut x = net.int8_input(&shape, format, setting.strided);
        let mut shape = shape;
        if is_turned {
            x = net.op(Transpose(None), &[x]);
            shape.reverse();
        }
        let other = Vec::from_iter(shape.iter().enumerate().map(|(axis, &size)| if repeats >> axis & 1 == 1 { 1 } else { size }));
        let other = net.int8_input(&other, format, false);
        let y = net.op([Binary::Add, Binary::Sub, Binary::Mul][op], &[other, x]);
        let y = net.rounded(y, format);
        net.output(y);
        net.check_against_floats();
        let plans = net.check_exactly(&[None], setting.threads, Grouping::Cheapest);
        prop_assert!(algorithms(&plans).contains(&"elementwise-int8"));
    }

    #[test]
    fn chains_in_strips(
        sizes in [2..30usize, 2..20usize], widths in [channels(), channels()], kernel in prop::sample::select(vec![1, 3]),
        stride in 1..3usize, ending in 0..3usize, format in format(), threads in threads(),
    ) {
        let ([narrow, wide], mut net) = (widths.map(|width| width + 1), Net::default());
        let x = net.int8_input(&[2, narrow, 2 * sizes[0], 2 * sizes[1]], format, false);
        let y = padded_conv(&mut net, x, [wide, narrow, kernel, kernel], 1, 1, format);
        let y = net.op(Activation::Swish(1.0), &[y]);
        let y = net.rounded(y, format);
        let y = padded_conv(&mut net, y, [wide, 1, 3, 3], wide, if ending == 0 { 1 } else { stride }, format);
        let y = padded_conv(&mut net, y, [narrow, wide, kernel, kernel], 1, 1, format);
        let y = match ending {
            0 => net.op(Binary::Add, &[y, x]),
            _ => net.op(max_pooling(vec![2; 2], Window { strides: vec![ending; 2], ..Window::default() }), &[y]),
        };
        let y = net.rounded(y, format);
        net.output(y);
        let plans = net.check_exactly(&BOTH, threads, Grouping::Greedy);
        prop_assert!(plans.iter().all(|plan| plan.iter().any(|step| step.schedule.starts_with("strips"))));
    }
}

/// The sums of a 3×3 layer, as floats. Each filter's weights all have one value.
fn extreme_sums(
    channels: usize,
    inputs: impl Fn(usize) -> u8,
    input_zero: u8,
    weights: [u8; 4],
    weight_zero: u8,
) -> Net {
    let mut net = Net::default();
    let x =
        net.feed(bytes(&[1, channels, 6, 7], (0..channels * 42).map(|at| inputs(at % 42)), false));
    let weights = bytes(
        &[4, channels, 3, 3],
        weights.into_iter().flat_map(|weight| vec![weight; 9 * channels]),
        true,
    );
    let operands = [weights, bytes(&[], [input_zero], false), bytes(&[], [weight_zero], true)];
    let [weights, input_zero, weight_zero] = operands.map(|own| net.graph.add_constant(own));
    let conv =
        Conv { window: Window { padding: Padding::SameUpper, ..Window::default() }, groups: 1 };
    let sums = net.op(IntegerSums(Product::Conv(conv)), &[x, weights, input_zero, weight_zero]);
    let floats = net.op(Cast::To(DType::F32), &[sums]);
    net.output(floats);
    net
}

/// One pass of Winograd holds 114 channels of the largest products, and not 115.
#[test]
fn extreme_operands_neither_saturate_nor_wrap() {
    let patterns: [fn(usize) -> u8; 3] =
        [|_| 255, |at| 255 * (at % 2) as u8, |at| 255 * ((at / 14 + at % 7 / 2) % 2) as u8];
    for channels in [2, 114, 115, 227, 228, 1000, 4096] {
        for (pattern, input_zero) in patterns.into_iter().zip([0, 255, 128]) {
            // With 4096 channels, weights of nine bits would not fit 32-bit sums.
            for weight_zero in [128, if channels < 4096 { 0 } else { 100 }] {
                let net =
                    extreme_sums(channels, pattern, input_zero, [0, 255, 1, 129], weight_zero);
                let plans = net.check_exactly(&BOTH, 1 + channels % 3, Grouping::Cheapest);
                assert!(algorithms(&plans).contains(&"winograd-f4-int8"));
            }
        }
    }
}

#[test]
fn taps_in_the_padding_are_left_out_alone_and_in_strips() {
    let (mut net, format) = (Net::default(), Format { zero_point: 77, ..Format::USUAL });
    let mut y = net.int8_input(&[2, 24, 9, 11], format, false);
    for dilation in [7, 12] {
        let window = Window {
            dilations: vec![dilation; 2],
            padding: Padding::SameUpper,
            ..Window::default()
        };
        let weights = net.int8_weights(&[24, 24, 3, 3], 0, format);
        y = net.op(Conv { window, groups: 1 }, &[y, weights]);
        y = net.rounded(y, format);
    }
    net.output(y);
    for grouping in [Grouping::Separate, Grouping::Greedy] {
        let plans = net.check_exactly(&[Some("direct-unpadded-int8")], 3, grouping);
        let layers = plans.iter().flatten().filter(|step| step.macs > 0);
        assert!(
            layers.clone().count() > 0
                && layers.into_iter().all(|step| step.multiplications < step.macs / 3)
        );
    }
}

#[test]
fn random_operands_are_exact_with_4096_channels() {
    let (mut net, format) = (Net::default(), Format { zero_point: 77, ..Format::USUAL });
    let x = net.int8_input(&[1, 4096, 5, 6], format, false);
    let y = padded_conv(&mut net, x, [20, 4096, 3, 3], 1, 1, format);
    net.output(y);
    net.check_against_floats();
    net.check_exactly(&BOTH, 2, Grouping::Cheapest);
}
