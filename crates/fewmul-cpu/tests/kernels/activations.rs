use fewmul_ir::{
    NodeId, Tensor,
    ops::{Activation::*, Binary},
};

use crate::harness::*;

/// Each point is checked alone, so that large results cannot hide the error of small ones.
#[test]
fn each_is_right_near_zero_and_far_from_it() {
    for activation in every_activation() {
        let mut net = Net::default();
        let magnitudes =
            [0.0, 1e-6, 1e-3, 0.3, 0.49, 0.51, 1.3, 2.1, 7.5, 30.0, 200.0, f32::INFINITY, f32::NAN];
        for x in magnitudes.into_iter().flat_map(|x| [x, -x]) {
            // Here the result is under 1e-12, and only close to that in absolute terms.
            if matches!(activation, Gelu | GeluTanh) && x == -7.5 {
                continue;
            }
            let x = net.feed(Tensor::vector(vec![x; 3]));
            let y = net.op(activation, &[x]);
            net.output(y);
        }
        net.check_on_cpu(1);
    }
}

fn with(net: &mut Net, op: Binary, x: NodeId, constant: f32) -> NodeId {
    let constant = net.graph.add_constant(Tensor::scalar(constant));
    net.op(op, &[x, constant])
}

fn relu6_of_shifted(net: &mut Net, x: NodeId) -> NodeId {
    let y = with(net, Binary::Add, x, 3.0);
    let y = with(net, Binary::Max, y, 0.0);
    with(net, Binary::Min, y, 6.0)
}

fn erf_gate(net: &mut Net, x: NodeId) -> NodeId {
    let y = with(net, Binary::Div, x, 2f32.sqrt());
    let y = net.op(Erf, &[y]);
    with(net, Binary::Add, y, 1.0)
}

#[test]
fn spelled_out_ones_run_in_the_convolution() {
    type Gate = fn(&mut Net, NodeId) -> NodeId;
    let gates: [(&str, Gate, f32); 6] = [
        ("Swish", |net, x| net.op(Sigmoid, &[x]), 1.0),
        ("HardSwish", |net, x| net.op(HardSigmoid { alpha: 1.0 / 6.0, beta: 0.5 }, &[x]), 1.0),
        ("HardSwish", relu6_of_shifted, 6.0),
        ("Gelu", erf_gate, 2.0),
        (
            "Mish",
            |net, x| {
                let y = net.op(Softplus, &[x]);
                net.op(Tanh, &[y])
            },
            1.0,
        ),
        // With another divisor it is no known activation, and must stay as it is.
        ("", relu6_of_shifted, 5.9),
    ];
    for ((name, gate, divisor), divided) in
        gates.into_iter().flat_map(|gate| (0..3).map(move |i| (gate, i)))
    {
        let mut net = Net::default();
        let x = net.input(&[1, 8, 9, 9]);
        let x = net.conv(x, 8, 20, 3);
        let divide = |net: &mut Net, y, place| {
            if divided == place && divisor != 1.0 { with(net, Binary::Div, y, divisor) } else { y }
        };
        let gate = gate(&mut net, x);
        let factors = [divide(&mut net, gate, 0), divide(&mut net, x, 1)];
        let y = net.op(Binary::Mul, &factors);
        let y = divide(&mut net, y, 2);
        net.output(y);
        let steps = &net.check_on_cpu(2)[0];
        assert_eq!(steps[0].operators[1..].concat(), name, "divided at {divided}");
    }
}

#[test]
fn logarithms_and_sines_are_right_at_every_magnitude() {
    let all = (1..f32::INFINITY.to_bits()).step_by(40_009).map(f32::from_bits);
    let near_zeros = (1..700_000).map(|k| (f64::from(k) * std::f64::consts::FRAC_PI_2) as f32);
    let points =
        Vec::from_iter(all.chain(near_zeros).chain([1.0, 1f32.next_up(), 1f32.next_down()]));
    for activation in [Log, Sin, Cos] {
        let mut net = Net::default();
        let x = net.feed(Tensor::vector(points.clone()));
        let y = net.op(activation, &[x]);
        net.output(y);
        net.run_each(&[None], 1, fewmul_compiler::Grouping::Cheapest, |found, context| {
            for (&x, &y) in points.iter().zip(found[0].values::<f32>().unwrap()) {
                let expected = activation.apply(x.into());
                let is_near = (f64::from(y) - expected).abs() <= 2e-6 * expected.abs();
                assert!(is_near, "{context}: {activation:?} of {x:e} is {expected:e}, not {y:e}");
            }
        });
    }
}

/// Gelu is held to its input's size too, since its formula's own rounding in fp32 is that large.
#[test]
fn smooth_ones_are_right_over_their_whole_range() {
    let points = Vec::from_iter((-80_000..80_000).map(|i| i as f32 / 1000.0));
    for (activation, of_input) in [
        (Sigmoid, 0.0),
        (Swish(1.0), 0.0),
        (Swish(-0.7), 0.0),
        (Gelu, 5e-8),
        (GeluTanh, 5e-8),
        (Erf, 0.0),
    ] {
        let mut net = Net::default();
        let x = net.feed(Tensor::vector(points.clone()));
        let y = net.op(activation, &[x]);
        net.output(y);
        net.run_each(&[None], 1, fewmul_compiler::Grouping::Cheapest, |found, context| {
            for (&x, y) in points.iter().zip(found[0].view().floats()) {
                let (expected, size) = (activation.apply(x.into()), f64::from(x.abs()));
                // An exponential magnifies the rounding of its argument.
                let limit = (1e-6 + 1.5e-7 * size) * expected.abs() + of_input * size;
                assert!(
                    (y - expected).abs() <= limit,
                    "{context}: {activation:?} of {x} is {expected:e}, not {y:e}"
                );
            }
        });
    }
}
