//! What the compiler makes of whole graphs on the CPU.

use std::collections::HashSet;

use fewmul_compiler::{Goal, Plan, StepReport};
use fewmul_cpu::{Cpu, Isa};
use fewmul_ir::{
    Budget, DType, Tensor,
    ops::{
        Activation, BatchNorm, Binary, Cast, Concat, Conv, ConvTranspose, Edge, Pad, Shape, Window,
    },
};

use crate::harness::*;

fn operators(steps: &[StepReport]) -> Vec<String> {
    steps.iter().map(|step| step.operators.join("+")).collect()
}

fn plan_for(cpu: &Cpu, net: &Net, shape: &[usize], algorithm: Option<&str>) -> Plan {
    let input = Tensor::sample(DType::F32, shape, 0).unwrap();
    Plan::build(
        cpu,
        &infer(&net.graph, &[input]).unwrap(),
        &Goal { preferred: algorithm.map(|name| name.parse().unwrap()), ..Goal::default() },
        Budget::UNLIMITED,
    )
    .unwrap()
}

fn one_layer(channels: usize) -> Net {
    let mut net = Net::default();
    let x = net.graph.add_input("x");
    let y = net.conv(x, channels, channels, 3);
    net.output(y);
    net
}

#[test]
fn padding_norm_and_clip_fold_into_the_convolution() {
    for transposed in [false, true] {
        let mut net = Net::default();
        let x = net.input(&[1, 12, 9, 10]);
        let y = if transposed {
            let window = Window { strides: vec![2, 2], ..Window::default() };
            let weights = net.weights(&[12, 6, 3, 3], true);
            net.op(
                ConvTranspose { window, groups: 3, output_padding: vec![], output_sizes: vec![] },
                &[x, weights],
            )
        } else {
            let amounts = net.integers(&[0, 0, 1, 0, 0, 0, 2, 3]);
            let operands =
                [net.op(Pad(Edge::Constant), &[x, amounts]), net.weights(&[18, 12, 3, 3], true)];
            net.op(Conv { window: Window::default(), groups: 1 }, &operands)
        };
        let [scale, bias, mean, variance] = [(); 4].map(|()| net.constant(&[18]));
        let variance = net.op(Activation::Sigmoid, &[variance]);
        let mut y = net.op(BatchNorm { epsilon: 1e-2 }, &[y, scale, bias, mean, variance]);
        for (operation, shape) in [(Binary::Mul, &[18, 1, 1][..]), (Binary::Add, &[1, 18, 1, 1])] {
            let constant = net.constant(shape);
            y = net.op(operation, &[constant, y]);
        }
        for (operation, bound) in [(Binary::Max, -1f32), (Binary::Min, 2.0)] {
            let bound = net.graph.add_constant(Tensor::scalar(bound));
            y = net.op(operation, &[y, bound]);
        }
        net.output(y);
        for steps in net.check_on_cpu(2) {
            assert_eq!(
                operators(&steps),
                [if transposed { "ConvTranspose+Clip" } else { "Conv+Clip" }]
            );
            assert_eq!(steps[0].nodes.len(), if transposed { 6 } else { 7 });
        }
    }
}

#[test]
fn a_constant_along_the_width_is_not_taken_for_channels() {
    let mut net = Net::default();
    let x = net.input(&[1, 8, 8, 8]);
    let operands = [net.conv(x, 8, 8, 3), net.constant(&[8])];
    let y = net.op(Binary::Mul, &operands);
    net.output(y);
    assert_eq!(operators(&net.check_on_cpu(1)[0]), ["Conv", "Mul"]);
}

#[test]
fn a_result_with_another_user_is_not_fused_away() {
    let mut net = Net::default();
    let x = net.input(&[1, 24, 12, 14]);
    let first = net.conv(x, 24, 24, 3);
    let y = net.op(Activation::RELU, &[first]);
    let y = net.conv(y, 24, 24, 3);
    let sum = net.op(Binary::Add, &[y, first]);
    let y = net.op(Activation::RELU, &[sum]);
    net.output(y);
    net.output(sum);
    assert_eq!(operators(&net.check_on_cpu(2)[0]), ["Conv", "Relu", "Conv+Add", "Relu"]);
}

#[test]
fn one_of_two_branches_absorbs_their_sum() {
    let mut net = Net::default();
    let x = net.input(&[1, 16, 9, 9]);
    let branches = [net.conv(x, 16, 32, 3), net.conv(x, 16, 32, 1)];
    let y = net.op(Binary::Add, &branches);
    let y = net.op(Activation::RELU, &[y]);
    net.output(y);
    assert_eq!(operators(&net.check_on_cpu(2)[0]), ["Conv", "Conv+Add+Relu"]);
}

#[test]
fn nested_concatenations_share_their_operands() {
    let mut net = Net::default();
    let mut features = net.input(&[2, 5, 7, 6]);
    for layer in 0..3 {
        let new = net.conv(features, 5 + 9 * layer, 9, 3);
        let twice = net.op(Concat(1), &[new, new]);
        net.output(twice);
        features = net.op(Concat(1), &[features, new]);
    }
    net.output(features);
    net.check_on_cpu(2);
}

#[test]
fn a_node_without_a_kernel_cuts_the_plan_and_says_why() {
    let mut net = Net::default();
    let x = net.input(&[1, 8, 5, 5]);
    let first = net.conv(x, 8, 8, 3);
    let y = net.op(Cast::Bits(DType::F32), &[first]);
    let y = net.op(Binary::Mul, &[y, first]);
    net.output(y);
    let steps = &net.check(&[None], 2)[0];
    assert_eq!(Vec::from_iter(steps.iter().map(|step| &step.device)), ["cpu", "reference", "cpu"]);
    assert_eq!(steps[1].declined[0].reason, "no kernel for this operator");
}

