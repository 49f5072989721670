//! Windows whose strides, dilations and padding are as large as a model may make them.

use fewmul_compiler::Grouping;
use fewmul_cpu::{
    Cpu, Isa,
    training::{Nesting, Pass, Placement, Request, Task},
};
use fewmul_ir::{
    DType, Tensor, index,
    ops::{Axis, Conv, Padding, Pool, Statistic, Window},
    reference::relative_error,
};
use proptest::prelude::*;

use crate::harness::*;

const FAR: usize = 1 << 24;

/// An axis with few windows, however far they reach.
fn axis() -> impl Strategy<Value = Axis> {
    let step = || prop::sample::select(vec![1, 1, 2, 7, FAR / 2, FAR]);
    let pad = || prop::sample::select(vec![0, 1, 9, FAR / 2, FAR - 1, FAR]);
    (1..20usize, 1..4usize, step(), step(), [pad(), pad()]).prop_filter_map(
        "no windows, or too many",
        |(size, kernel, stride, dilation, pads)| {
            let room = (size + pads[0] + pads[1]).checked_sub((kernel - 1) * dilation + 1)?;
            let (windows, pads) = (room / stride + 1, pads.map(|pad| pad as isize));
            (windows < 24).then_some(Axis { size, windows, kernel, stride, dilation, pads })
        },
    )
}

fn axes() -> impl Strategy<Value = Vec<Axis>> {
    prop_oneof![3 => prop::collection::vec(axis(), 2), 1 => prop::collection::vec(axis(), 1..4)]
}

/// The groups, and the channels and the filters of each.
fn widths() -> impl Strategy<Value = [usize; 3]> {
    prop::sample::select(vec![[1, 3, 5], [1, 17, 9], [2, 2, 3], [9, 1, 1]])
}

fn sizes(leading: &[usize], axes: &[Axis], size: fn(&Axis) -> usize) -> Vec<usize> {
    leading.iter().copied().chain(axes.iter().map(size)).collect()
}

fn window_of(axes: &[Axis]) -> Window {
    let pads = axes.iter().map(|axis| axis.pads.map(|pad| pad as usize));
    Window {
        strides: sizes(&[], axes, |axis| axis.stride),
        dilations: sizes(&[], axes, |axis| axis.dilation),
        padding: Padding::Explicit(pads.collect()),
    }
}

/// The index in the input, the weights and the output of each product of a convolution.
fn products(axes: &[Axis], [groups, channels, filters]: [usize; 3]) -> Vec<[usize; 3]> {
    let mut all = index::map_indices(&[groups, channels, filters], |at| {
        let filter = at[0] * filters + at[2];
        [at[0] * channels + at[1], filter * channels + at[1], filter]
    });
    for axis in axes {
        let extend = |[x, w, y]: [usize; 3]| {
            (0..axis.windows).flat_map(move |window| {
                axis.taps_inside(window).map(move |(tap, at)| {
                    [x * axis.size + at, w * axis.kernel + tap, y * axis.windows + window]
                })
            })
        };
        all = all.into_iter().flat_map(extend).collect();
    }
    all
}

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn layers(
        axes in axes(), [groups, channels, filters] in widths(), follows: bool, threads in threads(),
    ) {
        let mut net = Net::default();
        let mut x = net.input(&sizes(&[2, groups * channels], &axes, |axis| axis.size));
        if follows && axes.len() == 2 {
            x = net.conv(x, groups * channels, groups * channels, 1);
        }
        let shape = sizes(&[groups * filters, channels], &axes, |axis| axis.kernel);
        let operands = [x, net.weights(&shape, true), net.constant(&shape[..1])];
        let y = net.op(Conv { window: window_of(&axes), groups }, &operands);
        net.output(y);
        net.check_grouped(&[Some("direct"), Some("winograd")], threads, Grouping::Greedy);
    }

    #[test]
    fn pooling(axes in axes(), is_mean: bool, ceil: bool, count_padding: bool, threads in threads()) {
        let mut net = Net::default();
        let x = net.input(&sizes(&[2, 9], &axes, |axis| axis.size));
        let statistic = if is_mean { Statistic::Mean } else { Statistic::Max };
        let (kernel, window) = (sizes(&[], &axes, |axis| axis.kernel), window_of(&axes));
        let y = net.op(Pool { statistic, kernel, window, ceil, count_padding }, &[x]);
        net.output(y);
        net.check(&[None], threads);
    }

    #[test]
    fn training(axes in axes(), widths in widths(), threads in threads()) {
        let [groups, channels, filters] = widths;
        let shapes = [
            sizes(&[1, groups * channels], &axes, |axis| axis.size),
            sizes(&[groups * filters, channels], &axes, |axis| axis.kernel),
            sizes(&[1, groups * filters], &axes, |axis| axis.windows),
        ];
        let tensors = [0, 1, 2].map(|i| Tensor::sample(DType::F32, &shapes[i], i as u64).unwrap());
        let values = tensors.each_ref().map(|tensor| tensor.values::<f32>().unwrap());
        for (task, [a, b, result]) in [
            (Task::Forward, [0, 1, 2]),
            (Task::BackwardData, [2, 1, 0]),
            (Task::BackwardFilter, [0, 2, 1]),
        ] {
            let mut sums = vec![0f64; values[result].len()];
            for at in products(&axes, widths) {
                sums[at[result]] += f64::from(values[a][at[a]]) * f64::from(values[b][at[b]]);
            }
            let expected = Tensor::vector(sums).cast(DType::F32);
            let operands = &[a, b].map(|i| Placement {
                shape: shapes[i].clone(),
                strides: index::strides(&shapes[i]).into_iter().map(|s| s as isize).collect(),
                offset: 0,
            });
            let request = Request {
                task,
                groups,
                axes: &axes,
                operands,
                shape: &shapes[result],
                channels_last: false,
                nesting: Nesting::Planes,
            };
            for isa in Isa::available() {
                let mut found = vec![f32::NAN; values[result].len()];
                let pass = Pass::new(&Cpu::new(isa, threads), &request);
                pass.run(&[values[a], values[b]], &mut found).unwrap();
                let error = relative_error(Tensor::vector(found).view(), expected.view());
                prop_assert!(error <= TOLERANCE, "{task:?} {}: {error:e}", pass.report.algorithm);
            }
        }
    }
}
