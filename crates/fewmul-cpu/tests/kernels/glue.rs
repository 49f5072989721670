use fewmul_ir::{
    DType, NodeId, Tensor,
    ops::{
        Activation, BatchNorm, Binary, Cast, Concat, Dequantize, Edge, Expand, Gather, Granularity,
        Pad, Quantize, Reshape, Shuffle, Slice, Split, Transpose, Where,
    },
};
use proptest::prelude::*;

use crate::harness::*;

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
    match pick(11) {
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
            net.op(Slice, &[x, start, end, axis, step])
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
            net.op(Pad(Edge::Constant), &operands)
        }
        7 if size > 1 => net.op(Split { axis: axis as i64, index: pick(2), parts: 2 }, &[x]),
        8 => {
            let repeats =
                net.integers(&Vec::from_iter((0..rank).map(|a| 1 + i64::from(a == axis))));
            net.op(Shuffle::Tile, &[x, repeats])
        }
        9 if rank == 4 => {
            let (to_space, adjacent) = (pick(2) == 0, pick(2) == 0);
            let repeats = net.integers(if to_space { &[1, 4, 1, 1] } else { &[1, 1, 2, 2] });
            let x = net.op(Shuffle::Tile, &[x, repeats]);
            let shape = net.shape(x).unwrap();
            let noise = net.strided_input(&shape);
            let x = net.op(Binary::Add, &[x, noise]);
            net.op(Shuffle::Blocks { side: 2, to_space, adjacent }, &[x])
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
        operation in prop::sample::select(vec![Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Max, Binary::Min, Binary::PRelu, Binary::Mod, Binary::Rem]),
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
    fn comparisons_and_choices(
        shape in any_shape(), channels_last: [bool; 2], threads in threads(),
        comparison in prop::sample::select(vec![Binary::Equal, Binary::Less, Binary::LessOrEqual, Binary::Greater, Binary::GreaterOrEqual]),
        logic in prop::sample::select(vec![Binary::And, Binary::Or, Binary::Xor]),
    ) {
        let mut net = Net::default();
        let [a, b] = channels_last.map(|channels_last| operand(&mut net, &shape, channels_last));
        let rounded = [a, b].map(|x| net.op(Activation::Round, &[x]));
        let tests = [net.op(comparison, &rounded), net.op(Binary::Less, &[a, b])];
        let test = net.op(logic, &tests);
        let other = net.constant(&shape[shape.len().saturating_sub(1)..]);
        let results = [test, net.op(Where, &[test, a, other]), net.op(Cast::To(DType::F32), &[test])];
        results.into_iter().for_each(|y| net.output(y));
        net.check_on_cpu(threads);
    }

    #[test]
    fn quantization(
        shape in any_shape(), channels_last: bool, axis in 0..6usize, per_axis: bool, has_zero: bool,
        dtype in prop::sample::select(vec![DType::U8, DType::I8, DType::I16]), threads in threads(),
    ) {
        let mut net = Net::default();
        let x = operand(&mut net, &shape, channels_last);
        let axis = axis % shape.len().max(1);
        let count = if per_axis { shape.get(axis).copied().unwrap_or(1) } else { 1 };
        let scale = Tensor::vector((0..count).map(|i| 0.005 + i as f32 % 7.0 / 300.0).collect());
        let zero = Tensor::vector((0..count).map(|i| 3 + i as i64 % 90).collect()).cast(dtype);
        let parameters = [scale, zero].map(|tensor| net.graph.add_constant(tensor));
        let parameters = &parameters[..1 + usize::from(has_zero)];
        let granularity = Granularity { axis: axis as i64, block: 0 };
        let quantized = net.op(Quantize { granularity, dtype }, &[&[x], parameters].concat());
        let real = net.op(Dequantize(granularity), &[&[quantized], parameters].concat());
        net.output(quantized);
        net.output(real);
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
