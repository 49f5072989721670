use fewmul_ir::{
    NodeId, Tensor,
    ops::{Activation, BatchNorm, Binary, Concat, Expand, Gather, Pad, Reshape, Slice, Transpose},
};
use proptest::prelude::*;

use crate::harness::*;

fn any_shape() -> impl Strategy<Value = Vec<usize>> {
    let image =
        (1..3usize, channels(), 1..12usize, 1..80usize).prop_map(|(n, c, h, w)| vec![n, c, h, w]);
    prop_oneof![3 => image, 2 => prop::collection::vec(1..7usize, 0..6), 1 => (2000..9000usize).prop_map(|n| vec![n])]
}

fn operand(net: &mut Net, shape: &[usize], channels_last: bool) -> NodeId {
    if channels_last && shape.len() > 1 { net.strided_input(shape) } else { net.input(shape) }
}

/// Applies one operator that moves data. `pick(n)` draws a number below `n`.
fn movement(net: &mut Net, x: NodeId, pick: &mut impl FnMut(usize) -> usize) -> NodeId {
    let shape = net.shape(x).unwrap();
    let rank = shape.len();
    if rank == 0 {
        let axes = net.integers(&[0]);
        return net.op(Reshape::Unsqueeze, &[x, axes]);
    }
    let axis = pick(rank);
    let size = shape[axis];
    match pick(8) {
        0 => {
            let mut order: Vec<_> = (0..rank as i64).collect();
            (0..rank).for_each(|i| order.swap(i, pick(rank)));
            net.op(Transpose(Some(order)), &[x])
        }
        1 => {
            let step = [1, 2, -1, -3][pick(4)];
            let end = if step > 0 { i64::MAX } else { i64::MIN };
            let [start, end, axis, step] =
                [pick(size) as i64, end, axis as i64, step].map(|v| net.integers(&[v]));
            net.op(Slice { has_axes: true }, &[x, start, end, axis, step])
        }
        2 => net.op(Reshape::Flatten(axis as i64), &[x]),
        3 => {
            let factor = (2..size).find(|&factor| size.is_multiple_of(factor)).unwrap_or(1);
            let split = [&shape[..axis], &[factor, size / factor], &shape[axis + 1..]].concat();
            let split = net.integers(&Vec::from_iter(split.into_iter().map(|size| size as i64)));
            net.op(Reshape::To { zero_copies: true }, &[x, split])
        }
        4 => {
            let other = net.op(Activation::RELU, &[x]);
            net.op(Concat(axis as i64), &[other, x, other])
        }
        5 => {
            let index = net.graph.add_constant(Tensor::scalar(-1 - pick(size) as i64));
            net.op(Gather(axis as i64), &[x, index])
        }
        6 => {
            let amounts = net.integers(&[pick(size + 2) as i64 + 1 - size as i64, pick(3) as i64]);
            let operands = [x, amounts, net.constant(&[]), net.integers(&[axis as i64])];
            net.op(Pad { has_value: true }, &operands)
        }
        _ => {
            let grown: Vec<_> =
                [2].into_iter().chain(shape.iter().map(|&n| n.max(2) as i64)).collect();
            let grown = net.integers(&grown);
            net.op(Expand, &[x, grown])
        }
    }
}

proptest! {
    #![proptest_config(config(300))]

    #[test]
    fn arithmetic_with_broadcasting(
        shape in any_shape(), kept: [u8; 2], dropped in 0..3usize, channels_last: [bool; 2],
        operation in prop::sample::select(vec![Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Max, Binary::Min]),
        swap: bool, activation in activation(), threads in threads(),
    ) {
        let mut net = Net::default();
        let thinned = |kept: u8| -> Vec<_> {
            (0..).zip(&shape).map(|(axis, &size)| if kept >> axis & 1 == 1 || kept > 127 { size } else { 1 }).collect()
        };
        let a = operand(&mut net, &thinned(kept[0]), channels_last[0]);
        let b = operand(&mut net, &thinned(kept[1])[dropped.min(shape.len())..], channels_last[1]);
        let y = net.op(operation, &if swap { [b, a] } else { [a, b] });
        let y = activation.map_or(y, |activation| net.op(activation, &[y]));
        net.output(y);
        net.check_on_cpu(threads);
    }

    #[test]
    fn batch_norm(shape in any_shape(), channels_last: bool, activation in activation(), threads in threads()) {
        prop_assume!(shape.len() > 1);
        let mut net = Net::default();
        let x = operand(&mut net, &shape, channels_last);
        let [scale, bias, mean, variance] = [(); 4].map(|()| net.constant(&shape[1..2]));
        let variance = net.op(Activation::Sigmoid, &[variance]);
        let y = net.op(BatchNorm { epsilon: 1e-2 }, &[x, scale, bias, mean, variance]);
        let y = activation.map_or(y, |activation| net.op(activation, &[y]));
        net.output(y);
        net.check_on_cpu(threads);
    }

    #[test]
    fn chains_of_movement(
        shape in any_shape(), channels_last: bool, draws in prop::collection::vec(0..5040usize, 40),
        length in 1..4usize, activation in activation(), threads in threads(),
    ) {
        let mut net = Net::default();
        let mut y = operand(&mut net, &shape, channels_last);
        let mut draws = draws.into_iter().cycle();
        for _ in 0..length {
            y = movement(&mut net, y, &mut |below| draws.next().unwrap() % below);
        }
        net.output(y);
        if let Some(activation) = activation {
            let activated = net.op(activation, &[y]);
            net.output(activated);
        }
        net.check_on_cpu(threads);
    }
}

#[test]
fn sigmoid_is_right_far_from_zero() {
    for x in [-80.0, -30.0, -7.5, -1e-3, 0.0, 12.0, 100.0, f32::INFINITY] {
        let mut net = Net::default();
        let x = net.feed(Tensor::vector(vec![x; 3]));
        let y = net.op(Activation::Sigmoid, &[x]);
        net.output(y);
        net.check_on_cpu(1);
    }
}
