use fewmul_ir::{
    Tensor,
    ops::{Padding, Pool, Reduce, ReduceAxes, Statistic, Window},
};
use proptest::prelude::*;

use crate::harness::*;

fn statistic() -> impl Strategy<Value = Statistic> {
    prop_oneof![Just(Statistic::Max), Just(Statistic::Mean), Just(Statistic::Sum)]
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn windows(
        sides in sides(), channels in channels(), batch in 1..3usize, statistic in statistic(),
        ceil: bool, count_padding: bool, setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[batch, channels], &sides, |side| side.size), &setting);
        let kernel = shape(&[], &sides, |side| side.kernel);
        let y = net.op(Pool { statistic, kernel, window: window(&sides), ceil, count_padding }, &[x]);
        prop_assume!(net.shape(y).is_some());
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        net.check_on_cpu(setting.threads);
    }

    #[test]
    fn global(
        sides in sides(), channels in channels(), batch in 1..3usize, statistic in statistic(),
        keep_axes: bool, setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[batch, channels], &sides, |side| side.size), &setting);
        let y = net.op(Reduce { statistic, keep_axes, default_axes: ReduceAxes::From(2) }, &[x]);
        net.layer_output(y, &setting);
        net.check_on_cpu(setting.threads);
    }
}

#[test]
fn a_large_window_keeps_the_promised_accuracy() {
    let mut net = Net::default();
    let x = net.feed(Tensor::new([1, 2, 256, 257], vec![0.1f32; 2 * 256 * 257]).unwrap());
    let (kernel, window) = (vec![256, 256], Window::default());
    let y = net.op(
        Pool { statistic: Statistic::Mean, kernel, window, ceil: false, count_padding: false },
        &[x],
    );
    net.output(y);
    net.check_on_cpu(2);
}

#[test]
fn a_maximum_keeps_nan_wherever_it_lies_and_is_not_fooled_by_infinities() {
    for (stride, at) in
        [1, 2].into_iter().flat_map(|stride| (0..5 * 19).step_by(7).map(move |at| (stride, at)))
    {
        let mut values: Vec<_> = (0..20 * 5 * 19).map(|i| (i % 13) as f32 - 6.0).collect();
        (values[at], values[200], values[201]) = (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
        let mut net = Net::default();
        let x = net.feed(Tensor::new([1, 20, 5, 19], values).unwrap());
        let window =
            Window { strides: vec![stride; 2], padding: Padding::SameUpper, ..Window::default() };
        let y = net.op(
            Pool {
                statistic: Statistic::Max,
                kernel: vec![3; 2],
                window,
                ceil: false,
                count_padding: false,
            },
            &[x],
        );
        net.output(y);
        net.check_on_cpu(1);
    }
}
