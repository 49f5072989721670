use fewmul_ir::{
    Tensor,
    ops::{Pool, Reduce, ReduceAxes, Statistic, Window},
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
