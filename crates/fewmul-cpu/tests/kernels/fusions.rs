//! Steps of several layers. Greedy grouping takes them whatever they cost.

use fewmul_compiler::{Goal, Grouping, Plan};
use fewmul_cpu::{Cpu, Isa};
use fewmul_ir::{
    Budget, NodeId,
    ops::{Activation, Conv, Padding, Pool, Statistic, Window},
};
use proptest::prelude::*;

use crate::harness::*;

#[derive(Clone, Debug)]
struct Layer {
    kernel: [usize; 2],
    stride: usize,
    dilation: usize,
    pads: [usize; 2],
    /// `None` for a depthwise layer.
    filters: Option<usize>,
    activation: Option<Activation>,
}

fn layers() -> impl Strategy<Value = Vec<Layer>> {
    let kernel =
        prop::sample::select(vec![[1, 1], [1, 1], [3, 3], [3, 3], [3, 3], [5, 5], [2, 3], [7, 1]]);
    let rarely = |other: usize| prop_oneof![3 => Just(1), 1 => Just(other)];
    let filters = prop::option::weighted(0.7, 1..40usize);
    let layer = (kernel, rarely(2), rarely(2), [0..7usize, 0..7usize], filters, activation())
        .prop_map(|(kernel, stride, dilation, pads, filters, activation)| Layer {
            pads: pads.map(|pad| pad % kernel[0]),
            kernel,
            stride,
            dilation,
            filters,
            activation,
        });
    prop::collection::vec(layer, 1..4)
}

fn poolings() -> impl Strategy<Value = Option<Pool>> {
    let statistic = prop::sample::select(vec![Statistic::Max, Statistic::Max, Statistic::Mean]);
    prop::option::of((statistic, 2..4usize, 0..2usize, any::<[bool; 2]>()).prop_map(
        |(statistic, size, pad, [ceil, count_padding])| {
            let padding = Padding::Explicit(vec![[pad * (size - 2); 2]; 2]);
            let window = Window { strides: vec![2; 2], padding, ..Window::default() };
            Pool { statistic, kernel: vec![size; 2], window, ceil, count_padding }
        },
    ))
}

fn add(net: &mut Net, x: NodeId, layer: &Layer) -> Option<NodeId> {
    let channels = net.shape(x)?[1];
    let (filters, groups) = layer.filters.map_or((channels, channels), |filters| (filters, 1));
    let weights =
        net.weights(&[filters, channels / groups, layer.kernel[0], layer.kernel[1]], true);
    let padding = Padding::Explicit(vec![layer.pads, [layer.kernel[1] / 2; 2]]);
    let window =
        Window { strides: vec![layer.stride; 2], dilations: vec![layer.dilation; 2], padding };
    let bias = net.constant(&[filters]);
    let y = net.op(Conv { window, groups }, &[x, weights, bias]);
    net.shape(y).map(|_| y)
}

proptest! {
    #![proptest_config(config(150))]

    #[test]
    fn strips(
        layers in layers(), pooling in poolings(), sizes in [20..90usize, 6..40usize], channels in prop_oneof![1..5usize, 1..24usize],
        batch in 1..3usize, setting in setting(),
    ) {
        let mut net = Net::default();
        let mut y = net.layer_input(&[batch, channels, sizes[0], sizes[1]], &setting);
        for (i, layer) in layers.iter().enumerate() {
            y = add(&mut net, y, layer).ok_or(TestCaseError::reject("the map is too small"))?;
            if let Some(activation) = layer.activation.filter(|_| i + 1 < layers.len()) {
                y = net.op(activation, &[y]);
            }
        }
        y = net.epilogue(y, &setting);
        let has_room = net.shape(y).unwrap()[2..].iter().all(|&size| size > 2);
        y = pooling.filter(|_| has_room).map_or(y, |pooling| net.op(pooling, &[y]));
        net.layer_output(y, &setting);
        let algorithms = [Some("direct"), Some("winograd"), Some("winograd-f2"), Some("winograd-f4")];
        for steps in net.check_grouped(&algorithms, setting.threads, Grouping::Greedy) {
            let has_strips = steps.iter().any(|step| step.schedule.starts_with("strips"));
            prop_assert!(has_strips || layers.len() == 1, "{steps:?}");
        }
    }

    #[test]
    fn siblings(
        heads in prop::collection::vec((channels(), activation()), 2..5), sizes in [1..12usize, 1..12usize],
        channels in channels(), stride in 1..3usize, batch in 1..3usize, setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&[batch, channels, sizes[0], sizes[1]], &setting);
        for &(filters, activation) in &heads {
            let layer = Layer { kernel: [1, 1], stride, dilation: 1, pads: [0; 2], filters: Some(filters), activation };
            let y = add(&mut net, x, &layer).unwrap();
            let y = activation.map_or(y, |activation| net.op(activation, &[y]));
            net.layer_output(y, &setting);
        }
        for steps in net.check_grouped(&[None], setting.threads, Grouping::Greedy) {
            prop_assert!(steps.iter().any(|step| step.results.len() == heads.len()), "{steps:?}");
        }
    }
}

fn three_layers(shape: &[usize]) -> Net {
    let mut net = Net::default();
    let mut y = net.input(shape);
    for (kernel, stride) in [(7, 2), (3, 1), (3, 1)] {
        let layer = Layer {
            kernel: [kernel; 2],
            stride,
            dilation: 1,
            pads: [kernel / 2; 2],
            filters: Some(16),
            activation: None,
        };
        y = add(&mut net, y, &layer).unwrap();
    }
    net.output(y);
    net
}

fn greedy_plan(net: &Net, algorithm: &str, threads: usize) -> Plan {
    let goal = Goal {
        preferred: Some(algorithm.parse().unwrap()),
        grouping: Grouping::Greedy,
        ..Goal::default()
    };
    let graph = infer(&net.graph, &net.inputs).unwrap();
    Plan::build(&Cpu::new(Isa::available()[0], threads), &graph, &goal, Budget::UNLIMITED).unwrap()
}

#[test]
fn strips_give_the_same_bits_whichever_worker_starts_where() {
    let net = three_layers(&[1, 8, 900, 60]);
    let (plan, input) = (greedy_plan(&net, "winograd", 7), [net.inputs[0].view()]);
    assert!(
        plan.steps().all(|step| step.algorithm.matches("winograd").count() == 3 && step.tasks >= 7)
    );
    let first = plan.run(&input).unwrap();
    assert!((0..20).all(|_| plan.run(&input).unwrap() == first));
}

#[test]
fn the_maps_inside_strips_never_exist_whole() {
    let workspace = |height| {
        let plan = greedy_plan(&three_layers(&[1, 8, height, 2000]), "direct", 2);
        assert_eq!(plan.steps().count(), 1);
        plan.steps().next().unwrap().workspace_bytes
    };
    // How high a strip is depends on the machine's cache, so the bound is a number of rows.
    let row = 2000 * 16 * size_of::<f32>();
    for height in [200, 800, 2000] {
        assert!(workspace(height) <= 60 * row, "{} rows of {height}", workspace(height) / row);
    }
}
