use fewmul_ir::{
    Tensor,
    ops::{Activation, Binary, Conv, ConvTranspose, MatMul, Padding, Window},
};
use proptest::prelude::*;

use crate::harness::*;

const TILES: [Option<&str>; 3] = [Some("winograd-f2"), Some("winograd-f4"), Some("winograd-f6")];

/// Groups, and the channels and filters in each.
fn grouping() -> impl Strategy<Value = (usize, usize, usize)> {
    prop_oneof![
        3 => (Just(1), channels(), channels()),
        1 => (2..5usize, 1..20usize, 1..20usize),
        2 => (channels(), Just(1), Just(1)),
    ]
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn direct_and_depthwise(
        sides in sides(), (groups, channels, filters) in grouping(), batch in 1..3usize,
        biased: bool, constant in prop::bool::weighted(0.8), setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[batch, groups * channels], &sides, |s| s.size), &setting);
        let weights = net.weights(&shape(&[groups * filters, channels], &sides, |s| s.kernel), constant);
        let operands = [x, weights, net.constant(&[groups * filters])];
        let y = net.op(Conv { window: window(&sides), groups }, &operands[..2 + usize::from(biased)]);
        prop_assume!(net.shape(y).is_some());
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        for steps in net.check(&[Some("direct")], setting.threads) {
            let step = steps.iter().find(|step| step.operators[0] == "Conv").unwrap();
            let depthwise = groups > 1 && (channels, filters) == (1, 1);
            let family = if depthwise { "depthwise" } else { "direct" };
            prop_assert!(step.algorithm.starts_with(family));
            let fused = usize::from(setting.residual) + usize::from(setting.activation.is_some());
            prop_assert_eq!(step.operators.len(), 1 + fused);
        }
    }

    #[test]
    fn winograd(
        sizes in [1..28usize, 1..28usize], pads in [[0..6usize, 0..6usize], [0..6usize, 0..6usize]],
        dilations in prop_oneof![Just([1, 1]), [1..9usize, 1..9usize]],
        channels in channels(), filters in channels(), batch in 1..3usize, pooled: bool,
        constant in prop::bool::weighted(0.8), setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&[batch, channels, sizes[0], sizes[1]], &setting);
        let operands = [x, net.weights(&[filters, channels, 3, 3], constant), net.constant(&[filters])];
        let padding = Padding::Explicit(pads.to_vec());
        let window = Window { dilations: dilations.to_vec(), padding, ..Window::default() };
        let y = net.op(Conv { window, groups: 1 }, &operands);
        prop_assume!(net.shape(y).is_some());
        let mut y = net.epilogue(y, &setting);
        if pooled && net.shape(y).unwrap()[2..].iter().all(|&size| size > 1) {
            y = net.op(halving(), &[y]);
        }
        net.layer_output(y, &setting);
        for (steps, tile) in net.check(&TILES, setting.threads).iter().zip(TILES.iter().cycle()) {
            prop_assert!(steps.iter().any(|step| step.algorithm.split('+').next() == *tile));
        }
    }

    #[test]
    fn winograd_for_any_filter(
        mut sides in sides(), extra_taps in [0..4usize, 0..9usize], (groups, channels, filters) in grouping(),
        batch in 1..3usize, constant in prop::bool::weighted(0.8), setting in setting(),
    ) {
        if sides.len() < 3 {
            for (side, extra) in sides.iter_mut().rev().zip(extra_taps.iter().rev()) {
                (side.kernel, side.size) = (side.kernel + extra, side.size + extra * side.dilation);
            }
        }
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[batch, groups * channels], &sides, |s| s.size), &setting);
        let weights = net.weights(&shape(&[groups * filters, channels], &sides, |s| s.kernel), constant);
        let operands = [x, weights, net.constant(&[groups * filters])];
        let y = net.op(Conv { window: window(&sides), groups }, &operands);
        prop_assume!(net.shape(y).is_some());
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        let tiles: Vec<_> = (2..8).map(|outputs| format!("winograd-f{outputs}")).collect();
        net.check(&Vec::from_iter(tiles.iter().map(|tile| Some(&**tile))), setting.threads);
    }

    #[test]
    fn pictures(
        height in 1..30usize, width in prop_oneof![4 => 42..80usize, 1 => 520..560usize], kernel in [1..12usize, 2..12usize],
        strides in [1..3usize, 1..3usize], pads in [[0..6usize, 0..6usize], [0..6usize, 0..6usize]],
        channels in 1..5usize, filters in channels(), batch in 1..3usize, setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&[batch, channels, if width > 500 { 3 } else { height }, width], &setting);
        let operands = [x, net.weights(&[filters, channels, kernel[0], kernel[1]], true), net.constant(&[filters])];
        let window = Window { strides: strides.to_vec(), padding: Padding::Explicit(pads.to_vec()), ..Window::default() };
        let y = net.op(Conv { window, groups: 1 }, &operands);
        prop_assume!(net.shape(y).is_some());
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        for steps in net.check(&[Some("direct"), Some("winograd-planar")], setting.threads).chunks(2) {
            let has = |plan: usize, algorithm| steps[plan].iter().any(|step| step.algorithm == algorithm);
            prop_assert!(has(0, "direct-planar") && (has(1, "winograd-planar") || kernel[0] <= strides[0]));
        }
    }

    #[test]
    fn depthwise_rows(
        sizes in [1..12usize, 1..40usize], kernel in [1..8usize, 1..4usize], strides in [1..3usize, 1..3usize],
        dilation in prop_oneof![2 => Just(1), 1 => 2..5usize], pads in [[0..5usize, 0..5usize], [0..9usize, 0..9usize]],
        channels in channels(), batch in 1..3usize, setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&[batch, channels + 1, sizes[0], sizes[1]], &setting);
        let weights = net.weights(&[channels + 1, 1, kernel[0], 2 * kernel[1] + 1], true);
        let operands = [x, weights, net.constant(&[channels + 1])];
        let window = Window { strides: strides.to_vec(), dilations: vec![dilation; 2], padding: Padding::Explicit(pads.to_vec()) };
        let y = net.op(Conv { window, groups: channels + 1 }, &operands);
        prop_assume!(net.shape(y).is_some());
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        net.check_on_cpu(setting.threads);
    }

    #[test]
    fn transposed(
        sides in sides(), (groups, channels, filters) in grouping(), batch in 1..3usize,
        extra in 0..3usize, constant in prop::bool::weighted(0.8), setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[batch, groups * channels], &sides, |s| s.size.div_ceil(2)), &setting);
        let weights = net.weights(&shape(&[groups * channels, filters], &sides, |s| s.kernel), constant);
        let operands = [x, weights, net.constant(&[groups * filters])];
        let output_padding = sides.iter().map(|side| extra % side.stride).collect();
        let op = ConvTranspose { window: window(&sides), groups, output_padding, output_sizes: vec![] };
        let y = net.op(op, &operands);
        prop_assume!(net.shape(y).is_some());
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        net.check_on_cpu(setting.threads);
    }

    #[test]
    fn batched_products(
        batch in prop::collection::vec((1..4usize, any::<[bool; 2]>()), 0..3), sizes in [1..20usize, 1..40usize, 1..70usize],
        transposed: [bool; 2], is_vector in [prop::bool::weighted(0.15), prop::bool::weighted(0.15)], constant: bool,
        setting in setting(),
    ) {
        let mut net = Net::default();
        let [a, b] = [0, 1].map(|i| {
            let matrix = if transposed[i] { [sizes[i + 1], sizes[i]] } else { [sizes[i], sizes[i + 1]] };
            let leading = batch.iter().map(|&(size, varies)| if varies[i] { size } else { 1 });
            if is_vector[i] { vec![sizes[1]] } else { leading.chain(matrix).collect() }
        });
        let operands = [operand(&mut net, &a, setting.strided), if constant { net.constant(&b) } else { operand(&mut net, &b, setting.strided) }];
        let y = net.op(MatMul { transposed }, &operands);
        prop_assume!(net.shape(y).unwrap().iter().product::<usize>() > 8);
        let y = net.epilogue(y, &Setting { strided: false, ..setting });
        net.output(y);
        net.check_on_cpu(setting.threads);
    }

    #[test]
    fn dense(
        rows in prop::collection::vec(1..9usize, 0..3), depth in prop_oneof![channels(), 200..700usize],
        columns in channels(), transposed: bool, constant: bool, addend_rank in 0..4usize,
        activation in activation(), threads in threads(),
    ) {
        let mut net = Net::default();
        let x = net.input(&[&rows[..], &[depth]].concat());
        let weights = net.weights(&if transposed { [columns, depth] } else { [depth, columns] }, constant);
        let y = net.op(MatMul { transposed: [false, transposed] }, &[x, weights]);
        let shape = net.shape(y).unwrap();
        let addend = net.constant(&shape[shape.len().saturating_sub(addend_rank)..]);
        let y = net.op(Binary::Add, &[y, addend]);
        let y = activation.map_or(y, |activation| net.op(activation, &[y]));
        net.output(y);
        prop_assert!(net.check_on_cpu(threads).iter().all(|steps| steps.len() == 1));
    }
}

