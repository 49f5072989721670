//! The memory-bound kernels: element-wise chains, data movement and reductions.

use fewmul_gpu::Format;
use fewmul_ir::{
    Tensor,
    ops::{
        Activation, Binary, Concat, Edge, Pad, Reduce, ReduceAxes, Softmax, Standardize, Statistic,
        Transpose,
    },
};
use proptest::prelude::*;

use crate::harness::*;

const SPECIAL: [f32; 12] =
    [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -3.0, 20.0, -20.0];

#[test]
fn every_activation_is_right_on_ordinary_and_special_values() {
    let mut net = Net::default();
    // With one shape, both share a kernel.
    let inputs = [net.input(&[SPECIAL.len()]), net.feed(Tensor::vector(SPECIAL.to_vec()))];
    for (function, x) in
        every_activation().into_iter().flat_map(|function| inputs.map(|x| (function, x)))
    {
        let y = net.op(function, &[x]);
        net.output(y);
    }
    check(&net, one("sm_90"), Format::Fp32, None);
}

#[test]
fn every_binary_operator_is_right_on_each_pair_of_special_values() {
    use Binary::*;
    let mut net = Net::default();
    let operands =
        [[12, 1], [1, 12]].map(|shape| net.feed(Tensor::new(shape, SPECIAL.to_vec()).unwrap()));
    for op in [Add, Sub, Mul, Div, Mod, Rem, Pow, Max, Min, PRelu] {
        let y = net.op(op, &operands);
        net.output(y);
    }
    check(&net, one("gfx942"), Format::Fp32, None);
}

proptest! {
    #![proptest_config(config(8))]

    #[test]
    fn chains_broadcast_and_transpose(
        targets in targets(), setup in setup(), shape in any_shape(), is_nhwc: bool, repeated: u8, turn in 0..5usize,
    ) {
        let mut net = Net::default();
        let x = operand(&mut net, &shape, is_nhwc);
        let other = net.input(&Vec::from_iter((0..shape.len()).map(|i| if repeated >> i & 1 == 1 { 1 } else { shape[i] })));
        let y = net.op(Binary::Sub, &[other, x]);
        let y = net.op(Activation::Tanh, &[y]);
        let y = net.op(Binary::Mul, &[y, x]);
        let order = (0..shape.len()).map(|axis| ((axis + turn) % shape.len()) as i64);
        let turned = net.op(Transpose(Some(order.collect())), &[y]);
        net.output(turned);
        targets.iter().for_each(|target| _ = check(&net, target, setup, None));
    }

    #[test]
    fn padding_and_concatenation(
        targets in targets(), setup in setup(), channels in channels(), pads in [-1..4i64, -1..4i64, -1..4i64, -1..4i64],
        edge in prop::sample::select(vec![Edge::Constant, Edge::Repeat, Edge::Reflect, Edge::Wrap]), axis in 0..4i64, is_nhwc: bool,
    ) {
        let mut net = Net::default();
        let operands = [operand(&mut net, &[2, channels, 6, 7], is_nhwc), net.integers(&[0, 0, pads[0], pads[1], 0, 0, pads[2], pads[3]])];
        let padded = net.op(Pad(edge), &operands);
        let other = net.op(Activation::Abs, &[padded]);
        let y = net.op(Concat(axis), &[padded, other, padded]);
        net.output(y);
        targets.iter().for_each(|target| _ = check(&net, target, setup, None));
    }

    #[test]
    fn statistics(
        targets in targets(), setup in setup(), shape in any_shape(), is_nhwc: bool, axis in 0..6usize, kind in 0..7usize,
        reduced: u8,
    ) {
        prop_assume!(!shape.is_empty());
        let (mut net, axis) = (Net::default(), (axis % shape.len()) as i64);
        let x = operand(&mut net, &shape, is_nhwc);
        let y = match kind {
            4 | 5 => net.op(Softmax { axis, through_last: reduced % 2 == 1, log: kind == 5 }, &[x]),
            6 => net.op(Standardize { axis, groups: 1, epsilon: 1e-5 }, &[x]),
            _ => {
                let statistic = [Statistic::Max, Statistic::Min, Statistic::Sum, Statistic::Mean][kind];
                let axes = net.integers(&Vec::from_iter((0..shape.len() as i64).filter(|axis| reduced >> axis & 1 == 1)));
                net.op(Reduce { statistic, keep_axes: reduced > 127, default_axes: ReduceAxes::None }, &[x, axes])
            }
        };
        net.output(y);
        targets.iter().for_each(|target| _ = check(&net, target, setup, None));
    }
}
