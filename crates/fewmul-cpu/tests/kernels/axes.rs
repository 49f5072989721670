use fewmul_ir::{
    Tensor,
    ops::{
        Activation, Binary, Cell, Recurrent, Reduce, ReduceAxes, Softmax, Standardize, Statistic,
    },
};
use proptest::prelude::*;

use crate::harness::*;

proptest! {
    #![proptest_config(config(300))]

    #[test]
    fn reductions(
        shape in any_shape(), channels_last: bool, reduced: u8, keep_axes: bool, threads in threads(),
        statistic in prop::sample::select(vec![Statistic::Max, Statistic::Min, Statistic::Sum, Statistic::Mean]),
    ) {
        let mut net = Net::default();
        let x = operand(&mut net, &shape, channels_last);
        // A lone sum of zero-mean values may cancel to nothing, which no relative error survives.
        let offset = net.graph.add_constant(Tensor::scalar(0.25f32));
        let x = if reduced > 127 || shape.len() < 4 { net.op(Binary::Add, &[x, offset]) } else { x };
        let axes = net.integers(&Vec::from_iter((0..shape.len() as i64).filter(|axis| reduced >> axis & 1 == 1)));
        let y = net.op(Reduce { statistic, keep_axes, default_axes: ReduceAxes::None }, &[x, axes]);
        net.output(y);
        net.check_on_cpu(threads);
    }

    #[test]
    fn softmax_and_standardisation(
        shape in any_shape(), channels_last: bool, axis in 0..6usize, through_last: bool, log: bool,
        groups in 1..5usize, threads in threads(),
    ) {
        prop_assume!(!shape.is_empty());
        let mut net = Net::default();
        let (x, axis) = (operand(&mut net, &shape, channels_last), axis % shape.len());
        let groups = if shape[axis].is_multiple_of(groups) { groups } else { 1 };
        let softmax = net.op(Softmax { axis: axis as i64, through_last, log }, &[x]);
        let standard = net.op(Standardize { axis: axis as i64, groups, epsilon: 1e-3 }, &[x]);
        net.output(softmax);
        net.output(standard);
        net.check_on_cpu(threads);
    }

    #[test]
    fn recurrent_steps(
        steps in 1..6usize, batch in 1..4usize, hidden in 1..40usize, count in 1..3usize, is_lstm: bool, flag: bool,
        given: [bool; 4], threads in threads(),
    ) {
        let (cell, width) = if is_lstm { (Cell::Lstm { coupled: flag }, 4 * hidden) } else { (Cell::Gru { reset_last: flag }, 3 * hidden) };
        let mut net = Net::default();
        let absent = net.integers(&[]);
        let shapes = [vec![count, 2 * width], vec![count, batch, hidden], vec![count, batch, hidden], vec![count, 3 * hidden]];
        let [biases, h, c, peepholes] = [0, 1, 2, 3].map(|i| if given[i] { net.input(&shapes[i]) } else { absent });
        let operands = [net.strided_input(&[steps, batch, count * width]), net.weights(&[count, width, hidden], true), biases, absent, h, c, peepholes];
        let directions = (0..count).map(|i| (i == 1, [Activation::Sigmoid, Activation::Tanh, Activation::Tanh])).collect();
        let y = net.op(Recurrent { cell, directions, clip: 3.0, rounds_state: false }, &operands);
        net.output(y);
        net.check_on_cpu(threads);
    }
}

#[test]
fn a_small_spread_around_a_large_mean_is_standardised_accurately() {
    let mut net = Net::default();
    let values = (0..2 * 300 * 300).map(|i| 1000.0 + (i * 7919 % 101) as f32 / 100.0);
    let x = net.feed(Tensor::new([1, 2, 300, 300], values.collect()).unwrap());
    let y = net.op(Standardize { axis: 2, groups: 1, epsilon: 1e-5 }, &[x]);
    net.output(y);
    net.check_on_cpu(2);
}