/// The random layers are small. These are large enough for every kind of schedule.
#[test]
fn layers_that_outgrow_the_caches() {
    for (channels, filters, size, threads) in
        [(8, 8, 150, 2), (200, 330, 14, 2), (320, 70, 30, 3), (40, 130, 60, 16)]
    {
        let mut net = Net::default();
        let x = net.input(&[1, channels, size, size + 1]);
        let y = net.conv(x, channels, filters, 3);
        let y = net.conv(y, filters, 300, 1);
        net.output(y);
        net.check(&[Some("direct"), TILES[0], TILES[1], TILES[2]], threads);
    }
}

#[test]
fn winograd_takes_other_filters_and_strides() {
    let cases: [(&[usize], usize, &str); 9] = [
        (&[5, 5], 1, "winograd-f4"),
        (&[7, 7], 1, "winograd-f2"),
        (&[1, 7], 1, "winograd-f2"),
        (&[3, 1], 1, "winograd-f6"),
        (&[3, 5], 1, "winograd-f6x4"),
        (&[15], 1, "winograd-f4"),
        (&[3, 3, 3], 1, "winograd-f4"),
        (&[5, 5], 2, "winograd-f4"),
        (&[7, 7], 2, "winograd-f5"),
    ];
    for (kernel, stride, algorithm) in cases {
        let mut net = Net::default();
        let x = net.input(&[&[1, 24][..], &vec![13; kernel.len()]].concat());
        let weights = net.weights(&[&[20, 24], kernel].concat(), true);
        let window = Window {
            strides: vec![stride; kernel.len()],
            padding: Padding::SameUpper,
            ..Window::default()
        };
        let y = net.op(Conv { window, groups: 1 }, &[x, weights]);
        net.output(y);
        for steps in net.check(&[Some(algorithm)], 2) {
            assert_eq!(steps[0].algorithm, algorithm, "{kernel:?}");
        }
    }
}