#[test]
fn weight_traffic_keeps_large_tiles_off_small_maps() {
    let net = one_layer(512);
    let algorithm = |size| {
        let plan = plan_for(&Cpu::new(Isa::available()[0], 2), &net, &[1, 512, size, size], None);
        plan.steps().next().unwrap().algorithm.clone()
    };
    assert_eq!(algorithm(2), "direct");
    assert_ne!(algorithm(6), "winograd-f6");
    assert_eq!(algorithm(96), "winograd-f6");
}

#[test]
fn scratch_memory_does_not_grow_with_the_map() {
    let net = one_layer(64);
    for algorithm in ["direct", "winograd-f2", "winograd-f4", "winograd-f6"] {
        let cpu = Cpu::new(Isa::available()[0], 2);
        let workspace = |size| {
            let plan = plan_for(&cpu, &net, &[1, 64, size, size], Some(algorithm));
            plan.steps().next().unwrap().workspace_bytes
        };
        assert!(workspace(600) <= workspace(150) * 3 / 2, "{algorithm}");
    }
}

#[test]
fn a_layer_keeps_at_most_two_packed_forms() {
    let (net, cpu) = (one_layer(256), Cpu::new(Isa::available()[0], 2));
    let plans =
        [1, 7, 14, 28, 96, 200].map(|size| plan_for(&cpu, &net, &[1, 256, size, size], None));
    let forms: HashSet<_> =
        plans.iter().flat_map(Plan::steps).map(|step| &step.algorithm).collect();
    assert_eq!(forms.len(), 2, "{forms:?}");
    let largest = &plans[5].steps().next().unwrap().algorithm;
    assert!(largest == "winograd-f4" || largest == "winograd-f6", "{largest}");
}

#[test]
fn a_deep_chain_reuses_its_buffers() {
    let mut net = Net::default();
    let mut y = net.graph.add_input("x");
    for _ in 0..20 {
        y = net.conv(y, 16, 16, 1);
    }
    net.output(y);
    let plan = plan_for(&Cpu::new(Isa::available()[0], 2), &net, &[1, 16, 64, 64], None);
    let scratch = plan.steps().map(|step| step.workspace_bytes).max().unwrap();
    let arena = plan.segments.parts().next().unwrap().executable.arena_bytes() - scratch;
    assert!(arena < 16 * 64 * 64 * 4 * 5 / 2, "{arena} bytes");
}

#[test]
fn a_growing_concatenation_and_a_residual_take_no_new_memory() {
    let map = 16 * 64 * 64 * 4;
    let arena = |net: &Net| {
        net.check_on_cpu(2);
        let plan =
            plan_for(&Cpu::new(Isa::available()[0], 1), net, net.inputs[0].shape(), Some("direct"));
        let segment = plan.segments.parts().next().unwrap();
        segment.executable.arena_bytes()
            - plan.steps().map(|step| step.workspace_bytes).max().unwrap()
    };
    let start = |net: &mut Net| {
        let x = net.input(&[1, 2, 64, 64]);
        net.conv(x, 2, 16, 3)
    };

    let mut dense = Net::default();
    let mut features = vec![start(&mut dense)];
    for count in 1..5 {
        let all = dense.op(Concat(1), &features);
        features.push(dense.conv(all, 16 * count, 16, 1));
    }
    let all = dense.op(Concat(1), &features);
    let y = dense.conv(all, 80, 1, 1);
    dense.output(y);
    assert!(arena(&dense) < map * 11 / 2);

    let mut residual = Net::default();
    let mut y = start(&mut residual);
    for _ in 0..3 {
        let narrow = residual.conv(y, 16, 1, 1);
        residual.output(narrow);
        let operands = [residual.conv(narrow, 1, 16, 1), y];
        y = residual.op(Binary::Add, &operands);
    }
    let y = residual.conv(y, 16, 1, 1);
    residual.output(y);
    assert!(arena(&residual) < map * 3 / 2);
}

#[test]
fn the_layers_of_a_residual_network_have_work_for_many_threads() {
    let cpu = Cpu::new(Isa::available()[0], 64);
    for (channels, size) in [(64, 56), (128, 28), (256, 14), (512, 7)] {
        let mut net = Net::default();
        let mut y = net.graph.add_input("x");
        for (from, to, kernel) in [(4, 1, 1), (1, 1, 3), (1, 4, 1)] {
            y = net.conv(y, from * channels, to * channels, kernel);
        }
        net.output(y);
        for step in plan_for(&cpu, &net, &[1, 4 * channels, size, size], None).steps() {
            assert!(step.tasks >= 64, "{step:?}");
        }
    }
}

#[test]
fn padding_that_depends_on_the_shape_folds_too() {
    let mut net = Net::default();
    let x = net.input(&[1, 6, 3, 4]);
    let (sizes, mask) = (net.op(Shape { start: 0, end: 4 }, &[x]), net.integers(&[0, 0, 1, 1]));
    let half = net.op(Binary::Mul, &[sizes, mask]);
    let amounts = net.op(Concat(0), &[half, half]);
    let operands = [net.op(Pad(Edge::Constant), &[x, amounts]), net.weights(&[8, 6, 3, 3], true)];
    let y = net.op(Conv { window: Window::default(), groups: 1 }, &operands);
    net.output(y);
    assert_eq!(operators(&net.check_on_cpu(1)[0]), ["Conv"]);
}