#[test]
fn deep_layers_keep_the_promised_accuracy() {
    for (channels, largest_tile) in [(512, "winograd-f6"), (8192, "winograd-f4")] {
        let mut net = Net::default();
        let x = net.input(&[1, channels, 12, 12]);
        let y = net.conv(x, channels, 16, 3);
        net.output(y);
        for steps in
            net.check(&[Some("winograd"), Some("winograd-f6"), Some(largest_tile)], 2).chunks(3)
        {
            assert_eq!(steps[2][0].algorithm, largest_tile);
            assert!(channels == 512 || steps[1][0].algorithm != "winograd-f6");
        }
    }
}

#[test]
fn pooling_fuses_into_winograd() {
    let mut net = Net::default();
    let x = net.input(&[1, 32, 25, 31]);
    let y = net.conv(x, 32, 32, 3);
    let y = net.op(Activation::RELU, &[y]);
    let y = net.op(halving(), &[y]);
    net.output(y);
    for steps in net.check(&TILES, 2) {
        assert_eq!(steps[0].operators, ["Conv", "Relu", "MaxPool"]);
    }
}

#[test]
fn nan_survives_a_fused_activation_and_pooling() {
    for activation in [Activation::RELU, Activation::LeakyRelu(0.1), Activation::Sigmoid] {
        let mut values = vec![0.25f32; 20 * 64];
        values[9] = f32::NAN;
        let mut net = Net::default();
        let x = net.feed(Tensor::new([1, 20, 8, 8], values).unwrap());
        let y = net.conv(x, 20, 20, 3);
        let y = net.op(activation, &[y]);
        let y = net.op(halving(), &[y]);
        net.output(y);
        net.check(&[Some("direct")], 1);
    }
}

#[test]
fn a_depthwise_weight_that_is_nan_reaches_the_border_too() {
    let mut weights = vec![0.5f32; 4 * 9];
    weights[0] = f32::NAN;
    let mut net = Net::default();
    let operands = [
        net.input(&[1, 4, 5, 5]),
        net.graph.add_constant(Tensor::new([4, 1, 3, 3], weights).unwrap()),
    ];
    let window = Window { padding: Padding::SameUpper, ..Window::default() };
    let y = net.op(Conv { window, groups: 4 }, &operands);
    net.output(y);
    net.check_on_cpu(1);
}

#[test]
fn depthwise_channels_around_a_pair_of_vectors() {
    for channels in [31, 32, 33, 47, 48, 63, 64, 80] {
        for stride in [1, 2] {
            let setting = Setting {
                residual: true,
                activation: Some(Activation::RELU),
                strided: stride == 1,
                threads: 2,
            };
            let mut net = Net::default();
            let x = net.layer_input(&[1, channels, 5, 19], &setting);
            let operands = [x, net.weights(&[channels, 1, 3, 3], true), net.constant(&[channels])];
            let window = Window {
                strides: vec![stride; 2],
                padding: Padding::SameUpper,
                ..Window::default()
            };
            let y = net.op(Conv { window, groups: channels }, &operands);
            let y = net.epilogue(y, &setting);
            net.layer_output(y, &setting);
            net.check_on_cpu(setting.threads);
        }
    }
}
